import itertools

import numpy as np
import pytest

import mxjax as mx
from mxjax import hardware
from tests.hardware import reference
from tests.hardware.cases import STYLES, random_case, scaled, unscaled
from tests.hardware.reference import AMD, RD, RNE, RZ
from tests.support import assert_same_bits, normal

# What gfx1250 might really be, and other units whose adders are as wide.
CANDIDATES = [
    AMD | {"L": step, "G": min(group, step), "m1": mode, "m2": mode, "mc": mode} | rest
    for (step, group), mode, rest in itertools.product(
        [(8, 4), (32, 16), (128, 32)], [RZ, RD, RNE], [{"Fc": 23}, {"F3": None, "F1": 14}]
    )
] + [reference.F8F6F4, reference.UNITS["gfx950_f6f4"]]


@pytest.mark.parametrize(
    ("device", "a", "b"),
    [
        ("gfx950", scaled("e4m3"), scaled("e5m2")),
        ("gfx950", scaled("e3m2"), scaled("e3m2")),
        ("gfx1250", scaled("e2m3", 16), scaled("e2m1", 16, "e4m3")),
        ("gfx1250_f16", unscaled("e4m3"), unscaled("e4m3")),
        ("hopper", unscaled("e4m3"), unscaled("e4m3")),
    ],
    ids=str,
)
def test_no_candidate_differs_where_it_is_certain(device, a, b):
    rng, found = np.random.default_rng(0), []
    for style in [*STYLES, "coarse", "sparse", "sparse"]:
        case = random_case(rng, a, b, style, (6, 50, 5))
        sure = np.asarray(hardware.certain(*case.arguments(), hardware=device))
        found.append(sure.sum())
        exact = case.expected(None)[sure]
        rivals = CANDIDATES if device in ("gfx950", "gfx1250") and sure.any() else []
        for p in [reference.UNITS[device], *rivals]:
            assert_same_bits(case.expected(p)[sure], exact)
    assert sum(found) >= 15


def is_certain(a, b, c=0.0):
    a, b = (mx.quantize(np.float32([x]), "mxfp8_e5m2") for x in (a, b))
    b = mx.MXArray.from_codes(b.codes.T, b.scales.T, b.format, axis=0)
    return hardware.certain(a, b, np.float32(c), hardware="gfx950").item()


def test_the_limits_are_tight():
    assert is_certain([1, 2**-13], [1, 1]) and not is_certain([1, 2**-14], [1, 1])
    assert is_certain([1, 2**-13], [2**-13, 1])  # Each product counts, not each operand's range.
    assert is_certain([1, 0], [1, 1], 2**-23) and not is_certain([1, 0], [1, 1], 2**-24)
    assert not is_certain([1, 1], [1, 1], 2**-23)
    assert is_certain([2**-63, 0], [2**-63, 0]) and not is_certain([2**-63, 0], [2**-64, 0])
    assert is_certain([0, 0], [1, 1]) and not is_certain([0, 0], [1, np.nan])
    assert not is_certain([1, 1], [1, 1], np.inf)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3"])
def test_the_quick_path_gives_the_same_bits(format):
    a, b = mx.quantize(normal(256, 300), format), mx.quantize(normal(300, 256), format, axis=0)
    c = np.round(normal(256, 256))
    assert hardware.certain(a, b, c, hardware="gfx950").all()
    quick = np.asarray(mx.scaled_matmul(a, b, c, hardware="gfx950"))
    c[0, 0] = 1e-30  # One doubtful output sends all of them through the steps.
    assert hardware.certain(a, b, c, hardware="gfx950").sum() == c.size - 1
    assert_same_bits(mx.scaled_matmul(a, b, c, hardware="gfx950")[1:], quick[1:])


@pytest.mark.parametrize(("left", "right"), [(0, 254), (250, 3), (60, 60), (190, 190), (127, 127)])
@pytest.mark.exhaustive
def test_the_quick_path_is_not_taken_beyond_float32(left, right):
    case = random_case(np.random.default_rng(0), scaled("e2m1"), scaled("e2m1"), "near")
    case.a[1][:], case.b[1][:], case.c[:] = left, right, -0.0
    case.a[0][0] = 8
    found = mx.scaled_matmul(*case.repeated(64).arguments(), hardware="gfx950")[:6, :5]
    assert_same_bits(found, case.expected(reference.UNITS["gfx950_f6f4"]))


def test_it_needs_a_device():
    q = mx.quantize(normal(4, 4), "fp8_e4m3")
    with pytest.raises(ValueError, match="needs a device"):
        hardware.certain(q, q, hardware="ideal")
