"""The one accumulation algorithm.

Each step has three parts, in the narrowest type that serves: the products' largest exponents in
int8; the products, aligned, cut and summed in int32; and the accumulator in float64, which holds
every intermediate sum exactly and knows float32's subnormals as ordinary numbers.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mxjax._hardware.model import EXACT_BITS, Cut, Input, Model
from mxjax._hardware.operand import Operand, exponent_of, largest
from mxjax.formats import floats
from mxjax.formats.floats import power_of_two
from mxjax.formats.fusion import materialize
from mxjax.formats.packing import resize

ZERO = -64  # The nominal exponent of a zero. Any sum that includes it is at most NO_PRODUCT.
NO_PRODUCT = -48
NO_EXPONENT = -600  # Below every real exponent, yet a normal float64.

ROUND: dict[Cut, Callable[[Array], Array]] = {
    "toward_zero": jnp.trunc,
    "down": jnp.floor,
    "nearest_even": jnp.rint,
}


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
    above = 2 + len(significands)  # Bits of a product above its nominal exponent.
    top = a.element.emax + b.element.emax
    bits, exact_bits = model.group_bits, None
    if _ungrouped(model):
        group, bits = step, model.sum_bits
    elif bits is None:
        smallest = a.element.value(1) * b.element.value(1)
        bits = exact_bits = sum(significands) - int(math.log2(smallest))
    if exact_bits is not None or model.group_exponent == "scales":
        above += top
    stride = step // group if model.interleaved_groups else 1
    if bits + above + group.bit_length() - 1 > EXACT_BITS or (
        exact_bits is not None and group * stride > block
    ):
        raise ValueError(
            f"{model} would overflow when it sums a group of {a} times {b}. Give it fewer "
            "group_bits, in place of None, or fewer products_per_group."
        )
    spare = 31 - bits - above
    length = max(min(group, block // stride, 1 << spare if spare >= 3 else group), 1)
    dtype = jnp.int32 if spare >= length.bit_length() - 1 else jnp.float64
    return Plan(step // group, group // length, length, dtype, exact_bits)


def _block(a: Input, b: Input) -> int:
    return math.gcd(a.block or 128, b.block or 128, 128)


def _ungrouped(model: Model) -> bool:
    return model.products_per_group == 1 and model.group_bits is None


class Slab(NamedTuple):
    """One step of an operand: `[batch, groups, runs, length, rows]`, with one exponent per run."""

    values: Array
    nominal: Array
    exponents: Array


def _slabs(x: Operand, model: Model, plan: Plan) -> Slab:
    """All steps of an operand, stacked along a new first axis."""
    batch, k, rows = x.values.shape
    steps = math.ceil(k / model.products_per_step)
    length = steps * model.products_per_step

    def arrange(per_product: Array) -> Array:
        padded = resize(per_product, 1, length)
        if model.interleaved_groups:
            padded = padded.reshape(batch, steps, -1, plan.groups, rows).swapaxes(2, 3)
        return padded.reshape(batch, steps, *plan[:3], rows).swapaxes(0, 1)

    values = arrange(x.values)
    nominal = jnp.where(values == 0, jnp.int8(ZERO), arrange(x.nominal))
    return Slab(values, nominal, arrange(x.exponents_per(1, length))[..., :1, :])


def _outer(function: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    return function(a[..., :, None], b[..., None, :])


def _cut(x: Array, exponent: Array, rounding: Cut) -> Array:
    """`x` as a multiple of `2**exponent`."""
    return ROUND[rounding](x * power_of_two(-exponent)) * power_of_two(exponent)


def _leading(x: Array) -> Array:
    return jnp.maximum(exponent_of(x), -126)


def _step(c: Array, a: Slab, b: Slab, model: Model, plan: Plan) -> Array:
    """Adds one step's products to finite accumulators. Arrays are `[batch, group, run, M, N]`."""
    scales = _outer(jnp.add, a.exponents, b.exponents)[:, :, :, 0]
    nominal = _outer(jnp.add, a.nominal, b.nominal).max(3).astype(jnp.int32)
    own = nominal + scales if model.group_exponent == "largest" else scales
    of_group = _over_axis(jnp.maximum, jnp.where(nominal > NO_PRODUCT, own, NO_EXPONENT), 2)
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

    groups = _over_axis(jnp.add, sums.astype(jnp.float64) * power_of_two(unit.astype(jnp.int64)), 2)
    exponent = of_sum.astype(jnp.int64)
    if not _ungrouped(model):
        groups = _cut(groups, exponent - model.sum_bits, model.sum_rounding)
    return _add_and_round(_over_axis(jnp.add, groups, 1), exponent, c, model)[:, 0, 0]


