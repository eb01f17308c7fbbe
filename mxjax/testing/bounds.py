"""How far a right kernel's outputs can lie from the true ones.

No partial sum, in any order, exceeds its *reach*: the larger of the sum of the positive products
and that of the negative ones. A stage that keeps `n` bits below an exponent loses at most `2**-n`
of the reach, and nothing if all products are multiples of its last place. The bound adds that up
over the stages of the unit's algorithm, and over the float32 additions that join partial sums.
"""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike, DTypeLike

from mxjax._src.quantize.array import MXArray
from mxjax._src.units.devices import HardwareLike
from mxjax._src.units.model import Model
from mxjax.testing.problem import Decoded, Problem

TINY, HUGE = 2.0**-126, float(np.finfo(np.float32).max)


def bound(
    a: MXArray | ArrayLike,
    b: MXArray | ArrayLike,
    c: ArrayLike | None = None,
    *,
    hardware: HardwareLike = None,
    dtype: DTypeLike = np.float32,
) -> np.ndarray:
    """For each output of `scaled_matmul`, the most that a right kernel can miss the true value by.

    It holds for any order of the products, any split of K into up to as many pieces as the unit
    takes steps, and any promotion, provided that the pieces are joined in float32.

    Args:
        a: As for `scaled_matmul`, as are `b` and `c`.
        hardware: A device; a `Kernel`, whose promotion tightens the bound; `None` for float32
            arithmetic; or `"ideal"`.
        dtype: The type that the kernel rounds its result to.

    Returns:
        float64. It is infinite where a sum may overflow, and NaN where the true value is not
        finite.

    Raises:
        TypeError, ValueError: If `dtype` is not float32, bfloat16 or float16, or `scaled_matmul`
            would raise.

    Examples:
        >>> import numpy as np, mxjax as mx
        >>> from mxjax import testing
        >>> a = mx.quantize(np.float32([[1, 3, 2**-13], [1, 3, 2]]), "mxfp8")
        >>> b = mx.quantize(np.ones((3, 1), np.float32), "mxfp8", axis=0)
        >>> print(testing.bound(a, b, hardware="gfx950").round(3).T)
        [[0.004 0.   ]]
    """
    with np.errstate(all="ignore"):
        true, low, high = interval(Problem.of(a, b, c, hardware, np.dtype(dtype)))
        return np.maximum(high - true, true - low)


class Interval(NamedTuple):
    """Each true output, and the least and the most that may be stored for it, or else NaN."""

    true: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def holds(self, got: np.ndarray) -> np.ndarray:
        """Whether each output is allowed. Any that is not finite may stand for any other."""
        anything = np.isneginf(self.low) & np.isposinf(self.high)
        within = (self.low <= got) & (got <= self.high) | anything
        return np.where(np.isnan(self.low), ~np.isfinite(got), within)


def interval(problem: Problem) -> Interval:
    """What a right kernel may give."""
    true, alpha = problem.sum * problem.alpha, abs(problem.alpha)
    error = _error(problem)
    error = error * alpha + (error > 0) * 2.0**-149
    low, high = problem.stored(true - error), problem.stored(true + error)
    saturates = problem.route is not None and problem.route.unit.fp16_ovfl
    ends = (-np.inf, np.inf) if saturates else (np.nan, np.nan)
    finite = np.isfinite(problem.sum)
    return Interval(true, np.where(finite, low, ends[0]), np.where(finite, high, ends[1]))


def is_certain(problem: Problem) -> bool:
    """Whether no output is rounded before it is stored."""
    with np.errstate(all="ignore"):
        return not _error(problem).any()


class _Cut(NamedTuple):
    """A stage that keeps `bits` below an exponent, of so many `numbers` in each step."""

    bits: int
    rounding: str = "nearest_even"
    numbers: int = 1

    @property
    def loss(self) -> float:
        """The most that it loses, as a share of a number with that exponent."""
        return self.numbers * 2.0**-self.bits / (2 if self.rounding == "nearest_even" else 1)

    def loss_beside(self, size: np.ndarray, grain: np.ndarray) -> np.ndarray:
        """`loss`, or 0 where multiples of `grain` up to `size` fit in its bits."""
        return self.loss * (size >= grain * 2.0 ** (self.bits + 1))


_FLOAT32, _FLOAT64 = _Cut(23), _Cut(52)


