"""The scales of a tensor's blocks, and how values are divided and multiplied by them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import Format, codes, floats
from mxjax._src.formats.floats import INF, MAX_FINITE, NAN, bits_of, from_bits, to_bits
from mxjax._src.formats.rounding import Rounded, round_to_grid
from mxjax._src.quantize.quantizer import Quantizer


class Scales(NamedTuple):
    """Block scale codes (int32) and tensor scales (float32), each `None` or in the split view."""

    format: Format
    block: Array | None
    tensor: Array | None
    prescale: float = 1.0  # While quantising under E8M0 scales: what the tensor scale undoes.

    @property
    def exponent(self) -> Array:
        """The exponents that E8M0 codes stand for."""
        assert self.block is not None
        return self.block - 127

    def block_value(self) -> Array:
        """Block scales as float32, for scale formats other than E8M0."""
        if self.block is None or self.format.scale is None:
            return jnp.float32(1)
        sign, magnitude = codes.decode(self.block, self.format.scale)
        return from_bits(sign | magnitude)

    def wide_block(self) -> Array:
        """Block scales as float64."""
        if self.format.power_of_two:
            return floats.power_of_two(self.exponent.astype(jnp.int64))
        return self.block_value().astype(jnp.float64)

    def wide_tensor(self) -> Array:
        """Tensor scales as float64."""
        return jnp.float64(1) if self.tensor is None else floats.signed_float64(self.tensor)

    def divide(self, magnitude: Array) -> Array:
        """Magnitudes over their scales, precisely enough to be rounded as the true quotient is."""
        if self.format.power_of_two:
            shifted = floats.scale_down(magnitude, self.exponent)
            return shifted if self.prescale == 1 else to_bits(from_bits(shifted) * self.prescale)
        tensor = jnp.float32(1) if self.tensor is None else self.tensor
        return floats.divide(magnitude, self.block_value(), tensor)

    def round(self, magnitude: Array, quantizer: Quantizer, bits: Array | None = None) -> Rounded:
        """The elements that stand for magnitudes under these scales, saturating."""
        element = self.format.element
        limit: Array | int = bits_of(element.max)
        if self.format.power_of_two and quantizer.scale_rule != "floor":
            # A scale that was rounded up can put the top binade of elements at 2^128.
            top = next(c for c in range(256) if element.value(c) >= 2.0**element.emax)
            lower = jnp.int32(bits_of(element.value(top - 1)))
            limit = jnp.where(self.exponent + element.emax > 127, lower, limit)
        scaled = jnp.minimum(self.divide(magnitude), limit)
        return round_to_grid(scaled, element, quantizer.rounding, bits)

    def times_block(self, sign: Array, magnitude: Array, *, in_range: bool) -> Array:
        """Patterns of elements times block scales, which is exact unless it overflows.

        `in_range` promises that the elements come from `round`, so all products are finite.
        """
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

    def times_tensor(self, bits: Array) -> Array:
        """Patterns from `times_block` times tensor scales, rounded once. Finite stays finite."""
        if self.tensor is None:
            return bits
        product = from_bits(bits).astype(jnp.float64) * self.wide_tensor()
        magnitude = floats.from_float64(jnp.abs(product))
        finite = (bits & INF != INF) & (to_bits(self.tensor) & INF != INF)
        magnitude = jnp.where(finite, jnp.minimum(magnitude, MAX_FINITE), magnitude)
        sign = (bits ^ to_bits(self.tensor)) & floats.SIGN
        return jnp.where(magnitude > INF, NAN, sign | magnitude)
