"""Random matmuls that aim at what adders get wrong."""

from typing import NamedTuple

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


def random_rows(rng, spec, rows, k, style):
    element, block, scale, _ = spec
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
        a = mx.MXArray.from_codes(*self.a, as_format(self.a_spec))
        return a, mx.MXArray.from_codes(*transposed, as_format(self.b_spec), axis=0), self.c

    def expected(self, parameters):
        return reference.matmul(*self, parameters)


def random_case(rng, a_spec, b_spec, style, shape=(6, 150, 5)):
    m, k, n = shape
    a, b = random_rows(rng, a_spec, m, k, style), random_rows(rng, b_spec, n, k, style)
    if style == "cancelling" and not a_spec[0].endswith("fnuz"):
        pairs = 2 * np.flatnonzero(rng.random(k // 2) < 0.9)
        a[0][:, pairs + 1] = a[0][:, pairs] ^ 2 ** (formats.width(a_spec[0]) - 1)
        b[0][:, pairs + 1] = b[0][:, pairs]
    with np.errstate(all="ignore"):
        product = formats.exact_values(*a, a_spec) @ formats.exact_values(*b, b_spec).T
        near = product * rng.standard_normal((m, n)) * 2.0 ** rng.integers(-40, 41, (m, n))
        odd = rng.choice([-0.0, 1e-41, -3e38, np.inf, -np.inf, np.nan], (m, n))
        choices = [0 * near, 0 * near, near, near, near, -product, odd]
        c = np.choose(rng.integers(3 if style == "coarse" else 7, size=(m, n)), choices)
        return Case(a, a_spec, b, b_spec, c.astype(np.float32))
