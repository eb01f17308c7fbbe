"""Flax's layers, converted as they are built."""

from typing import Any

from flax import nnx

from mxjax._src.training.recipe import Recipe, checked_recipe
from mxjax.nnx.planning import Options
from mxjax.nnx.surgery import install


class _WithRecipe(nnx.Module):
    def __init__(self, *args: Any, recipe: Recipe, rngs: nnx.Rngs, **kwargs: Any) -> None:
        attention = isinstance(self, MultiHeadAttention) and kwargs.pop("attention", False)
        share = not isinstance(self, MultiHeadAttention) or kwargs.pop("share_scales", True)
        for name, value in kwargs.items():
            hook = "dot_general" in name or name in ("einsum_op", "conv_general_dilated")
            if hook and value is not None:
                raise TypeError(f"The recipe decides this layer's matmul. Leave {name} out.")
        super().__init__(*args, rngs=rngs, **kwargs)  # type: ignore[call-arg]
        options = Options(attention=attention, share_scales=share)
        install(self, checked_recipe(recipe), options, rngs, initialising=True)


class Linear(_WithRecipe, nnx.Linear):
    """`flax.nnx.Linear`, with the same arguments, parameters and initial values, and a `recipe`.

    A stochastic recipe draws a new key for each call, from a stream that is seeded by
    `rngs.rounding` if there is one. Like dropout, it needs `nnx.jit` rather than `jax.jit`.
    For siblings that a server fuses to share a tensor scale, call `convert(parent, {})`.

    Examples:
        >>> import jax, mxjax as mx
        >>> layer = Linear(64, 8, recipe=mx.recipes.mxfp8(), rngs=nnx.Rngs(0))
        >>> layer(jax.numpy.ones((2, 64))).shape
        (2, 8)
    """


class LinearGeneral(_WithRecipe, nnx.LinearGeneral):
    """`flax.nnx.LinearGeneral` with a `recipe`. Several input axes are blocked as one."""


class Einsum(_WithRecipe, nnx.Einsum):
    """`flax.nnx.Einsum` with a `recipe`."""


class Conv(_WithRecipe, nnx.Conv):
    """`flax.nnx.Conv` with a `recipe`. Blocks run over a window's positions, channels innermost."""


class MultiHeadAttention(_WithRecipe, nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention` with a `recipe` for its four projections.

    With `attention=True` its own two matmuls follow the recipe too, and no forward scale is shared
    between tokens. The weights of `query`, `key` and `value` share their tensor scale, if they have
    one, unless `share_scales=False`.
    """
