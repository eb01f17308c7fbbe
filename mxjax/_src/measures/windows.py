"""A tensor of any type and layout, read as float32 rows through windows that fit one batch."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mxjax._src.formats.packing import word_count
from mxjax._src.measures import batches
from mxjax._src.measures.batches import RUN, RUNS, run_count
from mxjax._src.measures.tensors import PROBE_SIZE
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.blocks import Blocks


class Unusable(Exception):
    """Why a tensor is skipped."""


class Window(NamedTuple):
    """Consecutive rows from `row` on, cut to some whole runs from `column` on."""

    row: int
    column: int
    box: tuple[slice, ...]


class Rows:
    """The vectors of a tensor along `axis`, in the order of its other axes. Nothing is copied."""

    def __init__(self, tensor: np.ndarray | MXArray, axis: int) -> None:
        if isinstance(tensor, MXArray):
            tensor = jax.tree.map(np.asarray, tensor)
        elif not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise Unusable(f"not floating-point ({tensor.dtype})")
        elif tensor.itemsize == 1:
            raise Unusable(f"already quantised ({tensor.dtype})")
        if tensor.size == 0 or not -tensor.ndim <= axis < tensor.ndim:
            raise Unusable(f"no values along axis {axis}")
        self.tensor, self.axis = tensor, axis % tensor.ndim
        self.length = tensor.shape[axis]
        self.count = tensor.size // self.length

    def windows(self, run: int = RUN) -> Iterator[Window]:
        """Covers the tensor once, cutting no `run`. A row's first `PROBE_SIZE` stay together."""
        others = [n for i, n in enumerate(self.tensor.shape) if i != self.axis]
        width = max(run_count(PROBE_SIZE, run), RUNS * RUN // run // self.count) * run
        for column in range(0, self.length, width):
            columns, row = slice(column, min(column + width, self.length)), 0
            most = RUNS * RUN // run // run_count(columns.stop - column, run)
            for box in _boxes(others, most):
                yield Window(row, column, (*box[: self.axis], columns, *box[self.axis :]))
                row += math.prod(side.stop - side.start for side in box)

    @np.errstate(over="ignore", invalid="ignore")
    def read(self, window: Window) -> np.ndarray:
        """A window's values, as a float32 matrix."""
        tensor, index = self.tensor, window.box
        part = _decode(tensor, index) if isinstance(tensor, MXArray) else tensor[index]
        return np.ascontiguousarray(_as_matrix(part.astype(np.float32, copy=False), self.axis))


def _as_matrix(x: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])


def _boxes(shape: list[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Cuts an array into boxes of up to `most` consecutive entries, in order."""
    sides = []
    for axis, size in enumerate(shape):
        step = max(most // math.prod(shape[axis + 1 :]), 1)
        sides.append([slice(i, min(i + step, size)) for i in range(0, size, step)])
    return itertools.product(*sides)


def _decode(array: Any, index: tuple[slice, ...]) -> np.ndarray:
    """`dequantize(array)[index]`, for an `MXArray` of NumPy arrays."""
    format, axis, bits = array.format, array.axis % array.ndim, array.format.element.bits
    blocks, wanted = Blocks(array.shape, format, array.axis), index[axis]
    start = wanted.start // RUN * RUN  # Only a run is sure to start at the start of a word.

    def along(part: slice) -> tuple[slice, ...]:
        return (*index[:axis], part, *index[axis + 1 :])

    covered = along(slice(start, wanted.stop))
    shape = [side.stop - side.start for side in covered]
    scales, tensor_scale = array.scales, array.tensor_scale
    if scales is not None:
        sizes = map(blocks.side, range(-array.ndim, 0))
        places = [np.arange(s.start, s.stop) // n for s, n in zip(covered, sizes, strict=True)]
        scales = scales[tuple(slice(place[0], place[-1] + 1) for place in places)]
        for i in blocks.axes:
            scales = scales.take(places[i] - places[i][0], i)
        scales = _as_matrix(scales, axis)
    if tensor_scale is not None:
        tensor_scale = np.expand_dims(tensor_scale, tuple(range(tensor_scale.ndim, array.ndim)))
        tensor_scale = _as_matrix(np.broadcast_to(tensor_scale, array.shape)[covered], axis)
    words = slice(word_count(start, bits), word_count(wanted.stop, bits))
    data = _as_matrix(array.data[covered if bits == 8 else along(words)], axis)
    values = batches.decoded(data, scales, tensor_scale, format)
    values = values[:, wanted.start - start : wanted.stop - start]
    return np.moveaxis(values.reshape(*shape[:axis], *shape[axis + 1 :], -1), -1, axis)
