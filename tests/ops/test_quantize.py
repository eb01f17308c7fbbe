"""Codes, scales and values against the slow reference."""

import functools
from fractions import Fraction

import jax
import ml_dtypes
import numpy as np
import pytest

import mxjax as mx
from mxjax._src.formats import floats
from tests import reference
from tests.ops import sweeps
from tests.support import (
    DTYPES,
    MX,
    NAMED,
    ROUNDINGS,
    as_format,
    assert_same_bits,
    awkward,
    check_against_reference,
    normal,
    quick_if,
)

OWN = [
    ("e1m2", 8, "e8m0", False),
    ("int4", 5, "e8m0", False),
    ("e2m2", 64, "e8m0", False),
    ("e2m1", (32, 32), "e8m0", False),
    ("e2m1", (16, 16), "e4m3", True),
    ("e2m1", 16, "e5m3", False),
    ("int8", 24, "e5m3", True),
    ("e5m2", (3, 3), "e4m3", False),
    ("e4m3", None, None, False),
]


def rules_for(spec):
    element, _, scale, _ = reference.FORMATS.get(spec, spec)
    if scale == "e8m0":
        return ["floor", "ceil", "even", "rceil", "search"]
    return ["nearest"] + ["search"] * bool(scale) + ["four_over_six"] * (element == "e2m1")


def check_random_case(spec, seed):
    rng = np.random.default_rng([seed, *repr(spec).encode()])
    _, block, _, two_levels = reference.FORMATS.get(spec, spec)
    tiled = isinstance(block, tuple)
    shape = [(70,), (3, 64), (33, 19), (2, 35, 3), (2, 1, 3, 17)][rng.integers(int(tiled), 5)]
    axis = int(rng.integers(-2 if tiled else -len(shape), 0))
    dtype, rounding = DTYPES[seed % 3], ROUNDINGS[rng.integers(4)]
    rule = str(rng.choice(rules_for(spec)))
    per_row = two_levels and not tiled and rng.random() < 0.3
    for _ in range(8):
        x = awkward(rng, shape, dtype)
        check_against_reference(x, spec, axis, rule, rounding, per_row=per_row)


@pytest.mark.parametrize("spec", NAMED + OWN, ids=str)
@pytest.mark.parametrize("seed", [quick_if(seed == 1, seed) for seed in range(18)])
def test_random_shapes_axes_types_and_settings(spec, seed):
    check_random_case(spec, seed)


@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil", "search"])
@pytest.mark.parametrize("format", [quick_if(f in ("mxfp8_e4m3", "mxint8"), f) for f in MX])
def test_scale_thresholds_in_every_binade(format, rule):
    fractions = [0, 0x400000, 0x600000, 0x700000, 0x780000, 0x7E0000, 0x7F0000]
    exponents = np.arange(255)[:: 23 if rule == "search" else 1]
    bits = (exponents[:, None, None] << 23) + np.array(fractions)[:, None] + [-1, 0, 1]
    subnormal = (1 << np.arange(23))[:, None] + [-1, 0, 1]
    bits = np.concatenate([bits.ravel().clip(0), subnormal.ravel(), [0x7F7FFFFF]])
    check_against_reference(bits.astype(np.int32).view(np.float32)[:, None], format, rule=rule)


