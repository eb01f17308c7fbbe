"""Captures, vendors' tests and emulators, and compilers' layouts: see `docs/architecture.md`."""

import itertools
import json
import math
import re

import numpy as np
import pytest

import mxjax as mx
from mxjax import isa
from mxjax.isa import gfx950, gfx1250, shuffles
from tests import reference
from tests.hardware import cases
from tests.isa.reference import ELEMENTS, FLOATS, as_integer, join
from tests.support import VECTORS, assert_same_bits, needs_vectors, quick_if

pytestmark = needs_vectors


def load(name):
    return json.loads((VECTORS / f"{name}.json").read_text())


def f32(*texts):
    return np.uint32([int(text, 16) for text in texts]).view(np.float32)


def find(chip, pattern):
    """The chip's one conversion whose name, after its prefix and packing, matches."""
    prefix = r"cvt_scale(f32)?_"
    [op] = (
        op
        for op in isa.INSTRUCTIONS
        if op.target == chip and re.fullmatch(prefix + pattern, op.name)
    )
    return op


def narrow(chip, name, x, scale, seed=None, source="f32", **modes):
    """One code for each of `x`, from the first slot of whichever instruction converts it."""
    form = r"(2x)?pk\d*_" if seed is None else r"sr_(pk\d*_)?"
    op = find(chip, f"{form}{name}_{source}")
    registers = op(np.repeat(x[:, None], op.count, 1), scale, *[seed] * (seed is not None), **modes)
    return np.asarray(registers)[:, 0] % 2 ** reference.width(ELEMENTS[name])


def widen(chip, name, code, scale, target="f32"):
    op = find(chip, f"pk\\d*_{target}_{name}")
    src = np.full((32, op.registers), code, np.uint32)
    scales = np.full(32, scale << 23, np.uint32).view("f4") if chip == "gfx950" else [scale] * 32
    return np.asarray(op(src, scales))[0, :1]


def test_mi350x_captures():
    captures = load("conversions/silicon_mi350x")["cases"]
    assert len(captures) == 21
    for case in captures:
        op = getattr(gfx950, case["instruction"].removeprefix("v_"))
        assert op.evidence == "silicon"
        x, seed = f32(case["src0"], case["src1"]), []
        if "_sr_" in op.name:
            x, seed = x[:1], [int(case["src1"], 16)]
        modes = {"fp16_ovfl": case["fp16_ovfl"], "flush_denormals": case["flush_input_denormals"]}
        old, sel = int(case["old_dst"], 16), case["dst_sel"]
        found = op(x, f32(case["scale"])[0], *seed, old=old, sel=sel, **modes)
        assert found.item() == int(case["expected"], 16)


@pytest.mark.parametrize("chip", ["gfx950", "gfx1250"])
def test_composable_kernels_expectations(chip):
    seeds = np.uint32([0, 2**32 - 1, *np.random.default_rng(0).integers(0, 2**32, 14)])
    for case in load("conversions/vendor_test_ck_elements")["cases"]:
        name = case["format"]
        if case["op"] == "widen":
            found = widen(chip, name, int(case["code"], 16), int(case["scale_e8m0"], 16))
            assert_same_bits(found, f32(case["expected_f32"]))
            continue
        x, seed = f32(case["x_f32"]).repeat(16), seeds if case["rounding"] == "sr" else None
        for code in set(narrow(chip, name, x, f32(case["scale_f32"]), seed).tolist()):
            value = widen(chip, name, code, int(case.get("widen_scale_e8m0", "7f"), 16)).item()
            test = {"nan": math.isnan, "inf": math.isinf}.get(case.get("expected_class"))
            assert test(value) if test else value in case["expected_value_one_of"]


def test_emulator_literals():
    for case in load("conversions/vendor_model_literals")["cases"]:
        if case["op"] == "widen":
            code, scale = int(case["code"], 16), int(case["scale_e8m0"], 16)
            found = widen("gfx950", case["format"], code, scale, case["dst"])
            assert found.view(f"u{found.itemsize}").item() == int(case["expected"], 16)
        else:
            op = getattr(gfx950, f"cvt_sr_{case['format']}_f32")
            assert op(f32(case["x_f32"]), int(case["seed"], 16)).item() == int(
                case["expected_code"], 16
            )


