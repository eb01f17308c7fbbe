"""Checks the codes and scales that a caller gives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mxjax._src.formats import Element
from mxjax._src.formats.scales import storage
from mxjax._src.quantize import packed
from mxjax._src.quantize.blocks import Blocks
from mxjax._src.quantize.torch_tensors import from_torch


def checked_tensor_scale(tensor_scale: ArrayLike | None, blocks: Blocks) -> Array | None:
    """A caller's tensor scale as float32, once it is known to fit the tensor."""
    if tensor_scale is None:
        return None
    if not blocks.format.tensor_scale:
        raise ValueError(
            f"{blocks.format.name} has no tensor scale. Leave tensor_scale out, or use a format "
            "that has one, such as nvfp4."
        )
    given = from_torch(tensor_scale)
    shape = np.shape(given)
    stacks = [
        blocks.shape[:n] for n in range(len(blocks.shape) + min(blocks.axis, *blocks.axes, 0) + 1)
    ]
    if shape == (1,) and shape not in (*stacks, blocks.rows_shape):
        given, shape = np.reshape(given, ()), ()
    if shape not in stacks and (blocks.format.tiled or shape != blocks.rows_shape):
        rows = "" if blocks.format.tiled else f", or one per row with shape {blocks.rows_shape}"
        raise ValueError(f"tensor_scale must be a scalar{rows}; got shape {shape}.")
    if isinstance(given, jax.core.Tracer):
        return given.astype(jnp.float32)
    values = np.asarray(given, np.float32)
    if not np.all((values > 0) & (values < np.inf)):
        raise ValueError(f"tensor_scale must be positive and finite; got {tensor_scale}.")
    return jnp.asarray(values)


def checked_scale_codes(scales: Any, scale: Element) -> Array:
    """Scale codes, which the wider types may also give as their own floats."""
    dtype, scales = storage(scale), from_torch(scales)
    if dtype.itemsize > 1 and getattr(scales, "dtype", None) == checked_ml_dtype(scale):
        scales = scales.view(dtype)
    return checked_codes("scales", scales, 8 * dtype.itemsize)


def checked_codes(what: str, codes: Any, bits: int) -> Array:
    """A caller's codes as unsigned integers, once they are known to fit in `bits`."""
    codes = codes if isinstance(codes, Array) else np.asarray(from_torch(codes))
    if not jnp.issubdtype(codes.dtype, jnp.integer):
        raise TypeError(
            f"{what} must be integer codes; got {codes.dtype}. Use MXArray.from_ml_dtypes for "
            "typed elements, or quantize for values."
        )
    dtype = np.dtype(f"u{(bits + 7) // 8}")
    if isinstance(codes, jax.core.Tracer):
        return codes.astype(dtype) & dtype.type((1 << bits) - 1)
    if codes.size and not 0 <= int(codes.min()) <= int(codes.max()) < 1 << bits:
        raise ValueError(
            f"{what} must lie from 0 to {(1 << bits) - 1}, one code per entry; got values from "
            f"{codes.min()} to {codes.max()}. Unpack packed bytes, and view signed ones as uint8."
        )
    return jnp.asarray(codes.astype(dtype))


def checked_ml_dtype(element: Element) -> np.dtype:
    """An element's type in ml_dtypes, which must have one."""
    if (dtype := packed.ml_dtype(element)) is None:
        raise ValueError(f"ml_dtypes has no type for {element.name}. Use codes and from_codes.")
    return dtype


def viewed_as_codes(what: str, values: Any, element: Element) -> Any:
    """The codes of values that have the element's own type."""
    values = values if isinstance(values, jax.core.Tracer) else np.asarray(from_torch(values))
    if values.dtype != checked_ml_dtype(element):
        raise TypeError(
            f"This format's {what} are {checked_ml_dtype(element)}; got {values.dtype}."
        )
    if isinstance(values, np.ndarray) or element.bits >= 8:
        return values.view(storage(element))
    return jax.lax.bitcast_convert_type(values, jnp.uint4)