@pytest.mark.parametrize("rounding", [quick_if(r == "nearest_even", r) for r in ROUNDINGS])
@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("scale_codes", [(0, 1, 9, 127, 254), quick_if(False, range(255))])
def test_float32_rounding_boundaries_under_each_scale(format, rounding, scale_codes):
    grid = np.array(reference.grid(reference.FORMATS[format][0]), float)
    points = np.resize(
        np.concatenate([grid[1:], (grid[1:] + grid[:-1]) / 2]), (len(grid) // 5 + 1, 10)
    )
    rows = []
    for code in scale_codes:
        scale = 2.0 ** min(code - 127, 127 - int(np.log2(grid[-1])))
        bits = (points * scale).astype(np.float32).view(np.int32)[..., None] + np.int32([-1, 0, 1])
        anchors = np.broadcast_to(
            np.float32([1, -1]) * np.float32(grid[-1] * scale), (len(bits), 2)
        )
        rows.append(np.hstack([bits.reshape(-1, 30).view(np.float32), anchors]))
    check_against_reference(np.vstack(rows), format, rounding=rounding)


def swept(x, *arguments, **options):
    """The reference for long sweeps, once it has matched the slow one on some rows of this one."""
    rows = x[np.random.default_rng(0).integers(len(x), size=2**16 // 128 // x[0].size or 1)]
    for some in (rows, x[-1:]):
        expected = reference.quantize(some, *arguments, **options)
        assert_same_bits(sweeps.quantize(some, *arguments, **options), expected)
    return sweeps.quantize(x, *arguments, **options)


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", NAMED)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_every_16_bit_pattern(format, dtype):
    check = functools.partial(check_against_reference, oracle=swept)
    patterns = np.arange(2**16, dtype=np.uint16)
    # Neighbours share a block; then blocks span several binades; then each value sets a scale.
    near, wide = patterns.reshape(-1, 32), patterns.reshape(-1, 32, 32).swapaxes(1, 2)
    for rounding in ROUNDINGS:
        check(wide.view(dtype), format, rounding=rounding)
    check(near.view(dtype), format, per_row=format not in MX)
    for rule in ["floor", "ceil", "even", "rceil"] * (format in MX):
        check(patterns[:, None].view(dtype), format, rule=rule)


@pytest.mark.parametrize("spec", NAMED + OWN[:3] + OWN[5:7], ids=str)
def test_every_code_under_every_scale_code(spec):
    element, _, scale, two_levels = reference.FORMATS.get(spec, spec)
    codes = np.tile(np.arange(2 ** reference.width(element), dtype=np.uint8), (256, 1))
    format = mx.Quantizer(as_format(spec)).format
    blocks = -(-codes.shape[1] // (format.block or 1))
    scales = np.repeat(np.arange(256, dtype=np.uint8)[:, None], blocks, 1) if scale else None
    for g in [None, *np.float32([0.3, 1e-40, 3e-37, 1e36])] if two_levels else [None]:
        q = mx.MXArray.from_codes(codes, scales, format, tensor_scale=g)
        for dtype in DTYPES:
            limit = ml_dtypes.finfo(dtype).max
            expected = reference.dequantize(codes, scales, g, spec, -1, dtype, limit)
            assert_same_bits(mx.dequantize(q, dtype), expected)


@pytest.mark.parametrize("rounding", [quick_if(r == "nearest_even", r) for r in ROUNDINGS])
@pytest.mark.parametrize("spec", ["nvfp4", "fp8_e4m3", OWN[6]], ids=str)
def test_division_by_float_scales_is_exact_at_every_boundary(spec, rounding):
    element, block, scale, _ = reference.FORMATS.get(spec, spec)
    rng = np.random.default_rng(1)
    grid = np.array(reference.grid(element), float)
    points = np.concatenate([grid[1:], (grid[1:] + grid[:-1]) / 2])
    g = np.ldexp(rng.uniform(1, 2, (150, 1)), rng.integers(-135, 90, (150, 1))).astype(np.float32)
    g[::3] = g[::3].astype(ml_dtypes.bfloat16).clip(1e-38)  # Few bits make exact ties.
    b = rng.choice(np.array(reference.grid(scale)[1:], float), (150, 1)) if scale else 1.0
    x = rng.choice(points, (150, block or 32))
    x[:, 0] = grid[-1]
    bits = (x * b * g).astype(np.float32).view(np.int32) + rng.integers(-1, 2, x.shape, np.int32)
    check_against_reference(bits.clip(0).view(np.float32), spec, rounding=rounding, g=g)


def test_headroom():
    x = normal(8, 64)
    q = mx.quantize(x, mx.Quantizer("nvfp4", headroom=16 / 17))
    expected = reference.quantize(x, "nvfp4", headroom=Fraction(16, 17))
    assert_same_bits((q.codes, q.scales, q.tensor_scale), expected)
    units = np.repeat(q.to_ml_dtypes()[1].astype(np.float64), 16, 1) * float(q.tensor_scale)
    assert np.abs(x / units).max() <= 6


@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
def test_quantising_twice_keeps_the_values(rule):
    once = mx.fake_quantize(normal(64, 128), mx.Quantizer("mxfp4", rule))
    assert_same_bits(mx.fake_quantize(once, mx.Quantizer("mxfp4", rule)), once)


@pytest.mark.parametrize("rounding", [quick_if(r == "nearest_even", r) for r in ROUNDINGS])
def test_search_settles_ties_and_near_ties_exactly(rounding):
    """Few values on a coarse grid tie under several scales, and one last place then decides."""
    rng = np.random.default_rng(2)
    x = np.float32(rng.integers(1, 25, (40, 16)) * (rng.random((40, 16)) < 0.15))
    nudged = x.view(np.int32) + (x > 0) * rng.integers(-1, 2, x.shape, np.int32)
    x = np.vstack([x, nudged.view(np.float32)])
    check_against_reference(x, "nvfp4", rule="search", rounding=rounding, g=np.float32(1 / 16))


@pytest.mark.parametrize("moderate", [True, quick_if(False, False)])
def test_a_quotient_for_a_codebook_is_rounded_once(moderate):
    rng = np.random.default_rng(3)
    x, y = np.ldexp(rng.uniform(1, 2, (2, 2**16)), rng.integers(-30, 30, (2, 2**16))).astype("f4")
    x[::2] = np.nextafter(y[::2] * 4, rng.choice(np.float32([0, np.inf]), 2**15))
    divide = jax.jit(functools.partial(floats.rounded_quotient, moderate=moderate))
    with jax.numpy_dtype_promotion("standard"):
        assert_same_bits(divide(x.view(np.int32), y), (x / y).view(np.int32))
