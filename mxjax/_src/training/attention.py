"""Attention's two matmuls, quantised so that no scale is shared between tokens.

A masked token then cannot change another's output, whatever the mask.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import Element, Format
from mxjax._src.formats.element import Codebook
from mxjax._src.formats.floats import power_of_two
from mxjax._src.matmul.operand import Operand
from mxjax._src.matmul.ops import matmul
from mxjax._src.quantize.array import store
from mxjax._src.quantize.ops import quantize
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.training.custom import OwnQuantizer
from mxjax._src.training.linear import Call, linear, operand, reported
from mxjax._src.training.recipe import Matmul, Recipe, per_vector
from mxjax._src.units.devices import Device


def scores(queries: Array, keys: Array, call: Call, recipe: Recipe) -> Array:
    """`queries @ keys`. Its blocks run within a token, so only tiles and tensor scales must go."""
    forward = recipe.per_token().forward
    forward = dataclasses.replace(forward, rhs=per_vector(forward.rhs, -2))
    return linear(queries, keys, call, dataclasses.replace(recipe, forward=forward))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def mix(weights: Array, values: Array, call: Call, recipe: Recipe) -> Array:
    """`weights @ values`, whose blocks would run across tokens.

    Each token's values get one power-of-two scale instead, which moves into that token's weights.
    The matmul then sees values under scales of 1. A forward transform would mix tokens, and is
    left out; a scale rule that relies on one names its stand-in. A user's whole quantiser is called
    on each token's values.
    """
    lhs, rhs, hardware = recipe.per_token().forward.lhs, recipe.forward.rhs, recipe.forward.hardware
    weights, values, key = weights.astype(jnp.float32), values.astype(jnp.float32), call.key
    weights = jnp.where((values != 0).any(-1)[..., None, :], weights, 0)  # A mask may be on these.
    if isinstance(lhs, Quantizer):
        lhs = dataclasses.replace(lhs, scale_rule=lhs.rule.without_transform)
    if isinstance(rhs, OwnQuantizer):
        own = operand(values, per_vector(rhs, -1), -1, key, 1)
        # A device takes no floats, so it gets these in the format that they came in.
        rhs = Quantizer(own.format) if own.format and isinstance(hardware, Device) else None
        values = own.values()
    if rhs is not None and not rhs.format.wide:
        exponent = _exponents(values, rhs.format.element)
        weights, values = weights * power_of_two(exponent).mT, values * power_of_two(-exponent)
        rhs = Quantizer(rhs.format, "unit", rhs.rounding, hardware=rhs.hardware)
    left = operand(weights, lhs, -1, key, 0)
    left = left if lhs is None else _keeping_zeros(left, weights)
    right = operand(values, per_vector(rhs, -2), -2, key, 1)
    y = matmul(left, right, hardware=hardware)
    return reported(recipe.forward, (weights, values), (left, right), y, call)


def _exponents(values: Array, element: Element) -> Array:
    """For each token, the least power of two under which its values do not clip."""
    if isinstance(element, Codebook):  # Only its largest magnitude counts, and E8M0 needs a zero.
        element = Codebook([0, element.max])
    largest = jnp.abs(values).max(-1, keepdims=True, initial=0)
    code = quantize(largest, Quantizer(Format(element, 1), "rceil")).scales
    assert code is not None
    return jnp.clip(code.astype(jnp.int32) - 127, -100, 126)


def _keeping_zeros(left: Operand, weights: Array) -> Operand:
    """A masked token's weight must stay zero, which a codebook or a user's quantiser may not do."""
    if left.quantizer is not None and 0 in left.quantizer.format.element.grid:
        return left
    if not (left.packed and left.x.format.narrow):
        return Operand(jnp.where(weights == 0, 0, left.values()))
    data = store(jnp.where(weights == 0, 0, left.x.codes), left.x.format.element.bits, -1)
    return Operand(dataclasses.replace(left.x, data=data))


def _mix_backward(recipe: Recipe, residuals: Any, dy: Array) -> tuple[Array, Array, None]:
    *operands, call = residuals
    backward = functools.partial(
        linear, call=call, recipe=Recipe(Matmul(), recipe.dgrad, recipe.wgrad)
    )
    weights, values = jax.vjp(backward, *operands)[1](dy)
    return weights, values, None


mix.defvjp(lambda *args: (mix(*args), args[:3]), _mix_backward)
