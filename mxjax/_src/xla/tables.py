"""Searching and indexing small constant tables, in forms that join the loop around them."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax._src.xla.cuda import on_cuda

LONGEST_CHAIN = 32


def count_below(limits: np.ndarray, x: Array) -> Array:
    """How many of a few rising limits are at most each of `x`."""
    if len(limits) > LONGEST_CHAIN:
        count = jnp.zeros_like(x, jnp.int32)
        for bit in reversed(range(len(limits).bit_length())):
            more = count + (1 << bit)
            count = jnp.where((more <= len(limits)) & (look_up(limits, more - 1) <= x), more, count)
        return count
    # A binary search, whose answers so far select the next limit.
    answers: list[Array] = []
    padded = np.append(limits, [np.nan] * len(limits)).astype(limits.dtype)
    count = jnp.zeros_like(x, jnp.int32)
    for bit in reversed(range(len(limits).bit_length())):
        rivals = padded[(1 << bit) - 1 :: 2 << bit][: 1 << len(answers)]
        answers.insert(0, x >= _selected(rivals, answers))
        count = jnp.where(answers[0], count | (1 << bit), count)
    return count


def look_up(table: Any, index: Array, *, unpacked: bool = False) -> Array:
    """`table[index]`. A short one is a chain of selections, which joins the loop around it.

    Not so on a GPU for an index that was just `unpacked`, whose bits XLA would store.
    """
    if len(table) > LONGEST_CHAIN or (unpacked and on_cuda()):
        sharding = jax.typeof(index).sharding
        spec = sharding.spec if sharding.mesh.explicit_axes else None
        return (
            jnp.asarray(table)
            .at[index]
            .get(mode="clip", out_sharding=spec, wrap_negative_indices=False)
        )
    bits = [index & (1 << bit) != 0 for bit in range((len(table) - 1).bit_length())]
    return jnp.broadcast_to(_selected(table, bits), index.shape)


def _selected(table: Any, bits: list[Array]) -> Any:
    """The entry at the index that has these bits, lowest first."""
    level = list(table)
    for odd in bits:
        pairs = itertools.zip_longest(level[::2], level[1::2])
        level = [low if high is None else jnp.where(odd, high, low) for low, high in pairs]
    return level[0]
