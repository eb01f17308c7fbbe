"""E8M0 scales from the binade of a block's largest magnitude, or from the next."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import Element, Format, floats
from mxjax._src.formats.element import Codebook
from mxjax._src.formats.floats import MIN_NORMAL, bits_of
from mxjax._src.quantize.rules.rule import ScaleRule, Site


class Floor(ScaleRule):
    """OCP's rule: the largest magnitude lands in the elements' top binade, and may be clipped."""

    overshoot: ClassVar[int | None] = 0

    def suits(self, format: Format) -> bool:
        return format.power_of_two

    def threshold(self, element: Element) -> int:
        """The smallest fraction field of a block's maximum that takes the next scale up."""
        return MIN_NORMAL

    def codes(self, site: Site) -> Array:
        return self._fields(site) >> 23

    def values(self, site: Site) -> Array:
        return jnp.maximum(self._fields(site), bits_of(2.0**-127))

    def _fields(self, site: Site) -> Array:
        """The codes, in the place of a float32's exponent."""
        element = site.format.element
        # Subnormals take the least scale, unless the elements are small too.
        largest = site.largest if element.emax > 0 else floats.normalize(site.largest)
        # From the threshold on, this sum carries into the exponent field.
        bumped = (largest + (MIN_NORMAL - self.threshold(element))) & -MIN_NORMAL
        low, high = element.emax << 23, min(254 + element.emax, 255) << 23
        return jnp.clip(bumped, low, high) - low


class Ceil(Floor):
    """The next scale up, unless the largest magnitude is a power of two."""

    overshoot = 1

    def threshold(self, element: Element) -> int:
        return 1


class Even(Ceil):
    """The binade of the largest magnitude once that is rounded to the elements' precision."""

    def suits(self, format: Format) -> bool:
        return format.power_of_two and not isinstance(format.element, Codebook)

    def threshold(self, element: Element) -> int:
        return MIN_NORMAL - (MIN_NORMAL >> element.mantissa_bits + 1)


class RoundedUp(Ceil):
    """The least scale under which nothing is clipped."""

    def threshold(self, element: Element) -> int:
        return bits_of(element.max) % MIN_NORMAL + 1
