"""Control over which loops and branches XLA merges."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Tree = TypeVar("Tree")


def materialize(x: Tree) -> Tree:
    """Has a CPU store `x`, where XLA would compute it again inside each loop that reads it.

    An optimization barrier is not enough: jaxlib 0.10 removes those before it merges loops.
    """
    if all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(x)):
        return x

    def on_cpu(x: Tree) -> Tree:
        # XLA cannot tell that this loop never runs, and a loop needs no copy of its state.
        never = lax.optimization_barrier(False)
        return lax.while_loop(lambda _: never, lambda x: jax.tree.map(jnp.zeros_like, x), x)

    return lax.platform_dependent(x, cpu=on_cpu, default=lambda x: x)


def transposed(x: Array) -> Array:
    """`x.mT`, which a CPU really moves, where XLA would only relabel the axes."""

    def on_cpu(x: Array) -> Array:
        return lax.cond(lax.optimization_barrier(True), lambda: x, lambda: jnp.zeros_like(x))

    return lax.platform_dependent(x.mT, cpu=on_cpu, default=lambda x: x)


@jax.custom_batching.custom_vmap
def largest(x: Array) -> Array:
    """The maximum, over any `vmap` too, so that a branch that it steers stays a branch."""
    return jnp.zeros((), x.dtype) if x.size == 0 else x.max()


@largest.def_vmap
def _(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    return largest(x), False
