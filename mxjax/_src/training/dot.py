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
from mxjax._src.matmul.ops import along, matmul
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.blocks import Blocks, align_leading
from mxjax._src.quantize.noise import checked_key, key_words, subkey, typed_key
from mxjax._src.quantize.ops import checked_floats, dequantize, weighted
from mxjax._src.training.custom import OwnQuantizer, apply_transform
from mxjax._src.training.recipe import Matmul, Recipe, Side, checked_recipe
from mxjax._src.xla.primitive import vary_together
from mxjax._src.xla.sharding import product_spec, sharded, spec_of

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


@functools.partial(jax.jit, static_argnums=(1, 2, 3))  # A user's function then fuses as in a call.
def freeze(
    w: Array, contracted: Axes, batch: Axes, forward: Matmul, tensor_scale: Array | None = None
) -> MXArray:
    """Weights as the forward matmul quantises them, for `Frozen.matrices`."""
    [w] = transformed(forward, [as_matrices(w, contracted, batch, -2)], (-2,), None, 0)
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
    rhs: ArrayLike | MXArray | Frozen | Operand,
    dimension_numbers: lax.DotDimensionNumbers,
    dtype: DTypeLike | None,
    recipe: Recipe,
    key: Array | None,
) -> Array:
    """A `dot_general` from a `product` of matrices `[..., M, K]` and `[..., K, N]`."""
    x, w = (
        t if isinstance(t, MXArray | Frozen | Operand) else checked_floats(t) for t in (lhs, rhs)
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

    spec = product_spec((x, w), (_spec(x), _spec(w)), contracted, batch)
    return sharded(run, spec)(x, w, key)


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


def linear(x: Tensor, w: Tensor | Operand, key: Array | None, recipe: Recipe) -> Array:
    """The product of matrices under `recipe`. A packed operand is taken to be transformed."""
    return _linear(*transformed(recipe.forward, (x, w), (-1, -2), key, 0), key, recipe)


def transformed(config: Matmul, tensors: Any, axes: Axes, key: Any, first: int) -> list[Any]:
    """Both operands, transformed. From `first` on, its subkeys are for lhs, rhs and signs."""
    if (transform := config.transform) is None:
        return list(tensors)
    key = typed_key(subkey(key, first + 2)) if transform.stochastic else None
    return [
        x if isinstance(x, MXArray) else apply_transform(transform, x, axis, key)
        for x, axis in zip(tensors, axes, strict=True)
    ]


def operand(x: Tensor | Operand, quantizer: Side, axis: int, key: Any, index: int) -> Operand:
    """`x` as one side of a matmul, which takes the subkey `index`."""
    given = x if isinstance(x, Operand) else Operand(x)
    if given.packed or quantizer is None:
        return Operand(given.x, axis=axis)
    key = subkey(key, index) if quantizer.stochastic else None
    if isinstance(quantizer, OwnQuantizer):
        key = None if key is None else typed_key(key)
        return Operand(quantizer(_first_order_only(given.x), axis, key), axis=axis)
    return Operand(given.x, given.tensor_scale, key, quantizer, axis)


def _operands(config: Matmul, tensors: Any, axes: Axes, key: Any, first: int) -> list[Operand]:
    return list(
        map(operand, tensors, (config.lhs, config.rhs), axes, (key, key), (first, first + 1))
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _linear(x: Tensor, w: Tensor, key: Array | None, recipe: Recipe) -> Array:
    a, b = _operands(recipe.forward, (x, w), (-1, -2), key, 0)
    return matmul(a, b, hardware=recipe.forward.hardware)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """What the backward pass needs of a forward operand."""

    source: Tensor
    factor: Array | None
    tensor_scale: Array | None  # If it was given.
    dtype: Any = dataclasses.field(metadata=_STATIC)  # None for a frozen operand.

    def floats(self) -> Array:
        return dequantize(self.source) if isinstance(self.source, MXArray) else self.source

    def for_dgrad(self, recipe: Recipe) -> Array | Operand:
        """Weights that dgrad quantises as the forward matmul did keep their given tensor scale."""
        again = (recipe.dgrad.rhs, recipe.dgrad.transform) == (recipe.forward.rhs, None)
        if again and self.tensor_scale is not None:
            return Operand(self.floats(), self.tensor_scale)
        return self.floats()

    def cotangent(self, product: Array) -> Array | Operand:
        dx = weighted(product, self.factor).astype(self.dtype)
        return dx if self.tensor_scale is None else Operand(dx, jnp.zeros_like(self.tensor_scale))


@jax.custom_jvp
def _first_order_only(x: Array) -> Array:
    return x


@_first_order_only.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "With backward_from='forward', or a whole quantiser of your own, the operands carry no "
        "second derivative. Use backward_from='original' and a Quantizer, or fake_quantize and a "
        "plain matmul."
    )


def _save(given: Tensor | Operand, used: Operand, recipe: Recipe) -> tuple[Operand, _Saved]:
    x, scale = (given.x, given.tensor_scale) if isinstance(given, Operand) else (given, None)
    if isinstance(x, MXArray):
        return used, _Saved(x, None, None, None)
    factor, requantised = used.derivative(), recipe.backward_from == "forward"
    if requantised and used.quantizer is not None:
        used = dataclasses.replace(used, x=_first_order_only(x)).pack()
    return used, _Saved(used.x if requantised else x, factor, scale, x.dtype)


def _linear_forward(x: Tensor, w: Tensor, key: Array | None, recipe: Recipe) -> tuple[Array, Any]:
    operands = _operands(recipe.forward, (x, w), (-1, -2), key, 0)
    (a, saved_x), (b, saved_w) = map(_save, (x, w), operands, (recipe, recipe))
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
