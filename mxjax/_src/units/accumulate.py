"""The one accumulation algorithm.

Each step has three parts, in the narrowest type that serves: the products' largest exponents in
int16; the products, aligned, cut and summed in int32; and the accumulator in float64, which holds
every intermediate sum exactly and knows float32's subnormals as ordinary numbers.

A step runs on JAX or on NumPy arrays. NumPy needs no compiling, so a search can try many models.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.formats import floats
from mxjax._src.formats.floats import power_of_two
from mxjax._src.units.matrices import NO_EXPONENT, NOT_FINITE, Matrices, Piece
from mxjax._src.units.model import EXACT_BITS, Cut, Input, Model
from mxjax._src.xla.fusion import largest, materialize

LONGEST_RUN = 16  # LLVM unrolls a sum this long, and then vectorises along N.
MANY_PRODUCTS = 1 << 22  # In a tile. With fewer, a second kind of step is not worth compiling.
SHIFTS = (-70, 90)  # Beyond these a float32 product is far below one unit, or there is none.
BINADE = 1 << 52  # What doubling adds to the bits of a float64.

ROUND: dict[Cut, str] = {"toward_zero": "trunc", "down": "floor", "nearest_even": "rint"}


# Is shown each stage's name, and its numbers before and after they are cut. It returns the latter.
Watch = Callable[[str, Array, Array], Array]


def _unwatched(stage: str, exact: Array, kept: Array) -> Array:
    return kept


class Plan(NamedTuple):
    """How a step's products are summed, in *runs*: each lies in one group and one scale block.

    Attributes:
        groups: Per step. Products that are aligned one by one make a single group.
        runs: Per group.
        length: Products per run.
        dtype: What holds the sum of a run.
        exact_bits: Where groups are summed exactly, the fraction bits of any product.
        in_float64: Whether products need that type's range, as those of bfloat16 and TF32 do.
    """

    groups: int
    runs: int
    length: int
    dtype: type
    exact_bits: int | None
    in_float64: bool


def plan(model: Model, a: Input, b: Input) -> Plan:
    """The fastest plan for these inputs. Raises if no type is wide enough."""
    step, group, block = model.products_per_step, model.products_per_group, _block(a, b)
    significands = [x.scale.mantissa_bits for x in (a, b) if x.scale and x.scale.mantissa_bits]
    # How far a product can stand above its scales' exponent, and above its group's.
    above_scales = 2 + len(significands) + a.element.emax + b.element.emax
    above_group = above_scales if model.group_exponent == "scales" else 2 + len(significands)
    bits, above, exact_bits = model.group_bits, above_group, None
    if _ungrouped(model):
        group, bits = step, model.sum_bits
    elif bits is None:
        smallest = a.element.value(1) * b.element.value(1)
        bits = exact_bits = sum(significands) - int(math.log2(smallest))
        above = above_scales
    stride = step // group if model.interleaved_groups else 1
    widest = max(model.sum_bits, model.late_sum_bits or 0, model.c_bits)
    needed = max(bits + above + group.bit_length() - 1, widest + above_group + step.bit_length())
    if needed > EXACT_BITS or exact_bits is not None and group * stride > block:
        raise ValueError(
            f"{model} would overflow on {a} times {b}. Narrow its widths, give group_bits a "
            "number, or use group_exponent='largest'."
        )
    spare = 31 - bits - above
    # A step with a single run would have its int32 loop merged into the slower float64 one.
    length = max(min(group, block // stride, step // 2, 8 if spare == 3 else LONGEST_RUN), 1)
    dtype = np.int32 if spare >= length.bit_length() - 1 else np.float64
    in_float64 = 8 in (a.element.exponent_bits, b.element.exponent_bits)
    return Plan(step // group, group // length, length, dtype, exact_bits, in_float64)


def _block(a: Input, b: Input) -> int:
    return math.gcd(a.block or 128, b.block or 128, 128)


def _ungrouped(model: Model) -> bool:
    return model.products_per_group == 1 and model.group_bits is None


def _slab(x: Piece, model: Model, plan: Plan) -> Piece:
    """One step of an operand, as `[batch, groups, runs, length, rows]`, with one scale a run."""

    def arrange(per_product: Array) -> Array:
        batch, _, rows = per_product.shape
        if model.interleaved_groups:
            per_product = per_product.reshape(batch, -1, plan.groups, rows).swapaxes(1, 2)
        return per_product.reshape(batch, plan.groups, plan.runs, plan.length, rows)

    if plan.in_float64:
        x = Piece(x.exact(), x.exponents * 0, x.nominal)
    values, exponents, nominal = map(arrange, x)
    return materialize(Piece(values, exponents[..., :1, :], nominal))


def _namespace(x: Array) -> Any:
    return np if isinstance(x, np.ndarray) else jnp


def _outer(function: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    return function(a[..., :, None], b[..., None, :])


def _round(x: Array, rounding: Cut) -> Array:
    return getattr(_namespace(x), ROUND[rounding])(x)


def _anchor(exponent: Array) -> Array:
    """What numbers are aligned to: `2**exponent` as a float64's bits, which order as it does."""
    return power_of_two(exponent.astype(np.int64)).view(np.int64)


