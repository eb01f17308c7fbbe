"""The decoder as an NNX model: its steps, its experts, conversion, training and meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import mxjax as mx
from mxjax import analysis, checkpoint, models
from mxjax import nnx as mxnn
from mxjax.models.layer import Layer
from tests.models.folders import LLAMA, MIXTRAL, TOKENS, write
from tests.nnx.models import unoptimised
from tests.support import assert_same_bits, normal, quick_if

INPUTS = TOKENS[:, :-1]


def test_one_layer_is_traced_however_many_there_are(tmp_path, monkeypatch):
    traces, enter = [], Layer.enter
    monkeypatch.setattr(Layer, "enter", lambda *args: traces.append(1) or enter(*args))
    folder = write(tmp_path, LLAMA | {"num_hidden_layers": 5})
    assert_same_bits(models.load(folder)(INPUTS), models.stream(folder)(INPUTS))
    assert len(traces) == 1


@pytest.mark.parametrize("config", [LLAMA | {"tie_word_embeddings": True}, MIXTRAL])
def test_no_matmul_is_left_to_a_gpus_tf32(config):
    model = nnx.eval_shape(lambda: models.Decoder(config, rngs=nnx.Rngs(0)))
    traced = jax.jit(lambda model: model(INPUTS)).trace(model)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    dots = [line for line in lines if "dot_general" in line]
    assert len(dots) > 9 and all("HIGHEST, HIGHEST" in line for line in dots)


@pytest.mark.exhaustive
def test_the_steps_show_what_each_group_multiplies(mixtral):
    layer, x = models.load(mixtral).layers[0], normal(2, 8, 64)
    state = before = layer.advance(layer.advance(layer.enter(x), 0), 1)
    rows = layer.post_attention_layernorm(state.residual).reshape(16, 64)[state.routing.tokens]
    assert_same_bits(state.inputs, rows)
    state = layer.advance(state, 2)
    expected, kernel = (
        np.array(state.residual).reshape(16, 64),
        layer.linear(*layer.groups[3].paths).kernel[...],
    )
    experts = np.repeat(np.arange(4), state.routing.sizes)
    for row, expert, token, weight in zip(state.inputs, experts, *state.routing[1:], strict=True):
        expected[token] += weight * (row @ kernel[expert])
    np.testing.assert_allclose(layer(x).reshape(16, 64), expected, atol=1e-5)
    other = layer.advance(layer.advance(layer.enter(-x), 0), 1, routing=before.routing)
    assert other.routing is before.routing


@pytest.mark.exhaustive
def test_each_expert_is_a_linear_layer_under_its_recipe():
    class Pair(nnx.Module):
        def __init__(self, make):
            self.gate_proj, self.up_proj = make(), make()

    experts = Pair(lambda: models.Experts(3, 32, 8, rngs=nnx.Rngs(0)))
    experts.gate_proj.kernel[...], experts.up_proj.kernel[...] = (
        normal(3, 32, 8),
        3 * normal(3, 32, 8, seed=1),
    )
    recipe, x, sizes = mx.recipes.qat("nvfp4", "nvfp4", hardware="ideal"), normal(6, 32), [2, 0, 4]
    expected = []
    for index, rows in enumerate(np.split(x, np.cumsum(sizes)[:-1])):
        dense = Pair(lambda: nnx.Linear(32, 8, use_bias=False, rngs=nnx.Rngs(0)))
        dense.gate_proj.kernel[...] = experts.gate_proj.kernel[index]
        dense.up_proj.kernel[...] = experts.up_proj.kernel[index]
        mxnn.convert(dense, recipe)
        expected.append(dense.gate_proj(rows))
    mxnn.convert(experts, recipe)
    assert_same_bits(experts.gate_proj(x, jnp.array(sizes)), np.concatenate(expected))
    mxnn.freeze(experts)
    assert_same_bits(experts.gate_proj(x, jnp.array(sizes)), np.concatenate(expected))


@pytest.mark.exhaustive
def test_convert_and_freeze_give_what_load_does(mixtral):
    model = models.load(mixtral)
    report = mxnn.convert(model, mx.recipes.qat("nvfp4", "nvfp4"), exclude=model.kept)
    assert len(report.converted) == 14
    expected = model(INPUTS)
    assert len(mxnn.freeze(model)) == 14
    np.testing.assert_allclose(model(INPUTS), expected, atol=1e-5)
    loaded = models.load(mixtral, weights=mx.Quantizer("nvfp4"), activations="nvfp4")
    assert_same_bits(mxnn.weights(loaded), mxnn.weights(model))


@pytest.mark.exhaustive
def test_experts_train_under_a_stochastic_recipe():
    model = models.Decoder(MIXTRAL | {"num_hidden_layers": 1}, rngs=nnx.Rngs(0))
    mxnn.convert(model, {"experts": mx.recipes.tetrajet()}, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    experts = model.layers[0].block_sparse_moe.experts.w1
    before = experts.kernel[...]

    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(INPUTS), TOKENS[:, 1:]).mean()

    @unoptimised
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value

    losses = [step(model, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 10 and np.all(np.any(experts.kernel[...] != before, (1, 2)))
    assert np.all(experts.dot_general.rounding.count[...] == 20)


@pytest.mark.exhaustive
def test_attention_that_is_quantised_too_stays_causal(llama):
    model = models.load(llama)
    mxnn.convert(model, recipe := mx.recipes.qat("mxfp8", "mxfp8"))
    plain = model(INPUTS)
    mxnn.convert(model, recipe, attention=True)
    found, other = model(INPUTS), model(np.where(np.arange(16) < 9, INPUTS, 0))
    assert not np.allclose(found, plain, atol=1e-3)
    assert_same_bits(found[:, :9], other[:, :9])


@pytest.mark.exhaustive
def test_transform_and_sensitivity_reach_the_experts():
    model = models.Decoder(MIXTRAL | {"num_hidden_layers": 1}, rngs=nnx.Rngs(0))
    recipes, plain = {"experts": mx.recipes.qat("mxfp4")}, model(TOKENS)
    y = unoptimised(mx.transform(model, recipes))(TOKENS)
    mxnn.convert(model, recipes)
    np.testing.assert_allclose(y, model(TOKENS), atol=1e-4)
    errors = [row.output_error for row in analysis.sensitivity(model, TOKENS)]
    assert len(set(errors)) == 3 and max(errors) < np.linalg.norm(y - plain) / np.linalg.norm(plain)


@pytest.mark.exhaustive
def test_bfloat16(mixtral):
    found = models.load(mixtral, dtype=jnp.bfloat16)(INPUTS)
    expected = models.load(mixtral)(INPUTS)
    assert found.dtype == jnp.bfloat16
    assert np.median(np.abs(found.astype(float) - expected)) < 0.05 * np.median(np.abs(expected))


@pytest.mark.parametrize(
    "config, format, kind",
    [
        (LLAMA, None, "Explicit"),
        quick_if(False, LLAMA, "nvfp4", "Auto"),
        quick_if(False, MIXTRAL, "mxfp4", "Explicit"),
    ],
    ids=lambda x: x["model_type"] if isinstance(x, dict) else str(x),
)
def test_under_a_mesh_it_loads_sharded(config, format, kind, tmp_path):
    folder = write(tmp_path / "plain", config)
    if format:
        checkpoint.convert(folder, folder := tmp_path / "packed", mx.Quantizer(format))
    expected, score = models.load(folder)(INPUTS), models.evaluate(models.load(folder), TOKENS)
    shape = (2, 2) if format else (1, 4)
    mesh = jax.make_mesh(
        shape, ("data", "model"), (AxisType[kind],) * 2, devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        model = models.load(folder)
        found = model(jax.device_put(INPUTS, NamedSharding(mesh, PartitionSpec("data"))))
        assert models.evaluate(model, TOKENS).perplexity == pytest.approx(score.perplexity, 1e-5)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    layer = model.layers[1]
    matrices = [layer.linear(path).kernel[...] for group in layer.groups for path in group.paths]
    assert all(isinstance(x, mx.MXArray) == bool(format) for x in matrices)
    ends = model.embed_tokens.embedding[...], model.lm_head.kernel[...]
    for part in jax.tree.leaves((matrices, ends)):
        shards = [shard.data.size for shard in part.addressable_shards]
        assert shards == [part.size // shape[1] if part.ndim > 1 else part.size] * 4
