"""Runs other libraries' quantisers. Each function gives what its library does, as an `MXArray`.

torchao, compressed-tensors and Qwix come with the `peers` extra. The others are large or need a GPU
to import, so they go into the folder that `MXJAX_LIBRARIES` names, as `docs/migrating.md` shows.
"""

import ast
import functools
import importlib
import multiprocessing
import os
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import mxjax as mx

NEEDS_PEERS = "needs the optional extra: pip install '.[peers]'"


def folder():
    if "MXJAX_LIBRARIES" not in os.environ:
        pytest.skip("MXJAX_LIBRARIES does not name a folder with this library")
    return Path(os.environ["MXJAX_LIBRARIES"])


@functools.cache
def run_file(path, **given):
    """A library's file as a module, with stand-ins for what it imports from its own package."""
    module, path = types.ModuleType(f"_{path}"), folder() / path
    tree = ast.parse(path.read_text())
    outside = {*sys.stdlib_module_names, "torch", "triton"}
    for node in [node for node in tree.body if isinstance(node, ast.ImportFrom)]:
        if node.level or node.module.split(".")[0] not in outside:
            tree.body.remove(node)
            names = (alias.asname or alias.name for alias in node.names)
            vars(module).update({name: given.get(name, mock.MagicMock()) for name in names})
    sys.modules.setdefault(module.__name__, module)  # For its dataclasses.
    exec(compile(tree, str(path), "exec"), vars(module))
    return module


def tensor(x):
    torch = pytest.importorskip("torch", reason=NEEDS_PEERS)
    return torch.from_numpy(x.astype(np.float32)).to(getattr(torch, x.dtype.name))


def element_type(format):
    import torch

    names = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e2m1": torch.float4_e2m1fn_x2}
    return names.get(format.element.name, f"fp6_{format.element.name}")


def torchao(x, format, rule=None):
    x = tensor(x)
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    if not format.power_of_two:
        g = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max()) if format.tensor_scale else None
        scales, data = nvfp4_tensor.nvfp4_quantize(x, 16, g)
        return mx.MXArray.from_packed(data, scales, format, tensor_scale=g)
    mode = mx_tensor.ScaleCalculationMode(rule or "floor")
    scales, data = mx_tensor.to_mx(x, element_type(format), 32, mode)
    if format.element.bits == 6:
        return mx.MXArray.from_codes(data, scales.view(data.dtype), format)
    return mx.MXArray.from_packed(data, scales, format)


def transformer_engine(x, format):
    x, kinds = tensor(x), mock.MagicMock(cast=lambda kind: kind)
    module = run_file(
        "transformer_engine/pytorch/custom_recipes/reference_nvfp4.py",
        DType=kinds,
        Quantizer=object,
        QuantizedTensorStorage=object,
    )
    top = x.abs().max().float()
    data, scales = module.NVFP4QuantizerRef._quantize_blockwise_reference(
        x, top, 16, 16 if format.tiled else 1, pow_2_scales=False, eps=0.0
    )
    return mx.MXArray.from_packed(data, scales[:: 16 if format.tiled else 1], format)


def from_values(elements, scales, format, tensor_scale=None):
    """For a library that holds elements and scales in wide floats, all of which must be exact."""
    kinds = (part.dtype for part in mx.quantize(np.zeros(1, "f4"), format).to_ml_dtypes())
    wide = (np.asarray(x.float() if hasattr(x, "float") else x, "f4") for x in (elements, scales))
    parts = []
    for values, kind in zip(wide, kinds, strict=True):
        parts.append(values.astype(kind))
        np.testing.assert_array_equal(
            parts[-1].astype("f4"), np.where(np.isinf(values), np.nan, values)
        )
    return mx.MXArray.from_ml_dtypes(*parts, format, tensor_scale=tensor_scale)


def vllm(x, format, global_scale=None):
    x, kinds = tensor(x), mock.MagicMock(**{"float4_e2m1f.max.return_value": 6.0})
    module = run_file(
        "vllm/model_executor/layers/quantization/utils/nvfp4_emulation_utils.py", scalar_types=kinds
    )
    e = (
        448 * 6.0 / x.abs().max().float()
        if global_scale is None
        else tensor(np.array(global_scale, "f4"))
    )
    return from_values(*module.ref_nvfp4_quant(x, e, 16), format, 1 / e)