def _leading(x: Array, model: Model) -> Array:
    """The anchor at the leading bit of a float64, but no lower than the result's lowest."""
    least = (1023 + model.result.minexp) * BINADE
    return _namespace(x).maximum(x.view(np.int64) & (0x7FF * BINADE), least)


def _cut(x: Array, anchor: Array, bits: int, rounding: Cut) -> Array:
    """`x` with this many bits kept below the anchor."""
    unit = anchor - bits * BINADE
    inverse = 2 * 1023 * BINADE - unit
    return _round(x * inverse.view(np.float64), rounding) * unit.view(np.float64)


def _for_group(x: Piece, model: Model) -> Array:
    """The exponent that each element brings to its group."""
    if model.group_exponent == "largest":
        return x.nominal
    xp = _namespace(x.values)
    return materialize(xp.where(x.values == 0, x.nominal, x.exponents.astype(np.int16)))


def _step(
    c: Array, a: Piece, b: Piece, model: Model, plan: Plan, watch: Watch = _unwatched
) -> Array:
    """Adds one step's products to finite accumulators. Arrays are `[batch, group, run, M, N]`."""
    xp = _namespace(c)
    scales = _outer(xp.add, a.exponents, b.exponents)[:, :, :, 0]
    of_run = _outer(xp.add, _for_group(a, model), _for_group(b, model)).max(3).astype(np.int32)
    of_group = _over_axis(xp.maximum, of_run, 2)
    of_sum = _over_axis(xp.maximum, of_group, 1)
    if model.min_exponent is not None:
        of_sum = xp.maximum(of_sum, model.min_exponent)
    if model.c_joins == "early":
        of_c = xp.where(c == 0, NO_EXPONENT, (_leading(c, model) >> 52) - 1023).astype(np.int32)
        of_sum = materialize(xp.maximum(of_sum, of_c[:, None, None]))

    if plan.exact_bits is not None:
        unit, rounding = scales - plan.exact_bits, model.group_rounding
    elif model.group_bits is not None:
        unit, rounding = of_group - model.group_bits, model.group_rounding
    else:
        unit, rounding = of_sum - model.sum_bits, model.sum_rounding
    shift = -unit.astype(np.int64) if plan.in_float64 else (scales - unit).clip(*SHIFTS)
    aligned = _outer(xp.multiply, a.values, b.values) * power_of_two(shift)[:, :, :, None]
    if rounding != "toward_zero" or plan.dtype != np.int32:
        aligned = _round(aligned, rounding)
    sums = aligned.astype(plan.dtype).sum(3, dtype=plan.dtype)
    worth = power_of_two(unit.astype(np.int64))
    if watch is not _unwatched:
        kept = aligned.astype(plan.dtype) * worth[:, :, :, None]
        watch("product", _outer(xp.multiply, a.exact(), b.exact()), kept)

    groups = _over_axis(xp.add, sums.astype(np.float64) * worth, 2)
    anchor = _anchor(of_sum)
    if not _ungrouped(model):
        groups = watch("group", groups, _cut(groups, anchor, model.sum_bits, model.sum_rounding))
    # With c in its own shape, XLA updates it in place.
    return _add_and_round(_over_axis(xp.add, groups, 1)[:, 0, 0], anchor[:, 0, 0], c, model, watch)


