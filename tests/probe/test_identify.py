"""`identify`, on black boxes."""

import contextlib
import dataclasses

import numpy as np
import pytest

import mxjax as mx
from mxjax import hardware, probe
from mxjax._src.units.model import Input
from mxjax.probe import fitting, questions
from mxjax.probe.rows import Form, Rows
from tests import reference
from tests.hardware import reference as units
from tests.hardware.cases import STYLES, random_case, scaled, unscaled
from tests.support import as_format, assert_same_bits, quick_if

NVFP4 = scaled("e2m1", 16, "e4m3")
CUTS = {"toward_zero": units.RZ, "down": units.RD, "nearest_even": units.RNE}


def form_of(a, b, k):
    return Form(Input.of(as_format(a)), Input.of(as_format(b)), k)


def through_scaled_matmul(model, a, b):
    def fn(x, w, c, *scales):
        s, t = (scales[0][:, None], scales[1][..., None]) if scales else (None, None)
        left = mx.MXArray.from_codes(x[:, None], s, as_format(a))
        right = mx.MXArray.from_codes(w[..., None], t, as_format(b), axis=-2)
        return np.asarray(mx.scaled_matmul(left, right, c[:, None, None], hardware=model))[:, 0, 0]

    return fn


def on_host(model, form):
    def fn(a, b, c, *scales):
        rows = Rows(form, a, b, c, *(scales or (a[:, :0], b[:, :0])), c)
        return rows.predict(model).view(np.float32)

    return fn


def arguments(rows):
    return rows.a, rows.b, rows.c, *(x for x in (rows.scale_a, rows.scale_b) if x.size)


@pytest.mark.parametrize(
    ("device", "a", "b", "k"),
    [
        quick_if(True, "gfx950", scaled("e5m2"), scaled("e2m1"), 64),
        quick_if(False, "gfx1250", scaled("e4m3", 16), scaled("e2m1", 16, "e5m3"), 128),
        quick_if(False, "gfx942", unscaled("e4m3fnuz"), unscaled("e5m2fnuz"), 24),
        quick_if(False, "blackwell", NVFP4, NVFP4, 64),
        quick_if(False, "hopper", unscaled("e5m2"), unscaled("e5m2"), 32),
        quick_if(False, "gfx942", unscaled("tf32"), unscaled("tf32"), 8),
    ],
    ids=str,
)
def test_the_search_computes_what_scaled_matmul_does(device, a, b, k):
    form, model = form_of(a, b, k), hardware.MODELS[device].path(as_format(a), as_format(b))
    rows = questions.draw(form, 4096, np.random.default_rng(0), model)
    expected = through_scaled_matmul(device, a, b)(*arguments(rows))
    assert_same_bits(rows.predict(model), expected.view(np.uint32))
    assert np.isnan(expected).any() and (expected == 0).any()


