import dataclasses
import itertools
import json
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import mxjax as mx
from mxjax import checkpoint
from mxjax.checkpoint import writing
from tests.checkpoint.fixtures import listing, packed, random_codes, settings, stored, write
from tests.support import NAMED, assert_same_bits, awkward, normal, quick_if


def test_the_compressed_tensors_layout():
    formats = {"a": "nvfp4", "b": "mxfp4", "c": "mxfp8"}
    tensors = {f"{name}.weight": mx.quantize(normal(3, 64), f) for name, f in formats.items()}
    checkpoint.save("out", tensors | {"d.weight": normal(3, 64)})
    assert stored("out") == {
        "a.weight_packed": ("U8", 3, 32),
        "a.weight_scale": ("F8_E4M3", 3, 4),
        "a.weight_global_scale": ("F32", 1),
        "b.weight_packed": ("U8", 3, 32),
        "b.weight_scale": ("U8", 3, 2),
        "c.weight": ("F8_E4M3", 3, 64),
        "c.weight_scale": ("U8", 3, 2),
        "d.weight": ("F32", 3, 64),
    }
    assert (settings("out")["format"], settings("out")["ignore"]) == (
        "mixed-precision",
        ["d", "lm_head"],
    )
    assert len({path.stat().st_mode for path in Path("out").iterdir()}) == 1
    with pytest.raises(ValueError, match=r"a\.input_global_scale"):
        checkpoint.save("more", tensors, activations=True)
    checkpoint.save("more", tensors | {"a.input_global_scale": np.float32([3])}, activations=True)
    groups = settings("more")["config_groups"].values()
    assert [group["input_activations"]["dynamic"] for group in groups] == [True, True, "local"]


def test_tiles_are_served_as_blocks():
    x = mx.quantize(normal(20, 48), mx.recipes.nvfp4().forward.rhs)
    checkpoint.save("out", {"a.weight": x})
    assert settings("out")["format"] == "nvfp4-pack-quantized"
    assert_same_bits(checkpoint.load("out")["a.weight"], x)
    file = Path("out/model.safetensors")  # Other programs do not read mxjax's notes.
    file.write_bytes(file.read_bytes().replace(b'"mxjax":', b'"other":'))
    served = checkpoint.load("out")["a.weight"]
    assert served.format.name == "nvfp4"
    np.testing.assert_array_max_ulp(mx.dequantize(served), mx.dequantize(x), 2)


