"""Lets the helpers inside a primitive take another form on NVIDIA's GPUs."""

from collections.abc import Callable
from typing import Any

import jax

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
