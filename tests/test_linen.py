import functools

import jax
import numpy as np
import pytest
from flax import linen as nn

import mxjax as mx
from mxjax import linen as mxlinen
from tests.nnx.models import unoptimised
from tests.nnx.noise import IDENTITY, RECIPE, X, assert_independent
from tests.support import assert_same_bits, count_matmuls, normal, quick_if

pytestmark = pytest.mark.usefixtures("standard_promotion")

KEY = jax.random.key(0)
LAYERS = {
    "Dense": {"features": 8},
    "DenseGeneral": {"features": (2, 4), "axis": (-2, -1)},
    "Conv": {"features": 4, "kernel_size": 3, "strides": 2},
    "MultiHeadDotProductAttention": {"num_heads": 2},
}


def output_and_gradients(module, variables, x):
    y, pull = jax.vjp(module.apply, variables, x)
    return y, pull(y)


@pytest.mark.parametrize("name", [quick_if(name in ("Dense", "Conv"), name) for name in LAYERS])
def test_layers_are_flaxs_under_a_recipe(name):
    def model(cls):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                return cls(**LAYERS[name])(x)

        return Model()

    def ours(recipe):
        return model(functools.partial(getattr(mxlinen, name), recipe=recipe))

    x, theirs = normal(2, 5, 40), model(getattr(nn, name))
    variables = jax.jit(theirs.init)(KEY, x)
    assert_same_bits(jax.jit(ours(mx.recipes.tetrajet()).init)(KEY, x), variables)
    expected, empty, fine = (
        unoptimised(functools.partial(output_and_gradients, module))(variables, x)
        for module in (theirs, ours(mx.Recipe()), ours(mx.recipes.ocp("mxint8")))
    )
    assert_same_bits(empty, expected)
    a, b = (np.concatenate([t.ravel() for t in jax.tree.leaves(r)]) for r in (fine, expected))
    assert 1e-3 < np.linalg.norm(a - b) / np.linalg.norm(b) < 0.03


def test_attention_is_causal_and_sows():
    layer = mxlinen.MultiHeadDotProductAttention(2, recipe=mx.recipes.ocp("nvfp4"), attention=True)
    x, mask = normal(1, 20, 32), nn.make_causal_mask(np.ones((1, 20)))
    variables = jax.jit(nn.MultiHeadDotProductAttention(2).init)(KEY, x)
    run = functools.partial(
        layer.apply, variables, mask=mask, sow_weights=True, mutable="intermediates"
    )
    changed = np.concatenate([x[:, :10], 3000 * x[:, 10:]], 1)
    (y, state), (z, _) = map(unoptimised(run), (x, changed))
    assert_same_bits(z[:, :10], y[:, :10])
    assert state["intermediates"]["attention_weights"][0].shape == (1, 2, 20, 20)
    assert count_matmuls(run, x) == (6, 0)
    assert layer.clone() == layer and hash(layer.clone()) == hash(layer)


def test_noise_is_fresh_per_layer_call_and_key():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, carry, _):
            layer = nn.remat(mxlinen.Dense)(32, **IDENTITY, recipe=RECIPE)
            return carry, (layer(X), layer(X))

    streams = {"params": True, "rounding": True}
    model = nn.scan(Twice, variable_axes={"params": 0}, split_rngs=streams, length=2)()
    variables = model.init(KEY, 0, None)
    run = jax.jit(lambda key: model.apply(variables, 0, None, rngs={"rounding": key})[1])
    assert_independent([run(key) for key in jax.random.split(KEY)])
    with pytest.raises(Exception, match="rounding"):
        model.apply(variables, 0, None)


def test_a_second_hook_is_refused():
    with pytest.raises(TypeError, match="Leave dot_general"):
        mxlinen.Dense(4, dot_general=jax.lax.dot_general, recipe=mx.Recipe())
