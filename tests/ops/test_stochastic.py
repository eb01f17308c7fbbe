"""Statistical tests. Every bound is five standard deviations."""

import itertools
from fractions import Fraction

import jax
import numpy as np
import pytest

import mxjax as mx
from tests import reference
from tests.support import MATMUL, assert_same_bits, normal

SR = mx.Quantizer("mxfp4", rounding="stochastic")


def coins(seed, axis=-1, shape=(512, 512)):
    """±1 for each element, from rounding 5 to 4 or to 6."""
    key = jax.random.key(seed) if isinstance(seed, int) else seed
    return np.asarray(mx.fake_quantize(np.full(shape, 5, np.float32), SR, axis, key=key), float) - 5


def is_fair(products):
    return abs(products.mean()) < 5 / np.sqrt(products.size)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e3m2", "mxfp8", "mxint8", "nvfp4", "fp8_e5m2"])
def test_unbiased(format):
    blocks = {"nvfp4": {"headroom": 16 / 17}, "fp8_e5m2": {}}.get(format, {"scale_rule": "rceil"})
    quantizer = mx.Quantizer(format, rounding="stochastic", **blocks)
    x = normal(64) * np.logspace(0, -2, 64, dtype=np.float32)
    draws = np.asarray(mx.fake_quantize(np.tile(x, (40000, 1)), quantizer, key=jax.random.key(1)))
    low, high = draws.min(0).astype(float), draws.max(0).astype(float)
    deviation = np.sqrt(np.abs((x - low) * (high - x)) / len(draws))
    assert (np.abs(draws.mean(0, dtype=float) - x) <= 5 * deviation + 1e-6 * np.abs(x)).all()


def test_2_4_becomes_3_in_two_draws_of_five():
    x = np.tile(np.float32([6] + [2.4] * 31), (8192, 1))
    y = np.asarray(mx.fake_quantize(x, SR, key=jax.random.key(0)))
    assert set(y[:, 0]) == {6} and set(y[:, 1:].flat) == {2, 3}
    assert np.mean(y[:, 1:] == 3) == pytest.approx(0.4, abs=5 * np.sqrt(0.24 / y[:, 1:].size))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("seed", range(4))
def test_elements_are_independent(seed, axis):
    c = coins(seed, axis)
    assert is_fair(c)
    # The autocorrelation at every one of 2^18 lags. Their largest is about 4.5 deviations.
    lags = np.fft.irfft(np.abs(np.fft.rfft(c.ravel())) ** 2)[1 : c.size // 2]
    assert np.abs(lags).max() < 6 * np.sqrt(c.size)
    assert is_fair(c[:, 2:] * c[:, 1:-1] * c[:, :-2])
    assert is_fair(c[1:, 1:] * c[1:, :-1] * c[:-1, 1:] * c[:-1, :-1])
    for sums in (c.sum(0), c.sum(1)):
        assert np.mean(sums**2) / 512 == pytest.approx(1, abs=5 * np.sqrt(2 / 512))


def test_the_fairness_test_can_fail():
    c = coins(0)
    c[:, 1::32] = c[:, ::32]  # One pair in each block shares its bits.
    assert not is_fair(c[:, 1:] * c[:, :-1])


def test_keys_are_independent_and_repeatable():
    keys = [
        0,
        1,
        2,
        3,
        2**31 - 1,
        *jax.random.split(jax.random.key(0)),
        jax.random.key(0, impl="rbg"),
    ]
    for a, b in itertools.combinations(map(coins, keys), 2):
        assert is_fair(a * b) and is_fair(a[:, 1:] * b[:, :-1]) and is_fair(a[:, :-1] * b[:, 1:])
    assert_same_bits(coins(7), coins(jax.random.PRNGKey(7)))


def test_one_position_is_fair_over_consecutive_seeds():
    x = np.full(32, 5, np.float32)
    c = jax.vmap(lambda seed: mx.fake_quantize(x, SR, key=jax.random.key(seed)))(np.arange(2**14))
    c = np.asarray(c, float) - 5
    assert all(is_fair(column) and is_fair(column[1:] * column[:-1]) for column in c.T)


def test_quantize_and_fake_quantize_draw_the_same_bits():
    x, key = normal(7, 45), jax.random.key(3)
    assert_same_bits(mx.dequantize(mx.quantize(x, SR, key=key)), mx.fake_quantize(x, SR, key=key))


def test_the_six_operands_are_independent():
    five, eye = np.full((256, 256), 5, np.float32), np.eye(256, dtype=np.float32)

    def rounded(name, side):
        """One operand's noise, read off by multiplying it with the identity."""
        recipe = mx.Recipe(**{name: mx.Matmul(**{side: SR})})
        role = {"forward": "xw", "dgrad": "dw", "wgrad": "xd"}[name][side == "rhs"]
        x, w, d = (five if tensor == role else eye for tensor in "xwd")
        y, pull = jax.vjp(
            lambda x, w: mx.dot_general(x, w, MATMUL, recipe=recipe, key=jax.random.key(0)), x, w
        )
        out = dict(zip(["forward", "dgrad", "wgrad"], [y, *pull(d)], strict=True))[name]
        return np.asarray(out, float) - 5

    noise = [
        rounded(name, side) for name in ("forward", "dgrad", "wgrad") for side in ("lhs", "rhs")
    ]
    assert all(set(c.flat) == {-1, 1} for c in noise)
    assert all(is_fair(a * b) and is_fair(a * b.T) for a, b in itertools.combinations(noise, 2))


def test_a_word_for_each_element():
    x, rng = normal(37, 4), np.random.default_rng(0)
    words = rng.integers(0, 2**32, x.shape, np.uint32)
    q = mx.quantize(x, mx.Quantizer("mxfp4", rounding="stochastic"), 0, seeds=words)
    scaled = x / np.repeat(np.asarray(q.scale_values), 32, 0)[:37]
    for v, word, code in zip(scaled.flat, words.flat, np.asarray(q.codes).flat, strict=True):
        dither = Fraction(int(word) >> 10, 2**22)
        magnitude = reference.round_magnitude(Fraction(abs(float(v))), "e2m1", "stochastic", dither)
        assert code == reference.signed_code(v < 0, magnitude, "e2m1")
