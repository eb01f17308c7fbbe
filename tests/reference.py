"""Microscaling, slowly and obviously, in integers and fractions. It imports nothing from mxjax."""

import bisect
import functools
import itertools
import math
from fractions import Fraction

import numpy as np

TWO = Fraction(2)

# exponent bits, mantissa bits, bias, number of finite magnitudes
LAYOUTS = {
    "e4m3": (4, 3, 7, 127),
    "e5m2": (5, 2, 15, 124),
    "e2m3": (2, 3, 1, 32),
    "e3m2": (3, 2, 3, 32),
    "e2m1": (2, 1, 1, 8),
    "e1m2": (1, 2, 0, 8),
    "e2m2": (2, 2, 1, 16),
    "e3m0": (3, 0, 3, 8),
    "e4m3fnuz": (4, 3, 8, 128),
    "e5m2fnuz": (5, 2, 16, 128),
    "e5m3": (5, 3, 15, 255),
}
INTEGERS = {"int8": 8, "int4": 4}
NAN_CODES = {"e8m0": 255, "e4m3": 127, "e5m2": 127, "e5m3": 255, "e4m3fnuz": 128, "e5m2fnuz": 128}

# element, block, scale, whether there is a tensor scale
FORMATS = {
    "mxfp8_e4m3": ("e4m3", 32, "e8m0", False),
    "mxfp8_e5m2": ("e5m2", 32, "e8m0", False),
    "mxfp6_e2m3": ("e2m3", 32, "e8m0", False),
    "mxfp6_e3m2": ("e3m2", 32, "e8m0", False),
    "mxfp4": ("e2m1", 32, "e8m0", False),
    "mxint8": ("int8", 32, "e8m0", False),
    "nvfp4": ("e2m1", 16, "e4m3", True),
    "fp8_e4m3": ("e4m3", None, None, True),
    "fp8_e5m2": ("e5m2", None, None, True),
    "fp8_e4m3fnuz": ("e4m3fnuz", None, None, True),
    "fp8_e5m2fnuz": ("e5m2fnuz", None, None, True),
}


@functools.cache
def grid(element):
    """The finite magnitudes, indexed by code."""
    if element in INTEGERS:
        half = 2 ** (INTEGERS[element] - 1)
        return [Fraction(2 * n, half) for n in range(half)]
    _, m, bias, count = LAYOUTS[element]
    fields = (divmod(code, 2**m) for code in range(count))
    return [(Fraction(t, 2**m) + (f > 0)) * TWO ** (max(f, 1) - bias) for f, t in fields]


def width(element):
    return INTEGERS.get(element) or 1 + sum(LAYOUTS[element][:2])


def log2(x):
    """floor(log2(x)) of a positive fraction."""
    e = x.numerator.bit_length() - x.denominator.bit_length()
    return e if x >= TWO**e else e - 1


def round_magnitude(x, element, rounding="nearest_even", dither=None):
    """The code of a magnitude, saturating. `dither` is a fraction in [0, 1)."""
    values = grid(element)
    low = bisect.bisect_right(values, x) - 1
    if low == len(values) - 1:
        return low
    position = (x - values[low]) / (values[low + 1] - values[low])
    if rounding == "truncate":
        return low
    if rounding == "stochastic":
        return low + (position + dither >= 1)
    if 2 * position != 1:
        return low + (2 * position > 1)
    return low + {"nearest_even": low % 2, "nearest_away": 1, "nearest_toward_zero": 0}[rounding]


def signed_code(negative, code, element):
    if element in INTEGERS:
        return (-code if negative else code) % 2 ** width(element)
    keep = negative and (code or not element.endswith("fnuz"))
    return code + 2 ** (width(element) - 1) * bool(keep)


@functools.cache
def value(code, element):
    """What a code stands for, as a Python float, which holds it exactly."""
    if element == "e8m0":
        return math.nan if code == 255 else 2.0 ** (code - 127)
    half = 256 if element == "e5m3" else 2 ** (width(element) - 1)
    if element in INTEGERS:
        return (code - 2 * half * (code >= half)) / (half / 2)
    sign, code = divmod(code, half)
    if element.endswith("fnuz") and (sign, code) == (1, 0):
        return math.nan
    special = math.inf if (element, code) == ("e5m2", 124) else math.nan
    return (-1.0) ** sign * (float(grid(element)[code]) if code < len(grid(element)) else special)


def float32(x, up=False):
    """A positive fraction rounded to float32's grid."""
    step = TWO ** (max(log2(x), -126) - 23)
    return (math.ceil(x / step) if up else round(x / step)) * step


def exponent_code(largest, element, rule):
    if largest == 0:
        return 0
    top = grid(element)[-1]
    e = log2(largest)
    if rule == "rceil":
        e = log2(largest / top)
        return min(max(e + (largest / top > TWO**e) + 127, 0), 254)
    if rule == "ceil":
        e += largest > TWO**e
    if rule == "even":
        m = INTEGERS[element] - 2 if element in INTEGERS else LAYOUTS[element][1]
        step = TWO ** (e - m)
        e = log2(math.floor(largest / step + Fraction(1, 2)) * step)
    return min(max(e - log2(top) + 127, 0), 254)


