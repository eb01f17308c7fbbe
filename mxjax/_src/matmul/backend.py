"""The backend's own matmul, fed so that it multiplies its operands exactly."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import codes, floats
from mxjax._src.formats.element import BFLOAT16
from mxjax._src.matmul import packed
from mxjax._src.matmul.operand import Operand, product_shape
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.blocks import align_leading
from mxjax._src.xla.cuda import on_cuda, stored
from mxjax._src.xla.fusion import materialize, transposed
from mxjax._src.xla.primitive import Primitive


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Whether this processor has a bfloat16 dot product. Without one, float32 is faster."""
    info = Path("/proc/cpuinfo")
    return info.exists() and re.search(r"\b(avx512|amx)_bf16\b", info.read_text()) is not None


def _fits_bfloat16(x: Operand) -> bool:
    """Whether an operand, without its tensor scale, has at most eight significant bits."""
    if x.format is None:
        return x.dtype == jnp.bfloat16
    if not x.format.narrow:
        return x.format.element == BFLOAT16
    element, scale = x.format.element, x.format.scale
    scale_bits = scale.mantissa_bits + 1 if scale and scale.mantissa_bits else 0
    return element.mantissa_bits + 1 + scale_bits <= 8


def _floats(x: Operand, short: bool) -> Array:
    """`x` without its tensor scale, as float32 or, if `short`, as bfloat16."""
    if short and x.format is None:
        return lax.optimization_barrier(x.x)  # Or XLA may skip the rounding that made it.
    bits = floats.to_bits(packed.values(x.x)) if x.packed else x.bits()
    return codes.cut_to_bfloat16(bits) if short else floats.from_bits(bits)


def takes_bfloat16(left: Operand, right: Operand, *, cpu: bool) -> bool:
    """Whether both operands fit that type, and multiply faster in it."""
    return (not cpu or cpu_multiplies_bfloat16()) and all(map(_fits_bfloat16, (left, right)))


def as_floats(x: Operand, short: bool, axis: int | None = None) -> Operand:
    """`x` as the floats that `matmul` would make of it, with its contracted axis at any `axis`."""
    values, scale = _floats(x, short), x.multiplier()
    if axis in (None, x.axis):
        return Operand(values, scale, axis=x.axis)
    scale = None if scale is None else align_leading(scale, values.ndim).mT
    return Operand(transposed(values), scale, axis=-3 - x.axis)


def on_cpu(product: Callable[[Operand, Operand], Array], left: Operand, right: Operand) -> Array:
    """`product` of two operands, each quantised in a call of its own, which XLA optimises once."""
    short = takes_bfloat16(left, right, cpu=True)

    def quantised(x: Operand, axis: int) -> Operand:
        if x.quantizer is None:
            return x
        # Square tiles round alike along both axes, so the forward matmul and dgrad have one call.
        format = x.quantizer.format
        alike = axis == x.axis and format.tiled and format == format.mT and x.key is None
        x = dataclasses.replace(x, axis=-2) if alike else x
        values, *scale = _as_floats_p(x, short=short, axis=x.axis if alike else axis)
        return Operand(values, scale[0] if scale else None, axis=axis)

    def run() -> Array:
        return product(quantised(left, -1), quantised(right, right.axis))

    if right.format is None or not packed.is_large(right.shape, left.shape):
        return run()
    if right.axis == -2:  # Layers with the same input share this call. No two have one cotangent.
        left = quantised(left, -1)
    # Outside a branch, XLA would decode or quantise every layer's operands early, and hold them.
    like = jax.tree.leaves(right)[0]
    zeros = functools.partial(jnp.zeros_like, like, jnp.float32, product_shape(left, right))
    return lax.cond(lax.optimization_barrier(True), run, zeros)


def matmul(left: Operand, right: Operand, c: Array | None, *, cpu: bool) -> Array:
    """Leaves tensor scales out. Operands that fit go through bfloat16, where that is faster."""
    swapped = _holds_the_weights(left, right)
    left, right = (right, left) if swapped else (left, right)
    short = takes_bfloat16(left, right, cpu=cpu)

    def whole(a: Array, b: MXArray) -> Array:
        x = Operand(b, axis=right.axis)  # In a call, a loop around it cannot spoil the decoding.
        return _dot(a, _as_floats_p(x, short=short)[0] if cpu else _floats(x, short), x.axis)

    a = _floats(left, short)
    if left.axis == -2:
        a = transposed(a)  # XLA's fast CPU kernels read the left operand by rows only.
    if right.packed and packed.is_large(right.shape, a.shape):
        total = packed.product(a, right.x, whole, cpu=cpu)
    else:
        total = _dot(a, _floats(right, short), right.axis)
    total = total.mT if swapped else total
    if c is None:
        return total
    start = floats.from_bits(codes.widen(c))
    return total + start if a.shape[-1] != 0 else jnp.broadcast_to(start, total.shape)


def rescaled(total: Array, scales: list[Array]) -> Array:
    """`total` times the product of `scales`, which has float32's precision but any exponent."""
    significand, exponent = jnp.float32(1), jnp.int32(0)
    for scale in scales:
        bits = floats.to_bits(scale)
        magnitude = bits & floats.MAGNITUDE
        ordinary, normal = (magnitude > 0) & (magnitude < floats.INF), floats.normalize(magnitude)
        shift = jnp.where(ordinary, (normal >> 23) - 127, 0)
        unit = floats.from_bits(bits & floats.SIGN | normal - (shift << 23))
        significand, exponent = significand * jnp.where(ordinary, unit, scale), exponent + shift
    first = jnp.clip(exponent, -126, 125)
    rest = floats.power_of_two(jnp.clip(exponent - first, -126, 127))
    factors = [significand * floats.power_of_two(first), rest]
    if on_cuda() and rest.size == 1:  # Or each step above would be a kernel.
        factors = list(stored(jnp.stack(factors)))
    return total * factors[0] * factors[1]


def _holds_the_weights(left: Operand, right: Operand) -> bool:
    """Whether `left` is large and packed, and has far more rows than `right` has columns."""
    if not (left.packed and packed.is_large(left.shape, right.shape)):
        return False
    *_, rows, columns = product_shape(left, right)
    return len(left.shape) <= len(right.shape) and columns <= min(packed.FEW_ROWS, rows // 4)


def _dot(a: Array, b: Array, axis: int) -> Array:
    """Contracts the last axis of `a` with an `axis` of `b`, which has the same type."""
    batch: tuple[int, ...] = ()
    if b.ndim > 2:
        shape = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (jnp.broadcast_to(x, shape + x.shape[-2:]) for x in (a, b))
        batch = tuple(range(len(shape)))
    dimensions = ((a.ndim - 1,), (b.ndim + axis,)), (batch, batch)
    if a.dtype == jnp.float32:  # HIGHEST keeps the operands out of TF32.
        return lax.dot_general(a, b, dimensions, lax.Precision.HIGHEST, jnp.float32)
    # In jaxlib 0.10, a CPU's bfloat16 dot fails if a later transpose is folded into it.
    return materialize(lax.dot_general(a, b, dimensions, lax.Precision.DEFAULT, jnp.float32))


_as_floats_p = Primitive("mx_operand", as_floats, once=True)
