"""The rules that choose a tensor's scales. `docs/quantising.md` gives their formulas."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from mxjax.formats import Element, floats
from mxjax.formats.floats import INF, MAX_FINITE, MIN_NORMAL, bits_of, from_bits, to_bits
from mxjax.formats.fusion import materialize
from mxjax.formats.rounding import round_to_grid
from mxjax.ops.blocks import Blocks
from mxjax.ops.quantizer import Quantizer
from mxjax.ops.scales import Scales

# The codes that "search" tries around the plain choice. The first wins a tie.
POWER_OF_TWO_OFFSETS = (0, -1, 1)
FLOAT_OFFSETS = (0, -2, -1, 1, 2, 3, 4, 5, 6)


def choose_scales(
    magnitudes: Array,
    given: Array | None,
    quantizer: Quantizer,
    blocks: Blocks,
    platform: str | None,
) -> Scales:
    """The scales for magnitudes in the split view, under a `given` tensor scale or their own."""
    format, tensor = quantizer.format, None
    if given is not None:
        valid = (to_bits(given) > 0) & (to_bits(given) < INF)
        tensor = blocks.spread(jnp.where(valid, given, jnp.nan))
    elif format.tensor_scale:
        finite = blocks.maximum(jnp.where(magnitudes < INF, magnitudes, 0), platform)
        axes = blocks.along if quantizer.per_row else None
        tensor = materialize(_tensor_scale(finite.max(axes, keepdims=True, initial=0), quantizer))
    scales = Scales(format, None, tensor)
    if format.scale is None:
        return scales

    largest = blocks.maximum(magnitudes, platform)
    if format.power_of_two:
        candidates = [_power_of_two_scale(largest, quantizer)]
    else:
        shares = (1.0, 1.5) if quantizer.scale_rule == "four_over_six" else (1.0,)
        candidates = [_float_scale(largest, share, quantizer, scales) for share in shares]
    if quantizer.scale_rule == "search":
        offsets = POWER_OF_TWO_OFFSETS if format.power_of_two else FLOAT_OFFSETS
        candidates = [jnp.clip(candidates[0] + i, 0, format.scale.max_code) for i in offsets]
    best = _least_squares(magnitudes, candidates, quantizer, scales, blocks)
    assert format.scale.nan_code is not None
    block = jnp.where(largest < INF, best, format.scale.nan_code)
    return scales._replace(block=materialize(block))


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


def _target(quantizer: Quantizer) -> float:
    return quantizer.format.element.max * quantizer.headroom


def _tensor_scale(largest: Array, quantizer: Quantizer) -> Array:
    scale = quantizer.format.scale
    ceiling = 1.0 if scale is None else scale.max
    if scale and quantizer.scale_rule == "four_over_six":
        ceiling = 2.0**scale.emax  # Leaves room for scales half as large again.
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
) -> Array:
    """For each block, the first candidate with the least squared error."""
    if quantizer.rounding == "stochastic":  # A choice that saw the noise would be biased.
        quantizer = dataclasses.replace(quantizer, rounding="nearest_even", hardware=None)

    def decoded(code: Array) -> Array:
        trial = scales._replace(block=code)
        element = from_bits(trial.round(magnitudes, quantizer).magnitude)
        return element.astype(jnp.float64) * trial.wide_block()

    best = candidates[0]
    for code in candidates[1:]:
        # (x - g v)^2 - (x - g w)^2 = g (w - v) (2 x - g (v + w)). Without the leading g these terms
        # are exact in float64, so a tie is a true tie and no compiler can move it.
        v, w = decoded(best), decoded(code)
        gain = (w - v) * (2 * floats.to_float64(magnitudes) - scales.wide_tensor() * (v + w))
        best = jnp.where(gain.sum(blocks.within, keepdims=True) > 0, code, best)
    return best
