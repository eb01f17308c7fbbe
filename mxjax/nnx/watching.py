"""Shows an observer the matmuls of a model's layers."""

import contextlib
from collections.abc import Iterator

import jax
from flax import nnx

from mxjax._src.training.observer import Observer
from mxjax.nnx.hooks import converted, stack_indices, stack_shape


@contextlib.contextmanager
def watching(model: nnx.Module, observer: Observer) -> Iterator[None]:
    """Within this, every converted layer reports to `observer`, in any transformation of `model`.

    The observer is part of the model's structure, so split the model inside the block.
    """
    layers = converted(model)
    before = [(hook.watcher, hook.index) for _, _, hook in layers]
    try:
        for path, layer, hook in layers:
            hook.watcher, hook.index = (observer, path), stack_indices(stack_shape(layer))
        yield
        jax.effects_barrier()
    finally:
        for (_, _, hook), (watcher, index) in zip(layers, before, strict=True):
            hook.watcher, hook.index = watcher, index
