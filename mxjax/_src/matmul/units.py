"""Hands quantised tensors of any layout to the matrix units."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import codes
from mxjax._src.formats.element import FLOAT32
from mxjax._src.formats.packing import resize
from mxjax._src.matmul.operand import Operand
from mxjax._src.units.accumulate import checked_path
from mxjax._src.units.matrices import Matrices
from mxjax._src.units.model import Input, Model
from mxjax._src.xla.fusion import materialize, transposed


def run(
    function: Callable[[Matrices, Matrices, Array], Array],
    a: Operand,
    b: Operand,
    c: Array | None,
    signed: bool,
) -> Array:
    """Applies a function of `[batch, K, rows]` matrices to operands, broadcasting their batch."""
    left, right = _matrices(a), _matrices(b)
    batch = jnp.broadcast_shapes(left[0].shape[:-2], right[0].shape[:-2])
    m, n = left[0].shape[-1], right[0].shape[-1]
    start = jnp.zeros_like(left[0], jnp.int32, ()) if c is None else codes.widen(c)
    start = jnp.broadcast_to(start, (*batch, m, n))
    count = math.prod(batch)
    shared = right[0].ndim == 2  # Then the batch is only more rows for the same b.

    def stack(x: Array, is_left: bool) -> Array:
        if not shared:
            return jnp.broadcast_to(x, batch + x.shape[-2:]).reshape(count, *x.shape[-2:])
        return jnp.moveaxis(x, -2, 0).reshape(1, x.shape[-2], count * m) if is_left else x[None]

    def stacked(elements: Array, scales: Array | None, input: Input, is_left: bool) -> Matrices:
        scales = None if scales is None else stack(scales, is_left)
        return Matrices.of(stack(elements, is_left), scales, input, signed)

    flat = start.reshape((1, count * m, n) if shared else (count, m, n))
    return function(stacked(*left, True), stacked(*right, False), flat).reshape(start.shape)


def unit_for(model: Model, a: Operand, b: Operand) -> Model:
    """The model's unit for these operands. Raises if it has none."""
    if a.format is None or b.format is None:
        raise ValueError(
            f"{model} multiplies quantised operands only. Return an MXArray, or use 'ideal'."
        )
    return checked_path(model, a.format.along(a.axis), b.format.along(b.axis))


def _matrices(x: Operand) -> tuple[Array, Array | None, Input]:
    """Codes `[..., K, rows]`, and scale codes with one for each row even under tiles."""

    def k_first(t: Array) -> Array:
        return t if x.axis == -2 else transposed(t)

    if x.format is None or not x.format.narrow:  # Only the ideal sum takes these, as float32.
        return k_first(materialize(x.bits())), None, Input(FLOAT32)
    elements, scales = x.codes()
    elements = k_first(materialize(elements.astype(jnp.uint8)))
    if scales is not None:
        scales = k_first(scales.astype(jnp.uint8))
        if x.format.tiled:
            across = x.format.along(-3 - x.axis).block_size or 1
            scales = resize(jnp.repeat(scales, across, -1), -1, elements.shape[-1])
    return elements, scales, Input.of(x.format.along(x.axis))
