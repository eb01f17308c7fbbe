"""Flax Linen layers whose matmuls follow a recipe.

Each has the arguments, parameters and initial values of its namesake. A stochastic recipe draws
its keys from the stream `"rounding"`: pass `rngs={"rounding": key}` to `apply`, anew at each step.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from flax import linen as nn
from jax import Array

from mxjax._src.rewriting.rebuild import Turn
from mxjax._src.rewriting.transform import attend
from mxjax._src.training.conv import Mask, conv_through
from mxjax._src.training.dot import dot_general
from mxjax._src.training.recipe import Recipe, checked_recipe

__all__ = ["Conv", "Dense", "DenseGeneral", "MultiHeadDotProductAttention"]


class _Rounding(nn.Module):
    def __call__(self) -> Array:
        return self.make_rng("rounding")


@dataclasses.dataclass(frozen=True)
class _Dot:
    """A `dot_general` hook. It is a value, so that equal modules stay equal."""

    recipe: Recipe

    def key(self) -> Array | None:
        return _Rounding()() if self.recipe.stochastic else None

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        return dot_general(*args, **kwargs, recipe=self.recipe, key=self.key())


@dataclasses.dataclass(frozen=True)
class _Conv(_Dot):
    mask: Any = dataclasses.field(default=None, compare=False)  # The module compares its own.

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        dot = functools.partial(dot_general, recipe=self.recipe, key=self.key())
        mask = None if self.mask is None else Mask.of(self.mask, self.mask.ndim)
        return conv_through(dot, *args, **kwargs, mask=mask)


@dataclasses.dataclass(frozen=True)
class _Attention(_Dot):
    plain: Callable[..., Array]

    @property
    def __signature__(self) -> inspect.Signature:
        """Linen passes only the arguments that this names."""
        return inspect.signature(self.plain)

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        return attend(self.plain, self.recipe, Turn(self.key()), *args, **kwargs)


def _install(layer: nn.Module, name: str, hook: _Dot) -> None:
    if not isinstance(getattr(layer, name), _Dot | None) or getattr(layer, f"{name}_cls"):
        raise TypeError(f"The recipe decides this layer's matmul. Leave {name} and {name}_cls out.")
    setattr(layer, name, None if checked_recipe(hook.recipe) == Recipe() else hook)


class Dense(nn.Dense):
    """`flax.linen.Dense` with a `recipe`.

    Raises:
        TypeError: If `recipe` is no `Recipe`, or the layer is also given a hook for its matmul.

    Examples:
        >>> import jax, jax.numpy as jnp, mxjax as mx
        >>> from mxjax import linen as mxlinen
        >>> layer = mxlinen.Dense(32, recipe=mx.recipes.qat("mxfp4"))
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((4, 32)))
        >>> y.shape
        (4, 32)
    """

    recipe: Recipe = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        _install(self, "dot_general", _Dot(self.recipe))
        super().__post_init__()


class DenseGeneral(nn.DenseGeneral):
    """`flax.linen.DenseGeneral` with a `recipe`. Several input axes are blocked as one.

    Raises:
        TypeError: If `recipe` is no `Recipe`, or the layer is also given a hook for its matmul.

    Examples:
        >>> import jax, jax.numpy as jnp, mxjax as mx
        >>> from mxjax import linen as mxlinen
        >>> layer = mxlinen.DenseGeneral((2, 16), recipe=mx.recipes.qat("mxfp4"))
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((4, 32)))
        >>> y.shape
        (4, 2, 16)
    """

    recipe: Recipe = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        _install(self, "dot_general", _Dot(self.recipe))
        super().__post_init__()


class Conv(nn.Conv):
    """`flax.linen.Conv` with a `recipe`. Blocks run over a window's positions, then channels.

    Raises:
        TypeError: If `recipe` is no `Recipe`, or the layer is also given a hook for its matmul.

    Examples:
        >>> import jax, jax.numpy as jnp, mxjax as mx
        >>> from mxjax import linen as mxlinen
        >>> layer = mxlinen.Conv(4, kernel_size=3, recipe=mx.recipes.qat("mxfp4"))
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((5, 4)))
        >>> y.shape
        (5, 4)
    """

    recipe: Recipe = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        _install(self, "conv_general_dilated", _Conv(self.recipe, self.mask))
        super().__post_init__()


class MultiHeadDotProductAttention(nn.MultiHeadDotProductAttention):
    """`flax.linen.MultiHeadDotProductAttention` with a `recipe` for its four projections.

    With `attention=True` its own two matmuls follow the recipe too, and no forward scale is shared
    between tokens.

    Raises:
        TypeError: If `recipe` is no `Recipe`, or the layer is also given a hook for its matmul.

    Examples:
        >>> import jax, jax.numpy as jnp, mxjax as mx
        >>> from mxjax import linen as mxlinen
        >>> layer = mxlinen.MultiHeadDotProductAttention(2, recipe=mx.recipes.qat("mxfp4"))
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((4, 32)))
        >>> y.shape
        (4, 32)
    """

    recipe: Recipe = dataclasses.field(kw_only=True)
    attention: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        recipe = checked_recipe(self.recipe).per_token() if self.attention else self.recipe
        for name in ("qkv_dot_general", "out_dot_general"):
            _install(self, name, _Dot(recipe))
        if isinstance(self.attention_fn, _Attention):  # This is a clone.
            self.attention_fn = self.attention_fn.plain
        if self.attention and recipe != Recipe():
            self.attention_fn = _Attention(recipe, self.attention_fn)
        super().__post_init__()
