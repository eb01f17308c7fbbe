"""Random matmuls that aim at what adders get wrong."""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np

import mxjax as mx
from tests import reference as formats
from tests.hardware import reference
from tests.support import as_format

ELEMENTS = ["e4m3", "e5m2", "e2m3", "e3m2", "e2m1"]
STYLES = ["any", "finite", "near", "sparse", "cancelling", "tiny", "huge", "coarse"]


def scaled(element, block=32, scale="e8m0"):
    return element, block, scale, False


def unscaled(element):
    return element, None, None, False


def wide_rows(rng, element, rows, k, style):
    dtype = np.dtype(reference.WIDE[element][0])
    info, bits = ml_dtypes.finfo(dtype), f"u{dtype.itemsize}"
    low, high = {
        "any": (info.minexp - 10, info.maxexp - 2),
        "finite": (info.minexp // 3, info.maxexp // 3),
        "tiny": (info.minexp // 2 - 14, info.minexp // 2),
        "huge": (info.maxexp // 2 - 4, info.maxexp // 2),
    }.get(style, (-2, 2))
    x = np.ldexp(rng.uniform(-2, 2, (rows, k)), rng.integers(low, high + 1, (rows, k)))
    x = np.round(x) if style == "coarse" else x
    if style in ("any", "sparse", "tiny", "huge"):
        x *= rng.random((rows, k)) < (rng.choice([0.1, 0.5]) if style != "any" else 0.15)
    if style == "any":
        x[:2, rng.integers(k)] = rng.choice([np.nan, np.inf, -np.inf], 2)[:rows]
    if style == "sparse":  # Subnormals, whose products with large values count.
        x[0], x[-1] = x[0] * 2.0 ** (info.minexp - 2), x[-1] * 2.0 ** (info.maxexp - 4)
    return x.astype(dtype).view(bits)


def width(element):
    wide = reference.WIDE.get(element)
    return 8 * np.dtype(wide[0]).itemsize if wide else formats.width(element)


def exact_values(codes, scales, spec):
    if spec[0] in reference.WIDE:
        return reference.wide_values(codes, spec[0])
    return formats.exact_values(codes, scales, spec)


def random_rows(rng, spec, rows, k, style):
    element, block, scale, _ = spec
    if element in reference.WIDE:
        return wide_rows(rng, element, rows, k, style), None
    count = 2 ** formats.width(element)
    values = np.array([formats.value(code, element) for code in range(count)])
    allowed = np.flatnonzero(np.isfinite(values))
    if style == "coarse":
        allowed = allowed[np.isin(np.abs(values[allowed]), [0, 0.5, 1, 1.5, 3, 2**-4, 16])]
    codes = rng.choice(allowed, (rows, k))
    if style == "any":
        codes = np.where(rng.random((rows, k)) < 0.5 / k, rng.choice(count, (rows, k)), codes)
        special = np.flatnonzero(~np.isfinite(values))
        codes[: len(special), rng.integers(k)] = special[:rows]
    if style in ("sparse", "tiny", "huge"):
        codes *= rng.random((rows, k)) < rng.choice([0.1, 0.5])
    if not block:
        return codes.astype(np.uint8), None
    shape = (rows, -(-k // block))
    if scale == "e8m0":
        ranges = {"any": (0, 256), "finite": (100, 155), "tiny": (45, 60), "huge": (180, 192)}
        scales = rng.integers(*ranges.get(style, (125, 130)), shape)
    else:
        scales = rng.integers(*((0, 256) if style in ("any", "finite") else (0, 80)), shape)
    return codes.astype(np.uint8), scales.astype(np.uint8)


class Case(NamedTuple):
    """`a` and `b` are pairs of codes and scales, both with K last."""

    a: tuple
    a_spec: tuple
    b: tuple
    b_spec: tuple
    c: np.ndarray

    def arguments(self):
        transposed = [None if x is None else x.T for x in self.b]
        return operand(*self.a, self.a_spec, -1), operand(*transposed, self.b_spec, -2), self.c

    def expected(self, parameters, **kernel):
        dot = functools.partial(reference.kernel_dot, **kernel) if kernel else reference.dot
        return reference.matmul(*self, parameters, dot)

    def repeated(self, times):
        """The same results many times over, since only large matmuls try the quick paths."""
        a, b = ([x if x is None else np.tile(x, (times, 1)) for x in t] for t in (self.a, self.b))
        return self._replace(a=a, b=b, c=np.tile(self.c, (times, times)))


def operand(codes, scales, spec, axis):
    if spec[0] in ("float16", "bfloat16"):
        return codes.view(reference.WIDE[spec[0]][0])
    return mx.MXArray.from_codes(codes, scales, as_format(spec), axis)


def random_case(rng, a_spec, b_spec, style, shape=(6, 150, 5)):
    m, k, n = shape
    a, b = random_rows(rng, a_spec, m, k, style), random_rows(rng, b_spec, n, k, style)
    if style == "cancelling" and not a_spec[0].endswith("fnuz"):
        pairs = 2 * np.flatnonzero(rng.random(k // 2) < 0.9)
        a[0][:, pairs + 1] = a[0][:, pairs] ^ 2 ** (width(a_spec[0]) - 1)
        b[0][:, pairs + 1] = b[0][:, pairs]
    with np.errstate(all="ignore"):
        product = exact_values(*a, a_spec) @ exact_values(*b, b_spec).T
        near = product * rng.standard_normal((m, n)) * 2.0 ** rng.integers(-40, 41, (m, n))
        odd = rng.choice([-0.0, 1e-41, -3e38, np.inf, -np.inf, np.nan], (m, n))
        choices = [0 * near, 0 * near, near, near, near, -product, odd]
        c = np.choose(rng.integers(3 if style == "coarse" else 7, size=(m, n)), choices)
        return Case(a, a_spec, b, b_spec, c.astype(np.float32))
