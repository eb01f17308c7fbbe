"""Flax's layers, converted as they are built."""

import inspect
import types
from collections.abc import Sequence
from typing import Any

from flax import nnx

from mxjax._src.training.recipe import Recipe, checked_recipe
from mxjax.nnx.planning import Options
from mxjax.nnx.surgery import set_recipes

Sizes = int | Sequence[int]


class _Signature:
    """Shows `help` a class's `__init__`, where it would find that of Flax's metaclass."""

    def __get__(self, layer: Any, cls: Any) -> inspect.Signature | None:
        return inspect.signature(types.MethodType(cls.__init__, cls)) if layer is None else None


class _WithRecipe(nnx.Module):
    __signature__ = _Signature()

    def __init__(
        self, *args: Any, recipe: Recipe, rngs: nnx.Rngs, how: Options | None = None, **options: Any
    ) -> None:
        for name, value in options.items():
            hook = "dot_general" in name or name in ("einsum_op", "conv_general_dilated")
            if hook and value is not None:
                raise TypeError(f"The recipe decides this layer's matmul. Leave {name} out.")
        super().__init__(*args, rngs=rngs, **options)  # type: ignore[call-arg]
        set_recipes(self, checked_recipe(recipe), how or Options(), rngs, initialising=True)


class Linear(_WithRecipe, nnx.Linear):
    """`flax.nnx.Linear`, with the same `options`, parameters and initial values, and a `recipe`.

    A stochastic recipe draws a new key for each call, from a stream that is seeded by
    `rngs.rounding` if there is one. Like dropout, it needs `nnx.jit` rather than `jax.jit`.
    For siblings that a server fuses to share a tensor scale, call `convert(parent, {})`.

    Raises:
        TypeError: If `recipe` is no `Recipe`, or `options` has a hook such as `dot_general`.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import nnx as mxnn
        >>> recipe, rngs = mx.recipes.qat("mxfp4"), nnx.Rngs(0)
        >>> layer = mxnn.Linear(32, 32, recipe=recipe, rngs=rngs)
        >>> layer(jnp.ones((4, 32))).shape
        (4, 32)
    """

    def __init__(
        self, in_features: int, out_features: int, *, recipe: Recipe, rngs: nnx.Rngs, **options: Any
    ) -> None:
        super().__init__(in_features, out_features, recipe=recipe, rngs=rngs, **options)


class LinearGeneral(_WithRecipe, nnx.LinearGeneral):
    """`flax.nnx.LinearGeneral` with a `recipe`. Several input axes are blocked as one.

    Raises:
        TypeError: If `recipe` is no `Recipe`, or `options` has a hook such as `dot_general`.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import nnx as mxnn
        >>> recipe, rngs = mx.recipes.qat("mxfp4"), nnx.Rngs(0)
        >>> layer = mxnn.LinearGeneral(32, (2, 16), recipe=recipe, rngs=rngs)
        >>> layer(jnp.ones((4, 32))).shape
        (4, 2, 16)
    """

    def __init__(
        self,
        in_features: Sizes,
        out_features: Sizes,
        *,
        recipe: Recipe,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, recipe=recipe, rngs=rngs, **options)


class Einsum(_WithRecipe, nnx.Einsum):
    """`flax.nnx.Einsum` with a `recipe`.

    Raises:
        TypeError: If `recipe` is no `Recipe`, or `options` has a hook such as `dot_general`.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import nnx as mxnn
        >>> recipe, rngs = mx.recipes.qat("mxfp4"), nnx.Rngs(0)
        >>> layer = mxnn.Einsum("ti,io->to", (32, 32), recipe=recipe, rngs=rngs)
        >>> layer(jnp.ones((4, 32))).shape
        (4, 32)
    """

    def __init__(
        self,
        einsum_str: str,
        kernel_shape: Sequence[int],
        bias_shape: Sequence[int] | None = None,
        *,
        recipe: Recipe,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(einsum_str, kernel_shape, bias_shape, recipe=recipe, rngs=rngs, **options)


class Conv(_WithRecipe, nnx.Conv):
    """`flax.nnx.Conv` with a `recipe`. Blocks run over a window's positions, channels innermost.

    Raises:
        TypeError: If `recipe` is no `Recipe`, or `options` has a hook such as `dot_general`.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import nnx as mxnn
        >>> recipe, rngs = mx.recipes.qat("mxfp4"), nnx.Rngs(0)
        >>> layer = mxnn.Conv(4, 4, kernel_size=3, recipe=recipe, rngs=rngs)
        >>> layer(jnp.ones((5, 4))).shape
        (5, 4)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sizes,
        strides: Sizes | None = 1,
        *,
        recipe: Recipe,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(
            in_features, out_features, kernel_size, strides, recipe=recipe, rngs=rngs, **options
        )


class MultiHeadAttention(_WithRecipe, nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention` with a `recipe` for its four projections.

    With `attention=True` its own two matmuls follow the recipe too, and no forward scale is shared
    between tokens. The weights of `query`, `key` and `value` share their tensor scale, if they have
    one, unless `share_scales=False`.

    Raises:
        TypeError: If `recipe` is no `Recipe`, or `options` has a hook such as `dot_general`.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import nnx as mxnn
        >>> recipe, rngs = mx.recipes.qat("mxfp4"), nnx.Rngs(0)
        >>> layer = mxnn.MultiHeadAttention(2, 32, decode=False, recipe=recipe, rngs=rngs)
        >>> layer(jnp.ones((4, 32))).shape
        (4, 32)
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        in_kv_features: int | None = None,
        *,
        recipe: Recipe,
        attention: bool = False,
        share_scales: bool = True,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        sizes = qkv_features, out_features, num_kv_heads, in_kv_features
        how = Options(attention=attention, share_scales=share_scales)
        super().__init__(
            num_heads, in_features, *sizes, recipe=recipe, rngs=rngs, how=how, **options
        )