def _over_axis(function: Any, x: Array, axis: int) -> Array:
    """A short reduction. For XLA it is spelled out, so that it joins the loop around it."""
    if isinstance(x, np.ndarray):
        return x if x.shape[axis] == 1 else function.reduce(x, axis, keepdims=True)
    return functools.reduce(function, [lax.index_in_dim(x, i, axis) for i in range(x.shape[axis])])


def _add_and_round(products: Array, anchor: Array, c: Array, model: Model, watch: Watch) -> Array:
    xp = _namespace(c)
    if model.late_sum_bits is not None:
        anchor = xp.maximum(anchor, _leading(c, model))
        products = watch("sum", products, _cut(products, anchor, model.late_sum_bits, "down"))
    aligned = _cut(c, anchor, model.c_bits, model.c_rounding)
    if model.c_dropped_beyond is not None:
        dropped = _leading(c, model) < anchor - model.c_dropped_beyond * BINADE
        aligned = xp.where(dropped, 0, aligned)
    total = exact = products + watch("accumulator", c, aligned)
    anchor = _leading(total, model)
    if model.normalized_bits is not None:
        total = _cut(total, anchor, model.normalized_bits, "down")
    total = _stored(total, anchor, model.precision, model.result_rounding, model)
    total = xp.where(xp.isfinite(c), total, c)
    if model.fp16_ovfl:
        most = float(model.result.max)
        total = xp.where(xp.isnan(total), 0, total.clip(-most, most))
    return watch("total", exact, total)


