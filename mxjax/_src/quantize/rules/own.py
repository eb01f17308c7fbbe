"""Scales that a user gives, or that a user's function computes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import Format, floats
from mxjax._src.formats.floats import INF, MAGNITUDE, MAX_FINITE, bits_of, from_bits, to_bits
from mxjax._src.formats.scales import Scales, nan_code, nearest_code
from mxjax._src.quantize import plugins
from mxjax._src.quantize.noise import subkey, typed_key
from mxjax._src.quantize.roundings import Elements
from mxjax._src.quantize.rules.binades import Floor
from mxjax._src.quantize.rules.nearest import Nearest
from mxjax._src.quantize.rules.rule import ScaleRule, Site
from mxjax._src.xla.reductions import with_fused_maxima

# Beyond these magnitudes, squares leave float32, so a sound rule can fail.
MODERATE = bits_of(2.0**-56), bits_of(2.0**56)


def default_rule(format: Format) -> ScaleRule:
    return Floor() if format.power_of_two else Nearest()


def wanted_codes(wanted: Array, site: Site, *, computed: bool) -> Array:
    """The codes nearest to float32 scales. One that is not positive and finite gives NaN.

    It does no harm to a block that the default rule would make zero, which then takes that rule's.
    Scales that were `computed` also give way to it in blocks of zeros, and where they may have
    overflowed or underflowed.
    """
    scale, bits = site.format.scale, to_bits(site.blocks.spread(wanted))
    assert scale is not None
    default, zeros = default_rule(site.format).codes(site), site.largest == 0
    excused = zeros if site.format.power_of_two else default == 0
    valid = (bits > 0) & (bits < INF)
    if computed:
        excused |= (site.largest < MODERATE[0]) | (site.largest > MODERATE[1])
        valid &= ~zeros
    return jnp.where(valid, nearest_code(bits, scale), jnp.where(excused, default, nan_code(scale)))


@dataclasses.dataclass(frozen=True)
class OwnRule(ScaleRule):
    """A user's function, and any `refine` and `without_transform` that it has."""

    function: Callable[..., Array]

    overshoot = None

    @property
    def stochastic(self) -> bool:  # type: ignore[override]
        refine = getattr(self.function, "refine", self.function)
        return plugins.takes_key(self.function) or plugins.takes_key(refine)

    @property
    def refines(self) -> bool:  # type: ignore[override]
        return hasattr(self.function, "refine")

    @property
    def without_transform(self) -> Any:
        return getattr(self.function, "without_transform", self.function)

    def codes(self, site: Site) -> Array:
        return self._codes(self.function, 0, site, site.format)

    def refined(self, site: Site, scales: Scales, scaled: Array, elements: Elements) -> Array:
        rounded = site.blocks.flatten(from_bits(elements.sign | elements.magnitude))
        old = scales.block_value().squeeze(site.blocks.within)
        refine = self.function.refine  # type: ignore[attr-defined]
        code = self._codes(refine, 1, site, rounded, jnp.where(jnp.isnan(old), 1, old))
        if not (site.format.power_of_two and site.format.narrow):
            return code
        # The elements are fixed now, so the scale must keep them finite.
        top = site.blocks.maximum(elements.magnitude) >> 23
        return jnp.where(code == 255, code, jnp.minimum(code, 381 - jnp.maximum(top, 127)))

    def _codes(self, function: Any, index: int, site: Site, *arguments: Any) -> Array:
        bits = site.bits
        if site.scales.tensor is not None and site.scales.prescale == 1:
            quotient = floats.to_float64(bits & MAGNITUDE) / site.scales.wide_tensor()
            bits = jnp.minimum(floats.from_float64(quotient), MAX_FINITE) | bits & floats.SIGN
        blocks = site.blocks.flatten(from_bits(jnp.where(site.bits & INF == INF, 0, bits)))
        key = typed_key(subkey(site.key, 16 + index)) if plugins.takes_key(function) else None  # type: ignore[arg-type]
        wanted = with_fused_maxima(
            lambda x: plugins.call("scale rule", function, x.shape[:-1], x, *arguments, key=key),
            blocks,
        )
        return wanted_codes(wanted, site, computed=True)
