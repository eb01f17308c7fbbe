"""A quantised tensor taken apart: the form between floats, packed storage and a matmul."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import codes
from mxjax._src.formats.floats import INF, MAGNITUDE, NAN
from mxjax._src.formats.scales import Scales, nan_code, storage
from mxjax._src.quantize.array import MXArray, load, store
from mxjax._src.quantize.blocks import Blocks
from mxjax._src.quantize.noise import Seeds, noise, subkey, typed_key
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.quantize.roundings import OwnRounding, as_floats, limit
from mxjax._src.quantize.rules.like import Like
from mxjax._src.quantize.rules.rule import Site
from mxjax._src.quantize.scaling import choose_scales, in_the_loop
from mxjax._src.xla.cuda import pinned
from mxjax._src.xla.fusion import keep_shape, largest, materialize
from mxjax._src.xla.primitive import Primitive


class Parts(NamedTuple):
    """Elements and scales in the split view. The compiler drops the fields that go unused.

    Attributes:
        sign: Each element's float32 sign bit.
        magnitude: Each element's float32 magnitude.
        code: Each element's code.
        tensor_scale: As an `MXArray` holds it.
        in_range: Whether every element times its scale is known to be finite.
        unrounded: If they were just rounded, gives `scaled`.
    """

    blocks: Blocks
    sign: Array
    magnitude: Array
    code: Array
    scales: Scales
    tensor_scale: Array | None
    in_range: bool
    unrounded: Callable[[], Array] | None = None

    @property
    def scaled(self) -> Array | None:
        """If they were just rounded, the float32 values over their scales before that."""
        return None if self.unrounded is None else self.unrounded()

    def block_scaled(self) -> Array:
        """Float32 patterns of elements times block scales, in the split view."""
        return self.scales.times_block(self.sign, self.magnitude, in_range=self.in_range)

    def values(self, dtype: jnp.dtype) -> Array:
        """The tensor that the parts stand for."""
        bits = self.scales.times_both(self.sign, self.magnitude, in_range=self.in_range)
        # An element times a power of two has so few bits that bfloat16 holds it, if float32 does.
        shifted = self.scales.format.narrow and self.scales.format.power_of_two
        fits = shifted and self.scales.tensor is None and dtype == jnp.bfloat16
        narrowed = codes.narrow(bits, dtype, saturate=not fits, one_nan=True)
        return self.blocks.join(narrowed.view(f"i{narrowed.itemsize}")).view(dtype)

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
    code = blocks.split(load(array, padded))
    scales = Scales(
        array.format,
        None if array.scales is None else keep_shape(blocks.spread(array.scales)).astype(jnp.int32),
        None if array.tensor_scale is None else blocks.spread(array.tensor_scale),
    )
    code = code if scales.block is None else pinned(code, scales.block)
    sign, magnitude = codes.decode(code, array.format.element, unpacked=True)
    return Parts(blocks, sign, magnitude, code, scales, array.tensor_scale, in_range=False)


def decode(array: MXArray, dtype: jnp.dtype) -> Array:
    """The values in packed storage."""
    return unpack(array).values(dtype)


def decode_on_cpu(array: MXArray, dtype: jnp.dtype) -> Array:
    """`decode`, which is faster under a moderate tensor scale, but then joins no other loop."""
    if array.tensor_scale is None or array.format.power_of_two:
        return decode(array, dtype)
    return _branching_decode_p(array, dtype=dtype)[0]


def _branching_decode(array: MXArray, dtype: jnp.dtype) -> Array:
    def values(moderate: bool) -> Array:
        parts = unpack(array)
        return parts._replace(scales=parts.scales._replace(moderate=moderate)).values(dtype)

    return _by_scales(values, unpack(array).scales)


_branching_decode_p = Primitive("mx_branching_decode", _branching_decode, once=True)


def _by_scales(values: Callable[[bool], Array], scales: Scales) -> Array:
    """`values(moderate)`, told whether the scales keep every product normal."""
    if (extreme := scales.extreme()) is None:
        return values(False)
    return lax.cond(largest(extreme), lambda: values(False), lambda: values(True))


def round_trip(x: Array, *args: Any, **params: Any) -> Array:
    """The values that floats are quantised to, given `encode`'s arguments."""
    return encode(x, *args, **params).values(x.dtype)


