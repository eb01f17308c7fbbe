"""A quantised tensor taken apart: the form between floats, packed storage and a matmul."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import codes
from mxjax._src.formats.floats import INF, MAGNITUDE, NAN, canonical_bits, from_bits
from mxjax._src.formats.scales import Scales, nan_code, storage
from mxjax._src.quantize.array import MXArray, load, store
from mxjax._src.quantize.blocks import Blocks
from mxjax._src.quantize.noise import Seeds, noise, subkey, typed_key
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.quantize.roundings import OwnRounding, as_floats, limit
from mxjax._src.quantize.rules.like import Like
from mxjax._src.quantize.scaling import choose_scales
from mxjax._src.xla.fusion import keep_shape, largest, materialize


class Parts(NamedTuple):
    """Elements and scales in the split view. The compiler drops the fields that go unused.

    Attributes:
        sign: Each element's float32 sign bit.
        magnitude: Each element's float32 magnitude.
        code: Each element's code.
        tensor_scale: As an `MXArray` holds it.
        in_range: Whether every element times its scale is known to be finite.
        scaled: If they were just rounded, the float32 values over their scales before that.
    """

    blocks: Blocks
    sign: Array
    magnitude: Array
    code: Array
    scales: Scales
    tensor_scale: Array | None
    in_range: bool
    scaled: Array | None = None

    def block_scaled(self) -> Array:
        """Float32 patterns of elements times block scales, in the split view."""
        return self.scales.times_block(self.sign, self.magnitude, in_range=self.in_range)

    def values(self, dtype: jnp.dtype) -> Array:
        """The tensor that the parts stand for."""
        bits = self.scales.times_both(self.sign, self.magnitude, in_range=self.in_range)
        return codes.narrow(self.blocks.join(bits), dtype)

    def pack(self) -> MXArray:
        """The parts in packed storage."""
        blocks, block, scale = self.blocks, self.scales.block, self.blocks.format.scale
        return MXArray(
            store(blocks.join(self.code), blocks.format.element.bits, blocks.axis),
            None
            if block is None or scale is None
            else block.squeeze(blocks.within).astype(storage(scale)),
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


def decode(array: MXArray, dtype: jnp.dtype) -> Array:
    """The values in packed storage."""
    return unpack(array).values(dtype)


def decode_on_cpu(array: MXArray, dtype: jnp.dtype) -> Array:
    """Multiplies in float32, which is faster, if a moderate tensor scale keeps products normal."""

    def plain() -> Array:
        parts = unpack(array)
        assert parts.scales.tensor is not None
        product = from_bits(parts.block_scaled()) * parts.scales.tensor
        return codes.narrow(parts.blocks.join(canonical_bits(product)), dtype)

    if array.tensor_scale is None or array.format.power_of_two or not array.format.narrow:
        return decode(array, dtype)
    extreme = ~((array.tensor_scale > 2.0**-60) & (array.tensor_scale < 2.0**40))
    return lax.cond(largest(extreme), lambda: decode(array, dtype), plain)


def encode(
    x: Array,
    key: Array | Seeds | None,
    tensor_scale: Array | None,
    wanted: Array | None,
    quantizer: Quantizer,
    axis: int,
) -> Parts:
    """Quantises floats, under a given tensor scale and `wanted` block scales, or their own."""
    format, rule, rounder = quantizer.format, quantizer.rule, quantizer.rounder
    site, scales = choose_scales(x, key, tensor_scale, wanted, quantizer, axis)  # type: ignore[arg-type]
    blocks, bits, overshoot = site.blocks, site.bits, rule.overshoot if wanted is None else None
    source: Any = None
    if rounder.stochastic and isinstance(rounder, OwnRounding):
        source = typed_key(subkey(key, 18))  # type: ignore[arg-type]
    elif rounder.stochastic:
        # Under any other scale than a power of two, a kernel divides first, and converts a float32.
        dtype = x.dtype if quantizer.only_shifts else jnp.float32
        source = noise(key, quantizer.hardware, blocks, bits, dtype)  # type: ignore[arg-type]
    if isinstance(rule, Like):  # It may overflow, and NaN in its arithmetic spoils the block.
        bits = rule.scaled(site, scales)
        scaled = bits & MAGNITUDE
        elements = rounder.elements(bits, scaled, limit(scales, 0), format.element, source)
        lost = elements.broken
        elements = elements._replace(broken=scaled > INF if lost is None else (scaled > INF) | lost)
    else:
        scaled = scales.divide(bits & MAGNITUDE, near=overshoot is not None)
        elements = rounder.elements(bits, scaled, limit(scales, overshoot), format.element, source)
    sign, magnitude, code, broken = elements
    if format.scale is None:  # No scale can be NaN in an element's place.
        assert format.element.nan_code is not None
        finite = bits & INF != INF if broken is None else (bits & INF != INF) & ~broken
        magnitude = jnp.where(finite, magnitude, NAN)
        code = jnp.where(finite, code, format.element.nan_code)
    else:
        block, nan = scales.block, nan_code(format.scale)
        assert block is not None
        if rule.refines:
            block = materialize(jnp.where(block == nan, nan, rule.refined(site, scales, elements)))
        if broken is not None:
            block = materialize(jnp.where(blocks.maximum(broken.astype(jnp.int32)) > 0, nan, block))
        scales, code = scales._replace(block=block), jnp.where(block == nan, 0, code)
    if (stored := scales.tensor) is not None:
        shape = blocks.rows_shape if quantizer.per_row else ()
        stored = stored.reshape(shape if tensor_scale is None else tensor_scale.shape)
    in_range = format.scale is not None and not isinstance(rule, Like)
    return Parts(blocks, sign, magnitude, code, scales, stored, in_range, as_floats(bits, scaled))
