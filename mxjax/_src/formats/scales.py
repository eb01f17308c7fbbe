"""A tensor's scales: their codes, and how values are divided and multiplied by them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax._src.formats import codes, floats
from mxjax._src.formats.element import E8M0, FLOAT32, Codebook, Element
from mxjax._src.formats.floats import INF, MAX_FINITE, NAN, SIGN, bits_of, from_bits, to_bits
from mxjax._src.formats.format import Format
from mxjax._src.formats.rounding import round_to_grid
from mxjax._src.xla.fusion import materialize

LARGEST_QUOTIENT = bits_of(2.0**100)


def storage(scale: Element) -> np.dtype:
    """The unsigned integers that hold a scale's codes."""
    return np.dtype(f"u{(scale.bits + 7) // 8}")


def nan_code(scale: Element) -> int:
    """The code of a block that is not finite. A type without NaN gives one that it never needs."""
    if scale.bits > 8:
        return scale.max_code + 1 | 1 << scale.mantissa_bits - 1
    return scale.nan_code or (0xFF if scale.bits < 8 else 0x80)


def nearest_code(magnitude: Array, scale: Element) -> Array:
    """The code of the scale nearest to a finite magnitude, with ties to even, saturating."""
    if scale == FLOAT32:
        return magnitude
    if scale == E8M0:
        return jnp.clip(round_to_grid(floats.normalize(magnitude), scale).code, 0, scale.max_code)
    return round_to_grid(jnp.minimum(magnitude, bits_of(scale.max)), scale).code


class Scales(NamedTuple):
    """Block scale codes (int32) and tensor scales (float32), each `None` or in the split view."""

    format: Format
    block: Array | None
    tensor: Array | None = None
    prescale: float = 1.0  # While quantising under E8M0 scales: what the tensor scale undoes.

    @property
    def exponent(self) -> Array:
        """The exponents that E8M0 codes stand for."""
        assert self.block is not None
        return self.block - 127

    def block_value(self) -> Array:
        """Block scales as float32. A backend may flush the subnormal ones in arithmetic."""
        if self.block is None or (scale := self.format.scale) is None:
            return jnp.float32(1)
        sign, magnitude = codes.decode(self.block, scale)
        bits = sign | magnitude
        return from_bits(
            bits if scale.nan_code else jnp.where(self.block == nan_code(scale), NAN, bits)
        )

    def factors(self) -> tuple[Array, Array]:
        """Narrow block scales as a significand, not normalised, and an exponent."""
        if self.format.power_of_two:
            return jnp.where(self.exponent == 128, jnp.nan, jnp.float32(1)), self.exponent
        value, scale = self.block_value(), self.format.scale or FLOAT32
        exponent = jnp.clip(floats.exponent(value), scale.emin, scale.emax)
        return value * floats.power_of_two(-exponent), exponent

    def wide_block(self) -> Array:
        """Block scales as float64."""
        if not self.format.narrow:
            return floats.signed_float64(self.block_value())
        if self.format.power_of_two:
            return floats.power_of_two(self.exponent.astype(jnp.int64))
        return self.block_value().astype(jnp.float64)

    def wide_tensor(self) -> Array:
        """Tensor scales as float64."""
        return jnp.float64(1) if self.tensor is None else floats.signed_float64(self.tensor)

    def divide(self, magnitude: Array, *, near: bool) -> Array:
        """Magnitudes over their scales, precisely enough to be rounded as the true quotient is.

        `near` promises that no E8M0 scale is far below its block's values.
        """
        if self.format.wide:
            return magnitude
        if not self.format.narrow:
            divisor = self.wide_block() * self.wide_tensor()
            inverse = materialize(jnp.where(divisor > 0, 1 / divisor, 0))
            quotient = floats.to_float64(magnitude) * inverse
            # A codebook's limits have all of float32's bits.
            table = isinstance(self.format.element, Codebook)
            bits = floats.from_float64(quotient) if table else floats.round_to_odd(quotient)
            return floats.unsigned_min(bits, LARGEST_QUOTIENT)
        if self.format.power_of_two:
            shifted = floats.scale_down(magnitude, self.exponent)
            shifted = shifted if near else floats.unsigned_min(shifted, LARGEST_QUOTIENT)
            return shifted if self.prescale == 1 else to_bits(from_bits(shifted) * self.prescale)
        tensor = jnp.float32(1) if self.tensor is None else self.tensor
        return floats.divide(magnitude, self.block_value(), tensor)

    def times_block(self, sign: Array, magnitude: Array, *, in_range: bool) -> Array:
        """Patterns of elements times block scales. In a narrow format that is exact, or overflows.

        `in_range` promises that the elements come from a quantiser, so all products are finite.
        """
        if self.format.wide:
            return jnp.where(magnitude > INF, NAN, sign | magnitude)
        if not self.format.narrow:
            return _product(sign | magnitude, self.wide_block())
        if not self.format.power_of_two:
            return floats.canonical_bits(from_bits(sign | magnitude) * self.block_value())
        product, nan = floats.scale_up(magnitude, self.exponent), self.exponent == 128
        if not in_range:
            product = floats.unsigned_min(product, INF)
            if self.format.element.specials == "ieee":
                product = jnp.where(magnitude == INF, INF, product)
            if self.format.element.nan_code is not None:
                nan |= magnitude > INF
        return jnp.where(nan, NAN, sign | product)

    def times_both(self, sign: Array, magnitude: Array, *, in_range: bool) -> Array:
        """Patterns of elements times all their scales, rounded once."""
        if self.tensor is not None and not self.format.narrow:
            return _product(sign | magnitude, self.wide_block() * self.wide_tensor())
        bits = self.times_block(sign, magnitude, in_range=in_range)
        return bits if self.tensor is None else _product(bits, self.wide_tensor())


def _product(bits: Array, factor: Array) -> Array:
    """Float32 patterns times a float64, rounded once. Finite stays finite."""
    magnitude = floats.from_float64(jnp.abs(from_bits(bits).astype(jnp.float64) * factor))
    finite = (bits & INF != INF) & jnp.isfinite(factor)
    magnitude = jnp.where(finite, jnp.minimum(magnitude, MAX_FINITE), magnitude)
    sign = (bits ^ (factor.view(jnp.int64) >> 32).astype(jnp.int32)) & SIGN
    return jnp.where(magnitude > INF, NAN, sign | magnitude)