@pytest.mark.parametrize("rounding", ["rne", "sr"])
@pytest.mark.parametrize(
    ("name", "source"),
    [quick_if(i % 3 == j, n, s) for i, n in enumerate(ELEMENTS) for j, s in enumerate(FLOATS)],
)
def test_emulated_elements(name, source, rounding):
    data = np.load(VECTORS / "conversions/vendor_model_gfx950_narrow_elements.npz")
    x, scale, mode, code = (
        data[f"{name}_{source}_{rounding}.{k}"] for k in ("x", "scale", "mode", "code")
    )
    seed = data.get(f"{name}_{source}_{rounding}.seed")
    arguments = "gfx950", name, x.view(FLOATS[source]), scale.view("f4"), seed, source
    found = [narrow(*arguments, fp16_ovfl=m & 1, flush_denormals=m >> 1) for m in range(4)]
    assert len(code) == 60_000 / 30
    np.testing.assert_array_equal(np.choose(mode, found), code)


def test_emulated_registers():
    data, rows = np.load(VECTORS / "conversions/vendor_model_gfx950_narrow_packed.npz"), 0
    for name in {key.split(".")[0] for key in data}:
        x, seed = data[f"{name}.x"].view(FLOATS[name.split("_")[-1]]), data.get(f"{name}.seed")
        found = getattr(gfx950, name[2:])(
            x, data[f"{name}.scale"].view("f4"), *[seed] * ("_sr_" in name)
        )
        assert_same_bits(found, data[f"{name}.words"])
        rows += len(x)
    assert rows == 4200


CALIBRATED = VECTORS / "amd/generated"


@pytest.mark.parametrize(
    ("name", "target"),
    [quick_if(i % 3 == j, n, t) for i, n in enumerate(ELEMENTS) for j, t in enumerate(FLOATS)],
)
def test_calibrated_widening(name, target):
    table = np.load(CALIBRATED / "gfx950_cvt_scaled_widen.npz")[f"{name}_{target}"]
    op, (_, scales, codes) = find("gfx950", f"pk\\d*_{target}_{name}"), table.shape
    src = np.zeros((codes, op.registers), np.uint32)
    src[:, 0] = np.arange(codes)
    scale = (np.arange(scales, dtype=np.uint32)[:, None] << 23).view("f4")
    assert op.evidence == "published"
    for mode, expected in enumerate(table):
        found = op(src, scale, fp16_ovfl=mode & 1, flush_denormals=mode >> 1)
        assert_same_bits(np.asarray(found)[..., 0], expected.view(FLOATS[target]))


@pytest.mark.parametrize("rounding", ["rne", "sr"])
@pytest.mark.parametrize("name", ["fp8", "bf8"])
def test_calibrated_unscaled_narrowing(name, rounding):
    data = np.load(CALIBRATED / "gfx950_cvt_unscaled_narrow.npz")
    x, seed, mode, code = (
        data.get(f"{name}_f32_{rounding}.{key}") for key in ("x", "seed", "mode", "code")
    )
    op = getattr(gfx950, f"cvt_{'pk' if seed is None else 'sr'}_{name}_f32")
    arguments = np.repeat(x.view("f4")[:, None], op.count, 1), *[seed] * (seed is not None)
    found = [
        op(*arguments, fp16_ovfl=m & 1, flush_denormals=m >> 1 & 1, flush_results=m >> 2)
        for m in range(8)
    ]
    assert len(code) == 3000
    np.testing.assert_array_equal(np.choose(mode, np.array(found)[..., 0]) & 0xFF, code)


@pytest.mark.parametrize("index", [quick_if(index == 0, index) for index in range(18)])
def test_calibrated_selectors(index):
    data = np.load(CALIBRATED / "gfx950_cvt_scaled_narrow_selectors.npz")
    names = sorted({key.split(".")[0] for key in data})
    assert len(names) == 18
    x, scale, seed, old, sel, mode, word = (
        data.get(f"{names[index]}.{key}")
        for key in ("x", "scale", "seed", "old", "sel", "mode", "word")
    )
    op = getattr(gfx950, names[index])
    arguments = x.view(op.dtype), scale.view("f4"), *[seed] * (seed is not None)
    for s, m in set(zip(sel.tolist(), mode.tolist(), strict=True)):
        found = op(*arguments, old=old, sel=s, fp16_ovfl=m & 1, flush_denormals=m >> 1)
        lanes = (sel == s) & (mode == m)
        assert_same_bits(np.asarray(found)[lanes, 0], word[lanes])


