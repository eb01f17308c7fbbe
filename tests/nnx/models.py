"""Small models of ordinary Flax layers."""

import jax
from flax import nnx

import mxjax as mx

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


def stacked(build, count=3):
    """`count` layers as one, each with its own initial values."""
    keys = jax.random.split(jax.random.key(0), count)
    return nnx.vmap(lambda key: build(nnx.Rngs(key)))(keys)


@nnx.jit
def call(model, x):
    return model(x)


@nnx.jit
def output_and_gradients(model, x):
    def loss(model, x):
        y = model(x)
        return (y * y).sum(), y

    gradients, y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(model, x)
    return y, jax.tree.leaves(gradients)
