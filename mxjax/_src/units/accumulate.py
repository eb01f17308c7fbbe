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
from mxjax._src.units.matrices import NO_EXPONENT, NOT_FINITE, Matrices, Piece
from mxjax._src.units.model import EXACT_BITS, Cut, Input, Model
from mxjax._src.xla.fusion import largest, materialize

LONGEST_RUN = 16  # LLVM unrolls a sum this long, and then vectorises along N.
# Beyond these a product is far below one unit, or there is none.
SHIFTS: dict[type, tuple[int, int]] = {np.float32: (-70, 90), np.float64: (-700, 700)}


class Plan(NamedTuple):
    """How a step's products are summed, in *runs*: each lies in one group and one scale block.

    Attributes:
        groups: Per step. Products that are aligned one by one make a single group.
        runs: Per group.
        length: Products per run.
        adder: The float type in which a run is summed.
        dtype: What holds that sum afterwards.
        nudge: Where `_truncated_sums` serves, half a unit less half of a product's last bit.
        exact_bits: Where groups are summed exactly, the fraction bits of any product.
        wide: Whether elements have exponents of their own, as bfloat16 and TF32 do.
    """

    groups: int
    runs: int
    length: int
    adder: type
    dtype: type
    nudge: float | None
    exact_bits: int | None
    wide: bool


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
    length = max(min(group, block // stride, 8 if spare == 3 else LONGEST_RUN), 1)
    wide = 8 in (a.element.exponent_bits, b.element.exponent_bits)
    run_bits = bits + above + length.bit_length() - 1
    rounding = model.sum_rounding if _ungrouped(model) else model.group_rounding
    fractions = [a.element.mantissa_bits, b.element.mantissa_bits, *significands]
    product_bits = sum(fractions) + len(fractions)
    # The adder must hold a nudged product, and a run's sum beside the total that rounds it.
    nudged_bits = max(bits + above + product_bits + 1, run_bits + 2)
    nudged = rounding == "toward_zero" and exact_bits is None and nudged_bits <= EXACT_BITS
    short = (nudged_bits if nudged else run_bits) <= 24 and not wide
    return Plan(
        groups=step // group,
        runs=group // length,
        length=length,
        adder=np.float32 if short else np.float64,
        dtype=np.int32 if run_bits <= 31 else np.float64,
        nudge=0.5 - 0.5 ** (product_bits + 1) if nudged else None,
        exact_bits=exact_bits,
        wide=wide,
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

    if plan.wide:
        x = Piece(x.exact(), x.exponents * 0, x.nominal)
    if plan.adder == np.float64:
        x = x._replace(values=(x.values.astype(np.float64).view(np.int64) >> 32).astype(np.int32))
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
    return materialize(xp.where(_floats(x.values) == 0, x.nominal, x.exponents.astype(np.int16)))


def _step(
    c: Array, a: Piece, b: Piece, model: Model, plan: Plan, watch: Watch = unwatched
) -> Array:
    """Adds one step's finite products. Arrays are `[batch, group, run, M, N]`."""
    xp = namespace(c)
    scales = _outer(xp.add, a.exponents, b.exponents)[:, :, :, 0]
    of_run = _outer(xp.add, _for_group(a, model), _for_group(b, model)).max(3)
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
    shift = (scales - unit).clip(*SHIFTS[plan.adder]).astype(f"int{np.finfo(plan.adder).bits}")
    worth = power_of_two(unit.astype(np.int64))
    if watch is not unwatched:
        exact = _aligned(a.values, b.values, scales.astype(np.int64), None)
        kept = _aligned(a.values, b.values, shift, rounding) * worth[:, :, :, None]
        watch("product", exact, kept)

    sums = materialize(_sums(a.values, b.values, shift, rounding, plan).astype(plan.dtype))
    groups = _over_axis(xp.add, sums.astype(np.float64) * worth, 2)
    anchor = anchor_at(of_sum)
    if not _ungrouped(model):
        groups = watch("group", groups, cut(groups, anchor, model.sum_bits, model.sum_rounding))
    total = _over_axis(xp.add, groups, 1)
    # With c in its own shape, XLA updates it in place.
    return accumulator.add_and_round(total[:, 0, 0], anchor[:, 0, 0], c, model, watch)


def _aligned(a: Array, b: Array, shift: Array, rounding: Cut | None) -> Array:
    """Each product times `2**shift`, rounded to a whole number."""
    products = _outer(namespace(a).multiply, _floats(a), _floats(b))
    aligned = products * power_of_two(shift)[:, :, :, None]
    return whole(aligned, rounding) if rounding else aligned


def _sums(a: Array, b: Array, shift: Array, rounding: Cut | None, plan: Plan) -> Array:
    """The sum of what `_aligned` gives for each run."""
    if isinstance(a, np.ndarray):
        return _aligned(a, b, shift, rounding).sum(3)
    if plan.nudge is not None:
        return _truncated_sums(a, b, shift, plan.nudge)
    # Spelled out, since XLA would store each term of a float sum for a library to add.
    pairs = zip(*(jnp.split(x, plan.length, 3) for x in (a, b)), strict=True)
    terms = (_aligned(x, y, shift, rounding) for x, y in pairs)
    return functools.reduce(lax.add, terms).squeeze(3)


def _truncated_sums(a: Array, b: Array, shift: Array, nudge: float) -> Array:
    """The sums of runs of products times `2**shift`, each cut toward zero, in two FMAs apiece.

    XLA takes three operations to truncate a float, and five to convert it. But a product has few
    bits, so moving it toward zero by just under half a unit leaves its truncation as the nearest
    whole number. Adding that to a total whose last place is one unit does the rounding.
    """
    integer, unit, a = shift.dtype, power_of_two(-shift), _floats(a)
    total = start = unit * (1.5 * 2.0 ** jnp.finfo(a.dtype).nmant)
    downward = (unit * -nudge).view(integer)
    sizes, signs = materialize((abs(a), jnp.where(a < 0, -1, 1).astype(a.dtype)))
    for k in range(a.shape[3]):
        y = _floats(lax.index_in_dim(b, k, 3))
        size, sign = (lax.index_in_dim(x, k, 3, keepdims=False)[..., None] for x in (sizes, signs))
        toward_zero = (y.view(integer) & jnp.iinfo(integer).min) ^ downward
        total += sign * (size * y + toward_zero.view(a.dtype))
    return total.view(integer) - start.view(integer)


def _reach(a: Piece, b: Piece) -> Array:
    """The largest nominal exponent that a product of these slabs can have."""
    x, y = (materialize(slab.nominal.max(3)).ravel() for slab in (a, b))
    # XLA makes a slow tree of a long reduction, unless that has two results.
    least, length = np.int16(NO_EXPONENT), max(x.size, y.size)
    both = [jnp.pad(t, (0, length - t.size), constant_values=least) for t in (x, y)]
    x, y = lax.reduce(
        materialize(both), [least] * 2, lambda s, t: list(map(lax.max, s, t, strict=True)), [0]
    )
    return largest(x + y)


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
    up, down = (
        (~bounded).any(3).any((1, 2)) for bounded in (products < np.inf, products > -np.inf)
    )
    nan_operand = None
    if len(set(model.nans)) > 1:
        nan_operand = _outer(xp.logical_or, *(xp.isnan(t).any((1, 2, 3)) for t in (x, y)))
    return accumulator.add_infinite(up, down, nan_operand, c, model)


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
        careful = functools.partial(_add_infinities, c, x, y, model)
        c = lax.cond(_reach(x, y) >= _unusual(model), careful, lambda: c) if branches else careful()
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
