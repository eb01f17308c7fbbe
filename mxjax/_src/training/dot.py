"""`dot_general`, with its forward and backward matmuls quantised."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from mxjax._src.matmul.operand import Operand
from mxjax._src.matmul.ops import along
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.blocks import Blocks, align_leading
from mxjax._src.quantize.noise import checked_key, key_words
from mxjax._src.quantize.ops import FLOATS, checked_floats
from mxjax._src.training.linear import FORWARD, Call, linear, operand, transformed
from mxjax._src.training.observer import Watch
from mxjax._src.training.recipe import Matmul, Recipe, checked_recipe
from mxjax._src.xla.mappings import disposable_jit
from mxjax._src.xla.primitive import vary_together
from mxjax._src.xla.sharding import product_spec, sharded, spec_of

_STATIC = {"static": True}

Axes = tuple[int, ...]
Dot = Callable[..., Array]  # Takes the arguments of `jax.lax.dot_general`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frozen:
    """Stands in for weights of `shape` and `dtype` that `freeze` has transformed and packed."""

    matrices: MXArray
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    dtype: Any = dataclasses.field(metadata=_STATIC)
    axes: tuple[Axes, Axes] = dataclasses.field(metadata=_STATIC)  # Contracted, and batch.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, *shape: int) -> Frozen:
        return dataclasses.replace(self, shape=shape)


@functools.partial(disposable_jit, static_argnums=(1, 2, 3))  # So a user's function fuses alike.
def freeze(
    w: Array, contracted: Axes, batch: Axes, forward: Matmul, tensor_scale: Array | None = None
) -> MXArray:
    """Weights as the forward matmul quantises them, for `Frozen.matrices`."""
    _, w = transformed(forward, (None, as_matrices(w, contracted, batch, -2)), FORWARD, None)
    weights = operand(Operand(w, tensor_scale), forward.rhs, -2, None, 0)
    if weights.format is None:
        raise ValueError(
            f"The quantiser {forward.rhs} gives floats, which cannot be packed. Return an MXArray."
        )
    return weights.x if weights.packed else weights.pack().x


def dot_general(
    lhs: ArrayLike | MXArray,
    rhs: ArrayLike | MXArray | Frozen | Operand,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    recipe: Recipe,
    key: Array | None = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.lax.dot_general`, with the product and both of its gradients computed by `recipe`.

    Several contracted axes are flattened into one, in the order given, before they are blocked.

    Args:
        lhs: The activations.
        rhs: The weights. Either operand may be a frozen `MXArray`, blocked along its last
            contracted axis: it is multiplied as stored, stays packed and gets no gradient.
        dimension_numbers: As for `jax.lax.dot_general`.
        precision: Always met, since products are exact and sums are float32.
        preferred_element_type: The result's type; by default, that of the unpacked operands.
        recipe: What to quantise, and how.
        key: A JAX random key, if the recipe rounds stochastically. Use a new one for each call.
        out_sharding: The result's sharding on an explicit mesh.

    Returns:
        The batch axes, then the free axes of `lhs`, then those of `rhs`.

    Raises:
        TypeError: If an operand is not floats or an `MXArray`, or the shapes do not fit.
        ValueError: If the recipe lacks its key, or cannot take an `MXArray` as it is blocked.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> x, w = jnp.full((1, 32), 2.4), jnp.ones((32, 2))
        >>> print(mx.dot_general(x, w, (((1,), (0,)), ((), ())), recipe=mx.recipes.ocp("mxfp4")))
        [[64. 64.]]
    """
    dot = layer_dot(recipe, key)
    return dot(lhs, rhs, dimension_numbers, precision, preferred_element_type, out_sharding)


def layer_dot(recipe: Recipe, key: Array | None, watch: Watch | None = None) -> Dot:
    """`dot_general` for one call of a layer."""

    def dot(
        lhs: Any,
        rhs: Any,
        dimension_numbers: lax.DotDimensionNumbers,
        precision: lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        out_sharding: Any = None,
    ) -> Array:
        refuse_untransformed(recipe, lhs, rhs)
        dtype = preferred_element_type
        y = contract(linear, lhs, rhs, dimension_numbers, dtype, recipe, key, watch)
        return y if out_sharding is None else jax.reshard(y, out_sharding)

    return dot


def refuse_untransformed(recipe: Recipe, *operands: Any) -> None:
    """Raises if a caller's packed operand cannot be in the basis that `recipe` multiplies in."""
    if checked_recipe(recipe).forward.transform and MXArray in map(type, operands):
        raise ValueError(
            "This recipe transforms its forward operands before it quantises them, so it cannot "
            "take an MXArray. Pass floats, or pack a model with mxjax.nnx.freeze."
        )


