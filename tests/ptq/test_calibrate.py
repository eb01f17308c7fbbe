"""`ptq.calibrate` on models in memory."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mxjax as mx
from mxjax import models, ptq
from mxjax import nnx as mxnn
from tests.nnx.models import unoptimised
from tests.ptq.support import CALIBRATION, CONFIG, HELD_OUT, correlated
from tests.support import assert_same_bits

pytestmark = pytest.mark.usefixtures("standard_promotion")

X, OTHER = correlated(256, 64), correlated(256, 64, 1)
W4, W4A4 = mx.recipes.qat("nvfp4"), mx.recipes.qat("nvfp4", "nvfp4")


class Gated(nnx.Module):
    def __init__(self, rngs):
        self.gate_proj, self.up_proj, self.down_proj = (
            nnx.Linear(64, 64, rngs=rngs) for _ in "gud"
        )

    def __call__(self, x):
        return x + self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x)) / 4


class Scanned(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.vmap(Gated)(rngs.split(2))

    def __call__(self, x):
        return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)


class Assorted(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(64, 64, 1, feature_group_count=2, rngs=rngs)
        self.norm = nnx.BatchNorm(64, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 64, decode=False, rngs=rngs)
        self.einsum = nnx.Einsum("bthi,hio->btho", (2, 32, 32), rngs=rngs)
        self.twice = nnx.Linear(64, 64, rngs=rngs)
        self.masked = nnx.Conv(64, 64, 1, mask=jnp.tri(64)[None], rngs=rngs)
        self.unused = nnx.Linear(64, 64, rngs=rngs)

    def __call__(self, x):
        x = self.norm(self.conv(x.reshape(8, 32, 64)))
        x = self.einsum((x + self.attention(x)).reshape(8, 32, 2, 32)).reshape(x.shape)
        return self.twice(self.twice(x + self.masked(x) / 9))


@unoptimised
def run(model, x):
    return model(x)


def gain(model, recipe, batches=(X,), other=OTHER, exclude=(), **options):
    """Calibrates. Returns the report, and its weights' error over that of rounding to nearest."""
    expected, rounded = run(nnx.clone(model), other), nnx.clone(model)
    mxnn.convert(rounded, recipe, exclude=exclude)
    mxnn.freeze(rounded)
    report, errors = ptq.calibrate(model, recipe, iter(batches), **options), []
    for copy in map(nnx.clone, (model, rounded)):
        mxnn.thaw(copy)
        mxnn.revert(copy)
        errors.append(np.square(run(copy, other) - expected).sum())
    return report, errors[0] / errors[1]


@pytest.mark.exhaustive
def test_fused_layers_share_their_scales():
    model = Gated(nnx.Rngs(0))
    report, ratio = gain(model, W4A4, [X[:128], X[128:]])
    assert ratio < 0.9 and repr(report) == "Calibrated 3 layers."
    assert report.tokens == {"gate_proj": [256], "up_proj": [256], "down_proj": [256]}
    gate, up = model.gate_proj, model.up_proj
    assert gate.kernel[...].tensor_scale == up.kernel[...].tensor_scale
    for layer in (gate, up):
        assert layer.dot_general.input_scale[...] == pytest.approx(abs(X).max() / 2688)


@pytest.mark.exhaustive
def test_each_layer_of_a_scanned_stack_is_fitted_to_its_own_inputs():
    stacked = Scanned(nnx.Rngs(0))
    graph, state = nnx.split(stacked.blocks)
    parts = (nnx.map_state(lambda _, x, i=i: x.replace(x[i]), state) for i in range(2))
    listed = nnx.Sequential(*(nnx.merge(graph, part) for part in parts))
    for model in (stacked, listed):
        report = ptq.calibrate(model, W4A4, [X])
    assert len(report.tokens) == 6
    for i, block in enumerate(listed.layers):
        ours, theirs = stacked.blocks.down_proj, block.down_proj
        assert np.mean(ours.kernel[...][i].codes == theirs.kernel[...].codes) > 0.95
        scales = ours.dot_general.input_scale[i], theirs.dot_general.input_scale[...]
        assert scales[0] == pytest.approx(scales[1])


@pytest.mark.exhaustive
def test_every_kind_of_layer():
    model = Assorted(nnx.Rngs(0))
    report, ratio = gain(model, W4, forward=lambda model, batch: model(batch))
    assert ratio < 0.5
    assert (report.tokens["conv"], report.tokens["twice"]) == ([256, 256], [512])
    assert report.notes.keys() == {"masked", "unused"} and "never called" in repr(report)
    assert not np.triu(mx.dequantize(model.masked.kernel[...]), 1).any()
    assert not model.norm.mean[...].any()


@pytest.mark.exhaustive
def test_weights_are_fitted_in_the_basis_of_a_transform():
    recipe = mx.Recipe(mx.Matmul(None, "mxfp4", transform=mx.Hadamard(32)))
    assert gain(Gated(nnx.Rngs(0)), recipe)[1] < 0.4


@pytest.mark.exhaustive
def test_the_correction_helps_a_deep_model():
    def ratio(correction):
        model = nnx.Sequential(*(nnx.Linear(64, 64, rngs=nnx.Rngs(i)) for i in range(3)))
        return gain(model, W4, settings=ptq.Settings(correction))[1]

    assert ratio(0.5) < ratio(0) < 0.6


@pytest.mark.parametrize(
    ("recipe", "batches", "message"),
    [
        (W4, [], "one batch or more"),
        (W4, X, r"pass \[batch\]"),
        (mx.Recipe(), [X], "nothing to calibrate"),
        (mx.Recipe(mx.Matmul(None, lambda x, axis, key: x)), [X], "one weight at a time"),
        (mx.Recipe(mx.Matmul(None, mx.Quantizer("mxfp4", None, "stochastic"))), [X], "no key"),
    ],
)
def test_a_refusal_changes_nothing(recipe, batches, message):
    model = Gated(nnx.Rngs(0))
    before = nnx.graphdef(model), mxnn.weights(model)
    with pytest.raises(ValueError, match=message):
        ptq.calibrate(model, recipe, batches, rngs=nnx.Rngs(0))
    assert nnx.graphdef(model) == before[0]
    assert_same_bits(mxnn.weights(model), before[1])


@pytest.mark.exhaustive
def test_a_decoder_with_experts_takes_one_pass(monkeypatch):
    monkeypatch.delattr(ptq.watched, "calibrate_in_place")
    config = CONFIG | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    config |= {"num_hidden_layers": 1, "tie_word_embeddings": False}
    model, recipe = models.Decoder(config, rngs=nnx.Rngs(0)), mx.recipes.qat("mxfp4", "nvfp4")
    report, ratio = gain(model, recipe, [CALIBRATION], HELD_OUT, model.kept)
    assert ratio < 0.8 and len(report.tokens) == 7 and "lm_head" in report.skipped
    assert {sum(tokens) for tokens in report.tokens.values()} == {256, 512}
    assert model.layers[0].block_sparse_moe.experts.w2.dot_general.input_scale.shape == (4,)
    with pytest.raises(ValueError, match="frozen already"):
        ptq.calibrate(model, recipe, [CALIBRATION])


@pytest.mark.exhaustive
def test_watched_experts_get_their_own_tokens():
    class Routed(nnx.Module):
        def __init__(self):
            self.experts = models.Experts(3, 64, 64, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.experts(x, jnp.array([100, 0, 156]))

    report, ratio = gain(Routed(), W4)
    assert ratio < 0.5 and report.tokens == {"experts": [100, 0, 156]}
    assert "1 of its 3 matrices" in report.notes["experts"]
