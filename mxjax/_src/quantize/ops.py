"""The primitives that quantise and dequantise, and their public functions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from mxjax._src.formats.floats import from_bits
from mxjax._src.quantize import gradients, plugins
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.blocks import Blocks, align_leading, checked_axis
from mxjax._src.quantize.given import checked_tensor_scale
from mxjax._src.quantize.noise import Seeds, checked_key, checked_seeds
from mxjax._src.quantize.parts import decode, decode_on_cpu, encode, round_trip, round_trip_on_cpu
from mxjax._src.quantize.quantizer import Quantizer, QuantizerLike, as_quantizer
from mxjax._src.quantize.scaling import common_tensor_scale
from mxjax._src.quantize.torch_tensors import from_torch
from mxjax._src.xla.primitive import Primitive

FLOATS = frozenset(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))


def quantize(
    x: ArrayLike,
    quantizer: QuantizerLike,
    axis: int = -1,
    *,
    key: Array | None = None,
    seeds: ArrayLike | None = None,
    tensor_scale: ArrayLike | None = None,
    scales: ArrayLike | None = None,
) -> MXArray:
    """Quantises an array into packed elements and scales.

    Codes are integers, so the result is a constant to `jax.grad`. To train through the rounding,
    use `fake_quantize` or `dot_general`.

    Args:
        x: float32, bfloat16 or float16, of any shape with at least one axis.
        quantizer: A `Quantizer`, a `Format` or a format's name.
        axis: The axis along which blocks run: the one that a matmul will contract.
        key: A JAX random key, for a stochastic rounding or scale rule only.
        seeds: In place of `key`: a uint32 for each element, whose top bits are added below its
            last kept bit. For a quantiser with `hardware`, one for each instruction, so shaped like
            `x` with the blocked axis divided by the elements that an instruction takes.
        tensor_scale: A fixed tensor scale, or one per row, in place of the one computed from `x`.
        scales: Block scales as floats, shaped like `scale_values`, in place of the rule's. Each is
            rounded to the nearest of its type. One that is not positive and finite gives NaN.

    Returns:
        An `MXArray` of `x`'s shape. A block that holds NaN or infinity gets the NaN scale.

    Raises:
        TypeError: If `x`, `key` or `scales` has another type.
        ValueError: If the quantiser lacks a key, an option cannot apply, or a shape does not fit.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> q = mx.quantize(jnp.array([0.4, -1.0, 2.6, 7.0]), "mxfp4")
        >>> print(q.codes, q.scales, mx.dequantize(q))
        [ 1 10  5  7] [127] [ 0.5 -1.   3.   6. ]
    """
    args, params = _checked(x, quantizer, axis, key, seeds, tensor_scale, scales)
    format, axis = params["quantizer"].stored_format, params["axis"]
    leaves = iter(quantize_p(*args, **params))
    data = next(leaves)
    codes = next(leaves) if format.scale else None
    return MXArray(data, codes, next(leaves, None), format, axis, args[0].shape[axis])


def fake_quantize(
    x: ArrayLike,
    quantizer: QuantizerLike,
    axis: int = -1,
    *,
    key: Array | None = None,
    seeds: ArrayLike | None = None,
    tensor_scale: ArrayLike | None = None,
    scales: ArrayLike | None = None,
) -> Array:
    """Returns `dequantize(quantize(x, ...), x.dtype)`, with a straight-through gradient.

    The arguments are those of `quantize`. It is differentiable in given `scales`, as
    learned step sizes need; all other scales count as constants.

    Raises:
        TypeError: If `x`, `key` or `scales` has another type.
        ValueError: If the quantiser lacks a key, an option cannot apply, or a shape does not fit.

    Examples:
        >>> import jax, jax.numpy as jnp, mxjax as mx
        >>> clip = mx.Quantizer("mxfp4", gradient="clip")
        >>> print(jax.grad(lambda x: mx.fake_quantize(x, clip).sum())(jnp.array([0.4, 7.0])))
        [1. 0.]
    """
    args, params = _checked(x, quantizer, axis, key, seeds, tensor_scale, scales)
    return fake_quantize_p(*args, **params)[0]


def dequantize(array: MXArray, dtype: DTypeLike = jnp.float32) -> Array:
    """Returns the values of a quantised array.

    They are computed in float32, exactly unless there is a tensor scale. As bfloat16 or float16
    they are then rounded to nearest, and saturate.

    Raises:
        TypeError: If `array` is no `MXArray`, or `dtype` is another type.
        ValueError: If the array's leaves no longer fit each other.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> print(mx.dequantize(mx.quantize(jnp.array([0.4, -1.0, 2.6, 7.0]), "mxfp4")))
        [ 0.5 -1.   3.   6. ]
    """
    if not isinstance(array, MXArray):
        raise TypeError(f"dequantize takes an MXArray from quantize; got {type(array).__name__}.")
    if jnp.dtype(dtype) not in FLOATS:
        raise TypeError(f"dequantize gives float32, bfloat16 or float16; got {jnp.dtype(dtype)}.")
    array.check()
    return dequantize_p(array, dtype=jnp.dtype(dtype))[0]


def checked_floats(x: ArrayLike) -> Array:
    """`x` as an array that can be rounded once, from its own value."""
    if isinstance(x, MXArray):
        raise TypeError(f"{x} is quantised already. Call dequantize on it first.")
    x = x if isinstance(x, Array) else jnp.asarray(from_torch(x))
    if x.dtype not in FLOATS:
        raise TypeError(
            f"mxjax quantises float32, bfloat16 and float16; got {x.dtype}. If rounding to "
            "float32 first is acceptable, convert with .astype(jnp.float32)."
        )
    return x


def _checked(
    x: ArrayLike,
    quantizer: QuantizerLike,
    axis: int,
    key: Array | None,
    seeds: ArrayLike | None,
    given: ArrayLike | None,
    scales: ArrayLike | None,
) -> tuple[tuple[Array, Array | Seeds | None, Array | None, Array | None], dict[str, Any]]:
    x, quantizer = checked_floats(x), as_quantizer(quantizer)
    axis = checked_axis(axis, x.shape, quantizer.format)
    if key is not None and not quantizer.stochastic:
        raise ValueError(
            f"{quantizer!r} uses no key. Leave it out, or give it rounding='stochastic'."
        )
    if given is not None and quantizer.per_row:
        raise ValueError("per_row computes the tensor scales. Leave it or tensor_scale out.")
    if seeds is not None and (key is not None or quantizer.rule.stochastic):
        raise ValueError(
            "seeds take the place of key. Pass only one of them, and key if the rule needs it."
        )
    if seeds is not None and quantizer.rounding != "stochastic":
        raise ValueError(f"{quantizer!r} uses no seeds. Give it rounding='stochastic'.")
    blocks = Blocks(x.shape, quantizer.format, axis)
    source = (
        checked_key(key, quantizer.stochastic, x)
        if seeds is None
        else checked_seeds(seeds, quantizer.hardware, blocks)
    )
    wanted = None if scales is None else _checked_scales(scales, quantizer, blocks)
    args = x, source, checked_tensor_scale(given, blocks), wanted
    return args, {"quantizer": quantizer, "axis": axis}


def _checked_scales(scales: ArrayLike, quantizer: Quantizer, blocks: Blocks) -> Array:
    if quantizer.format.scale is None or quantizer.rule.refines:
        raise ValueError(
            f"{quantizer!r} has no block scales, or must choose them. Leave scales out."
        )
    scales, shape = jnp.asarray(from_torch(scales)), blocks.scales_shape
    if scales.dtype not in FLOATS and scales.dtype != jnp.float64:
        raise TypeError(
            f"scales must be floats, as scale_values are; got {scales.dtype}. For codes, use "
            "MXArray.from_codes."
        )
    if scales.shape not in (shape, ()):
        raise ValueError(f"scales must have shape {shape}, one for each block; got {scales.shape}.")
    known = not isinstance(scales, jax.core.Tracer)
    if known and np.any((np.asarray(scales) < 0) | np.isinf(np.asarray(scales))):
        raise ValueError(
            "scales must be positive and finite. To learn them, learn their logarithms."
        )
    return jnp.broadcast_to(scales.astype(jnp.float32), shape)


def shared_tensor_scale(tensors: Sequence[Array], quantizers: tuple[Quantizer, ...]) -> Array:
    """The tensor scale of the tensors' concatenation: the largest, if the quantisers differ."""
    return _tensor_scale_p([checked_floats(x) for x in tensors], quantizers=quantizers)[0]


