"""Exact float32 arithmetic on bit patterns.

XLA flushes subnormals on CPUs, divides approximately and keeps excess precision where it likes.
These functions give the same bits whatever it does. A *magnitude* is the int32 bit pattern of a
float32 without its sign, so magnitudes are ordered as the numbers are.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from mxjax._src.xla.cuda import inside, on_cuda, repeated
from mxjax._src.xla.fusion import materialize

SIGN = -(1 << 31)
MAGNITUDE = (1 << 31) - 1
MIN_NORMAL = 1 << 23
MAX_FINITE = 0x7F7FFFFF
INF = 0x7F800000
NAN = 0x7FC00000
LARGEST_QUOTIENT = (127 + 100) << 23  # 2^100, which is beyond every element.
# Under such a scale, products are normal, and a subnormal value rounds to zero.
MODERATE = 2.0**-60, 2.0**40


def to_bits(x: ArrayLike) -> Array:
    """The int32 bit pattern of a float32."""
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: ArrayLike) -> Array:
    """The float32 with this bit pattern."""
    return lax.bitcast_convert_type(bits, jnp.float32)


def canonical_bits(x: Array) -> Array:
    """`to_bits`, with one pattern for every NaN, since backends differ in which they produce."""
    return jnp.where(jnp.isnan(x), NAN, to_bits(x))


def bits_of(value: float) -> int:
    """The float32 bit pattern of a constant."""
    return int(np.float32(value).view(np.int32))


def power_of_two(exponent: Array) -> Array:
    """`2**exponent`: float32 from int32, float64 from int64. The result must be normal."""
    if exponent.dtype == jnp.int64:
        return (exponent + 1023 << 52).view(jnp.float64)
    return (exponent + 127 << 23).view(jnp.float32)


def exponent(x: Array) -> Array:
    """The exponent field of a float32, less its bias."""
    return (to_bits(x) >> 23 & 0xFF) - 127


def finite(magnitudes: Array) -> Array:
    """Magnitudes, with zeros for infinity and NaN."""
    return jnp.where(magnitudes < INF, magnitudes, 0)


def unsigned_min(a: Array, b: ArrayLike) -> Array:
    """The smaller of two int32 patterns, reading a carry into the sign bit as a large number."""
    return to_bits(jnp.minimum(a.view(jnp.uint32), jnp.asarray(b, jnp.int32).view(jnp.uint32)))


def normalize(magnitude: Array) -> Array:
    """Gives subnormals their leading one, by letting the exponent field go to zero and below."""
    # A subnormal's bit pattern, read as an integer, is its value times 2^149.
    shifted = to_bits(magnitude.astype(jnp.float32)) - (149 << 23)
    return jnp.where(magnitude < MIN_NORMAL, shifted, magnitude)


def scale_down(magnitude: Array, exponent: Array) -> Array:
    """`magnitude / 2**exponent`, but at least 2^-126, which every element format rounds to 0."""
    offset = exponent << 23
    return jnp.maximum(normalize(magnitude), offset + MIN_NORMAL) - offset


def scale_up(magnitude: Array, exponent: Array) -> Array:
    """A finite element's `magnitude * 2**exponent`. An overflow carries on into the sign bit."""
    # Adding 2^23 to a whole number below it leaves that number in the fraction field.
    units = from_bits(magnitude) * power_of_two(jnp.minimum(exponent + 149, 60))
    subnormal = to_bits(units + 2.0**23) - bits_of(2.0**23)
    return jnp.where(subnormal < MIN_NORMAL, subnormal, magnitude + (exponent << 23))


def to_float64(magnitude: Array) -> Array:
    """The value of a magnitude. No float32 is subnormal in float64."""
    if on_cuda():
        return from_bits(magnitude).astype(jnp.float64)
    small = magnitude.astype(jnp.float64) * 2.0**-149
    return jnp.where(magnitude < MIN_NORMAL, small, from_bits(magnitude).astype(jnp.float64))


def signed_float64(x: Array) -> Array:
    """The value of a float32, subnormal or not."""
    value = to_float64(to_bits(x) & MAGNITUDE)
    return jnp.where(to_bits(x) < 0, -value, value)


def from_float64(value: Array) -> Array:
    """The magnitude nearest to a float64 that is not negative, with gradual underflow."""
    normal = to_bits(value.astype(jnp.float32)) & MAGNITUDE
    if on_cuda():
        return normal
    units = lax.bitcast_convert_type(value * 2.0**149 + 2.0**52, jnp.int64).astype(jnp.int32)
    return jnp.where(normal <= MIN_NORMAL, units, normal)


def signed_bits(value: Array) -> Array:
    """The float32 pattern nearest to a float64, with gradual underflow."""
    return from_float64(jnp.abs(value)) | jnp.where(jnp.signbit(value), jnp.int32(SIGN), 0)


def add_to_odd(x: Array, y: Array) -> Array:
    """A finite float64 sum, with its last bit set if it is inexact, so it can be rounded again."""
    total = x + y
    y_part = total - x
    error = (x - (total - y_part)) + (y - y_part)  # Knuth's two-sum.
    bits = lax.bitcast_convert_type(total, jnp.int64)
    toward_zero = bits - ((error < 0) != (total < 0))
    return lax.bitcast_convert_type(jnp.where(error == 0, bits, toward_zero | 1), jnp.float64)