def _over_axis(function: Callable[[Array, Array], Array], x: Array, axis: int) -> Array:
    """A short reduction, spelled out so that it joins the loop around it."""
    return functools.reduce(function, [lax.index_in_dim(x, i, axis) for i in range(x.shape[axis])])


def _add_and_round(products: Array, exponent: Array, c: Array, model: Model) -> Array:
    if model.late_sum_bits is not None:
        exponent = jnp.maximum(exponent, _leading(c))
        products = _cut(products, exponent - model.late_sum_bits, "down")
    aligned = _cut(c, exponent - model.c_bits, model.c_rounding)
    if model.c_dropped_beyond is not None:
        aligned = jnp.where(_leading(c) < exponent - model.c_dropped_beyond, 0, aligned)
    total = products + aligned
    if model.normalized_bits is not None:
        total = _cut(total, _leading(total) - model.normalized_bits, "down")
    total = _cut(total, _leading(total) - model.result_bits, model.result_rounding)
    total = jnp.where(jnp.abs(total) < 2.0**128, total, total * jnp.inf)
    return jnp.where(jnp.isfinite(c), total, c)


def _add_infinities(c: Array, a: Slab, b: Slab, model: Model) -> Array:
    """Adds the products that are not finite, as IEEE 754 does."""
    products = _outer(jnp.multiply, a.values, b.values)
    if model.products_overflow:
        nominal = _outer(jnp.add, a.nominal, b.nominal).astype(jnp.int32)
        carry = jnp.abs(products) >= power_of_two(jnp.maximum(nominal, NO_PRODUCT) + 1)
        huge = nominal + carry + _outer(jnp.add, a.exponents, b.exponents) >= 128
        products = jnp.where(huge & (products != 0), products * jnp.inf, products)
    return c + jnp.where(jnp.isfinite(products), 0, products).sum((1, 2, 3)).astype(jnp.float64)


def _reach(x: Slab) -> Array:
    """The largest exponent in each step; absurdly large if a value is not finite."""
    exponents = jnp.where(jnp.isfinite(x.values), x.nominal + x.exponents, 10_000)
    return exponents.max(range(1, exponents.ndim))


def accumulate(a: Operand, b: Operand, c: Array, model: Model) -> Array:
    """`c + a.T @ b` as `model` computes it, from and to float32 patterns. Zero results are +0."""
    steps = plan(model, a.input, b.input)
    left, right = _slabs(a, model, steps), _slabs(b, model, steps)
    unusual = _reach(left) + _reach(right) >= (127 if model.products_overflow else 5_000)

    def step(c: Array, slabs: tuple[Slab, Slab, Array]) -> tuple[Array, None]:
        x, y, unusual = slabs
        c = lax.cond(largest(unusual), lambda: _add_infinities(c, x, y, model), lambda: c)
        return _step(c, x, y, model, steps), None

    total, _ = lax.scan(step, floats.signed_float64(floats.from_bits(c)), (left, right, unusual))
    bits = floats.signed_bits(total)
    return jnp.where(total == 0, 0, bits)
