"""Each model against the slow reference."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import mxjax as mx
from mxjax import hardware
from tests.hardware import reference
from tests.hardware.cases import ELEMENTS, STYLES, Case, random_case, scaled, unscaled
from tests.hardware.reference import parameters
from tests.support import as_format, assert_same_bits, quick_if

FP4 = scaled("e2m1")
QUICK = [
    ("hopper", unscaled("e4m3"), unscaled("e5m2")),
    ("ada", unscaled("e5m2"), unscaled("e5m2")),
    ("gfx942", unscaled("e5m2fnuz"), unscaled("e4m3fnuz")),
    ("blackwell", scaled("e5m2"), scaled("e4m3")),
    ("blackwell", FP4, FP4),
    ("blackwell", scaled("e2m1", 16, "e4m3"), scaled("e2m1", 16, "e4m3")),
    ("blackwell_f8f6f4", FP4, FP4),
    ("gfx950", scaled("e5m2"), scaled("e4m3")),
    ("gfx950", unscaled("e4m3"), scaled("e3m2")),
    ("gfx950", scaled("e3m2"), FP4),
    ("gfx1250_f16", unscaled("e5m2"), unscaled("e4m3")),
    ("gfx1250", scaled("e5m2", 16), scaled("e2m1", 16, "e4m3")),
    ("gfx1250", scaled("e2m1", 32, "e5m3"), scaled("e2m1", 32, "e5m3")),
    ("ideal", scaled("e5m2"), scaled("e5m2")),
    ("ideal", scaled("int8", 5, "e5m3"), scaled("e4m3", 7)),
    ("ideal", unscaled("e4m3fnuz"), scaled("e2m1", 16, "e4m3")),
]
SCALE_PAIRS = list(itertools.product(["e8m0", "e4m3", "e5m3"], repeat=2))


def legal_on_gfx1250(a, b, a_scale, b_scale):
    if a == b == "e2m1":
        return a_scale == b_scale
    return (a == "e2m1" or a_scale == "e8m0") and (b == "e2m1" or b_scale == "e8m0")


GFX1250 = [
    (scaled(a, block, s), scaled(b, block, t), legal_on_gfx1250(a, b, s, t))
    for block in (16, 32)
    for a, b in itertools.product(ELEMENTS, repeat=2)
    for s, t in SCALE_PAIRS
]
EVERY_PAIR = [("gfx1250", a, b) for a, b, legal in GFX1250 if legal] + [
    (device, scaled(a), scaled(b))
    for device in ("gfx950", "blackwell", "ideal")
    for a, b in itertools.product(ELEMENTS, repeat=2)
]


unoptimised = jax.jit(
    mx.scaled_matmul,
    static_argnames="hardware",
    compiler_options={"xla_backend_optimization_level": 0},
)


def check(model, p, a, b, rounds=2, matmul=mx.scaled_matmul):
    rng = np.random.default_rng(list(repr((a, b)).encode()))
    for style in STYLES * rounds:
        case = random_case(rng, a, b, style)
        assert_same_bits(matmul(*case.arguments(), hardware=model), case.expected(p))


@pytest.mark.parametrize(("device", "a", "b"), QUICK, ids=str)
def test_random_matmuls(device, a, b):
    check(device, parameters(device, a, b), a, b)


@pytest.mark.parametrize(("a", "b"), [(scaled("e5m2"), scaled("e4m3")), (FP4, FP4)], ids=str)
def test_fp16_ovfl(a, b):
    model = hardware.gfx950.replace(fp16_ovfl=True)
    check(model, parameters("gfx950", a, b) | {"ovfl": True}, a, b)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("device", "a", "b"), EVERY_PAIR, ids=str)
def test_every_pair_of_formats(device, a, b):
    """The optimiser sees each format beside itself, and here that is enough."""
    check(device, parameters(device, a, b), a, b, 1, mx.scaled_matmul if a == b else unoptimised)


def test_gfx1250_takes_43_combinations_for_each_block_size():
    assert sum(legal for _, _, legal in GFX1250) == 2 * 43
    for a, b, legal in GFX1250:
        assert hardware.gfx1250.can_multiply(as_format(a), as_format(b)) == legal


def random_parameters(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    modes = {reference.RZ: "toward_zero", reference.RD: "down", reference.RNE: "nearest_even"}
    step = pick(4, 16, 32, 64, 128)
    p = {"L": step, "G": min(pick(1, 1, 4, 8, 32, 64), step), "dealt": pick(False, False, True)}
    p |= {"F1": pick(5, 13, 26, 30), "F2": pick(10, 24, 28, 41), "Fc": pick(12, 24, 41)}
    p |= {
        "F3": pick(None, 20, 32),
        "drop": pick(None, 25),
        "Fn": pick(None, 31),
        "Fo": pick(13, 23),
    }
    p |= {"rule": pick("max", "max", "scale"), "Emin": pick(-999, -130), "Pinf": pick(False, True)}
    p |= {name: pick(*modes) for name in ("m1", "m2", "mc", "mo")}
    if p["G"] == 1:
        p["F1"] = pick(None, None, 2)
    if p["rule"] == "scale":
        p["F2"], p["F3"], p["Fc"] = min(p["F2"], 24), p["F3"] and 20, min(p["Fc"], 24)
    p |= {"half": pick(False, False, True), "ovfl": pick(False, False, True)}
    p |= {"operand_nan": pick(None, 0xFFC7A000), "c_nan": pick(False, True)}
    model = hardware.gfx1250.replace(
        products_per_step=p["L"],
        products_per_group=p["G"],
        interleaved_groups=p["dealt"],
        group_exponent="largest" if p["rule"] == "max" else "scales",
        group_bits=p["F1"],
        group_rounding=modes[p["m1"]],
        min_exponent=None if p["Emin"] == -999 else p["Emin"],
        sum_bits=p["F2"],
        sum_rounding=modes[p["m2"]],
        c_joins="early" if p["F3"] is None else "late",
        late_sum_bits=p["F3"],
        c_bits=p["Fc"],
        c_rounding=modes[p["mc"]],
        c_dropped_beyond=p["drop"],
        normalized_bits=p["Fn"],
        result_bits=p["Fo"],
        result_rounding=modes[p["mo"]],
        products_overflow=p["Pinf"],
        result_format="float16" if p["half"] else "float32",
        fp16_ovfl=p["ovfl"],
        operand_nan_bits=p["operand_nan"],
        keeps_c_nan=p["c_nan"],
    )
    return model, reference.AMD | p | ({"Fo": 10} if p["half"] else {})


@pytest.mark.parametrize("seed", [quick_if(seed < 2, seed) for seed in range(50)])
def test_derived_models(seed):
    model, p = random_parameters(np.random.default_rng(seed))
    block = 16 << seed % 2
    a = scaled("e4m3" if p["rule"] == "max" else "e3m2", block)
    check(model, p, a, scaled("e2m1", block, "e4m3" if seed % 3 else "e8m0"), rounds=1)


def row(codes, scales, format, axis):
    padded = np.pad(np.uint8(codes), (0, 128 - len(codes)))
    return mx.MXArray.from_codes(
        *(np.expand_dims(x, -3 - axis) for x in (padded, np.uint8(scales))), format, axis
    )


def test_gfx950_gives_what_users_have_reported():
    a, b = row([0x58, 0xBD], [127] * 4, "mxfp8", -1), row([0x50, 0x2A], [127] * 4, "mxfp8", -2)
    assert mx.scaled_matmul(a, b, hardware="gfx950") == 127.5
    assert mx.scaled_matmul(a, b, hardware="ideal") == 127.4921875
    ones, small = row([2] * 128, [127] * 4, "mxfp4", -2), [0x38] * 96
    for codes, scales, expected in [
        ([0x38, 0xB8] + [0] * 30 + small, [147, 117, 117, 117], 0.09375),
        ([*small, 0x38, 0xB8], [117, 117, 117, 147], 0.0625),
        ([0x38] + [0] * 31 + small, [147, 117, 117, 117], 1048576),
    ]:
        assert (
            mx.scaled_matmul(row(codes, scales, "mxfp8", -1), ones, hardware="gfx950") == expected
        )


def test_gfx950_rounds_after_16_products_beside_fp8_and_after_32_otherwise():
    for format, one, expected in [("mxfp8", 0x38, 2**24), ("mxfp4", 2, 2**24 + 2)]:
        a, b = (row([one, *[0] * 15, one], [127] * 4, format, axis) for axis in (-1, -2))
        assert mx.scaled_matmul(a, b, 2.0**24, hardware="gfx950") == expected


def test_no_single_product_overflows_on_gfx950():
    ones = row([2, 2], [191] * 4, "mxfp4", -2)
    for codes, c, expected in [([2, 10], 0.0, 0), ([10], np.inf, np.inf)]:
        a = row(codes, [191] * 4, "mxfp4", -1)
        assert mx.scaled_matmul(a, ones, c, hardware="gfx950") == expected


@pytest.mark.parametrize("device", ["blackwell", "gfx950"])
def test_changes_reach_the_paths(device):
    a, b = (row([2, *[0] * 31, 2], [127, 122, 0, 0], "mxfp4", axis) for axis in (-1, -2))
    model = hardware.MODELS[device]
    assert mx.scaled_matmul(a, b, hardware=model) == 1 + 2**-10
    narrow = model.replace(sum_bits=8, result_bits=8)
    assert mx.scaled_matmul(a, b, hardware=narrow) == 1
    assert [(unit.sum_bits, unit.evidence) for unit in narrow.units] == [(8, "inferred")] * len(
        model.units
    )
    assert model.replace(sum_bits=8, paths=model.paths).paths == model.paths


def test_paths_lose_inputs_with_their_model_and_refuse_what_cannot_apply():
    fp8_only = hardware.gfx950.replace(inputs=hardware.hopper.inputs)
    assert not fp8_only.can_multiply(mx.Format("e2m1"), mx.Format("e2m1"))
    with pytest.raises(ValueError, match=r"path blackwell_mxf4.*paths="):
        hardware.blackwell.replace(products_per_step=8)


@pytest.mark.parametrize(("tail", "expected"), [(0x38, 1 + 2**-23), (0, 1), (0xB8, 1)])
def test_ideal_breaks_a_tie_by_a_term_far_below(tail, expected):
    # 2^254 - 2^254 + 1 + 2^-24 + tail * 2^-254
    one = [0x38] + [0] * 31
    a = row([0x38, 0xB8] + [0] * 30 + one + one + [tail], [254, 127, 103, 0], "mxfp8", -1)
    b = row([0x38] * 128, [254, 127, 127, 0], "mxfp8", -2)
    assert mx.scaled_matmul(a, b, hardware="ideal") == expected


def test_evidence():
    units = [unit for model in hardware.MODELS.values() for unit in model.units]
    assert [str(unit) for unit in units if unit.evidence != "silicon"] == ["gfx1250 (inferred)"]
    assert all(getattr(hardware, name) is model for name, model in hardware.MODELS.items())
    saturating = hardware.gfx950.replace(fp16_ovfl=True)
    assert [(unit.fp16_ovfl, unit.evidence) for unit in saturating.units] == [(True, "silicon")] * 3
    assert saturating.replace(sum_bits=20).evidence == "inferred"
    assert hardware.hopper.replace(fp16_ovfl=True).evidence == "inferred"
    assert dataclasses.replace(hardware.hopper, sum_bits=20).evidence == "inferred"
    with pytest.raises(dataclasses.FrozenInstanceError):
        hardware.hopper.sum_bits = 20


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sum_bits": 60}, "overflow"),
        ({"c_bits": None}, "whole number"),
        ({"result_bits": 24}, "1 to 23"),
        ({"products_per_group": 64}, "fit in a step"),
        ({"products_per_step": 24}, "powers of two"),
        ({"sum_rounding": "up"}, "toward_zero, down, nearest_even"),
        ({"c_joins": "early"}, "late_sum_bits"),
        ({"nan_bits": 0}, "no float32 NaN"),
        ({"result_format": "float16", "nan_bits": 0x7F800001}, "no float16 NaN"),
        ({"result_format": "half"}, "float32, float16"),
        ({"fp16_ovfl": "yes"}, "True or False"),
        ({"group_bits": None}, "overflow"),
        ({"group_exponent": "scales"}, "overflow"),
    ],
    ids=str,
)
def test_models_that_cannot_work_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        mx.recipes.ocp("mxfp8_e5m2", hardware=hardware.gfx950.replace(**changes))


@pytest.mark.parametrize(
    ("device", "a", "b", "message"),
    [
        ("gfx950", "nvfp4", "nvfp4", r"gfx950 \(silicon\) cannot multiply nvfp4.*mxfp4, mxfp6"),
        ("hopper", "mxfp8", "mxfp8", "It multiplies fp8_e4m3, fp8_e5m2"),
        ("blackwell", "nvfp4", "mxfp4", "It multiplies nvfp4 by: nvfp4"),
        ("mi300", "mxfp8", "mxfp8", "Choose from: ideal, native, gfx950"),
    ],
)
def test_formats_that_a_device_lacks(device, a, b, message):
    x = np.ones((32, 32), np.float32)
    with pytest.raises(ValueError, match=message):
        mx.scaled_matmul(mx.quantize(x, a), mx.quantize(x, b, 0), hardware=device)


def test_ideal_keeps_a_huge_c_beside_rows_of_zeros_and_rows_of_every_size():
    codes, scales = np.uint8([[0] * 64, [0x39] * 64]), np.uint8([[0, 0], [0, 254]])
    c = np.float32([[3e38, 1e-45], [-3e38, 1]])
    case = Case((codes, scales), scaled("e4m3"), (codes, scales), scaled("e4m3"), c)
    assert_same_bits(mx.scaled_matmul(*case.arguments(), hardware="ideal"), case.expected(None))
