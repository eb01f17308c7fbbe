"""Layers that a server fuses quantise their weights under one tensor scale."""

import copy
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import mxjax as mx
from mxjax import analysis
from mxjax import nnx as mxnn
from tests.nnx.models import Gated, stacked
from tests.support import MATMUL, assert_same_bits, normal, quick_if

pytestmark = pytest.mark.usefixtures("standard_promotion")

QAT, QKV, X = mx.recipes.qat("nvfp4"), ("q_proj", "k_proj", "v_proj"), normal(32, 32)


def build(recipe=QAT, **options):
    model = Gated(nnx.Rngs(0))
    mxnn.convert(model, recipe, rngs=nnx.Rngs(0), **options)
    return model


def fused(model, names=QKV, recipe=QAT):
    """The outputs of weights that were quantised as one matrix."""
    kernels = [np.asarray(getattr(model, name).kernel[...]) for name in names]
    scale = mx.quantize(np.concatenate(kernels, 1), recipe.forward.rhs, 0).tensor_scale
    packed = (mx.quantize(w, recipe.forward.rhs, 0, tensor_scale=scale) for w in kernels)
    return tuple(mx.dot_general(X, w, MATMUL, recipe=mx.Recipe(recipe.forward)) for w in packed)


def scales(model, names=QKV):
    return [float(getattr(model, name).kernel[...].tensor_scale) for name in names]


def project(model):
    return model.project(X)


WAYS = {
    "eager": project,
    "directly": lambda model: tuple(getattr(model, name)(X) for name in QKV),
    "nnx.jit": nnx.jit(project),
    "jax.jit": jax.jit(project),
    "clone": lambda model: tuple(getattr(nnx.clone(model), name)(X) for name in QKV),
    "merge": lambda model: project(nnx.merge(*nnx.split(model))),
    "deepcopy": lambda model: project(copy.deepcopy(model)),
    "pytree": lambda model: tuple(vars(jax.tree.map(jnp.copy, model))[name](X) for name in QKV),
    "remat": nnx.remat(project),
    "closure": lambda model: jax.jit(lambda x: model.project(x))(X),
}


@pytest.mark.parametrize("way", [quick_if(way not in ("remat", "closure"), way) for way in WAYS])
def test_the_scale_is_that_of_the_current_weights_together(way):
    model = build()
    for _ in range(2):
        assert_same_bits(WAYS[way](model), fused(model))
        model.v_proj.kernel[...] *= 5000


def test_a_layer_that_is_held_sees_a_siblings_new_variable():
    model = build()
    layer, before = model.q_proj, model.q_proj(X)
    model.k_proj.kernel = nnx.Param(model.k_proj.kernel[...] * 3.3)
    assert_same_bits(after := layer(X), fused(model)[0])
    assert np.mean(after != before) > 0.9


def test_state_and_class_stay_and_revert_leaves_nothing():
    plain, model = Gated(nnx.Rngs(0)), build()
    assert_same_bits(nnx.state(model), nnx.state(plain))
    assert_same_bits(jax.tree.leaves(model), jax.tree.leaves(plain))
    assert isinstance(model, Gated) and type(model).__name__ == "Gated"
    assert nnx.graphdef(nnx.eval_shape(build)) == nnx.graphdef(model)
    mxnn.revert(model)
    assert type(model) is Gated and type(build(mx.recipes.qat("mxfp4"))) is Gated
    assert_same_bits(model(X), plain(X))


def test_a_parent_can_be_pickled():
    model = build()
    loaded = pickle.loads(pickle.dumps(model))
    assert_same_bits(vars(loaded)["v_proj"](X), fused(model)[2])


def test_no_cycle_keeps_old_weights_alive():
    gc.disable()
    try:
        model = jax.tree.map(jnp.copy, build())
        kernel = weakref.ref(model.q_proj.kernel[...])
        del model
        assert kernel() is None
    finally:
        gc.enable()