def lowest_bit(magnitude: Array) -> Array:
    """The exponent of the lowest set bit of a normal number; below -126 for a subnormal one."""
    significand = magnitude | MIN_NORMAL
    alone = to_bits((significand & -significand).astype(jnp.float32))
    return (magnitude >> 23) + (alone >> 23) - (127 + 150)


def round_to_odd(quotient: Array) -> Array:
    """The magnitude of a computed float64 quotient, in a form that can be rounded once more.

    A quotient of 26 by 32 bits either is a rounding boundary of an 8-bit format or lies at least
    2^-41 of itself away. So one within 2^-44 of a float32 is taken to be that float32.
    """
    bits = lax.bitcast_convert_type(quotient, jnp.int64) + 256
    # Rebias the exponent from 1023 to 127. The clamp is for quotients beyond float32.
    truncated = jnp.clip((bits >> 29) - (896 << 23), MIN_NORMAL, MAX_FINITE).astype(jnp.int32)
    return truncated | (bits & (1 << 29) - 512 != 0)


def divide(magnitude: Array, short: Array, long: Array, *, precise: bool, moderate: bool) -> Array:
    """`magnitude / (short * long)`, on the right side of every rounding boundary of 8-bit formats.

    The result equals a number of 8 significant bits only if the true quotient does, and never
    crosses one. So rounding it to a neighbour is rounding the true quotient.

    Args:
        magnitude: The dividend.
        short: A float32 of at most 4 significant bits. If it is 0, so is the result.
        long: Any positive float32.
        precise: Whether the result must also be within three units in the last place.
        moderate: Promises that `long` is within `MODERATE`.
    """
    if moderate and not precise:
        dividend, significand = from_bits(magnitude), long
    else:
        dividend, significand = _balanced(magnitude, long, moderate)
    if precise:  # Division in float64 is correctly rounded on every backend; in float32 it is not.
        inverse = 1 / (short.astype(jnp.float64) * _split(long)[0].astype(jnp.float64))
        quotient = to_bits(
            dividend * materialize(jnp.where(short > 0, inverse, 0).astype(jnp.float32))
        )
    else:
        short = short if moderate else repeated(short, magnitude)
        quotient = to_bits(dividend * jnp.where(short > 0, 1 / (short * significand), 0))
    # The nearest boundary, times `short`, times 12 bits of the significand, is exact in float32.
    boundary = (quotient + (1 << 15)) & -(1 << 16)
    multiple, high = from_bits(boundary) * short, from_bits(to_bits(significand) & -(1 << 12))
    remainder = dividend - multiple * high - multiple * (significand - high)
    side = jnp.clip(to_bits(remainder), -1, 1)
    beside = boundary + side
    return jnp.where((quotient - boundary) * side > 0, quotient, beside) if precise else beside


def rounded_quotient(magnitude: Array, long: Array, *, moderate: bool) -> Array:
    """The float32 nearest to `magnitude / long`, if that lies from 2^-125 to 2^99. Over 0, 0."""
    dividend, significand = map(to_bits, _balanced(magnitude, long, moderate))
    above, below = ((x & (MIN_NORMAL - 1)) | MIN_NORMAL for x in (dividend, significand))
    above = jnp.where(above < below, 2 * above, above)
    # Long division, from an estimate that is a little short. Only the remainder's low bits count.
    whole = (above.astype(jnp.float32) * (1 / from_bits(significand))).astype(jnp.int32) - 8
    remainder = (above << 23) - whole * below + (below >> 1)
    for step in (8, 4, 2, 1):
        fits = remainder >= step * below
        whole, remainder = whole + step * fits, jnp.where(fits, remainder - step * below, remainder)
    binade = (dividend - (significand - bits_of(1.0))) & INF
    return jnp.where(to_bits(inside(long, magnitude)) > 0, binade + (whole - MIN_NORMAL), 0)


def _balanced(magnitude: Array, long: Array, moderate: bool) -> tuple[Array, Array]:
    """A dividend and a divisor, both over the divisor's binade. The first stays normal."""
    significand, exponent = _split(inside(long, magnitude))
    if not (moderate or on_cuda()):
        scaled = unsigned_min(scale_down(magnitude, exponent), LARGEST_QUOTIENT)
        return from_bits(scaled), significand
    first = jnp.clip(-exponent, -126, 127)
    scaled = from_bits(magnitude) * power_of_two(first) * power_of_two(-exponent - first)
    return from_bits(jnp.clip(to_bits(scaled), MIN_NORMAL, LARGEST_QUOTIENT)), significand


def _split(x: Array) -> tuple[Array, Array]:
    """A positive float32's significand, from 1 to 2, and its exponent."""
    bits = normalize(to_bits(x))
    return from_bits((bits & (MIN_NORMAL - 1)) | bits_of(1.0)), (bits >> 23) - 127
