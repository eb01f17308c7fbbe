"""QuEST: scales from a block's standard deviation, for values behind a Hadamard transform."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import Format
from mxjax._src.formats.floats import from_bits
from mxjax._src.quantize.rules.binades import RoundedUp
from mxjax._src.quantize.rules.rule import ScaleRule, Site

FACTOR = 2.92247856 / 6  # The best real scale for E2M1 on a standard normal.


@dataclasses.dataclass(frozen=True)
class Quest(ScaleRule):
    """The power of two below the best scale for Gaussian values, or the `nearest` one."""

    nearest: bool = False

    def suits(self, format: Format) -> bool:
        return format.element.name == "e2m1" and format.power_of_two

    @property
    def without_transform(self) -> ScaleRule:
        return RoundedUp()

    def codes(self, site: Site) -> Array:
        x, count = from_bits(site.bits).astype(jnp.float64), site.blocks.count
        mean, square = (site.blocks.sum(t) / count for t in (x, x * x))
        scale = FACTOR * jnp.sqrt(jnp.maximum(square - mean * mean, 0)) + 1e-8
        if self.nearest:
            scale *= 2**0.5
        code = (lax.bitcast_convert_type(scale, jnp.int64) >> 52).astype(jnp.int32) - (1023 - 127)
        # The bounds keep elements, before rounding and after decoding, within float32.
        return jnp.clip(code, (site.largest >> 23) - 100, 253)
