"""No scaling."""

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import Format
from mxjax._src.formats.floats import bits_of
from mxjax._src.formats.scales import nearest_code
from mxjax._src.quantize.rules.rule import ScaleRule, Site


class Unit(ScaleRule):
    """Every scale is 1."""

    adaptive = False

    def suits(self, format: Format) -> bool:
        return True

    def codes(self, site: Site) -> Array:
        assert site.format.scale is not None
        return nearest_code(jnp.full_like(site.largest, bits_of(1.0)), site.format.scale)
