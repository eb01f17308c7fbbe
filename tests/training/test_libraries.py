"""Models as other libraries write them, against the same models quantised by hand."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import mxjax as mx
from mxjax import linen as mxlinen
from mxjax import nnx as mxnn
from tests.nnx.models import Tiny
from tests.support import assert_same_bits, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")

RECIPE, KEY = mx.recipes.qat("mxfp4", "mxfp8"), jax.random.key(0)
X, TOKENS = normal(8, 32), np.arange(16).reshape(2, 8) % 10
einsum = functools.partial(mx.einsum, recipe=RECIPE)


def assert_same(function, expected, *args):
    """The outputs, and the gradients of the first argument."""

    def results(f):
        y, pull = jax.vjp(lambda first: f(first, *args[1:]), args[0])
        return y, jax.tree.leaves(pull(y))

    found, wanted = jax.jit(lambda: (results(function), results(expected)))()
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * max(abs(b).max(), 1))


def test_equinox():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(32, 8, 64, 1, key=KEY)
    arrays, rest = eqx.partition(model, eqx.is_array)

    def by_hand(arrays, x):
        first, second = arrays.layers
        x = jax.nn.relu(einsum("td,fd->tf", x, first.weight) + first.bias)
        return einsum("td,fd->tf", x, second.weight) + second.bias

    quantised = mx.transform(lambda model, x: jax.vmap(model)(x), RECIPE)
    assert_same(lambda arrays, x: quantised(eqx.combine(arrays, rest), x), by_hand, arrays, X)
    for function in (model, lambda x: model(x), jax.jit(model.__call__), model.layers[0]):
        operands = mx.transform(function, RECIPE).report(X[0]).operands
        assert set(operands.values()) == {"weights x activations"}
    report = mx.transform(jax.vmap(model), RECIPE, exclude="layers.1").report(X)
    assert (list(report.converted), list(report.skipped)) == (
        ["layers.0.weight"],
        ["layers.1.weight"],
    )


@pytest.mark.exhaustive
def test_equinox_attention_and_convolution():
    eqx = pytest.importorskip("equinox")
    attention, conv = eqx.nn.MultiheadAttention(2, 32, key=KEY), eqx.nn.Conv1d(32, 32, 1, key=KEY)

    def model(parts, x):
        x = parts[1](x.T).T
        return parts[0](x, x, x, mask=np.tri(8, dtype=bool))

    def by_hand(parts, x):
        x = einsum("td,fd->tf", x, parts[1].weight[..., 0]) + parts[1].bias.T
        layers = parts[0].query_proj, parts[0].key_proj, parts[0].value_proj
        q, k, v = (einsum("td,fd->tf", x, m.weight).reshape(8, 2, 16) for m in layers)
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(8, 32)
        return einsum("td,fd->tf", y, parts[0].output_proj.weight)

    def filtered(function):
        return lambda arrays, x: function(eqx.combine(arrays, rest), x)

    arrays, rest = eqx.partition((attention, conv), eqx.is_array)
    assert_same(filtered(mx.transform(model, RECIPE)), filtered(by_hand), arrays, X)
    run = jax.jit(filtered(mx.transform(model, RECIPE, attention=True)))
    assert_same_bits(run(arrays, np.vstack([X[:5], 99 * X[5:]]))[:5], run(arrays, X)[:5])


@pytest.mark.exhaustive
def test_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    keras = pytest.importorskip("keras")
    inputs = keras.Input((8, 32))
    x = keras.layers.Dense(32, activation="relu", name="up")(inputs)
    x = keras.layers.MultiHeadAttention(2, 16, name="attn")(x, x, use_causal_mask=True)
    model = keras.Model(inputs, keras.layers.Dense(10, name="lm_head")(x))
    weights = [variable.value for variable in model.trainable_variables]

    def stateless(weights, x):
        return model.stateless_call(weights, model.non_trainable_variables, x)[0]

    def by_hand(weights, x):
        up, q, k, v, out, head = zip(weights[::2], weights[1::2], strict=True)
        x = jax.nn.relu(einsum("btd,df->btf", x, up[0]) + up[1])
        q, k, v = (einsum("btd,dhk->bthk", x, w) + b for w, b in (q, k, v))
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return (einsum("bthk,hkd->btd", y, out[0]) + out[1]) @ head[0] + head[1]

    assert_same(mx.transform(stateless, RECIPE, exclude="lm_head"), by_hand, weights, X[None])
    called = mx.transform(model, RECIPE, exclude="lm_head")
    np.testing.assert_allclose(called(X[None]), by_hand(weights, X[None]), atol=1e-5)
    assert "attn.query.kernel" in called.report(X[None]).converted


class HubStyle(nn.Module):
    """A decoder as the Flax models of Hugging Face write one: `Conv1D`, RoPE and a tied head."""

    by_hand: bool = False

    @nn.compact
    def __call__(self, tokens, positions):
        embed = nn.Embed(10, 32, name="wte")
        x, kernel = embed(tokens), self.param("c_attn", nn.initializers.normal(0.2), (96, 32))
        if self.by_hand:
            fused = einsum("btd,fd->btf", x, kernel)
        else:
            fused = jax.lax.dot_general(x, kernel.transpose(), (((2,), (0,)), ((), ())))
        q, k, v = (part.reshape(2, 8, 2, 16) for part in jnp.split(fused, 3, 2))
        rates = jnp.broadcast_to((0.5 ** jnp.arange(16))[None, :, None], (2, 16, 1))
        angles = (rates @ positions[:, None, :].astype(jnp.float32)).transpose(0, 2, 1)[:, :, None]
        q, k = (t * jnp.cos(angles) + jnp.flip(t, -1) * jnp.sin(angles) for t in (q, k))
        weights = nn.dot_product_attention_weights(q, k, mask=nn.make_causal_mask(tokens))
        y = jnp.einsum("...hqk,...khd->...qhd", weights, v).reshape(x.shape)
        dense = functools.partial(mxlinen.Dense, recipe=RECIPE) if self.by_hand else nn.Dense
        x = x + dense(32, name="c_proj")(y)
        head = {"params": {"kernel": embed.embedding.T}}
        return dense(10, use_bias=False, parent=None).apply(head, x)


@pytest.mark.exhaustive
def test_a_decoder_as_hugging_face_writes_it():
    variables = jax.jit(HubStyle().init)(KEY, TOKENS, TOKENS)
    quantised = mx.transform(HubStyle().apply, RECIPE)
    assert_same(quantised, HubStyle(by_hand=True).apply, variables, TOKENS, TOKENS)
    reasons = list(quantised.report(variables, TOKENS, TOKENS).skipped.values())
    assert reasons == ["sums one term", *["needs attention=True"] * 2]


@pytest.mark.exhaustive
@pytest.mark.parametrize("attention", [False, True])
def test_an_nnx_model_gives_what_convert_gives(attention):
    options = {"exclude": ["lm_head"], "attention": attention}
    model, converted = Tiny(nnx.Rngs(0)), Tiny(nnx.Rngs(0))
    report = mxnn.convert(converted, RECIPE, **options)
    graph, state = nnx.split(model)

    def calling(graph):
        return lambda state, tokens: nnx.merge(graph, state)(tokens)

    quantised = mx.transform(calling(graph), RECIPE, **options)
    assert_same(quantised, calling(nnx.graphdef(converted)), state, TOKENS)
    names = mx.transform(model, RECIPE, **options).report(TOKENS).converted
    assert {name.rpartition(".")[0] for name in names} == set(report.converted)