def test_a_layer_apart_from_its_siblings_is_refused():
    model = build()
    with pytest.raises(ValueError, match="share_scales=False"):
        jax.jit(lambda layer: layer(X))(model.q_proj)
    alone = nnx.clone(model.q_proj)
    mxnn.convert(alone, {})
    with pytest.raises(ValueError, match="apart from them"):
        alone(X)
    mxnn.convert(alone, QAT)
    mxnn.convert(model, {}, share_scales=False)
    assert_same_bits([alone(X), nnx.clone(model.q_proj)(X)], [*fused(model, ["q_proj"])] * 2)
    model = build()
    model.q_proj = nnx.Sequential(model.q_proj)
    with pytest.raises(ValueError, match="moved or wrapped"):
        project(model)
    mxnn.convert(model, {})
    assert_same_bits(project(model), (alone(X), *fused(model, QKV[1:])))


@pytest.mark.parametrize("other", [None, mx.recipes.qat("mxfp4")], ids=["excluded", "mxfp4"])
def test_a_member_without_that_format_takes_no_part(other):
    model = build({"k_proj": other, "*": QAT})
    assert_same_bits(project(model)[::2], fused(model, QKV[::2]))
    mxnn.convert(model, QAT)
    mxnn.convert(model.k_proj, QAT)
    assert_same_bits(project(nnx.clone(model)), fused(model))
    mxnn.revert(model.k_proj)
    assert_same_bits(project(model)[::2], fused(model, QKV[::2]))


@pytest.mark.exhaustive
def test_members_with_other_scale_rules_take_the_larger_scale():
    rule = mx.Quantizer("nvfp4", "four_over_six")
    model = build({"q_proj": mx.recipes.qat(rule), "*": QAT})
    expected, before = mx.quantize(model.k_proj.kernel[...], rule).tensor_scale, project(model)
    mxnn.freeze(model)
    assert scales(model) == [float(expected)] * 3
    assert_same_bits(project(model), before)


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_member_with_no_finite_magnitude_leaves_the_scale_to_the_others(value):
    model = build()
    model.k_proj.kernel[...] = jnp.full((32, 32), value, jnp.float32)
    assert_same_bits(project(model)[::2], fused(model, QKV[::2]))


def test_a_frozen_member_fixes_the_scale():
    model = build()
    before = project(model)
    mxnn.freeze(model, exclude="k_proj")
    assert_same_bits(project(model), before)
    model.k_proj.kernel[...] *= 0.7
    mxnn.convert(model, QAT)
    before = project(model)
    mxnn.freeze(model)
    assert_same_bits(project(model), before)
    assert len(set(scales(model))) == 1


def test_a_layer_does_not_join_weights_that_were_frozen_without_it():
    model = build(exclude="k_proj")
    mxnn.freeze(model)
    mxnn.convert(model, QAT)
    assert_same_bits(model.k_proj(X), *fused(model, ["k_proj"]))


def test_loading_tells_of_weights_that_a_frozen_sibling_would_clip():
    saved = build(share_scales=False)
    mxnn.freeze(saved, exclude="k_proj")
    with pytest.warns(UserWarning, match=r"\['k_proj'\] saturate"):
        mxnn.load_weights(model := build(), mxnn.weights(saved))
    mxnn.convert(model, {}, share_scales=False)
    assert_same_bits(project(model), project(saved))


def test_layers_built_one_by_one_are_linked_by_convert():
    model = Gated(nnx.Rngs(0), mxnn.Linear, recipe=QAT)
    assert_same_bits(model.v_proj(X), *fused(model, ["v_proj"]))
    mxnn.convert(model, {})
    assert_same_bits(project(model), fused(model))


@pytest.mark.parametrize("container", [nnx.Dict, nnx.data], ids=["Dict", "dict"])
def test_siblings_in_a_dictionary(container):
    source, model = Gated(nnx.Rngs(0)), nnx.Module()
    model.held = container({name: getattr(source, name) for name in QKV})
    mxnn.convert(model, QAT)
    assert_same_bits(tuple(nnx.clone(model).held[name](X) for name in QKV), fused(source))


