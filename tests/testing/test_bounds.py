"""The bound against the units themselves, and the operands for which it is zero."""

import dataclasses

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import mxjax as mx
from mxjax import testing
from mxjax.hardware import Kernel
from tests.hardware.cases import STYLES, random_case, scaled, unscaled
from tests.support import assert_same_bits, normal, quick_if

M, K, N = 6, 256, 5
FP8, NVFP4, DEEPSEEK = (
    unscaled("e4m3"),
    scaled("e2m1", 16, "e4m3"),
    mx.Format("e4m3", 128, "float32"),
)
PROMOTED = Kernel("hopper", promote_every=128)
COARSE = mx.hardware.gfx1250.replace(
    sum_bits=9, c_bits=11, late_sum_bits=12, group_bits=6, result_bits=12
)


def reordered(x, order):
    """With the products in another order, which keeps blocks together."""
    if not isinstance(x, mx.MXArray):
        return x[:, order]
    block = x.format.block_size
    scales = x.scales if block is None else np.asarray(x.scales)[:, order[::block] // block]
    return mx.MXArray.from_codes(
        np.asarray(x.codes)[:, order], scales, x.format, -1, x.tensor_scale
    )


def wide(x):
    """Values in float64, from ml_dtypes' decoding."""
    if not isinstance(x, mx.MXArray):
        return np.asarray(x).astype(float)
    elements, scales = x.to_ml_dtypes()
    values = elements.astype(float) * (1 if x.tensor_scale is None else float(x.tensor_scale))
    return values if scales is None else values * scales.astype(float).repeat(x.format.block, -1)


@np.errstate(all="ignore")
def check(a, b, c, hardware, kernels, rng):
    """Each kernel stays in the bound, in K's order, a random one, and the worst for one output."""
    block = max(getattr(getattr(x, "format", None), "block_size", 1) or 1 for x in (a, b))
    small = min(getattr(getattr(x, "format", None), "block_size", block) or block for x in (a, b))
    products = np.nan_to_num(wide(a)[0] * wide(b)[0]).reshape(-1, block)
    shuffled = rng.permuted(np.arange(K).reshape(-1, small), axis=1).reshape(-1, block)
    orders = [
        np.arange(K).reshape(-1, block)[np.argsort(-products.sum(1))],
        rng.permutation(shuffled),
    ]
    for order in [np.arange(K), *(order.ravel() for order in orders)]:
        for kernel in kernels:
            got = mx.scaled_matmul(reordered(a, order), reordered(b, order).mT, c, hardware=kernel)
            for dtype in (np.float32, ml_dtypes.bfloat16):
                stored = np.asarray(got).astype(dtype)
                testing.explain(stored, a, b.mT, c, hardware=hardware).require()
    return np.asarray(got)


def variants(hardware):
    """The device, and a kernel on it that splits and promotes."""
    if hardware in (None, "ideal"):
        return [hardware]
    if isinstance(hardware, Kernel):
        return [hardware, Kernel(hardware.model, promote_every=64, split_k=3)]
    return [hardware, Kernel(hardware, promote_every=64, split_k=3)]


@pytest.mark.parametrize(
    ("hardware", "a", "b"),
    [
        quick_if(case[0] is None, *case)
        for case in [
            (None, scaled("e4m3"), NVFP4),
            ("ideal", scaled("e5m2"), scaled("e5m2")),
            ("hopper", FP8, unscaled("e5m2")),
            (PROMOTED, scaled("e4m3", 128), FP8),
            ("gfx942", unscaled("e4m3fnuz"), unscaled("e5m2fnuz")),
            ("gfx950", scaled("e5m2"), scaled("e2m1")),
            ("gfx1250_f16", FP8, FP8),
            ("blackwell", NVFP4, NVFP4),
            (COARSE, scaled("e3m2"), scaled("e2m1", 32, "e5m3")),
        ]
    ],
    ids=str,
)
def test_awkward_operands_stay_within_the_bound(hardware, a, b):
    rng = np.random.default_rng(0)
    for style in STYLES * 2:
        left, right, c = random_case(rng, a, b, style, (M, K, N)).arguments()
        check(left, right.mT, c, hardware, variants(hardware), rng)


def operand(values, format):
    return (
        jnp.asarray(values, format) if "float" in str(format)[:8] else mx.quantize(values, format)
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("hardware", "a", "b"),
    [
        ("hopper", "bfloat16", "bfloat16"),
        ("gfx950", "bfloat16", "nvfp4"),
        ("volta_f16", "float16", "float16"),
        ("ampere", "tf32", "tf32"),
        (PROMOTED, DEEPSEEK, DEEPSEEK),
    ],
    ids=str,
)
def test_wide_operands_and_scales_stay_within_the_bound(hardware, a, b):
    rng, reach = np.random.default_rng(0), 12 if a == "float16" else 70
    for trial in range(12):
        sizes = 2.0 ** (rng.integers(-reach, reach // 2) * (trial > 3))
        x, y = (
            rng.standard_normal((n, K)) * sizes * 2.0 ** rng.integers(-4 * (trial % 4), 1, (n, K))
            for n in (M, N)
        )
        x, y = (abs(v) if trial % 3 == 0 else v for v in (x, y))
        left, right = operand(x.astype("f4"), a), operand(y.astype("f4"), b)
        got = check(left, right, None, hardware, variants(hardware), rng)
        limit = testing.bound(left, right.mT, hardware=hardware)
        assert (abs(got - wide(left) @ wide(right).T) <= limit).all()
        assert trial > 3 or (limit < 0.1 * abs(wide(left)) @ abs(wide(right)).T).all()


@pytest.mark.exhaustive
def test_the_worst_order_comes_near_the_bound():
    """One large product first, and then many that each lose almost a last place."""
    x = np.float32([[256] + [1.875 * 2**-3] * (K - 1)])
    y = np.float32([[256] + [32] * (K - 1)])
    a, b = (mx.quantize(v, mx.Format("e4m3", None)) for v in (x, y))
    error = abs(mx.scaled_matmul(a, b.mT, hardware="hopper").item() - (x @ y.T).item())
    assert 0.75 < error / testing.bound(a, b.mT, hardware="hopper").item() <= 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("hardware", "a", "b", "k"),
    [
        ("gfx950", "mxfp8", "mxfp4", K),
        ("blackwell", "nvfp4", "nvfp4", 4096),
        ("hopper", "fp8_e4m3", "fp8_e5m2", 4096),
        (PROMOTED, DEEPSEEK, dataclasses.replace(DEEPSEEK, block=(128, 128)), K),
        ("ada_f16", "float16", "float16", K),
        ("gfx942", "bfloat16", "mxfp6_e3m2", 100),
    ],
    ids=str,
)
def test_certain_operands_give_the_true_product(hardware, a, b, k):
    a, b = testing.certain_operands(M, k, N, a, b, hardware=hardware)
    true = np.asarray(mx.dequantize(a), float) @ np.asarray(mx.dequantize(b), float)
    assert not testing.bound(a, b, hardware=hardware).any() and len(np.unique(true)) > M * N // 3
    assert_same_bits(mx.scaled_matmul(a, b, hardware=hardware), true.astype(np.float32))


@pytest.mark.exhaustive
def test_certain_operands_vary():
    a, b = testing.certain_operands(M, K, N, "mxfp8", "mxfp4", hardware="gfx950")
    assert len(np.unique(b.codes)) == 15 and {1, 9} < set(np.unique(a.codes))
    assert all(np.ptp(np.asarray(x.scales), axis=axis).all() for x in (a, b) for axis in (0, 1))
    other, _ = testing.certain_operands(M, K, N, "mxfp8", "mxfp4", hardware="gfx950", seed=1)
    assert (other.codes != a.codes).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: testing.certain_operands(M, K, N, "nf4"), "no common step"),
        (lambda: testing.certain_operands(M, -1, N, "mxfp4"), "not negative"),
        (lambda: testing.certain_operands(M, K, N, "mxfp4", hardware="hopper"), "cannot multiply"),
        (lambda: testing.bound(*[normal(4, 4).astype("f2")] * 2, dtype=int), "must be float32"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
