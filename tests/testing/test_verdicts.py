"""Mistakes made in NumPy on a kernel's bytes, and what the verdicts say about them."""

import functools

import ml_dtypes
import numpy as np
import pytest

import mxjax as mx
from mxjax import testing
from mxjax.isa import shuffles
from tests.support import normal, quick_if

M, K, N = 32, 256, 64
BF16 = ml_dtypes.bfloat16


@functools.cache
def operands(format="mxfp4"):
    a, b = (normal(n, K) * 2 ** normal(n, K // 16).repeat(16, 1) for n in (M, N))
    return mx.quantize(a, "mxfp8"), mx.quantize(b, format)


def changed(q, data=lambda x: x, scales=lambda x: x, tensor_scale=lambda x: x):
    parts = [None if x is None else np.asarray(x) for x in q.to_packed()]
    raw = data(parts[0].view(np.uint8)), scales(parts[1].view(np.uint8))
    return mx.MXArray.from_packed(*raw, q.format, -1, tensor_scale(parts[2]))


def product(a, b):
    return np.asarray(mx.dequantize(a)) @ np.asarray(mx.dequantize(b)).T


def nibbles(x):
    return x >> 4 | x << 4


def consecutive(x):
    """Lane group g holds k from 32 g on, but its two halves count as 16 g and 64 + 16 g on."""
    return x.reshape(M, -1, 4, 2, 16).swapaxes(2, 3).reshape(x.shape)


AMD = shuffles.gfx950_scale_16x16


@pytest.mark.parametrize(
    ("cause", "left", "right"),
    [
        (None, {}, {}),
        ("swapped nibbles in b", {}, {"data": nibbles}),
        ("elements in the wrong lanes in a", {"data": consecutive}, {}),
        ("transposed scales in b", {}, {"scales": lambda x: x.T.reshape(x.shape)}),
        ("shuffled scales in a and b", {"scales": AMD.shuffle}, {"scales": AMD.shuffle}),
        ("unshuffled scales in b", {}, {"scales": AMD.unshuffle}),
        (
            "misshuffled scales in a",
            {"scales": lambda x: shuffles.gfx950_scale_32x32.unshuffle(AMD.shuffle(x))},
            {},
        ),
        ("scales off by one in b", {}, {"scales": lambda x: np.roll(x, 1)}),
        ("missing scales in b", {}, {"scales": lambda x: np.full_like(x, 127)}),
        quick_if(
            False, "flushed subnormals in a", {"data": lambda x: np.where(x & 0x78, x, 0)}, {}
        ),
        ("unknown", {"data": lambda x: x ^ 1}, {}),
    ],
)
def test_mistakes_in_the_bytes(cause, left, right):
    a, b = operands()
    if "flushed" in str(cause):
        a, b = testing.certain_operands(M, K, N, "mxfp8", "mxfp4", hardware="gfx950")
        b = b.mT
    got = product(changed(a, **left), changed(b, **right))
    for dtype in (np.float32, BF16):
        verdict = testing.explain(got.astype(dtype), a, b.mT, hardware="gfx950")
        assert (verdict.cause, verdict.wrong.any()) == (cause, cause is not None), str(verdict)


def test_mistakes_in_the_epilogue():
    a, b = operands()
    c, exact = normal(M, N), product(a, b)
    assert testing.explain(exact, a, b.mT, c).cause == "a missing c"
    cut = (exact.view(np.uint32) >> 16).astype(np.uint16).view(BF16)
    assert testing.explain(cut, a, b.mT).cause == "a truncated result"
    assert "about 1.3 times" in testing.explain(exact * np.float32(1.3), a, b.mT).report


def test_the_report_shows_where_errors_lie():
    a, b = operands()
    got = product(a, b)
    got[16:20, 32:] = np.nan
    with pytest.raises(AssertionError) as error:
        testing.assert_matmul(got, a, b.mT)
    lines = str(error.value).splitlines()
    assert lines[0].startswith("128 of 2048 outputs are wrong. The worst, at [16, 32], is nan")
    assert lines[1:4] == [
        "None of the usual mistakes fits.",
        "None of them is finite.",
        "Rows: 16-19. Columns: 32-63.",
    ]
    assert lines[5:] == ["." * 64] * 8 + ["." * 32 + "#" * 32] * 2 + ["." * 64] * 6


def test_a_result_that_was_never_stored_has_no_cause():
    a, b = operands()
    verdict = testing.explain(np.zeros((M, N), np.float32), a, b.mT)
    assert verdict.cause == "unknown" and "All of them are zero" in verdict.report


def test_a_cause_may_leave_a_few_outputs():
    a, b = operands()
    got = product(a, changed(b, data=nibbles))
    got[-1] = 7e9
    assert "swapped nibbles in b" in (report := testing.explain(got, a, b.mT).report)
    assert "all but 64 outputs" in report


@pytest.mark.exhaustive
def test_stacks_rows_with_their_own_scales_and_tiles():
    a = mx.quantize(normal(2, M, K), mx.Quantizer("nvfp4", per_row=True))
    b = mx.quantize(normal(K, N), mx.Format("e4m3", (128, 16), "float32"), 0)
    right = np.asarray(mx.dequantize(a)) @ np.asarray(mx.dequantize(b))
    testing.assert_matmul(right, a, b)
    unscaled = right / np.asarray(a.tensor_scale)
    assert testing.explain(unscaled, a, b).cause == "a missing tensor scale in a"
    right[1, 3] = 0
    assert "Matrices: 1.\nRows: 3. Columns: all." in testing.explain(right, a, b).report


def test_a_pass_under_a_loose_bound_warns():
    a, b = (mx.quantize(normal(n, K), "fp8_e4m3") for n in (M, N))
    with pytest.warns(UserWarning, match=r"median bound is 0\.2.*certain_operands"):
        testing.assert_matmul(product(a, b), a, b.mT, hardware="hopper")


def test_empty_and_unfit_results():
    a, b = operands()
    testing.assert_matmul(np.zeros((0, 3), "f4"), np.zeros((0, 8), BF16), np.ones((8, 3), BF16))
    nothing = np.zeros((2, 0), BF16)
    assert (
        testing.explain(np.ones((2, 2), "f4"), nothing, nothing.T, hardware="hopper").cause
        == "unknown"
    )
    with pytest.raises(ValueError, match=r"must have shape \(32, 64\)"):
        testing.explain(product(a, b).T, a, b.mT)
    with pytest.raises(TypeError, match="as the kernel wrote it"):
        testing.explain(product(a, b).astype(float), a, b.mT)


X = normal(M, K).astype(BF16)
X[0, 0] = 4.75  # This tensor scale makes many ties.


@pytest.mark.parametrize(
    ("format", "change", "cause"),
    [
        ("mxfp4", {}, None),
        ("mxfp4", {"data": nibbles}, "swapped nibbles"),
        ("mxfp4", {"scales": AMD.shuffle}, "shuffled scales"),
        ("mxfp4", {"data": lambda x: np.where(x & 15 == 8, x & 0xF0, x)}, "the sign of zero"),
        quick_if(False, "nvfp4", {"tensor_scale": np.reciprocal}, "an inverted tensor scale"),
        quick_if(False, "mxfp4", {"data": lambda x: x ^ 2}, "unknown"),
    ],
)
def test_mistakes_in_a_quantiser(format, change, cause):
    got = changed(mx.quantize(X, format), **change)
    assert testing.explain_quantized(got, X, format).cause == cause
    if cause:
        with pytest.raises(AssertionError, match="differ from those of Quantizer"):
            testing.assert_quantized(got, X, format)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "quantizer",
    [
        mx.Quantizer("mxfp4", "ceil", "nearest_away"),
        mx.Quantizer.like("transformer-engine", "nvfp4"),
    ],
    ids=str,
)
def test_whose_arithmetic_it_is(quantizer):
    got = mx.quantize(X, quantizer)
    assert repr(quantizer) in testing.explain_quantized(got, X, quantizer.format).report
    matches = testing.matching_quantizers(got, X)
    assert quantizer in matches and len(matches) < 4


@pytest.mark.exhaustive
def test_a_stochastic_quantiser():
    noisy = mx.Quantizer("mxfp4", "ceil", "stochastic")
    words = np.random.default_rng(0).integers(0, 2**32, X.shape, np.uint32)
    got = mx.quantize(X, noisy, seeds=words)
    testing.assert_quantized(got, X, noisy, seeds=words)
    verdict = testing.explain_quantized(got, X, "mxfp4")
    assert verdict.cause == "a stochastic or unknown rounding" and "'ceil'" in verdict.report
