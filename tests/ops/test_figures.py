"""Errors on Gaussian data, against figures computed or published elsewhere."""

import jax
import numpy as np
import pytest

import mxjax as mx
from tests.support import normal

X = normal(1024, 1024)
TILES = mx.Format("e2m1", (16, 16), "e4m3", tensor_scale=True)


def mse(quantizer, key=None):
    return np.mean(np.square(np.asarray(mx.fake_quantize(X, quantizer, key=key)) - X, dtype=float))


@pytest.mark.parametrize(
    ("format", "decibels"),
    [
        ("mxint8", [41.66, 35.64, 41.64, 41.61, 41.71]),
        ("mxfp8_e4m3", [30.64, 31.53, 31.19, 31.53, 31.53]),
        ("mxfp8_e5m2", [25.35, 25.54, 25.54, 25.54, 25.54]),
        ("mxfp6_e2m3", [30.94, 28.77, 30.99, 30.96, 31.00]),
        ("mxfp6_e3m2", [25.35, 25.54, 25.54, 25.54, 25.54]),
        ("mxfp4", [18.79, 16.83, 19.03, 18.76, 19.05]),
    ],
)
@pytest.mark.exhaustive
def test_sqnr_of_each_scale_rule(format, decibels):
    rules = ["floor", "ceil", "even", "rceil", "search"]
    found = [10 * np.log10(np.mean(X * X) / mse(mx.Quantizer(format, rule))) for rule in rules]
    assert found == pytest.approx(decibels, abs=0.05)


@pytest.mark.parametrize(
    ("quantizer", "published"),
    [
        (mx.Quantizer("nvfp4"), 9.0),
        (mx.Quantizer("nvfp4", "four_over_six"), 7.6),
        (mx.Quantizer(TILES), 12.4),
        (mx.Quantizer(TILES, "four_over_six"), 12.4),
        (mx.Quantizer("nvfp4", rounding="stochastic", headroom=16 / 17), 23.5),
    ],
    ids=repr,
)
def test_nvfp4_errors_published_with_quartet_ii(quantizer, published):
    key = jax.random.key(0) if quantizer.rounding == "stochastic" else None
    assert 1000 * mse(quantizer, key) == pytest.approx(published, rel=0.01)


@pytest.mark.exhaustive
def test_search_beats_the_other_nvfp4_rules():
    assert mse(mx.Quantizer("nvfp4", "search")) < 0.95 * mse(mx.Quantizer("nvfp4", "four_over_six"))
