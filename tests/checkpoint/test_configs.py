"""What becomes of each published model's configuration."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import mxjax as mx
from mxjax import checkpoint
from tests.checkpoint import fixtures
from tests.support import VECTORS, assert_same_bits, needs_vectors

pytestmark = needs_vectors

NEMOTRON = "nvidia--NVIDIA-Nemotron-3"
# The layouts in which a model's weights may be.
ACCEPTED = {
    ("modelopt nvfp4",): f"""
        nvidia--DeepSeek-V3.1-NVFP4 nvidia--DeepSeek-V3.2-NVFP4 nvidia--GLM-5-NVFP4
        nvidia--GLM-5.1-NVFP4 nvidia--GLM-5.2-NVFP4 nvidia--Gemma-4-26B-A4B-NVFP4
        nvidia--Gemma-4-31B-IT-NVFP4 nvidia--Kimi-K2.5-NVFP4 nvidia--Kimi-K2.6-NVFP4
        nvidia--Kimi-K2.7-Code-NVFP4 nvidia--MiniMax-M2.5-NVFP4 nvidia--MiniMax-M2.7-NVFP4
        {NEMOTRON}-Nano-30B-A3B-NVFP4 {NEMOTRON}-Super-120B-A12B-NVFP4
        {NEMOTRON}-Ultra-550B-A55B-NVFP4 nvidia--Qwen3-235B-A22B-NVFP4
        nvidia--Qwen3.5-122B-A10B-NVFP4 nvidia--Qwen3.5-397B-A17B-NVFP4""",
    ("modelopt fp8",): f"""
        Qwen--Qwen3-32B-FP8-Static-PerTensor nvidia--Llama-3.1-70B-Instruct-FP8
        {NEMOTRON}-Super-120B-A12B-FP8 {NEMOTRON}-Ultra-550B-A55B-FP8""",
    ("modelopt nvfp4", "modelopt fp8"): f"""
        {NEMOTRON}.5-Lightning-30B-A3B-NVFP4 nvidia--Qwen3.6-27B-NVFP4
        nvidia--Qwen3.6-35B-A3B-NVFP4""",
    ("modelopt nvfp4", "modelopt mxfp8"): "nvidia--MiniMax-M3-NVFP4",
    ("compressed mxfp4",): "moonshotai--Kimi-K3",
    ("gpt-oss",): "openai--gpt-oss-120b openai--gpt-oss-20b",
    ("tiles",): """
        MiniMaxAI--MiniMax-M2.5 MiniMaxAI--MiniMax-M2.7 Qwen--Qwen3-235B-A22B-FP8
        Qwen--Qwen3-30B-A3B-FP8 Qwen--Qwen3-32B-FP8 XiaomiMiMo--MiMo-V2-Flash
        deepseek-ai--DeepSeek-R1 deepseek-ai--DeepSeek-V3 deepseek-ai--DeepSeek-V3.2
        moonshotai--Kimi-K2-Instruct sgl-project--DeepSeek-V4-Flash-FP8
        sgl-project--DeepSeek-V4-Pro-FP8 stepfun-ai--Step-3.7-Flash-FP8 zai-org--GLM-5-FP8
        zai-org--GLM-5.1-FP8 zai-org--GLM-5.2-FP8""",
    ("v4 tiles", "v4 experts"): "deepseek-ai--DeepSeek-V4-Flash deepseek-ai--DeepSeek-V4-Pro",
    ("v4 tiles", "v4 experts", "modelopt nvfp4"): """
        nvidia--DeepSeek-V4-Flash-NVFP4 nvidia--DeepSeek-V4-Pro-NVFP4""",
}
REFUSED = {
    "'pack-quantized' with weights {'type': 'int', 'num_bits': 4": "moonshotai--Kimi-K2.5",
}


def cases(table):
    return [(name, outcome) for outcome, names in table.items() for name in names.split()]


def copy(name):
    Path("model").mkdir()
    for file in (VECTORS / "configs" / name).iterdir():
        shutil.copyfile(file, Path("model", file.name))


def layer(layout):
    """The tensors of `proj.weight`, and its values."""
    if layout == "tiles":
        return fixtures.fp8_tiles()
    if layout == "v4 tiles":
        return fixtures.fp8_tiles(dtype=fixtures.E8M0, suffix="scale")
    if layout == "v4 experts":
        return fixtures.fp4_expert()
    if layout == "modelopt fp8":
        return fixtures.per_tensor_fp8()
    tensors, _, values = fixtures.example("quark mxfp4" if layout == "gpt-oss" else layout)
    if layout == "gpt-oss":
        blocks, scales = tensors["proj.weight"].reshape(5, 3, 16), tensors["proj.weight_scale"]
        tensors = {"proj.weight_blocks": blocks, "proj.weight_scales": scales}
    return tensors, values


def test_every_configuration_has_an_outcome():
    found = sorted(path.name for path in (VECTORS / "configs").iterdir() if path.is_dir())
    assert found == sorted(name for name, _ in cases(ACCEPTED) + cases(REFUSED))


@pytest.mark.parametrize(("name", "layouts"), cases(ACCEPTED))
def test_accepted(name, layouts):
    copy(name)
    tensors = {f"{y}.{key}": x for y in layouts for key, x in layer(y)[0].items()}
    save_file(tensors, "model/model.safetensors")
    loaded = checkpoint.load("model")
    for layout in layouts:
        assert_same_bits(mx.dequantize(loaded[f"{layout}.proj.weight"]), layer(layout)[1])
    save_file(layer("quark e2m3")[0], "model/model.safetensors")
    with pytest.raises(ValueError, match="Expected"):
        checkpoint.load("model")


@pytest.mark.parametrize(("name", "cause"), cases(REFUSED))
def test_refused(name, cause):
    copy(name)
    save_file({"norm.weight": np.ones(2)}, "model/model.safetensors")
    with pytest.raises(ValueError, match=cause):
        checkpoint.load("model")