def _step_cuts(unit: Model) -> list[_Cut]:
    """Those after the groups are summed."""
    c_bits = min(n for n in (unit.c_bits, unit.c_dropped_beyond) if n is not None)
    return [
        _Cut(unit.sum_bits, unit.sum_rounding, unit.products_per_step // unit.products_per_group),
        _Cut(c_bits, unit.c_rounding if unit.c_dropped_beyond is None else "down"),
        *(_Cut(n, "down") for n in (unit.late_sum_bits, unit.normalized_bits) if n is not None),
        _Cut(unit.precision, unit.result_rounding),
    ]


class _Sums(NamedTuple):
    """What is known of each output's sum, in any order.

    Attributes:
        total: The sum of the magnitudes of `c` and of the products.
        reach: No partial sum, and no product, is larger.
        grain: A power of two of which `c` and all products are multiples.
        error: What may have been lost so far. It is infinite where a sum may overflow.
    """

    total: np.ndarray
    reach: np.ndarray
    grain: np.ndarray
    error: np.ndarray


def _error(problem: Problem) -> np.ndarray:
    """The bound on the accumulator."""
    a, b, c, route = problem.a, problem.b, abs(problem.c), problem.route
    length = a.elements.shape[-1]
    left, right = (_nominal(side) if route else abs(side.values) for side in (a, b))
    total, largest = left @ right.mT + c, _outer(left.max(-1, initial=0), right.max(-1, initial=0))
    reach = np.maximum((total + abs(problem.sum)) / 2, np.minimum(largest, total))
    grains = (_lowest_bit(side.values).min(-1, initial=np.inf) for side in (a, b))
    grain = np.minimum(_outer(*grains), _lowest_bit(c))
    # The true sum is itself computed, in float64.
    sums = _Sums(total, reach, grain, _FLOAT64.loss_beside(total, grain) * length * total)
    if route is not None:
        steps = -(-length // route.unit.products_per_step)
        additions = max(steps, route.split_k) + 1
        return _joined(_on_unit(sums, largest, problem, steps, additions), problem, additions)
    if problem.ideal:
        return _joined(sums, problem, 1)
    return _joined(_on_backend(sums, left, right), problem, length + 1)


def _on_backend(sums: _Sums, left: np.ndarray, right: np.ndarray) -> _Sums:
    """Its operands are float32, and it may flush them, their products and the sums."""
    tops = [x.max(-1, initial=0) for x in (left, right)]
    flushed = [np.where(x < TINY, x, 0).sum(-1) for x in (left, right)]
    lost = _outer(flushed[0], tops[1]) + _outer(tops[0], flushed[1])
    lost += (sums.grain < TINY) * 2 * (left.shape[-1] + 1) * TINY
    overflows = ~_outer(tops[0] <= HUGE, tops[1] <= HUGE)
    return sums._replace(error=np.where(overflows, np.inf, sums.error + lost))


def _on_unit(sums: _Sums, largest: np.ndarray, problem: Problem, steps: int, pieces: int) -> _Sums:
    """After the unit's own cuts, for products of at most `largest`."""
    route = problem.route
    assert route is not None
    unit, (total, reach, grain, error) = route.unit, sums
    if unit.group_bits is not None:
        group = _Cut(unit.group_bits, unit.group_rounding, unit.products_per_group)
        error = error + group.loss_beside(largest, grain) * total
    # Cuts towards zero cannot enlarge a sum. The others can, step upon step.
    cuts = _step_cuts(unit)
    rate = sum(cut.loss for cut in cuts if cut.rounding != "toward_zero")
    reach, total = ((x + error) * np.exp(rate * (steps + 1)) for x in (reach, total))
    least, most = _late_scales(problem)
    floor = 2.0 ** max(unit.result.minexp, unit.min_exponent or -126) * most
    # The sum, over all steps, of the size that each aligns to. A piece may end in a short step.
    chain = np.inf if route.promote_every is None else route.promote_every // unit.products_per_step
    sizes = (
        np.fmin(steps * reach, chain * total) + total + abs(problem.c) + (steps + pieces) * floor
    )
    error = error + sum(cut.loss_beside(np.maximum(reach, floor), grain) for cut in cuts) * sizes
    overflows = (reach >= float(unit.result.max) * least) | (least < TINY) | (most > HUGE)
    return _Sums(total, reach, grain, np.where(overflows, np.inf, error))


def _joined(sums: _Sums, problem: Problem, additions: int) -> np.ndarray:
    """The error after float32 has multiplied partial sums by their scales, and added them."""
    inexact = np.frexp(problem.alpha)[0] != 0.5  # A tensor scale may multiply each piece.
    multiplications = 3 * inexact + 3 * (problem.route is None or any(problem.route.late))
    reach = sums.reach * np.exp(additions * _FLOAT32.loss)
    grain = np.where(inexact & (sums.total > 0), 0, sums.grain)
    loss = _FLOAT32.loss_beside(np.maximum(reach, TINY), grain)
    error = sums.error + loss * (additions * (reach + TINY) + multiplications * sums.total)
    return np.where(reach >= HUGE, np.inf, error)


def _nominal(side: Decoded) -> np.ndarray:
    """Magnitudes no smaller than what a unit aligns to, since it does not normalise subnormals."""
    if side.rounded_to is not None:
        return np.where(
            side.values == 0, 0, np.maximum(abs(side.values), 2.0**side.rounded_to.emin)
        )
    elements, scale = abs(side.elements).astype(np.float64), side.format.scale
    elements = np.where(elements == 0, 0, np.maximum(elements, 2.0**side.format.element.emin))
    if side.scales is None or scale is None:
        return elements
    least = 0 if scale.exponent_bits == 8 else 2.0**scale.emin
    return elements * side.spread(np.maximum(abs(side.scales), np.float32(least)))


def _late_scales(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The least and the largest factor between the unit's own sums and the true ones."""
    assert problem.route is not None
    ends = []
    for side, late in zip((problem.a, problem.b), problem.route.late, strict=True):
        if late and side.scales is not None:
            scales = abs(side.spread(side.scales))
            least = scales.min(-1, where=side.values != 0, initial=1)
            ends.append((least, scales.max(-1, initial=1)))
        else:
            ends.append((np.ones(1), np.ones(1)))
    return _outer(ends[0][0], ends[1][0]), _outer(ends[0][1], ends[1][1])


def _lowest_bit(x: np.ndarray) -> np.ndarray:
    """The largest power of two that divides each float64. It is infinite for zero."""
    bits = abs(x).view(np.int64)
    rest = np.where(bits << 12 == 0, 0, bits & (bits - 1))  # Without the lowest set bit.
    return np.where(bits == 0, np.inf, bits.view(np.float64) - rest.view(np.float64))


def _outer(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return rows[..., :, None] * columns[..., None, :]
