"""The backend's own matmul, fed so that it multiplies its operands exactly."""

import functools
import re
from pathlib import Path

import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import codes, floats
from mxjax._src.formats.element import BFLOAT16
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


def decoded(x: Operand, *, cpu: bool) -> Operand:
    """`x` without its tensor scale, as the floats that `matmul` would make of it at each call."""
    short = (not cpu or cpu_multiplies_bfloat16()) and _fits_bfloat16(x)
    return Operand((codes.cut_to_bfloat16 if short else floats.from_bits)(x.bits()), axis=x.axis)


def matmul(left: Operand, right: Operand, c: Array | None, *, bfloat16: bool) -> Array:
    """Leaves tensor scales out. With `bfloat16`, operands that fit go through that type."""
    short = bfloat16 and _fits_bfloat16(left) and _fits_bfloat16(right)
    a, b = map(codes.cut_to_bfloat16 if short else floats.from_bits, (left.bits(), right.bits()))
    if left.axis == -2:
        a = transposed(a)  # XLA's fast CPU kernels read the left operand by rows only.
    batch: tuple[int, ...] = ()
    if b.ndim > 2:
        shape = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (jnp.broadcast_to(x, shape + x.shape[-2:]) for x in (a, b))
        batch = tuple(range(len(shape)))
    dimensions = ((a.ndim - 1,), (b.ndim + right.axis,)), (batch, batch)
    # HIGHEST keeps float32 operands out of TF32.
    precision = lax.Precision.DEFAULT if short else lax.Precision.HIGHEST
    total = lax.dot_general(a, b, dimensions, precision, jnp.float32)
    if short:  # In jaxlib 0.10, a CPU's bfloat16 dot fails if a later transpose is folded into it.
        total = materialize(total)
    if c is None:
        return total
    start = floats.from_bits(codes.widen(c))
    return total + start if a.shape[-1] != 0 else jnp.broadcast_to(start, total.shape)
