"""Every conversion against the slow reference."""

import inspect
import re

import jax
import numpy as np
import pytest

from mxjax import isa
from mxjax.isa import gfx950, gfx1250
from tests.isa import reference
from tests.isa.reference import ELEMENTS, FLOATS
from tests.reference import width
from tests.support import assert_same_bits, awkward, quick_if

NAME = re.compile(r"cvt_(scalef32_|scale_)?(sr_)?(?:(2x)?(pk)(\d*)_)?(\w+)_(\w+)")
CONVERSIONS = [op for op in isa.INSTRUCTIONS if op.name.startswith("cvt")]
LANES = (4, 32)


def check_narrowing(op, rng, scaled, stochastic, interleaved, count, element, source, **modes):
    bits = width(element)
    x = np.stack([awkward(rng, (32, count), FLOATS[source]) for _ in range(LANES[0])])
    near = np.frexp(np.nan_to_num(x[..., 0].astype(np.float32)))[1] + rng.integers(115, 135, LANES)
    codes = np.where(
        rng.random(LANES) < 0.1, rng.choice([0, 1, 254, 255], LANES), near.clip(0, 254)
    )
    scale = (codes << 23 | rng.integers(0, 2**32, LANES) & 0x807FFFFF).astype(np.uint32)
    seed, old = rng.integers(0, 2**32, (2, *LANES), dtype=np.uint32)
    sel, partial = int(rng.integers(max(32 // (bits * count), 1))), bits * count < 32
    options = {"old": old, "sel": sel} if partial else {}
    reading = "words"
    if stochastic:
        options["seed"] = seed
        if op.target == "gfx1250":
            reading = "words" if modes["ovfl"] else "halves"
            options["seed_reading"] = "words" if modes["ovfl"] else None
    flags = {"fp16_ovfl": modes["ovfl"], "flush_denormals": modes["flush"]}
    found = op(x, *[scale.view(np.float32)] * scaled, **options, **flags)
    assert found.dtype == np.uint32 and found.shape == (*LANES, -(-bits * count // 32))
    for lane, registers in zip(
        np.ndindex(LANES), np.reshape(found, (128, -1)).tolist(), strict=True
    ):
        values, code = x[lane].astype(float).tolist(), int(codes[lane]) if scaled else None
        if interleaved:
            values = [v for pair in zip(values[:16], values[16:], strict=True) for v in pair]
        noise = reference.random_words(int(seed[lane]), count, reading)
        expected = [
            reference.narrow(
                v, source, element, code, r if stochastic else None, chip=op.target, **modes
            )
            for v, r in zip(values, noise, strict=True)
        ]
        shift = sel * bits * count
        kept = int(old[lane]) & ~(2 ** (bits * count) - 1 << shift) if partial else 0
        assert reference.as_integer(registers) == kept | reference.join(expected, bits) << shift


def check_widening(op, rng, scaled, count, element, target, ovfl, flush):
    bits = width(element)
    src = rng.integers(0, 2**32, (*LANES, -(-bits * count // 32)), dtype=np.uint32)
    codes = rng.choice([*range(8), *range(100, 150), *range(245, 256)], LANES).astype(np.uint32)
    sel = int(rng.integers(max(32 // (bits * count), 1)))
    flags = {"fp16_ovfl": ovfl, "flush_denormals": flush}
    if op.target == "gfx1250":
        codes[:, 16:] = codes[:, :16]
        found = op(src, codes * 0x01010101, **flags)
    elif scaled:
        found = op(src, (codes << 23 | 0x80012345).view(np.float32), sel, **flags)
    else:
        found, codes[:] = op(src, sel), 127
        ovfl = flush = False
    expected = np.zeros((*LANES, count), FLOATS[target])
    for *lane, i in np.ndindex(expected.shape):
        code = reference.as_integer(src[*lane]) >> (sel * count + i) * bits & 2**bits - 1
        expected[*lane, i] = reference.widen(code, element, int(codes[*lane]), target, ovfl, flush)
    assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("op", "ovfl", "flush"),
    [
        quick_if(i % 2 == 0 and mode == i // 2 % 4, op, bool(mode & 1), bool(mode & 2))
        for i, op in enumerate(CONVERSIONS)
        for mode in range(4)
    ],
    ids=str,
)
def test_conversion(op, ovfl, flush):
    scaled, stochastic, twice, packed, count, result, source = NAME.fullmatch(op.name).groups()
    count = int(count or 2) * (1 + bool(twice)) if packed else 1
    rng = np.random.default_rng([ovfl, flush, *op.name.encode()])
    if result in ELEMENTS:
        arguments = bool(scaled), stochastic, twice, count, ELEMENTS[result], source
        check_narrowing(op, rng, *arguments, ovfl=ovfl, flush=flush)
    else:
        check_widening(op, rng, scaled, count, ELEMENTS[source], result, ovfl, flush)


def test_unscaled_narrowing_keeps_infinities_and_can_flush_its_results():
    x = [[np.inf, 1e30]]
    assert gfx950.cvt_pk_fp8_f32(x, fp16_ovfl=True).item() == 0x7E7F
    assert gfx950.cvt_pk_bf8_f32(x, fp16_ovfl=True).item() == 0x7B7C
    assert gfx950.cvt_scalef32_pk_fp8_f32(x, 1.0, fp16_ovfl=True).item() == 0x7E7E
    for op, least, share, code in [
        (gfx950.cvt_pk_fp8_f32, 2.0**-6, 31 / 32, 0x08),
        (gfx950.cvt_pk_bf8_f32, 2.0**-14, 15 / 16, 0x04),
    ]:
        x = [[-least * (share - 2**-20), least * share]]
        assert op(x).item() == code << 8 | 0x80 | code
        assert op(x, flush_results=True).item() == code << 8 | 0x80
    found = gfx950.cvt_sr_fp8_f32([[0.9 * 2**-6]] * 2, [0, 2**32 - 1], flush_results=True)
    assert found.ravel().tolist() == [0, 0x08]


def test_the_tables_are_complete_and_documented():
    for chip, counts in [(gfx950, [49, 8, 4]), (gfx1250, [45, 0, 4])]:
        ops = {name: op for name, op in vars(chip).items() if isinstance(op, isa.Instruction)}
        kinds = ["cvt_scale", "cvt_(?!scale)", "mfma|wmma"]
        assert [sum(bool(re.match(kind, name)) for name in ops) for kind in kinds] == counts
        for name, op in ops.items():
            assert name == op.name == op.__name__ and chip.__name__.endswith(op.target)
            assert op.evidence in op.__doc__ and "args" not in inspect.signature(op).parameters
    assert "seed" not in inspect.signature(gfx950.cvt_scalef32_pk_fp4_f32).parameters


def test_worked_examples():
    two_and_a_half = [2.5, 2.5]
    assert gfx950.cvt_scalef32_sr_pk_fp4_f32(two_and_a_half, 1.0, 0x7FFFFFFF).item() == 0x54
    assert gfx950.cvt_scalef32_sr_pk_fp4_f32(two_and_a_half, 1.0, 0x80000000).item() == 0x45
    assert gfx950.cvt_scalef32_pk_fp8_f32([464, -465], 1.0).item() == 0xFF7E
    assert gfx950.cvt_scalef32_pk_fp8_f32([464, -465], 1.0, fp16_ovfl=True).item() == 0xFE7E
    assert gfx950.cvt_scalef32_pk_fp4_f32([2, 4], 3.0).item() == 0x42  # 3.0 acts as 2.0.
    assert gfx950.prng_b32([0, 1, 0x80000001]).tolist() == [0, 2, 0xC7]


def test_results_chain_through_old_under_jit_and_vmap():
    def fill(x):
        register = 0
        for sel in range(4):
            register = gfx950.cvt_scalef32_pk_fp4_f32(x[..., sel, :], 1.0, old=register, sel=sel)
        return register

    x = np.tile(np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6]).reshape(4, 2), (3, 1, 1))
    for run in (fill, jax.jit(fill), jax.vmap(fill)):
        assert run(x).tolist() == [[0x76543210]] * 3


def test_a_single_float16_keeps_the_other_half():
    src, old = np.uint32([[0x3840]]), np.uint32([0x44004200])  # 2.0 and 1.0; 3.0 and 4.0.
    assert gfx950.cvt_scalef32_f16_fp8(src, 1.0, 1, old=old).tolist() == [[1, 4]]
    assert gfx950.cvt_scalef32_f16_fp8(src, 1.0, 0, old=old, dst_sel=1).tolist() == [[3, 2]]


ATTRIBUTES = [
    *[("e2m1", 32, lane, byte, (byte, byte + 1)) for lane in (0, 16) for byte in (0, 2)],
    *[("e3m2", 16, lane, byte, (byte, byte + 2)) for lane in (0, 16) for byte in (0, 1)],
    *[("e4m3", 32, lane, byte, (byte, byte)) for lane in (0, 16) for byte in range(4)],
    ("e5m2", 16, 0, 0, (0, 1)),
    ("e5m2", 16, 16, 2, (2, 3)),
]


@pytest.mark.parametrize(("format", "block", "lane", "byte", "used"), ATTRIBUTES, ids=str)
def test_scaled_ext_packed_matrix(format, block, lane, byte, used):
    bits, one = width(format), {"e2m1": 2, "e3m2": 12, "e4m3": 0x38, "e5m2": 0x3C}[format]
    count = 16 if bits == 6 else 8
    registers = reference.join([one] * count, bits).to_bytes(count * bits // 8, "little")
    src, codes = np.tile(np.frombuffer(registers, "<u4"), (32, 1)), np.arange(64, 192, dtype="u1")
    attributes = {"block_size": block, "first_scale_lane": lane, "first_scale_byte": byte}
    found = gfx1250.scaled_ext_packed_matrix(src, codes.view("<u4"), format=format, **attributes)
    expected = [[2.0 ** (4 * (lane + i % 16) + used[i // 16] - 63)] * count for i in range(32)]
    assert found.tolist() == expected

    # MLIR emits the hardware's value with its bits reversed, except that it drops byte 1.
    ours = gfx1250.scale_sel(format, block, lane, 0 if (bits, byte) == (6, 1) else byte)
    reversed_bits = int(f"{ours:0{3 + (bits == 8)}b}"[::-1], 2)
    assert gfx1250.scale_sel(format, block, lane, byte, as_mlir_lowers=True) == reversed_bits


X, WAVE = np.ones((32, 2), np.float32), np.zeros((32, 2), np.uint32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gfx950.cvt_scalef32_pk_fp8_f32(X, 1.0, sel=2), r"sel must be one of \[0, 1\]"),
        (lambda: gfx950.cvt_scalef32_pk_fp8_f16(X, 1.0), "must be float16; got float32"),
        (lambda: gfx950.cvt_scalef32_pk_fp8_f32(X, WAVE[:, 0]), "scale must be float32"),
        (lambda: gfx950.cvt_scalef32_pk_fp8_f32(X, X[:5, 0]), "must broadcast"),
        (lambda: gfx950.cvt_scalef32_2xpk16_fp6_f32(X, 1.0), r"\[..., 32\]"),
        (lambda: gfx950.cvt_scalef32_2xpk16_fp6_f32(X.T, 1.0, old=1), "whole registers"),
        (lambda: gfx950.cvt_scalef32_sr_pk_fp4_f32(X, 1.0, 2**32), "uint32"),
        (lambda: gfx950.cvt_scalef32_sr_pk_fp4_f32(X, 1.0, None), "uint32"),
        (lambda: gfx950.cvt_scalef32_sr_pk_fp4_f32(X, 1.0, 0, seed_reading="halves"), "words"),
        (lambda: gfx950.cvt_scalef32_pk32_f32_fp6(WAVE, 1.0), r"\[..., 6\]"),
        (lambda: jax.jit(gfx950.cvt_f32_fp8)(WAVE[:, :1], 1), "static"),
        (lambda: gfx1250.cvt_scale_pk8_f32_fp8(WAVE[:16], WAVE[:, 0]), r"\[..., 32, 2\]"),
        (lambda: gfx1250.cvt_scale_pk8_f32_fp8(WAVE, WAVE[:, 0], 12), r"10, 11\]; got 12"),
        (lambda: gfx1250.scale_sel("e2m1", 32, 1, 0), "older spelling of 16"),
        (lambda: gfx1250.scale_sel("e2m1", 32, 8, 0), r"\[0, 16\]"),
        (lambda: gfx1250.scale_sel("e2m1", 8), r"\[16, 32\]"),
        (lambda: gfx1250.scale_sel("e2m1", 32, 0, 1), r"\[0, 2\]"),
        (lambda: gfx1250.scale_sel("e2m3", 16, 0, 2), r"\[0, 1\]"),
        (lambda: gfx1250.scale_sel("e4m3", 16, 0, 2), r"\[0\]"),
        (lambda: gfx1250.scale_sel("e4m3", 16, 16, 0), r"\[2\]"),
        (lambda: gfx1250.scale_sel("int8"), r"'e2m1' \(4\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
