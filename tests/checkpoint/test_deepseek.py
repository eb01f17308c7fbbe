"""FP8 in tiles, as DeepSeek and Qwen publish it, and DeepSeek-V4's FP4 experts."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import mxjax as mx
from mxjax import checkpoint
from tests.checkpoint.fixtures import E8M0, deepseek, example, fp4_expert, fp8_tiles, write
from tests.support import assert_same_bits, quick_if


def refused(message, *args, **config):
    with pytest.raises(ValueError, match=message):
        dict(checkpoint.load(write(*args, **config)))


@pytest.mark.parametrize(
    ("shape", "tile", "dtype", "format"),
    [
        quick_if(True, (130, 300), (128, 128), np.float32, ((128, 128), "float32")),
        quick_if(True, (2, 7, 9), (2, 4), ml_dtypes.bfloat16, ((2, 4), "bfloat16")),
        quick_if(False, (7, 9), (4, 2), np.float16, ((4, 2), "float16")),
        quick_if(False, (130, 300), (128, 128), E8M0, ((128, 128), "e8m0")),
        quick_if(False, (5, 70), (1, 32), E8M0, (32, "e8m0")),
    ],
)
@pytest.mark.parametrize("suffix", ["weight_scale_inv", "scale"])
def test_tiles(shape, tile, dtype, format, suffix):
    tensors, expected = fp8_tiles(shape, tile, dtype, suffix)
    loaded = checkpoint.load(write(tensors, deepseek(tile)))
    assert loaded.shapes == {"proj.weight": shape}
    assert loaded["proj.weight"].format == mx.Format("e4m3", *format)
    assert_same_bits(mx.dequantize(loaded["proj.weight"]), expected)
    checkpoint.save("out", loaded)
    assert_same_bits(dict(checkpoint.load("out")), dict(loaded))


def test_stacked_experts():
    tensors, expected = fp8_tiles((2, 7, 9), (2, 4), ml_dtypes.bfloat16)
    tensors = dict(zip(("down_proj", "down_proj_scale_inv"), tensors.values(), strict=True))
    loaded = checkpoint.load(write(tensors, deepseek((2, 4))))
    assert_same_bits({k: mx.dequantize(x) for k, x in loaded.items()}, {"down_proj": expected})
    refused("is missing", {"down_proj_scale_inv": tensors["down_proj_scale_inv"]}, deepseek())


def test_the_mixture_of_v4():
    (nvfp4, _, values), plain = example("modelopt nvfp4"), {"hc_attn_scale": np.ones(3, "f4")}
    layers = {"a": fp8_tiles(dtype=E8M0, suffix="scale"), "b": fp4_expert(), "c": (nvfp4, values)}
    tensors = {f"{k}.{name}": x for k, (parts, _) in layers.items() for name, x in parts.items()}
    again = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"c": {"quant_algo": "NVFP4"}}}
    loaded = checkpoint.load(write(tensors | plain, deepseek(**again), expert_dtype="fp4"))
    assert loaded.keys() - loaded.quantised == {"c.proj.bias", "hc_attn_scale"}
    for key, (_, expected) in layers.items():
        assert_same_bits(mx.dequantize(loaded[f"{key}.proj.weight"]), expected)
    refused("Expected none", nvfp4, deepseek())
    refused(r"cannot apply 'proj\.scale'", fp4_expert()[0], deepseek(), expert_dtype="fp8")
    refused("expert_dtype 'int4'", fp4_expert()[0], deepseek(), expert_dtype="int4")


def test_what_is_refused():
    tensors = fp8_tiles()[0]
    scales = tensors["proj.weight_scale_inv"]
    refused(r"with their config\.json", tensors)
    refused("without a weight_block_size", tensors, {"quant_method": "fp8"})
    for tile in ([128], [128, 0], [128, 128.0], [True, 128], [128, 1 << 40]):
        refused("the weight_block_size", tensors, deepseek(tile))
    refused("inconsistent shapes.*tiles of 64x128", tensors, deepseek((64, 128)))
    for wrong in (scales.T.copy(), scales[None], scales.ravel(), scales.astype("f8")):
        refused("inconsistent shapes", tensors | {"proj.weight_scale_inv": wrong}, deepseek())
    refused("lacks a scale", {"proj.weight": tensors["proj.weight"]}, deepseek())
    refused("lacks a scale", {"proj.weight": fp4_expert()[0]["proj.weight"]}, deepseek())
    refused("cannot apply", tensors | {"proj.scale": scales}, deepseek())
    for value in (np.nan, np.inf, -np.inf):
        scales[1, 2] = value
        refused("1 NaN or infinite block scales", tensors, deepseek())


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", reason="needs the extra: pip install '.[peers]'")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3"])
@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_models_that_transformers_quantises_and_decodes(transformers, name, scale_fmt):
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    from tests.checkpoint import tiny

    tiny.save(name, "model", dtype=torch.float32)
    settings = {"weight_block_size": (16, 32), "scale_fmt": scale_fmt}
    config = transformers.FineGrainedFP8Config(**settings)
    tensors = load_file("model/model.safetensors")
    linear = {key: x for key, x in tensors.items() if "proj" in key}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(linear)
    save_file(tensors, "model/model.safetensors", {"format": "pt"})
    whole = transformers.AutoConfig.from_pretrained("model")
    whole.save_pretrained("decoded")
    whole.quantization_config = config.to_dict()
    whole.save_pretrained("model")

    loaded = checkpoint.load("model")
    assert loaded.quantised == linear.keys()
    ours = {k: mx.dequantize(x) if k in linear else x for k, x in loaded.items()}
    ours = {key: torch.from_numpy(np.array(x)) for key, x in ours.items()}
    save_file(ours, "decoded/model.safetensors", {"format": "pt"})
    decoding = transformers.FineGrainedFP8Config(**settings, dequantize=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs = load("model", quantization_config=decoding, dtype=torch.float32).state_dict()
    found = load("decoded", dtype=torch.float32).state_dict()
    assert found.keys() == theirs.keys()
    assert_same_bits(*({k: x.numpy() for k, x in d.items()} for d in (found, theirs)))


@pytest.mark.exhaustive
def test_fp4_experts_as_transformers_decodes_them(transformers):
    from safetensors.torch import load_file
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    ours = checkpoint.load(write(fp4_expert()[0], deepseek(), expert_dtype="fp4"))["proj.weight"]
    stored = load_file("model/model.safetensors")
    parts = {"weight": stored["proj.weight"], "weight_scale_inv": stored["proj.scale"]}
    theirs = Fp8Dequantize(None).convert(parts)["weight"]
    assert_same_bits(mx.dequantize(ours), theirs.float().numpy())
