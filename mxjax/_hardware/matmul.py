"""Whole matmuls in a model's or in ideal arithmetic."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._hardware import certainty
from mxjax._hardware.accumulate import accumulate
from mxjax._hardware.ideal import ideal
from mxjax._hardware.model import Model
from mxjax._hardware.operand import Operand, by_tiles, contract
from mxjax.formats import floats

# Results per tile. A CPU's step should stay in its cache; matmuls and GPUs want more at once.
CACHED_TILE = 1 << 16
LARGE_TILE = 1 << 20


def _tile(platform: str | None) -> int:
    return CACHED_TILE if platform == "cpu" else LARGE_TILE


def multiply(a: Operand, b: Operand, c: Array, model: Model | None, platform: str | None) -> Array:
    """`c + a.T @ b` by a model, or else ideally, from and to float32 patterns `[batch, M, N]`."""
    if c.size == 0 or a.values.shape[1] == 0:
        return c
    if c.shape[2] < min(c.shape[1], 64):  # Vectors run along N, and the arithmetic is symmetric.
        return multiply(b, a, c.mT, model, platform).mT
    if model is None:
        bits, nan = by_tiles(ideal, a, b, c, LARGE_TILE), floats.NAN
    else:

        def plain() -> Array:
            total = contract(*(x.exact().astype(jnp.float32) for x in (a, b))) + floats.from_bits(c)
            return jnp.where(total == 0, 0, floats.to_bits(total))

        def stepwise() -> Array:
            return by_tiles(functools.partial(accumulate, model=model), a, b, c, _tile(platform))

        bits = lax.cond(certainty.all_certain(a, b, c, model), plain, stepwise)
        nan = int(np.uint32(model.nan_bits).view(np.int32))
    return jnp.where(bits & floats.MAGNITUDE > floats.INF, nan, bits)


def certain_outputs(a: Operand, b: Operand, c: Array, model: Model, platform: str | None) -> Array:
    """For each result of `multiply`, whether nothing is rounded on the way to it."""
    if c.size == 0 or a.values.shape[1] == 0:
        return jnp.ones_like(c, bool)

    def one_tile(a: Operand, b: Operand, c: Array) -> Array:
        return certainty.certain(a, b, c, model).astype(c.dtype)

    return by_tiles(one_tile, a, b, c, _tile(platform)).astype(bool)
