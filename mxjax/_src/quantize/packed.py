"""Elements and scales as the bytes that kernels and checkpoints hold.

The codes along the blocked axis are one little-endian bit string, so these bytes are an `MXArray`'s
words taken apart. The functions here keep NumPy arrays in NumPy, where nothing is compiled.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array

from mxjax._src.formats import Element
from mxjax._src.formats.element import ML_DTYPES
from mxjax._src.formats.scales import storage
from mxjax._src.quantize.torch_tensors import from_torch


class Packed(NamedTuple):
    """What `MXArray.to_packed` returns.

    Attributes:
        data: The elements: FP8 or int8 in their own type, and narrower ones packed into bytes.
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
    """Each four bytes along `axis` as one uint32. Zeros fill the last."""
    xp = data.__array_namespace__()
    data = xp.moveaxis(data, axis, -1)
    if missing := -data.shape[-1] % 4:
        data = xp.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, missing)])
    return xp.moveaxis(_view(data, np.uint32), -1, axis)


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