def scaled_values(x: Array, key: Any, tensor_scale: Array | None, **params: Any) -> Array:
    """`x` over its scales, before rounding. Beyond the largest element, a value is clipped."""
    return _scaled_p(x, key, tensor_scale, None, **params)[0]


def _scaled(*args: Any, **params: Any) -> tuple[Array, ...]:
    """Values over their scales, the same rounded, and any tensor scale."""
    parts = encode(*args, **params)
    scaled = parts.scaled
    assert scaled is not None
    both = scaled, from_bits(parts.sign | parts.magnitude)
    tensor_scale = jnp.float32(1) if parts.tensor_scale is None else parts.tensor_scale
    return *map(parts.blocks.join, both), tensor_scale


def derivative(*args: Any, quantizer: Quantizer | None, axis: int) -> Array | None:
    """The estimator's factor or mask for each value, given `encode`'s arguments; `None` for 1."""
    if quantizer is None or quantizer.estimator is gradients.identity:
        return None
    if isinstance(quantizer.gradient, str):
        return _factor_p(*args, quantizer=quantizer, axis=axis)[0]
    # A user's function stays outside any primitive, so it may close over traced values.
    return _estimated(_scaled_p(*args, quantizer=quantizer, axis=axis)[0], quantizer)


def _estimated(scaled: Array, quantizer: Quantizer) -> Array:
    element = quantizer.format.element
    return plugins.call("gradient", quantizer.estimator, scaled.shape, scaled, element)