def test_a_layer_that_two_parents_hold_keeps_its_own_scale():
    model = nnx.Sequential(first := Gated(nnx.Rngs(0)), second := Gated(nnx.Rngs(1)))
    second.k_proj = first.k_proj
    mxnn.convert(model, QAT)
    q, v = fused(first, QKV[::2])
    assert_same_bits(project(first), (q, *fused(first, ["k_proj"]), v))


@pytest.mark.parametrize("share", [quick_if(True, True), quick_if(False, False)])
def test_attention_shares_by_default(share):
    options = {} if share else {"share_scales": False}
    layer = mxnn.MultiHeadAttention(2, 32, decode=False, recipe=QAT, rngs=nnx.Rngs(0), **options)
    before = layer(X)
    mxnn.freeze(layer)
    assert len(set(scales(layer, ["query", "key", "value"]))) == (1 if share else 3)
    assert_same_bits(layer(X), before)


def test_each_layer_of_a_stack_has_its_own_scale():
    layers = stacked(Gated, 2)
    mxnn.convert(layers, {"[qkv]_proj": QAT})
    run = nnx.scan(project, in_axes=0, out_axes=0)
    before = run(layers)
    for i in range(2):
        expected = fused(jax.tree.map(lambda x, i=i: x[i], layers))
        assert_same_bits(tuple(y[i] for y in before), expected)
    mxnn.freeze(layers)
    found = np.array([getattr(layers, name).kernel[...].tensor_scale for name in QKV])
    assert (found == found[0]).all() and found[0, 0] != found[0, 1]
    assert_same_bits(run(layers), before)


TILES = mx.recipes.nvfp4().forward.rhs
CLIP = mx.Quantizer("nvfp4", gradient="clip")


@pytest.mark.parametrize(
    "recipe",
    [
        quick_if(True, mx.Recipe(mx.Matmul(None, TILES), mx.Matmul(None, TILES))),
        quick_if(False, QAT),
        quick_if(False, mx.recipes.qat(CLIP)),
    ],
    ids=["tiles", "qat", "clip"],
)
def test_gradients_are_those_of_one_fused_layer(recipe):
    model, dy = build(recipe), normal(32, 32, seed=1)
    with jax.checking_leaks():
        loss = nnx.remat(lambda model, x: (model.v_proj(x) * dy).sum())
        found, dx = jax.jit(jax.grad(loss, (0, 1)))(model, X)
    whole = np.concatenate([getattr(model, name).kernel[...] for name in QKV], 1)
    _, pull = jax.vjp(lambda x, w: mx.dot_general(x, w, MATMUL, recipe=recipe)[:, 64:], X, whole)
    expected_dx, expected = pull(dy)
    np.testing.assert_allclose(dx, expected_dx, rtol=0, atol=1e-6)
    np.testing.assert_allclose(found.v_proj.kernel[...], expected[:, 64:], rtol=0, atol=1e-5)
    assert not found.k_proj.kernel[...].any()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.exhaustive
def test_sharded_members_share_one_devices_scale(kind):
    model = build()
    expected = fused(model)
    gradient = jax.jit(jax.grad(lambda model: sum(y.sum() for y in project(model))))
    expected_gradient = gradient(model).v_proj.kernel[...]
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))):
        model = jax.device_put(model, P(None, "x"))
        found = jax.jit(project)(model)
        np.testing.assert_allclose(gradient(model).v_proj.kernel[...], expected_gradient, atol=1e-5)
        mxnn.freeze(model)
        assert_same_bits(jax.jit(project)(model), found)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), found, expected
    )


@pytest.mark.exhaustive
def test_analysis_measures_the_shared_scale():
    model, plain = build({"[qkv]_proj": QAT}), Gated(nnx.Rngs(0))
    model.k_proj.kernel[...] *= 100
    exact = plain.v_proj(X)
    sqnr = 10 * np.log10((exact**2).sum() / ((model.v_proj(X) - exact) ** 2).sum())
    rows = {(row.layer, row.tensor): row for row in analysis.layer_errors(model, X)}
    assert rows["v_proj", "outputs"].sqnr_db == pytest.approx(float(sqnr), abs=1e-3)
    assert {row.layer for row in analysis.sensitivity(model, X)} == set(QKV)
