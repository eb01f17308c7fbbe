"""Control over which loops XLA merges."""

import jax.numpy as jnp
from jax import Array, lax


def materialize(x: Array) -> Array:
    """Has a CPU store `x`, where XLA would compute it again inside each loop that reads it.

    An optimization barrier is not enough: jaxlib 0.10 removes those before it merges loops.
    """

    def on_cpu(x: Array) -> Array:
        return lax.cond(lax.optimization_barrier(True), lambda: x, lambda: jnp.zeros_like(x))

    return lax.platform_dependent(x, cpu=on_cpu, default=lambda x: x)
