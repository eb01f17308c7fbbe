"""`quantization_error` for many formats, with no program for each shape and no copy of a tensor."""

import functools
import math
import operator
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from mxjax._src.formats import Format
from mxjax._src.formats.packing import word_count
from mxjax._src.formats.scales import storage
from mxjax._src.measures import batches
from mxjax._src.measures.tensors import (
    PROBE_SIZE,
    QuantizationError,
    activations,
    dots,
    float64,
    product_error,
    rounding_error,
)
from mxjax._src.measures.windows import Rows, Unusable, Window
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.blocks import Blocks


class Measured(NamedTuple):
    """A tensor's error in each format, a sample of its rows, and the format that it came in."""

    errors: list[QuantizationError]
    sample: np.ndarray
    stored_as: Format | None


def prepare(format: Format) -> None:
    """Compiles the program that quantises to `format`."""
    batches.quantized(np.zeros((1, 1), np.float32), format, np.float32(0))


def measure(
    tensor: np.ndarray | MXArray, axis: int, formats: Sequence[Format], sampled: int, pool: Executor
) -> Measured:
    """Measures a tensor along `axis`, and takes up to `sampled` rows evenly. Raises `Unusable`."""
    rows = Rows(tensor, axis)
    largest, sample = _scan(rows, math.ceil(rows.count / sampled))
    x = float64(activations(sample.shape[1]))
    rounded = [_rounded_activations(sample.shape[1], format) for format in formats]

    def in_window(window: Window) -> list[QuantizationError]:
        part, errors = rows.read(window), []
        exact = float64(part)
        probed = max(PROBE_SIZE - window.row, 0) if window.column == 0 else 0
        product = dots(x, exact[:probed, :PROBE_SIZE]) if probed else None
        for format, left in zip(formats, rounded, strict=True):
            found = batches.quantized(part, format, largest)
            decoded = float64(found.values[:, : part.shape[1]])
            error = rounding_error(exact, decoded, found.clipped)
            if product is not None:
                error += product_error(product, dots(left, decoded[:probed, :PROBE_SIZE]))
            errors.append(error)
        return errors

    totals = [QuantizationError(nbytes=_storage(rows, format)) for format in formats]
    for errors in pool.map(in_window, rows.windows(batches.run_length(*formats))):
        totals = list(map(operator.add, totals, errors, strict=True))
    return Measured(totals, sample, tensor.format if isinstance(tensor, MXArray) else None)


def _scan(rows: Rows, stride: int) -> tuple[np.float32, np.ndarray]:
    """The largest magnitude, and the start of every `stride`th row."""
    largest, sample = np.float32(0), []
    for window in rows.windows():
        part = rows.read(window)
        if not np.isfinite(top := np.abs(part).max()):
            raise Unusable("NaN, infinite or beyond float32")
        largest = max(largest, top)
        if window.column == 0:
            sample.append(part[-window.row % stride :: stride, :PROBE_SIZE].copy())
    return largest, np.vstack(sample)


@functools.lru_cache(maxsize=64)
def _rounded_activations(length: int, format: Format) -> np.ndarray:
    x = activations(length)
    return float64(batches.quantized(x, format, np.abs(x).max()).values[:, :length])


def _storage(rows: Rows, format: Format) -> int:
    """The `nbytes` of the `MXArray` that is never made."""
    bits, blocks = format.element.bits, Blocks((rows.count, rows.length), format, -1)
    row = rows.length if bits == 8 else 4 * word_count(rows.length, bits)
    scales = math.prod(blocks.scales_shape) * storage(format.scale).itemsize if format.scale else 0
    return rows.count * row + scales + 4 * format.tensor_scale
