"""Scales that take a block's largest magnitude as near to the largest element as they can."""

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import Format, floats
from mxjax._src.formats.element import FLOAT32
from mxjax._src.formats.floats import MAX_FINITE, MIN_NORMAL
from mxjax._src.formats.scales import nearest_code
from mxjax._src.quantize.rules.rule import ScaleRule, Site


class Nearest(ScaleRule):
    """The default for every scale but E8M0, and for formats without blocks."""

    def suits(self, format: Format) -> bool:
        return not format.power_of_two

    def codes(self, site: Site) -> Array:
        return nearest_codes(site, 1.0)


def nearest_codes(site: Site, factor: float) -> Array:
    """The codes nearest to `factor` times the scales that take each largest value to the target."""
    scale = site.format.scale
    assert scale is not None
    if scale == FLOAT32:
        return quotient(site.largest, site.target / factor)
    wide = floats.to_float64(site.largest) * (factor / (site.target * site.scales.wide_tensor()))
    if scale.exponent_bits < 8:
        return nearest_code(floats.round_to_odd(wide), scale)
    bits = jnp.where(wide < 2.0**-126, floats.from_float64(wide), floats.round_to_odd(wide))
    return jnp.maximum(nearest_code(bits, scale), site.largest > 0)


def quotient(magnitude: Array, divisor: float) -> Array:
    """A float32 scale. A subnormal one is rounded up: it is coarse, and a smaller would clip."""
    wide = floats.to_float64(magnitude)
    # The reciprocal's error could break an exact tie, which only a subnormal quotient can be in.
    nearest = floats.from_float64(wide * (1 / divisor))
    short = (nearest < MIN_NORMAL) & (floats.to_float64(nearest) * divisor < wide)
    return jnp.minimum(nearest + short, MAX_FINITE)
