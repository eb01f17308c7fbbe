"""The verdict on a matmul kernel."""

import heapq
import warnings
from collections.abc import Iterator

import numpy as np
from jax.typing import ArrayLike

from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.torch_tensors import from_torch
from mxjax._src.units.devices import HardwareLike
from mxjax.testing import mistakes
from mxjax.testing.bounds import Interval, interval
from mxjax.testing.mistakes import Mistake
from mxjax.testing.problem import Problem
from mxjax.testing.verdict import UNKNOWN, Verdict, error_map

SAMPLE = 16  # Rows and columns on which every mistake is tried.
FINALISTS = 3  # Mistakes that are then tried on all outputs.
LOOSE = 0.1  # Under a bound of this share of the outputs, passing says little.
UNEXPLAINED = 0.1  # The share of the errors that a cause may leave, as reads beyond a buffer do.


def assert_matmul(
    got: ArrayLike,
    a: MXArray | ArrayLike,
    b: MXArray | ArrayLike,
    c: ArrayLike | None = None,
    *,
    hardware: HardwareLike = None,
) -> None:
    """Passes if a right kernel can give `got`. The arguments are those of `explain`.

    Raises:
        AssertionError: With the likely cause, or else with a map of the errors.

    Warns:
        UserWarning: If it passes under a median bound above a tenth of the outputs' size.

    Examples:
        >>> from mxjax import scaled_matmul, testing
        >>> a, b = testing.certain_operands(32, 128, 32, "mxfp4", hardware="gfx950")
        >>> testing.assert_matmul(scaled_matmul(a, b), a, b, hardware="gfx950")
    """
    __tracebackhide__ = True
    verdict = explain(got, a, b, c, hardware=hardware)
    verdict.require()
    if verdict.slack > LOOSE:
        advice = "So a wrong kernel could pass too. Test with certain_operands as well."
        warnings.warn(f"{verdict} {advice}", stacklevel=2)


def explain(
    got: ArrayLike,
    a: MXArray | ArrayLike,
    b: MXArray | ArrayLike,
    c: ArrayLike | None = None,
    *,
    hardware: HardwareLike = None,
) -> Verdict:
    """Whether every output is within its `bound`, and if not, which mistake would give `got`.

    Args:
        got: The kernel's result, in the type that it wrote: float32, bfloat16 or float16.
        a: As for `scaled_matmul`, as are `b` and `c`.
        hardware: As for `bound`.

    Returns:
        A verdict, whose `cause` is `None` if `got` is right.

    Raises:
        TypeError, ValueError: If `got` has another type or shape, or `scaled_matmul` would raise.

    Examples:
        >>> from mxjax import scaled_matmul, testing
        >>> a, b = testing.certain_operands(32, 128, 32, "mxfp4", hardware="gfx950")
        >>> testing.explain(scaled_matmul(a, b).T, a, b, hardware="gfx950")
        Verdict(cause='a transposed result')
    """
    result = np.asarray(from_torch(got))
    problem = Problem.of(a, b, c, hardware, result.dtype)
    if result.shape != problem.c.shape:
        raise ValueError(
            f"got must have shape {problem.c.shape}, as a @ b has; got {result.shape}."
        )
    with np.errstate(all="ignore"):
        return _judge(result.astype(np.float64), problem)


def _judge(got: np.ndarray, problem: Problem) -> Verdict:
    allowed = interval(problem)
    wrong = ~allowed.holds(got)
    if not wrong.any():
        return _passed(allowed, wrong)
    worst = np.unravel_index(np.where(wrong, _distance(got, allowed.true), -1).argmax(), got.shape)
    low, high = allowed.low[worst], allowed.high[worst]
    right = f"{low:.9g}" if low == high else f"from {low:.9g} to {high:.9g}"
    summary = (
        f"{wrong.sum()} of {wrong.size} outputs are wrong. The worst, at {list(map(int, worst))}, "
        f"is {got[worst]:.9g} and should be {right}."
    )
    # Any mistake that reads only beyond its buffers would fit a result that was never stored.
    if got.any() and (fits := _fitting(got, problem, wrong)):
        left, (cause, detail, _) = min(fits, key=lambda fit: fit[0])
        extent = f"all but {left} outputs" if left else "every output"
        return Verdict(
            cause, wrong, f"{summary}\nLikely cause: {cause}. {detail} That fits {extent}."
        )
    lines = [summary, "None of the usual mistakes fits.", *_hints(got, allowed.true, wrong)]
    return Verdict(UNKNOWN, wrong, "\n".join([*lines, error_map(wrong)]))


