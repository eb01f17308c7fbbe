"""Scales that take a block's largest magnitude as near to the largest element as they can."""

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import Format, floats
from mxjax._src.formats.element import FLOAT32
from mxjax._src.formats.floats import MAX_FINITE, MIN_NORMAL
from mxjax._src.formats.rounding import round_to_grid
from mxjax._src.formats.scales import nearest_code
from mxjax._src.quantize.rules.rule import ScaleRule, Site
from mxjax._src.xla.cuda import repeated


class Nearest(ScaleRule):
    """The default for every scale but E8M0, and for formats without blocks."""

    def suits(self, format: Format) -> bool:
        return not format.power_of_two

    def codes(self, site: Site) -> Array:
        return nearest_codes(site, 1.0)

    def values(self, site: Site) -> Array | None:
        if (scale := site.format.scale) is None or scale.exponent_bits == 8:
            return None
        limited = jnp.minimum(floats.round_to_odd(_wanted(site, 1.0)), floats.bits_of(scale.max))
        return round_to_grid(limited, scale).magnitude


def _wanted(site: Site, factor: float) -> Array:
    """In float64, `factor` times the scales that take each largest value to the target."""
    tensor = site.scales.tensor
    scales = site.scales._replace(tensor=None if tensor is None else repeated(tensor, site.largest))
    return floats.to_float64(site.largest) * (factor / (site.target * scales.wide_tensor()))


def nearest_codes(site: Site, factor: float) -> Array:
    """The codes nearest to `factor` times the scales that take each largest value to the target."""
    scale = site.format.scale
    assert scale is not None
    if scale == FLOAT32:
        return quotient(site.largest, site.target / factor)
    wide = _wanted(site, factor)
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
