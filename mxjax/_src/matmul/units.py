"""Hands tensors of any layout to the matrix units."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import WIDE, codes
from mxjax._src.formats.element import FLOAT32, ML_DTYPES
from mxjax._src.formats.scales import storage
from mxjax._src.matmul.operand import Operand
from mxjax._src.units.devices import Device, Route, route
from mxjax._src.units.matrices import Matrices
from mxjax._src.units.model import Input
from mxjax._src.xla.fusion import materialize, transposed


def run(
    function: Callable[[Matrices, Matrices, Array], Array],
    a: Operand,
    b: Operand,
    c: Array | None,
    route: Route | None,
) -> Array:
    """Applies a function of `[batch, K, rows]` matrices to operands, broadcasting their batch.

    The matrices are what a device takes on this route, or without one, what the ideal sum does.
    """
    left, right = map(_matrices, (a, b), route.inputs if route else (None, None), strict=True)
    signed = route is None or route.unit.signed_scales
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


def route_for(device: Device, a: Operand, b: Operand) -> Route:
    """How the device multiplies these operands. Raises if it cannot."""

    def input_of(x: Operand) -> Input:
        if x.format is not None:
            return Input.of(x.format.along(x.axis))
        if x.dtype.name not in WIDE:
            raise ValueError(
                f"{device} does not multiply {x.dtype}. Give that operand the format 'bfloat16', "
                "'float16' or 'tf32', convert it to a 16-bit type, or use hardware='ideal'. "
                "Return an MXArray from a quantiser of your own."
            )
        return Input(WIDE[x.dtype.name])

    return route(device, input_of(a), input_of(b))


def _matrices(x: Operand, seen: Input | None) -> tuple[Array, Array | None, Input]:
    """Codes `[..., K, rows]`, and scale codes with one for each row even under tiles."""

    def k_first(t: Array) -> Array:
        return t if x.axis == -2 else transposed(t)

    if seen and seen.wide:
        values = codes.narrow(x.bits(), jnp.dtype(ML_DTYPES[seen.element.name]))
        return k_first(materialize(values.view(storage(seen.element)))), None, seen
    if x.format is None or not (seen or x.format.narrow):
        return k_first(materialize(x.bits())), None, Input(FLOAT32)
    elements, scales = x.codes()
    elements = elements.astype(jnp.uint8)
    elements = k_first(elements if x.packed else materialize(elements))
    if scales is not None and x.format.scale is not None:
        scales = k_first(x.untiled(scales.astype(storage(x.format.scale))))
    return elements, scales, Input.of(x.format.along(x.axis))
