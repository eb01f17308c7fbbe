"""Stochastic rounding gets fresh bits wherever a layer runs, or fails."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import mxjax as mx
from mxjax import nnx as mxnn
from tests.nnx.models import call, stacked
from tests.nnx.noise import IDENTITY, RECIPE, X, assert_independent
from tests.support import assert_same_bits

pytestmark = pytest.mark.usefixtures("standard_promotion")

DROPPED = "drops a layer's random state"


def layer(rngs):
    return mxnn.Linear(32, 32, **IDENTITY, recipe=RECIPE, rngs=rngs)


@pytest.mark.parametrize("streams", [{"default": 0}, {"params": 0}, {"params": 0, "rounding": 1}])
@pytest.mark.parametrize("converted", [False, True])
def test_fresh_per_layer_and_step_and_repeats_from_the_seed(streams, converted):
    def run():
        rngs = nnx.Rngs(**streams)
        layers = [layer(rngs), layer(rngs)]
        if converted:
            layers = [nnx.Linear(32, 32, **IDENTITY, rngs=rngs) for _ in range(3)]
            mxnn.convert(nnx.Sequential(*layers[:2]), RECIPE, rngs=rngs)
            mxnn.convert(layers[2], RECIPE, rngs=rngs)
        return [call(each, X) for each in layers for _ in range(2)]

    assert_independent(run())
    assert_same_bits(run(), run())


@pytest.mark.parametrize("converted", [False, True])
def test_stacked_layers_under_scan_and_remat(converted):
    layers = stacked(layer)
    if converted:
        layers = stacked(lambda rngs: nnx.Linear(32, 32, **IDENTITY, rngs=rngs))
        mxnn.convert(layers, RECIPE, rngs=nnx.Rngs(0))

    @nnx.jit
    def step(layers):
        def loss(layers):
            ys = nnx.scan(nnx.remat(lambda each: each(X)), in_axes=0, out_axes=0)(layers)
            return (ys * ys).sum(), ys

        return nnx.grad(loss, has_aux=True)(layers)

    (gradients, first), (_, second) = step(layers), step(layers)
    assert_independent([first, second])
    # The recomputed pass had the first one's noise.
    np.testing.assert_allclose(gradients["kernel"][...], 2 * X.T @ first, rtol=1e-5)


def scanned(model, axes):
    return nnx.scan(lambda m, x: m(x), in_axes=(axes, 0), out_axes=0)(model, np.stack([X] * 3))


def test_one_layer_scanned_with_its_state_carried_or_split():
    model = layer(nnx.Rngs(0))
    carried = nnx.StateAxes({nnx.RngState: nnx.Carry, ...: None})

    @nnx.jit
    def split(model):
        with nnx.split_rngs(model, splits=3):
            return scanned(model, nnx.StateAxes({nnx.RngState: 0, ...: None}))

    assert_independent(
        [scanned(model, carried), scanned(model, carried), split(model), split(model)]
    )


def test_one_layer_scanned_as_a_constant_fails():
    with pytest.raises(ValueError, match=DROPPED):
        nnx.jit(lambda model: scanned(model, None))(layer(nnx.Rngs(0)))


def test_jax_jit_fails_unless_the_state_comes_back():
    model = layer(nnx.Rngs(0))
    graph, state = nnx.split(model)
    with pytest.raises(ValueError, match=DROPPED):
        jax.jit(lambda model: model(X))(model)
    with pytest.raises(ValueError, match=DROPPED):
        jax.jit(lambda state: nnx.merge(graph, state)(X))(state)

    step = jax.jit(lambda model: (model(X), model))
    first, model = step(model)
    assert_independent([first, step(model)[0]])


def test_backward_noise_is_guarded_in_training_only():
    model = mxnn.Linear(32, 32, recipe=mx.Recipe(wgrad=RECIPE.forward), rngs=nnx.Rngs(0))
    assert jax.jit(lambda model: model(X))(model).shape == X.shape
    with pytest.raises(ValueError, match=DROPPED):
        jax.jit(nnx.grad(lambda model: model(X).sum()))(model)


def test_reseeding_hands_the_keys_to_the_caller():
    @jax.jit
    def step(model, key):
        nnx.reseed(model, rounding=key)
        return model(X)

    assert_independent([step(layer(nnx.Rngs(0)), jax.random.key(seed)) for seed in range(2)])


def test_each_shard_has_its_own_noise():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    run = nnx.shard_map(lambda m, x: m(x), mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    model, run = layer(nnx.Rngs(0)), nnx.jit(run)
    assert_independent([run(model, np.tile(X, (4, 1))) for _ in range(2)])
