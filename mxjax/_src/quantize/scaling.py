"""Chooses a tensor's scales: first any tensor scale, and then those of its blocks."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import codes
from mxjax._src.formats.element import E8M0
from mxjax._src.formats.floats import INF, MAGNITUDE, NAN, bits_of, finite, from_bits, to_bits
from mxjax._src.formats.scales import Scales, nan_code, nearest_code
from mxjax._src.quantize.blocks import Blocks
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.quantize.roundings import NEAREST
from mxjax._src.quantize.rules.binades import Floor
from mxjax._src.quantize.rules.like import Like
from mxjax._src.quantize.rules.nearest import quotient
from mxjax._src.quantize.rules.own import wanted_codes
from mxjax._src.quantize.rules.rule import ScaleRule, Site
from mxjax._src.xla.cuda import fused_maximum, inside, on_cuda, stored
from mxjax._src.xla.fusion import keep_shape, materialize

WORTH_ONE_KERNEL = 1 << 18  # Values. Such a kernel takes a second or so to compile.


def choose_scales(
    x: Array,
    key: Array | None,
    tensor_scale: Array | None,
    wanted: Array | None,
    quantizer: Quantizer,
    axis: int,
) -> tuple[Site, Scales]:
    """Cuts floats into blocks, and finds whichever of their scales are not given."""
    blocks = Blocks(x.shape, quantizer.stored_format, axis)
    bits = blocks.split(codes.widen(x))  # Padding bfloat16 itself can flush its subnormals.
    magnitudes, tensor, own, rule = bits & MAGNITUDE, None, None, quantizer.rule
    measured = tensor_scale is None and quantizer.measures_tensor
    if measured and not isinstance(rule, Like):
        tops, largest = blocks.maxima(magnitudes)
    else:
        tops = largest = blocks.maximum(magnitudes)
    if blocks.axes and not blocks.format.power_of_two:
        largest = materialize(largest)  # A CPU vectorises long work on it only in a loop apart.
    if tensor_scale is not None:
        valid = (to_bits(tensor_scale) > 0) & (to_bits(tensor_scale) < INF)
        tensor = blocks.spread(jnp.where(valid, tensor_scale, jnp.nan))
    elif measured:
        axes = blocks.along if quantizer.per_row else None
        top = keep_shape(tops.max(axes, keepdims=True, initial=0))
        tensor, own = stored(_tensor_scales(top, quantizer, x.dtype))
    elif blocks.format.tensor_scale:
        tensor = blocks.spread(jnp.float32(quantizer.tensor_scale or 1 / quantizer.prescale))
    scales = Scales(quantizer.format, None, tensor, quantizer.prescale)
    target = _target(quantizer)
    site = Site(blocks, bits, largest, scales, target, quantizer.rounder, key, x.dtype, own)
    return site, scales if blocks.format.scale is None else _block_scales(site, rule, wanted)


def _block_scales(site: Site, rule: ScaleRule, wanted: Array | None) -> Scales:
    scale, whole = site.format.scale, site.largest < INF
    assert scale is not None
    if wanted is None and scale != E8M0 and (bits := rule.values(site)) is not None:
        bits = materialize(jnp.where(whole, bits, NAN))
        code = jnp.where(bits < INF, nearest_code(bits, scale), nan_code(scale))
        return site.scales._replace(block=code, value=from_bits(bits))
    code = rule.codes(site) if wanted is None else wanted_codes(wanted, site, computed=False)
    code = code if isinstance(rule, Like) else jnp.where(whole, code, nan_code(scale))
    return site.scales.with_codes(materialize(code))


def in_the_loop(site: Site, scales: Scales, rule: ScaleRule, *, packed: bool) -> Scales:
    """The same scales. A GPU finds the simplest again, inside its loop over the elements."""
    if not (on_cuda() and isinstance(rule, Floor)):
        return scales
    magnitudes, size = site.bits & MAGNITUDE, math.prod(site.blocks.shape)
    simple = site.rounding == NEAREST and site.format.narrow and not site.format.tiled
    whole = isinstance(size, int) and size == magnitudes.size
    if simple and whole and size >= WORTH_ONE_KERNEL and not packed:
        largest = fused_maximum(magnitudes, site.blocks.axis)
    else:  # XLA would make the same kernel of a part of the work, and store its result.
        largest = inside(stored(site.largest), magnitudes)
    bits = rule.values(site._replace(largest=largest))
    return scales._replace(value=from_bits(jnp.where(largest < INF, bits, NAN)))


def common_tensor_scale(tensors: Sequence[Array], quantizers: Sequence[Quantizer]) -> Array:
    """The largest tensor scale that any of the quantisers would choose for all of the values."""
    tops = [finite(codes.widen(x) & MAGNITUDE).max(initial=0) for x in tensors]
    top, dtype = functools.reduce(jnp.maximum, tops), tensors[0].dtype
    scales = (to_bits(_tensor_scales(top, quantizer, dtype)[0]) for quantizer in quantizers)
    return materialize(from_bits(functools.reduce(jnp.maximum, scales)))


def _target(quantizer: Quantizer) -> float:
    return quantizer.format.element.max * quantizer.headroom * quantizer.rule.headroom


def _tensor_scales(largest: Array, quantizer: Quantizer, dtype: Any) -> tuple[Array, Array | None]:
    """The tensor scale, and another library's own number for it."""
    if isinstance(rule := quantizer.rule, Like):
        return rule.tensor_scales(largest, quantizer.format, dtype)
    scale = quantizer.format.scale
    ceiling = 1.0 if scale is None else 2.0**scale.emax if quantizer.rule.spare else scale.max
    bits = quotient(largest, _target(quantizer) * ceiling)
    return from_bits(jnp.where(largest == 0, bits_of(1.0), bits)), None
