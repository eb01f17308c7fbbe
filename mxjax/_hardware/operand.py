"""Operands as a matrix unit sees them, and the loop over tiles of their product."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxjax._hardware.model import Input
from mxjax.formats import codes, floats
from mxjax.formats.element import E8M0
from mxjax.formats.packing import join_axes, resize, split_axis


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A batch of matrices, each holding `values * 2**exponents`. Rows of the result come last.

    Attributes:
        values: float32 `[batch, K, rows]`: elements times their scale's significand.
        nominal: int8, likewise: each element's exponent, with subnormals not normalised.
        exponents: int32 `[batch, K / block, rows]`: each scale's exponent.
        input: The format.
    """

    values: Array
    nominal: Array
    exponents: Array
    input: Input = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, elements: Array, scales: Array | None, input: Input, signed: bool) -> "Operand":
        """From float32 elements `[batch, K, rows]` and the codes of their scales."""
        nominal = jnp.maximum(_exponent(elements), input.element.emin).astype(jnp.int8)
        if scales is None or input.scale is None or input.block is None:
            return cls(elements, nominal, jnp.zeros_like(elements[:, :1], jnp.int32), input)
        if input.scale == E8M0:
            exponents = scales - 127
            significands = jnp.where(exponents == 128, jnp.nan, jnp.float32(1))
        else:
            sign, magnitude = codes.decode(scales, input.scale)
            value = floats.from_bits(sign | magnitude if signed else magnitude)
            exponents = jnp.clip(_exponent(value), input.scale.emin, input.scale.emax)
            significands = value * floats.power_of_two(-exponents)
        values = split_axis(elements, -2, input.block) * significands[:, :, None]
        return cls(join_axes(values, -2, elements.shape[1]), nominal, exponents, input)

    def exponents_per(self, run: int, length: int) -> Array:
        """The scale exponent of each `run` products, up to a padded K of `length`."""
        repeats = self.input.block // run if self.input.block else length // run
        return resize(jnp.repeat(self.exponents, repeats, axis=1), 1, length // run)

    def lowest_bits(self) -> Array:
        """The exponent of the lowest set bit of each nonzero number."""
        magnitudes = floats.to_bits(self.values) & floats.MAGNITUDE
        return floats.lowest_bit(magnitudes) + self.exponents_per(1, self.values.shape[1])

    def exact(self) -> Array:
        """The numbers themselves, in float64."""
        exponents = self.exponents_per(1, self.values.shape[1]).astype(jnp.int64)
        return self.values.astype(jnp.float64) * floats.power_of_two(exponents)


def _exponent(x: Array) -> Array:
    return (floats.to_bits(x) >> 23 & 0xFF) - 127


def exponent_of(x: Array) -> Array:
    """`floor(log2(abs(x)))` of a float64, as int64; -1023 for zero."""
    return (lax.bitcast_convert_type(x, jnp.int64) >> 52 & 0x7FF) - 1023


def contract(a: Array, b: Array) -> Array:
    """The backend's product of `[batch, K, M]` and `[batch, K, N]`."""
    return lax.dot_general(a, b, (((1,), (1,)), ((0,), (0,))), lax.Precision.HIGHEST)


@jax.custom_batching.custom_vmap
def largest(x: Array) -> Array:
    """The maximum, over any `vmap` too: a branch that it steers must stay a branch."""
    return x.max()


@largest.def_vmap
def _(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    return largest(x), False


def by_tiles(
    function: Callable[[Operand, Operand, Array], Array],
    a: Operand,
    b: Operand,
    c: Array,
    outputs: int,
) -> Array:
    """Maps `function` over tiles of at most about `outputs` results, to bound its temporaries."""
    batch, m, n = c.shape
    width = _even_share(n, max(math.isqrt(outputs), outputs // m), 16)
    height = _even_share(m, outputs // width)
    tile = (_even_share(batch, outputs // (width * height)), height, width)
    if tile == c.shape:
        return function(a, b, c)
    counts = [math.ceil(size / side) for size, side in zip(c.shape, tile, strict=True)]

    def one_tile(index: Array, result: Array) -> Array:
        # Slices that would run over the edge move back, and overlap the tile before.
        start = [i * side for i, side in zip(jnp.unravel_index(index, counts), tile, strict=True)]

        def cut(operand: Operand, axis: int) -> Operand:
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
