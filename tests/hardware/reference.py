"""One output of a matrix unit, in fractions. It imports nothing from mxjax.

The parameters are kept in a table of their own, under short symbols, so that a slip in the
product's data cannot hide here.
"""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

from tests.reference import LAYOUTS, TWO, log2, value

RZ, RD, RNE = math.trunc, math.floor, round

NVIDIA = {
    "L": 32, "G": 1, "dealt": False, "rule": "max", "F1": None, "m1": RZ, "F3": None, "m2": RZ,
    "mc": RZ, "mo": RZ, "drop": None, "Fn": None, "Pinf": False, "nan": 0x7FFFFFFF, "Emin": -133,
    "unsigned": False, "half": False, "ovfl": False, "operand_nan": None, "c_nan": False,
}  # fmt: skip
AMD = NVIDIA | {
    "L": 16, "G": 8, "F1": 13, "F2": 24, "m2": RD, "F3": 32, "Fc": 24, "mc": RD, "drop": 25,
    "Fn": 31, "Fo": 23, "mo": RNE, "nan": 0xFFC00000, "Emin": -999,
}  # fmt: skip
F8F6F4 = NVIDIA | {"F2": 25, "Fc": 25, "Fo": 23}
MXF4 = F8F6F4 | {"L": 64, "G": 16, "rule": "scale", "Emin": -139, "F2": 35, "Fc": 35}
GFX1250 = AMD | {"L": 64, "G": 16, "m1": RD, "F3": 31, "Fn": None}
CDNA = AMD | {"L": 8, "F1": 24, "drop": None, "Pinf": True}
SIXTEEN_BITS = {
    "volta": NVIDIA | {"L": 4, "Emin": -131, "F2": 23, "Fc": 23, "Fo": 23},
    **dict.fromkeys(["ampere", "ada"], F8F6F4 | {"L": 8, "Emin": -132, "F2": 24, "Fc": 24}),
    **dict.fromkeys(["hopper", "blackwell"], F8F6F4 | {"L": 16}),
    **dict.fromkeys(["gfx942", "gfx950"], CDNA),
}
SIXTEEN_BITS |= {
    f"{name}_f16": p | {"half": True, "Fo": 10, "mo": RNE, "Emin": p["Emin"] + 112}
    for name, p in SIXTEEN_BITS.items()
    if p is not CDNA
}
# The type that holds each wide element, and its least exponent.
WIDE = {"float16": (np.float16, -14), "bfloat16": (ml_dtypes.bfloat16, -126), "tf32": ("f4", -126)}
UNITS = {
    "ada": NVIDIA | {"L": 16, "Emin": -132, "F2": 13, "Fc": 13, "Fo": 13},
    "hopper": NVIDIA | {"F2": 13, "Fc": 13, "Fo": 13},
    "blackwell_f8f6f4": F8F6F4,
    "blackwell_mxf4": MXF4 | {"unsigned": True},
    "gfx942": AMD | {"dealt": True, "F1": 24, "Pinf": True},
    "gfx950": AMD,
    "gfx950_f6f4": AMD | {"L": 32},
    "gfx1250": GFX1250,
    "gfx1250_f16": GFX1250 | {"Fo": 10, "half": True, "operand_nan": 0xFFC7A000, "c_nan": True},
}


