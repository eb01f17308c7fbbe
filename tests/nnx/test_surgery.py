import jax
import numpy as np
import optax
import pytest
from flax import nnx

import mxjax as mx
from mxjax import nnx as mxnn
from tests.nnx.models import FP4, NOISY, Block, Tiny, call, stacked, unoptimised
from tests.support import RECIPES, assert_same_bits, count_matmuls, normal, quick_if

pytestmark = pytest.mark.usefixtures("standard_promotion")

TOKENS = np.arange(12).reshape(2, 6) % 10
QAT = mx.recipes.qat("mxfp4")


def test_patterns_report_and_reversal():
    model = Tiny(nnx.Rngs(0))
    before, expected = nnx.state(model), call(model, TOKENS)
    report = mxnn.convert(model, {"mlp.*.0": None, "mlp": FP4, "*": QAT}, exclude=["lm_head"])
    projections = [f"block.attn.{name}" for name in ("key", "out", "query", "value")]
    assert report.converted == dict.fromkeys(projections, QAT) | {"block.mlp.layers.2": FP4}
    assert report.skipped == {
        "block.attn": "its own matmuls need attention=True",
        "embed": "Embed has no hook",
        "block.mlp.layers.0": "left out",
        "lm_head": "left out",
    }
    assert all(path in str(report) for path in [*report.converted, *report.skipped])
    assert_same_bits(nnx.state(model), before)
    assert np.mean(call(model, TOKENS) != expected) > 0.9
    mxnn.revert(model)
    assert_same_bits(call(model, TOKENS), expected)


def test_a_pattern_covers_whole_names():
    model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(11)))
    assert list(mxnn.convert(model, {"layers/1": FP4}).converted) == ["layers.1"]
    assert mxnn.convert(model, QAT, exclude="layers.1").skipped == {
        "layers.1": "left with its recipe"
    }


@pytest.mark.exhaustive
def test_recipes_switch_in_mid_run():
    model, x = nnx.Linear(32, 4, rngs=nnx.Rngs(0)), normal(32, 32)
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

    @unoptimised
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda m: (m(x) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    for recipe in (FP4, mx.recipes.tetrajet(), mx.Recipe()):
        mxnn.convert(model, recipe, rngs=nnx.Rngs(1))
        y = mx.einsum("ij,jk", x, model.kernel[...], recipe=mx.Recipe(recipe.forward))
        expected = np.mean((y + model.bias[...]) ** 2)
        assert step(model, optimizer) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (FP4, {"exclude": ["lmhead"]}, "'lmhead' matches no layer. Paths look like: 'block"),
        ({"embed": FP4}, {}, "'embed' matches no layer"),
        ({"*": FP4, "mlp": QAT}, {}, "narrower pattern first"),
        ({"mlp": FP4, "lm_head": NOISY}, {}, r"rngs=nnx.Rngs\(seed\)"),
        ("mxfp4", {}, "must be a Recipe"),
        ({"mlp": "mxfp4"}, {}, "must be a Recipe"),
    ],
)
def test_a_mistake_changes_nothing(recipe, options, message):
    model = Tiny(nnx.Rngs(0))
    with pytest.raises((ValueError, TypeError), match=message):
        mxnn.convert(model, recipe, **options)
    with pytest.raises(ValueError, match="convert first"):
        mxnn.revert(model)


def test_models_that_cannot_be_converted():
    with pytest.raises(TypeError, match=r"mxjax\.transform"):
        mxnn.convert(jax.nn.relu, FP4)
    with pytest.raises(ValueError, match="Embed has no hook"):
        mxnn.convert(nnx.Embed(4, 4, rngs=nnx.Rngs(0)), FP4)
    with pytest.raises(ValueError, match=r"needs an nnx\.MultiHeadAttention"):
        mxnn.convert(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), FP4, attention=True)


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *(quick_if(name == "nvfp4", name, None) for name in RECIPES if "draft" not in name),
        quick_if(False, "mxfp8", "gfx950"),
    ],
)
def test_a_causal_model_stays_causal(name, device):
    model, x = Block(nnx.Rngs(0)), normal(1, 40, 32)
    mxnn.convert(model, RECIPES[name](hardware=device), attention=True, rngs=nnx.Rngs(0))
    changed = x.copy()
    changed[0, 20:] *= 3000
    run = unoptimised(Block.__call__)
    assert_same_bits(run(model, changed)[0, :20], run(model, x)[0, :20])


def test_attention_is_quantised_only_on_request():
    model, x = nnx.MultiHeadAttention(2, 32, decode=False, rngs=nnx.Rngs(0)), normal(1, 8, 32)
    counts = []
    for attention in (False, True):
        mxnn.convert(model, FP4, attention=attention)
        counts.append(count_matmuls(model, x))
    assert counts == [(4, 2), (6, 0)]
    # Attention keeps its recipe through a switch, so the projections must stay causal too.
    report = mxnn.convert(model, mx.recipes.ocp("nvfp4"))
    assert report.converted["query"] == mx.recipes.ocp("nvfp4").per_token()


def nbytes(model):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(model)))


def test_freezing_shrinks_memory_and_keeps_other_gradients():
    model, x = Block(nnx.Rngs(0), 64), normal(1, 6, 64)
    mxnn.convert(model, QAT)
    gradient = nnx.jit(nnx.grad(lambda model: (model(x) ** 2).sum()))
    before, expected = nbytes(model), gradient(model)
    assert len(mxnn.freeze(model)) == 6
    biases = sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert nbytes(model) - biases == (before - biases) * 4.25 / 32
    assert isinstance(model.attn.out.kernel[...], mx.MXArray)
    assert_same_bits(gradient(model), nnx.filter_state(expected, nnx.PathContains("bias")))


def test_stacked_layers_freeze_one_by_one():
    layers, x = stacked(lambda rngs: nnx.Linear(32, 32, rngs=rngs)), normal(4, 32)
    mxnn.convert(layers, mx.recipes.qat("nvfp4"))
    run = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
    expected = run(x, layers)
    mxnn.freeze(layers)
    assert layers.kernel[...].tensor_scale.shape == (3,)
    assert_same_bits(run(x, layers), expected)


def test_a_masked_convolution_freezes():
    layer = mxnn.Conv(
        4, 4, 3, mask=jax.numpy.asarray(normal(3, 4, 4) > 0), recipe=QAT, rngs=nnx.Rngs(0)
    )
    expected = call(layer, normal(5, 4))
    mxnn.freeze(layer)
    assert_same_bits(call(layer, normal(5, 4)), expected)


def test_what_freezing_refuses():
    def build(recipe):
        return mxnn.Linear(32, 4, recipe=recipe, rngs=nnx.Rngs(0))

    with pytest.raises(ValueError, match="differently at each call"):
        mxnn.freeze(build(NOISY))
    with pytest.raises(ValueError, match="quantises its weights"):
        mxnn.freeze(build(mx.recipes.mxfp4_tseng()))
    mxnn.freeze(layer := build(QAT))
    mxnn.convert(layer, FP4)
    with pytest.raises(ValueError, match="is frozen"):
        mxnn.convert(layer, mx.recipes.mxfp8())
    with pytest.raises(ValueError, match="is frozen"):
        mxnn.revert(layer)
    mxnn.freeze(square := mxnn.Einsum("ti,io->to", (32, 32), recipe=QAT, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="were frozen for"):
        square(normal(2, 32), "ti,oi->to")
