"""`MXArray`: a quantised tensor, stored packed."""

import dataclasses
import functools
import json
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mxjax._src.formats import Format, as_format, packing
from mxjax._src.formats.element import E8M0
from mxjax._src.formats.format import format_from_fields
from mxjax._src.formats.scales import Scales, storage
from mxjax._src.quantize import packed
from mxjax._src.quantize.blocks import Blocks, align_leading, checked_axis
from mxjax._src.quantize.given import (
    checked_codes,
    checked_ml_dtype,
    checked_scale_codes,
    checked_tensor_scale,
    viewed_as_codes,
)
from mxjax._src.quantize.packed import Packed
from mxjax._src.quantize.shuffles import shuffled, unshuffled
from mxjax._src.quantize.slicing import sliced
from mxjax._src.quantize.tiling import Tiling
from mxjax._src.quantize.torch_tensors import from_torch, to_torch

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MXArray:
    """A quantised tensor. Make one with `quantize`, or from its parts with a `from_` method.

    It is a pytree, and `vmap` and `scan` may add and remove leading axes.

    Attributes:
        data: The elements. Codes of 8 bits are uint8; narrower ones are packed along `axis` into
            uint32 words, lowest bits first.
        scales: Their codes, one per block, or `None` for a format without blocks. They are uint8,
            or uint16 or uint32 for wider scales; `scale_values` gives what they stand for.
        tensor_scale: float32, a scalar or one per row, or `None`.
        format: The `Format`.
        axis: The blocked axis, counted from the end.
        length: The number of elements along that axis.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> mx.quantize(jnp.ones(32), "mxfp4")
        MXArray(mxfp4[32], axis=-1, 17 bytes)
    """

    data: Array
    scales: Array | None
    tensor_scale: Array | None
    format: Format = dataclasses.field(metadata=_STATIC)
    axis: int = dataclasses.field(metadata=_STATIC)
    length: int = dataclasses.field(metadata=_STATIC)

    @classmethod
    def from_codes(
        cls,
        codes: ArrayLike,
        scales: ArrayLike | None,
        format: Format | str,
        axis: int = -1,
        tensor_scale: ArrayLike | None = None,
    ) -> MXArray:
        """Returns the array that has these codes.

        Args:
            codes: One element code per value, in the low bits of an integer.
            scales: One scale code per block, or a float of the scale's own type; `None` for a
                format without blocks.
            format: A `Format` or its name.
            axis: The axis along which blocks run.
            tensor_scale: A multiplier for the tensor or for each row, where the format has one.

        Raises:
            TypeError: If the codes are not integers.
            ValueError: If a code is out of range, or the shapes do not fit each other.

        Examples:
            >>> import numpy as np, mxjax as mx
            >>> mx.MXArray.from_codes(np.arange(8), np.array([127]), "mxfp4")
            MXArray(mxfp4[8], axis=-1, 5 bytes)
        """
        format = as_format(format)
        codes = checked_codes("codes", codes, format.element.bits)
        blocks = Blocks(codes.shape, format, checked_axis(axis, codes.shape, format))
        array = cls(
            _store_jitted(codes, format.element.bits, blocks.axis),
            None if scales is None else checked_scale_codes(scales, format.scale or E8M0),
            checked_tensor_scale(tensor_scale, blocks),
            format,
            blocks.axis,
            codes.shape[blocks.axis],
        )
        array.check()
        return array

    @classmethod
    def from_ml_dtypes(
        cls,
        elements: ArrayLike,
        scales: ArrayLike | None,
        format: Format | str,
        axis: int = -1,
        tensor_scale: ArrayLike | None = None,
    ) -> MXArray:
        """Returns what `from_codes` does, for elements and scales of their ml_dtypes types.

        Raises:
            TypeError: If a type is not the format's.
            ValueError: If ml_dtypes has no such type, or the shapes do not fit each other.
        """
        format = as_format(format)
        if scales is not None and format.scale is not None:
            scales = viewed_as_codes("scales", scales, format.scale)
        codes = viewed_as_codes("elements", elements, format.element)
        return cls.from_codes(codes, scales, format, axis, tensor_scale)

    @classmethod
    def from_packed(
        cls,
        data: ArrayLike,
        scales: ArrayLike | None,
        format: Format | str,
        axis: int = -1,
        tensor_scale: ArrayLike | None = None,
        *,
        shuffle: Tiling | str | None = None,
        length: int | None = None,
    ) -> MXArray:
        """Returns the array that a kernel's bytes stand for: NumPy's, JAX's or PyTorch's.

        Args:
            data: Elements packed along `axis`, lowest bits first: bytes, `float4_e2m1fn_x2`, the
                format's FP8 type, or int32 words of bytes.
            scales: Bytes, int32 words of them, or floats of the scale's own type.
            format: A `Format` or its name.
            axis: The axis along which blocks run.
            tensor_scale: A multiplier, so the reciprocal of a "global scale". It may have shape
                `(1,)`.
            shuffle: The order of the scales: `"torchao"`, `"vllm"`, `"triton"`, `"aiter"`,
                `"aiter_asm"`, or one of `mxjax.isa.shuffles`. They may then have any shape.
            length: The number of elements along `axis`, if they do not fill the bytes.

        Raises:
            TypeError: If a type does not suit the format.
            ValueError: If the shapes do not fit each other.

        Examples:
            >>> import numpy as np, mxjax as mx
            >>> q = mx.MXArray.from_packed(np.uint8([0x21, 0xF3]), np.uint8([127]), "mxfp4")
            >>> print(q.codes, q.to_packed().data)
            [ 1  2  3 15] [ 33 243]
        """
        format = as_format(format)
        bits, raw = format.element.bits, packed.untyped("data", data, format.element)
        axis = checked_axis(axis, raw.shape, format)
        room = raw.shape[axis] * 8 // bits if bits < 8 else raw.shape[axis]
        length = room if length is None else length
        if not 0 <= length <= room:
            raise ValueError(f"data holds {room} elements along axis {axis}; got length={length}.")
        if bits < 8:
            stored = jnp.asarray(packed.to_words(raw, axis))
        else:
            stored = _store_jitted(raw, bits, axis)
        array = cls(stored, None, None, format, axis, length)
        if length < room:
            stored = _store_jitted(array.codes, bits, axis)
        blocks, codes = Blocks(array.shape, format, axis), None
        if scales is not None:
            codes = jnp.asarray(packed.untyped("scales", scales, format.scale or E8M0))
        if shuffle is not None:
            codes = unshuffled(codes, shuffle, blocks)
        if tensor_scale is not None and np.size(tensor_scale := from_torch(tensor_scale)) == 1:
            tensor_scale = np.reshape(tensor_scale, ())
        array = cls(stored, codes, checked_tensor_scale(tensor_scale, blocks), format, axis, length)
        array.check()
        return array

    def to_packed(self, shuffle: Tiling | str | None = None, *, torch: bool = False) -> Packed:
        """Returns `data`, `scales` and `tensor_scale` as a kernel takes them, for `from_packed`.

        Args:
            shuffle: As for `from_packed`. The scales get that library's shape, padded with zeros.
            torch: Whether to give PyTorch tensors, with FP4 as `float4_e2m1fn_x2`, and not JAX's.

        Raises:
            ValueError: If the shuffle is unknown, or there are no scales to shuffle.

        Examples:
            >>> import jax.numpy as jnp, mxjax as mx
            >>> q = mx.quantize(jnp.ones((64, 256)), "mxfp4")
            >>> print(*(part.shape for part in q.to_packed("aiter")[:2]))
            (64, 128) (2, 256)
        """
        self.check()
        element, scales = self.format.element, self.scales
        if element.bits < 8:
            count = packed.byte_count(self.length, element.bits)
            data = packed.to_bytes(self.data, self.axis, count)
        else:
            data = self.codes
        if shuffle is not None:
            scales = shuffled(scales, shuffle, self.axis)
        parts = Packed(
            packed.typed(data, element),
            None if scales is None else packed.typed(scales, self.format.scale or E8M0),
            None if self.tensor_scale is None else jnp.atleast_1d(self.tensor_scale),
        )
        if not torch:
            return parts
        pairs = "float4_e2m1fn_x2" if element.name == "e2m1" else None
        return Packed(to_torch(parts.data, pairs), *jax.tree.map(to_torch, parts[1:]))

    def to_ml_dtypes(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the elements and the block scales, as NumPy arrays of their ml_dtypes types.

        MXINT8 elements are int8, 64 times their value. `tensor_scale` is float32 already.

        Raises:
            ValueError: If ml_dtypes has no type for either.
        """
        elements = np.asarray(self.codes).view(checked_ml_dtype(self.format.element))
        if self.format.scale is None:
            return elements, None
        return elements, np.asarray(self.scales).view(checked_ml_dtype(self.format.scale))

    @property
    def codes(self) -> Array:
        """One code per element: uint8, or uint16 or uint32 for the wide formats."""
        return _codes_jitted(self)

    @property
    def scale_values(self) -> Array | None:
        """The block scales as float32, without the tensor scale; `None` without blocks."""
        return None if self.scales is None else _scale_values(self.scales, self.format)

    def __getitem__(self, index: Any) -> MXArray:
        """Returns a part, still packed. Blocked axes take slices of whole blocks.

        Examples:
            >>> import jax.numpy as jnp, mxjax as mx
            >>> mx.quantize(jnp.ones((8, 128)), "mxfp4")[2:4, 64:]
            MXArray(mxfp4[2,64], axis=-1, 68 bytes)
        """
        self.check()
        return sliced(self, index, _store_jitted)

    @property
    def mT(self) -> MXArray:
        """The array with its last two axes swapped, still packed."""
        if self.ndim < 2:
            raise ValueError(f"{self} has no two axes to swap.")
        scale, axis = self.tensor_scale, {-1: -2, -2: -1}.get(self.axis, self.axis)
        if scale is not None and scale.ndim > self.ndim - 2:
            scale = align_leading(scale, self.ndim).mT
        scales = None if self.scales is None else self.scales.mT
        return MXArray(self.data.mT, scales, scale, self.format.mT, axis, self.length)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor that this stands for."""
        shape = list(self.data.shape)
        shape[self.axis] = self.length
        return tuple(shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.data.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that elements and scales take."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def check(self) -> None:
        """Raises unless the leaves fit each other, which mapping over the wrong axis breaks."""
        bits = self.format.element.bits
        stored = self.length if bits == 8 else packing.word_count(self.length, bits)
        if self.ndim < -self.axis or self.data.shape[self.axis] != stored:
            raise ValueError(
                f"This MXArray has lost its blocked axis {self.axis}, of length {self.length}. "
                "Slice, map and scan only over the axes before that one."
            )
        blocks = Blocks(self.shape, self.format, self.axis)
        expected = blocks.scales_shape if self.format.scale else None
        found = None if self.scales is None else self.scales.shape
        if found != expected:
            raise ValueError(
                f"{self.format.name} of shape {self.shape}, blocked along axis {self.axis}, needs "
                f"{f'scales of shape {expected}' if expected else 'scales=None'}; got {found}."
            )

    def __repr__(self) -> str:
        if not all(hasattr(x, "dtype") for x in [self.data, *jax.tree.leaves(self)]):
            return f"MXArray({self.format.name}, {self.data}, {self.scales}, {self.tensor_scale})"
        shape = ",".join(map(str, self.shape))
        return f"MXArray({self.format.name}[{shape}], axis={self.axis}, {self.nbytes} bytes)"


def store(codes: Array, bits: int, axis: int) -> Array:
    """Codes as `MXArray.data` holds them."""
    return codes.astype(jnp.uint8) if bits == 8 else packing.pack(codes, bits, axis)


def load(array: MXArray, length: int) -> Array:
    """The codes of an array, as unsigned integers, padded with zeros to `length`."""
    bits = array.format.element.bits
    if bits == 8:
        return packing.resize(array.data, array.axis, length)
    return packing.unpack(array.data, bits, length, array.axis)


_store_jitted = jax.jit(store, static_argnums=(1, 2))
_codes_jitted = jax.jit(
    lambda array: load(array, array.length).astype(storage(array.format.element))
)


@functools.partial(jax.jit, static_argnums=1)
def _scale_values(codes: Array, format: Format) -> Array:
    return Scales(format, codes.astype(jnp.int32)).block_value()


def _from_json(text: bytes) -> tuple[Format, int, int]:
    fields, axis, length = json.loads(text)
    return format_from_fields(fields), axis, length


_to_json = functools.partial(json.dumps, default=dataclasses.asdict)
jax.export.register_pytree_node_serialization(
    MXArray,
    serialized_name="mxjax.MXArray",
    serialize_auxdata=lambda static: _to_json(static).encode(),
    deserialize_auxdata=_from_json,
    from_children=lambda static, leaves: MXArray(*leaves, *static),
)
