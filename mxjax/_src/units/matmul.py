"""Whole matmuls in a device's or in ideal arithmetic."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import floats
from mxjax._src.units import certainty
from mxjax._src.units.devices import Route
from mxjax._src.units.ideal import ideal
from mxjax._src.units.matrices import Matrices, by_tiles, contract
from mxjax._src.units.model import Model
from mxjax._src.units.promotion import by_slices


class Tiles(NamedTuple):
    """How a platform likes its work.

    Attributes:
        outputs: Results per tile. A CPU's step should stay in its cache.
        longest: Rows per side.
        ideal: Results per tile of the ideal sum, and elements of each operand that it decodes.
        branches: Whether a loop may look for work to skip. A GPU would wait for its host each time.
    """

    outputs: int
    longest: int
    ideal: int
    branches: bool


# A row of 1,024 would put all of a run in one set of the cache.
CPU_TILES = Tiles(outputs=3 << 16, longest=1000, ideal=1 << 20, branches=True)
LARGE_TILES = Tiles(outputs=1 << 25, longest=1 << 16, ideal=1 << 24, branches=False)
SHORTCUT_PRODUCTS = 1 << 24  # Fewer take under 2 ms in steps, and are not worth more compiling.
SHORTCUT_BITS = 6  # Products of wider elements are hardly ever all certain.
SHORTCUT_REUSE = 24  # With fewer products per element, the test costs more than the steps.


def multiply(
    a: Matrices,
    b: Matrices,
    c: Array,
    route: Route | None,
    tiles: Tiles,
    length: Array | None = None,
) -> Array:
    """`c + a.T @ b` on a device, or else ideally, from and to float32 patterns `[batch, M, N]`.

    Where K is really a traced `length`, the operands are zeros from there on.
    """
    if c.size == 0 or a.length == 0:
        return c
    if c.shape[2] < min(c.shape[1], 64):  # Vectors run along N, and the arithmetic is symmetric.
        return multiply(b, a, c.mT, route and route.mirrored, tiles, length).mT
    if route is None:
        bits = by_tiles(ideal, a, b, c, tiles.ideal, max(tiles.ideal // a.length, 128))
        return jnp.where(bits & floats.MAGNITUDE > floats.INF, floats.NAN, bits)

    def plain() -> Array:
        total = contract(*(x.whole().exact().astype(jnp.float32) for x in (a, b)))
        total += floats.from_bits(c)
        return jnp.where(total == 0, 0, floats.to_bits(total))

    def stepwise() -> Array:
        k = a.length if length is None else jnp.minimum(length, a.length)
        one_tile = functools.partial(by_slices, route=route, length=k, branches=tiles.branches)
        return by_tiles(one_tile, a, b, c, tiles.outputs, tiles.longest)

    _, m, n = c.shape
    small = c.size * a.length < SHORTCUT_PRODUCTS or m * n < SHORTCUT_REUSE * (m + n)
    fine = max(a.input.element.bits, b.input.element.bits) > SHORTCUT_BITS
    if small or fine or any(route.late):
        return stepwise()
    return lax.cond(certainty.all_certain(a, b, c, route.unit, tiles.branches), plain, stepwise)


def certain_outputs(a: Matrices, b: Matrices, c: Array, model: Model, tiles: Tiles) -> Array:
    """For each result of `multiply`, whether nothing is rounded on the way to it."""
    if c.size == 0 or a.length == 0:
        return jnp.ones_like(c, bool)

    def one_tile(a: Matrices, b: Matrices, c: Array) -> Array:
        return certainty.certain(a, b, c, model).astype(c.dtype)

    return by_tiles(one_tile, a, b, c, tiles.outputs, tiles.longest).astype(bool)
