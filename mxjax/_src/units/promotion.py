"""A kernel's own arithmetic: float32 sums of what the unit gives for tiles and slices of K.

As in a step, numbers are held in float64, which knows float32's subnormals as ordinary numbers.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.formats import floats
from mxjax._src.formats.scales import Scales
from mxjax._src.units.accumulate import accumulate
from mxjax._src.units.devices import Route
from mxjax._src.units.matrices import Matrices
from mxjax._src.units.model import Input


def by_slices(
    a: Matrices, b: Matrices, c: Array, route: Route, length: Array | int, branches: bool
) -> Array:
    """`c + a.T @ b` over the first `length` of K, from and to float32 patterns."""
    unit, size = route.unit, route.promote_every or route.unit.products_per_step
    steps, tiles = _covering(length, unit.products_per_step), _covering(length, size)
    if route.promote_every is None and route.split_k == 1:
        return accumulate(a, b, c, unit, 0, steps, branches)
    x, y = (_unscaled(t) if late else t for t, late in zip((a, b), route.late, strict=True))
    steps_per_tile = size // unit.products_per_step
    tiles_per_slice = jnp.maximum(_covering(tiles, route.split_k), 1)

    def add_tile(index: Array, total: Array) -> Array:
        first = index * steps_per_tile
        end = jnp.minimum(first + steps_per_tile, steps)
        partial = _value(accumulate(x, y, jnp.zeros_like(c), unit, first, end, branches))
        if any(route.late):
            s, t = (
                _scales(operand, index * size) if late else jnp.ones((1, 1, 1))
                for operand, late in zip((a, b), route.late, strict=True)
            )
            partial *= _float32(s.mT * t)
        return _add(total, partial)

    def add_slice(index: Array, total: Array) -> Array:
        first, start = index * tiles_per_slice, jnp.where(index == 0, c, 0)
        end = jnp.minimum(first + tiles_per_slice, tiles)
        if route.promote_every is None:
            return _add(total, _value(accumulate(x, y, start, unit, first, end, branches)))
        return _add(total, lax.fori_loop(first, end, add_tile, _value(start)))

    slices = jnp.maximum(_covering(tiles, tiles_per_slice), 1)
    total = lax.fori_loop(0, slices, add_slice, jnp.zeros_like(c, jnp.float64))
    nan = np.uint32(unit.nan_bits).view(np.int32)
    return jnp.where(jnp.isnan(total), nan, jnp.where(total == 0, 0, floats.signed_bits(total)))


def _covering(length: Array | int, size: Array | int) -> Array | int:
    return (length + size - 1) // size


def _unscaled(x: Matrices) -> Matrices:
    return dataclasses.replace(x, scales=None, input=Input(x.input.element))


def _scales(x: Matrices, k: Array) -> Array:
    """`[batch, 1, rows]`: the scales of the block that holds `k`."""
    assert x.scales is not None and x.input.block is not None
    codes = lax.dynamic_slice_in_dim(x.scales, k // x.input.block, 1, 1)
    return floats.signed_float64(Scales(x.input.format, codes.astype(jnp.int32)).block_value())


def _value(pattern: Array) -> Array:
    return floats.signed_float64(floats.from_bits(pattern))


def _float32(x: Array) -> Array:
    return _value(floats.signed_bits(x))


def _add(x: Array, y: Array) -> Array:
    """The sum rounded once to float32, so that with an exact product it is a fused multiply-add."""
    return _float32(jnp.where(jnp.isfinite(x + y), floats.add_to_odd(x, y), x + y))
