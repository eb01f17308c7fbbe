"""The one routine that rounds a number onto the grid of a small format."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.formats.element import Codebook, Element
from mxjax._src.formats.floats import INF, MIN_NORMAL, bits_of, from_bits, to_bits
from mxjax._src.xla.tables import count_below, look_up

Mode = Literal["nearest_even", "nearest_away", "nearest_toward_zero", "truncate", "stochastic"]


class Rounded(NamedTuple):
    """One grid point, spelled both ways. The compiler drops whichever goes unused."""

    magnitude: Array
    code: Array


def round_to_grid(
    magnitude: Array,
    element: Element,
    rounding: Mode = "nearest_even",
    random_bits: Array | None = None,
) -> Rounded:
    """Rounds float32 magnitudes to `element`, as if its exponent had no upper limit.

    To saturate, limit the magnitude beforehand. To overflow, limit the code afterwards.

    Args:
        magnitude: Bit patterns of numbers from 0 to 2^100, or to the largest of a wide element.
        element: The target format.
        rounding: Which neighbour to take.
        random_bits: For stochastic rounding, uint32. As on AMD's chips, the top
            `23 - mantissa_bits` bits are added just below the last kept bit, and the sum is cut.
    """
    dropped = 23 - element.mantissa_bits
    if element.exponent_bits == 8:  # Its codes are a float32's leading bits, subnormals included.
        code = (magnitude + _offset(rounding, magnitude, dropped, True, random_bits)) >> dropped
        return Rounded(code << dropped, code)
    lowest = bits_of(2.0**element.emin)
    binade = jnp.maximum(magnitude & INF, lowest)
    binades_below = binade - lowest >> dropped  # The code at which this binade starts counting.
    if rounding == "nearest_even":
        # A float32 this large has the grid's step as its last place, so adding it rounds.
        anchor = binade + (dropped << 23)
        if not element.mantissa_bits:  # Binades then start at odd codes as well as at even ones.
            anchor += binades_below & 1
        total = from_bits(magnitude) + from_bits(anchor)
        return Rounded(to_bits(total - from_bits(anchor)), to_bits(total) - anchor + binades_below)

    # The other modes add an offset below the last kept bit of the significand, and cut.
    shift = binade - (magnitude & INF) >> 23
    whole = magnitude & MIN_NORMAL - 1 | MIN_NORMAL
    significand = lax.shift_right_logical(whole, shift)
    exact = (significand << shift) == whole
    steps = (significand + _offset(rounding, significand, dropped, exact, random_bits)) >> dropped
    step = from_bits(binade - (element.mantissa_bits << 23))
    return Rounded(to_bits(steps.astype(jnp.float32) * step), steps + binades_below)


def _offset(
    rounding: Mode, number: Array, dropped: int, exact: Array | bool, random_bits: Array | None
) -> Array | int:
    """What to add to a whole number before its lowest bits are dropped. It may not be `exact`."""
    half = 1 << (dropped - 1)
    match rounding:
        case "truncate":
            return 0
        case "nearest_away":
            return half
        case "nearest_even":
            return half - 1 + ((number >> dropped) & 1)
        case "nearest_toward_zero":
            return half - jnp.asarray(exact, jnp.int32)
        case "stochastic":
            assert random_bits is not None
            return to_bits(random_bits >> (32 - dropped))


def round_to_table(x: Array, book: Codebook, rounding: Mode, random_bits: Array | None) -> Array:
    """The codes of float32 values, saturating. Under `"nearest_even"` a tie goes down."""
    low, high = np.array(book.values[:-1]), np.array(book.values[1:])
    if rounding == "stochastic":
        assert random_bits is not None
        code = count_below(book.grid[1:-1], x)
        start, step = (look_up(t.astype(np.float32), code) for t in (low, high - low))
        return code + (x - start > ((random_bits >> 9).astype(jnp.float32) + 0.5) * 2**-23 * step)
    # Where each code gives way to the next, and whether a value right there takes the next.
    limits, up = (low + high) / 2, np.zeros(len(low), bool)
    if rounding == "truncate":
        limits = np.where(low >= 0, high, np.where(high <= 0, low, limits))
        up = low >= 0
    elif rounding != "nearest_even":
        up = (limits > 0) == (rounding == "nearest_away")
    least = limits.astype(np.float32)
    short = (least < limits) | ((least == limits) & ~up)
    # A backend may take the subnormal after zero for zero.
    after = np.where(least == 0, np.float32(2**-126), np.nextafter(least, np.float32(np.inf)))
    return count_below(np.where(short, after, least), x)
