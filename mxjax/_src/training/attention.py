"""Attention's two matmuls, quantised so that no scale is shared between tokens.

A masked token then cannot change another's output, whatever the mask.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import Format
from mxjax._src.formats.floats import power_of_two
from mxjax._src.quantize.ops import quantize
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.training.dot import linear
from mxjax._src.training.recipe import Matmul, Recipe, per_vector


def scores(queries: Array, keys: Array, key: Array | None, recipe: Recipe) -> Array:
    """`queries @ keys`. Its blocks run within a token, so only tiles and tensor scales must go."""
    forward = recipe.per_token().forward
    forward = dataclasses.replace(forward, rhs=per_vector(forward.rhs))
    return linear(queries, keys, key, dataclasses.replace(recipe, forward=forward))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def mix(weights: Array, values: Array, key: Array | None, recipe: Recipe) -> Array:
    """`weights @ values`, whose blocks would run across tokens.

    Each token's values get one power-of-two scale instead, which moves into that token's weights.
    The matmul then sees values under scales of 1. A forward transform would mix tokens, and is
    left out along with QuEST, which relies on it.
    """
    lhs, rhs = per_vector(recipe.forward.lhs), recipe.forward.rhs
    weights, values = weights.astype(jnp.float32), values.astype(jnp.float32)
    if lhs is not None and lhs.scale_rule.startswith("quest"):
        lhs = dataclasses.replace(lhs, scale_rule="rceil")
    if rhs is not None:
        largest = jnp.abs(values).max(-1, keepdims=True, initial=0)
        code = quantize(largest, Quantizer(Format(rhs.format.element, 1), "rceil")).scales
        assert code is not None
        exponent = jnp.clip(code.astype(jnp.int32) - 127, -100, 126)
        weights, values = weights * power_of_two(exponent).mT, values * power_of_two(-exponent)
        rhs = Quantizer(rhs.format, "unit", rhs.rounding, hardware=rhs.hardware)
    forward = Matmul(lhs, per_vector(rhs), recipe.forward.hardware)
    return linear(weights, values, key, Recipe(forward))


def _mix_backward(recipe: Recipe, residuals: Any, dy: Array) -> tuple[Array, Array, None]:
    *operands, key = residuals
    backward = functools.partial(
        linear, key=key, recipe=Recipe(Matmul(), recipe.dgrad, recipe.wgrad)
    )
    weights, values = jax.vjp(backward, *operands)[1](dy)
    return weights, values, None


mix.defvjp(lambda *args: (mix(*args), args[:3]), _mix_backward)
