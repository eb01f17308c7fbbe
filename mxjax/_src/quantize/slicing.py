"""Parts of an `MXArray`, still packed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax._src.quantize.blocks import Blocks

Store = Callable[[Array, int, int], Array]  # Packs codes of some width along an axis.


def sliced(array: Any, index: Any, store: Store) -> Any:
    """`array[index]`."""
    for axis, entry in _per_axis(index, array.shape):
        array = _take(array, axis, entry, store)
    return array


def _per_axis(index: Any, shape: tuple[int, ...]) -> list[tuple[int, Any]]:
    """Each axis that an index touches, counted from the end and in rising order, with its entry."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if (at := next((i for i, entry in enumerate(entries) if entry is ...), None)) is not None:
        entries[at : at + 1] = [slice(None)] * (len(shape) - len(entries) + 1)
    entries = [np.asarray(entry) if isinstance(entry, list) else entry for entry in entries]
    arrays = [entry for entry in entries if not isinstance(entry, slice | int | np.integer)]
    plain = all(
        hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.integer) and x.ndim <= 1 for x in arrays
    )
    if len(entries) > len(shape) or len(arrays) > 1 or not plain:
        raise IndexError(
            f"An MXArray of shape {shape} takes slices, integers and one list of integers; "
            f"got {index!r}."
        )
    for entry, size in zip(entries, shape, strict=False):
        if isinstance(entry, int | np.integer) and not -size <= entry < size:
            raise IndexError(f"The index {entry} is beyond an axis of length {size}.")
    whole = slice(None)
    return [
        (i, x)
        for i, x in enumerate(entries, -len(shape))
        if not (isinstance(x, slice) and x == whole)
    ]


def _take(array: Any, axis: int, entry: Any, store: Store) -> Any:
    """Indexes one axis, counted from the end."""
    blocks = Blocks(array.shape, array.format, array.axis)
    size, in_scales = array.shape[axis], entry
    if axis in (*blocks.axes, array.axis):
        side = blocks.side(axis)
        start, stop, step = entry.indices(size) if isinstance(entry, slice) else (0, 0, 0)
        if not step or side > 1 and (step != 1 or start % side or stop % side and stop != size):
            raise IndexError(
                f"Along axis {axis}, {array} takes only slices of whole blocks of {side}; got "
                f"{entry!r}. Dequantise it first."
            )
        in_scales = entry if side == 1 else slice(start // side, -(-stop // side))

    def take(x: Array, entry: Any) -> Array:
        return jnp.asarray(x)[..., entry, *[slice(None)] * (-1 - axis)]

    changes: dict[str, Any] = {}
    if array.scales is not None:
        changes["scales"] = take(array.scales, in_scales)
    if axis == array.axis:
        codes = take(array.codes, entry)
        changes.update(data=store(codes, array.format.element.bits, axis), length=codes.shape[axis])
    else:
        changes["data"] = take(array.data, entry)
        changes["axis"] = array.axis + (array.ndim - changes["data"].ndim) * (axis > array.axis)
    scale, at = array.tensor_scale, array.ndim + axis
    if scale is not None and at < scale.ndim and axis != array.axis:
        whole = jnp.broadcast_to(scale, (*scale.shape[:at], size, *scale.shape[at + 1 :]))
        changes["tensor_scale"] = whole[*[slice(None)] * at, entry]
    return dataclasses.replace(array, **changes)
