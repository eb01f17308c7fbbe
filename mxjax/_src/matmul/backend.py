"""The backend's own matmul, fed so that it multiplies its operands exactly."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import codes, floats
from mxjax._src.formats.element import BFLOAT16
from mxjax._src.matmul import packed
from mxjax._src.matmul.operand import Operand
from mxjax._src.xla.fusion import materialize, transposed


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
    bits = floats.to_bits(packed.values(x.x)) if x.packed else x.bits()
    return codes.cut_to_bfloat16(bits) if short else floats.from_bits(bits)


def _short(*operands: Operand, cpu: bool) -> bool:
    return (not cpu or cpu_multiplies_bfloat16()) and all(map(_fits_bfloat16, operands))


def decoded(x: Operand, *, cpu: bool) -> Operand:
    """`x` without its tensor scale, as the floats that `matmul` would make of it at each call."""
    return Operand(_floats(x, _short(x, cpu=cpu)), axis=x.axis)


def matmul(left: Operand, right: Operand, c: Array | None, *, cpu: bool) -> Array:
    """Leaves tensor scales out. Operands that fit go through bfloat16, where that is faster."""
    swapped = _holds_the_weights(left, right)
    left, right = (right, left) if swapped else (left, right)
    short = _short(left, right, cpu=cpu)

    def whole(a: Array, b: Any) -> Array:
        return _dot(a, _floats(Operand(b), short), right.axis)

    a = _floats(left, short)
    if left.axis == -2:
        a = transposed(a)  # XLA's fast CPU kernels read the left operand by rows only.
    if right.packed:
        total = packed.product(a, right.x, whole, cpu=cpu)
    else:
        total = _dot(a, _floats(right, short), right.axis)
    total = total.mT if swapped else total
    if c is None:
        return total
    start = floats.from_bits(codes.widen(c))
    return total + start if a.shape[-1] != 0 else jnp.broadcast_to(start, total.shape)


def _holds_the_weights(left: Operand, right: Operand) -> bool:
    """Whether `left` is a large packed matrix, and `right` a few columns, far fewer than its rows."""
    rows, columns = (x.shape[-3 - x.axis] for x in (left, right))
    large = len(left.shape) <= len(right.shape) and math.prod(left.shape[-2:]) >= packed.SMALLEST
    return left.packed and large and columns <= min(packed.FEW_ROWS, rows // 4)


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
