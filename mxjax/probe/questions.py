"""The rows to put to a matrix unit.

A *targeted* row has a few terms, and so depends on few parameters. A large term, or two that
cancel, sets the exponent; what is left of the small ones shows where and how bits are cut. The
other rows are dense, or hold special values.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mxjax._src.formats import Element
from mxjax._src.formats.element import E8M0, TF32
from mxjax._src.units.model import Input, Model
from mxjax.probe.rows import BARE_TF32, Form, Rows, values

WIDEST_GAP = 54
# -0, both infinities, NaNs with payloads, subnormals and the largest number.
ODD_ACCUMULATORS = (
    1 << 31,
    0x7F800000,
    0xFF800000,
    0x7FC12345,
    0xFF800001,
    1,
    0x807FFFFF,
    0x7F7FFFFF,
)


class Probe(NamedTuple):
    """A kind of targeted row. Its terms are products and, under the name `c`, the accumulator.

    Attributes:
        products: Each is `"large"`; `"cancel"`, the first product negated; `"small"`, some binades
            below; `"beside"`, about as small; `"other"`, about as small as some width allows; or
            `"tie"`, half a unit in the result's last place.
        c: One of those, or `"zero"`.
        underflow: Whether the large term is to be about float32's smallest, where scales allow.
    """

    products: tuple[str, ...]
    c: str = "zero"
    underflow: bool = False


PROBES = (
    Probe(("large", "cancel", "small")),  # Steps, groups, and the widths and cuts of both.
    Probe(("large", "cancel", "small")),
    Probe(("large", "cancel", "small", "beside")),  # Whether small terms are added before a cut.
    Probe(("large", "cancel", "small", "beside", "beside")),
    Probe(("large", "cancel", "small", *["beside"] * 9)),
    Probe(("large", "cancel"), "small"),  # The accumulator's width and cut, and when it is dropped.
    Probe(("large", "cancel", "small"), "beside"),
    Probe(("large", "small"), "cancel"),
    Probe(("large", "small")),  # The result's width and cut.
    Probe(("large",), "small"),
    Probe(("small",), "large"),  # Whether the accumulator joins early or late.
    Probe(("small", "beside"), "large"),
    Probe(("tie", "small"), "large"),  # Which bits below the result can break a tie.
    Probe(("tie", "small"), "large"),
    Probe(("tie", "small"), "large"),
    Probe(("large", "tie", "small")),
    Probe(("large", "tie"), "small"),
    Probe(("large", "cancel", "other", "small")),  # What an early cut leaves for a later one.
    Probe(("large", "cancel", "other", "small")),
    Probe(("large", "cancel", "other"), "small"),
    Probe(("other", "small"), "large"),
    *[Probe(("large", "small"), underflow=True)] * 3,  # A floor under the exponent.
    Probe((), "large", underflow=True),
    Probe((), "large"),
)


def draw(form: Form, count: int, rng: np.random.Generator, near: Model) -> Rows:
    """`count` rows in random order. Half the targeted ones aim at the widths of `near`."""
    if form.a.element == TF32:
        bare = draw(Form(Input(BARE_TF32), Input(BARE_TF32), form.k), count, rng, near)
        low = rng.integers(1 << TF32.ignored_bits, size=(2, *bare.a.shape), dtype=np.uint32)
        a, b = (np.stack([bare.a, bare.b]) << TF32.ignored_bits) | low
        return dataclasses.replace(bare, form=form, a=a, b=b)
    share = -(-count // (len(PROBES) + 6))
    parts = [_targeted(form, probe, share, rng, near) for probe in PROBES]
    parts += [_dense(form, 5 * share, rng), _special(form, share, rng)]
    rows = Rows.join(parts)
    with np.errstate(all="ignore"):
        rows.c[:] = rows.c.astype(near.result_format)
    return rows[rng.permutation(len(rows))[:count]]


def _targeted(form: Form, probe: Probe, n: int, rng: np.random.Generator, near: Model) -> Rows:
    def either(share: float, x: np.ndarray | int, y: np.ndarray | int) -> np.ndarray:
        return np.where(rng.random(n) < share, x, y)

    def about(x: np.ndarray | int, spread: int) -> np.ndarray:
        return x + rng.integers(-spread, spread + 1, n)

    widths = [v for key, v in near.parameters.items() if key.endswith(("_bits", "_beyond")) and v]
    widths = [width for width in widths if width < 40]
    aimed = about(rng.choice(widths, n) + 1, 2)
    gap = either(0.5, aimed, rng.permutation(n) % WIDEST_GAP)
    tie = either(0.8, near.result_bits + 1, rng.integers(2, 26, n))
    if "tie" in probe.products:
        gap = np.where(gap > tie, gap, tie + rng.integers(1, 17, n))
    gaps: dict[str, Callable[[], np.ndarray]] = {
        "large": lambda: np.zeros(n, int),
        "cancel": lambda: np.zeros(n, int),
        "small": lambda: gap,
        "other": lambda: about(rng.choice(widths, n), 1),
        "beside": lambda: about(gap, 2),
        "tie": lambda: tie + either(0.5, 0, 1),
    }
    plain = rng.random(n) < (0.85 if {"tie", "other"} & {*probe.products} else 0.4)  # Powers of 2.
    top = _top_exponents(form, n, rng)
    if near.result_format == "float16":
        top = rng.integers(*((-26, -13) if probe.underflow else (6, 17)), n)
    elif probe.underflow and not probe.products:
        top, plain = rng.integers(-149, -100, n), np.zeros(n, bool)
    elif probe.underflow and _spans_float32(form):
        top = either(0.4, -150, rng.integers(-149, -140, n))
        gap = top - rng.integers(-182, -150, n)
        plain |= rng.random(n) < 0.8

    # Terms lie at all distances from the first: in its group, its block, its step, or beyond.
    first = rng.integers(form.k, size=n)
    places = [first]
    for kind in probe.products[1:]:
        reach = 1 << rng.integers(1, (form.k - 1).bit_length() + 1, n)
        start = either(0.5, places[-1], first)
        reach = either(0.7, 2, reach) if kind == "cancel" else reach
        places.append((start ^ rng.integers(reach // 2, reach)) % form.k)
    exponents = [top - gaps[kind]() for kind in probe.products]
    rows = _with_products(form, list(zip(places, exponents, strict=False)), plain, rng)
    at = np.arange(n)
    if "cancel" in probe.products:
        rows.a[at, places[1]] = _negated(rows.a[at, first], form.a.element)
        rows.b[at, places[1]] = rows.b[at, first]
    with np.errstate(over="ignore"):
        if probe.c == "cancel":
            rows.c[:] = -_products(rows)[at, first]
        elif probe.c != "zero":
            fraction = either(0.5, rng.integers(1 << 23, size=n), 1 << rng.integers(23, size=n))
            fraction = np.where(plain, either(0.8, 0, either(0.5, 1, (1 << 23) - 1)), fraction)
            significand = rng.choice([-1, 1], n) * (1 + fraction / 2**23)
            rows.c[:] = np.ldexp(significand, np.minimum(top - gaps[probe.c](), 127))
    return rows


def _spans_float32(form: Form) -> bool:
    return any(side.scale == E8M0 or side.element.exponent_bits == 8 for side in (form.a, form.b))


def _top_exponents(form: Form, n: int, rng: np.random.Generator) -> np.ndarray:
    """High enough to leave room for gaps; where formats allow, also near both ends of float32."""
    sides = form.a, form.b
    if not _spans_float32(form):
        highest = sum(x.element.emax + (x.scale.emax if x.scale else 0) for x in sides)
        return highest - rng.choice([1, 1, 2, 3, 12], n)
    levels = rng.integers(-20, 20, n), rng.integers(-165, -100, n), rng.integers(124, 131, n)
    return np.choose(rng.choice(3, n, p=[0.8, 0.16, 0.04]), levels)


def _blank(form: Form, n: int) -> Rows:
    sides = form.a, form.b
    a, b = (np.zeros((n, form.k), np.min_scalar_type((1 << x.element.bits) - 1)) for x in sides)
    scale_a, scale_b = (np.zeros((n, form.blocks(side)), np.uint8) for side in sides)
    return Rows(form, a, b, np.zeros(n, np.float32), scale_a, scale_b, np.zeros(n, np.uint32))


def _with_products(
    form: Form,
    terms: list[tuple[np.ndarray, np.ndarray]],
    plain: np.ndarray,
    rng: np.random.Generator,
) -> Rows:
    """Rows with a product at each place, as near to each exponent as the formats can come."""
    n, (a, b, k) = len(plain), form
    rows, at = _blank(form, n), np.arange(n)
    block = max(a.block or 0, b.block or 0) or k
    # A block's scales put its largest product near the top of the elements' range.
    wanted = np.full((n, k // block), -999)
    for place, exponent in terms:
        np.maximum.at(wanted, (at, place // block), exponent)
    wanted = np.where(wanted == -999, 0, wanted) - a.element.emax - b.element.emax
    wanted += rng.integers(3, size=(n, 1))
    scaled = [(x, s) for x, s in ((a, rows.scale_a), (b, rows.scale_b)) if x.scale and x.block]
    scaled.sort(key=lambda pair: pair[0].scale == E8M0)  # The wider scale takes up the rest.
    shift = np.zeros_like(wanted)
    for i, (side, scales) in enumerate(scaled):
        assert side.scale and side.block
        share = (wanted - shift) // (len(scaled) - i)
        share = share.clip(side.scale.emin - (side.scale == E8M0), side.scale.emax)
        shift += share
        codes = share + 127 if side.scale == E8M0 else _code(side.scale, share, plain[:, None], rng)
        scales[:] = codes.repeat(block // side.block, 1)

    for place, exponent in terms:
        left = exponent - shift[at, place // block]
        # Factors are normal where they can be, and else subnormal or the smallest there are.
        low = np.maximum(a.element.emin, left - b.element.emax).clip(max=a.element.emax)
        high = np.minimum(a.element.emax, left - b.element.emin)
        lowest = a.element.emin - a.element.mantissa_bits
        own = rng.integers(np.minimum(low, high), high + 1).clip(lowest)
        code = _code(a.element, own, plain, rng)
        rows.a[at, place] = np.where(rng.random(n) < 0.5, code, _negated(code, a.element))
        rows.b[at, place] = _code(b.element, left - own, plain, rng)
    return rows


def _code(
    element: Element, exponent: np.ndarray, plain: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Codes of positive values with these exponents, within the element's range."""
    wanted = np.ldexp(1 + rng.random(exponent.shape) * ~plain, exponent)
    positive = values(element)[: element.max_code + 1]
    return (np.searchsorted(positive, wanted, "right") - 1).clip(1)


