"""Small models of ordinary Flax layers."""

import jax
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


@nnx.jit
def output_and_gradients(model, x):
    def loss(model, x):
        y = model(x)
        return (y * y).sum(), y

    gradients, y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(model, x)
    return y, jax.tree.leaves(gradients)
