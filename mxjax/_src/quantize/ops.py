"""The primitives that quantise and dequantise, and their public functions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from mxjax._src.formats.floats import MAGNITUDE, from_bits
from mxjax._src.quantize.array import MXArray, checked_tensor_scale
from mxjax._src.quantize.blocks import Blocks, align_leading, checked_axis
from mxjax._src.quantize.noise import Seeds, checked_key, checked_seeds
from mxjax._src.quantize.parts import decode, encode, measure
from mxjax._src.quantize.quantizer import Quantizer, QuantizerLike, as_quantizer
from mxjax._src.quantize.scale_rules import common_tensor_scale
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
) -> MXArray:
    """Quantises an array into packed elements and scales.

    Codes are integers, so the result is a constant to `jax.grad`. To train through the rounding,
    use `fake_quantize` or `dot_general`.

    Args:
        x: float32, bfloat16 or float16, of any shape with at least one axis.
        quantizer: A `Quantizer`, a `Format` or a format's name.
        axis: The axis along which blocks run: the one that a matmul will contract.
        key: A JAX random key, for stochastic rounding and MS-EDEN only.
        seeds: In place of `key`, for a quantiser with `hardware`: uint32, one per instruction, so
            shaped like `x` with the blocked axis divided by the elements that an instruction takes.
        tensor_scale: A fixed tensor scale, or one per row, in place of the one computed from `x`.

    Examples:
        >>> q = quantize(jnp.array([0.4, -1.0, 2.6, 7.0]), "mxfp4")
        >>> print(q.codes, q.scales, dequantize(q))
        [ 1 10  5  7] [127] [ 0.5 -1.   3.   6. ]
    """
    args, params = _checked(x, quantizer, axis, key, seeds, tensor_scale)
    format, axis = params["quantizer"].stored_format, params["axis"]
    leaves = iter(quantize_p(*args, **params))
    data = next(leaves)
    scales = next(leaves) if format.scale else None
    return MXArray(data, scales, next(leaves, None), format, axis, args[0].shape[axis])


def fake_quantize(
    x: ArrayLike,
    quantizer: QuantizerLike,
    axis: int = -1,
    *,
    key: Array | None = None,
    seeds: ArrayLike | None = None,
    tensor_scale: ArrayLike | None = None,
) -> Array:
    """`dequantize(quantize(x, ...), x.dtype)` in one step, with a straight-through gradient.

    The arguments are those of `quantize`. Scales count as constants in the gradient.

    Examples:
        >>> import jax
        >>> clip = Quantizer("mxfp4", gradient="clip")
        >>> print(jax.grad(lambda x: fake_quantize(x, clip).sum())(jnp.array([0.4, 7.0])))
        [1. 0.]
    """
    args, params = _checked(x, quantizer, axis, key, seeds, tensor_scale)
    return fake_quantize_p(*args, **params)[0]


def dequantize(array: MXArray, dtype: DTypeLike = jnp.float32) -> Array:
    """The values of a quantised array.

    They are computed in float32, exactly unless there is a tensor scale. As bfloat16 or float16
    they are then rounded to nearest, and saturate.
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
    x = x if isinstance(x, Array) else jnp.asarray(x)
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
) -> tuple[tuple[Array, Array | Seeds | None, Array | None], dict[str, Any]]:
    x, quantizer = checked_floats(x), as_quantizer(quantizer)
    axis = checked_axis(axis, x.shape, quantizer.format)
    if key is not None and not quantizer.stochastic:
        raise ValueError(
            f"{quantizer!r} uses no key. Leave it out, or give it rounding='stochastic'."
        )
    if given is not None and quantizer.per_row:
        raise ValueError("per_row computes the tensor scales. Leave it or tensor_scale out.")
    if key is not None and seeds is not None:
        raise ValueError("seeds take the place of key. Pass only one of them.")
    blocks = Blocks(x.shape, quantizer.format, axis)
    source = (
        checked_key(key, quantizer.stochastic, x)
        if seeds is None
        else checked_seeds(seeds, quantizer, blocks)
    )
    return (x, source, checked_tensor_scale(given, blocks)), {"quantizer": quantizer, "axis": axis}


def shared_tensor_scale(tensors: Sequence[Array], quantizers: tuple[Quantizer, ...]) -> Array:
    """The tensor scale of the tensors' concatenation: the largest, if the quantisers differ."""
    return _tensor_scale_p([checked_floats(x) for x in tensors], quantizers=quantizers)[0]


def scaled_magnitude(
    x: Array, quantizer: Quantizer, axis: int, given: Array | None = None
) -> Array:
    """`abs(x)` over its scales, before rounding. Above the largest element, a value is clipped."""
    return _scaled_magnitude_p(x, given, quantizer=quantizer, axis=axis)[0]


def _scaled_magnitude(x: Array, given: Array | None, **params: Any) -> Array:
    blocks, bits, scales = measure(x, given, **params)
    return blocks.join(from_bits(scales.divide(bits & MAGNITUDE)))


def gradient_mask(
    x: Array, quantizer: Quantizer | None, axis: int, given: Array | None = None
) -> Array | None:
    """Where a gradient passes through the quantisation of `x`; `None` for everywhere."""
    if quantizer is None or quantizer.gradient == "identity":
        return None
    return scaled_magnitude(x, quantizer, axis, given) < quantizer.format.element.max


def masked(dot: Array, mask: Array | None) -> Array:
    """A tangent or a cotangent under a `gradient_mask`."""
    return dot if mask is None else jnp.where(mask, dot, 0)


def _fake_quantize_tangent(primals: Any, dots: Any, **params: Any) -> Array:
    x, _, given = primals
    if dots[0] is None:
        return jnp.zeros_like(x)
    return masked(dots[0], gradient_mask(x, given=given, **params))


def dequantize_tangent(primals: Any, dots: Any, dtype: DTypeLike) -> Array:
    """An `MXArray` is linear in its one float leaf, the tensor scale."""
    unscaled = dequantize(dataclasses.replace(primals[0], tensor_scale=None))
    return (unscaled * align_leading(dots[0].tensor_scale, unscaled.ndim)).astype(dtype)


quantize_p = Primitive("mx_quantize", lambda *args, **params: encode(*args, **params).pack())
fake_quantize_p = Primitive(
    "mx_fake_quantize",
    lambda x, *args, **params: encode(x, *args, **params).values(x.dtype),
    _fake_quantize_tangent,
)
dequantize_p = Primitive("mx_dequantize", decode, dequantize_tangent)
_tensor_scale_p = Primitive("mx_tensor_scale", common_tensor_scale)
_scaled_magnitude_p = Primitive("mx_scaled_magnitude", _scaled_magnitude)