def random_model(rng, k):
    def pick(*values):
        return values[rng.integers(len(values))]

    def width(low, high):
        return int(rng.integers(low, high + 1))

    step = pick(*(n for n in (4, 8, 16, 32, 64, 128) if k // 8 <= n <= k))
    late = pick(None, width(20, 38))
    return hardware.gfx950.replace(
        paths=(),
        products_per_step=step,
        products_per_group=pick(1, *(n for n in (1, 2, 4, 8, 16, 32) if n <= step)),
        interleaved_groups=pick(False, False, True),
        group_exponent=pick("largest", "largest", "largest", "scales"),
        group_bits=pick(None, width(8, 28), width(8, 28)),
        min_exponent=pick(None, width(-145, -120)),
        sum_bits=width(10, 36),
        c_joins="late" if late else "early",
        late_sum_bits=late,
        c_bits=width(10, 36),
        c_dropped_beyond=pick(None, width(20, 40)),
        normalized_bits=pick(None, width(24, 36)),
        result_bits=pick(23, 23, width(10, 23)),
        products_overflow=pick(False, True),
        nan_bits=pick(0x7FFFFFFF, 0xFFC00000, 0x7FC00001),
        **{f"{stage}_rounding": pick(*CUTS) for stage in ("group", "sum", "c", "result")},
    )


SYMBOLS = {
    "L": "products_per_step", "G": "products_per_group", "dealt": "interleaved_groups",
    "rule": "group_exponent", "F1": "group_bits", "m1": "group_rounding", "Emin": "min_exponent",
    "F2": "sum_bits", "m2": "sum_rounding", "F3": "late_sum_bits", "Fc": "c_bits",
    "mc": "c_rounding", "drop": "c_dropped_beyond", "Fn": "normalized_bits", "Fo": "result_bits",
    "mo": "result_rounding", "Pinf": "products_overflow", "ovfl": "fp16_ovfl", "nan": "nan_bits",
    "operand_nan": "operand_nan_bits", "c_nan": "keeps_c_nan",
}  # fmt: skip


def symbols(model):
    """A model's parameters, as the reference in fractions names them."""
    p = {symbol: CUTS.get(v := model.parameters[key], v) for symbol, key in SYMBOLS.items()}
    p["half"] = model.result_format == "float16"
    rule = "max" if p["rule"] == "largest" else "scale"
    return p | {"rule": rule, "Emin": p["Emin"] or -999, "unsigned": not model.signed_scales}


@pytest.mark.parametrize("seed", [quick_if(seed == 1, seed) for seed in range(100)])
def test_random_parameters_are_recovered(seed):
    a, b, k = [
        (scaled("e5m2"), scaled("e5m2"), 128),
        (unscaled("e4m3"), unscaled("e5m2"), 32),
        (scaled("e4m3"), scaled("e2m1"), 64),
        (NVFP4, NVFP4, 64),
    ][seed % 4]
    rng, form = np.random.default_rng(seed), form_of(a, b, k)
    rows = questions.draw(form, 64, rng, hardware.gfx950)
    for _ in range(100):
        with contextlib.suppress(ValueError):  # Its sums would overflow.
            rows.predict(hidden := random_model(rng, k))
            break
    found = probe.identify(on_host(hidden, form), a_format=as_format(a), b_format=as_format(b), k=k)
    assert found.evidence == "inferred" and found.can_multiply(as_format(a), as_format(b))
    aimed = questions.draw(form, 10_000, rng, hidden)
    assert_same_bits(aimed.predict(found), aimed.predict(hidden))
    for style in STYLES:
        case = random_case(rng, a, b, style, (3, k, 2))
        assert_same_bits(case.expected(symbols(found)), case.expected(symbols(hidden)))


@pytest.mark.parametrize(
    ("device", "a", "b", "instruction"),
    [
        quick_if(True, "ada", unscaled("e4m3"), unscaled("e5m2"), "m16n8k32.f32.e4m3.e5m2.f32"),
        quick_if(False, "hopper", unscaled("e4m3"), unscaled("e4m3"), "m64n8k32.f32.e4m3.e4m3"),
        quick_if(False, "ampere", *[unscaled("bfloat16")] * 2, "m16n8k16.f32.bf16.bf16.f32"),
        quick_if(
            False, "gfx942", unscaled("e4m3fnuz"), unscaled("e5m2fnuz"), "f32_16x16x32_fp8_bf8"
        ),
        quick_if(
            False, "gfx942", unscaled("e5m2fnuz"), unscaled("e5m2fnuz"), "f32_16x16x32_bf8_bf8"
        ),
        quick_if(
            False,
            "blackwell",
            scaled("e5m2"),
            scaled("e2m3"),
            "k32.kind::mxf8f6f4.block32.f32.e5m2.e2m3.ue8m0",
        ),
        quick_if(
            False, "blackwell", NVFP4, NVFP4, "k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.ue4m3"
        ),
    ],
    ids=str,
)
def test_mmasim_is_recovered(device, a, b, instruction):
    pytest.importorskip("mmasim", reason="needs the optional extra: pip install '.[peers]'")
    from tests.hardware.mmasim import black_box

    fn, k = black_box(device, a, b, instruction)
    found = probe.identify(fn, a_format=as_format(a), b_format=as_format(b), k=k)
    rows = questions.draw(form_of(a, b, k), 20_000, np.random.default_rng(1), found)
    ours = through_scaled_matmul(found, a, b)
    assert_same_bits(ours(*arguments(rows)), fn(*arguments(rows)))
    # MMA-Sim writes NVIDIA's NaN for gfx942 too.
    built_in = hardware.MODELS[device].path(as_format(a), as_format(b)).replace(nan_bits=0x7FFFFFFF)
    assert_same_bits(rows.predict(found), rows.predict(built_in))


@pytest.mark.exhaustive
def test_a_shuffled_float32_sum_is_rejected():
    table = np.float32([reference.value(code, "e4m3") for code in range(256)])
    order = np.random.default_rng(0).permutation(32)

    def shuffled(a, b, c):
        with np.errstate(all="ignore"):
            for k in order:
                c = c + table[a[:, k]] * table[b[:, k]]
        return np.where(np.isnan(c), np.float32("nan"), c + 0)

    with pytest.raises(probe.Unexplained, match=r"(?s)smallest:\nc = .* gave .*the model gives"):
        probe.identify(shuffled, a_format="e4m3", b_format="fp8_e4m3", k=32)


def test_nan_patterns_are_fitted_apart_from_the_adder(monkeypatch):
    monkeypatch.setattr(fitting, "FRESH_ROWS", 4096)
    hidden = hardware.hopper.replace(operand_nan_bits=0xFFC00A3D, keeps_c_nan=True)
    fn = on_host(hidden, form_of(unscaled("e5m2"), unscaled("e5m2"), 32))
    options = {"a_format": "e5m2", "b_format": "e5m2", "k": 32}
    assert probe.identify(fn, **options).parameters == hidden.parameters

    def scrambled(a, b, c):
        d = fn(a, b, c)
        return np.where(np.isnan(d), d.view(np.uint32) ^ a[:, 0], d.view(np.uint32)).view(
            np.float32
        )

    with pytest.raises(probe.Unexplained, match="but for the patterns of its NaNs") as error:
        probe.identify(scrambled, **options)
    assert error.value.model.sum_bits == hidden.sum_bits


def test_the_smallest_disagreement_is_written_out():
    rows = questions._blank(form_of(unscaled("e4m3"), unscaled("e4m3"), 32), 2)
    rows.a[:, :2], rows.b[:, :2], rows.c[0] = (0x58, 0xBD), (0x50, 0x2A), 1
    rows = dataclasses.replace(rows, d=rows.predict(hardware.blackwell))
    assert rows.smallest_disagreements(hardware.gfx950, 1) == [
        "c = 0.0, [0] 0x1p+4 * 0x1p+3, [1] -0x1.ap+0 * 0x1.4p-2 gave 0x1.fdf8p+6 (42FEFC00); "
        "the model gives 0x1.fep+6 (42FF0000)"
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 48}, ValueError, "whole blocks"),
        ({"k": 512}, ValueError, "from 2 to 256"),
        ({"a_format": "tf32"}, ValueError, "one format twice"),
        ({"a_format": "fp5"}, ValueError, "Unknown format"),
        ({}, TypeError, r"float32 of shape \(8192,\); got float64"),
    ],
)
def test_bad_arguments(options, error, message):
    options = {"a_format": "mxfp8", "b_format": "mxfp4", "k": 32} | options
    with pytest.raises(error, match=message):
        probe.identify(lambda a, b, c, s, t: np.zeros(len(c)), **options)
