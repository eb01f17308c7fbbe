"""How values, once over their scales, become elements."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import Element, codes, floats
from mxjax._src.formats.element import Codebook
from mxjax._src.formats.floats import MAGNITUDE, SIGN, bits_of, from_bits, to_bits
from mxjax._src.formats.rounding import Mode, round_to_grid, round_to_table
from mxjax._src.formats.scales import Scales
from mxjax._src.quantize import plugins
from mxjax._src.quantize.noise import random_bits
from mxjax._src.xla.fusion import materialize


class Elements(NamedTuple):
    """Rounded values, spelled both ways. `broken` marks those that a user's function lost."""

    sign: Array
    magnitude: Array
    code: Array
    broken: Array | None = None


def limit(scales: Scales, overshoot: int | None, scaled: Array) -> Array | int:
    """Where `scaled` magnitudes saturate: below the largest element where that would overflow."""
    element, largest = scales.format.element, bits_of(scales.format.element.max)
    if overshoot == 0 or not (scales.format.power_of_two and scales.format.narrow):
        return largest
    if overshoot is None:
        room = floats.unsigned_min(
            floats.scale_down(jnp.int32(floats.MAX_FINITE), scales.exponent), largest
        )
        return materialize(round_to_grid(room, element, "truncate").magnitude)
    top = next(c for c in range(256) if element.value(c) >= 2.0**element.emax)
    lower = jnp.int32(bits_of(element.value(top - 1)))
    return jnp.where(scales.exceeds(127 - element.emax, scaled), lower, largest)


def as_floats(bits: Array, scaled: Array) -> Array:
    """Scaled magnitudes with the signs of the patterns that they came from, and their zeros."""
    return from_bits(jnp.where(bits & MAGNITUDE == 0, 0, scaled) | bits & SIGN)


@dataclasses.dataclass(frozen=True)
class Rounding:
    """A built-in rounding: one of the modes of the one rounding routine."""

    mode: Mode

    @property
    def stochastic(self) -> bool:
        """Whether it takes a key."""
        return self.mode == "stochastic"

    def __call__(self, scaled: Array, element: Element, key: Array | None = None) -> Array:
        """The nearest or next element of each float32, saturating."""
        bits = to_bits(scaled)
        noise = None if key is None else random_bits(key, scaled.shape)
        rounded = self.elements(bits, bits & MAGNITUDE, bits_of(element.max), element, noise)
        return from_bits(rounded.sign | rounded.magnitude)

    def elements(
        self, bits: Array, scaled: Array, limit: Any, element: Element, noise: Any
    ) -> Elements:
        """For patterns and their `scaled` magnitudes, with any random word for each."""
        sign, scaled = bits & SIGN, jnp.minimum(scaled, limit)
        if isinstance(element, Codebook):
            code = round_to_table(as_floats(bits, scaled), element, self.mode, noise)
            return Elements(*codes.decode(code, element), code)
        magnitude, code = round_to_grid(scaled, element, self.mode, noise)
        kept = sign if element.has_negative_zero else jnp.where(magnitude == 0, 0, sign)
        return Elements(kept, magnitude, codes.attach_sign(sign, code, element))


ROUNDINGS = {mode: Rounding(mode) for mode in get_args(Mode)}
NEAREST = ROUNDINGS["nearest_even"]


@dataclasses.dataclass(frozen=True)
class OwnRounding:
    """A user's function. What it returns is saturated, and taken to the nearest element."""

    function: Callable[..., Array]

    @property
    def stochastic(self) -> bool:
        return plugins.takes_key(self.function)

    def elements(
        self, bits: Array, scaled: Array, limit: Any, element: Element, key: Any
    ) -> Elements:
        """As for a built-in, but with a key."""
        x = as_floats(bits, jnp.minimum(scaled, limit))
        rounded = plugins.call("rounding", self.function, x.shape, x, element, key=key)
        bits = to_bits(jnp.where(x == 0, x, rounded))
        result = NEAREST.elements(bits, bits & MAGNITUDE, limit, element, None)
        return result._replace(broken=bits & MAGNITUDE > floats.INF)