def compressed_tensors(x, format):
    x = tensor(x)
    pytest.importorskip("compressed_tensors", reason=NEEDS_PEERS)
    from compressed_tensors.quantization import preset_name_to_scheme, utils
    from compressed_tensors.quantization.lifecycle.forward import quantize

    name = f"MXFP{format.element.bits}A16" if format.power_of_two else "NVFP4"
    settings = preset_name_to_scheme(name, ["Linear"]).weights
    e = utils.generate_gparam(x.min(), x.max()) if format.tensor_scale else None
    scales, zeros = utils.compute_dynamic_scales_and_zp(x, settings, None, e)
    elements = quantize(x, scales, zeros, settings, global_scale=e)
    return from_values(elements, scales, format, None if e is None else 1 / e)


def modelopt(x, format):
    x = tensor(x)
    with mock.patch.object(sys, "path", [*sys.path, str(folder())]):
        kinds = importlib.import_module("modelopt.torch.quantization.qtensor")
    if format.element.bits == 8:
        q, *scales = kinds.MXFP8QTensor.quantize(x)
    else:
        kind = kinds.MXFP4QTensor if format.power_of_two else kinds.NVFP4QTensor
        q, *scales = kind.quantize(x, format.block)
    blocks = scales[0].reshape(len(x), -1)
    return mx.MXArray.from_packed(q._quantized_data, blocks, format, -1, *scales[1:])


@functools.cache
def interpreter():
    """Another process, since Triton chooses to interpret when it is first imported."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _interpret)


def _interpret():
    os.environ["TRITON_INTERPRET"] = "1"


def aiter(x, format):
    folder()
    # The kernel widens its input first, which the interpreter gets wrong for bfloat16's subnormals.
    data, scales = interpreter().submit(_aiter_kernel, x.astype(np.float32)).result()
    return mx.MXArray.from_packed(data, scales, format, shuffle="aiter_asm")


def _aiter_kernel(x):
    kernel = run_file("aiter/ops/triton/_triton_kernels/quant.py")._dynamic_mxfp4_quant_kernel
    module = run_file("aiter/ops/triton/quant.py", _dynamic_mxfp4_quant_kernel=kernel)
    data, scales = module.dynamic_mxfp4_quant(tensor(x))
    return data.numpy(), run_file("aiter/utility/fp4_utils.py").e8m0_shuffle(scales).numpy()


def triton(x, format):
    x, kind = tensor(x), element_type(format)
    module = run_file(
        "vllm/third_party/triton_kernels/numerics_details/mxfp.py", MXFP_BLOCK_SIZE=32
    )
    kind = module.torch.uint8 if format.element.bits == 4 else kind
    return mx.MXArray.from_packed(*module.downcast_to_mxfp_torch(x, kind, -1), format)


def deepgemm(x, format):
    x, module = tensor(x), run_file("deep_gemm/utils/math.py")
    name = f"per_{'block' if format.tiled else 'token'}_cast_to_fp{format.element.bits}"
    data, scales = getattr(module, name)(x, format.power_of_two, format.block_size)
    scales = scales.to(module.torch.float8_e8m0fnu) if format.power_of_two else scales
    return mx.MXArray.from_packed(data, scales, format)


def qwix(x, format):
    library = pytest.importorskip("qwix", reason=NEEDS_PEERS)
    name = f"mxfp{format.element.bits}" if format.power_of_two else "nvfp4"
    q = library.quantize(jnp.asarray(x), name, channelwise_axes=[0], tiled_axes={1: format.block})
    return from_values(q.qvalue, q.scale, format)


def microxcaling(x, format):
    """It has no release to install. These are its steps, in PyTorch's own arithmetic."""
    blocks, element = tensor(x).unflatten(-1, (-1, 32)), format.element
    top = blocks.abs().amax(-1, keepdim=True)
    scales = 2 ** (top.masked_fill(top == 0, 2.0**-126).log2().floor() - element.emax).clamp(-127)
    v = blocks / scales
    binade = v.abs().masked_fill(v == 0, 1).log2().floor().clamp(element.emin)
    step = 2 ** (binade - element.mantissa_bits)
    rounded = (v.sign() * (v.abs() / step + 0.5).floor() * step).clamp(-element.max, element.max)
    unit = 64 if element.twos_complement else 1
    return from_values(rounded.flatten(-2) * unit, scales[..., 0], format)
