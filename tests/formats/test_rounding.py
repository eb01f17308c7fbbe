from fractions import Fraction

import jax
import numpy as np
import pytest

from mxjax._src.formats import ELEMENTS, floats
from mxjax._src.formats.rounding import round_to_grid
from tests import reference
from tests.support import OWN_ELEMENTS, ROUNDINGS

ALL = {name: element for name, element in ELEMENTS.items() if name != "nf4"} | OWN_ELEMENTS


def boundaries(element):
    """Every grid point and midpoint, and the float32 on each side of it."""
    points = np.array(reference.grid(element), np.float32)
    bits = np.concatenate([points, (points[1:] + points[:-1]) / 2]).view(np.int32)
    return np.clip(bits[:, None] + np.int32([-1, 0, 1]), 0, bits.max()).ravel()


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("element", ALL)
def test_every_rounding_boundary(element, rounding):
    bits = boundaries(element)
    rounded = jax.jit(lambda x: round_to_grid(x, ALL[element], rounding))(bits)
    exact = [Fraction(float(x)) for x in bits.view(np.float32)]
    codes = [reference.round_magnitude(x, element, rounding) for x in exact]
    assert rounded.code.tolist() == codes
    values = np.asarray(rounded.magnitude).view(np.float32)
    assert values.tolist() == [reference.grid(element)[code] for code in codes]


@pytest.mark.parametrize("element", ALL)
def test_stochastic_rounding_adds_the_top_random_bits(element):
    rng = np.random.default_rng(0)
    between = rng.integers(floats.bits_of(2.0**-22), floats.bits_of(ALL[element].max), 500)
    bits = np.tile(np.concatenate([boundaries(element), between.astype(np.int32)]), 3)
    random = rng.integers(0, 2**32, bits.size, dtype=np.uint32).reshape(3, -1)
    random[:2] = [[0], [2**32 - 1]]
    rounded = jax.jit(lambda x, r: round_to_grid(x, ALL[element], "stochastic", r))
    used = 23 - ALL[element].mantissa_bits
    expected = [
        reference.round_magnitude(Fraction(x), element, "stochastic", Fraction(r, 2**used))
        for x, r in zip(
            bits.view(np.float32).tolist(), (random.ravel() >> 32 - used).tolist(), strict=True
        )
    ]
    assert rounded(bits, random.ravel()).code.tolist() == expected
