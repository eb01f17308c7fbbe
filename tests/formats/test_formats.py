import numpy as np
import pytest

import mxjax as mx
from mxjax._src.formats import ELEMENTS, FORMATS, packing
from tests import reference
from tests.support import as_format


def test_named_formats_are_the_references():
    assert {name: as_format(spec) for name, spec in reference.FORMATS.items()} == FORMATS
    assert mx.Quantizer("mxfp8") == mx.Quantizer("mxfp8_e4m3")
    assert [FORMATS[name].bits_per_value for name in ("mxfp4", "nvfp4", "fp8_e4m3")] == [
        4.25,
        4.5,
        8,
    ]


@pytest.mark.parametrize("name", [name for name in ELEMENTS if name != "nf4"])
def test_element_range(name):
    element, grid = ELEMENTS[name], reference.grid(name)
    assert [element.value(code) for code in range(element.max_code + 1)] == grid
    assert (element.bits, element.emax) == (reference.width(name), reference.log2(grid[-1]))


def test_reprs_rebuild_the_value():
    for value in (
        mx.Format(mx.Element(1, 2), (8, 8), "e5m3"),
        mx.Format(mx.Element.codebook([-1, 0.3, 1]), (2, 8), mx.Element(3, 2)),
        mx.Quantizer(FORMATS["nvfp4"]),
        mx.Quantizer("nvfp4", "ms_eden", run=64, tensor_scale=0.1),
        mx.Quantizer("nf4"),
    ):
        assert eval(repr(value), vars(mx) | vars(mx.stages)) == value


@pytest.mark.parametrize("axis", [-1, -2, -3])
@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.exhaustive
def test_packing_is_a_little_endian_bit_string(bits, axis):
    codes = np.random.default_rng(bits).integers(0, 2**bits, (3, 2, 37), dtype=np.uint8)
    moved = np.moveaxis(codes, -1, axis)
    words = packing.pack(moved, bits, axis)
    np.testing.assert_array_equal(packing.unpack(words, bits, 37, axis), moved)
    row = np.ascontiguousarray(np.moveaxis(np.asarray(words), axis, -1)[2, 1])
    assert row.size == -(-37 * bits // 32)
    assert int.from_bytes(row.tobytes(), "little") == sum(
        code << bits * i for i, code in enumerate(codes[2, 1].tolist())
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mx.Quantizer("mxfp5"), "mxfp5.*mxfp4"),
        (lambda: mx.Quantizer("mxfp4", rounding="up"), "nearest_even"),
        (lambda: mx.Quantizer("mxfp4", gradient="ste"), "identity, clip"),
        (lambda: mx.Quantizer("nvfp4", "rceil"), "nearest, four_over_six"),
        (lambda: mx.Quantizer("mxfp4", "four_over_six"), "floor, ceil"),
        (lambda: mx.Quantizer("fp8_e4m3", "search"), "Choose from: nearest"),
        (lambda: mx.Quantizer("mxfp4", per_row=True), "tensor scale"),
        (lambda: mx.Quantizer("mxfp4", headroom=0.75), "rceil"),
        (lambda: mx.Quantizer("nvfp4", headroom=0), "16/17"),
        (lambda: mx.Format("e2m2"), "e2m1"),
        (lambda: mx.Format("e2m1", 0), "block must"),
        (lambda: mx.Format("e2m1", 2.5), "block must"),
        (lambda: mx.Format("e2m1", (16, 32, 2)), "a tile such as"),
        (lambda: mx.Format("e2m1", None), "no NaN"),
        (lambda: mx.Format("e4m3", None, "e4m3"), "block size"),
        (lambda: mx.Format("e2m1", 16, "e9m9"), "e8m0, e4m3, e5m3"),
        (lambda: mx.Quantizer(mx.Format("e2m1", tensor_scale=True)), "only undoes a prescale"),
        (lambda: mx.Format(mx.Element(5, 10)), "8 bits"),
        (lambda: mx.Format(mx.Element(7, 0)), "out of range"),
        (lambda: mx.Format("e2m1", 16, "nf4"), "cannot be a scale"),
        (lambda: mx.Format("e2m1", 16, mx.Element(5, 3, signed=False)), "spare for NaN"),
        (lambda: mx.Format(mx.Element.codebook([-1, 1])), "needs one"),
        (lambda: mx.Element.codebook([1, np.nan]), "finite values"),
        (lambda: mx.Element.codebook(range(257)), "2 to 256"),
        (lambda: mx.Element.codebook([[0, 1]]), "a list of"),
        (lambda: mx.Quantizer(mx.Format("e4m3", 8, "float32", True)), "span all of float32"),
        (lambda: mx.Quantizer("mxfp4", tensor_scale=2), "has no tensor scale"),
        (lambda: mx.Quantizer("nvfp4", tensor_scale=0), "positive, finite"),
        (lambda: mx.Quantizer("nvfp4", tensor_scale=2, per_row=True), "not static"),
        (lambda: mx.Quantizer("fp8_e4m3", lambda blocks, format: blocks), "cannot choose"),
        (lambda: mx.Quantizer("nvfp4", run=64), "ms_eden"),
        (lambda: mx.Element(0, 3), "Element.integer"),
    ],
)
def test_bad_settings_name_the_repair(make, message):
    with pytest.raises(ValueError, match=message):
        make()
