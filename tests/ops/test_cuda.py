"""The forms that the quantisers take on NVIDIA's GPUs, checked without one."""

import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.extend import core

import mxjax as mx
from mxjax._src.formats import packing
from mxjax._src.quantize import parts, scaling
from mxjax._src.xla.cuda import for_cuda
from mxjax._src.xla.primitive import wide_types
from tests.support import NAMED, assert_same_bits, awkward, quick_if

BFLOAT16 = ml_dtypes.bfloat16
ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "abs": np.abs},
    **{"max": np.maximum, "min": np.minimum, "eq": np.equal, "ne": np.not_equal, "lt": np.less},
    **{"gt": np.greater, "shift_left": np.left_shift, "shift_right_arithmetic": np.right_shift},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}


def run_as_a_gpu(jaxpr, consts, *args):
    """Does the arithmetic in NumPy, which keeps subnormals, and spoils each float32 division."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(v):
        return np.asarray(v.val if isinstance(v, core.Literal) else known[v], v.aval.dtype)

    for eqn in jaxpr.eqns:
        name, given, out = eqn.primitive.name, list(map(read, eqn.invars)), eqn.outvars[0].aval
        if name == "jit":
            inner = eqn.params["jaxpr"]
            results = run_as_a_gpu(getattr(inner, "jaxpr", inner), inner.consts, *given)
        elif name in ARITHMETIC:
            results = [np.asarray(ARITHMETIC[name](*given))]
            if name == "div" and out.dtype == np.float32:
                off = np.random.default_rng(0).integers(-2, 3, out.shape, np.int32)
                results = [(results[0].view(np.int32) + off).view(np.float32)]
        elif name in ("convert_element_type", "mx_row_major"):
            results = [given[0].astype(out.dtype)]
        elif name == "bitcast_convert_type":
            results = [given[0].view(out.dtype)]
        elif name == "select_n":
            results = [np.where(given[0], given[2], given[1])]
        elif name == "broadcast_in_dim":
            added = set(range(out.ndim)) - set(eqn.params["broadcast_dimensions"])
            results = [np.broadcast_to(np.expand_dims(given[0], tuple(added)), out.shape)]
        else:
            results = eqn.primitive.bind(*map(jnp.asarray, given), **eqn.params)
            results = results if eqn.primitive.multiple_results else [results]
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


@pytest.mark.parametrize(
    ("quantizer", "dtype", "axis"),
    [
        (mx.Quantizer("mxfp8", "rceil"), BFLOAT16, -2),
        (mx.Quantizer("nvfp4"), np.float32, -1),
        quick_if(False, mx.Quantizer("mxint8"), np.float16, -1),
        quick_if(False, mx.Quantizer("mxfp6_e2m3", prescale=0.75), np.float32, -1),
        quick_if(False, mx.Quantizer("nvfp4", rounding="stochastic", per_row=True), BFLOAT16, -2),
        quick_if(False, mx.Quantizer("nvfp4", "four_over_six"), np.float32, -1),
        quick_if(False, mx.Quantizer("fp8_e5m2", rounding="truncate"), np.float32, -1),
        quick_if(False, mx.Quantizer("nf4"), np.float32, -1),
        quick_if(False, mx.Quantizer(mx.Format("e4m3", (16, 16), "float32")), np.float32, -1),
    ],
    ids=str,
)
def test_a_gpu_gives_the_bits_of_a_cpu(quantizer, dtype, axis, monkeypatch):
    monkeypatch.setattr(scaling, "WORTH_ONE_KERNEL", 0)
    key = np.uint32([1, 2]) if quantizer.stochastic else None

    @jax.jit
    def on_cpu(x):
        q = mx.quantize(x, quantizer, axis, key=key)
        return mx.fake_quantize(x, quantizer, axis, key=key), q, mx.dequantize(q, dtype)

    @for_cuda
    def on_gpu(x):
        arguments = x, key, None, None, quantizer, axis
        q = parts.encode(*arguments, packed=True).pack()
        return parts.round_trip(*arguments), q, parts.decode(q, x.dtype)

    rng = np.random.default_rng(0)
    with wide_types():
        traced = jax.make_jaxpr(on_gpu)(np.zeros((32, 64), dtype))
    for _ in range(12):
        x = awkward(rng, (32, 64), dtype)
        with wide_types(), np.errstate(all="ignore"):
            found = run_as_a_gpu(traced.jaxpr, traced.consts, x)
        assert_same_bits(found, jax.tree.leaves(on_cpu(x)))


@pytest.mark.parametrize("bits", [quick_if(bits == 6, bits) for bits in (3, 5, 6, 7)])
def test_a_gpu_packs_codes_that_straddle_words(bits):
    codes = np.random.default_rng(bits).integers(0, 1 << bits, (64, 64))
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(64, -1)
    words = np.packbits(stream, axis=-1, bitorder="little").view(np.uint32)

    @jax.jit
    @for_cuda
    def both_ways(codes):
        with wide_types():
            return packing.pack(codes, bits), packing.pack(codes.T, bits, -2).T

    assert_same_bits(both_ways(np.uint8(codes)), (words, words))


def lowered_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("format", [quick_if(f == "nvfp4", f) for f in [*NAMED, "nf4"]])
def test_no_element_takes_float64(format):
    def everything(x):
        return mx.fake_quantize(x, format), mx.dequantize(mx.quantize(x, format))

    text = lowered_for_cuda(everything, jax.ShapeDtypeStruct((3, 128), BFLOAT16))
    sizes = [np.prod(list(map(int, s.split("x")))) for s in re.findall(r"<([\dx]+)xf64>", text)]
    assert max(sizes, default=0) < 3 * 128


def test_an_export_has_no_layout_constraint():
    def down(x):
        return mx.fake_quantize(x, "mxfp8", axis=0)

    x = jax.ShapeDtypeStruct((512, 512), np.float32)
    assert "LayoutConstraint" in lowered_for_cuda(down, x)
    exported = jax.export.export(jax.jit(down), platforms=["cuda"])(x)
    assert "LayoutConstraint" not in exported.mlir_module()
