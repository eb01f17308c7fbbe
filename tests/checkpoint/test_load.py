import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import mxjax as mx
from mxjax import checkpoint
from mxjax._src.sources import INDEX
from mxjax.cli import app
from tests import reference
from tests.checkpoint import fixtures
from tests.checkpoint.fixtures import F8, LAYOUTS, example, modelopt, quark, write
from tests.support import assert_same_bits


def values(source, name="proj.weight"):
    return np.asarray(mx.dequantize(checkpoint.load(source)[name]))


def refused(message, source):
    with pytest.raises(ValueError, match=message):
        dict(checkpoint.load(source))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(layout):
    tensors, config, expected = example(layout)
    loaded = checkpoint.load(write(tensors, config))
    assert list(loaded) == ["proj.bias", "proj.weight"] and "proj.weight_scale" not in loaded
    w = loaded["proj.weight"]
    assert (w.format.name, w.shape, w.axis) == (LAYOUTS[layout][0], (5, 96), -1)
    assert loaded.shapes == {"proj.bias": (5,), "proj.weight": (5, 96)}
    assert w.nbytes == sum(x.nbytes for x in tensors.values()) - 10
    assert_same_bits((mx.dequantize(w), loaded["proj.bias"]), (expected, tensors["proj.bias"]))
    save_file(tensors, "alone.safetensors")
    if "quark e" in layout:
        refused("could be Quark mxfp6_e2m3 or Quark mxfp6_e3m2", "alone.safetensors")
    else:
        assert_same_bits(values("alone.safetensors"), expected)


@pytest.mark.parametrize(("name", "mark"), [("experts.down_proj", "_"), ("mlp.mlp1_weight", ".")])
def test_gpt_oss_keeps_its_nibbles_and_its_experts_in_order(name, mark):
    codes, scales = fixtures.random_codes("mxfp4", (3, 5, 64))
    blocks = fixtures.packed(codes, 4).reshape(3, 5, 2, 16)
    blocks[0, 0, 0, 0], codes[0, 0, :2], scales[0, 0, 0] = 0x21, (1, 2), 127
    tensors = {f"{name}{mark}blocks": blocks, f"{name}{mark}scales": scales}
    found = values(write(tensors, {"quant_method": "mxfp4"} if mark == "_" else None), name)
    assert found[0, 0, :2].tolist() == [0.5, 1] and found.shape == (3, 5, 64)
    expected = reference.exact_values(codes.reshape(15, 64), scales.reshape(15, 2), "mxfp4")
    assert_same_bits(found.reshape(15, 64), expected.astype(np.float32))
    del tensors[f"{name}{mark}scales"]
    refused("lacks a scale", write(tensors))


@pytest.mark.parametrize(
    ("format", "algorithm", "axis"),
    [("nvfp4", "NVFP4", -2), ("mxfp8_e4m3", "MXFP8", -1), ("fp8_e4m3", "FP8", -2)],
)
def test_modelopt_stacked_experts(format, algorithm, axis):
    (tensors, expected), name = fixtures.stacked_experts(format), "experts.down_proj"
    others = {f"{name}_bias": np.ones((3, 96), "f4"), f"{name}_input_scale": np.float32([2])}
    for config in (modelopt(algorithm), None):
        loaded = checkpoint.load(write(tensors | others, config))
        assert list(loaded) == [name, *others] and loaded.shapes[name] == (3, 64, 96)
        assert (loaded[name].format.name, loaded[name].axis) == (format, axis)
        assert_same_bits(mx.dequantize(loaded[name]), expected)
    for key in tensors:
        refused("lacks a scale|is missing", write({k: tensors[k] for k in tensors.keys() - {key}}))


def test_modelopt_mixes_fp8_with_nvfp4():
    (narrow, _, first), (wide, second) = example("modelopt nvfp4"), fixtures.per_tensor_fp8()
    layers = {"proj": {"quant_algo": "W4A16_NVFP4"}, "q_proj": {"quant_algo": "FP8"}}
    tensors = narrow | {f"q_{name}": x for name, x in wide.items()}
    folder = write(tensors, modelopt("MIXED_PRECISION", quantized_layers=layers), text_config=None)
    assert_same_bits((values(folder), values(folder, "q_proj.weight")), (first, second))


def test_a_file_that_modelopt_may_have_swizzled():
    tensors, config, _ = example("modelopt nvfp4")
    save_file(tensors, "x.safetensors", {"quantization_config": json.dumps(config)})
    refused("without enable_swizzle_layout", "x.safetensors")
    refused("swizzled", write(tensors | {"proj.weight_scale": np.ones((128, 8), F8)}, config))


@pytest.mark.parametrize(
    ("elements", "dtype", "scale"),
    [
        ("experts.w1", np.uint8, "experts.w1_weight_scale"),
        ("experts.w1", np.uint8, "experts.w1_scale"),
        ("experts.up_proj", F8, "experts.up_proj_scale_inv"),
        ("a.weight", F8, "a.weight_scale_inv"),
        ("a.weight", np.int8, "a.scale"),  # DeepSeek-V4
        ("a.weight", np.uint32, "a.scales"),  # MLX
        ("a.weight", np.int8, "a.SCB"),  # bitsandbytes
    ],
)
def test_codes_in_other_layouts_are_not_plain_arrays(elements, dtype, scale):
    tensors = {elements: np.ones((4, 16), dtype), scale: np.ones((4, 1), np.float32)}
    refused(f"cannot apply '({scale}|{elements})'", write(tensors))


