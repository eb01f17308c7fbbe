"""Shows an observer the matmuls of a model's layers."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import nnx

from mxjax._src.training.observer import Observer
from mxjax.nnx.hooks import PerLayer
from mxjax.nnx.reaching import converted, stack_of


@contextlib.contextmanager
def watching(model: nnx.Module, observer: Observer) -> Iterator[None]:
    """Within this, every converted layer reports to `observer`, in any transformation of `model`.

    The observer is part of the model's structure, so split the model inside the block.
    """
    found = converted(model)
    before = [(controls.watcher, controls.index) for *_, controls in found]
    try:
        for path, module, controls in found:
            controls.watcher = observer, path
            if stack := stack_of(module, controls):
                controls.index = PerLayer(jnp.moveaxis(jnp.indices(stack), 0, -1))
        yield
        jax.effects_barrier()
    finally:
        for (*_, controls), (watcher, index) in zip(found, before, strict=True):
            controls.watcher, controls.index = watcher, index
