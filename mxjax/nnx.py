"""Flax NNX layers whose matmuls follow a recipe."""

from typing import Any

import jax
from flax import nnx
from jax import Array

from mxjax.training.dot import dot_general
from mxjax.training.recipe import Recipe, checked_recipe

__all__ = ["Linear"]


class DotGeneral(nnx.Module):
    """The `dot_general` hook of a layer. It owns the random stream of a stochastic recipe."""

    def __init__(self, recipe: Recipe, rngs: nnx.Rngs) -> None:
        self.recipe = checked_recipe(recipe)
        self.rounding = _rounding_stream(rngs) if recipe.stochastic else None

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        key = None if self.rounding is None else self.rounding()
        return dot_general(*args, **kwargs, recipe=self.recipe, key=key)


def _rounding_stream(rngs: nnx.Rngs) -> nnx.RngStream:
    if "rounding" in rngs:
        return rngs.rounding.fork()
    # Drawing a key from the parameters' stream would change how later layers are initialised.
    salted = jax.random.fold_in(rngs.params.key[...], 0xFFFFFFFF)
    return nnx.RngStream(jax.random.fold_in(salted, rngs.params.count[...]), tag="rounding")


class Linear(nnx.Linear):
    """`flax.nnx.Linear`, with the same arguments, parameters and initial values, and a `recipe`.

    A stochastic recipe draws a new key for each call, from a stream that is seeded by
    `rngs.rounding` if there is one. Like dropout, it needs `nnx.jit` rather than `jax.jit`.

    Examples:
        >>> import mxjax as mx
        >>> layer = Linear(64, 8, recipe=mx.recipes.mxfp8(), rngs=nnx.Rngs(0))
        >>> layer(jax.numpy.ones((2, 64))).shape
        (2, 8)
    """

    def __init__(
        self, in_features: int, out_features: int, *, recipe: Recipe, rngs: nnx.Rngs, **kwargs: Any
    ) -> None:
        if "dot_general" in kwargs:
            raise TypeError("The recipe decides this layer's matmul. Leave dot_general out.")
        super().__init__(in_features, out_features, rngs=rngs, **kwargs)
        self.dot_general = nnx.data(DotGeneral(recipe, rngs))
