"""Float32 arithmetic as IEEE 754 defines it, in which to write other libraries' formulas."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from mxjax._src.formats import floats


@dataclasses.dataclass(frozen=True)
class Single:
    """Float32 values. Each operation rounds once, with subnormals, whatever XLA does to its own.

    Attributes:
        value: The values, as float64.
        source: The type of the tensor that they came from.
    """

    value: Array
    source: Any = jnp.float32

    @classmethod
    def from_bits(cls, bits: Array, source: DTypeLike) -> Single:
        return cls(floats.signed_float64(floats.from_bits(bits)), source)

    @property
    def bits(self) -> Array:
        """Their float32 patterns."""
        return floats.signed_bits(self.value)

    def __add__(self, other: Single | float) -> Single:
        return self._with(self.value + _wide(other)).to(jnp.float32)

    def __mul__(self, other: Single | float) -> Single:
        return self._with(self.value * _wide(other)).to(jnp.float32)

    def __truediv__(self, other: Single | float) -> Single:
        return self._quotient(self.value, _wide(other))

    def __rtruediv__(self, other: float) -> Single:
        return self._quotient(_wide(other), self.value)

    def __abs__(self) -> Single:
        return self._with(abs(self.value))

    def to(self, dtype: DTypeLike) -> Single:
        """Rounded to the nearest value of a float type."""
        info = jnp.finfo(dtype)
        step = float(info.smallest_subnormal)
        small = jnp.round(self.value * (1 / step)) * step
        normal = lax.reduce_precision(self.value, info.nexp, info.nmant)
        return self._with(jnp.where(abs(self.value) < float(info.tiny), small, normal))

    def narrow(self) -> Single:
        """Rounded to the source's type, by a library that computes in that."""
        return self.to(self.source)

    def constant(self, number: float) -> Single:
        """A number, as it meets these values in a library that computes in the source's type."""
        return self._with(_wide(number)).narrow()

    def clip(self, low: float | None = None, high: float | None = None) -> Single:
        """Kept between limits."""
        return self._with(jnp.clip(self.value, low and _wide(low), high and _wide(high)))

    def where(self, condition: Array, other: Single | float) -> Single:
        """With `other` in their place where the condition holds."""
        return self._with(jnp.where(condition, _wide(other), self.value))

    def swap(self, old: float, new: float) -> Single:
        """With `new` for each value that equals `old`. Both zeros equal 0."""
        return self.where(self.value == old, new)

    def exponent(self, carry: int = 0) -> Single:
        """2 to the power that the exponent field stands for, once `carry` is added to the bits."""
        field = (self.bits + carry >> 23 & 0xFF).astype(jnp.int64)
        return self._with(floats.power_of_two(field - 127)).where(jnp.isnan(self.value), jnp.nan)

    def masked(self, carry: int = 0) -> Single:
        """The float with only that field left: as `exponent`, but 0 and infinity at the ends."""
        return self.exponent(carry).swap(2.0**-127, 0).to(jnp.float32)

    def log2(self) -> Single:
        """The logarithm, which is a whole number for values very near a power of two."""
        return self._with(jnp.log2(self.value)).to(jnp.float32)

    def exp2(self, whole: Any) -> Single:
        """2 to the power of `whole(self)`, such as `jnp.ceil`. It may lie beyond float32."""
        power = floats.power_of_two(jnp.clip(whole(self.value), -300, 300).astype(jnp.int64))
        return self._with(power).where(jnp.isnan(self.value), jnp.nan)

    def _with(self, value: Array) -> Single:
        return Single(value, self.source)

    def _quotient(self, dividend: Array, divisor: Array) -> Single:
        # XLA may multiply by a reciprocal. Dropping two bits restores a tie, and makes no new one.
        return self._with(lax.reduce_precision(dividend / divisor, 11, 50)).to(jnp.float32)


def _wide(x: Single | float) -> Array:
    return x.value if isinstance(x, Single) else jnp.float64(float(np.float32(x)))
