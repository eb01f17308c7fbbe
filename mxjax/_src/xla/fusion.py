"""Control over which loops and branches XLA merges."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.scheduling_groups import xla_metadata_call
from jax.extend import core
from jax.interpreters import batching, mlir


class Identity(Protocol):
    def __call__[Tree](self, x: Tree) -> Tree: ...


def _on_cpu(function: Callable[[Any], Any]) -> Identity:
    """The identity on pytrees, which a CPU computes as `function` of their leaves."""
    primitive = core.Primitive(f"mx_{function.__name__}")
    primitive.multiple_results = True
    primitive.def_impl(lambda *leaves: leaves)
    primitive.def_abstract_eval(lambda *avals: avals)
    batching.primitive_batchers[primitive] = lambda leaves, axes: (primitive.bind(*leaves), axes)
    mlir.register_lowering(primitive, lambda context, *leaves: leaves)

    def lowering(*leaves: Array) -> Any:
        with jax.enable_x64(True):
            return function(leaves)

    mlir.register_lowering(primitive, mlir.lower_fun(lowering), platform="cpu")

    def bind[Tree](x: Tree) -> Tree:
        leaves, tree = jax.tree.flatten(x)
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        return jax.tree.unflatten(tree, primitive.bind(*leaves)) if traced else x

    bind.__doc__ = function.__doc__
    return bind


@_on_cpu
def materialize(x: Any) -> Any:
    """Has a CPU store `x`, where XLA would compute it again inside each loop that reads it.

    An optimization barrier is not enough: jaxlib 0.10 removes those before it merges loops. No
    loop reaches across a call, and one that hands its argument back copies nothing.
    """
    return xla_metadata_call(lax.optimization_barrier, inlineable="false")(x)


@_on_cpu
def keep_shape(x: Any) -> Any:
    """Stops XLA from moving a reshape down the operations that follow.

    It moves one by a single operation in each pass over the whole program, which is slow.
    """
    return lax.optimization_barrier(x)


@_on_cpu
def _laid_out(x: Any) -> Any:
    always = lax.optimization_barrier(True)
    return lax.cond(always, lambda: x, lambda: jax.tree.map(jnp.zeros_like, x))


def transposed(x: Array) -> Array:
    """`x.mT`, which a CPU really moves, where XLA would only relabel the axes."""
    return _laid_out(x.mT)


@jax.custom_batching.custom_vmap
def largest(x: Array) -> Array:
    """The maximum, over any `vmap` too, so that a branch that it steers stays a branch."""
    return jnp.zeros((), x.dtype) if x.size == 0 else x.max()


@largest.def_vmap
def _(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    return largest(x), False
