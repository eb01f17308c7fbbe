import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import mxjax as mx
from mxjax import nnx as mxnn
from tests.support import MATMUL, assert_same_bits, normal

NOISY = mx.recipes.ocp(mx.Quantizer("mxfp4", rounding="stochastic"))


@pytest.mark.parametrize("recipe", [mx.recipes.mxfp8(), NOISY])
def test_parameters_and_initial_values_are_flaxs(recipe):
    ours, theirs = nnx.Rngs(0), nnx.Rngs(0)
    for options in ({}, {"use_bias": False, "param_dtype": np.float16}):
        assert_same_bits(
            nnx.state(mxnn.Linear(40, 8, recipe=recipe, rngs=ours, **options), nnx.Param),
            nnx.state(nnx.Linear(40, 8, rngs=theirs, **options), nnx.Param),
        )


def test_the_recipe_runs_in_both_passes():
    recipe, x = mx.recipes.ocp("mxfp4"), normal(5, 40)
    layer = mxnn.Linear(40, 8, recipe=recipe, rngs=nnx.Rngs(0))
    y, pull = jax.vjp(lambda w: mx.dot_general(x, w, MATMUL, recipe=recipe), layer.kernel[...])
    np.testing.assert_array_equal(layer(x), y)
    gradients = nnx.grad(lambda layer: layer(x).sum())(layer)
    assert_same_bits(gradients["kernel"][...], pull(np.ones_like(y))[0])
    assert gradients["bias"][...].tolist() == [5] * 8


@pytest.mark.parametrize("streams", [{"default": 0}, {"params": 0}, {"params": 0, "rounding": 1}])
def test_noise_is_fresh_per_layer_and_step_and_repeats_from_the_seed(streams):
    def run():
        rngs, ones = nnx.Rngs(**streams), nnx.initializers.ones
        layers = [mxnn.Linear(64, 4, recipe=NOISY, rngs=rngs, kernel_init=ones) for _ in range(2)]
        call = nnx.jit(lambda layer, x: layer(x))
        return [call(layer, normal(16, 64)) for layer in layers for _ in range(2)]

    outputs = run()
    assert all(np.mean(a != b) > 0.5 for a, b in itertools.combinations(outputs, 2))
    assert_same_bits(run(), outputs)
