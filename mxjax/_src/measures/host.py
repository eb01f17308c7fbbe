"""`hardware_errors` in NumPy, for products so small that compiling them would take longer."""

import math
from collections.abc import Sequence

import numpy as np

from mxjax._src.formats import Format
from mxjax._src.measures import batches
from mxjax._src.measures.tensors import dots, float64
from mxjax._src.measures.units import HardwareError, hardware_error
from mxjax._src.units.accumulate import accumulate_on_host, plan
from mxjax._src.units.matrices import LONGEST_PIECE, Piece
from mxjax._src.units.model import Input, Model

ROWS = 512  # Of the right operand, multiplied at once.


@np.errstate(over="ignore", invalid="ignore")
def hardware_errors(
    x: np.ndarray, w: np.ndarray, format: Format, models: Sequence[Model]
) -> list[HardwareError]:
    """Compares each model with ideal arithmetic on `x @ w.T`, for finite float32 matrices."""
    a, a_scale = _operand(x, format, np.abs(x).max())
    largest, bands = max(w.max(), -w.min()), []
    for start in range(0, len(w), ROWS):
        rows = w[start : start + ROWS]
        b, b_scale = _operand(rows, format, largest)
        totals = [ideal(a, b), *(_stepwise(a, b, x.shape[1], format, model) for model in models)]
        scaled = (np.array(totals, float) * _alpha(a_scale, b_scale)).astype(np.float32)
        bands.append([dots(float64(x), float64(rows)), *scaled])
    exact, rounded, *results = map(np.hstack, zip(*bands, strict=True))
    pairs = zip(models, results, strict=True)
    return [hardware_error(model, format, found, rounded, exact) for model, found in pairs]


def _operand(rows: np.ndarray, format: Format, largest: np.float32) -> tuple[Piece, float]:
    """Quantised rows, padded to whole steps of any unit, and their tensor scale."""
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % LONGEST_PIECE)])
    found = batches.quantized(padded, format, largest)
    scale = 1.0 if found.tensor_scale is None else float(found.tensor_scale)
    return batches.piece(found, format), scale


def _alpha(a: float, b: float) -> float:
    """The product of two tensor scales, to float32's precision but without its limits."""
    significand, exponent = math.frexp(a * b)
    return math.ldexp(np.float32(significand), exponent)


def _stepwise(a: Piece, b: Piece, length: int, format: Format, model: Model) -> np.ndarray:
    unit, input = model.path(format, format), Input.of(format)
    length += -length % unit.products_per_step
    a, b = (Piece(*(field[:, :length] for field in x)) for x in (a, b))
    start = np.zeros((1, a.values.shape[2], b.values.shape[2]), np.float32)
    return accumulate_on_host(a, b, start, unit, plan(unit, input, input))[0].view(np.float32)


def ideal(a: Piece, b: Piece) -> np.ndarray:
    """The exact `a.T @ b`, rounded once to float32."""
    x, y = (np.ldexp(float64(p.values[0]), np.asarray(p.exponents[0])).T for p in (a, b))
    # Products are exact in float64, so a sum errs by less than this, in whatever order it is made.
    total, bound = dots(x, y), dots(np.abs(x), np.abs(y)) * (x.shape[1] * 2.0**-52)
    doubtful = (total - bound).astype(np.float32) != (total + bound).astype(np.float32)
    for i, j in np.argwhere(doubtful):
        total[i, j] = _sum_to_odd((x[i] * y[j]).tolist())
    return total.astype(np.float32)


def _sum_to_odd(terms: list[float]) -> float:
    """The sum, with its last bit set if it is inexact, so that a later rounding is still right."""
    total = math.fsum(terms)
    if (rest := math.fsum([*terms, -total])) and not np.float64(total).view(np.int64) & 1:
        return math.nextafter(total, math.copysign(math.inf, rest))
    return total
