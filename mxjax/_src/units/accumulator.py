"""The end of a step: the sum of its products meets the accumulator, and is rounded.

Between steps the accumulator is a float32 pattern. Within one it is a float64, which holds every
intermediate sum exactly and knows float32's subnormals as ordinary numbers. Everything here runs
on JAX or on NumPy arrays.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax._src.formats.floats import INF, MAGNITUDE, MIN_NORMAL, NAN, SIGN, bits_of, power_of_two
from mxjax._src.units.matrices import NO_EXPONENT
from mxjax._src.units.model import Cut, Model

BINADE = 1 << 52  # What doubling adds to the bits of a float64.
ROUND: dict[Cut, str] = {"toward_zero": "trunc", "down": "floor", "nearest_even": "rint"}

# Is shown each stage's name, and its numbers before and after they are cut. It returns the latter.
Watch = Callable[[str, Array, Array], Array]


def unwatched(stage: str, exact: Array, kept: Array) -> Array:
    """The `Watch` that sees nothing."""
    return kept


def namespace(x: Array) -> Any:
    """The library that `x` belongs to."""
    return np if isinstance(x, np.ndarray) else jnp


def whole(x: Array, rounding: Cut) -> Array:
    """`x` rounded to whole numbers."""
    return getattr(namespace(x), ROUND[rounding])(x)


def anchor_at(exponent: Array) -> Array:
    """What numbers are aligned to: `2**exponent` as a float64's bits, which order as it does."""
    return power_of_two(exponent.astype(np.int64)).view(np.int64)


def cut(x: Array, anchor: Array, bits: int, rounding: Cut) -> Array:
    """A float64 with this many bits kept below the anchor."""
    unit = anchor - bits * BINADE
    inverse = 2 * 1023 * BINADE - unit
    return whole(x * inverse.view(np.float64), rounding) * unit.view(np.float64)


def exponent(c: Array, model: Model) -> Array:
    """The exponent that an accumulator brings to a sum."""
    own = namespace(c).maximum((c >> 23 & 0xFF) - 127, model.result.minexp)
    return namespace(c).where(c & MAGNITUDE == 0, NO_EXPONENT, own)


def add_and_round(products: Array, anchor: Array, c: Array, model: Model, watch: Watch) -> Array:
    """The accumulator after a step. One that is not finite ignores the products."""
    xp, start = namespace(c), _value(c)
    if model.late_sum_bits is not None:
        anchor = xp.maximum(anchor, _leading(start, model))
        products = watch("sum", products, cut(products, anchor, model.late_sum_bits, "down"))
    aligned = cut(start, anchor, model.c_bits, model.c_rounding)
    if model.c_dropped_beyond is not None:
        dropped = _leading(start, model) < anchor - model.c_dropped_beyond * BINADE
        aligned = xp.where(dropped, 0, aligned)
    total = exact = products + watch("accumulator", start, aligned)
    anchor = _leading(total, model)
    if model.normalized_bits is not None:
        total = cut(total, anchor, model.normalized_bits, "down")
    rounded = _stored(total, anchor, model.precision, model.result_rounding, model)
    c = xp.where(c & INF == INF, c, rounded)
    if model.fp16_ovfl:
        saturated = (c & SIGN) | xp.minimum(c & MAGNITUDE, bits_of(float(model.result.max)))
        c = xp.where(_is_nan(c), 0, saturated)
    if watch is not unwatched:
        watch("total", exact, _value(c))
    return c


def add_infinite(
    up: Array, down: Array, nan_operand: Array | None, c: Array, model: Model
) -> Array:
    """The accumulator after products of +inf (`up`) and -inf (`down`). A NaN counts as both."""
    xp, (invalid, from_operand) = namespace(c), _nans(model)
    opposed = (up | (c == INF)) & (down | (c == SIGN | INF))
    infinity = xp.where(up, np.int32(INF), np.int32(SIGN | INF))
    c = xp.where(opposed, invalid, xp.where((up | down) & ~_is_nan(c), infinity, c))
    return c if nan_operand is None else xp.where(nan_operand, from_operand, c)


def first(c: Array, model: Model) -> Array:
    """The accumulator that any float32 pattern starts as."""
    quieted = (c | NAN) & (-1 << 23 - model.result.nmant)
    nan, is_nan = quieted if model.keeps_c_nan else _nans(model)[0], _is_nan(c)
    if model.result_format != "float32":
        start = _value(c)
        c = _stored(start, _leading(start, model), model.result.nmant, "nearest_even", model)
    return namespace(c).where(is_nan, nan, c)


def carried(c: Array, model: Model) -> Array:
    """The accumulator as a step takes it from the one before."""
    invalid, from_operand = _nans(model)
    if model.keeps_c_nan or invalid == from_operand:
        return c
    return namespace(c).where(_is_nan(c), invalid, c)


def last(c: Array) -> Array:
    """The finished accumulator, whose zero is +0."""
    return namespace(c).where(c == SIGN, 0, c)


def _value(pattern: Array) -> Array:
    xp, magnitude = namespace(pattern), pattern & MAGNITUDE
    small = xp.where(pattern < 0, -magnitude, magnitude).astype(np.float64) * 2.0**-149
    return xp.where(magnitude < MIN_NORMAL, small, pattern.view(np.float32).astype(np.float64))


def _leading(x: Array, model: Model) -> Array:
    """The anchor at the leading bit of a float64, but no lower than the result's lowest."""
    least = (1023 + model.result.minexp) * BINADE
    return namespace(x).maximum(x.view(np.int64) & (0x7FF * BINADE), least)


def _stored(x: Array, leading: Array, bits: int, rounding: Cut, model: Model) -> Array:
    """The pattern of `x` cut below its own leading bit; infinite if too large for the result."""
    xp = namespace(x)
    if rounding == "nearest_even":  # A sum with this has no lower bits, and is quicker than `cut`.
        large = (leading + (52 - bits) * BINADE + BINADE // 2).view(np.float64)
        x = (x + large) - large
    else:
        x = cut(x, leading, bits, rounding)
    if model.result_format != "float32":
        x = xp.where(abs(x) < 2.0**model.result.maxexp, x, x * np.inf)
    # The conversion may flush a subnormal. Beside 2^-97, its units are a float64's last bits.
    pattern = x.astype(np.float32).view(np.int32)
    units = (abs(x) + 2.0**-97).view(np.int64).astype(np.int32)
    return xp.where(pattern & INF == 0, pattern | units, pattern)


def _is_nan(pattern: Array) -> Array:
    return pattern & MAGNITUDE > INF


def _nans(model: Model) -> np.ndarray:
    return np.array(model.nans, np.uint32).view(np.int32)
