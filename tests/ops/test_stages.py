"""A user's own scale rule, rounding and gradient."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxjax as mx
from mxjax import stages
from mxjax._src.xla.reductions import with_fused_maxima
from tests.support import assert_same_bits, awkward, normal, quick_if

KEY = jax.random.key(0)
X = normal(5, 37)


def floor(blocks, format):
    _, exponent = jnp.frexp(abs(blocks).max(-1))
    return jnp.ldexp(1.0, exponent - 1 - format.element.emax)


def half_mean(blocks, format):
    return abs(blocks).mean(-1) / 2


def toward_zero(scaled, element):
    low, high = element.neighbours(scaled)
    return jnp.where(
        scaled >= high, high, jnp.where(scaled < 0, jnp.where(scaled == low, low, high), low)
    )


@pytest.mark.parametrize(
    ("format", "axis"),
    [
        quick_if(True, "mxfp4", -1),
        quick_if(False, "mxfp8", 0),
        quick_if(False, mx.Format("e2m3", (4, 8)), 0),
    ],
    ids=str,
)
def test_a_rewrite_of_floor_is_floor(format, axis):
    for x in (X, X * np.float32(2**-40), np.where(X > 2, np.nan, X), X * (np.arange(37) > 31)):
        assert_same_bits(
            mx.quantize(x, mx.Quantizer(format, floor), axis), mx.quantize(x, format, axis)
        )


@pytest.mark.parametrize(
    "name", [quick_if(n == "even", n) for n in stages.SCALE_RULES if n != "ms_eden"]
)
def test_a_built_in_rule_gives_its_bits_through_the_public_interface(name):
    rule, rng = stages.SCALE_RULES[name], np.random.default_rng(0)
    format = mx.Format("e2m1", 32, "e4m3" if name in ("nearest", "four_over_six") else "e8m0")
    assert mx.Quantizer(format, rule) == mx.Quantizer(format, name)
    own = mx.Quantizer(format, lambda blocks, format: rule(blocks, format))
    for x in (awkward(rng, X.shape) for _ in range(12)):
        assert_same_bits(mx.quantize(x, own), mx.quantize(x, mx.Quantizer(format, name)))


def test_a_rule_sees_finite_blocks_over_the_tensor_scale():
    def rule(blocks, format):
        assert (blocks.dtype, blocks.shape, jnp.ones(1).dtype) == (
            np.float32,
            (5, 3, 16),
            np.float32,
        )
        return jnp.where(jnp.isfinite(blocks).all(), half_mean(blocks, format), 1.0)

    x = X.copy()
    x[0, 0], x[1] = np.inf, 0
    q = mx.quantize(x, mx.Quantizer("nvfp4", rule), tensor_scale=0.125)
    wanted = abs(np.pad(x, [(0, 0), (0, 11)])).reshape(5, 3, 16).mean(-1) * 4
    np.testing.assert_array_equal(
        q.scale_values, wanted.astype(jnp.float8_e4m3fn).astype(np.float32)
    )


@pytest.mark.parametrize("format", ["mxfp4", quick_if(False, "nvfp4"), quick_if(False, "nf4")])
def test_finite_values_stay_finite_under_a_rule_that_overflows_or_underflows(format):
    def rms(blocks, format):
        return jnp.sqrt(jnp.square(blocks).mean(-1)) / 2

    rng = np.random.default_rng(0)
    for x in (np.nan_to_num(awkward(rng, X.shape)) for _ in range(20)):
        y = np.asarray(mx.fake_quantize(x, mx.Quantizer(format, rms)))
        assert np.isfinite(y).all() and y.any() and not y[x == 0].any()


def test_a_scale_that_cannot_be_gives_nan_in_its_block_alone():
    def rule(blocks, format):
        return jnp.array([[0.0, 1], [-1, 1], [jnp.nan, 1], [jnp.inf, 1], [0, -1]])

    y = np.asarray(mx.fake_quantize(X * (np.arange(5) < 4)[:, None], mx.Quantizer("mxfp4", rule)))
    assert np.isnan(y[:4, :32]).all() and np.isfinite(y[:, 32:]).all() and not y[4].any()


@dataclasses.dataclass(frozen=True)
class Refit:
    """The least-squares scale for the elements that a first choice gave."""

    def __call__(self, blocks, format):
        return abs(blocks).max(-1) / format.element.max

    def refine(self, blocks, elements, scales):
        return (blocks * elements).sum(-1) / jnp.square(elements).sum(-1)


def test_a_rule_can_refine_its_scales():
    plain, refit = (mx.quantize(X, mx.Quantizer("nf4", rule)) for rule in (None, Refit()))
    elements = plain.format.element.grid[np.asarray(plain.codes)]
    assert_same_bits(refit.codes, plain.codes)
    # The block's 27 zeros of padding have the element zero.
    np.testing.assert_allclose(
        refit.scale_values[:, 0], (X * elements).sum(1) / (elements**2).sum(1), 1e-6
    )


@pytest.mark.parametrize(
    "format",
    ["mxfp4", quick_if(False, "nf4"), quick_if(False, "fp8_e5m2"), quick_if(False, "mxint8")],
)
def test_a_rewrite_of_truncation_is_truncation(format):
    rng, (own, built_in) = (
        np.random.default_rng(0),
        (mx.Quantizer(format, rounding=r) for r in (toward_zero, "truncate")),
    )
    for x in (awkward(rng, X.shape) for _ in range(12)):
        np.testing.assert_array_equal(mx.fake_quantize(x, own), mx.fake_quantize(x, built_in))


def test_a_rounding_cannot_break_zeros_or_the_range():
    def wild(scaled, element):
        return jnp.where(scaled == 1, jnp.nan, scaled * 1e9 + 1)

    x = np.float32([[0, 0.3, -0.2, 5], [0, 1, 2, 5]])
    y = mx.fake_quantize(x, mx.Quantizer("mxfp4", rounding=wild))
    np.testing.assert_array_equal(y, [[0, 6, -6, 6], [np.nan] * 4])


def test_stages_that_name_a_key_get_one_each():
    def dithered(scaled, element, key):
        low, high = element.neighbours(scaled)
        return jnp.where(
            jax.random.uniform(key, scaled.shape) * (high - low) < scaled - low, high, low
        )

    def jittered(blocks, format, key):
        return jnp.where(jax.random.bernoulli(key, shape=blocks.shape[:-1]), 1.0, 2.0)

    quantizer, x = mx.Quantizer("mxfp4", jittered, dithered), np.full((256, 32), 2.4, np.float32)
    first, again, other = (
        mx.quantize(x, quantizer, key=key) for key in (KEY, KEY, jax.random.key(1))
    )
    assert_same_bits(first, again)
    assert (first.scales != other.scales).any() and set(first.scales.ravel().tolist()) == {127, 128}
    assert mx.dequantize(first).mean() == pytest.approx(2.4, abs=0.02)
    with pytest.raises(ValueError, match="needs a key"):
        mx.quantize(x, quantizer)


def test_a_gradient_is_a_factor_on_signed_scaled_values():
    quantizer = mx.Quantizer("mxfp4", gradient=lambda scaled, element: scaled / element.max)
    scaled = X / np.asarray(mx.quantize(X, "mxfp4").scale_values).repeat(32, 1)[:, :37]
    np.testing.assert_allclose(
        jax.grad(lambda x: mx.fake_quantize(x, quantizer).sum())(X), scaled / 6, 1e-6
    )
    half = X.astype(jnp.bfloat16)
    assert (
        jax.jvp(lambda x: mx.fake_quantize(x, quantizer), (half,), (half,))[1].dtype == half.dtype
    )


def test_the_same_function_is_traced_for_the_first_call_only():
    traces = []

    def rule(blocks, format):
        traces.append(blocks.shape)
        return half_mean(blocks, format)

    mx.fake_quantize(X, mx.Quantizer("mxfp4", rule))
    before = len(traces)
    mx.fake_quantize(X + 1, mx.Quantizer("mxfp4", rule))
    assert len(traces) == before > 0


@pytest.mark.parametrize("stage", ["scale_rule", "rounding", "gradient"])
def test_a_wrong_result_names_its_function(stage):
    def misshapen(x, _):
        return x[..., :2]

    def whole_numbers(x, _):
        return x.astype(jnp.int32)

    def nothing(x, _):
        pass

    for function, error in [
        (misshapen, ValueError),
        (whole_numbers, TypeError),
        (nothing, TypeError),
    ]:
        quantizer = mx.Quantizer("mxfp4", **{stage: function})
        with pytest.raises(error, match=f"{function.__name__} must return"):
            jax.eval_shape(jax.grad(lambda x, q=quantizer: mx.fake_quantize(x, q).sum()), X)
    for wrong, message in [
        (3, "a name, a function"),
        (Refit, "a name, a function"),
        (Unhashable(), "hashable"),
    ]:
        with pytest.raises(TypeError, match=message):
            mx.Quantizer("mxfp4", **{stage: wrong})


@dataclasses.dataclass
class Unhashable:
    def __call__(self, x, _):
        return x


def test_a_rules_settings_live_with_it():
    short = mx.Quantizer("nvfp4", "ms_eden", run=64)
    assert short == mx.Quantizer("nvfp4", stages.MsEden(64)) and short.run == 64
    assert mx.Quantizer("nvfp4", "ms_eden", run=128).scale_rule == "ms_eden"
    assert dataclasses.replace(short, per_row=True).run == 64


def test_a_rules_maxima_keep_their_values_of_either_sign():
    x = normal(4, 6, 16).copy()
    x[0], x[1, 0, 0], x[1, 1, 1], x[2, 0] = -abs(x[0]), -np.nan, np.inf, -np.inf

    def maxima(x, xp=jnp):
        return xp.concatenate([x.max(axes).ravel() for axes in (-1, 1, (0, 2), (1, 2), None)])

    found = jax.jit(lambda x: with_fused_maxima(maxima, x))(x)
    np.testing.assert_array_equal(found, maxima(x, np))
