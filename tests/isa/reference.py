"""AMD's conversions, one element at a time, in fractions. It imports nothing from mxjax."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

from tests.reference import LAYOUTS, TWO, log2, value, width

ELEMENTS = {"fp8": "e4m3", "bf8": "e5m2", "fp6": "e2m3", "bf6": "e3m2", "fp4": "e2m1"}
FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
FRACTION_BITS = {"f32": 23, "f16": 10, "bf16": 7}
SMALLEST_NORMAL = {"f32": 2.0**-126, "f16": 2.0**-14, "bf16": 2.0**-126}


def prng(r):
    return (r << 1) % 2**32 ^ (0xC5 if r >> 31 else 0)


def random_words(seed, count, reading):
    out = []
    while len(out) < count:
        out += [seed] if reading == "words" else [seed % 2**16 << 16, seed >> 16 << 16]
        seed = prng(seed)
    return out[:count]


def narrow(x, source, element, scale, r=None, ovfl=False, flush=False, chip="gfx950"):
    """The code for the float `x` under the E8M0 code `scale`; stochastic if given the word `r`.

    A scale of `None` is the unscaled instruction.
    """
    if scale is None:
        scale, ovfl = 127, ovfl and math.isfinite(x)
    _, m, bias, count = LAYOUTS[element]
    bits = width(element)
    sign, limit = (math.copysign(1, x) < 0) << bits - 1, count - 1 + (bits == 8 and not ovfl)
    if not math.isfinite(x) or scale == 255:
        nan = math.isnan(x) or scale == 255 or (ovfl and chip == "gfx1250")
        return {"e4m3": 0xFF, "e5m2": 0xFE}[element] if bits == 8 and nan else sign | limit
    y = 0 if flush and abs(x) < SMALLEST_NORMAL[source] else Fraction(abs(x)) * TWO ** (127 - scale)
    e = max(log2(y), 1 - bias) if y else 1 - bias
    u, k = y / TWO ** (e - m), FRACTION_BITS[source] - m
    n = round(u) if r is None else math.floor(u * 2**k) + (r >> 32 - k) >> k
    return sign | min(n + (e - 1 + bias << m), limit)


def widen(code, element, scale, target, ovfl=False, flush=False):
    """The result as a NumPy scalar."""
    with np.errstate(all="ignore"):
        v = np.float32(value(code, element) * value(scale, "e8m0"))
        if ovfl and target == "f16" and np.isfinite(v):
            v = np.clip(v, -65504, 65504)
        v = FLOATS[target](-np.float32("nan") if np.isnan(v) else v)
        return (
            FLOATS[target](math.copysign(0, v))
            if flush and abs(float(v)) < SMALLEST_NORMAL[target]
            else v
        )


def join(codes, bits):
    """Codes as one little-endian integer."""
    return sum(code << bits * i for i, code in enumerate(codes))


def as_integer(registers):
    return join([int(word) for word in registers], 32)