def _passed(allowed: Interval, wrong: np.ndarray) -> Verdict:
    true, low, high = (x[np.isfinite(allowed.true)] for x in allowed)
    certain = low == high
    report = f"All {wrong.size} outputs are within their bounds, and {certain.sum()} are certain."
    if certain.all():
        return Verdict(None, wrong, report)
    slack = float(np.median(high - low) / 2 / np.sqrt(np.mean(true**2)))
    report += f" The median bound is {slack:.2g} of their root mean square."
    return Verdict(None, wrong, report, slack)


def _distance(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Infinite where only one of them is finite."""
    ours, theirs = np.isfinite(got), np.isfinite(expected)
    return np.select([ours & theirs, ours | theirs], [abs(got - expected), np.inf])


Trial = Mistake[tuple[Problem, np.ndarray]]  # With the result as that kernel meant it.


def _trials(got: np.ndarray, problem: Problem) -> Iterator[Trial]:
    flipped = got.reshape(got.mT.shape).mT
    yield Mistake("a transposed result", "It is written with swapped strides.", (problem, flipped))
    for cause, detail, mistaken in mistakes.in_matmul(problem):
        yield Mistake(cause, detail, (mistaken, got))


def _fitting(got: np.ndarray, problem: Problem, wrong: np.ndarray) -> list[tuple[int, Trial]]:
    """The mistakes that explain nearly all errors, each with how many outputs it leaves."""
    rng, anywhere = np.random.default_rng(0), wrong.reshape(-1, *wrong.shape[-2:]).any(0)
    chosen = rng.permutation(np.flatnonzero(anywhere))[:SAMPLE]
    rows, columns = np.unravel_index(chosen, anywhere.shape)
    sample = (..., rows[:, None], columns)

    def distance(mistaken: Problem, result: np.ndarray) -> np.ndarray:
        small = mistaken.take(rows, columns)
        # BLAS would wake its threads for each of these hundreds of tiny products.
        sums = np.vecdot(small.a.values[..., None, :], small.b.values[..., None, :, :]) + small.c
        return _distance(result[sample], small.stored(sums * small.alpha))[wrong[sample]]

    before = distance(problem, got)

    def remaining(trial: Trial) -> float:
        """The mean share of each error that the mistake leaves."""
        return float(np.fmin(distance(*trial.outcome) / before, 1).mean())

    fits = []
    for trial in heapq.nsmallest(FINALISTS, _trials(got, problem), remaining):
        if remaining(trial) > 0.5:
            break
        mistaken, result = trial.outcome
        left = int((~interval(mistaken).holds(result)).sum())
        fits += [(left, trial)] * (left <= UNEXPLAINED * int(wrong.sum()))
        if not left:
            break
    return fits


def _hints(got: np.ndarray, true: np.ndarray, wrong: np.ndarray) -> Iterator[str]:
    """What all the wrong outputs have in common, if anything."""
    ratios = got[wrong] / true[wrong]
    low, middle, high = np.quantile(ratios, [0.1, 0.5, 0.9])
    if not np.isfinite(got[wrong]).any():
        yield "None of them is finite."
    elif not got[wrong].any():
        yield "All of them are zero."
    elif len(ratios) > 1 and high - low < 0.02 * abs(middle):
        yield f"They are about {middle:.4g} times the true values."
