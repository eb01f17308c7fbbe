"""The random bits that AMD's conversion instructions make from a seed."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mxjax._src.formats import Element

Target = Literal["gfx950", "gfx1250"]
SeedReading = Literal["words", "halves"]

# How many elements of each width one stochastic conversion takes, and how it reads its seed.
ELEMENTS_PER_SEED: dict[Target, dict[int, int]] = {
    "gfx950": {8: 1, 6: 32, 4: 2},
    "gfx1250": {8: 8, 6: 16, 4: 8},
}
SEED_READING: dict[Target, SeedReading] = {"gfx950": "words", "gfx1250": "halves"}

# The elements that both chips convert and multiply: AMD's names, in the order of the ISA's codes.
AMD_ELEMENTS = {"fp8": "e4m3", "bf8": "e5m2", "fp6": "e2m3", "bf6": "e3m2", "fp4": "e2m1"}


def prng(seed: Array, steps: Array | int = 1) -> Array:
    """V_PRNG_B32 applied to uint32 seeds, up to 31 times.

    One step shifts left, and adds 0xC5 without carries for a bit that falls out. So all the steps
    at once multiply the fallen bits by 0xC5, with those that fall out again folded back in.
    """
    steps = jnp.asarray(steps, jnp.uint32)
    fallen = seed >> 32 - steps
    fallen ^= fallen >> 25 ^ fallen >> 26 ^ fallen >> 30
    return seed << steps ^ fallen ^ fallen << 2 ^ fallen << 6 ^ fallen << 7


def dither(
    seeds: Array, index: Array, reading: SeedReading, source: DTypeLike, element: Element
) -> Array:
    """The bits for `round_to_grid` of element `index` of an instruction that converts `source`."""
    index = index.astype(jnp.uint32)
    if reading == "words":
        bits = prng(seeds, index)
    else:
        bits = prng(seeds, index >> 1) >> 16 * (index & 1) << 16
    # The adder is only as wide as the source's fraction.
    used = jnp.finfo(source).nmant - element.mantissa_bits
    return bits & np.uint32(2**32 - 2 ** (32 - used))
