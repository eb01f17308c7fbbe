"""Elements and scales as the bytes that kernels and checkpoints hold.

The codes along the blocked axis are one little-endian bit string, so these bytes are an `MXArray`'s
words taken apart. The functions here keep NumPy arrays in NumPy, where nothing is compiled.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array

from mxjax._src.formats import Element, packing
from mxjax._src.formats.element import ML_DTYPES
from mxjax._src.formats.scales import storage
from mxjax._src.quantize.torch_tensors import from_torch

CHUNK_BYTES = 1 << 22

_pack = jax.jit(packing.pack, static_argnums=(1, 2))


class Packed(NamedTuple):
    """What `MXArray.to_packed` returns.

    Attributes:
        data: The elements: in their own type from 8 bits on, and narrower ones packed into bytes.
        scales: The block scales in their own type, or `None`.
        tensor_scale: float32, of shape `(1,)` unless there are several; or `None`.
    """

    data: Any
    scales: Any
    tensor_scale: Any


def byte_count(length: int, bits: int) -> int:
    """How many bytes hold `length` codes."""
    return (length * bits + 7) // 8


def to_words(data: Any, axis: int) -> Any:
    """Each four bytes along `axis` as one uint32. Zeros fill the last.

    A NumPy array is rearranged in its own memory, so that a large one is not held twice.
    """
    if isinstance(data, Array):
        return _pack(data, 8, axis)
    if missing := -data.shape[axis] % 4:
        data = np.pad(data, [(0, missing * (i == axis)) for i in range(-data.ndim, 0)])
    shape = list(data.shape)
    shape[axis] //= 4
    if axis != -1 and data.size:
        fours = data.reshape(-1, 4, math.prod(shape[axis + 1 :]))
        for part in np.array_split(fours, data.size // CHUNK_BYTES + 1):
            part.reshape(part.mT.shape)[...] = part.mT.copy()
    return data.reshape(-1).view("<u4").reshape(shape)


def to_bytes(words: Any, axis: int, count: int) -> Any:
    """Undoes `to_words`, for `count` bytes."""
    xp = words.__array_namespace__()
    return xp.moveaxis(_view(xp.moveaxis(words, axis, -1), np.uint8)[..., :count], -1, axis)


def ml_dtype(element: Element) -> np.dtype | None:
    """The type that NumPy has for an element, if any."""
    name = ML_DTYPES.get(element.name)
    return None if name is None else np.dtype(getattr(ml_dtypes, name, name))


def typed(codes: Array, element: Element) -> Array:
    """Codes of whole bytes as their own type, where JAX has one."""
    dtype = ml_dtype(element)
    return codes.view(dtype) if element.bits >= 8 and dtype and hasattr(jnp, dtype.name) else codes


def untyped(what: str, x: Any, element: Element) -> Any:
    """A caller's bytes, words of them or floats of the element's own type, as unsigned integers."""
    x = from_torch(x)
    x = x if isinstance(x, Array) else np.array(x)
    own = ml_dtype(element) if element.bits >= 8 else None
    is_own = own is not None and x.dtype == own
    if not (
        is_own or x.dtype.kind in "iu" and x.dtype.itemsize in (1, 4, storage(element).itemsize)
    ):
        raise TypeError(
            f"{what} must be {f'{own}, ' if own else ''}uint8, or bytes packed into int32; got "
            f"{x.dtype}. Check the format. For values, use quantize; for one code in each entry, "
            "MXArray.from_codes or from_ml_dtypes."
        )
    return _view(x, storage(element))


def _view(x: Any, dtype: Any) -> Any:
    return (x if isinstance(x, Array) else np.ascontiguousarray(x)).view(dtype)