def tensor_scale(values, spec, rule, headroom):
    element, _, scale, _ = spec
    largest = max((Fraction(abs(v)) for v in values if math.isfinite(v)), default=0)
    ceiling = grid(scale)[-1] if scale else 1
    if rule == "four_over_six":
        ceiling = TWO ** log2(ceiling)
    g = largest / (grid(element)[-1] * headroom * ceiling)
    return float32(g, up=g < TWO**-126) if g else Fraction(1)


def quantize_block(values, spec, rule, rounding, g, headroom):
    """The element codes and the scale code of one block."""
    element, _, scale, _ = spec
    if not all(map(math.isfinite, values)):
        return ([0] * len(values), NAN_CODES[scale]) if scale else ([NAN_CODES[element]], None)
    magnitudes = [Fraction(abs(v)) for v in values]

    def attempt(code):
        unit = g * (Fraction(value(code, scale)) if scale else 1)
        codes = [round_magnitude(x / unit, element, rounding) if unit else 0 for x in magnitudes]
        if scale == "e8m0":
            finite = bisect.bisect_left(grid(element), TWO**128 / unit) - 1
            codes = [min(c, finite) for c in codes]
        pairs = zip(magnitudes, codes, strict=True)
        searching = len(candidates) > 1
        error = searching and sum((x - grid(element)[c] * unit) ** 2 for x, c in pairs)
        return error, codes, code

    largest = max(magnitudes)
    if scale is None:
        candidates = [None]
    elif scale == "e8m0":
        candidates = [exponent_code(largest, element, rule)]
    else:
        ratio = largest / (grid(element)[-1] * headroom * g)
        shares = [1, Fraction(3, 2)] if rule == "four_over_six" else [1]
        candidates = [round_magnitude(ratio * share, scale) for share in shares]
    if rule == "search":
        offsets = [0, -1, 1] if scale == "e8m0" else [0, -2, -1, 1, 2, 3, 4, 5, 6]
        candidates = [min(max(candidates[0] + i, 0), NAN_CODES[scale] - 1) for i in offsets]
    _, codes, code = min(map(attempt, candidates), key=lambda attempt: attempt[0])
    signs = (math.copysign(1, v) < 0 for v in values)
    return [signed_code(s, c, element) for s, c in zip(signs, codes, strict=True)], code


def block_sides(shape, block, axis):
    sides = [1] * len(shape)
    if isinstance(block, tuple):
        sides[-2:] = block
    elif block:
        sides[axis] = block
    return sides


def block_slices(shape, block, axis):
    """Each block's index among the scales, and its slices of the tensor."""
    sides = block_sides(shape, block, axis)
    counts = [-(-n // side) for n, side in zip(shape, sides, strict=True)]
    return counts, [
        (index, tuple(slice(i * s, (i + 1) * s) for i, s in zip(index, sides, strict=True)))
        for index in itertools.product(*map(range, counts))
    ]


def quantize(
    x, spec, axis=-1, rule=None, rounding="nearest_even", g=None, per_row=False, headroom=1
):
    """Codes, scale codes and tensor scale of an array."""
    spec = FORMATS.get(spec, spec)
    with np.errstate(invalid="ignore"):
        x = np.asarray(x).astype(np.float64)
    if g is None and spec[3]:

        def of(values):
            return [float(tensor_scale(values.ravel().tolist(), spec, rule, headroom))]

        g = np.apply_along_axis(of, axis, x) if per_row else of(x)[0]
    everywhere = np.broadcast_to(1.0 if g is None else g, x.shape)
    counts, blocks = block_slices(x.shape, spec[1], axis)
    codes, scales = np.zeros(x.shape, np.uint8), np.zeros(counts, np.uint8)
    for index, where in blocks:
        unit = Fraction(float(everywhere[where].flat[0]))
        block, scale = quantize_block(
            x[where].ravel().tolist(), spec, rule, rounding, unit, headroom
        )
        codes[where], scales[index] = np.reshape(block, x[where].shape), scale or 0
    return codes, scales if spec[2] else None, None if g is None else np.asarray(g, np.float32)


def exact_values(codes, scales, spec, axis=-1):
    """Elements times block scales, in float64, which holds them exactly."""
    element, block, scale, _ = FORMATS.get(spec, spec)
    out = values_of(codes, element)
    if scale:
        sides = block_sides(out.shape, block, axis)
        owners = (np.arange(n) // side for n, side in zip(out.shape, sides, strict=True))
        with np.errstate(invalid="ignore"):
            out *= values_of(scales, scale)[np.ix_(*owners)]
    return out


def values_of(codes, element):
    distinct, where = np.unique(np.asarray(codes), return_inverse=True)
    return np.array([value(code, element) for code in distinct.tolist()], float)[where]


def dequantize(codes, scales, g, spec, axis=-1, dtype=np.float32, limit=None):
    """The decoded array. `limit` is the largest finite `dtype`."""
    out = exact_values(codes, scales, spec, axis)
    with np.errstate(over="ignore", invalid="ignore"):
        if g is not None:
            out = saturate(out * g.astype(np.float64), float(np.finfo(np.float32).max))
        out = out.astype(np.float32)
        out = out if limit is None else saturate(out, np.float32(limit))
        return np.where(np.isnan(out), np.float32("nan"), out).astype(dtype)


def saturate(x, limit):
    return np.where(np.isfinite(x), np.clip(x, -limit, limit), x)
