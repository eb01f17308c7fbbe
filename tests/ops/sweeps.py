"""`reference.quantize` in NumPy, for inputs of 16 bits. It imports nothing from mxjax.

Every dividend here has at most 11 significant bits, every divisor 32 and every rounding boundary
9. So a float64 quotient lies on a boundary only if the true one does, and never crosses one.
"""

import numpy as np

from tests import reference


def grid(element):
    return np.array(reference.grid(element), float)


def round_magnitudes(x, element, rounding="nearest_even"):
    values = grid(element)
    if rounding == "truncate":
        return np.searchsorted(values, x, "right") - 1
    down, up = (
        np.searchsorted((values[:-1] + values[1:]) / 2, x, side) for side in ("left", "right")
    )
    even = np.where(down % 2, up, down)
    return {"nearest_even": even, "nearest_away": up, "nearest_toward_zero": down}[rounding]


def log2(x):
    return np.frexp(x)[1] - 1


def exponent_codes(largest, element, rule):
    top, e = grid(element)[-1], log2(largest)
    if rule == "ceil":
        e += largest > np.ldexp(1.0, e)
    if rule == "even":
        m = reference.INTEGERS[element] - 2 if element == "int8" else reference.LAYOUTS[element][1]
        e = log2(np.ldexp(np.floor(np.ldexp(largest, m - e) + 0.5), e - m))
    e -= log2(top)
    if rule == "rceil":
        e += largest > np.ldexp(top, e)
    return np.where(largest == 0, 0, np.clip(e + 127, 0, 254))


@np.errstate(all="ignore")
def quantize(x, spec, axis, rule, rounding, g, per_row=False):
    """For a named format, whole blocks or a single short one in each row, and the plain rules."""
    assert (x.itemsize, axis, g) == (2, -1, None)
    element, block, scale, two_levels = spec = reference.FORMATS[spec]
    x = x.astype(np.float64)
    magnitudes = np.where(np.isfinite(x), abs(x), 0)
    if two_levels:
        tops = magnitudes.max(-1, keepdims=True) if per_row else magnitudes.max()
        g = np.vectorize(lambda top: float(reference.tensor_scale([top], spec, rule, 1)))(tops)

    def split(values):
        return values.reshape(*x.shape[:-1], -1, min(block or 1, x.shape[-1]))

    unit, scales = 1.0 if g is None else g[..., None], None
    largest, broken = (
        split(magnitudes).max(-1, keepdims=True),
        ~split(np.isfinite(x)).all(-1, keepdims=True),
    )
    if scale == "e8m0":
        scales = exponent_codes(largest, element, rule)
    elif scale:
        scales = round_magnitudes(largest / (grid(element)[-1] * unit), scale)
    unit = unit * (reference.values_of(scales, scale) if scale else 1)
    codes = round_magnitudes(np.where(unit > 0, split(magnitudes) / unit, 0), element, rounding)
    if scale == "e8m0":
        codes = np.minimum(codes, np.searchsorted(grid(element), 2.0**128 / unit) - 1)
    signed = np.array(
        [[reference.signed_code(s, c, element) for c in range(len(grid(element)))] for s in (0, 1)]
    )
    codes = signed[split(np.signbit(x)).astype(int), codes]
    codes = np.where(broken, 0 if scale else reference.NAN_CODES[element], codes)
    if scale:
        scales = np.where(broken, reference.NAN_CODES[scale], scales)[..., 0].astype(np.uint8)
    return codes.reshape(x.shape).astype(np.uint8), scales, g if g is None else g.astype(np.float32)
