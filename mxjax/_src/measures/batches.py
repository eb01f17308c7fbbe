"""Quantising and decoding matrices of any shape, with programs that are compiled for one.

Rows are cut into *runs*, which hold whole blocks and fill whole words. Runs are then independent of
each other, so they are stacked into batches of a fixed size.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax._src.formats import Format
from mxjax._src.formats.scales import storage
from mxjax._src.measures.tensors import clips
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.parts import encode, unpack
from mxjax._src.quantize.quantizer import as_quantizer
from mxjax._src.units.matrices import Matrices, Piece
from mxjax._src.units.model import Input
from mxjax._src.xla.primitive import wide_types

RUN = 32  # The shortest run.
RUNS = 2048  # Of those in a batch, which should stay in cache.


class Quantized(NamedTuple):
    """A matrix in some format. Each row is padded with zeros to whole runs."""

    values: np.ndarray
    clipped: np.ndarray
    codes: np.ndarray
    scales: np.ndarray | None
    tensor_scale: np.ndarray | None


def run_length(*formats: Format) -> int:
    """The shortest run that holds whole blocks of these formats."""
    return math.lcm(RUN, *(format.block_size or 1 for format in formats))


def run_count(length: int, run: int = RUN) -> int:
    """How many runs hold a row."""
    return (length + run - 1) // run


def quantized(rows: np.ndarray, format: Format, largest: np.float32) -> Quantized:
    """Quantises finite float32 rows of a tensor whose largest magnitude is `largest`."""
    if format.tiled:
        raise ValueError(f"Tiles span rows, so {format} has no runs. Use blocks along one axis.")
    run = run_length(format)
    kernel = functools.partial(_quantize, largest=largest, format=format)
    return Quantized(*_by_batches(kernel, run_count(rows.shape[1], run), (rows, run), run=run))


def piece(x: Quantized, format: Format) -> Piece:
    """Quantised rows as a matrix unit sees them."""
    scales = x.scales, RUN // (format.block_size or RUN)
    kernel = functools.partial(_piece, input=Input.of(format))
    fields = _by_batches(kernel, x.codes.shape[1] // RUN, (x.codes, RUN), scales)
    return Piece(*(np.ascontiguousarray(field.T)[None] for field in fields))  # type: ignore[arg-type]


def decoded(
    data: np.ndarray, scales: np.ndarray | None, tensor_scale: np.ndarray | None, format: Format
) -> np.ndarray:
    """Rows of packed `data` as float32, padded to whole runs. Each value has its own scales."""
    width = RUN if format.element.bits == 8 else format.element.bits
    single = Format(format.element, 1 if format.block else None, format.scale, format.tensor_scale)
    kernel = functools.partial(_decode, format=single)
    count = (data.shape[1] + width - 1) // width
    return _by_batches(kernel, count, (data, width), (scales, RUN), (tensor_scale, RUN))[0]


def _by_batches(
    kernel: Callable[..., Any], count: int, *inputs: tuple[np.ndarray | None, int], run: int = RUN
) -> list[Any]:
    """Applies `kernel` to matrices with `count` runs in a row, each with its width of a run.

    A run stands for `run` values. Of the kernel's results, those with a row for each run become
    matrices again.
    """
    first = inputs[0][0]
    assert first is not None
    rows, runs = len(first), len(first) * count
    batch = max(RUNS * RUN // run, 1)
    size = (runs + batch - 1) // batch * batch

    def stack(x: np.ndarray, width: int) -> np.ndarray:
        padded = np.zeros((size, width), x.dtype)
        padded[:runs].reshape(rows, -1)[:, : x.shape[1]] = x
        return padded

    def unstack(*parts: Array | None) -> np.ndarray | None:
        if parts[0] is None or parts[0].ndim == 0:
            return None if parts[0] is None else np.asarray(parts[0])
        whole = np.asarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)  # type: ignore[arg-type]
        return whole[:runs].reshape(rows, -1)

    stacked = [None if x is None else stack(x, width) for x, width in inputs]
    with wide_types():
        results = [
            kernel(*(None if x is None else x[start : start + batch] for x in stacked))
            for start in range(0, size, batch)
        ]
    return list(map(unstack, *results, strict=True))


@functools.partial(jax.jit, static_argnames="format")
def _quantize(runs: Array, largest: Array, format: Format) -> tuple[Array | None, ...]:
    how = None, as_quantizer(format), -1
    tensor_scale = None
    if format.tensor_scale:
        tensor_scale = encode(largest[None], None, None, *how).tensor_scale
    parts = encode(runs, None, tensor_scale, *how)
    block, scale = parts.scales.block, format.scale
    assert parts.scaled is not None
    results = (
        parts.values(runs.dtype),
        clips(parts.scaled, format),
        parts.code.astype(storage(format.element)),
        None if block is None or scale is None else block.astype(storage(scale)),
    )
    return *(None if x is None else x.reshape(len(runs), -1) for x in results), tensor_scale


@functools.partial(jax.jit, static_argnames="input")
def _piece(codes: Array, scales: Array | None, input: Input) -> list[Array]:
    operand = Matrices(
        codes[..., None], None if scales is None else scales[..., None], input, True, RUN
    )
    return [field[..., 0] for field in operand.whole()]


@functools.partial(jax.jit, static_argnames="format")
def _decode(
    data: Array, scales: Array | None, tensor_scale: Array | None, format: Format
) -> list[Array]:
    array = MXArray(data, scales, tensor_scale, format, -1, RUN)
    return [unpack(array).values(jnp.dtype(jnp.float32))]