def _stored(x: Array, leading: Array, bits: int, rounding: Cut, model: Model) -> Array:
    """`x` cut below its own leading bit, or infinite if the result's format cannot hold that."""
    if rounding == "nearest_even":  # A sum with this has no lower bits, and is quicker than `_cut`.
        large = (leading + (52 - bits) * BINADE + BINADE // 2).view(np.float64)
        x = (x + large) - large
    else:
        x = _cut(x, leading, bits, rounding)
    return _namespace(x).where(abs(x) < 2.0**model.result.maxexp, x, x * np.inf)


def _with_nan(x: Array, where: Array, pattern: Any) -> Array:
    """Puts a NaN with the payload of a float32 pattern into float64s, which arithmetic may not."""
    xp = _namespace(x)
    pattern = xp.asarray(pattern).astype(np.int64)
    nan = (pattern >> 31 << 63) | (0x7FF << 52) | ((pattern & 0x7FFFFF) << 29)
    return xp.where(where, nan, x.view(np.int64)).view(np.float64)


def _first(c: Array, pattern: Array, model: Model) -> Array:
    """The accumulator that a float32, given as float64 and as its pattern, starts as."""
    if model.result_format != "float32":
        c = _stored(c, _leading(c, model), model.result.nmant, "nearest_even", model)
    quieted = (pattern | floats.NAN) & (-1 << 23 - model.result.nmant)
    return _with_nan(c, c != c, quieted if model.keeps_c_nan else model.nans[0])


def _carried(c: Array, model: Model) -> Array:
    """The accumulator as a step takes it from the one before."""
    invalid, from_operand = model.nans
    return c if model.keeps_c_nan or invalid == from_operand else _with_nan(c, c != c, invalid)


def _last(total: Array, pattern: Array) -> Array:
    """The float32 pattern of the finished accumulator, from one that is right unless it is NaN."""
    bits = total.view(np.int64)
    nan = (bits >> 63 << 31) | floats.INF | ((bits >> 29) & 0x7FFFFF)
    xp = _namespace(total)
    return xp.where(total != total, nan.astype(np.int32), xp.where(total == 0, 0, pattern))


def _unusual(model: Model) -> int:
    """The least nominal exponent at which a product may not be finite."""
    return 127 if model.products_overflow else NOT_FINITE // 2


def _add_infinities(c: Array, a: Piece, b: Piece, model: Model) -> Array:
    """Adds the products that are not finite, as IEEE 754 does."""
    xp = _namespace(c)
    products = _outer(xp.multiply, a.values, b.values)
    if model.products_overflow:
        nominal = _outer(xp.add, a.nominal, b.nominal).astype(np.int32)
        unscaled = nominal - _outer(xp.add, a.exponents, b.exponents)
        doubled = power_of_two(unscaled.clip(-99, 300).astype(np.int64) + 1)
        huge = nominal + (abs(products) >= doubled) >= 128
        products = xp.where(huge & (products != 0), products * np.inf, products)
    added = xp.where(xp.isfinite(products), 0, products).sum((1, 2, 3)).astype(np.float64)
    invalid, from_operand = model.nans
    total = xp.where(xp.isnan(c), c, c + added)
    total = _with_nan(total, xp.isnan(added) | (xp.isnan(total) & ~xp.isnan(c)), invalid)
    if from_operand == invalid:
        return total
    nan_rows = (xp.isnan(x.values).any((1, 2, 3)) for x in (a, b))
    return _with_nan(total, _outer(xp.logical_or, *nan_rows), from_operand)


def accumulate(
    a: Matrices, b: Matrices, c: Array, model: Model, first: Array | int, end: Array | int
) -> Array:
    """`c + a.T @ b` in the steps from `first` to `end`, from and to float32 patterns. 0 is +0."""
    steps, size = plan(model, a.input, b.input), model.products_per_step

    def step(index: Array, c: Array) -> Array:
        x, y = (_slab(operand.piece(index, size), model, steps) for operand in (a, b))
        c = _carried(c, model)
        reach = sum(largest(materialize(slab.nominal.max(3))) for slab in (x, y))
        c = lax.cond(reach >= _unusual(model), lambda: _add_infinities(c, x, y, model), lambda: c)
        return _step(c, x, y, model, steps)

    def step_in_float32(index: Array, c: Array) -> Array:
        """Wherever each row's values lie close enough together to share a scale."""
        short = steps._replace(in_float64=False)
        (x, x_depth), (y, y_depth) = (operand.piece(index, size).as_block() for operand in (a, b))
        finite = largest(x.exponents[:, 0]) + largest(y.exponents[:, 0]) < _unusual(model)
        x, y = _slab(x, model, short), _slab(y, model, short)
        return lax.cond(
            finite & (x_depth + y_depth <= deepest),
            lambda: _step(_carried(c, model), x, y, model, short),
            lambda: step(index, c),
        )

    # A product must stay normal under the least shift, and reach its place under the greatest.
    deepest = min(126 + SHIFTS[0], SHIFTS[1] - max(model.sum_bits, model.group_bits or 0))
    worthwhile = steps.in_float64 and c.size * a.length >= MANY_PRODUCTS
    start = _first(floats.signed_float64(floats.from_bits(c)), c, model)
    total = lax.fori_loop(first, end, step_in_float32 if worthwhile else step, start)
    return _last(total, floats.signed_bits(total))


@np.errstate(all="ignore")
def accumulate_on_host(a: Piece, b: Piece, c: Any, model: Model, steps: Plan) -> np.ndarray:
    """`accumulate` in NumPy, from float32 to uint32, for operands decoded in whole steps."""
    size, total = model.products_per_step, _first(c.astype(np.float64), c.view(np.int32), model)
    unusual = (a.nominal.max(-1) + b.nominal.max(-1)).max(0) >= _unusual(model)
    for k in range(0, a.values.shape[1], size):
        x, y = (_slab(Piece(*(t[:, k : k + size] for t in p)), model, steps) for p in (a, b))
        total = _carried(total, model)
        if unusual[k : k + size].any():
            total = _add_infinities(total, x, y, model)
        total = _step(total, x, y, model, steps)
    return np.asarray(_last(total, total.astype(np.float32).view(np.int32))).view(np.uint32)


def stages(
    a: Matrices, b: Matrices, c: Array, model: Model
) -> Iterator[tuple[int, list[str], Array, Array]]:
    """For one finite dot product: each step, the names of a stage's terms, and their two values."""
    steps, size = plan(model, a.input, b.input), model.products_per_step
    total, seen = _first(floats.signed_float64(floats.from_bits(c)), c, model), list[Any]()

    def watch(stage: str, exact: Array, kept: Array) -> Array:
        seen.append((stage, exact, kept))
        return kept

    stride = steps.groups if model.interleaved_groups else 1
    order = sorted(range(size), key=lambda k: k % stride)
    for index in range(a.pieces(size)):
        x, y = (_slab(operand.piece(index, size), model, steps) for operand in (a, b))
        total = _step(total, x, y, model, steps, watch)
        numbers = {"product": [index * size + k for k in order], "group": range(steps.groups)}
        while seen:
            stage, exact, kept = seen.pop(0)
            yield index, [f"{stage} {n}" for n in numbers.get(stage, ())] or [stage], exact, kept