@pytest.mark.parametrize(
    ("element", "block", "scale", "types"),
    [
        ("nf4", 64, "float32", ("U32", "U32")),
        ("e4m3", (2, 24), "bfloat16", ("U8", "U16")),
        ("e2m1", (32, 2), "e8m0", ("U32", "U8")),  # No server has blocks of 2.
        (mx.Element.codebook([-1, -0.4, 0, 0.3, 1]), 7, mx.Element(3, 2), ("U32", "U8")),
    ],
)
def test_open_formats_take_the_own_layout(element, block, scale, types):
    format, rng = mx.Format(element, block, scale), np.random.default_rng(0)
    rows, columns = block if isinstance(block, tuple) else (1, block)
    scales = rng.integers(0, 2**format.scale.bits, (-(-3 // rows), -(-64 // columns)))
    x = mx.MXArray.from_codes(rng.integers(0, 5, (3, 64)), scales, format)
    checkpoint.save("out", {"a.weight": x})
    assert tuple(stored("out")[name][0] for name in ("a.weight", "a.weight.mx_scales")) == types
    assert_same_bits(checkpoint.load("out")["a.weight"], x)


@pytest.mark.parametrize("rows", [1, 3, 64])
def test_a_rectangular_tile_is_served_for_each_of_its_rows(rows):
    codes, scales = random_codes("mxfp4", (7, 64))
    x = mx.MXArray.from_codes(codes, scales[::rows], mx.Format("e2m1", (rows, 32)))
    checkpoint.save("out", {"a.weight": x})
    expected = np.array([scales[row - row % rows] for row in range(7)])
    served = load_file("out/model.safetensors")
    assert_same_bits(served, {"a.weight_packed": packed(codes, 4), "a.weight_scale": expected})
    assert_same_bits(checkpoint.load("out")["a.weight"], x)


def test_every_tensor_scale_comes_back():
    x = mx.quantize(normal(2, 16), "nvfp4")
    scales = np.float32([*np.exp(normal(200) * 9), 1e-42, 3e38])
    assert (1 / (1 / scales[:200]) != scales[:200]).any()
    tensors = {
        f"{i}.weight": mx.MXArray(x.data, x.scales, g, x.format, -1, 16)
        for i, g in enumerate(scales)
    }
    checkpoint.save("out", tensors)
    assert_same_bits(dict(checkpoint.load("out")), tensors)


QUANTIZERS = [
    *NAMED,
    mx.Quantizer("nvfp4", per_row=True),
    mx.Quantizer("mxfp4", prescale=0.75),
    mx.Format("e2m1", (16, 16), "e4m3", tensor_scale=True),
    mx.Format(mx.Element(1, 3), 8, "e5m3"),
    mx.Format("e4m3", (2, 24), "float32"),
    "nf4",
    mx.Format("e2m1", (2, 32)),
    mx.Format("e2m1", (32, 2)),
    mx.Format("int8", 5, "float16", tensor_scale=True),
    mx.Format(mx.Element.codebook([-1, -0.4, 0, 0.3, 1]), 16, mx.Element(3, 2)),
    mx.Format(mx.Element.codebook([-1, 1]), 16, "bfloat16"),
    mx.Format(mx.Element.codebook(np.linspace(-1, 2, 256) ** 3), 32, "float32"),
]


@pytest.mark.parametrize(
    "quantizer", [quick_if(i in (1, 6, 11), q) for i, q in enumerate(QUANTIZERS)], ids=str
)
def test_any_array_round_trips(quantizer, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 300)
    rng = np.random.default_rng(0)
    cases = [((3, 64), -1), ((3, 64), -1), ((64, 3), 0), ((2, 5, 37), -1), ((0, 32), -1)]
    tensors = {
        f"{i}.weight": mx.quantize(awkward(rng, shape), quantizer, axis)
        for i, (shape, axis) in enumerate(cases)
    }
    tensors["nan.weight"] = mx.quantize(np.full((3, 64), np.nan, np.float32), quantizer)
    tensors["stacked"] = jax.vmap(lambda x: mx.quantize(x, quantizer))(normal(2, 3, 64))
    checkpoint.save("out", tensors)
    assert "model.safetensors.index.json" in listing("out")
    assert_same_bits(dict(checkpoint.load("out")), tensors)
    for x in tensors.values():
        assert_same_bits(mx.dequantize(x.mT), mx.dequantize(x).mT)


def test_plain_arrays_round_trip_whatever_their_names():
    tensors = {
        "fortran": np.asfortranarray(normal(3, 4)),
        "a.weight": np.ones((2, 16), np.uint8),
        "a.weight_scale": np.ones((2, 1), np.uint8),
        "b.weight": normal(2, 3).astype(ml_dtypes.float8_e5m2),
        "step <é>": np.array(2**40),
        "mask": np.array([True, False]),
    }
    checkpoint.save("out", tensors | {"big": normal(3).astype(">f8")})
    assert_same_bits(dict(checkpoint.load("out")), tensors | {"big": normal(3).astype("f8")})
    with pytest.raises(ValueError, match="Two tensors"):
        checkpoint.save("more", tensors | {"a.weight": mx.quantize(normal(2, 32), "mxfp4")})
    with pytest.raises(TypeError, match="array of numbers"):
        checkpoint.save("more", {"nested": {"w": normal(2)}})
    assert listing() == ["out"]


def test_a_checkpoint_of_version_1():
    loaded = checkpoint.load(Path(__file__).with_name("version-1"))
    x = np.linspace(-3, 7, 64, dtype=np.float32).reshape(2, 32)
    expected = {"a.weight": mx.quantize(x, "nvfp4"), "b": mx.quantize(x, "mxfp6_e3m2", 0), "c": x}
    assert_same_bits(dict(loaded), expected)


def test_damaged_or_newer_metadata():
    checkpoint.save("out", {"w": mx.quantize(normal(2, 32), "mxint8")})
    file = Path("out/model.safetensors")
    whole = file.read_bytes()
    for old, new, message in [
        (b'version\\": 1', b'version\\": 2', "Update mxjax"),
        (b'"w.mx_scales":', b'"w.mx_scalez":', "does not fit"),
        (b'length\\": 32', b'length\\": 33', "damaged"),
    ]:
        file.write_bytes(whole.replace(old, new))
        with pytest.raises(ValueError, match=message):
            dict(checkpoint.load("out"))


def qkv(shared=False):
    scale = np.float32(0.01) if shared else None
    return {
        f"attn.{name}_proj.weight": mx.quantize(normal(3, 64) * size, "nvfp4", tensor_scale=scale)
        for name, size in zip("qkv", np.float32([1, 2, 5]), strict=True)
    }


def test_unshared_scales_are_never_servable():
    base = write({}, model_type="llama")
    for options in [{"base": base}, {"target": "vllm"}, {"target": "transformers"}]:
        with pytest.raises(ValueError, match=r"q_proj.*different tensor scales.*target='mxjax'"):
            checkpoint.save("out", qkv(), **options)
    with pytest.warns(UserWarning, match="only mxjax reads"):
        checkpoint.save("out", qkv())
    checkpoint.save("own", qkv(), base=base, target="mxjax")
    for folder in ("out", "own"):
        assert "quantization_config" not in checkpoint.load(folder).config
        assert not any("weight_packed" in name for name in stored(folder))
        assert_same_bits(dict(checkpoint.load(folder)), qkv())
    checkpoint.save("shared", qkv(shared=True), base=base)
    assert settings("shared")["format"] == "nvfp4-pack-quantized"


def test_activations_in_another_format():
    tensors = {"a.weight": mx.quantize(normal(3, 64), "mxfp4")}
    checkpoint.save("out", tensors, activations="mxfp8")
    [group] = settings("out")["config_groups"].values()
    assert (group["weights"]["num_bits"], group["input_activations"]["num_bits"]) == (4, 8)
    for activations, target, message in [
        ("mxint8", None, "format for activations"),
        ("mxfp6_e2m3", "vllm", "choose mxfp4 or mxfp8_e4m3 activations"),
        ("mxfp8", "mxjax", "which no tensor has"),
        ("mxfp8", "sglang", "transformers, vllm, mxjax"),
    ]:
        with pytest.raises(ValueError, match=message):
            checkpoint.save("more", tensors, activations=activations, target=target)


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        *((np.float32([x]), "positive float32") for x in (0, -1, np.nan, np.inf)),
        (np.float32([1, 1]), "positive float32"),
        (np.float64([1]), "positive float32"),
        (np.float32([2]), "the smallest of theirs"),
    ],
)
def test_input_scales_are_checked(scale, message):
    scales = {f"attn.{x}_proj.input_global_scale": np.float32([1]) for x in "qkv"}
    tensors = qkv(shared=True) | scales | {"attn.k_proj.input_global_scale": scale}
    with pytest.raises(ValueError, match=message):
        checkpoint.save("out", tensors, activations=True)


def test_nothing_is_written_that_load_would_refuse():
    x = mx.quantize(normal(3, 64), "nvfp4")
    for name, changes in itertools.product(
        ["a.weight", "a"],
        [
            {"tensor_scale": np.float32(-1)},
            {"tensor_scale": np.float32(np.nan)},
            {"tensor_scale": np.ones((5, 5, 5), np.float32)},
            {"scales": x.scales[:2]},
            {"data": x.data[:, :3]},
            {"data": np.asarray(x.data, np.float32)},
            {"scales": np.asarray(x.scales, np.int32)},
        ],
    ):
        with pytest.raises(ValueError, match=r"'a|MXArray|needs scales"):
            checkpoint.save("out", {name: dataclasses.replace(x, **changes)})
        assert listing() == []


def test_the_settings_of_an_earlier_quantisation_are_dropped():
    old = {"quant_method": "modelopt", "quant_algo": "FP8"}
    base = write({}, old, text_config={"quantization_config": old, "hidden_size": 64})
    Path(base, "hf_quant_config.json").write_text(json.dumps({"quantization": old}))
    checkpoint.save("out", {"a.weight": normal(3, 64)}, base=base)
    assert checkpoint.load("out").config == {"text_config": {"hidden_size": 64}}
    assert listing("out") == ["config.json", "model.safetensors"]


def test_a_checkpoint_is_saved_over_itself_but_not_over_what_another_links_to():
    x = mx.quantize(normal(3, 64), "mxfp8")
    checkpoint.save("out", {"a.weight": x})
    old = checkpoint.load("out")
    checkpoint.save("out", {**old, "a.bias": normal(3)}, base="out", overwrite=True)
    assert_same_bits(checkpoint.load("out")["a.weight"], x)
    with pytest.raises(ValueError, match="changed"):
        old["a.weight"]
    Path("view").mkdir()
    Path("view/model.safetensors").symlink_to("../out/model.safetensors")
    for tensors, base in [(checkpoint.load("view"), None), ({"a.weight": x}, "view")]:
        with pytest.raises(ValueError, match="replace the source"):
            checkpoint.save("out", tensors, base=base, overwrite=True)
