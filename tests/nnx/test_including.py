"""Modules that multiply in their own code, stacks that keep their last layers, and masks."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

import mxjax as mx
from mxjax import checkpoint
from mxjax import linen as mxlinen
from mxjax import nnx as mxnn
from tests.nnx.models import (
    FP4,
    NOISY,
    Mixture,
    Scanned,
    call,
    output_and_gradients,
    stacked,
    unoptimised,
)
from tests.support import assert_same_bits, normal, quick_if

pytestmark = pytest.mark.usefixtures("standard_promotion")

TOKENS = np.random.default_rng(0).integers(16, size=(2, 24))
EVERYTHING = {"include": ["experts", "embed"], "exclude": ["router"], "attention": True}
X = normal(8, 32)


def test_the_report_names_every_module_whose_matmuls_are_left():
    report = mxnn.convert(Mixture(nnx.Rngs(0)), FP4, exclude="router")
    assert list(report.converted) == ["block.attn.out", "block.attn.qkv"]
    assert report.skipped == {
        "block.attn": "its own matmuls need attention=True",
        "block.experts": "Experts has no hook",
        "block.router": "left out",
        "embed": "Embed has no hook",
    }
    report = mxnn.convert(model := Mixture(nnx.Rngs(0)), FP4, **EVERYTHING)
    assert report.skipped == {"block.router": "left out"}
    traced = mx.transform(model, FP4).report(TOKENS)
    assert list(traced.converted) == ["block.router.kernel"]
    assert list(traced.skipped.values()) == ["is quantised already"] * 7


@pytest.mark.exhaustive
def test_included_modules_equal_those_quantised_by_hand():
    recipe = mx.Recipe(mx.Matmul("mxfp8", "nvfp4"), FP4.dgrad, FP4.wgrad)
    model, by_hand = Mixture(nnx.Rngs(0)), Mixture(nnx.Rngs(0), recipe)
    mxnn.convert(model, recipe, include=["experts", "embed"], exclude="router")
    mxnn.convert(by_hand, recipe, exclude="router")
    assert_same_bits(results(model), results(by_hand))
    mxnn.revert(model)
    assert nnx.graphdef(model) == nnx.graphdef(Mixture(nnx.Rngs(0)))


@unoptimised
def results(model):
    loss, gradients = nnx.value_and_grad(lambda model: (model(TOKENS) ** 2).sum())(model)
    return loss, jax.tree.leaves(gradients)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_a_mixture_of_experts_trains_with_every_matmul_quantised_and_resumes(name):
    def build(seed):
        model = Mixture(nnx.Rngs(seed))
        mxnn.convert(model, getattr(mx.recipes, name)(), **EVERYTHING, rngs=nnx.Rngs(seed))
        return model, nnx.Optimizer(model, adam, wrt=nnx.Param)

    @unoptimised
    def step(model, optimizer):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(
                model(TOKENS), (TOKENS + 1) % 16
            ).mean()

        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value

    adam = optax.adam(0.01)
    run, resumed = build(0), build(1)
    losses = [step(*run) for _ in range(80)]
    nnx.update(resumed, jax.tree.map(jnp.copy, nnx.state(run)))
    assert_same_bits(*([step(*pair) for _ in range(5)] for pair in (run, resumed)))
    assert losses[-1] < losses[0] / 10
    later = np.where(np.arange(24) < 12, TOKENS, 15 - TOKENS)
    predict = unoptimised(Mixture.__call__)
    assert_same_bits(predict(run[0], later)[:, :12], predict(run[0], TOKENS)[:, :12])


class Own(nnx.Module):
    """Several ways to multiply by stacked weights, with state of its own."""

    def __init__(self, rngs):
        self.ragged, self.batched, self.dense, self.sliced = (
            nnx.Param(jax.random.normal(rngs(), (2, 32, 32)) * jnp.array([1, 50.0])[:, None, None])
            for _ in range(4)
        )
        self.calls = nnx.Variable(jnp.int32(0))

    def __call__(self, x):
        self.calls[...] += 1
        self.sow(nnx.Intermediate, "seen", x)
        y = lax.ragged_dot(x, self.ragged[...], jnp.array([3, 5]))
        y += jnp.einsum("efd,etd->etf", self.batched[...], x.reshape(2, 4, 32)).reshape(x.shape)
        return y + jnp.einsum("td,edf->tef", x, self.dense[...]).sum(1) + self.last(x)

    def last(self, x):
        return x @ self.sliced[1]


def own(recipe, seed=0):
    mxnn.convert(model := nnx.Sequential(Own(nnx.Rngs(seed))), recipe, include="layers.0")
    return model


def test_a_traced_method_keeps_its_state_and_survives_copies():
    model = own(mx.recipes.qat("mxfp4"))
    y, [module] = model(X), model.layers
    assert (module.calls[...], len(module.seen.get_value())) == (1, 1)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_bits(other(X), y)
    expected = X @ mx.fake_quantize(module.sliced[1], "mxfp4", 0)
    np.testing.assert_allclose(module.last(X), expected, atol=1e-3)


@pytest.mark.parametrize(
    "recipe",
    [
        quick_if(False, mx.recipes.qat("nvfp4")),
        quick_if(False, mx.Recipe(mx.Matmul("mxfp8", "mxfp4", transform=mx.Hadamard(32)))),
    ],
)
def test_stacked_experts_freeze_save_load_and_thaw(recipe, tmp_path):
    model, fresh = own(recipe), own(recipe, 1)
    y = call(model, X)
    del model.layers[0].seen
    assert mxnn.freeze(model) == [f"layers.0.{name}" for name in ("batched", "dense", "ragged")]
    checkpoint.save(tmp_path / "out", mxnn.weights(model))
    mxnn.load_weights(fresh, checkpoint.load(tmp_path / "out"))
    assert isinstance(fresh.layers[0].ragged, mxnn.Packed)
    assert_same_bits(call(fresh, X), y)
    with pytest.raises(ValueError, match="is frozen"):
        mxnn.convert(fresh, FP4 if recipe.forward.transform is None else mx.recipes.mxfp8())
    assert len(mxnn.thaw(fresh)) == 3
    for name in ("batched", "dense", "ragged"):
        w, original = (getattr(m, name)[...] for m in (fresh.layers[0], Own(nnx.Rngs(0))))
        assert 0.01 < np.linalg.norm(w - original) / np.linalg.norm(original) < 0.15


def test_freezing_needs_to_have_seen_a_call_and_leaves_a_tied_embedding():
    class Table(nnx.Embed):
        pass

    class Tied(nnx.Module):
        def __init__(self):
            self.embed = Table(16, 32, rngs=nnx.Rngs(0))

        def __call__(self, tokens):
            return self.embed(tokens) @ self.embed.embedding[...].T

    model = Tied()
    assert mxnn.convert(model, mx.recipes.qat("mxfp4"), include="embed").skipped == {}
    with pytest.raises(ValueError, match="Call the model once"):
        mxnn.freeze(model)
    table = model.embed.embedding[...]
    expected = table[TOKENS] @ mx.fake_quantize(table, "mxfp4").T
    np.testing.assert_allclose(call(model, TOKENS), expected, atol=1e-6)
    assert mxnn.freeze(model) == []


def test_a_subclass_with_its_own_matmul_is_reported_until_it_is_included():
    class Mine(nnx.Linear):
        def __call__(self, x):
            return x @ self.kernel[...]

    class Gentle(nnx.Linear):
        def __call__(self, x):
            return super().__call__(x) / 2

    model = nnx.Sequential(Mine(32, 32, rngs=nnx.Rngs(0)), Gentle(32, 32, rngs=nnx.Rngs(0)))
    report = mxnn.convert(model, FP4)
    assert (list(report.converted), report.skipped) == (
        ["layers.1"],
        {"layers.0": "Mine has no hook"},
    )
    mxnn.convert(model, FP4, include="layers.0")
    mine = model.layers[0]
    assert_same_bits(mine(X), mx.einsum("td,df->tf", X, mine.kernel[...], recipe=FP4))
    with pytest.raises(ValueError, match="include='head' matches no matrix"):
        mxnn.convert(model, FP4, include="head")


@pytest.mark.exhaustive
def test_stacked_layers_whose_kernel_their_parent_multiplies():
    class Parent(nnx.Module):
        def __init__(self):
            self.experts = stacked(lambda rngs: nnx.Linear(32, 32, rngs=rngs), 2)

        def __call__(self, x):
            return lax.ragged_dot(x, self.experts.kernel[...], jnp.array([3, 5]))

    model, recipe = Parent(), mx.recipes.qat("nvfp4")
    assert "needs include=" in mxnn.convert(model, recipe).skipped[""]
    mxnn.convert(model, NOISY, include="experts", rngs=nnx.Rngs(0))
    assert np.mean(call(model, X) != call(model, X)) > 0.9
    mxnn.convert(model, recipe)
    expected = mx.ragged_dot(X, model.experts.kernel[...], [3, 5], recipe=recipe)
    assert mxnn.freeze(model) == ["experts"]
    assert_same_bits(call(model, X), expected)


def test_none_makes_a_converted_layer_float_again():
    model = nnx.Sequential(*(nnx.Linear(32, 32, rngs=nnx.Rngs(0)) for _ in "ab"))
    expected = model.layers[0](X)
    mxnn.convert(model, FP4)
    assert mxnn.convert(model, {"layers.0": None, "*": FP4}).skipped == {"layers.0": "left out"}
    assert_same_bits(model.layers[0](X), expected)


@pytest.mark.exhaustive
def test_a_stack_keeps_its_last_layers_unquantised():
    model, plain = Scanned(), Scanned()
    mxnn.convert(model, FP4, include="experts", attention=True, keep_last=1)
    blocks = [jax.tree.map(lambda x, i=i: x[i], plain.blocks) for i in range(3)]
    for block in blocks[:2]:
        mxnn.convert(block, FP4, include="experts", attention=True)
    x = normal(2, 16, 32)
    (y, found), (wanted, gradients) = (
        output_and_gradients(m, x) for m in (model, nnx.Sequential(*blocks))
    )
    np.testing.assert_allclose(y, wanted, atol=1e-4)
    np.testing.assert_allclose(found[-1], gradients[-1], atol=1e-3 * abs(gradients[-1]).max())
    assert mxnn.weights(model).keys() == mxnn.weights(plain).keys()
    with pytest.raises(ValueError, match="without keep_last"):
        mxnn.freeze(model)
    for wrong, count in ((plain, 3), (blocks[2], 1)):
        with pytest.raises(ValueError, match="needs stacks of more layers"):
            mxnn.convert(wrong, FP4, keep_last=count)


CAUSAL = np.broadcast_to(np.float32([1, 1, 0])[:, None, None], (3, 8, 4))
BY_CHANNEL = np.where(
    (np.arange(3) == 1)[:, None, None], np.arange(8)[:, None] < 2 * np.arange(4), CAUSAL
)


@pytest.mark.parametrize(
    "way", [quick_if(way == "nnx", way) for way in ("nnx", "linen", "transform")]
)
def test_what_a_convolution_masks_changes_no_bit(way):
    x = normal(1, 6, 8)
    if way == "nnx":
        layer = functools.partial(
            call, mxnn.Conv(8, 4, 3, mask=BY_CHANNEL, recipe=FP4, rngs=nnx.Rngs(0))
        )
    else:
        plain = nn.Conv(4, 3, mask=BY_CHANNEL)
        apply = mxlinen.Conv(4, 3, mask=BY_CHANNEL, recipe=FP4).apply
        apply = apply if way == "linen" else mx.transform(plain.apply, FP4)
        layer = functools.partial(jax.jit(apply), plain.init(jax.random.key(0), x))
    changed = x.copy()
    changed[0, 3, 4:], changed[0, 4:] = 500, -900
    y, other = layer(x)[0], layer(changed)[0]
    assert_same_bits((other[:3], other[3, :3]), (y[:3], y[3, :3]))
    assert other[3, 3] != y[3, 3]


def masked(mask, way, recipe):
    """A 1x1 convolution as a function of its inputs and its kernel."""

    def apply(x, kernel, mask):
        layer = mxlinen.Conv(mask.shape[-1], 1, use_bias=False, mask=mask, recipe=recipe)
        return layer.apply({"params": {"kernel": kernel}}, x)

    if way == "known":
        return lambda x, kernel: apply(x, kernel, mask)
    return lambda x, kernel: apply(x, kernel, jnp.asarray(mask) + 0)


@pytest.mark.parametrize(
    "way, sets",
    [
        quick_if((way, n) == ("known", 12), way, n)
        for way in ("known", "traced")
        for n in (1, 3, 12)
    ],
)
def test_each_output_of_a_causal_mask_is_that_of_its_own_inputs(way, sets):
    degrees = np.random.default_rng(sets).permutation(24) % sets
    mask = np.float32(np.arange(32)[:, None] < 2 * degrees + 2)[None]
    x, kernel, dy = normal(1, 5, 32) * 2 ** np.arange(32, dtype="f4"), normal(1, 32, 24), normal(24)
    recipe = mx.recipes.qat("mxfp4", "mxfp4", hardware="ideal")

    def by_output(x, kernel):
        seen = mx.fake_quantize(x[..., None, :] * mask[0].T, "mxfp4")
        return (seen * mx.fake_quantize(kernel[0] * mask[0], "mxfp4", 0).T).sum(-1)

    def with_gradients(f):
        y, pull = jax.vjp(f, x, kernel)
        return y, *pull(jnp.broadcast_to(dy, y.shape))

    y, dx, dw = jax.jit(with_gradients, static_argnums=0)(masked(mask, way, recipe))
    wanted = jax.jit(with_gradients, static_argnums=0)(by_output)
    assert_same_bits(y + 0, wanted[0] + 0)
    np.testing.assert_allclose(dx, wanted[1], atol=1e-5)
    np.testing.assert_allclose(dw / x.max(1)[..., None], wanted[2] / x.max(1)[..., None], atol=1e-4)


@pytest.mark.parametrize("way", ["known", quick_if(False, "traced")])
def test_a_mask_that_only_prunes_takes_one_matmul(way):
    mask, x, kernel = np.float32(normal(1, 32, 24) > 0), normal(1, 5, 32), normal(1, 32, 24)
    wanted = mx.einsum("bti,io->bto", x, (kernel * mask)[0], recipe=FP4)
    assert_same_bits(jax.jit(masked(mask, way, FP4))(x, kernel), wanted)


def test_random_state_that_is_closed_over_is_an_error():
    graph, state = nnx.split(mxnn.Linear(32, 4, recipe=NOISY, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="same noise"):
        jax.jit(lambda x: nnx.merge(graph, state, copy=True)(x))(X)


def test_a_layer_whose_weights_are_rewritten_does_not_freeze():
    rngs = nnx.Rngs(0)
    model = nnx.WeightNorm(mxnn.Linear(32, 4, recipe=FP4, rngs=rngs), rngs=rngs)
    with pytest.raises(ValueError, match="WeightNorm rewrites the weights of 'layer_instance'"):
        mxnn.freeze(model)