def round_trip_on_cpu(
    x: Array, key: Any, given: Array | None, wanted: Array | None, quantizer: Quantizer, axis: int
) -> Array:
    """`round_trip`, which is faster under moderate scales."""
    site, scales = choose_scales(x, key, given, wanted, quantizer, axis)

    def values(moderate: bool) -> Array:
        # A branch that was handed the patterns would have them stored.
        own = site._replace(bits=site.blocks.split(codes.widen(x)))
        parts = _rounded(own, scales._replace(moderate=moderate), quantizer, given, wanted)
        return parts.values(x.dtype)

    if quantizer.rule.refines or isinstance(quantizer.rule, Like):  # Too long to compile twice.
        return values(False)
    return _by_scales(values, scales)


def encode(
    x: Array,
    key: Array | Seeds | None,
    tensor_scale: Array | None,
    wanted: Array | None,
    quantizer: Quantizer,
    axis: int,
    *,
    packed: bool = False,
) -> Parts:
    """Quantises floats, under a given tensor scale and `wanted` block scales, or their own.

    `packed` says that the codes are wanted, and not the values. It changes only the speed.
    """
    site, scales = choose_scales(x, key, tensor_scale, wanted, quantizer, axis)  # type: ignore[arg-type]
    if wanted is None:
        scales = in_the_loop(site, scales, quantizer.rule, packed=packed)
    return _rounded(site, scales, quantizer, tensor_scale, wanted)


def _rounded(
    site: Site,
    scales: Scales,
    quantizer: Quantizer,
    tensor_scale: Array | None,
    wanted: Array | None,
) -> Parts:
    format, rule, rounder = quantizer.format, quantizer.rule, quantizer.rounder
    blocks, bits, overshoot = site.blocks, site.bits, rule.overshoot if wanted is None else None
    source: Any = None
    if rounder.stochastic and isinstance(rounder, OwnRounding):
        source = typed_key(subkey(site.key, 18))  # type: ignore[arg-type]
    elif rounder.stochastic:
        # Under any other scale than a power of two, a kernel divides first, and converts a float32.
        dtype = site.dtype if quantizer.only_shifts else jnp.float32
        source = noise(site.key, quantizer.hardware, blocks, bits, dtype)  # type: ignore[arg-type]
        bits = pinned(bits, source)
    if isinstance(rule, Like):  # It may overflow, and NaN in its arithmetic spoils the block.
        bits = rule.scaled(site, scales)
        scaled = bits & MAGNITUDE
        elements = rounder.elements(bits, scaled, limit(scales, 0, scaled), format.element, source)
        lost = elements.broken
        elements = elements._replace(broken=scaled > INF if lost is None else (scaled > INF) | lost)
        quotients = lambda: scaled  # noqa: E731
    else:
        quotients = functools.partial(scales.divide, bits & MAGNITUDE, near=overshoot is not None)
        precise = rule.refines or rounder.stochastic or isinstance(rounder, OwnRounding)
        scaled = quotients(precise=precise)
        scaled = materialize(scaled) if rule.refines else scaled  # Several loops read it.
        top = limit(scales, overshoot, scaled)
        elements = rounder.elements(bits, scaled, top, format.element, source)
    sign, magnitude, code, broken = elements
    if format.scale is None:  # No scale can be NaN in an element's place.
        assert format.element.nan_code is not None
        finite = bits & INF != INF if broken is None else (bits & INF != INF) & ~broken
        magnitude = jnp.where(finite, magnitude, NAN)
        code = jnp.where(finite, code, format.element.nan_code)
    else:
        nan = nan_code(format.scale)
        if rule.refines:
            refined = rule.refined(site, scales, scaled, elements)
            scales = scales.with_codes(materialize(jnp.where(scales.block == nan, nan, refined)))
        if broken is not None:
            assert scales.block is not None
            whole = blocks.maximum(broken.astype(jnp.int32)) == 0
            scales = scales.with_codes(materialize(jnp.where(whole, scales.block, nan)))
        code = jnp.where(scales.is_nan(code), 0, code)
    if (kept := scales.tensor) is not None:
        shape = blocks.rows_shape if quantizer.per_row else ()
        kept = kept.reshape(shape if tensor_scale is None else tensor_scale.shape)
    in_range = format.scale is not None and not isinstance(rule, Like)
    return Parts(
        blocks, sign, magnitude, code, scales, kept, in_range, lambda: as_floats(bits, quotients())
    )