def test_a_divisor_is_not_taken_for_a_multiplier():
    codes, scales = np.full((2, 8), 0x77, np.uint8), np.full((2, 1), 448, F8)
    divided = {"weight_packed": codes, "weight_global_scale": np.float32([3584])}
    multiplied = {"weight": codes, "weight_scale_2": np.float32([3584])}
    for tensors, expected in ((divided, 0.75), (multiplied, 9_633_792)):
        found = values(write(tensors | {"weight_scale": scales}), "weight")
        # No float32 is 1 / 3584, so the nearest one leaves its last bit in the product.
        np.testing.assert_array_max_ulp(found, np.full_like(found, expected), expected < 1)


def test_shards_are_read_only_when_asked_for():
    tensors, config, expected = example("modelopt nvfp4")
    Path("hf_quant_config.json").write_text(json.dumps({"quantization": config}), "utf-8-sig")
    tensors |= {"bad.weight": tensors["proj.weight"], "bad.weight_scale_2": np.float32([1])}
    tensors |= {"bad.weight_scale": np.full((5, 6), np.nan, F8)}
    files = {name: f"{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, file)
    Path(INDEX).write_text(json.dumps({"weight_map": files}))
    assert "bad.weight" in checkpoint.load(".")
    assert_same_bits(values("."), expected)
    refused("30 NaN block scales", ".")


def test_quark_formats_by_layer():
    tensors, _, expected = example("quark e3m2")
    by_name = {"*roj": fixtures.quark_layer("fp6_e3m2")}
    assert_same_bits(
        values(write(tensors, quark("fp6_e2m3", layer_quant_config=by_name))), expected
    )
    refused("could be", write(tensors, quark("fp6_e2m3", layer_type_quant_config=by_name)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (modelopt("NVFP4_AWQ"), "ModelOpt NVFP4_AWQ"),
        (
            modelopt("MIXED_PRECISION", quantized_layers={"x": {"quant_algo": "INT8"}}),
            "ModelOpt INT8",
        ),
        (modelopt("FP8_PB_WO"), "float32 scales for blocks"),
        (modelopt("NVFP4", group_size=32), "in blocks of 32"),
        (modelopt("FP8"), "Expected none such"),
        (modelopt("MXFP8"), "Expected none such"),
        ({"quant_method": "modelopt"}, "malformed"),
        ({"quant_method": "gptq"}, "quant_method 'gptq'"),
        (quark("mx"), "Quark with weights .*'mx'"),
        (quark("fp4", algo_config=[{"name": "rotation"}]), "rotation"),
        (quark("fp4") | {"global_quant_config": {"weight": [{}, {}]}}, "2 stages"),
        (fixtures.compressed("pack-quantized", type="int", num_bits=4), "'pack-quantized'"),
        (LAYOUTS["compressed nvfp4"][1] | {"transform_config": {"a": 1}}, "transform_config"),
        (LAYOUTS["compressed nvfp4"][1] | {"sparsity_config": {"format": "2:4"}}, "sparsity"),
    ],
)
def test_settings_that_cannot_be_applied(config, message):
    refused(message, write(example("modelopt nvfp4")[0], config))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_missing_and_inconsistent_parts(layout):
    tensors, config, _ = example(layout)
    for name in tensors.keys() - {"proj.bias"}:
        rest = {key: x for key, x in tensors.items() if key != name}
        refused("lacks a scale|is missing", write(rest, config))
        wrong = (
            np.ascontiguousarray(tensors[name].T) if tensors[name].ndim == 2 else np.ones(3, "f4")
        )
        refused("inconsistent shapes", write(rest | {name: wrong}, config))
    for part in ("pre_quant_scale", "weight_zero_point"):
        refused(
            f"cannot apply 'proj.{part}'", write(tensors | {f"proj.{part}": np.ones(96)}, config)
        )
    scales = tensors["proj.weight_scale"].view(np.uint8)
    for code in (0xFF, 0x7F) if "nvfp4" in layout else (0xFF,):
        scales[3, 1] = code
        refused("'proj.weight' has 1 NaN block scales", write(tensors, config))


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
@pytest.mark.parametrize("layout", ["compressed nvfp4", "modelopt nvfp4"])
def test_bad_tensor_scales(layout, scale):
    tensors, config, _ = example(layout)
    tensors |= dict.fromkeys(LAYOUTS[layout][3], np.float32([scale]))
    refused("positive and finite", write(tensors, config))


def test_damaged_folders():
    tensors, config, _ = example("quark mxfp4")
    refused("inconsistent", write(tensors | {"proj.weight": np.zeros((5, 51), np.uint8)}, config))
    save_file(tensors, "swapped.safetensors", {"_quantization_metadata": "{}"})
    refused("ComfyUI", "swapped.safetensors")
    file = Path(write(tensors, config), "model.safetensors")
    Path("model/config.json").write_text("{")
    refused(r"config\.json' is truncated", "model")
    write(tensors, config)
    file = file.rename("model/model-00001-of-00002.safetensors")
    refused("lacks a shard", "model")
    file = file.rename("model/model.safetensors")
    for shard, message in (
        ("../swapped.safetensors", "same folder"),
        ("b.safetensors", "lacks 'b"),
    ):
        Path("model", INDEX).write_text(json.dumps({"weight_map": {"proj.weight": shard}}))
        refused(message, "model")
    file.write_bytes(file.read_bytes()[:-1])
    refused("truncated", file)


def test_compare_takes_the_decoded_values():
    write(*example("quark mxfp4")[:2])
    arguments = ["compare", "model", "--format", "mxint8", "--tensors", "*weight"]
    text = CliRunner().invoke(app, arguments).stdout
    assert "1 were stored as mxfp4" in text and "Values: 480" in text and " inf |" in text
