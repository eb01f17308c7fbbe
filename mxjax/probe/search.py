"""Finds the parameters that explain rows of dot products.

The search changes one parameter at a time, to whatever gets the fewest rows wrong. It sticks where
one parameter mimics another. Then the rows that are still wrong gain weight, and it goes on from
the best model that behaves in a new way. All this runs on a small sample, which grows by the rows
that its answers get wrong.

The search takes every NaN for any other. Their patterns are fitted afterwards, in `nans.py`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, get_args

import numpy as np

from mxjax._src.units.model import Cut, Model
from mxjax.probe.rows import Rows

SAMPLE = 384
COUNTEREXAMPLES = 64
ATTEMPTS = 6
PATIENCE = 24  # How often an attempt may stick without getting better.
RETRIES, NEAR_MISS = 2, 0.02  # With so few rows wrong, it starts again on more of them.
STRETCH = 16  # The most values in a row that are taken to behave alike.
GUESSES = 60  # Random models tried each time.

CUTS = get_args(Cut)
WIDTHS = range(46, 0, -1)
# Each list starts with the value that cuts least. That wins a tie, because it hides no other.
RANGES: dict[str, Sequence[Any]] = {
    "sum_bits": WIDTHS,
    "sum_rounding": CUTS,
    "result_bits": range(23, 0, -1),
    "result_rounding": CUTS,
    "c_bits": WIDTHS,
    "c_rounding": CUTS,
    "group_bits": [None, *WIDTHS],
    "group_rounding": CUTS,
    "group_exponent": ("largest", "scales"),
    "late_sum_bits": [*WIDTHS, None],
    "c_dropped_beyond": [None, *range(52, 0, -1)],
    "normalized_bits": [None, *range(52, 0, -1)],
    "min_exponent": [None, *range(-165, -99)],
    "products_overflow": (False, True),
    "signed_scales": (True, False),
}
FLOAT16: dict[str, Sequence[Any]] = {
    "result_bits": range(10, 0, -1),
    "min_exponent": [None, *range(-40, -9)],
}
NAN_KEYS = ("nan_bits", "operand_nan_bits", "keeps_c_nan")
STRUCTURE = ("products_per_step", "products_per_group", "interleaved_groups")

Ranges = dict[str, Sequence[Any]]
Point = dict[str, Any]  # A value from each range.


def ranges_for(sets: Sequence[Rows], result_format: str) -> Ranges:
    """The values worth trying. The parameters in `STRUCTURE` count as one."""
    depth = min(max(rows.form.k for rows in sets), 128)
    sizes = [1 << n for n in range((depth - 1).bit_length() + 1)]
    structures = [
        (step, group, dealt)
        for step, group, dealt in itertools.product(sizes[::-1], sizes, (False, True))
        if group <= step and (1 < group < step or not dealt)
    ]
    return {"structure": structures, **RANGES, **(FLOAT16 if result_format == "float16" else {})}


def as_point(model: Model) -> Point:
    """The parameters of a model."""
    structure = tuple(getattr(model, key) for key in STRUCTURE)
    keys = (*RANGES, *NAN_KEYS, "result_format")
    return {"structure": structure} | {key: getattr(model, key) for key in keys}


def as_model(point: Point) -> Model:
    """Undoes `as_point`. The model has no inputs yet."""
    fields = point | dict(zip(STRUCTURE, point["structure"], strict=True))
    del fields["structure"]
    joins: Any = "early" if point["late_sum_bits"] is None else "late"
    return Model(name="fitted", inputs=frozenset(), c_joins=joins, **fields)


def wrong(point: Point, rows: Rows) -> np.ndarray:
    """The rows that these parameters get wrong: all, if their sums would overflow."""
    try:
        return rows.wrong_numbers(as_model(point))
    except ValueError:
        return np.ones(len(rows), bool)


def explains(point: Point, sets: Iterable[Rows]) -> bool:
    """Whether no row is wrong, NaN patterns aside. Most wrong parameters fail on the first few."""
    return not any(wrong(point, part).any() for rows in sets for part in rows.parts)


def fit(sets: Sequence[Rows], starts: Iterable[Point], attempts: int = ATTEMPTS) -> Point:
    """Parameters that explain all rows if any are found, and otherwise the best that were."""
    # Infinities and NaNs are slow and say little, so they join only as counterexamples.
    finite = sets[0][np.flatnonzero(np.isfinite(sets[0].d.view(np.float32)))[:SAMPLE]]
    points = list(starts)
    ranges = ranges_for(sets, points[0]["result_format"])
    sample = {0: finite if len(finite) else sets[0][:SAMPLE]}
    retries = RETRIES if attempts > 1 else 0
    while True:
        point = _solve(ranges, list(sample.values()), points, attempts)
        missed = ((i, rows[wrong(point, rows)]) for i, rows in enumerate(sets))
        index, rows = next(((i, rows) for i, rows in missed if len(rows)), (0, None))
        if rows is None:
            return point
        points = [point]
        if not explains(point, sample.values()):
            if not retries or len(rows) > NEAR_MISS * len(sets[index]):
                return point
            retries, points = retries - 1, [point, *_look_alikes(point)]
        known = [sample[index]] if index in sample else []
        sample[index] = Rows.join([*known, rows[:COUNTEREXAMPLES]])


def _look_alikes(point: Point) -> Iterator[Point]:
    """The same cut, made by another stage."""
    if (late := point["late_sum_bits"]) is None:
        yield point | {"late_sum_bits": point["sum_bits"], "sum_bits": 40}
    else:
        yield point | {"late_sum_bits": None, "sum_bits": late, "sum_rounding": "down"}
    yield point | {"c_bits": point["result_bits"], "c_rounding": point["result_rounding"]}


def _solve(ranges: Ranges, sample: list[Rows], starts: list[Point], attempts: int) -> Point:
    rng, results = np.random.default_rng(0), []
    # The rules for a group's exponent mimic each other too well to be told apart step by step.
    first = min(starts, key=lambda point: sum(wrong(point, rows).sum() for rows in sample))
    rules = sorted(ranges["group_exponent"], key=lambda rule: rule != first["group_exponent"])
    for attempt, rule in zip(range(attempts), itertools.cycle(rules), strict=False):
        limited = ranges | {"group_exponent": [rule]}
        start = first if attempt < 2 else _guess(limited, first, rng)
        results.append(_attempt(limited, sample, start | {"group_exponent": rule}, rng))
        if not results[-1][0]:
            break
    return min(results, key=lambda result: result[0])[1]


def _attempt(
    ranges: Ranges, sample: list[Rows], point: Point, rng: np.random.Generator
) -> tuple[int, Point]:
    """The best parameters reached from `point`, after how many rows they get wrong."""
    weights = np.ones(sum(map(len, sample)))
    tried: dict[tuple[Any, ...], tuple[Point, np.ndarray]] = {}

    def misses(point: Point) -> np.ndarray:
        if (key := tuple(point.values())) not in tried:
            tried[key] = point, np.concatenate([wrong(point, rows) for rows in sample])
        return tried[key][1]

    def cost(point: Point) -> float:
        return weights @ misses(point)

    best, stuck, left, regrouped = point, 0, set(), False
    while cost(best) and stuck < PATIENCE:
        before = cost(point)
        for key, values in ranges.items():
            if not cost(point):
                break
            values = values if stuck % 4 == 1 else _near(point[key], values)
            line = [point | {key: value} for value in values]
            if key != "structure":
                line = list(_distinct(line, misses))
            point = min([*line, point], key=cost)
            if misses(point).sum() < misses(best).sum():
                best, stuck = point, 0
        if cost(point) < before:
            continue
        stuck += 1
        # In sixteenths, sums are exact, and every machine takes the same course.
        weights = np.round(16 * weights**0.8 * np.where(misses(point), 2, 1)) / 16
        left.add(misses(point).tobytes())
        if stuck == PATIENCE // 2 and not regrouped:
            regrouped = True
            point = min(_regroupings(ranges, best), key=lambda p: misses(p).sum(), default=point)
            left.add(misses(point).tobytes())
        elif stuck > 1:
            for _ in range(GUESSES):
                misses(_guess(ranges, best, rng))
            new = (other for other, missed in tried.values() if missed.tobytes() not in left)
            point = min(new, key=cost, default=point)
            left.add(misses(point).tobytes())
    return int(misses(best).sum()), best


def _regroupings(ranges: Ranges, point: Point) -> Iterator[Point]:
    """Every way to group a step, with every likely cut. Neither change may help alone."""
    for structure, bits, cut in itertools.product(ranges["structure"], range(6, 29), CUTS):
        if structure[0] == point["structure"][0]:
            yield point | {"structure": structure, "group_bits": bits, "group_rounding": cut}


def _distinct(line: list[Point], misses: Callable[[Point], np.ndarray]) -> Iterator[Point]:
    """Points along an ordered range, less the stretches whose ends get the same rows wrong."""

    def between(low: int, high: int) -> Iterator[Point]:
        if high - low > 1 and (
            high - low > STRETCH or (misses(line[low]) != misses(line[high])).any()
        ):
            middle = (low + high) // 2
            yield from between(low, middle)
            yield line[middle]
            yield from between(middle, high)

    yield from line[:2]  # The first is often None, and the ends of a short range are unordered.
    if len(line) > 2:
        yield from between(1, len(line) - 1) if len(line) > 4 else line[2:-1]
        yield line[-1]


def _near(own: Any, values: Sequence[Any]) -> Sequence[Any]:
    """A few of the values: both ends, and some at growing distances from `own`."""
    if isinstance(own, tuple):
        return [v for v in values if v[0] == own[0] or v[1:] == own[1:]]
    if len(values) <= 4:
        return values
    near = values[::8] if own is None else [own + s * d for s in (1, 2, 4, 8, 16) for d in (1, -1)]
    return [value for value in values if value in (None, values[0], *near)]


def _guess(ranges: Ranges, old: Point, rng: np.random.Generator) -> Point:
    """A relative of `old`, with its widths dealt out anew and often another structure."""

    def pick(values: Sequence[Any]) -> Any:
        return values[int(rng.integers(len(values)))]

    new = dict(old)
    widths = [old[key] for key in RANGES if key.endswith("_bits") and (old[key] or 99) < 40]
    for key in RANGES:
        values = ranges[key]
        if key.endswith("_bits") and rng.random() < 0.5:
            new[key] = pick(
                [*(width for width in widths if width in values), *values[:1], values[0]]
            )
        elif rng.random() < 0.3:
            new[key] = pick(values) if len(values) <= 4 else values[0]
    if rng.random() < 0.7:
        step = old["structure"][0] * pick([1, 1, 1, 2, 2, 4, 0.5])
        structures = ranges["structure"]
        new["structure"] = pick([s for s in structures if s[0] == step] or structures)
        new["group_bits"] = pick(widths)
        if rng.random() < 0.4:  # What looked like the step's cut may be a group's.
            new |= {"group_bits": old["sum_bits"], "group_rounding": old["sum_rounding"]}
            new["sum_bits"] = pick(WIDTHS[4:24])
    if rng.random() < 0.4:
        new["late_sum_bits"] = None
    return new
