"""The backend's own matmul, fed so that it multiplies its operands exactly."""

import functools
import re
from pathlib import Path

import jax.numpy as jnp
from jax import Array, lax

from mxjax.formats import Format
from mxjax.formats.fusion import materialize


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Whether this processor has a bfloat16 dot product. Without one, float32 is faster."""
    info = Path("/proc/cpuinfo")
    return info.exists() and re.search(r"\b(avx512|amx)_bf16\b", info.read_text()) is not None


def fits_bfloat16(format: Format) -> bool:
    """Whether an element times a block scale has at most bfloat16's eight significant bits."""
    scale_bits = (
        0 if format.scale is None or format.power_of_two else format.scale.mantissa_bits + 1
    )
    return format.element.mantissa_bits + 1 + scale_bits <= 8


def matmul(a: Array, a_axis: int, b: Array, b_axis: int, platform: str | None) -> Array:
    """Contracts one of the last two axes of each operand, accumulating in float32."""
    if a_axis == -2:
        a = a.mT
        if platform == "cpu":  # XLA's fast kernels read the left operand by rows only.
            a = materialize(a)
    # HIGHEST keeps float32 operands out of TF32.
    precision = lax.Precision.DEFAULT if a.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
    batch: tuple[int, ...] = ()
    if b.ndim > 2:
        shape = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (jnp.broadcast_to(x, shape + x.shape[-2:]) for x in (a, b))
        batch = tuple(range(len(shape)))
    dimensions = ((a.ndim - 1,), (b.ndim + b_axis,)), (batch, batch)
    return lax.dot_general(a, b, dimensions, precision, jnp.float32)
