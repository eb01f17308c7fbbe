"""The rules that choose a tensor's scales. `docs/quantising.md` gives their formulas."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import Element, codes, floats
from mxjax._src.formats.floats import (
    INF,
    MAGNITUDE,
    MAX_FINITE,
    MIN_NORMAL,
    bits_of,
    from_bits,
    to_bits,
)
from mxjax._src.formats.packing import join_axes, split_axis
from mxjax._src.formats.rounding import round_to_grid
from mxjax._src.quantize.blocks import Blocks
from mxjax._src.quantize.noise import random_bits
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.quantize.scales import Scales
from mxjax._src.xla.fusion import keep_shape, materialize

# The codes that "search" tries around the plain choice. The first wins a tie.
POWER_OF_TWO_OFFSETS = (0, -1, 1)
FLOAT_OFFSETS = (0, -2, -1, 1, 2, 3, 4, 5, 6)

QUEST_FACTOR = 2.92247856 / 6  # The best real scale for E2M1 on a standard normal.
MS_EDEN_HEADROOM = 1 / (0.93 * 17 / 16)


def choose_scales(
    bits: Array,
    given: Array | None,
    quantizer: Quantizer,
    blocks: Blocks,
    platform: str | None,
) -> Scales:
    """The scales for float32 patterns in the split view, under a `given` tensor scale or not."""
    format, magnitudes, tensor = quantizer.format, bits & MAGNITUDE, None
    if given is not None:
        valid = (to_bits(given) > 0) & (to_bits(given) < INF)
        tensor = blocks.spread(jnp.where(valid, given, jnp.nan))
    elif quantizer.prescale != 1 or format.tensor_scale and quantizer.scale_rule == "unit":
        tensor = blocks.spread(jnp.float32(1 / quantizer.prescale))
    elif format.tensor_scale:
        finite = blocks.maximum(jnp.where(magnitudes < INF, magnitudes, 0), platform)
        axes = blocks.along if quantizer.per_row else None
        top = keep_shape(finite.max(axes, keepdims=True, initial=0))
        tensor = materialize(_tensor_scale(top, quantizer))
    scales = Scales(format, None, tensor, quantizer.prescale)
    if format.scale is None:
        return scales

    largest = blocks.maximum(magnitudes, platform)
    if quantizer.scale_rule == "unit":
        candidates = [jnp.full_like(largest, format.scale.bias << format.scale.mantissa_bits)]
    elif quantizer.scale_rule.startswith("quest"):
        candidates = [_quest_scale(bits, largest, quantizer, blocks, platform)]
    elif format.power_of_two:
        candidates = [_power_of_two_scale(largest, quantizer)]
    else:
        shares = (1.0, 1.5) if quantizer.scale_rule == "four_over_six" else (1.0,)
        candidates = [_float_scale(largest, share, quantizer, scales) for share in shares]
    if quantizer.scale_rule == "search":
        offsets = POWER_OF_TWO_OFFSETS if format.power_of_two else FLOAT_OFFSETS
        candidates = [jnp.clip(candidates[0] + i, 0, format.scale.max_code) for i in offsets]
    best = _least_squares(magnitudes, candidates, quantizer, scales, blocks, platform)
    assert format.scale.nan_code is not None
    block = jnp.where(largest < INF, best, format.scale.nan_code)
    return scales._replace(block=materialize(block))


def common_tensor_scale(
    tensors: Sequence[Array], quantizers: Sequence[Quantizer], platform: str | None
) -> Array:
    """The largest tensor scale that any of the quantisers would choose for all of the values."""
    tops = []
    for x in tensors:
        magnitudes = codes.widen(x) & MAGNITUDE
        tops.append(jnp.where(magnitudes < INF, magnitudes, 0).max(initial=0))
    top = functools.reduce(jnp.maximum, tops)
    scales = (to_bits(_tensor_scale(top, quantizer)) for quantizer in quantizers)
    return materialize(from_bits(functools.reduce(jnp.maximum, scales)))


def _threshold(rule: str, element: Element) -> int:
    """The smallest fraction field of a block's maximum that takes the next scale up."""
    return {
        "ceil": 1,
        "even": MIN_NORMAL - (MIN_NORMAL >> element.mantissa_bits + 1),
        "rceil": bits_of(element.max) % MIN_NORMAL + 1,
    }.get(rule, MIN_NORMAL)


def _power_of_two_scale(largest: Array, quantizer: Quantizer) -> Array:
    element = quantizer.format.element
    # From the threshold on, this sum carries into the exponent field.
    bumped = floats.normalize(largest) + (MIN_NORMAL - _threshold(quantizer.scale_rule, element))
    return jnp.clip((bumped >> 23) - element.emax, 0, 254)


