"""A quantised tensor taken apart: the form between floats, packed storage and a matmul."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import codes
from mxjax._src.formats.floats import INF, MAGNITUDE, NAN, SIGN, canonical_bits, from_bits
from mxjax._src.quantize.array import MXArray, load, store
from mxjax._src.quantize.blocks import Blocks
from mxjax._src.quantize.noise import Seeds, noise
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.quantize.scale_rules import choose_scales, unbiased_scales
from mxjax._src.quantize.scales import Scales
from mxjax._src.xla.fusion import keep_shape, largest


class Parts(NamedTuple):
    """Elements and scales in the split view. The compiler drops the fields that go unused.

    Attributes:
        sign: Each element's float32 sign bit.
        magnitude: Each element's float32 magnitude.
        code: Each element's code.
        tensor_scale: As an `MXArray` holds it.
        in_range: Whether every element times its scale is known to be finite.
    """

    blocks: Blocks
    sign: Array
    magnitude: Array
    code: Array
    scales: Scales
    tensor_scale: Array | None
    in_range: bool

    def block_scaled(self) -> Array:
        """Float32 patterns of elements times block scales, in the split view."""
        return self.scales.times_block(self.sign, self.magnitude, in_range=self.in_range)

    def values(self, dtype: jnp.dtype) -> Array:
        """The tensor that the parts stand for."""
        return codes.narrow(self.blocks.join(self.scales.times_tensor(self.block_scaled())), dtype)

    def pack(self) -> MXArray:
        """The parts in packed storage."""
        blocks, block = self.blocks, self.scales.block
        return MXArray(
            store(blocks.join(self.code), blocks.format.element.bits, blocks.axis),
            None if block is None else block.squeeze(blocks.within).astype(jnp.uint8),
            self.tensor_scale,
            blocks.format,
            blocks.axis,
            blocks.shape[blocks.axis],
        )


def unpack(array: MXArray) -> Parts:
    """Takes packed storage apart."""
    blocks = Blocks(array.shape, array.format, array.axis)
    padded = blocks.scales_shape[array.axis] * blocks.size
    code = load(array, padded)
    scales = Scales(
        array.format,
        None if array.scales is None else keep_shape(blocks.spread(array.scales)).astype(jnp.int32),
        None if array.tensor_scale is None else blocks.spread(array.tensor_scale),
    )
    sign, magnitude, code = map(blocks.split, (*codes.decode(code, array.format.element), code))
    return Parts(blocks, sign, magnitude, code, scales, array.tensor_scale, in_range=False)


def decode(array: MXArray, dtype: jnp.dtype, platform: str | None) -> Array:
    """The values in packed storage."""

    def exact() -> Array:
        return unpack(array).values(dtype)

    def plain() -> Array:
        parts = unpack(array)
        assert parts.scales.tensor is not None
        product = from_bits(parts.block_scaled()) * parts.scales.tensor
        return codes.narrow(parts.blocks.join(canonical_bits(product)), dtype)

    if array.tensor_scale is None or array.format.power_of_two or platform != "cpu":
        return exact()
    # Under a moderate tensor scale no product leaves float32's normal range, and float32 is faster.
    extreme = ~((array.tensor_scale > 2.0**-60) & (array.tensor_scale < 2.0**40))
    return lax.cond(largest(extreme), exact, plain)


def measure(
    x: Array, given: Array | None, quantizer: Quantizer, axis: int, platform: str | None
) -> tuple[Blocks, Array, Scales]:
    """Cuts floats into blocks; returns those, the float32 patterns in them and their scales."""
    blocks = Blocks(x.shape, quantizer.stored_format, axis)
    bits = blocks.split(codes.widen(x))  # Padding bfloat16 itself can flush its subnormals.
    return blocks, bits, choose_scales(bits, given, quantizer, blocks, platform)


def encode(
    x: Array,
    key: Array | Seeds | None,
    given: Array | None,
    quantizer: Quantizer,
    axis: int,
    platform: str | None,
) -> Parts:
    """Quantises floats, under a `given` tensor scale or their own."""
    format, element = quantizer.format, quantizer.format.element
    blocks, bits, scales = measure(x, given, quantizer, axis, platform)
    random_bits = None
    if quantizer.rounding == "stochastic":
        assert key is not None
        random_bits = noise(key, quantizer, blocks, bits, x.dtype)
    magnitude, code = scales.round(bits & MAGNITUDE, quantizer, random_bits)
    if quantizer.scale_rule == "ms_eden":
        assert isinstance(key, Array)
        scales = unbiased_scales(
            bits & MAGNITUDE, magnitude, scales, key, quantizer, blocks, platform
        )
    sign = bits & SIGN
    code = codes.attach_sign(sign, code, element)
    if not element.has_negative_zero:
        sign = jnp.where(magnitude == 0, 0, sign)
    if format.scale is None:  # No scale can be NaN in an element's place.
        assert element.nan_code is not None
        finite = bits & INF != INF
        magnitude, code = (
            jnp.where(finite, magnitude, NAN),
            jnp.where(finite, code, element.nan_code),
        )
    else:
        code = jnp.where(scales.block == format.scale.nan_code, 0, code)
    tensor_scale = scales.tensor
    if tensor_scale is not None:
        shape = blocks.rows_shape if quantizer.per_row else ()
        tensor_scale = tensor_scale.reshape(shape if given is None else given.shape)
    return Parts(blocks, sign, magnitude, code, scales, tensor_scale, format.scale is not None)
