"""A tensor's scales: their codes, and how values are divided and multiplied by them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax._src.formats import codes, floats
from mxjax._src.formats.element import E8M0, FLOAT32, Codebook, Element
from mxjax._src.formats.floats import (
    INF,
    LARGEST_QUOTIENT,
    MAGNITUDE,
    MAX_FINITE,
    NAN,
    SIGN,
    bits_of,
    from_bits,
    to_bits,
)
from mxjax._src.formats.format import Format
from mxjax._src.formats.rounding import round_to_grid
from mxjax._src.xla.cuda import inside, on_cuda
from mxjax._src.xla.fusion import materialize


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


def _has_tiny_values(format: Format) -> bool:
    """Only a codebook can have them."""
    grid = format.element.grid
    return bool(abs(grid[grid != 0]).min() < 2.0**-22)


class Scales(NamedTuple):
    """A tensor's scales, each `None` or in the split view.

    Attributes:
        block: The block scales' codes, as int32.
        tensor: The tensor scales, as float32.
        prescale: While quantising under E8M0 scales: what the tensor scale undoes.
        value: The block scales as float32, if they need no decoding. A GPU may repeat them for
            each element.
        moderate: Promises that none of them is `extreme`.
    """

    format: Format
    block: Array | None
    tensor: Array | None = None
    prescale: float = 1.0
    value: Array | None = None
    moderate: bool = False

    def with_codes(self, block: Array) -> Scales:
        """With other block scales."""
        return self._replace(block=block, value=None)

    def inside(self, elements: Array) -> Scales:
        """With block scales that a GPU decodes inside its loop over `elements`."""
        if not on_cuda() or self.block is None or self.value is not None:
            return self
        return self._replace(value=self.with_codes(inside(self.block, elements)).block_value())

    def is_nan(self, elements: Array) -> Array:
        """Whether each of `elements` has the scale of a block that is not finite."""
        assert self.block is not None and self.format.scale is not None
        if self.value is None:
            return inside(self.block, elements) == nan_code(self.format.scale)
        return jnp.isnan(inside(self.value, elements))

    def exceeds(self, exponent: int, elements: Array) -> Array:
        """Whether the E8M0 scale of each of `elements` is above `2**exponent`."""
        assert self.block is not None
        if self.value is None:
            return inside(self.block, elements) > exponent + 127
        return self.value > 2.0**exponent

    def extreme(self) -> Array | None:
        """Which float32 factors are beyond `floats.MODERATE`; `None` if it does not matter."""
        format, (low, high) = self.format, map(bits_of, floats.MODERATE)
        if format.wide or format.power_of_two or format.narrow == (self.tensor is None):
            return None
        if self.tensor is not None:
            return (to_bits(self.tensor) <= low) | (to_bits(self.tensor) >= high)
        bits = to_bits(self.block_value())
        return None if _has_tiny_values(format) else (bits != 0) & ((bits <= low) | (bits >= high))

    @property
    def plain(self) -> bool:
        """Whether float32 arithmetic will do as it is, since it flushes nothing that matters."""
        return self.moderate or on_cuda()

    @property
    def exponent(self) -> Array:
        """The exponents that E8M0 codes stand for."""
        assert self.block is not None
        return self.block - 127

    def block_value(self) -> Array:
        """Block scales as float32. A backend may flush the subnormal ones in arithmetic."""
        if self.value is not None:
            return self.value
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

    def divide(self, magnitude: Array, *, near: bool, precise: bool = True) -> Array:
        """Magnitudes over their scales, closely enough to be rounded as the true quotient is.

        Args:
            near: Promises that no E8M0 scale is far below its block's values.
            precise: If false, the quotients serve only to be rounded without noise.
        """
        format, one, table = self.format, jnp.float32(1), isinstance(self.format.element, Codebook)
        if format.wide:
            return magnitude
        if format.narrow and format.power_of_two:
            shifted = self._shifted(magnitude)
            shifted = shifted if near else floats.unsigned_min(shifted, LARGEST_QUOTIENT)
            return shifted if self.prescale == 1 else to_bits(from_bits(shifted) * self.prescale)
        if format.narrow:
            short = self.block_value() if precise else self.inside(magnitude).block_value()
            long = one if self.tensor is None else self.tensor
            return floats.divide(magnitude, short, long, precise=precise, moderate=self.moderate)
        if not precise and self.tensor is None:
            long = self.inside(magnitude).block_value()
            if not table:
                short = (to_bits(inside(long, magnitude)) > 0).astype(jnp.float32)
                return floats.divide(magnitude, short, long, precise=False, moderate=self.moderate)
            if 0 in format.element.grid and not _has_tiny_values(format):  # Tiny quotients give 0.
                return floats.rounded_quotient(magnitude, long, moderate=self.moderate)
        divisor = self.wide_block() * self.wide_tensor()
        inverse = materialize(jnp.where(divisor > 0, 1 / divisor, 0))
        quotient = floats.to_float64(magnitude) * inverse
        # A codebook's limits have all of float32's bits.
        bits = floats.from_float64(quotient) if table else floats.round_to_odd(quotient)
        return floats.unsigned_min(bits, LARGEST_QUOTIENT)

    def _shifted(self, magnitude: Array) -> Array:
        """Magnitudes over E8M0 scales, as `floats.scale_down` gives them."""
        if not on_cuda():
            return floats.scale_down(magnitude, self.exponent)
        field = to_bits(self.inside(magnitude).block_value()) & INF
        inverse = from_bits(jnp.maximum(bits_of(2.0**127) - field, bits_of(2.0**-127)))
        return jnp.maximum(to_bits(from_bits(magnitude) * inverse), floats.MIN_NORMAL)

    def times_block(self, sign: Array, magnitude: Array, *, in_range: bool) -> Array:
        """Patterns of elements times block scales. In a narrow format that is exact, or overflows.

        `in_range` promises that the elements come from a quantiser, so all products are finite.
        """
        if self.format.wide:
            return jnp.where(magnitude > INF, NAN, sign | magnitude)
        if not self.format.narrow:
            return self._times(sign | magnitude, self.inside(magnitude).block_value(), in_range)
        if on_cuda() or not self.format.power_of_two:
            product = from_bits(sign | magnitude) * self.inside(magnitude).block_value()
            return floats.canonical_bits(product)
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
            return self._wide_product(sign | magnitude, self.wide_block() * self.wide_tensor())
        if self.tensor is None:
            return self.times_block(sign, magnitude, in_range=in_range)
        if self.plain:  # With the sign applied between them, XLA cannot merge the two factors.
            bits = to_bits(from_bits(magnitude) * self.inside(magnitude).block_value()) ^ sign
        else:
            bits = self.times_block(sign, magnitude, in_range=in_range)
        return self._times(bits, self.tensor, in_range)

    def _times(self, bits: Array, factor: Array, in_range: bool) -> Array:
        """Float32 patterns times a float32, rounded once. Finite stays finite."""
        if not self.plain:
            return self._wide_product(bits, floats.signed_float64(factor))
        product = from_bits(bits) * factor
        if self.moderate:
            return floats.canonical_bits(product)
        largest = np.finfo(np.float32).max
        limited = jnp.clip(product, -largest, largest)
        if not in_range:
            finite = (bits & INF != INF) & (to_bits(inside(factor, bits)) & INF != INF)
            limited = jnp.where(finite, limited, product)
        return jnp.where(jnp.isnan(product), NAN, to_bits(limited))

    def _wide_product(self, bits: Array, factor: Array) -> Array:
        """The same, for a float64 factor."""
        if self.format.power_of_two:  # Only these scales make subnormals of the elements.
            wide = floats.to_float64(bits & MAGNITUDE)
        else:
            wide = from_bits(bits).astype(jnp.float64)
        magnitude = floats.from_float64(jnp.abs(wide * factor))
        finite = (bits & INF != INF) & jnp.isfinite(factor)
        magnitude = jnp.where(finite, jnp.minimum(magnitude, MAX_FINITE), magnitude)
        sign = (bits ^ (factor.view(jnp.int64) >> 32).astype(jnp.int32)) & SIGN
        return jnp.where(magnitude > INF, NAN, sign | magnitude)
