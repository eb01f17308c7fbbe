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

from mxjax._src.matmul.ops import Floats, Operand, along, each_axis_once, matmul
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.blocks import Blocks, align_leading
from mxjax._src.quantize.noise import checked_key, key_words, subkey
from mxjax._src.quantize.ops import checked_floats, dequantize, gradient_mask, masked, quantize
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.training.recipe import Matmul, Recipe, checked_recipe
from mxjax._src.xla.primitive import vary_together

_STATIC = {"static": True}

Axes = tuple[int, ...]
Tensor = Array | MXArray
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

    def reshape(self, *shape: int) -> "Frozen":
        return dataclasses.replace(self, shape=shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaled:
    """Weights that a forward matmul with no transform quantises under a given tensor scale."""

    values: Array
    tensor_scale: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> Any:
        return self.values.dtype


def freeze(
    w: Array, contracted: Axes, batch: Axes, forward: Matmul, tensor_scale: Array | None = None
) -> MXArray:
    """Weights as the forward matmul quantises them, for `Frozen.matrices`."""
    assert forward.rhs is not None
    w = as_matrices(w, contracted, batch, -2)
    w = w if forward.transform is None else forward.transform(w, -2)
    return quantize(w, forward.rhs, -2, tensor_scale=tensor_scale)


def dot_general(
    lhs: ArrayLike | MXArray,
    rhs: ArrayLike | MXArray | Frozen | Scaled,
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
    y = contract(linear, lhs, rhs, dimension_numbers, preferred_element_type, recipe, key)
    return y if out_sharding is None else jax.reshard(y, out_sharding)


def contract(
    product: Callable[[Any, Any, Array | None, Recipe], Array],
    lhs: ArrayLike | MXArray,
    rhs: ArrayLike | MXArray | Frozen | Scaled,
    dimension_numbers: lax.DotDimensionNumbers,
    dtype: DTypeLike | None,
    recipe: Recipe,
    key: Array | None,
) -> Array:
    """A `dot_general` from a `product` of matrices `[..., M, K]` and `[..., K, N]`."""
    x, w = (
        t if isinstance(t, MXArray | Frozen | Scaled) else checked_floats(t) for t in (lhs, rhs)
    )
    if checked_recipe(recipe).forward.transform and MXArray in (type(x), type(w)):
        raise ValueError(
            "This recipe transforms its forward operands before it quantises them, so it cannot "
            "take an MXArray. Pass floats, or pack a model with mxjax.nnx.freeze."
        )
    key = checked_key(key, recipe.stochastic, (x, w))
    contracted, batch = (tuple(map(tuple, pair)) for pair in dimension_numbers)
    y = _contract(x, w, None if key is None else key_words(key), product, contracted, batch, recipe)
    if dtype is None:
        dtypes = {t.dtype for t in (x, w) if not isinstance(t, MXArray)}
        dtype = dtypes.pop() if len(dtypes) == 1 else jnp.float32
    return y.astype(dtype)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6), inline=True)
def _contract(
    x: Any, w: Any, key: Array | None, product: Any, contracted: Any, batch: Any, recipe: Recipe
) -> Array:
    # JAX checks the dimension numbers, and knows the result's shape.
    stand_ins = (jax.ShapeDtypeStruct(t.shape, jnp.float32) for t in (x, w))
    dot = functools.partial(lax.dot_general, dimension_numbers=(contracted, batch))
    shape = jax.eval_shape(dot, *stand_ins).shape

    def run(x: Any, w: Any, key: Array | None) -> Array:
        x = as_matrices(x, contracted[0], batch[0], -1)
        w = as_matrices(w, contracted[1], batch[1], -2)
        return product(*vary_together((x, w, key)), recipe).reshape(shape)

    if not any(jax.typeof(leaf).sharding.mesh.explicit_axes for leaf in jax.tree.leaves((x, w))):
        return run(x, w, key)
    # Fix how the result is sharded, and leave blocks that straddle shards to the compiler.
    p, q = _spec(x), _spec(w)
    wanted = [p[i] or q[j] for i, j in zip(*batch, strict=True)]
    for side, spec in enumerate((p, q)):
        wanted += [entry for i, entry in enumerate(spec) if i not in contracted[side] + batch[side]]
    return jax.sharding.auto_axes(run, out_sharding=each_axis_once(wanted))(x, w, key)


def _spec(x: Any) -> tuple[Any, ...]:
    if isinstance(x, Frozen) and (x.ndim, x.axes) != (2, ((0,), ())):  # Its axes were rearranged.
        return (None,) * x.ndim
    return tuple(jax.typeof(jax.tree.leaves(x)[0]).sharding.spec)


def as_matrices(x: Any, contracted: Axes, batch: Axes, axis: int) -> Any:
    """`x` with its batch axes first, its contracted axes merged at `axis`, and the rest merged."""
    if isinstance(x, Frozen):
        if x.axes != (contracted, batch):
            raise ValueError(
                f"These weights were frozen for a contraction over their axes {x.axes[0]}; this "
                f"one is over {contracted}. Exclude the layer from freezing."
            )
        return x.matrices
    if isinstance(x, Scaled):
        return Scaled(as_matrices(x.values, contracted, batch, axis), x.tensor_scale)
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


