"""Lets helpers inside a primitive take another form on NVIDIA's GPUs, and shapes the kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import core
from jax.interpreters import batching, mlir

from mxjax._src.xla.fusion import materialize

# JAX's caches tell its values apart, so no trace for a GPU is ever reused for a CPU.
_tracing = jax.make_user_context(False)


def on_cuda() -> bool:
    """Whether a lowering for CUDA is being traced. Float32 arithmetic then keeps subnormals."""
    return bool(_tracing.value)


def for_cuda(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, as a lowering for CUDA."""

    def lowering(*args: Any, **params: Any) -> Any:
        with _tracing(True):
            return function(*args, **params)

    return lowering


def stored[Tree](x: Tree) -> Tree:
    """`materialize`, on a GPU too, where it ends the kernel that computes `x`."""
    return lax.optimization_barrier(x) if on_cuda() else materialize(x)


def repeated(x: Array, elements: Array) -> Array:
    """32-bit `x` for each of int32 `elements`, so that what follows joins the loop over those.

    XLA would give a division on the smaller array a kernel of its own, and on a GPU any step.
    """
    return (x.view(jnp.int32) + _zeros(elements)).view(x.dtype)


def inside(x: Array, elements: Array) -> Array:
    """`repeated`, on a GPU only."""
    return repeated(x, elements) if on_cuda() else x


def pinned(x: Array, other: Array) -> Array:
    """Integers whose shape a GPU keeps for the steps that follow, as `other` broadcasts to it.

    XLA would take some of those before the reshape that made `x`, and then store their result.
    """
    return x | _zeros(other.view(jnp.int32)).astype(x.dtype) if on_cuda() else x


def fused_maximum(magnitudes: Array, axis: int) -> Array:
    """The maximum along an axis, at every position, in the form that XLA takes for a softmax.

    All the work around it then becomes one Triton kernel, which reads its input once. That work
    must have no shifts and no unsigned integers, or XLA stores this result.
    """
    turn = (lambda x: x) if axis == -1 else (lambda x: _row_major_p.bind(x))
    rows = turn(magnitudes.swapaxes(axis, -1))
    return turn(_zeros(rows) + rows.max(-1, keepdims=True)).swapaxes(axis, -1)


def _zeros(x: Array) -> Array:
    """XLA cannot tell that these are zeros. LLVM can, and does the work on each value once."""
    return jnp.minimum(x & 1, 0)


def _lower_row_major(context: Any, x: Any) -> Any:
    if context.module_context.lowering_parameters.for_export:  # It refuses layout constraints.
        return [x]
    layout = Layout(tuple(range(context.avals_in[0].ndim)))
    return mlir.lower_fun(lambda x: [with_layout_constraint(x, layout)])(context, x)


_row_major_p = core.Primitive("mx_row_major")
_row_major_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_row_major_p, _lower_row_major)
batching.primitive_batchers[_row_major_p] = lambda args, axes: (
    _row_major_p.bind(jnp.moveaxis(args[0], axes[0], 0)),
    0,
)
