"""Chooses a tensor's scales: first any tensor scale, and then those of its blocks."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import codes
from mxjax._src.formats.floats import INF, MAGNITUDE, bits_of, from_bits, to_bits
from mxjax._src.formats.scales import Scales, nan_code
from mxjax._src.quantize.blocks import Blocks
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.quantize.rules.like import Like
from mxjax._src.quantize.rules.nearest import quotient
from mxjax._src.quantize.rules.own import wanted_codes
from mxjax._src.quantize.rules.rule import Site
from mxjax._src.xla.fusion import keep_shape, materialize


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
    if tensor_scale is not None:
        valid = (to_bits(tensor_scale) > 0) & (to_bits(tensor_scale) < INF)
        tensor = blocks.spread(jnp.where(valid, tensor_scale, jnp.nan))
    elif quantizer.measures_tensor:
        tops = blocks.maximum(magnitudes if isinstance(rule, Like) else _finite(magnitudes))
        axes = blocks.along if quantizer.per_row else None
        top = keep_shape(tops.max(axes, keepdims=True, initial=0))
        tensor, own = materialize(_tensor_scales(top, quantizer, x.dtype))
    elif blocks.format.tensor_scale:
        tensor = blocks.spread(jnp.float32(quantizer.tensor_scale or 1 / quantizer.prescale))
    scales = Scales(quantizer.format, None, tensor, quantizer.prescale)
    largest, target = blocks.maximum(magnitudes), _target(quantizer)
    site = Site(blocks, bits, largest, scales, target, quantizer.rounder, key, x.dtype, own)
    if (scale := quantizer.format.scale) is None:
        return site, scales
    code = rule.codes(site) if wanted is None else wanted_codes(wanted, site, computed=False)
    if not isinstance(rule, Like):
        code = jnp.where(site.largest < INF, code, nan_code(scale))
    return site, scales._replace(block=materialize(code))


def common_tensor_scale(tensors: Sequence[Array], quantizers: Sequence[Quantizer]) -> Array:
    """The largest tensor scale that any of the quantisers would choose for all of the values."""
    tops = [_finite(codes.widen(x) & MAGNITUDE).max(initial=0) for x in tensors]
    top, dtype = functools.reduce(jnp.maximum, tops), tensors[0].dtype
    scales = (to_bits(_tensor_scales(top, quantizer, dtype)[0]) for quantizer in quantizers)
    return materialize(from_bits(functools.reduce(jnp.maximum, scales)))


def _finite(magnitudes: Array) -> Array:
    return jnp.where(magnitudes < INF, magnitudes, 0)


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
