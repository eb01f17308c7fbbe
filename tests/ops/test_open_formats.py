"""Wide and custom scales, rectangular tiles, codebooks, given scales and slices."""

import bisect
import itertools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import mxjax as mx
from tests import reference
from tests.hardware import reference as units
from tests.support import assert_same_bits, awkward, normal, quick_if

BOOK = [-1, -0.4, 0, 0.3, 1]
# Mantissa bits, least normal exponent and largest value.
SCALES = {
    "float32": (23, -126, float(np.finfo(np.float32).max)),
    "bfloat16": (7, -126, float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)),
    "float16": (10, -14, 65504),
    "e5m2": (2, -14, 57344),
    "e3m2": (2, -2, 28),
    mx.Element(4, 4, specials="nan", signed=False): (4, -6, 480),
}
FLOAT_MAX = Fraction(float(np.finfo(np.float32).max))


def nearest_scale(x, scale):
    bits, least, largest = SCALES[scale]
    if x == 0:
        return x
    step = reference.TWO ** (max(reference.log2(x), least) - bits)
    steps = round(x / step)
    if least == -126:  # These never flush a block, and float32's subnormals round up.
        steps = math.ceil(x / step) if bits == 23 and steps < 2**23 else max(steps, 1)
    return min(steps * step, Fraction(largest))


def nearest_element(x, element):
    if isinstance(element, str):
        grid = reference.grid(element)
        return grid[reference.round_magnitude(abs(x), element)] * (-1 if x < 0 else 1)
    table = [Fraction(float(value)) for value in np.float32(element)]
    x = x and reference.float32(abs(x)) * (-1 if x < 0 else 1)
    return table[bisect.bisect_left([(a + b) / 2 for a, b in itertools.pairwise(table)], x)]


