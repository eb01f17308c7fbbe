"""Codes as a matrix unit sees them, and the loop over tiles of their product."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.formats import codes, floats
from mxjax._src.formats.packing import resize, split_axis
from mxjax._src.formats.scales import Scales
from mxjax._src.units.model import Input
from mxjax._src.xla.fusion import materialize

LONGEST_PIECE = 128
NO_EXPONENT = -450  # Any sum with it is below every real one; twice it is still float64's.
NOT_FINITE = 10_000  # The sums that it spoils are never used.


class Piece(NamedTuple):
    """Decoded numbers `values * 2**exponents`, all as `[batch, k, rows]`.

    Attributes:
        values: float32: elements times their scale's significand.
        exponents: int32: their scale's exponent. An element with float32's range has no scale, and
            is itself split into a significand and this.
        nominal: int16: the exponents of element and scale together, with subnormals not normalised.
            It is `NO_EXPONENT` for zeros and `NOT_FINITE` for infinities and NaNs.
    """

    values: Array
    exponents: Array
    nominal: Array

    def lowest_bits(self) -> Array:
        """The exponent of the lowest set bit of each number, as int16."""
        low = floats.lowest_bit(floats.to_bits(self.values) & floats.MAGNITUDE) + self.exponents
        return jnp.where(self.values == 0, -NO_EXPONENT, low).astype(jnp.int16)

    def extremes(self, size: int) -> tuple[Array, Array]:
        """The lowest set bit and the largest nominal exponent in each run of `size` along k."""
        padding = [(0, 0), (0, -self.values.shape[1] % size), (0, 0)]
        low = jnp.pad(self.lowest_bits(), padding, constant_values=-NO_EXPONENT)
        top = jnp.pad(self.nominal, padding, constant_values=NO_EXPONENT)
        low, top = materialize((low, top))
        return materialize((split_axis(low, -2, size).min(2), split_axis(top, -2, size).max(2)))

    def exact(self) -> Array:
        """The numbers themselves, in float64."""
        scales = floats.power_of_two(self.exponents.astype(np.int64))
        return self.values.astype(np.float64) * scales


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrices:
    """A batch of matrices. They stay codes until a piece is needed, so that pieces stay in cache.

    Attributes:
        codes: Integers `[batch, K, rows]`, with zeros up to a multiple of `LONGEST_PIECE` along K.
        scales: Codes `[batch, blocks, rows]`, or `None`.
        input: The format.
        signed: Whether a scale's sign bit counts.
        length: K without the padding.
    """

    codes: Array
    scales: Array | None
    input: Input = dataclasses.field(metadata={"static": True})
    signed: bool = dataclasses.field(metadata={"static": True})
    length: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, codes: Array, scales: Array | None, input: Input, signed: bool) -> Matrices:
        """From codes that are not padded yet."""
        length = codes.shape[1]
        padded = resize(codes, 1, math.ceil(length / LONGEST_PIECE) * LONGEST_PIECE)
        return cls(padded, scales, input, signed, length)

    def pieces(self, size: int) -> int:
        """How many pieces of `size` cover K."""
        return math.ceil(self.length / size)

    def whole(self) -> Piece:
        """All of K."""
        return self.piece(0, self.length)

    def piece(self, index: Array | int, size: int) -> Piece:
        """The `index`th run of `size` along K."""
        element, block, _ = self.input
        stored, scales = lax.dynamic_slice_in_dim(self.codes, index * size, size, 1), None
        if self.scales is not None and block is not None:
            starts = index * size + jnp.arange(0, size, math.gcd(size, block))
            scales = self.scales.take(starts // block, 1, mode="clip")
        # A slice that joined the loops that follow would keep them from being vectorised.
        stored, scales = materialize((stored, scales))
        sign, magnitude = codes.decode(stored, element)
        values, exponents = floats.from_bits(sign | magnitude), jnp.zeros_like(magnitude)
        own = jnp.maximum(floats.exponent(values), element.emin)
        if element.exponent_bits == 8:  # Products of these would leave float32's range.
            normal, usual = floats.normalize(magnitude), (magnitude > 0) & (magnitude < floats.INF)
            significand = floats.from_bits(sign | normal & 0x7FFFFF | floats.bits_of(1.0))
            values, exponents = jnp.where(usual, significand, values), (normal >> 23) - 127
            own -= exponents
        elif scales is not None:
            scales = jnp.repeat(scales.astype(jnp.int32), size // scales.shape[1], 1)
            factor, exponents = Scales(self.input.format, scales).factors()
            values *= factor if self.signed else jnp.abs(factor)
        nominal = jnp.where(values == 0, NO_EXPONENT, own + exponents)
        nominal = jnp.where(jnp.isfinite(values), nominal, NOT_FINITE)
        return Piece(values, exponents, nominal.astype(jnp.int16))


def contract(a: Array, b: Array) -> Array:
    """The backend's product of `[batch, K, M]` and `[batch, K, N]`."""
    return lax.dot_general(a, b, (((1,), (1,)), ((0,), (0,))), lax.Precision.HIGHEST)


def by_tiles(
    function: Callable[[Matrices, Matrices, Array], Array],
    a: Matrices,
    b: Matrices,
    c: Array,
    outputs: int,
    longest: int,
) -> Array:
    """Maps `function` over tiles of about `outputs` results, with no side over `longest`."""
    batch, m, n = c.shape
    width = _even_share(n, min(max(math.isqrt(outputs), outputs // m), longest), 16)
    height = _even_share(m, min(outputs // width, longest))
    depth = min(outputs // (width * height), longest // max(width, height))
    tile = (_even_share(batch, depth), height, width)
    if tile == c.shape:
        return function(a, b, c)
    counts = [math.ceil(size / side) for size, side in zip(c.shape, tile, strict=True)]

    def one_tile(index: Array, result: Array) -> Array:
        # Slices that would run over the edge move back, and overlap the tile before.
        start = [i * side for i, side in zip(jnp.unravel_index(index, counts), tile, strict=True)]

        def cut(operand: Matrices, axis: int) -> Matrices:
            where = (start[0], jnp.zeros_like(index), start[axis])
            return jax.tree.map(
                lambda x: lax.dynamic_slice(x, where, (tile[0], x.shape[1], tile[axis])), operand
            )

        piece = function(cut(a, 1), cut(b, 2), lax.dynamic_slice(c, start, tile))
        return lax.dynamic_update_slice(result, piece, start)

    return lax.fori_loop(0, math.prod(counts), one_tile, jnp.zeros_like(c))


def _even_share(size: int, limit: int, multiple: int = 1) -> int:
    share = math.ceil(size / math.ceil(size / max(limit, 1)))
    return min(size, math.ceil(share / multiple) * multiple)
