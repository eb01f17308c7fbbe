"""`jax.random.fold_in` for programs that have hundreds of them."""

from typing import Any

import jax
from jax import Array

from mxjax._src.xla.apart import on_one_device
from mxjax._src.xla.primitive import Primitive


class _Unrolled(Primitive):
    """A CPU gets Threefry as a loop, and XLA compiles each loop anew. Others get straight code."""

    def lower_for_cpu(self, context: Any, *leaves: Any, **params: Any) -> Any:
        if on_one_device(context.module_context):  # Elsewhere it would merge into larger loops.
            context = context.replace(platforms=("interpreter",))
        return super().lower_for_cpu(context, *leaves, **params)


_fold_in_p = _Unrolled("mx_fold_in", jax.random.fold_in, once=True)


def fold_in(key: Array, number: Array | int) -> Array:
    """The same key as `jax.random.fold_in` gives."""
    return _fold_in_p(key, number)[0]
