"""Checkpoints written byte by byte from the layouts' descriptions, without mxjax."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
from safetensors.numpy import save_file

from tests import reference

F8, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu


def packed(codes, bits):
    """Each row as a little-endian bit string."""
    planes = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(planes.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def random_codes(format, shape=(5, 96), seed=0):
    element, block, scale, _ = reference.FORMATS[format]
    rng, count = np.random.default_rng(seed), 2 ** reference.width(element)
    finite = [code for code in range(count) if np.isfinite(reference.value(code, element))]
    low, high = (115, 135) if scale == "e8m0" else (0, 127)
    scales = rng.integers(low, high, (*shape[:-1], shape[-1] // block))
    return rng.choice(finite, shape).astype(np.uint8), scales.astype(np.uint8)


def compressed(layout, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"g": group}}


def quark_layer(dtype):
    return {"weight": {"dtype": dtype, "group_size": 32, "ch_axis": -1, "scale_format": "e8m0"}}


def quark(dtype, **more):
    return {"quant_method": "quark", "global_quant_config": quark_layer(dtype), **more}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


# Each has its format, its configuration, the elements' name, and any tensor scale worth 1/8.
LAYOUTS = {
    "compressed nvfp4": (
        "nvfp4",
        compressed("nvfp4-pack-quantized", num_bits=4, group_size=16),
        "weight_packed",
        {"proj.weight_global_scale": np.float32([8])},
    ),
    "compressed mxfp4": (
        "mxfp4",
        compressed("mxfp4-pack-quantized", num_bits=4, group_size=32),
        "weight_packed",
        {},
    ),
    "compressed mxfp8": (
        "mxfp8_e4m3",
        compressed("mxfp8-quantized", num_bits=8, group_size=32),
        "weight",
        {},
    ),
    "modelopt nvfp4": (
        "nvfp4",
        modelopt("NVFP4", config_groups={}),
        "weight",
        {"proj.weight_scale_2": np.array(0.125, np.float32)},
    ),
    "modelopt mxfp8": ("mxfp8_e4m3", modelopt("MXFP8"), "weight", {}),
    "quark mxfp4": ("mxfp4", quark("fp4"), "weight", {}),
    "quark e2m3": ("mxfp6_e2m3", quark("fp6_e2m3"), "weight", {}),
    "quark e3m2": ("mxfp6_e3m2", quark("fp6_e3m2"), "weight", {}),
}


def example(layout):
    """The tensors and the configuration of one layer, `proj`, and its values."""
    format, config, elements, more = LAYOUTS[layout]
    codes, scales = random_codes(format)
    bits = reference.width(reference.FORMATS[format][0])
    tensors = {
        f"proj.{elements}": codes.view(F8) if bits == 8 else packed(codes, bits),
        "proj.weight_scale": scales.view(F8) if more else scales,
        "proj.bias": np.arange(5).astype(ml_dtypes.bfloat16),
    }
    values = reference.exact_values(codes, scales, format) * (0.125 if more else 1)
    return tensors | more, config, values.astype(np.float32)


def write(tensors, quantization=None, folder="model", **config):
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, f"{folder}/model.safetensors")
    config |= {"quantization_config": quantization} if quantization else {}
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def stacked_experts(format):
    """ModelOpt's tensors for `experts.down_proj`, and its values as (experts, in, out)."""
    name = "experts.down_proj"
    if format == "fp8_e4m3":
        elements = random_codes("mxfp8_e4m3", (3, 64, 96))[0].view(F8)
        tensors = {name: elements, f"{name}_weight_scale": np.array(0.125, np.float32)}
        return tensors, elements.astype(np.float32) / np.float32(8)
    codes, scales = random_codes(format, (3 * 96, 64) if format == "nvfp4" else (3 * 64, 96))
    values = reference.exact_values(codes, scales, format).astype(np.float32)
    codes, scales, values = (x.reshape(3, len(x) // 3, -1) for x in (codes, scales, values))
    if format == "mxfp8_e4m3":
        return {name: codes.view(F8), f"{name}_weight_scale": scales}, values
    tensors = {
        name: packed(codes, 4).mT.copy(),
        f"{name}_weight_scale": scales.view(F8).mT.copy(),
        f"{name}_weight_scale_2": np.float32([0.125, 1, 4]),
    }
    return tensors, values.mT * np.float32([0.125, 1, 4])[:, None, None]


def per_tensor_fp8():
    """ModelOpt's tensors for `proj.weight`, and its values."""
    elements = random_codes("mxfp8_e4m3")[0].view(F8)
    tensors = {"proj.weight": elements, "proj.weight_scale": np.array(0.3, np.float32)}
    return tensors, elements.astype(np.float32) * np.float32(0.3)


def deepseek(tile=(128, 128), **more):
    return {"quant_method": "fp8", "weight_block_size": list(tile), **more}


def fp8_tiles(shape=(130, 300), tile=(128, 128), dtype=np.float32, suffix="weight_scale_inv"):
    """DeepSeek's tensors for `proj.weight`, and its values."""
    elements = random_codes("mxfp8_e4m3", shape)[0].view(F8)
    rows, columns = (np.arange(n) // side for n, side in zip(shape[-2:], tile, strict=True))
    powers = np.random.default_rng(1).uniform(-13, 3, (*shape[:-2], rows[-1] + 1, columns[-1] + 1))
    scales = np.exp2(powers).astype(np.float32).astype(dtype)
    values = elements.astype(np.float32) * scales.astype(np.float32)[..., rows[:, None], columns]
    return {"proj.weight": elements, f"proj.{suffix}": scales}, values


def fp4_expert():
    """DeepSeek-V4's tensors for an expert's `proj.weight`, and its values."""
    tensors, _, values = example("quark mxfp4")
    elements, scales = tensors["proj.weight"].view(np.int8), tensors["proj.weight_scale"].view(E8M0)
    return {"proj.weight": elements, "proj.scale": scales}, values


def nf4_values(x):
    """Float32 rows of whole blocks, rounded to NF4."""
    below = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911]
    table = np.float32([*below, 0, 0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1])
    blocks = x.reshape(-1, 64)
    scales = abs(blocks).max(-1, keepdims=True)
    return (table[abs((blocks / scales)[..., None] - table).argmin(-1)] * scales).reshape(x.shape)


def listing(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def stored(folder):
    with safetensors.safe_open(f"{folder}/model.safetensors", "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
    return {name: (x.get_dtype(), *x.get_shape()) for name, x in slices.items()}


def settings(folder):
    return json.loads(Path(folder, "config.json").read_text())["quantization_config"]