def parameters(device, a, b):
    """Those of the unit that a device uses for operands of these specifications."""
    if a[0] in WIDE and (p := SIXTEEN_BITS.get(device)):
        return p | {"L": p["L"] // 2, "G": min(p["G"], 4)} if a[0] == "tf32" else p
    if device == "blackwell":
        device = "blackwell_mxf4" if a[0] == b[0] == "e2m1" else "blackwell_f8f6f4"
    if device == "gfx950" and not {a[0], b[0]} & {"e4m3", "e5m2"}:
        device = "gfx950_f6f4"
    return UNITS.get(device)


def cut(x, exponent, mode):
    return mode(x / TWO**exponent) * TWO**exponent


def lead(x, least=-126):
    return max(log2(abs(x)), least) if x else least


def nominal(number, format):
    """The exponent of a finite float in its format, with subnormals not normalised."""
    e = math.frexp(number)[1] - 1
    return e if format == "e8m0" else max(e if number else -999, 1 - LAYOUTS[format][2])


@np.errstate(invalid="ignore")
def wide_values(codes, element):
    return (codes >> 13 << 13 if element == "tf32" else codes).view(WIDE[element][0]).astype(float)


def factors(codes, scales, spec, unsigned=False):
    """For one row: each number as a float, its nominal exponent, and its scale's exponent."""
    element, block, scale_format, _ = spec
    if element in WIDE:
        values, least = wide_values(codes, element).tolist(), WIDE[element][1]
        return [(x, max(math.frexp(x)[1] - 1, least), 0) for x in values]
    out = []
    for k, code in enumerate(codes):
        x, s, e = value(int(code), element), 1.0, 0
        if block:
            s = value(int(scales[k // block]), scale_format)
            s, e = abs(s) if unsigned else s, nominal(s, scale_format)
        out.append((x * s, nominal(x, element) + e if element in LAYOUTS else None, e))
    return out


def step(terms, c, p):
    """`terms` holds each product as a float, its nominal exponent and its scales' exponent."""
    if p["Pinf"]:
        terms = [
            (x * math.inf if x and e + (abs(x) >= 2.0 ** (e + 1)) >= 128 else x, e, s)
            for x, e, s in terms
        ]
    if special := [x for x in [c, *(x for x, _, _ in terms)] if not math.isfinite(x)]:
        return sum(special)
    c, count = Fraction(c), p["L"] // p["G"]
    least, beyond = (-14, 16) if p["half"] else (-126, 128)
    groups = []
    for g in range(count):
        members = terms[g::count] if p["dealt"] else terms[g * p["G"] : (g + 1) * p["G"]]
        if members := [(Fraction(x), e, s) for x, e, s in members if x]:
            top = max(e if p["rule"] == "max" else s for _, e, s in members)
            kept = (x if p["F1"] is None else cut(x, top - p["F1"], p["m1"]) for x, _, _ in members)
            groups.append((sum(kept), top))
    top = max([p["Emin"], *(e for _, e in groups)])
    if p["F3"] is None and c:
        top = max(top, lead(c, least))
    total = sum(cut(x, top - p["F2"], p["m2"]) for x, _ in groups)
    if p["F3"] is not None:
        top = max(top, lead(c, least))
        total = cut(total, top - p["F3"], RD)
    if p["drop"] is None or lead(c, least) >= top - p["drop"]:
        total += cut(c, top - p["Fc"], p["mc"])
    if p["Fn"] is not None:
        total = cut(total, lead(total, least) - p["Fn"], RD)
    return to_float(cut(total, lead(total, least) - p["Fo"], p["mo"]), beyond)


def to_float(x, beyond=128):
    return float(x) if abs(x) < TWO**beyond else math.copysign(math.inf, x)


def to_bits(x, nan):
    return nan if math.isnan(x) else int(np.float32(x).view(np.uint32))


def dot(row, column, c, p):
    """The result's bits under the parameters `p`, or ideally if they are `None`."""
    nan, c = int(np.float32(c).view(np.uint32)) | 0x400000, float(c)
    if p is None:
        numbers = [c, *(x[0] * y[0] for x, y in zip(row, column, strict=True))]
        return to_bits(float32(*numbers), 0x7FC00000)
    terms = [(x * y, e + f, s + t) for (x, e, s), (y, f, t) in zip(row, column, strict=True)]
    nan = nan if p["c_nan"] else p["nan"]
    if p["half"] and math.isfinite(c):
        c = to_float(cut(Fraction(c), lead(Fraction(c), -14) - 10, RNE), 16)
    for start in range(0, len(terms), p["L"]):
        part = slice(start, start + p["L"])
        if math.isnan(step(terms[part], 0.0 if math.isnan(c) else c, p) if p["c_nan"] else c):
            nan = p["nan"]
        if p["operand_nan"] and any(math.isnan(x[0]) for x in row[part] + column[part]):
            nan = p["operand_nan"]
        c = step(terms[part], c, p)
        if p["ovfl"] and not math.isfinite(c):
            most = float(np.finfo(np.float16 if p["half"] else np.float32).max)
            c = 0.0 if math.isnan(c) else math.copysign(most, c)
    return to_bits(c, nan & 0xFFFFE000 if p["half"] else nan)


def float32(*terms):
    """The sum of floats, rounded once."""
    if special := [x for x in terms if not math.isfinite(x)]:
        return sum(special)
    total = sum(map(Fraction, terms))
    return math.copysign(to_float(cut(total, lead(total) - 23, RNE)), total)


def kernel_dot(row, column, c, p, promote_every=None, split_k=1, scales=None):
    """`scales` has, for each k, the two that are applied at promotion."""

    def on_unit(k, count, start):
        bits = dot(row[k : k + count], column[k : k + count], start, p)
        return float(np.uint32(bits).view(np.float32))

    size, total = promote_every or p["L"], 0.0
    length = size * math.ceil(math.ceil(len(row) / size) / split_k)
    for first in range(0, len(row), length):
        own = 0.0 if first else float(c)
        if promote_every:
            for k in range(first, min(first + length, len(row)), size):
                scale = float32(math.prod(scales[k])) if scales else 1.0
                own = float32(own, scale * on_unit(k, size, 0.0))
        else:
            own = on_unit(first, length, own)
        total = float32(total, own)
    return to_bits(total + 0.0, p["nan"])


def matmul(a, a_spec, b, b_spec, c, p, dot=dot):
    """`a` and `b` are pairs of codes and scales, both with K last."""

    def rows(codes, scales, spec):
        scales = [None] * len(codes) if scales is None else scales
        unsigned = bool(p and p["unsigned"])
        return [factors(*row, spec, unsigned) for row in zip(codes, scales, strict=True)]

    columns = rows(*b, b_spec)
    bits = [
        [dot(row, column, start, p) for column, start in zip(columns, starts, strict=True)]
        for row, starts in zip(rows(*a, a_spec), c, strict=True)
    ]
    return np.array(bits, np.uint32).view(np.float32)
