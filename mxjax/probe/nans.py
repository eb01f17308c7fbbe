"""Fits the patterns of NaN results, for an adder that already puts them in the right rows."""

import itertools
from collections.abc import Iterable

import numpy as np

from mxjax.probe.rows import Rows, is_nan
from mxjax.probe.search import NAN_KEYS, Point, as_model

COMMONEST = 4  # One pattern for each of two causes, and two that the accumulators bring.


def rivals(point: Point, sets: Iterable[Rows]) -> list[tuple[int, Point]]:
    """`point` with every likely rule for NaNs, after how many of those rows it gets wrong.

    The best come first, and among equals those that change least.
    """
    nans = [rows[is_nan(rows.d)] for rows in sets]
    seen, counts = np.unique(np.concatenate([rows.d for rows in nans]), return_counts=True)
    commonest = seen[np.argsort(-counts, kind="stable")[:COMMONEST]].tolist()
    own = [point["nan_bits"], point["operand_nan_bits"] or point["nan_bits"]]
    patterns = dict.fromkeys([*own, *commonest, 0x7FFFFFFF, 0xFFC00000])

    # Two patterns that no row has show which rule each row follows, without trying them all.
    stored = -1 << 23 - as_model(point).result.nmant
    free = (bits for bits in itertools.count(0x7FE02000, 0x2000) if bits not in seen)
    invalid, operand = next(free), next(free)
    marked = point | {"nan_bits": invalid, "operand_nan_bits": operand}
    found, scored = np.concatenate([rows.d for rows in nans]), []
    for keeps in (False, True):
        model = as_model(marked | {"keeps_c_nan": keeps})
        causes = np.concatenate([rows.predict(model) if len(rows) else rows.d for rows in nans])
        for first, second in itertools.product(patterns, patterns):
            choices = [np.uint32(first & stored), np.uint32(second & stored)]
            bits = np.select([causes == invalid, causes == operand], choices, causes)
            rule = zip(NAN_KEYS, (first, None if second == first else second, keeps), strict=True)
            scored.append((int((bits != found).sum()), point | dict(rule)))
    return sorted(scored, key=lambda x: (x[0], sum(x[1][key] != point[key] for key in NAN_KEYS)))


def fit(point: Point, sets: Iterable[Rows]) -> Point:
    """`point` with the rule for NaNs that gets the fewest rows wrong."""
    return rivals(point, sets)[0][1]
