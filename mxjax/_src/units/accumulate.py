"""The one accumulation algorithm.

Each step has three parts: the products' largest exponents, in int16; the products, aligned, cut
and summed in short runs; and those sums with the accumulator, in `accumulator.py`. No part reads or
writes an array wider than 32 bits if it can help it, since LLVM sizes its vectors by the widest.

A step runs on JAX or on NumPy arrays. NumPy needs no compiling, so a search can try many models.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.formats.floats import power_of_two
from mxjax._src.units import accumulator
from mxjax._src.units.accumulator import Watch, anchor_at, cut, namespace, unwatched, whole
from mxjax._src.units.matrices import NOT_FINITE, Matrices, Piece
from mxjax._src.units.model import EXACT_BITS, Input, Model
from mxjax._src.xla.fusion import largest, materialize

LONGEST_RUN = 16  # LLVM unrolls a sum this long, and then vectorises along N.
SHIFTS = (-70, 90)  # Beyond these a float32 product is far below one unit, or there is none.


class Plan(NamedTuple):
    """How a step's products are summed, in *runs*: each lies in one group and one scale block.

    Attributes:
        groups: Per step. Products that are aligned one by one make a single group.
        runs: Per group.
        length: Products per run.
        adder: The float type in which a run is summed.
        dtype: What holds that sum afterwards.
        nudge: What `_truncated_sums` takes from each product, where it can be used.
        exact_bits: Where groups are summed exactly, the fraction bits of any product.
        in_float64: Whether products need that type's range, as those of bfloat16 and TF32 do.
    """

    groups: int
    runs: int
    length: int
    adder: type
    dtype: type
    nudge: float | None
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
    # A step with a single run would have its loop merged into the accumulator's.
    length = max(min(group, block // stride, step // 2, 8 if spare == 3 else LONGEST_RUN), 1)
    in_float64 = 8 in (a.element.exponent_bits, b.element.exponent_bits)
    run_bits = bits + above + length.bit_length() - 1
    rounding = model.sum_rounding if _ungrouped(model) else model.group_rounding
    product_bits = sum(
        n + 1 for n in (a.element.mantissa_bits, b.element.mantissa_bits, *significands)
    )
    nudged_bits = max(bits + above + product_bits + 1, run_bits + 2)
    nudged = rounding == "toward_zero" and exact_bits is None and nudged_bits <= EXACT_BITS
    short = (nudged_bits if nudged else run_bits) <= 24 and not in_float64
    return Plan(
        groups=step // group,
        runs=group // length,
        length=length,
        adder=np.float32 if short else np.float64,
        dtype=np.int32 if run_bits <= 31 else np.float64,
        nudge=0.5 - 0.5 ** (product_bits + 1) if nudged else None,
        exact_bits=exact_bits,
        in_float64=in_float64,
    )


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
        upper = (x.exact().view(np.int64) >> 32).astype(np.int32)
        x = Piece(upper, x.exponents * 0, x.nominal)
    values, exponents, nominal = map(arrange, x)
    return materialize(Piece(values, exponents[..., :1, :], nominal))


def _floats(values: Array) -> Array:
    """A slab's values. Integers are the upper halves of float64s, which have no other bits."""
    return (values.astype(np.int64) << 32).view(np.float64) if values.dtype == np.int32 else values