def checked_call(
    lhs: Any, rhs: Any, recipe: Recipe, key: Array | None, watch: Watch | None
) -> tuple[Any, Any, Call]:
    """Both operands as floats or as they were packed, and the rest of the call."""
    x, w = (
        t if isinstance(t, MXArray | Frozen | Operand) else checked_floats(t) for t in (lhs, rhs)
    )
    key = checked_key(key, recipe.stochastic, (x, w))
    return x, w, Call(None if key is None else key_words(key), watch=watch)


def result_type(x: Any, w: Any) -> DTypeLike:
    """That of the unpacked operands, if they agree."""
    dtypes = {t.dtype for t in (x, w) if not isinstance(t, MXArray)}
    return dtypes.pop() if len(dtypes) == 1 else jnp.float32


def contract(
    product: Callable[[Any, Any, Call, Recipe], Array],
    lhs: ArrayLike | MXArray | Operand,
    rhs: ArrayLike | MXArray | Frozen | Operand,
    dimension_numbers: lax.DotDimensionNumbers,
    dtype: DTypeLike | None,
    recipe: Recipe,
    key: Array | None,
    watch: Watch | None = None,
) -> Array:
    """A `dot_general` from a `product` of matrices `[..., M, K]` and `[..., K, N]`."""
    x, w, call = checked_call(lhs, rhs, recipe, key, watch)
    contracted, batch = (tuple(map(tuple, pair)) for pair in dimension_numbers)
    dtype = result_type(x, w) if dtype is None else dtype
    if jnp.dtype(dtype) in FLOATS:
        call = dataclasses.replace(call, dtype=jnp.dtype(dtype))
    return _contract(x, w, call, product, contracted, batch, recipe).astype(dtype)


@functools.partial(disposable_jit, static_argnums=(3, 4, 5, 6), inline=True)
def _contract(
    x: Any, w: Any, call: Call, product: Any, contracted: Any, batch: Any, recipe: Recipe
) -> Array:
    # JAX checks the dimension numbers, and knows the result's shape.
    stand_ins = (jax.ShapeDtypeStruct(t.shape, jnp.float32) for t in (x, w))
    dot = functools.partial(lax.dot_general, dimension_numbers=(contracted, batch))
    shape = jax.eval_shape(dot, *stand_ins).shape

    def run(x: Any, w: Any, call: Call) -> Array:
        x = as_matrices(x, contracted[0], batch[0], -1)
        w = as_matrices(w, contracted[1], batch[1], -2)
        return product(*vary_together((x, w, call)), recipe).reshape(shape)

    spec = product_spec((x, w), (_spec(x), _spec(w)), contracted, batch)
    return sharded(run, spec)(x, w, call)


def _spec(x: Any) -> tuple[Any, ...]:
    rearranged = isinstance(x, Frozen) and (x.ndim, x.axes) != (2, ((0,), ()))
    return (None,) * x.ndim if rearranged else spec_of(x)


def as_matrices(x: Any, contracted: Axes, batch: Axes, axis: int) -> Any:
    """`x` with its batch axes first, its contracted axes merged at `axis`, and the rest merged."""
    if isinstance(x, Frozen):
        if x.axes != (contracted, batch):
            raise ValueError(
                f"These weights were frozen for a contraction over their axes {x.axes[0]}; this "
                f"one is over {contracted}. Exclude the layer from freezing."
            )
        return x.matrices
    if isinstance(x, Operand):
        return Operand(as_matrices(x.x, contracted, batch, axis), x.tensor_scale)
    free = tuple(i for i in range(x.ndim) if i not in batch + contracted)
    pair = (free, contracted) if axis == -1 else (contracted, free)

    def arrange(leaf: Array) -> Array:
        merged = [math.prod(leaf.shape[i] for i in axes) for axes in pair]
        leaf = leaf.transpose(batch + pair[0] + pair[1])
        return leaf.reshape(*leaf.shape[: len(batch)], *merged)

    if not isinstance(x, MXArray):
        return arrange(x)
    x.check()
    if contracted:
        x = along(x, contracted[-1] - x.ndim)
    scale, size = x.tensor_scale, x.format.along(x.axis).block_size or 1
    varying_scale = scale is not None and scale.ndim > 0
    whole = x.length % size == 0 and x.length * x.format.element.bits % 32 == 0
    if len(contracted) != 1 and (not contracted or not whole or varying_scale):
        raise ValueError(
            f"The blocks and scales of {x} do not line up with its contracted axes {contracted}. "
            "Merge those axes into one before quantising."
        )
    if x.format.tiled and {*free, *contracted} != {x.ndim - 2, x.ndim - 1}:
        raise ValueError(f"The tiles of {x} must cover one contracted and one free axis.")
    if scale is not None and varying_scale:
        rows = Blocks(x.shape, x.format, x.axis).rows_shape
        scale = arrange(jnp.broadcast_to(align_leading(scale, x.ndim), rows))
    data, scales = jax.tree.map(arrange, (x.data, x.scales))
    format = x.format if x.axis == axis else x.format.mT
    return MXArray(data, scales, scale, format, axis, math.prod(x.shape[i] for i in contracted))
