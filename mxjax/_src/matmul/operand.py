"""One side of a matmul, from a recipe down to the backend or a matrix unit."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import Format, codes
from mxjax._src.formats.packing import resize
from mxjax._src.quantize import ops
from mxjax._src.quantize.array import MXArray, load
from mxjax._src.quantize.parts import Parts, encode, unpack
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.xla.primitive import Primitive

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """Matrices that are packed, or floats that the matmul quantises on its way in, if at all.

    Attributes:
        x: The packed array, or the floats.
        tensor_scale: In place of the one that floats would get; without a quantiser, their factor.
        key: If the quantiser needs one.
        quantizer: For floats; `None` leaves them as they are.
        axis: The contracted axis, -1 or -2.
    """

    x: Any
    tensor_scale: Array | None = None
    key: Array | None = None
    quantizer: Quantizer | None = dataclasses.field(default=None, metadata=_STATIC)
    axis: int = dataclasses.field(default=-1, metadata=_STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    @property
    def dtype(self) -> Any:
        return self.x.dtype

    @property
    def packed(self) -> bool:
        return isinstance(self.x, MXArray)

    @property
    def format(self) -> Format | None:
        """What it is multiplied in, unless that is floats."""
        if self.quantizer is not None:
            return self.quantizer.stored_format
        return self.x.format if self.packed else None

    def pack(self) -> Operand:
        """With its floats quantised now."""
        assert self.quantizer is not None
        x = ops.quantize(
            self.x, self.quantizer, self.axis, key=self.key, tensor_scale=self.tensor_scale
        )
        return Operand(x, axis=self.axis)

    def values(self) -> Array:
        """What it stands for, in float32."""
        if self.quantizer is None:
            return ops.dequantize(self.x) if self.packed else self.x.astype(jnp.float32)
        return _values_p(self)[0]

    def derivative(self) -> Array | None:
        """The factor or mask on the derivative of each of its floats; `None` for 1."""
        return ops.derivative(
            self.x, self.key, self.tensor_scale, None, quantizer=self.quantizer, axis=self.axis
        )

    # The rest is for the inside of a primitive.

    @functools.cached_property
    def _parts(self) -> Parts:
        if self.quantizer is None:
            return unpack(self.x)
        return encode(self.x, self.key, self.tensor_scale, None, self.quantizer, self.axis)

    def scaled(self) -> tuple[Array, Array]:
        """Its floats over their scales, and what they decode to once they are rounded."""
        assert self._parts.scaled is not None
        return self._parts.blocks.join(self._parts.scaled), self._parts.values(jnp.dtype("float32"))

    def bits(self) -> Array:
        """Float32 patterns of its values, without any tensor scale."""
        if self.format is None:
            return codes.widen(self.x)
        return self._parts.blocks.join(self._parts.block_scaled())

    def codes(self) -> tuple[Array, Array | None]:
        """The codes of its elements and of its block scales."""
        if self.packed:
            return load(self.x, self.x.length), self.x.scales
        blocks, scales = self._parts.blocks, self._parts.scales.block
        elements = blocks.join(self._parts.code)
        return elements, None if scales is None else scales.squeeze(blocks.within)

    def untiled(self, scales: Array) -> Array:
        """Its block scales, with each tile's repeated for all of that tile's vectors."""
        if self.format is None or not self.format.tiled:
            return scales
        free = -3 - self.axis
        across = self.format.along(free).block_size or 1
        return resize(jnp.repeat(scales, across, free), free, self.shape[free])

    def multiplier(self) -> Array | None:
        """The tensor scale that `bits` and `codes` leave out."""
        if self.quantizer is not None:
            return self._parts.tensor_scale
        return self.x.tensor_scale if self.packed else self.tensor_scale


def product_shape(a: Operand, b: Operand) -> tuple[int, ...]:
    """Their leading axes, broadcast, and then the axis of each that is not contracted."""
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return *batch, a.shape[-3 - a.axis], b.shape[-3 - b.axis]


def _straight_through(primals: tuple[Operand], dots: tuple[Operand]) -> Array:
    [x], [dot] = primals, dots
    if dot.x is None:
        return jnp.zeros_like(x.x, jnp.float32)
    return ops.weighted(dot.x.astype(jnp.float32), x.derivative())


# `fake_quantize` would round the result to the source's type, on which the codes may depend too.
_values_p = Primitive(
    "mx_values", lambda x: x._parts.values(jnp.float32), _straight_through, once=True
)