def _outer(function: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    return function(a[..., :, None], b[..., None, :])


def _for_group(x: Piece, model: Model) -> Array:
    """The exponent that each element brings to its group."""
    if model.group_exponent == "largest":
        return x.nominal
    xp = namespace(x.values)
    return materialize(xp.where(x.values == 0, x.nominal, x.exponents.astype(np.int16)))


def _step(
    c: Array, a: Piece, b: Piece, model: Model, plan: Plan, watch: Watch = unwatched
) -> Array:
    """Adds one step's finite products. Arrays are `[batch, group, run, M, N]`."""
    xp = namespace(c)
    scales = _outer(xp.add, a.exponents, b.exponents)[:, :, :, 0]
    of_run = _outer(xp.add, _for_group(a, model), _for_group(b, model)).max(3).astype(np.int32)
    of_group = _over_axis(xp.maximum, of_run, 2)
    of_sum = _over_axis(xp.maximum, of_group, 1)
    if model.min_exponent is not None:
        of_sum = xp.maximum(of_sum, model.min_exponent)
    if model.c_joins == "early":
        of_sum = materialize(xp.maximum(of_sum, accumulator.exponent(c, model)[:, None, None]))

    if plan.exact_bits is not None:
        unit, rounding = scales - plan.exact_bits, None
    elif model.group_bits is not None:
        unit, rounding = of_group - model.group_bits, model.group_rounding
    else:
        unit, rounding = of_sum - model.sum_bits, model.sum_rounding
    shift = -unit.astype(np.int64) if plan.in_float64 else (scales - unit).clip(*SHIFTS)
    worth = power_of_two(unit.astype(np.int64))
    if plan.nudge and xp is jnp and watch is unwatched:
        sums = _truncated_sums(a.values, b.values, shift, plan)
    else:
        products = _outer(xp.multiply, _floats(a.values), _floats(b.values))
        aligned = products * power_of_two(shift)[:, :, :, None]
        aligned = whole(aligned, rounding) if rounding else aligned
        sums = _sum(aligned.astype(plan.adder), (3,)).astype(plan.dtype)
        if watch is not unwatched:
            exact = products * power_of_two(scales.astype(np.int64))[:, :, :, None]
            watch("product", exact, aligned * worth[:, :, :, None])

    groups = _over_axis(xp.add, materialize(sums).astype(np.float64) * worth, 2)
    anchor = anchor_at(of_sum)
    if not _ungrouped(model):
        groups = watch("group", groups, cut(groups, anchor, model.sum_bits, model.sum_rounding))
    total = _over_axis(xp.add, groups, 1)
    # With c in its own shape, XLA updates it in place.
    return accumulator.add_and_round(total[:, 0, 0], anchor[:, 0, 0], c, model, watch)


def _truncated_sums(a: Array, b: Array, shift: Array, plan: Plan) -> Array:
    """The sums of runs of products times `2**shift`, each cut toward zero, in two FMAs apiece.

    XLA takes three operations to truncate a float, and five to convert it. But a product has few
    bits, so moving it toward zero by just under half a unit leaves its truncation as the nearest
    whole number. Adding that to a total whose last place is one unit does the rounding.
    """
    assert plan.nudge is not None
    info = jnp.finfo(plan.adder)
    integer = np.dtype(f"int{info.bits}")
    unit = power_of_two(-shift.astype(integer))
    total = start = unit * (1.5 * 2.0**info.nmant)
    nudge = (unit * -plan.nudge).view(integer)
    a = _floats(a).astype(plan.adder)
    sizes, signs = materialize((abs(a), jnp.where(a < 0, -1, 1).astype(plan.adder)))
    for k in range(plan.length):
        y = _floats(lax.index_in_dim(b, k, 3)).astype(plan.adder)
        size, sign = (lax.index_in_dim(x, k, 3, keepdims=False)[..., None] for x in (sizes, signs))
        toward_zero = (y.view(integer) & jnp.iinfo(integer).min) ^ nudge
        total += sign * (size * y + toward_zero.view(plan.adder))
    return (total.view(integer) - start.view(integer)).astype(plan.dtype)


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    """Passes floats as bits. XLA would store each term of a plain sum for a library to add."""
    if isinstance(x, np.ndarray):
        return x.sum(axes)
    integer = np.dtype(f"i{x.dtype.itemsize}")

    def add(a: Array, b: Array) -> Array:
        return (a.view(x.dtype) + b.view(x.dtype)).view(integer)

    return lax.reduce(x.view(integer), np.array(-0.0, x.dtype).view(integer), add, axes).view(
        x.dtype
    )


def _over_axis(function: Any, x: Array, axis: int) -> Array:
    """A short reduction. For XLA it is spelled out, so that it joins the loop around it."""
    if isinstance(x, np.ndarray):
        return x if x.shape[axis] == 1 else function.reduce(x, axis, keepdims=True)
    return functools.reduce(function, [lax.index_in_dim(x, i, axis) for i in range(x.shape[axis])])


def _unusual(model: Model) -> int:
    """The least nominal exponent at which a product may not be finite."""
    return 127 if model.products_overflow else NOT_FINITE // 2


def _add_infinities(c: Array, a: Piece, b: Piece, model: Model) -> Array:
    """Adds the products that are not finite."""
    xp, x, y = namespace(c), _floats(a.values), _floats(b.values)
    products = _outer(xp.multiply, x, y)
    if model.products_overflow:
        nominal = _outer(xp.add, a.nominal, b.nominal).astype(np.int32)
        unscaled = nominal - _outer(xp.add, a.exponents, b.exponents)
        doubled = power_of_two(unscaled.clip(-99, 300).astype(np.int64) + 1)
        huge = nominal + (abs(products) >= doubled) >= 128
        products = xp.where(huge & (products != 0), products * np.inf, products)
    added = _sum(xp.where(xp.isfinite(products), 0, products), (1, 2, 3)).astype(np.float32)
    nan_operand = None
    if len(set(model.nans)) > 1:
        nan_operand = _outer(xp.logical_or, *(xp.isnan(t).any((1, 2, 3)) for t in (x, y)))
    return accumulator.add_infinite(added, nan_operand, c, model)


def accumulate(
    a: Matrices,
    b: Matrices,
    c: Array,
    model: Model,
    first: Array | int,
    end: Array | int,
    branches: bool,
) -> Array:
    """`c + a.T @ b` in the steps from `first` to `end`, from and to float32 patterns. 0 is +0.

    With `branches`, a step looks for products that are not finite only if it may have some.
    """
    steps, size = plan(model, a.input, b.input), model.products_per_step

    def step(index: Array, c: Array) -> Array:
        x, y = (_slab(operand.piece(index, size), model, steps) for operand in (a, b))
        c = accumulator.carried(c, model)
        if branches:
            reach = sum(largest(materialize(slab.nominal.max(3))) for slab in (x, y))
            c = lax.cond(
                reach >= _unusual(model), lambda: _add_infinities(c, x, y, model), lambda: c
            )
        else:
            c = _add_infinities(c, x, y, model)
        return _step(c, x, y, model, steps)

    return accumulator.last(lax.fori_loop(first, end, step, accumulator.first(c, model)))


@np.errstate(all="ignore")
def accumulate_on_host(a: Piece, b: Piece, c: Any, model: Model, steps: Plan) -> np.ndarray:
    """`accumulate` in NumPy, from float32 to uint32, for operands decoded in whole steps."""
    size, total = model.products_per_step, accumulator.first(c.view(np.int32), model)
    unusual = (a.nominal.max(-1) + b.nominal.max(-1)).max(0) >= _unusual(model)
    for k in range(0, a.values.shape[1], size):
        x, y = (_slab(Piece(*(t[:, k : k + size] for t in p)), model, steps) for p in (a, b))
        total = accumulator.carried(total, model)
        if unusual[k : k + size].any():
            total = _add_infinities(total, x, y, model)
        total = _step(total, x, y, model, steps)
    return np.asarray(accumulator.last(total)).view(np.uint32)


def stages(
    a: Matrices, b: Matrices, c: Array, model: Model
) -> Iterator[tuple[int, list[str], Array, Array]]:
    """For one finite dot product: each step, the names of a stage's terms, and their two values."""
    steps, size = plan(model, a.input, b.input), model.products_per_step
    total, seen = accumulator.first(c, model), list[Any]()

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