@pytest.mark.parametrize(
    ("name", "wave"),
    [
        quick_if(wave == 3 and (scale == "") == (shape == "32x32x64"), scale + shape, wave)
        for scale, waves in (("scale_", 25), ("", 5))
        for shape in ("16x16x128", "32x32x64")
        for wave in range(waves)
    ],
)
def test_calibrated_waves(name, wave):
    waves = np.load(CALIBRATED / f"gfx950_waves_{name}.npz")
    assert len(waves["d"]) == (25 if "scale" in name else 5)
    case = {key: waves[key][wave] for key in waves}
    op = instruction(f"mfma_{'scale_' * ('scale' in name)}f32_{name.split('_')[-1]}_f8f6f4")
    options = {key: str(case[key]) for key in ("a_format", "b_format")}
    layouts, scales = op.layouts(**options), ()
    if "scale" in name:
        options |= {key: int(case[key]) for key in ("a_sel", "b_sel")}
        scales = case["scale_a"], case["scale_b"]
    a, b = case["a"][:, : layouts.a.registers], case["b"][:, : layouts.b.registers]
    for key in ("d", "d_ovfl"):
        assert_same_bits(op(a, b, case["c"], *scales, **options, fp16_ovfl=key != "d"), case[key])


@pytest.mark.parametrize("target", [quick_if(target == "f32", target) for target in FLOATS])
def test_scale_selection_across_lanes(target):
    waves = load("conversions/vendor_test_gfx1250_scale_sel")["cases"]
    assert len(waves) == 24
    for case in waves:
        op, element = (
            getattr(gfx1250, case["instruction"][2:].replace("f32", target)),
            ELEMENTS[case["format"]],
        )
        code = reference.grid(element).index(case["element_value"])
        packed = join([code] * op.count, reference.width(element)).to_bytes(
            4 * op.registers, "little"
        )
        scale = f32(*case["scale_vgpr"]).view("u4")
        found = op(np.tile(np.frombuffer(packed, "<u4"), (32, 1)), scale, case["scale_sel"])
        with np.errstate(over="ignore"):
            expected = f32(*case["expected_f32_per_lane"]).astype(FLOATS[target])
        assert_same_bits(found, np.repeat(expected[:, None], op.count, 1))


FORMAT_OF_WIDTH = {"8": "e4m3", "6": "e2m3", "4": "e2m1"}


def instruction(name):
    [op] = (op for op in isa.INSTRUCTIONS if op.name == name.lower().removeprefix("v_"))
    return op


@pytest.mark.parametrize(
    "name",
    [
        "gfx950_mfma_16x16x128",
        "gfx950_mfma_32x32x64",
        "gfx1250_wmma_16x16x128",
        "gfx1250_wmma_32x16x128",
    ],
)
def test_layout_tables(name):
    table = load(f"layouts/{name}")
    ops = {op.block: op for op in map(instruction, table["instructions"])}
    for op, (key, operand) in itertools.product(ops.values(), table["operands"].items()):
        format = FORMAT_OF_WIDTH.get(key[1], "e2m1")
        layout, seen = getattr(op.layouts(format, format), key[0].lower()), 0
        assert (layout.registers, layout.wave) == (operand["registers"], table["wave_size"])
        for lane, runs in enumerate(operand["runs"]):
            for slot, count, p, q in runs:
                for i in range(count):
                    entry = {"A": (p, q + i), "B": (q + i, p), "C": (p + i, q)}[key[0]]
                    assert layout.locate(*entry)[:2] == (lane, slot + i)
                seen += count
        assert seen == math.prod(layout.shape)
    for key, scales in table["scales"].items():
        side = key[0].lower()
        for sel in range(4) if "lane" in scales else [int(key[-1])]:
            layout = getattr(ops[scales["block"]].layouts(**{f"{side}_sel": sel}), f"scale_{side}")
            found = np.stack([x if side == "a" else x.T for x in layout.places], -1).tolist()
            assert found == scales.get(
                "lane_byte", [[[x, sel] for x in row] for row in scales.get("lane", [])]
            )


