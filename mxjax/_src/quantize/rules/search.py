"""The best of the scales around the plain choice."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax._src.quantize.rules.binades import Floor
from mxjax._src.quantize.rules.least_squares import least_squares
from mxjax._src.quantize.rules.nearest import Nearest
from mxjax._src.quantize.rules.rule import ScaleRule, Site
from mxjax._src.xla.fusion import materialize

# The steps that are tried. The first wins a tie.
POWER_OF_TWO_OFFSETS = (0, -1, 1)
FLOAT_OFFSETS = (0, -2, -1, 1, 2, 3, 4, 5, 6)


class Search(ScaleRule):
    """The least squared error. For scales finer than E4M3, a step is an eighth of a binade."""

    def codes(self, site: Site) -> Array:
        scale, binades = site.format.scale, site.format.power_of_two
        assert scale is not None
        plain = materialize((Floor() if binades else Nearest()).codes(site))
        step = 1 << max(scale.mantissa_bits - 3, 0)
        offsets = POWER_OF_TWO_OFFSETS if binades else FLOAT_OFFSETS
        steps = np.array(offsets, np.int32).reshape(-1, *[1] * plain.ndim) * step
        # No sum may leave int32, which float32's codes fill.
        codes = jnp.minimum(plain, scale.max_code - np.maximum(steps, 0)) + steps
        return least_squares(site, jnp.maximum(codes, 0))
