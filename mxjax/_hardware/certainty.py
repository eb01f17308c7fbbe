"""Which results a matrix unit reaches without ever rounding.

If `c` and all products are multiples of `2**q`, and neither their absolute sum nor any nominal
exponent stands further above that than the unit's narrowest adder, no stage loses a bit. Groups
have a narrower adder, so they must pass the same test among the products of a window.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from mxjax._hardware.model import Model
from mxjax._hardware.operand import Operand, contract, largest
from mxjax.formats import floats
from mxjax.formats.floats import power_of_two
from mxjax.formats.packing import split_axis

FAR = 2000  # Stands in for the exponents of zero: its lowest bit is high, and its top is low.


def certain(a: Operand, b: Operand, c: Array, model: Model) -> Array:
    """Whether each result is the exact sum, whatever the model's grouping and rounding modes."""

    def window(
        state: tuple[Array, ...], slabs: tuple[Array, ...]
    ) -> tuple[tuple[Array, ...], None]:
        a_low, a_top, b_low, b_top = slabs
        low = (a_low[..., :, None] + b_low[..., None, :]).min(1)
        top = (a_top[..., :, None] + b_top[..., None, :]).max(1)
        return (
            jnp.minimum(state[0], low),
            jnp.maximum(state[1], top),
            jnp.maximum(state[2], top - low),
        ), None

    far = jnp.full_like(c, FAR, jnp.int16)
    slabs = tuple(x.swapaxes(0, 1) for x in (*_windows(a, model), *_windows(b, model)))
    (low, top, span), _ = lax.scan(window, (far, -far, -far), slabs)
    return _fits(low, top, span, contract(jnp.abs(a.exact()), jnp.abs(b.exact())), c, model)


def all_certain(a: Operand, b: Operand, c: Array, model: Model) -> Array:
    """A quick test, from each row's extremes, that a float32 matmul gives the model's bits."""

    def extremes(x: Operand) -> tuple[Array, ...]:
        low, top = _windows(x, model)
        low, top = low.min(2), top.max(2)
        squares = split_axis(x.values * x.values, -2, x.input.block or x.values.shape[1]).sum(2)
        norm = jnp.sqrt((squares * power_of_two(2 * x.exponents.astype(jnp.int64))).sum(1))
        # The matmul needs normal operands; 1.01 covers the rounding in the norm.
        normal = (low.min(1) >= -126) & (norm < 2.0**127) & (x.exponents.max(1) < 128)
        return low.min(1), top.max(1), (top - low).max(1), jnp.where(normal, 1.01 * norm, jnp.inf)

    (*left, left_norm), (*right, right_norm) = extremes(a), extremes(b)
    low, top, span = (x[:, :, None] + y[:, None, :] for x, y in zip(left, right, strict=True))
    bound = left_norm[:, :, None] * right_norm[:, None, :]  # By Cauchy and Schwarz.
    return ~largest(~_fits(low, top, span, bound, c, model))


def _windows(x: Operand, model: Model) -> tuple[Array, Array]:
    """Lowest set bits and nominal exponents, as `[batch, windows, window, rows]`."""
    grouped = model.products_per_step if model.interleaved_groups else model.products_per_group
    size = math.lcm(32, grouped)
    nominal = x.nominal if model.group_exponent == "largest" else jnp.maximum(x.nominal, 0)
    top = nominal + x.exponents_per(1, x.values.shape[1])
    low, top, zero = (split_axis(y, -2, size) for y in (x.lowest_bits(), top, x.values))
    zero = zero == 0
    return jnp.where(zero, FAR, low).astype(jnp.int16), jnp.where(zero, -FAR, top).astype(jnp.int16)


def _fits(low: Array, top: Array, span: Array, total: Array, c: Array, model: Model) -> Array:
    """The test itself, given the products' lowest bit, top exponent, widest window and size."""
    widths = (model.sum_bits, model.late_sum_bits, model.c_bits, model.c_dropped_beyond)
    width = min(n for n in (*widths, model.normalized_bits, model.result_bits) if n is not None)
    floor = -126 if model.min_exponent is None else max(-126, model.min_exponent - width)
    magnitude = c & floats.MAGNITUDE
    q = jnp.minimum(low, jnp.where(magnitude == 0, FAR, floats.lowest_bit(magnitude)))
    limit = power_of_two(jnp.clip(q + width + 1, -FAR // 2, 128).astype(jnp.int64))
    fits = (q >= floor) & (top <= jnp.minimum(q + width, 126))
    fits &= total + floats.from_bits(magnitude) < limit
    return fits if model.group_bits is None else fits & (span <= model.group_bits)