def test_tritons_linear_layouts():
    shapes = {"mfma16": "16x16x128_f8f6f4", "mfma32": "32x32x64_f8f6f4"}
    shapes |= {"wmma16": "16x16x128_f8f6f4", "wmma32": "32x16x128_f4"}
    for key, bases in load("layouts/triton_linear_layout_bases")["layouts"].items():
        name, scale, side, size = re.fullmatch(r"(\w+)\.(s?)([ABC])(\d*)", key).groups()
        op = instruction(f"{name[:4]}_scale{'16' * (size == '16')}_f32_{shapes[name]}")
        format = FORMAT_OF_WIDTH.get(size, "e2m1")
        layout = getattr(op.layouts(format, format), "scale_" * bool(scale) + side.lower())
        for lane, element in itertools.product(layout.lanes, range(2 ** len(bases["reg"]))):
            chosen = [
                x
                for n, k in ((lane, "lane"), (element, "reg"))
                for i, x in enumerate(bases[k])
                if n >> i & 1
            ]
            entry = np.bitwise_xor.reduce([[0, 0], *chosen])
            if size == "4":  # Triton counts FP4 in bytes.
                entry, element = entry * ((1, 2) if side == "A" else (2, 1)), 2 * element
            assert layout.locate(*entry[:: -1 if scale and side == "B" else 1])[:2] == (
                lane,
                element,
            )


def test_mlirs_packing_of_scales():
    results = load("layouts/mlir_pack_scales")["cases"]
    assert len(results) == 124
    for shape, position, expected in results:
        found = isa.pack_scales(math.prod(shape), int(np.ravel_multi_index(position, shape)))
        assert found == (expected and tuple(expected))


def test_gfx1250s_formats():
    table = load("layouts/gfx1250_formats")
    data, scales = ([x.lower() for x in table[f"{k}_format_codes"]] for k in ("data", "scale"))
    assert (data, scales) == (cases.ELEMENTS, list(isa.matrix.SCALE_FORMATS))
    formats = {
        (i, j): mx.Format(e, 32, s) for i, e in enumerate(data) for j, s in enumerate(scales)
    }
    pairs = itertools.product(formats.items(), repeat=2)
    legal = [[*i, *j] for (i, a), (j, b) in pairs if mx.hardware.gfx1250.can_multiply(a, b)]
    assert legal == sorted(table["legal"]["tuples"])
    ones = mx.MXArray.from_codes([2] * 256, np.arange(256), mx.Format("e2m1", 1, "e5m3"))
    np.testing.assert_array_equal(mx.dequantize(ones), np.array(table["e5m3"]["values"], float))


def test_memory_shuffles():
    for name, table in load("layouts/memory_shuffles")["layouts"].items():
        offsets = np.add.outer(table["row_offset"], table["col_offset"]).astype(np.int32)
        in_order = np.arange(offsets.size, dtype=np.int32).reshape(table["shape"])
        assert_same_bits(getattr(shuffles, name).shuffle(offsets), in_order)
        assert_same_bits(getattr(shuffles, name).unshuffle(in_order, offsets.shape), offsets)


def test_element_packing():
    table = load("layouts/element_packing")
    for name, format in [("fp4", "mxfp4"), ("fp6", "mxfp6_e2m3")]:
        data = mx.MXArray.from_codes(table[name]["codes"], [127], format).data
        assert as_integer(data) == join(table[name]["bytes"], 8)
    block = table["gpt_oss"]
    registers = np.uint8(block["blocks"]).view("<u4")[:, None]
    pairs = [
        gfx950.cvt_scalef32_pk_f32_fp4(registers, 2.0 ** (block["scale"] - 127), i)
        for i in range(4)
    ]
    assert_same_bits(np.stack(pairs, 1).ravel(), np.float32(block["values"]))

    # GGUF keeps the halves of a block in the low and the high nibbles, and has no negative zero.
    def values(data, scales, format):
        codes = np.concatenate([data & 15, data >> 4], -1)
        return np.ravel(mx.dequantize(mx.MXArray.from_codes(codes, scales, format))).tolist()

    mxfp4, nvfp4 = np.uint8(table["gguf_mxfp4"]["bytes"]), np.uint8(table["gguf_nvfp4"]["bytes"])
    assert (
        values(mxfp4[:, 1:], mxfp4[:, :1], "mxfp4")
        == np.ravel(table["gguf_mxfp4"]["values"]).tolist()
    )
    assert (
        values(nvfp4[4:].reshape(4, 8), nvfp4[:4, None], "nvfp4") == table["gguf_nvfp4"]["values"]
    )