def expected(x, element, block, scale):
    """Scales and decoded values of a matrix in tiles, in fractions."""
    top = (
        reference.grid(element)[-1]
        if isinstance(element, str)
        else Fraction(max(map(abs, element)))
    )
    scales, values = (
        np.zeros([-(-n // s) for n, s in zip(x.shape, block, strict=True)]),
        np.zeros(x.shape),
    )
    for index in np.ndindex(scales.shape):
        where = tuple(slice(i * s, (i + 1) * s) for i, s in zip(index, block, strict=True))
        if not np.isfinite(tile := x[where].astype(float)).all():
            scales[index] = values[where] = np.nan
            continue
        scales[index] = s = nearest_scale(Fraction(abs(tile).max()) / top, scale)
        for place, value in np.ndenumerate(tile):
            product = s and nearest_element(Fraction(value) / s, element) * s
            size = product and min(reference.float32(abs(product)), FLOAT_MAX)
            values[where][place] = -size if product < 0 else size
    return scales.astype(np.float32), values.astype(np.float32)


@pytest.mark.parametrize(
    ("element", "block", "scale"),
    [
        quick_if(True, "e4m3", (1, 16), "float32"),
        quick_if(True, BOOK, (2, 8), "bfloat16"),
        quick_if(False, "e2m1", (4, 2), "float32"),
        quick_if(False, "int8", (1, 16), "bfloat16"),
        quick_if(False, [-0.5, 0.25, 2], (1, 5), "float32"),
        quick_if(False, list(np.linspace(-1, 1, 200) ** 3), (1, 16), "float16"),
        *(quick_if(False, "e2m1", (1, 16), scale) for scale in list(SCALES)[2:]),
    ],
    ids=lambda x: str(x)[:24],
)
def test_against_fractions(element, block, scale):
    own = element if isinstance(element, str) else mx.Element.codebook(element)
    format = mx.Format(own, block[1] if block[0] == 1 else block, scale)
    rng = np.random.default_rng(0)
    for x in [
        normal(5, 37),
        np.zeros((5, 37), np.float32),
        *(awkward(rng, (5, 37)) for _ in range(14)),
    ]:
        q, (scales, values) = mx.quantize(x, format), expected(x, element, block, scale)
        assert_same_bits(q.scale_values, scales)
        # The reference has no negative zero, and NumPy keeps subnormals when it adds.
        assert_same_bits(np.asarray(mx.dequantize(q)) + 0, values + 0)
        assert_same_bits(mx.fake_quantize(x, format), mx.dequantize(q))
    assert_same_bits(mx.dequantize(q.mT), mx.dequantize(q).mT)
    assert_same_bits(mx.quantize(x.T, format.mT, axis=0), q.mT)
    assert_same_bits(mx.MXArray.from_codes(q.codes, q.scales, format), q)


def test_float32_scales_are_numpys():
    x = normal(200, 300)
    q = mx.quantize(x, mx.Format("e4m3", (128, 128), "float32"))
    tiles = np.pad(x, [(0, 56), (0, 84)]).reshape(2, 128, 3, 128)
    scales = abs(tiles).max((1, 3), keepdims=True) / np.float32(448)
    elements = (tiles / scales).astype(ml_dtypes.float8_e4m3fn)
    assert_same_bits(q.scale_values, scales[:, 0, :, 0])
    assert_same_bits(mx.dequantize(q), (elements * scales).reshape(256, 384)[:200, :300])
    assert_same_bits(mx.MXArray.from_ml_dtypes(*q.to_ml_dtypes(), q.format), q)
    assert_same_bits(mx.MXArray.from_codes(q.codes, q.scale_values, q.format), q)
    assert (q.nbytes, q.format.bits_per_value) == (200 * 300 + 6 * 4, 8 + 32 / 128**2)


@pytest.mark.parametrize(
    ("rounding", "values"),
    [
        ("nearest_even", [-1, -0.5, 0, 0, 0.25, 0.25, 1]),
        ("nearest_away", [-1, -0.5, 0, 0.25, 0.25, 1, 1]),
        ("nearest_toward_zero", [-0.5, 0, 0, 0, 0.25, 0.25, 1]),
        ("truncate", [-0.5, 0, 0, 0, 0.25, 0.25, 1]),
    ],
)
def test_a_codebooks_roundings(rounding, values):
    book, x = mx.Element.codebook([1, 0.25, 0, -0.5, -1]), [-0.75, -0.25, 0, 0.125, 0.25, 0.625, 7]
    assert mx.stages.ROUNDINGS[rounding](np.float32(x), book).tolist() == values


def test_a_codebook_rounds_stochastically_without_bias():
    x = np.tile(np.float32([1, -0.7, 0.1, 0.3]), (1 << 14, 1))
    noisy = mx.Quantizer(mx.Format(mx.Element.codebook(BOOK), 4, "float32"), rounding="stochastic")
    y = np.asarray(mx.fake_quantize(x, noisy, key=jax.random.key(0)))
    np.testing.assert_allclose(y.mean(0, dtype=float), x[0], atol=0.01)
    assert [len(np.unique(column)) for column in y.T] == [1, 2, 2, 1]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "format",
    [
        "nf4",
        mx.Format("e2m1", 16, "float32"),
        mx.Format("nf4", 32),
        mx.Format("nf4", 16, "e4m3", True),
    ],
    ids=str,
)
def test_search_is_never_worse(format):
    x = normal(64, 64) ** 3
    plain, best = (
        np.square(mx.fake_quantize(x, mx.Quantizer(format, r)) - x) for r in (None, "search")
    )
    assert (best.sum(1) <= plain.sum(1) * (1 + 1e-6)).all() and best.sum() < plain.sum()
    assert best.sum() < 0.05 * np.square(x).sum()


@pytest.mark.parametrize(
    ("left", "right"),
    [
        quick_if(True, mx.Format("e4m3", 16, "float32"), None),
        quick_if(False, None, "mxfp4"),
        quick_if(False, None, None),
        quick_if(False, "nf4", mx.Format("e2m1", (8, 2))),
    ],
    ids=str,
)
def test_the_ideal_sum_takes_anything(left, right):
    rng, recipe = np.random.default_rng(0), mx.Recipe(mx.Matmul(left, right, "ideal"))
    for _ in range(12):
        x, w = awkward(rng, (3, 37)), awkward(rng, (37, 2))
        a, b = (
            np.asarray(mx.fake_quantize(t, f, i) if f else t)
            for t, f, i in [(x, left, 1), (w, right, 0)]
        )
        rows, columns = ([[(float(v),) for v in row] for row in t] for t in (a, b.T))
        bits = np.uint32(
            [[units.dot(row, column, 0.0, None) for column in columns] for row in rows]
        )
        found = np.asarray(mx.einsum("mk,kn->mn", x, w, recipe=recipe))
        assert_same_bits(found + 0, bits.view(np.float32) + 0)


def test_a_device_takes_the_side_of_a_tile_that_it_contracts():
    a, b = mx.quantize(normal(6, 64), mx.Format("e4m3", (2, 32))), normal(64, 5)
    b = mx.quantize(b, mx.Format("e2m1", (32, 4)), axis=0)
    rows = mx.MXArray.from_codes(a.codes, a.scales.repeat(2, 0), "mxfp8")
    columns = mx.MXArray.from_codes(b.codes, b.scales.repeat(4, 1)[:, :5], "mxfp4", axis=0)
    found, wanted = (
        mx.scaled_matmul(*pair, hardware="gfx950") for pair in [(a, b), (rows, columns)]
    )
    assert_same_bits(found, wanted)
    with pytest.raises(ValueError, match="cannot multiply"):
        mx.scaled_matmul(a, mx.quantize(normal(64, 5), "nf4", 0), hardware="gfx950")


@pytest.mark.parametrize(
    "format", ["mxfp4", "nvfp4", quick_if(False, "nf4"), quick_if(False, "mxfp8")]
)
def test_a_tensors_own_scales_can_be_given_back(format):
    rng = np.random.default_rng(0)
    for x in (awkward(rng, (5, 37)) * (rng.random((5, 1)) < 0.8) for _ in range(12)):
        q = mx.quantize(x, format)
        assert_same_bits(mx.quantize(x, format, scales=q.scale_values), q)


@pytest.mark.parametrize(
    "format", ["mxfp4", quick_if(False, "mxfp8_e5m2"), quick_if(False, "mxint8")]
)
def test_any_scale_saturates_and_stays_finite(format):
    x = np.float32([[3.4e38, -1, 1e-40, 0]] * 255)
    scales = np.ldexp(np.float32(1), np.arange(-127, 128))[:, None]
    q = mx.quantize(x, format, scales=scales)
    assert q.scales.ravel().tolist() == list(range(255))
    grid = reference.grid(reference.FORMATS[format][0])
    for scale, row in zip(
        scales[:, 0].tolist(), np.asarray(mx.dequantize(q)).tolist(), strict=True
    ):
        held = [value * Fraction(scale) for value in grid if value * Fraction(scale) <= FLOAT_MAX]
        best = [
            min(held, key=lambda v, t=t: abs(v - Fraction(abs(t)))) for t in x[0, [0, 2]].tolist()
        ]
        assert [row[0], row[2]] == best and row[1] <= 0 == row[3]


def test_given_scales_are_rounded_and_checked():
    x, run = np.ones((6, 32), np.float32), jax.jit(lambda x, s: mx.quantize(x, "mxfp4", scales=s))
    wanted = np.float32([[1.4], [1.5], [3], [0], [-1], [np.inf]])
    np.testing.assert_array_equal(run(x, wanted).scale_values[:, 0], [1, 2, 2, *[np.nan] * 3])
    for scales, message in [
        (wanted, "positive"),
        (wanted[:2], r"shape \(6, 1\)"),
        (np.uint8(wanted[:1]), "floats"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mx.quantize(x, "mxfp4", scales=scales)
    with pytest.raises(ValueError, match="Leave scales out"):
        mx.quantize(x, "fp8_e4m3", scales=1.0)


@pytest.mark.parametrize(
    ("format", "gradient", "axis"),
    [
        quick_if(True, mx.Format("e2m1", 16, "float32"), "identity", 1),
        quick_if(True, mx.Format("e2m1", 16, "float32"), "lsq", 1),
        quick_if(False, mx.Format("e2m1", 16, "e4m3", True), "clip", 0),
        quick_if(False, mx.Format("e2m1", 16), "smooth", 0),
    ],
    ids=str,
)
def test_the_gradient_of_given_scales(format, gradient, axis):
    g, quantizer = 0.5 if format.tensor_scale else None, mx.Quantizer(format, gradient=gradient)
    x, dy, s = normal(3, 37) * 2, normal(3, 37, seed=1), np.float32([[0.5, 0.25, 1]] * 3)

    def loss(x, s):
        turn = jnp.transpose if axis == 0 else jnp.asarray
        return (
            turn(mx.fake_quantize(turn(x), quantizer, axis, scales=turn(s), tensor_scale=g)) * dy
        ).sum()

    dx, ds = jax.jit(jax.grad(loss, (0, 1)))(x, s)
    v = x / s.repeat(16, 1)[:, :37] / (g or 1)
    rounded, inside = v.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(float), abs(v) < 6
    slope = smooth_slope(v) if gradient == "smooth" else inside | (gradient == "identity")
    terms = np.pad(dy * (rounded - v * slope * inside) * (g or 1), [(0, 0), (0, 11)])
    np.testing.assert_allclose(dx, dy * slope, rtol=1e-4)
    np.testing.assert_allclose(
        ds, terms.reshape(3, 3, 16).sum(-1) / (96**0.5 if gradient == "lsq" else 1), atol=1e-4
    )
    assert not inside.all()


def smooth_slope(v):
    grid = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    above = np.searchsorted(grid, abs(v), "right").clip(1, 7)
    middle, half = (grid[above] + grid[above - 1]) / 2, (grid[above] - grid[above - 1]) / 2
    return np.minimum(3, (abs(abs(v) - middle) / half) ** -0.8 / 5) * (abs(v) <= 6)


def test_a_static_tensor_scale_is_a_given_one():
    x, static = normal(5, 37), mx.Quantizer("nvfp4", tensor_scale=0.003)
    assert_same_bits(mx.quantize(x, static), mx.quantize(x, "nvfp4", tensor_scale=0.003))
    assert mx.quantize(x, static, tensor_scale=2.0).tensor_scale == 2
    assert mx.Recipe(mx.Matmul(static)).per_token().forward.lhs == static


@pytest.mark.parametrize(
    ("quantizer", "axis"),
    [
        quick_if(True, mx.Quantizer("nvfp4", per_row=True), 1),
        quick_if(False, mx.Format("e2m3", 16), 2),
        quick_if(False, mx.Format("nf4", (16, 8), "bfloat16"), 2),
        quick_if(False, "fp8_e4m3", 0),
    ],
    ids=str,
)
def test_slices(quantizer, axis):
    q = mx.quantize(normal(3, 37, 40), quantizer, axis)
    values, s = np.asarray(mx.dequantize(q)), np.s_
    cases = [s[1:], s[::-2, 16:], s[..., 16:32], s[:, :32, 32:], s[:, 32:16]]
    cases += [s[-1], s[[2, 0]], s[1, 16:]] * (axis != 0) + [s[:, :, 3], s[:, :16, 5:9]] * (
        axis != 2
    )
    for index in cases:
        assert_same_bits(mx.dequantize(q[index]), values[index])
    for index in [
        s[3],
        s[None],
        s[0, 0, 0, 0],
        s[1.0],
        s[[0], :, [0]],
        *[s[:, 3:, 3:], s[:, ::2, ::2]] * (axis != 0),
    ]:
        with pytest.raises(IndexError):
            q[index]


def test_a_slice_of_a_stack_keeps_its_own_tensor_scale():
    x = normal(3, 5, 37) * np.float32([[[1]], [[9]], [[0.1]]])
    stack = jax.vmap(lambda x: mx.quantize(x, "nvfp4"))(x)
    assert_same_bits(stack[1], mx.quantize(x[1], "nvfp4"))
    assert_same_bits(jax.jit(lambda q, i: q[i])(stack, 2), stack[2])
