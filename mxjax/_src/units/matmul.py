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
        branches: Whether a step may skip work. A GPU would wait for its host at each branch.
    """

    outputs: int
    longest: int
    branches: bool


CPU_TILES, LARGE_TILES = Tiles(1 << 17, 1 << 10, True), Tiles(1 << 25, 1 << 16, False)
IDEAL_ELEMENTS = 1 << 20  # Of each operand, decoded at once.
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
        bits = by_tiles(ideal, a, b, c, 1 << 20, max(IDEAL_ELEMENTS // a.length, 128))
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
    return lax.cond(certainty.all_certain(a, b, c, route.unit), plain, stepwise)


def certain_outputs(a: Matrices, b: Matrices, c: Array, model: Model, tiles: Tiles) -> Array:
    """For each result of `multiply`, whether nothing is rounded on the way to it."""
    if c.size == 0 or a.length == 0:
        return jnp.ones_like(c, bool)

    def one_tile(a: Matrices, b: Matrices, c: Array) -> Array:
        return certainty.certain(a, b, c, model).astype(c.dtype)

    return by_tiles(one_tile, a, b, c, tiles.outputs, tiles.longest).astype(bool)