def _quest_scale(
    bits: Array, largest: Array, quantizer: Quantizer, blocks: Blocks, platform: str | None
) -> Array:
    x, count = from_bits(bits).astype(jnp.float64), blocks.size ** len(blocks.within)
    mean, square = (blocks.sum(t, platform) / count for t in (x, x * x))
    scale = QUEST_FACTOR * jnp.sqrt(jnp.maximum(square - mean * mean, 0)) + 1e-8
    if quantizer.scale_rule == "quest_nearest":
        scale *= 2**0.5
    code = (lax.bitcast_convert_type(scale, jnp.int64) >> 52).astype(jnp.int32) - (1023 - 127)
    # The bounds keep elements, before rounding and after decoding, within float32.
    return jnp.clip(code, (largest >> 23) - 100, 253)


def _target(quantizer: Quantizer) -> float:
    own = MS_EDEN_HEADROOM if quantizer.scale_rule == "ms_eden" else 1
    return quantizer.format.element.max * quantizer.headroom * own


def _tensor_scale(largest: Array, quantizer: Quantizer) -> Array:
    scale = quantizer.format.scale
    ceiling = 1.0 if scale is None else scale.max
    if scale and quantizer.scale_rule in ("four_over_six", "ms_eden"):
        ceiling = 2.0**scale.emax  # Leaves room for scales that are then made larger.
    wide = floats.to_float64(largest)
    divisor = _target(quantizer) * ceiling
    # The reciprocal's error could break an exact tie, which only a subnormal quotient can be in.
    # Those are rounded up instead: they are coarse, and a scale that is too small clips.
    nearest = floats.from_float64(wide * (1 / divisor))
    short = (nearest < MIN_NORMAL) & (floats.to_float64(nearest) * divisor < wide)
    bits = jnp.minimum(nearest + short, MAX_FINITE)
    return from_bits(jnp.where(largest == 0, bits_of(1.0), bits))


def _float_scale(largest: Array, share: float, quantizer: Quantizer, scales: Scales) -> Array:
    scale = quantizer.format.scale
    assert scale is not None
    wide = floats.to_float64(largest) * (share / (_target(quantizer) * scales.wide_tensor()))
    ratio = floats.round_to_odd(wide)
    return round_to_grid(jnp.minimum(ratio, bits_of(scale.max)), scale).code


def _least_squares(
    magnitudes: Array,
    candidates: Sequence[Array],
    quantizer: Quantizer,
    scales: Scales,
    blocks: Blocks,
    platform: str | None,
) -> Array:
    """For each block, the first candidate with the least squared error."""
    if quantizer.rounding == "stochastic":  # A choice that saw the noise would be biased.
        quantizer = dataclasses.replace(quantizer, rounding="nearest_even", hardware=None)

    def decoded(code: Array) -> Array:
        trial = scales._replace(block=code)
        element = from_bits(trial.round(magnitudes, quantizer).magnitude)
        return element.astype(jnp.float64) * trial.wide_block()

    def better(best: Array, code: Array) -> tuple[Array, None]:
        # (x - g v)^2 - (x - g w)^2 = g (w - v) (2 x - g (v + w)). Without the leading g these terms
        # are exact in float64, so a tie is a true tie and no compiler can move it.
        v, w = decoded(best), decoded(code)
        gain = (w - v) * (2 * floats.to_float64(magnitudes) - scales.wide_tensor() * (v + w))
        return jnp.where(blocks.sum(gain, platform) > 0, code, best), None

    first, *others = candidates
    if len(others) > 2:
        return lax.scan(better, first, jnp.stack(others))[0]
    return functools.reduce(lambda best, code: better(best, code)[0], others, first)


def unbiased_scales(
    magnitudes: Array,
    elements: Array,
    scales: Scales,
    key: Array,
    quantizer: Quantizer,
    blocks: Blocks,
    platform: str | None,
) -> Scales:
    """MS-EDEN: stretches each run of rounded elements until its error is orthogonal to it."""
    scale, axis, count = quantizer.format.scale, blocks.axis - 1, quantizer.run // blocks.size
    assert scale is not None and scales.block is not None
    u, q = (from_bits(t).astype(jnp.float64) for t in (scales.divide(magnitudes), elements))
    above, below = (
        split_axis(blocks.sum(t, platform), axis, count).sum(axis, keepdims=True)
        for t in (u * u, u * q)
    )
    stretch = jnp.repeat(jnp.where(below > 0, above / below, 1), count, axis)
    wanted = join_axes(stretch, axis, scales.block.shape[axis]) * scales.wide_block()
    limited = to_bits(jnp.minimum(wanted, scale.max).astype(jnp.float32))
    code = round_to_grid(limited, scale, "stochastic", random_bits(key, limited.shape)).code
    block = jnp.where(scales.block == scale.nan_code, scales.block, code)
    return scales._replace(block=materialize(block))
