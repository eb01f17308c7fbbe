"""`dot_general`, with its forward and backward matmuls quantised."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from mxjax.ops.array import MXArray
from mxjax.ops.blocks import Blocks, align_leading
from mxjax.ops.matmul import Floats, Operand, along, matmul
from mxjax.ops.noise import checked_key
from mxjax.ops.primitive import vary_together
from mxjax.ops.quantize import checked_floats, dequantize, quantize, straight_through
from mxjax.ops.quantizer import Quantizer
from mxjax.training.recipe import Matmul, Recipe, checked_recipe

Tensor = Array | MXArray


def dot_general(
    lhs: ArrayLike | MXArray,
    rhs: ArrayLike | MXArray,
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

    Examples:
        >>> from mxjax import recipes
        >>> x, w = jnp.full((1, 32), 2.4), jnp.ones((32, 2))
        >>> print(dot_general(x, w, (((1,), (0,)), ((), ())), recipe=recipes.ocp("mxfp4")))
        [[64. 64.]]
    """
    del precision
    x, w = (t if isinstance(t, MXArray) else checked_floats(t) for t in (lhs, rhs))
    key = checked_key(key, checked_recipe(recipe).stochastic, (x, w))
    contracted, batch = (tuple(map(tuple, pair)) for pair in dimension_numbers)
    y = _dot_general(x, w, key, contracted, batch, recipe)
    if preferred_element_type is None:
        dtypes = {t.dtype for t in (x, w) if not isinstance(t, MXArray)}
        preferred_element_type = dtypes.pop() if len(dtypes) == 1 else jnp.float32
    y = y.astype(preferred_element_type)
    return y if out_sharding is None else jax.reshard(y, out_sharding)


@functools.partial(jax.jit, static_argnums=(3, 4, 5), inline=True)
def _dot_general(
    x: Tensor, w: Tensor, key: Array | None, contracted: Any, batch: Any, recipe: Recipe
) -> Array:
    # JAX checks the dimension numbers, and knows the result's shape.
    stand_ins = (jax.ShapeDtypeStruct(t.shape, jnp.float32) for t in (x, w))
    dot = functools.partial(lax.dot_general, dimension_numbers=(contracted, batch))
    shape = jax.eval_shape(dot, *stand_ins).shape
    x = _as_matrices(x, contracted[0], batch[0], -1)
    w = _as_matrices(w, contracted[1], batch[1], -2)
    return _linear(*vary_together((x, w, key)), recipe).reshape(shape)


def _as_matrices(x: Tensor, contracted: Any, batch: Any, axis: int) -> Tensor:
    """`x` with its batch axes first, its contracted axes merged at `axis`, and the rest merged."""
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
    scale, size = x.tensor_scale, x.format.block_size or 1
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
    return MXArray(data, scales, scale, x.format, axis, math.prod(x.shape[i] for i in contracted))


def _operand(x: Tensor, quantizer: Quantizer | None, axis: int, key: Any, index: int) -> Operand:
    """Operand `index` of the six, with noise of its own."""
    if isinstance(x, MXArray):
        return x
    stochastic = quantizer is not None and quantizer.rounding == "stochastic"
    return Floats(x, jax.random.fold_in(key, index) if stochastic else None, quantizer, axis)


def _operands(
    config: Matmul, lhs: Tensor, rhs: Tensor, axes: tuple[int, int], key: Any, first: int
) -> tuple[Operand, Operand]:
    return (
        _operand(lhs, config.lhs, axes[0], key, first),
        _operand(rhs, config.rhs, axes[1], key, first + 1),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _linear(x: Tensor, w: Tensor, key: Array | None, recipe: Recipe) -> Array:
    return matmul(
        *_operands(recipe.forward, x, w, (-1, -2), key, 0), hardware=recipe.forward.hardware
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """What the backward pass needs of a forward operand."""

    source: Tensor
    original: Array | None  # Only for a clip gradient.
    type: Any = dataclasses.field(metadata={"static": True})  # None for a frozen operand.

    def floats(self) -> Array:
        return dequantize(self.source) if isinstance(self.source, MXArray) else self.source

    def cotangent(self, product: Array, quantizer: Quantizer | None, axis: int) -> Array:
        if self.type.sharding.mesh.explicit_axes:
            product = jax.reshard(product, self.type.sharding)
        if self.original is not None:
            product = straight_through(product, self.original, quantizer, axis)
        return product.astype(self.type.dtype)


def _save(operand: Operand, recipe: Recipe) -> tuple[Operand, _Saved]:
    if isinstance(operand, MXArray):
        return operand, _Saved(operand, None, None)
    x, quantizer = operand.x, operand.quantizer
    original = x if quantizer and quantizer.gradient == "clip" else None
    if quantizer is None or recipe.backward_from == "original":
        return operand, _Saved(x, original, jax.typeof(x))
    packed = quantize(x, quantizer, operand.axis, key=operand.key)
    return packed, _Saved(packed, original, jax.typeof(x))


def _linear_forward(x: Tensor, w: Tensor, key: Array | None, recipe: Recipe) -> tuple[Array, Any]:
    operands = _operands(recipe.forward, x, w, (-1, -2), key, 0)
    (a, saved_x), (b, saved_w) = (_save(operand, recipe) for operand in operands)
    return matmul(a, b, hardware=recipe.forward.hardware), (saved_x, saved_w, key)


def _linear_backward(recipe: Recipe, residuals: Any, dy: Array) -> tuple[Any, Any, None]:
    x, w, key = residuals
    dx = dw = None
    if x.type is not None:
        operands = _operands(recipe.dgrad, dy, w.floats(), (-1, -1), key, 2)
        dx = x.cotangent(matmul(*operands, hardware=recipe.dgrad.hardware), recipe.forward.lhs, -1)
    if w.type is not None:
        operands = _operands(recipe.wgrad, x.floats(), dy, (-2, -2), key, 4)
        dw = w.cotangent(matmul(*operands, hardware=recipe.wgrad.hardware), recipe.forward.rhs, -2)
    return dx, dw, None


_linear.defvjp(_linear_forward, _linear_backward)
