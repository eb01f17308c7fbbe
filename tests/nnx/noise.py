"""A layer that shows its rounding noise."""

import itertools

import jax
import numpy as np

import mxjax as mx

# An identity layer under this recipe shows its noise: 2.4 becomes 3 in 40% of draws, or else 2.
RECIPE = mx.Recipe(mx.Matmul(mx.Quantizer("mxfp4", "unit", "stochastic")))
X = np.full((64, 32), 2.4, np.float32)
IDENTITY = {"use_bias": False, "kernel_init": lambda *_: jax.numpy.eye(32)}


def assert_independent(draws):
    ups = np.reshape(draws, (-1, X.size)) == 3
    assert np.abs(ups.mean(1) - 0.4).max() < 0.05
    assert all(abs(np.mean(a & b) - 0.16) < 0.04 for a, b in itertools.combinations(ups, 2))
