"""The one accumulation algorithm.

Each step has three parts, in the narrowest type that serves: the products' largest exponents in
int16; the products, aligned, cut and summed in int32; and the accumulator in float64, which holds
every intermediate sum exactly and knows float32's subnormals as ordinary numbers.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mxjax._hardware.model import EXACT_BITS, Cut, Input, Model
from mxjax._hardware.operand import NO_EXPONENT, NOT_FINITE, Operand, Piece
from mxjax.formats import Format, floats
from mxjax.formats.floats import power_of_two
from mxjax.formats.fusion import largest, materialize

LONGEST_RUN = 16  # LLVM unrolls a sum this long, and then vectorises along N.

ROUND: dict[Cut, Callable[[Array], Array]] = {
    "toward_zero": jnp.trunc,
    "down": jnp.floor,
    "nearest_even": jnp.rint,
}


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
    """

    groups: int
    runs: int
    length: int
    dtype: type
    exact_bits: int | None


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
    dtype = jnp.int32 if spare >= length.bit_length() - 1 else jnp.float64
    return Plan(step // group, group // length, length, dtype, exact_bits)


def checked_path(model: Model, a: Format, b: Format) -> Model:
    """The unit of `model` that multiplies these formats. Raises if there is none that works."""
    unit = model.path(a, b)
    plan(unit, Input.of(a), Input.of(b))
    return unit


def _block(a: Input, b: Input) -> int:
    return math.gcd(a.block or 128, b.block or 128, 128)


def _ungrouped(model: Model) -> bool:
    return model.products_per_group == 1 and model.group_bits is None


def _slab(x: Operand, index: Array, model: Model, plan: Plan) -> Piece:
    """One step of an operand, as `[batch, groups, runs, length, rows]`, with one scale a run."""

    def arrange(per_product: Array) -> Array:
        batch, _, rows = per_product.shape
        if model.interleaved_groups:
            per_product = per_product.reshape(batch, -1, plan.groups, rows).swapaxes(1, 2)
        return per_product.reshape(batch, plan.groups, plan.runs, plan.length, rows)

    values, exponents, nominal = map(arrange, x.piece(index, model.products_per_step))
    return materialize(Piece(values, exponents[..., :1, :], nominal))


def _outer(function: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    return function(a[..., :, None], b[..., None, :])


def _cut(x: Array, exponent: Array, rounding: Cut) -> Array:
    """`x` as a multiple of `2**exponent`."""
    return ROUND[rounding](x * power_of_two(-exponent)) * power_of_two(exponent)


def _leading(x: Array) -> Array:
    """The exponent of the leading bit of a float64, but no lower than float32's lowest."""
    return jnp.maximum((lax.bitcast_convert_type(x, jnp.int64) >> 52 & 0x7FF) - 1023, -126)


def _for_group(x: Piece, model: Model) -> Array:
    """The exponent that each element brings to its group."""
    if model.group_exponent == "largest":
        return x.nominal
    return materialize(jnp.where(x.values == 0, x.nominal, x.exponents.astype(jnp.int16)))


def _step(
    c: Array, a: Piece, b: Piece, model: Model, plan: Plan, watch: Watch = _unwatched
) -> Array:
    """Adds one step's products to finite accumulators. Arrays are `[batch, group, run, M, N]`."""
    scales = _outer(jnp.add, a.exponents, b.exponents)[:, :, :, 0]
    of_run = _outer(jnp.add, _for_group(a, model), _for_group(b, model)).max(3).astype(jnp.int32)
    of_group = _over_axis(jnp.maximum, of_run, 2)
    of_sum = _over_axis(jnp.maximum, of_group, 1)
    if model.min_exponent is not None:
        of_sum = jnp.maximum(of_sum, model.min_exponent)
    c = c[:, None, None]
    if model.c_joins == "early":
        of_c = jnp.where(c == 0, NO_EXPONENT, _leading(c)).astype(jnp.int32)
        of_sum = materialize(jnp.maximum(of_sum, of_c))

    if plan.exact_bits is not None:
        unit, rounding = scales - plan.exact_bits, model.group_rounding
    elif model.group_bits is not None:
        unit, rounding = of_group - model.group_bits, model.group_rounding
    else:
        unit, rounding = of_sum - model.sum_bits, model.sum_rounding
    # Beyond these limits a product is far below one unit, or there is no product.
    factor = power_of_two(jnp.clip(scales - unit, -70, 90))[:, :, :, None]
    aligned = _outer(jnp.multiply, a.values, b.values) * factor
    if rounding != "toward_zero" or plan.dtype != jnp.int32:
        aligned = ROUND[rounding](aligned)
    sums = aligned.astype(plan.dtype).sum(3, dtype=plan.dtype)
    worth = power_of_two(unit.astype(jnp.int64))
    if watch is not _unwatched:
        kept = aligned.astype(plan.dtype) * worth[:, :, :, None]
        watch("product", _outer(jnp.multiply, a.exact(), b.exact()), kept)

    groups = _over_axis(jnp.add, sums.astype(jnp.float64) * worth, 2)
    exponent = of_sum.astype(jnp.int64)
    if not _ungrouped(model):
        groups = watch("group", groups, _cut(groups, exponent - model.sum_bits, model.sum_rounding))
    return _add_and_round(_over_axis(jnp.add, groups, 1), exponent, c, model, watch)[:, 0, 0]


def _over_axis(function: Callable[[Array, Array], Array], x: Array, axis: int) -> Array:
    """A short reduction, spelled out so that it joins the loop around it."""
    return functools.reduce(function, [lax.index_in_dim(x, i, axis) for i in range(x.shape[axis])])


def _add_and_round(products: Array, exponent: Array, c: Array, model: Model, watch: Watch) -> Array:
    if model.late_sum_bits is not None:
        exponent = jnp.maximum(exponent, _leading(c))
        products = watch("sum", products, _cut(products, exponent - model.late_sum_bits, "down"))
    aligned = _cut(c, exponent - model.c_bits, model.c_rounding)
    if model.c_dropped_beyond is not None:
        aligned = jnp.where(_leading(c) < exponent - model.c_dropped_beyond, 0, aligned)
    total = exact = products + watch("accumulator", c, aligned)
    if model.normalized_bits is not None:
        total = _cut(total, _leading(total) - model.normalized_bits, "down")
    total = _cut(total, _leading(total) - model.result_bits, model.result_rounding)
    total = jnp.where(jnp.abs(total) < 2.0**128, total, total * jnp.inf)
    return watch("total", exact, jnp.where(jnp.isfinite(c), total, c))


def _add_infinities(c: Array, a: Piece, b: Piece, model: Model) -> Array:
    """Adds the products that are not finite, as IEEE 754 does."""
    products = _outer(jnp.multiply, a.values, b.values)
    if model.products_overflow:
        nominal = _outer(jnp.add, a.nominal, b.nominal).astype(jnp.int32)
        unscaled = nominal - _outer(jnp.add, a.exponents, b.exponents)
        huge = nominal + (jnp.abs(products) >= power_of_two(jnp.maximum(unscaled, -99) + 1)) >= 128
        products = jnp.where(huge & (products != 0), products * jnp.inf, products)
    return c + jnp.where(jnp.isfinite(products), 0, products).sum((1, 2, 3)).astype(jnp.float64)


def accumulate(a: Operand, b: Operand, c: Array, model: Model) -> Array:
    """`c + a.T @ b` as `model` computes it, from and to float32 patterns. Zero results are +0."""
    steps = plan(model, a.input, b.input)

    def step(index: Array, c: Array) -> Array:
        x, y = _slab(a, index, model, steps), _slab(b, index, model, steps)
        reach = sum(largest(materialize(slab.nominal.max(3))) for slab in (x, y))
        unusual = reach >= (127 if model.products_overflow else NOT_FINITE // 2)
        c = lax.cond(unusual, lambda: _add_infinities(c, x, y, model), lambda: c)
        return _step(c, x, y, model, steps)

    start = floats.signed_float64(floats.from_bits(c))
    total = lax.fori_loop(0, a.pieces(model.products_per_step), step, start)
    return jnp.where(total == 0, 0, floats.signed_bits(total))


def stages(
    a: Operand, b: Operand, c: Array, model: Model
) -> Iterator[tuple[int, list[str], Array, Array]]:
    """For one finite dot product: each step, the names of a stage's terms, and their two values."""
    steps, size = plan(model, a.input, b.input), model.products_per_step
    total, seen = floats.signed_float64(floats.from_bits(c)), list[Any]()

    def watch(stage: str, exact: Array, kept: Array) -> Array:
        seen.append((stage, exact, kept))
        return kept

    stride = steps.groups if model.interleaved_groups else 1
    order = sorted(range(size), key=lambda k: k % stride)
    for index in range(a.pieces(size)):
        x, y = (_slab(operand, jnp.int32(index), model, steps) for operand in (a, b))
        total = _step(total, x, y, model, steps, watch)
        numbers = {"product": [index * size + k for k in order], "group": range(steps.groups)}
        while seen:
            stage, exact, kept = seen.pop(0)
            yield index, [f"{stage} {n}" for n in numbers.get(stage, ())] or [stage], exact, kept