def linear(x: Tensor, w: Tensor | Scaled, key: Array | None, recipe: Recipe) -> Array:
    """The product of matrices under `recipe`. A packed operand is taken to be transformed."""
    return _linear(*transformed(recipe.forward, (x, w), (-1, -2), key, 0), key, recipe)


def transformed(config: Matmul, tensors: Any, axes: Axes, key: Any, first: int) -> list[Any]:
    """Both operands, transformed. From `first` on, its subkeys are for lhs, rhs and signs."""
    if (transform := config.transform) is None:
        return list(tensors)
    key = subkey(key, first + 2) if transform.stochastic else None
    return [
        x if isinstance(x, MXArray) else transform(x, axis, key=key)
        for x, axis in zip(tensors, axes, strict=True)
    ]


def _operands(config: Matmul, tensors: Any, axes: Axes, key: Any, first: int) -> list[Operand]:
    def operand(x: Tensor | Scaled, quantizer: Quantizer | None, axis: int, index: int) -> Operand:
        if isinstance(x, MXArray):
            return x
        stochastic = quantizer is not None and quantizer.stochastic
        values, given = (x.values, x.tensor_scale) if isinstance(x, Scaled) else (x, None)
        return Floats(values, subkey(key, index) if stochastic else None, quantizer, axis, given)

    return list(map(operand, tensors, (config.lhs, config.rhs), axes, (first, first + 1)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _linear(x: Tensor, w: Tensor, key: Array | None, recipe: Recipe) -> Array:
    a, b = _operands(recipe.forward, (x, w), (-1, -2), key, 0)
    return matmul(a, b, hardware=recipe.forward.hardware)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """What the backward pass needs of a forward operand."""

    source: Tensor
    mask: Array | None
    tensor_scale: Array | None  # If it was given.
    dtype: Any = dataclasses.field(metadata=_STATIC)  # None for a frozen operand.

    def floats(self) -> Array:
        return dequantize(self.source) if isinstance(self.source, MXArray) else self.source

    def for_dgrad(self, recipe: Recipe) -> Array | Scaled:
        """Weights that dgrad quantises as the forward matmul did keep their given tensor scale."""
        again = (recipe.dgrad.rhs, recipe.dgrad.transform) == (recipe.forward.rhs, None)
        if again and self.tensor_scale is not None:
            return Scaled(self.floats(), self.tensor_scale)
        return self.floats()

    def cotangent(self, product: Array) -> Array | Scaled:
        dx = masked(product, self.mask).astype(self.dtype)
        return dx if self.tensor_scale is None else Scaled(dx, jnp.zeros_like(self.tensor_scale))


@jax.custom_jvp
def _first_order_only(x: Array) -> Array:
    return x


@_first_order_only.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "With backward_from='forward' the operands are kept as integers, which carry no second "
        "derivative. Use backward_from='original', or fake_quantize and a plain matmul."
    )


def _save(operand: Operand, recipe: Recipe) -> tuple[Operand, _Saved]:
    if isinstance(operand, MXArray):
        return operand, _Saved(operand, None, None, None)
    x, quantizer, axis, given = operand.x, operand.quantizer, operand.axis, operand.tensor_scale
    mask = gradient_mask(x, quantizer, axis, given)
    if quantizer is None or recipe.backward_from == "original":
        return operand, _Saved(x, mask, given, x.dtype)
    packed = quantize(_first_order_only(x), quantizer, axis, key=operand.key, tensor_scale=given)
    return packed, _Saved(packed, mask, given, x.dtype)


def _linear_forward(x: Tensor, w: Tensor, key: Array | None, recipe: Recipe) -> tuple[Array, Any]:
    operands = _operands(recipe.forward, (x, w), (-1, -2), key, 0)
    (a, saved_x), (b, saved_w) = (_save(operand, recipe) for operand in operands)
    return matmul(a, b, hardware=recipe.forward.hardware), (saved_x, saved_w, key)


def _linear_backward(recipe: Recipe, residuals: Any, dy: Array) -> tuple[Any, Any, None]:
    # Otherwise XLA quantises every layer's backward operands at the start, and holds them all.
    (x, w, key), dy = lax.optimization_barrier((residuals, dy))

    def product(config: Matmul, tensors: tuple[Array, Any], axis: int, first: int) -> Array:
        rotated = transformed(config, tensors, (axis, axis), key, first)
        a, b = _operands(config, rotated, (axis, axis), key, first)
        return matmul(a, b, hardware=config.hardware)

    dx = dw = None
    if x.dtype is not None:
        dx = x.cotangent(product(recipe.dgrad, (dy, w.for_dgrad(recipe)), -1, 3))
    if w.dtype is not None:
        dw = w.cotangent(product(recipe.wgrad, (x.floats(), dy), -2, 6))
    return dx, dw, None


_linear.defvjp(_linear_forward, _linear_backward)