def _negated(codes: np.ndarray, element: Element) -> np.ndarray:
    if element.twos_complement:
        return -codes.astype(int) % (1 << element.bits)
    return codes ^ 1 << element.bits - 1


def _products(rows: Rows) -> np.ndarray:
    def numbers(codes: np.ndarray, scales: np.ndarray, side: Input) -> np.ndarray:
        if side.scale is None or side.block is None:
            return values(side.element)[codes]
        factors = np.exp2(scales - 127.0) if side.scale == E8M0 else values(side.scale)[scales]
        return values(side.element)[codes] * factors.repeat(side.block, 1)

    return numbers(rows.a, rows.scale_a, rows.form.a) * numbers(rows.b, rows.scale_b, rows.form.b)


def _dense(form: Form, n: int, rng: np.random.Generator, mild: bool = False) -> Rows:
    """Random finite codes and scales, with `c` within 2^40 of the sum, or cancelling it."""
    rows = _blank(form, n)
    for side, codes, scales in ((form.a, rows.a, rows.scale_a), (form.b, rows.b, rows.scale_b)):
        codes[:] = _random_codes(side.element, codes.shape, rng, mild)
        codes *= rng.random(codes.shape) < rng.choice([0.2, 0.5, 1, 1], (n, 1))
        if side.scale == E8M0:
            centre = rng.choice([127] if mild else [127] * 6 + [58, 186], (n, 1))
            spread = rng.choice([1] if mild else [0, 2, 12, 27], (n, 1))
            scales[:] = centre + rng.integers(-spread, spread + 1, scales.shape)
        elif side.scale:
            scales[:] = rng.choice(np.flatnonzero(np.isfinite(values(side.scale))), scales.shape)
    total = _products(rows).sum(1)
    near = np.ldexp(
        total * rng.standard_normal(n), rng.integers(-40, 41, n) >> rng.integers(4, size=n)
    )
    with np.errstate(over="ignore"):
        rows.c[:] = np.choose(rng.integers(5, size=n), [0, -total, near, near, near]).clip(
            -3e38, 3e38
        )
    return rows