def _factor(*args: Any, quantizer: Quantizer, axis: int) -> Array:
    return _estimated(_scaled(*args, quantizer=quantizer, axis=axis)[0], quantizer)


def weighted(dot: Array, factor: Array | None) -> Array:
    """A tangent or a cotangent under a `derivative`."""
    if factor is None or factor.dtype == bool:
        return dot if factor is None else jnp.where(factor, dot, 0)
    return (dot.astype(jnp.float32) * factor).astype(dot.dtype)


def _fake_quantize_tangent(primals: Any, dots: Any, quantizer: Quantizer, axis: int) -> Array:
    x, format = primals[0], quantizer.format
    factor = derivative(*primals, quantizer=quantizer, axis=axis)
    dot = jnp.zeros_like(x) if dots[0] is None else weighted(dots[0], factor)
    if dots[3] is None:
        return dot
    # A value is s Q(x / s), whose derivative by s is Q(v) - v Q'(v). Beyond the range, Q is flat.
    scaled, rounded, tensor_scale = _scaled_p(*primals, quantizer=quantizer, axis=axis)
    slope = rounded - weighted(weighted(scaled, factor), gradients.clip(scaled, format.element))
    if own := getattr(quantizer.estimator, "of_scale", None):
        slope = plugins.call("gradient", own, x.shape, scaled, rounded, format)
    blocks = Blocks(x.shape, format, axis)
    slope = blocks.split(slope * align_leading(tensor_scale, x.ndim))
    return dot + blocks.join(slope * blocks.spread(dots[3])).astype(x.dtype)


def dequantize_tangent(primals: Any, dots: Any, dtype: DTypeLike) -> Array:
    """An `MXArray` is linear in its one float leaf, the tensor scale."""
    unscaled = dequantize(dataclasses.replace(primals[0], tensor_scale=None))
    return (unscaled * align_leading(dots[0].tensor_scale, unscaled.ndim)).astype(dtype)


def _packed(*args: Any, **params: Any) -> MXArray:
    return encode(*args, **params, packed=True).pack()


quantize_p = Primitive("mx_quantize", _packed, once=True)
fake_quantize_p = Primitive(
    "mx_fake_quantize", round_trip, _fake_quantize_tangent, once=True, cpu=round_trip_on_cpu
)
dequantize_p = Primitive("mx_dequantize", decode, dequantize_tangent, cpu=decode_on_cpu)
_tensor_scale_p = Primitive("mx_tensor_scale", common_tensor_scale, once=True)
_scaled_p = Primitive("mx_scaled", _scaled, once=True)
_factor_p = Primitive("mx_factor", _factor, once=True)
