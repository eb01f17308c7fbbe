"""Control over which loops XLA merges."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Tree = TypeVar("Tree")


def materialize(x: Tree) -> Tree:
    """Has a CPU store `x`, where XLA would compute it again inside each loop that reads it.

    An optimization barrier is not enough: jaxlib 0.10 removes those before it merges loops.
    """

    def on_cpu(x: Tree) -> Tree:
        return lax.cond(
            lax.optimization_barrier(True), lambda: x, lambda: jax.tree.map(jnp.zeros_like, x)
        )

    return lax.platform_dependent(x, cpu=on_cpu, default=lambda x: x)
