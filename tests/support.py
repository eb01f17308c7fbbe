"""Inputs and comparisons that many tests share."""

import collections
import functools
import os
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import mxjax as mx
from tests import reference

MX = [name for name, spec in reference.FORMATS.items() if spec[2] == "e8m0"]
NAMED = list(reference.FORMATS)
DTYPES = [np.float32, ml_dtypes.bfloat16, np.float16]
ROUNDINGS = ["nearest_even", "nearest_away", "nearest_toward_zero", "truncate"]
OWN_ELEMENTS = {
    "e1m2": mx.Element(1, 2),
    "e2m2": mx.Element(2, 2),
    "int4": mx.Element.integer(4),
    "e3m0": mx.Element(3, 0),
}
MATMUL = (((1,), (0,)), ((), ()))

VECTORS = Path(os.environ.get("MXJAX_VECTORS", "unset"))

needs_vectors = pytest.mark.skipif(
    "MXJAX_VECTORS" not in os.environ, reason="MXJAX_VECTORS does not name the test vectors' folder"
)


def quick_if(condition, *values):
    """A test's parameters, which only the exhaustive run takes unless `condition` holds."""
    return pytest.param(*values, marks=[] if condition else [pytest.mark.exhaustive])


def as_format(spec):
    """The product's format for one of the reference's."""
    if isinstance(spec, str):
        return spec
    return mx.Format(OWN_ELEMENTS.get(spec[0], spec[0]), *spec[1:])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def awkward(rng, shape, dtype=np.float32):
    """Values around a random magnitude, with ties, zeros, extremes and at times NaN or Inf."""
    info = ml_dtypes.finfo(dtype)
    centre = rng.choice([0, 0, info.minexp - 3, info.minexp + 9, info.maxexp - 2])
    spread = rng.choice([1, 4, 30])
    significand = rng.standard_normal(shape)
    significand = np.where(rng.random(shape) < 0.5, np.round(significand * 16) / 16, significand)
    x = np.ldexp(significand, centre + rng.integers(-spread, 2, shape))
    x = np.clip(x * (rng.random(shape) < 0.9), -float(info.max), float(info.max))
    if x.size and rng.random() < 0.4:
        x.flat[rng.integers(x.size)] = rng.choice([np.nan, np.inf, -np.inf])
    return x.astype(dtype)


def assert_same_bits(actual, expected):
    """Every leaf has the same type, shape and bit pattern."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a), np.asarray(e)
        assert (a.dtype, a.shape) == (e.dtype, e.shape)
        np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), e.view(f"u{e.itemsize}"))


def count_matmuls(function, *args):
    """How many of a function's matmuls and convolutions are quantised, and how many are not."""

    def names(jaxpr):
        for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
            yield eqn.primitive.name
            for inner in jaxprs_in_params(eqn.params):
                yield from names(inner)

    found = collections.Counter(names(jax.make_jaxpr(lambda: function(*args))()))
    return found["mx_scaled_matmul"], found["dot_general"] + found["conv_general_dilated"]


def check_against_reference(
    x, spec, axis=-1, rule=None, rounding="nearest_even", g=None, oracle=reference.quantize, **more
):
    """`quantize`, `dequantize` and `fake_quantize` all give the reference's bits."""
    quantizer = mx.Quantizer(as_format(spec), rule, rounding, **more)
    expected = oracle(x, spec, axis, rule, rounding, g, **more)
    q = mx.quantize(x, quantizer, axis, tensor_scale=g)
    assert_same_bits((q.tensor_scale, q.scales, q.codes), expected[::-1])
    values = reference.dequantize(*expected, spec, axis, x.dtype, ml_dtypes.finfo(x.dtype).max)
    assert_same_bits(mx.dequantize(q, x.dtype), values)
    assert_same_bits(mx.fake_quantize(x, quantizer, axis, tensor_scale=g), values)


RECIPES = {name: getattr(mx.recipes, name) for name in mx.recipes.__all__} | {
    "qat": functools.partial(mx.recipes.qat, "mxfp4"),
    "quartet_first_draft": functools.partial(mx.recipes.quartet, "stochastic"),
}
