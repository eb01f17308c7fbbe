import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxjax import isa
from mxjax.isa import gfx950, gfx1250, shuffles
from tests.hardware import reference
from tests.hardware.cases import ELEMENTS, random_case, scaled
from tests.reference import width
from tests.support import assert_same_bits, normal, quick_if

MFMA16, MFMA32 = gfx950.mfma_scale_f32_16x16x128_f8f6f4, gfx950.mfma_scale_f32_32x32x64_f8f6f4
WMMA, WMMA16 = gfx1250.wmma_scale_f32_16x16x128_f8f6f4, gfx1250.wmma_scale16_f32_16x16x128_f8f6f4
TALL, TALL16 = gfx1250.wmma_scale_f32_32x16x128_f4, gfx1250.wmma_scale16_f32_32x16x128_f4


def load_data(codes, bits, wave, n):
    """Registers for codes `[rows, K]`, filled entry by entry without the product's layouts."""
    lanes, groups, run = [0] * wave, wave // n, 16 if bits == 8 else 32
    for (row, k), code in np.ndenumerate(codes):
        slot = codes.shape[1] // groups * (row // n) + run * (k // (run * groups)) + k % run
        lanes[row % n + n * (k // run % groups)] |= int(code) << slot * bits
    size = codes.size * bits // 8 // wave
    return np.stack([np.frombuffer(lane.to_bytes(size, "little"), "<u4") for lane in lanes])


def load_scales(rng, codes, wave, n, sel):
    """Bytes that the instruction must not read hold noise."""
    registers = rng.integers(0, 256, (wave, max(codes.shape[1], 4)), dtype=np.uint8)
    for (row, j), code in np.ndenumerate(codes):
        registers[(row + n * j, sel) if wave == 64 else (row + 16 * sel, j)] = code
    return registers.view("<u4").squeeze()


def load_c(c, wave):
    n, run = c.shape[1], 4 if wave == 64 else 8
    lane, v = np.indices((wave, c.size // wave))
    return c[run * (wave // n * (v // run) + lane // n) + v % run, lane % n]


QUICK = [(MFMA16, "e4m3", "e2m1"), (MFMA32, "e2m3", "e5m2"), (WMMA16, "e3m2", "e4m3")]
CASES = [
    *(
        quick_if(case in QUICK, *case, "e8m0", "e8m0")
        for case in itertools.product([MFMA16, MFMA32, WMMA, WMMA16], ELEMENTS, ELEMENTS)
    ),
    (WMMA, "e5m2", "e2m1", "e8m0", "e5m3"),
    (TALL16, "e2m1", "e2m1", "e4m3", "e4m3"),
    quick_if(False, TALL, "e2m1", "e2m1", "e8m0", "e8m0"),
]


@pytest.mark.parametrize(("op", "a", "b", "a_scale", "b_scale"), CASES, ids=str)
def test_against_the_reference(op, a, b, a_scale, b_scale):
    rng = np.random.default_rng(list(f"{op}{a}{b}".encode()))
    (m, n, k), wave, block = op.shape, op.wave, 16 if "scale16" in op.name else 32
    specs = scaled(a, block, a_scale), scaled(b, block, b_scale)
    case = random_case(rng, *specs, "near", (m, k, n))
    a_sel, b_sel = (int(rng.integers(4 if wave == 64 else 32 // rows)) for rows in (m, n))
    options = {"a_format": a, "b_format": ELEMENTS.index(b), "a_sel": a_sel, "b_sel": b_sel}
    if wave == 32:
        options |= {
            "a_scale_format": a_scale,
            "b_scale_format": ["e8m0", "e5m3", "e4m3"].index(b_scale),
        }
    found = op(
        load_data(case.a[0], width(a), wave, n),
        load_data(case.b[0], width(b), wave, n),
        load_c(case.c, wave),
        load_scales(rng, case.a[1], wave, n, a_sel),
        load_scales(rng, case.b[1], wave, n, b_sel),
        **options,
    )
    assert_same_bits(found, load_c(case.expected(reference.parameters(op.target, *specs)), wave))


def random_registers(op, *waves, format="e2m1"):
    rng, layouts = np.random.default_rng(0), op.layouts(format, format)
    a, b = (
        rng.integers(0, 2**32, (*waves, *x.register_shape), dtype=np.uint32) for x in layouts[:2]
    )
    s, t = (
        rng.integers(115, 140, (*waves, op.wave, 4 * x.registers), np.uint8) for x in layouts[3:]
    )
    s, t = (x.view("<u4").reshape(*waves, *layouts.scale_a.register_shape) for x in (s, t))
    return a, b, normal(*waves, *layouts.c.register_shape), s, t


@pytest.mark.parametrize(
    ("tall", "short"), [(TALL, WMMA), quick_if(False, TALL16, WMMA16)], ids=str
)
@pytest.mark.exhaustive
def test_32_rows_are_two_times_16(tall, short):
    a, b, c, s, t = random_registers(tall, 3)
    halves = [
        short(
            a[..., i : i + 8], b, c[..., i : i + 8], s, t, a_format=4, b_format="fp4", a_sel=i // 8
        )
        for i in (0, 8)
    ]
    assert_same_bits(tall(a, b, c, s, t, reuse_a=True, reuse_b=True), jnp.concatenate(halves, -1))


@pytest.mark.exhaustive
def test_c_modifier_and_inline_zero():
    a, b, c, s, _ = random_registers(TALL)
    ones = np.full(32, 0x7F7F7F7F, np.uint32)
    for c_mod, modified in [(1, -c), (2, abs(c)), (3, -abs(c))]:
        assert_same_bits(TALL(a, b, c, s, None, c_mod=c_mod), TALL(a, b, modified, s, ones))


@pytest.mark.exhaustive
def test_unscaled_form_batches_and_register_types():
    formats = {"a_format": "e2m1", "b_format": "e2m1"}
    a, b, c, _, _ = random_registers(MFMA32, 2)
    ones = np.full(64, 0x7F, np.uint32)
    expected = np.asarray(MFMA32(a, b[0], c, ones, ones, **formats))
    unscaled = jax.jit(
        jax.vmap(lambda a, c: gfx950.mfma_f32_32x32x64_f8f6f4(a, b[0], c, **formats))
    )
    assert_same_bits(unscaled(a, c.view(np.uint32)), expected.view(np.uint32))
    assert_same_bits(MFMA32(a, b[0], c, 0 * ones, 0 * ones, **formats) == expected, expected == c)


@pytest.mark.parametrize(
    ("op", "format", "expected"),
    [
        (MFMA16, "e4m3", "lane 5, register 5, bits 23:16; scaled by lane 37, register 0, bits 7:0"),
        (
            MFMA16,
            "e2m1",
            "lane 37, register 0, bits 27:24; scaled by lane 37, register 0, bits 7:0",
        ),
        (MFMA16, "e2m3", "lane 37, register 1, bits 9:4; scaled by lane 37, register 0, bits 7:0"),
        (WMMA, "e4m3", "lane 5, register 9, bits 23:16; scaled by lane 5, register 0, bits 23:16"),
        (WMMA16, "e2m1", "lane 5, register 4, bits 27:24; scaled by lane 5, register 1, bits 7:0"),
    ],
)
def test_where_an_entry_is(op, format, expected):
    layouts = op.layouts(format, format)
    assert str(layouts.locate("a", 5, 70)) == str(layouts.locate("b", 70, 5)) == expected


@pytest.mark.parametrize(("op", "sels"), [(MFMA32, (3, 1)), (WMMA16, (1, 0))], ids=str)
def test_registers_hold_each_entry_where_it_is_located(op, sels):
    rng = np.random.default_rng(0)
    for layout in op.layouts("e2m3", "e4m3", *sels):
        dtype = np.uint32 if layout.bits == 32 else np.uint8
        entries = rng.integers(0, 2 ** min(layout.bits, 30), (2, *layout.shape), dtype)
        matrix = entries.view(np.float32) if layout.bits == 32 else entries
        registers = layout.to_registers(matrix)
        assert_same_bits(layout.from_registers(registers), matrix)
        lanes = [0] * op.wave
        for index, entry in np.ndenumerate(entries[1]):
            place = layout.locate(*index)
            lanes[place.lane] |= int(entry) << 32 * place.register + place.bit
        assert [int.from_bytes(x.tobytes(), "little") for x in np.asarray(registers[1])] == lanes


def test_shuffled_scales_feed_four_instructions():
    scales = np.random.default_rng(0).integers(0, 256, (32, 8), np.uint8)
    register = np.asarray(shuffles.gfx950_scale_16x16.shuffle(scales)).view("<u4").ravel()
    for step, half in np.ndindex(2, 2):
        read = MFMA16.layouts(a_sel=2 * step + half).scale_a.from_registers(register)
        assert_same_bits(read, scales[16 * half :][:16, 4 * step :][:, :4])


def test_other_shuffles():
    r, c = np.indices((128, 32))
    expected = c // 16 * 2048 + 64 * (r % 32) + 16 * (r // 32) + c % 16
    assert (shuffles.blocked(16).offsets((128, 32)) == expected).all()
    up, i = np.divmod(np.arange(96), 48)
    assert (
        32 * (i // 16) + 16 * up + i % 16 == shuffles.gate_up_gfx950(96).offsets((96, 1)).T
    ).all()
    assert (2 * i + up == shuffles.gate_up_gfx1250(96).offsets((96, 1)).T).all()
    padded = shuffles.blocked_128x4.pad(np.zeros((2, 3, 5), np.uint8), 0x7F)
    assert padded.shape == (2, 128, 8) and np.sum(padded == 0x7F) == padded.size - 30


def test_pack_scales():
    assert [isa.pack_scales(3, i) for i in range(3)] == [None] * 3
    assert [isa.pack_scales(4, i) for i in range(4)] == [(0, 0), (0, 1), (0, 2), (0, 3)]
    assert [isa.pack_scales(7, i) for i in range(3, 7)] == [(0, 3), (3, 1), (3, 2), (3, 3)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: WMMA(*r), r"a must have shape \[..., 32, 16\]"),
        (lambda r: MFMA16(*r, a_format=4, b_format=4), r"\[..., 64, 4\]"),
        (lambda r: WMMA16(*r, a_format=4, b_format=4), r"scale_a must have shape \[..., 32, 2\]"),
        (lambda r: WMMA(*r, a_format=5), r"'e4m3' \(0\)"),
        (lambda r: WMMA(*r, a_sel=2), r"\[0, 1\]"),
        (lambda r: MFMA16(*r, b_sel=4), r"\[0, 1, 2, 3\]"),
        (lambda r: TALL(*r, a_sel=1), r"\[0\]"),
        (lambda r: TALL(*r, b_format="e4m3"), "must be 'e2m1'"),
        (lambda r: TALL(*r, a_scale_format="e4m3"), "cannot multiply.*by: "),
        (lambda r: WMMA(*r, a_format=4, b_format=4, c_mod=4), r"\[0, 1, 2, 3\]"),
        (lambda r: WMMA(r[2], *r[1:], a_format=4, b_format=4), "uint32 registers"),
        (lambda r: WMMA.layouts().locate("a", 16, 0), "no entry"),
        (lambda r: WMMA.layouts().a.to_registers(r[0] & 1), r"\[..., 16, 128\]"),
        (lambda r: shuffles.blocked_128x4.shuffle(r[0]), r"multiples of \(128, 4\)"),
        (lambda r: isa.pack_scales(4, 4), "from 0 to n - 1"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(random_registers(WMMA))