def _random_codes(
    element: Element, shape: tuple[int, ...], rng: np.random.Generator, mild: bool
) -> np.ndarray:
    """Wide codes lie in a window for each row, or few of their products would count."""
    if element.bits <= 8:
        sizes = np.abs(values(element))
        return rng.choice(np.flatnonzero(sizes <= (4 if mild else element.max)), shape)
    centres = [0] if mild else [0] * 6 + [element.emin // 2 - 4, element.emax // 2 - 2]
    centre, spread = (rng.choice(x, (shape[0], 1)) for x in (centres, [0, 2, 6, 14]))
    codes = _code(element, centre + rng.integers(-spread, 2, shape), np.zeros(shape, bool), rng)
    return np.where(rng.random(shape) < 0.5, codes, _negated(codes, element))


def _special(form: Form, n: int, rng: np.random.Generator) -> Rows:
    """Moderate or zero products, with a few NaNs, infinities, negative zeros and subnormals."""
    rows, at = _dense(form, n, rng, mild=True), np.arange(n)
    empty = rng.random(n) < 0.4
    for side, codes, scales in ((form.a, rows.a, rows.scale_a), (form.b, rows.b, rows.scale_b)):
        codes[empty] = rng.choice(np.flatnonzero(values(side.element) == 0), (empty.sum(), 1))
        odd = np.flatnonzero(~np.isfinite(values(side.element)))
        if side.element.bits > 8:  # Its many NaNs would crowd out the infinities.
            odd = np.append(odd, odd[np.isinf(values(side.element)[odd])].repeat(len(odd) // 2))
        for _ in range(2 * bool(len(odd))):
            some = at[rng.random(n) < 0.15]
            codes[some, rng.integers(form.k, size=len(some))] = rng.choice(odd, len(some))
        if side.scale:
            some = at[rng.random(n) < 0.1]
            extremes = rng.choice([0, side.scale.nan_code or 0], len(some))
            scales[some, rng.integers(scales.shape[1], size=len(some))] = extremes
    some = at[rng.random(n) < 0.6]
    rows.c.view(np.uint32)[some] = rng.choice(ODD_ACCUMULATORS, len(some))
    return rows
