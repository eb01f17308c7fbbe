"""Small models of ordinary Flax layers."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

import mxjax as mx
from mxjax import nnx as mxnn

FP4 = mx.recipes.ocp("mxfp4")
NOISY = mx.recipes.ocp(mx.Quantizer("mxfp4", rounding="stochastic"))


class Block(nnx.Module):
    """A causal transformer block."""

    def __init__(self, rngs, width=32):
        self.attn = nnx.MultiHeadAttention(2, width, decode=False, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(width, 2 * width, rngs=rngs),
            jax.nn.relu,
            nnx.Linear(2 * width, width, rngs=rngs),
        )

    def __call__(self, x):
        x = x + self.attn(x, is_causal=True)
        return x + self.mlp(x)


class Tiny(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.block = nnx.Embed(10, 32, rngs=rngs), Block(rngs)
        self.lm_head = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, tokens):
        return self.lm_head(self.block(self.embed(tokens)))


class Attention(nnx.Module):
    def __init__(self, rngs):
        self.qkv, self.out = nnx.Linear(32, 96, rngs=rngs), nnx.Linear(32, 32, rngs=rngs)

    def __call__(self, x):
        q, k, v = jnp.split(self.qkv(x).reshape(*x.shape[:2], 6, 16), 3, 2)
        scores = jnp.einsum("bthd,bshd->bhts", q, k) / 4
        weights = jax.nn.softmax(scores, where=jnp.tri(x.shape[1], dtype=bool))
        return self.out(jnp.einsum("bhts,bshd->bthd", weights, v).reshape(x.shape))


class Experts(nnx.Module):
    """With a `recipe`, it is quantised by hand."""

    def __init__(self, rngs, recipe=None):
        self.up, self.down = (nnx.Param(jax.random.normal(rngs(), (4, 32, 32)) / 6) for _ in "ab")
        self.dot = functools.partial(mx.ragged_dot, recipe=recipe) if recipe else jax.lax.ragged_dot

    def __call__(self, rows, sizes):
        return self.dot(jax.nn.relu(self.dot(rows, self.up[...], sizes)), self.down[...], sizes)


class Routed(nnx.Module):
    def __init__(self, rngs, recipe=None):
        self.attn, self.router = Attention(rngs), nnx.Linear(32, 4, rngs=rngs)
        self.experts = Experts(rngs, recipe)

    def __call__(self, x):
        x = x + self.attn(x)
        rows = x.reshape(-1, 32)
        gates = jax.nn.softmax(self.router(rows))
        order = jnp.argsort(gates.argmax(-1))
        y = self.experts(rows[order], jnp.bincount(gates.argmax(-1), length=4))
        return x + (y[jnp.argsort(order)] * gates.max(-1, keepdims=True)).reshape(x.shape)


class Mixture(nnx.Module):
    """A mixture of experts with a tied head: seven matmuls, and the router's."""

    def __init__(self, rngs, recipe=None):
        self.embed, self.block, self.recipe = (
            nnx.Embed(16, 32, rngs=rngs),
            Routed(rngs, recipe),
            recipe,
        )

    def __call__(self, tokens):
        x = self.block(self.embed(tokens))
        if self.recipe is None:
            return self.embed.attend(x)
        return mx.einsum("btd,vd->btv", x, self.embed.embedding[...], recipe=self.recipe)


class Scanned(nnx.Module):
    def __init__(self):
        self.blocks = stacked(Routed)

    def __call__(self, x):
        return nnx.scan(nnx.remat(lambda x, block: block(x)), out_axes=nnx.Carry)(x, self.blocks)


class Gated(nnx.Module):
    """Two groups that a server fuses, whose members' weights are of very different magnitudes."""

    SIZES = (("q_proj", 1), ("k_proj", 40), ("v_proj", 0.03), ("gate_proj", 0.1), ("up_proj", 9))

    def __init__(self, rngs, cls=nnx.Linear, **options):
        for name, size in (*self.SIZES, ("down_proj", 0.01)):
            init = nnx.initializers.normal(size / 6)
            setattr(self, name, cls(32, 32, use_bias=False, kernel_init=init, rngs=rngs, **options))

    def project(self, x):
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)

    def __call__(self, x):
        q, k, v = self.project(x)
        x = jax.numpy.tanh(q + k / 40 + v * 30)
        return self.down_proj(self.gate_proj(x) * self.up_proj(x))


class Released(nnx.Module):
    """What mxjax 0.1 wrote into `released/`, from the seed 0 and after `freeze`."""

    SIGNS = (1, -1, -1, 1) * 8

    def __init__(self, rngs):
        self.embed, self.head = nnx.Embed(32, 32, rngs=rngs), nnx.Linear(32, 32, rngs=rngs)
        self.head.kernel = self.embed.embedding
        self.head.scale = nnx.Param(jax.random.normal(rngs(), (32,)))
        self.norms = nnx.List([nnx.BatchNorm(32, rngs=rngs)])
        self.again = self.norms[0]
        self.gains = nnx.data({"scale": nnx.Param(jax.random.normal(rngs(), (32,)))})
        signed = mx.Recipe(mx.Matmul(None, "mxfp4", transform=mx.Hadamard(32, self.SIGNS)))
        self.signed = mxnn.Linear(32, 32, recipe=signed, rngs=rngs)
        self.quartet = mxnn.Linear(32, 32, recipe=mx.recipes.quartet(), rngs=rngs)
        self.w1, self.w3 = (nnx.Linear(32, 32, rngs=rngs) for _ in range(2))
        mxnn.convert(self, {"w?": mx.recipes.qat("nvfp4")})


def stacked(build, count=3):
    """`count` layers as one, each with its own initial values."""
    keys = jax.random.split(jax.random.key(0), count)
    return nnx.vmap(lambda key: build(nnx.Rngs(key)))(keys)


@nnx.jit
def call(model, x):
    return model(x)


# For tests of how a model is wired. The loops are fused as usual, but compile in half the time.
UNOPTIMISED = {"xla_backend_optimization_level": 0}


def unoptimised(function):
    """`nnx.jit` with those options, which it does not take."""

    @functools.partial(jax.jit, static_argnums=0, compiler_options=UNOPTIMISED)
    def pure(graph, state):
        args = nnx.merge(graph, state, copy=True)
        return function(*args), nnx.state(args, nnx.Variable)

    def run(*args):
        result, state = pure(*nnx.split(args))
        nnx.update(args, state)
        return result

    return run


@unoptimised
def output_and_gradients(model, x):
    def loss(model, x):
        y = model(x)
        return (y * y).sum(), y

    gradients, y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(model, x)
    return y, jax.tree.leaves(gradients)
