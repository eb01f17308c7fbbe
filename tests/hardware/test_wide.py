"""bfloat16, float16 and TF32 operands."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

import mxjax as mx
from mxjax import analysis, hardware
from mxjax import nnx as mxnn
from mxjax._src.measures import host
from tests.hardware import reference
from tests.hardware.cases import STYLES, Case, exact_values, random_case, scaled, unscaled
from tests.hardware.reference import WIDE, parameters
from tests.support import MATMUL, ROUNDINGS, assert_same_bits, normal, quick_if

# Each adder, and an instruction of it in MMA-Sim.
INSTRUCTIONS = {
    ("volta", "float16"): "m8n8k4.f32.f16.f16.f32",
    ("volta_f16", "float16"): "m8n8k4.f16.f16.f16.f16",
    ("ampere", "bfloat16"): "m16n8k16.f32.bf16.bf16.f32",
    ("ampere_f16", "float16"): "m16n8k16.f16.f16.f16.f16",
    ("ada", "float16"): "m16n8k16.f32.f16.f16.f32",
    ("ada", "tf32"): "m16n8k8.f32.tf32.tf32.f32",
    ("hopper", "bfloat16"): "m64n8k16.f32.bf16.bf16",
    ("hopper", "tf32"): "m64n8k8.f32.tf32.tf32",
    ("hopper_f16", "float16"): "m64n8k16.f16.f16.f16",
    ("blackwell", "float16"): "k16.kind::f16.f32.f16.f16",
    ("gfx942", "float16"): "f32_16x16x16_f16",
    ("gfx942", "tf32"): "f32_16x16x8_xf32",
    ("gfx950", "bfloat16"): None,
    ("ideal", "bfloat16"): None,
    ("ideal", "tf32"): None,
}
QUICK = [("hopper", "bfloat16"), ("ampere_f16", "float16"), ("gfx942", "tf32")]
SHAPE = (6, 43, 5)


@pytest.mark.parametrize(("device", "element"), [quick_if(x in QUICK, *x) for x in INSTRUCTIONS])
def test_random_matmuls(device, element):
    rng, spec = np.random.default_rng(0), unscaled(element)
    for style in STYLES * 3:
        case = random_case(rng, spec, spec, style, SHAPE)
        found = mx.scaled_matmul(*case.arguments(), hardware=device)
        assert_same_bits(found, case.expected(parameters(device, spec, spec)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("device", "element"), [x for x in INSTRUCTIONS if INSTRUCTIONS[x]])
def test_mmasim(device, element):
    pytest.importorskip("mmasim", reason="needs the optional extra: pip install '.[peers]'")
    import torch

    from tests.hardware.mmasim import elements, unit_of

    unit = unit_of(device.removesuffix("_f16"), INSTRUCTIONS[device, element])
    rng, spec = np.random.default_rng(1), unscaled(element)
    for style in STYLES * 8:
        case = random_case(rng, spec, spec, style, SHAPE)
        x, w = (
            elements(np.pad(t, [(0, 0), (0, 5)]), spec, unit.a_type) for t, _ in (case.a, case.b)
        )
        d = torch.from_numpy(case.c).to(unit.c_type)
        for k in range(0, SHAPE[1], unit.k):
            d = unit(x[:, k : k + unit.k], w[:, k : k + unit.k].T, d)
        found, d = np.asarray(mx.scaled_matmul(*case.arguments(), hardware=device)), d.numpy()
        if device == "gfx942":  # MMA-Sim writes NVIDIA's NaN, and keeps the sign of an underflow.
            d = np.where(np.isnan(d), np.uint32(0xFFC00000).view(np.float32), d + 0)
        assert_same_bits(found, d.astype(np.float32))


@pytest.mark.parametrize(
    ("device", "element"),
    [quick_if(False, "hopper", "bfloat16"), quick_if(False, "gfx942", "tf32")],
)
def test_large_matmuls_of_values_far_apart(device, element):
    rng, spec = np.random.default_rng(2), unscaled(element)
    cases = [random_case(rng, spec, spec, style, SHAPE) for style in STYLES * 2]
    for depth in range(20, 36):  # Each row's largest value meets a zero.
        rows = rng.uniform(1, 2, (11, 43)) * 2.0**-depth * rng.choice([-1, 1], (11, 43))
        rows[:6, 0::4], rows[:6, 1::4], rows[6:, 0::4], rows[6:, 1::4] = 1, 0, 0, 1
        codes = rows.astype(WIDE[element][0]).view(cases[0].a[0].dtype)
        cases.append(
            Case((codes[:6], None), spec, (codes[6:], None), spec, np.zeros_like(cases[0].c))
        )
    for case in cases:
        found = np.asarray(mx.scaled_matmul(*case.repeated(58).arguments(), hardware=device))
        assert_same_bits(found[-6:, -5:], case.expected(parameters(device, spec, spec)))


@pytest.mark.parametrize(
    ("element", "weights"),
    [
        quick_if(True, "bfloat16", scaled("e2m1")),
        quick_if(False, "float16", scaled("e4m3", 16, "e4m3")),
    ],
    ids=str,
)
def test_weights_are_decoded_to_the_activations_type(element, weights):
    rng, spec = np.random.default_rng(3), unscaled(element)
    dtype, most = WIDE[element][0], float(ml_dtypes.finfo(WIDE[element][0]).max)
    for style in (style for style in STYLES if style != "cancelling"):
        case = random_case(rng, spec, weights, style, SHAPE)
        with np.errstate(over="ignore"):
            values = exact_values(*case.b, weights).astype(np.float32)
        values = np.where(np.isfinite(values), values.clip(-most, most), values).astype(dtype)
        decoded = case._replace(b=(values.view(np.uint16), None), b_spec=spec)
        found = mx.scaled_matmul(*case.arguments(), hardware="hopper")
        assert_same_bits(found, decoded.expected(parameters("hopper", spec, spec)))


@pytest.mark.parametrize("weights", [quick_if(w == "nf4", w) for w in ("mxfp4", "nvfp4", "nf4")])
def test_a_weight_only_recipe_runs_on_the_16_bit_path(weights):
    x, w = normal(6, 43).astype(jnp.bfloat16), normal(43, 5)
    q = mx.quantize(w, weights, 0)
    bare = mx.MXArray(q.data, q.scales, None, q.format, q.axis, q.length)
    expected = mx.scaled_matmul(x, mx.dequantize(bare, x.dtype), 0 * x[:, :5], hardware="hopper")
    expected = np.asarray(expected) * np.float32(1 if q.tensor_scale is None else q.tensor_scale)
    recipe = mx.recipes.qat(weights, hardware="hopper")
    assert_same_bits(mx.dot_general(x, w, MATMUL, recipe=recipe), expected)


@pytest.mark.exhaustive
def test_the_bfloat16_baseline_runs_all_three_matmuls_on_the_device():
    x, w, dy = (normal(40, 40, seed=seed) for seed in range(3))
    dot = functools.partial(
        mx.dot_general,
        dimension_numbers=MATMUL,
        recipe=mx.recipes.ocp("bfloat16", hardware="ampere"),
    )
    y, pull = jax.vjp(dot, x, w)
    for found, pair in zip((y, *pull(dy)), [(x, w), (dy, w.T), (x.T, dy)], strict=True):
        a, b = (t.astype(jnp.bfloat16) for t in pair)
        assert_same_bits(found, mx.scaled_matmul(a, b, hardware="ampere"))
        assert (found != mx.scaled_matmul(a, b, hardware="ideal")).any()


@pytest.mark.exhaustive
def test_attention_runs_on_the_16_bit_path(standard_promotion):
    model, x = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0)), normal(1, 8, 16)
    expected = model(x)
    mxnn.convert(model, mx.recipes.ocp("bfloat16", hardware="hopper"), attention=True)
    assert 0 < abs(model(x) - expected).max() < 0.03 * abs(expected).max()


@pytest.mark.parametrize(
    ("element", "rounding"),
    [quick_if(r == "nearest_even", e, r) for e in WIDE for r in ROUNDINGS],
)
def test_the_wide_formats_round_at_every_boundary(element, rounding):
    words = np.arange(1 << 19 if element == "tf32" else 1 << 16)
    codes = np.uint32(words << 13) if element == "tf32" else np.uint16(words)
    values = reference.wide_values(codes, element)
    grid = values[np.isfinite(values) & ~np.signbit(values)]
    middle = np.float32((grid[:-1] + grid[1:]) / 2)
    x = np.concatenate([np.nextafter(middle, np.float32(0)), middle, np.nextafter(middle, np.inf)])
    low = np.arange(len(middle))
    tie = {"nearest_even": low % 2, "nearest_away": 1}.get(rounding, 0)
    index = np.concatenate([low, low + tie, low + (rounding != "truncate")])
    x, index = np.append(x, np.finfo(np.float32).max), np.append(index, len(middle))
    x, index = np.concatenate([x, -x]), np.concatenate([index, index + len(words) // 2])
    q = mx.quantize(x, mx.Quantizer(element, rounding=rounding))
    assert_same_bits((q.codes, mx.dequantize(q)), (codes[index], np.float32(values[index])))


def test_tf32_ignores_the_low_bits_of_a_word():
    words = np.uint32([0x3F801FFF, 0xFF800001, 0x00002001, 0x7FC00000])
    q = mx.MXArray.from_ml_dtypes(words.view(np.float32), None, "tf32")
    assert_same_bits((q.codes, mx.dequantize(q)), (words, (words >> 13 << 13).view(np.float32)))


@pytest.mark.exhaustive
def test_certain_outputs_and_stages():
    rng, spec, found = np.random.default_rng(4), unscaled("bfloat16"), 0
    for style in STYLES:
        case = random_case(rng, spec, spec, style, SHAPE)
        sure = np.asarray(hardware.certain(*case.arguments(), hardware="gfx950"))
        found += sure.sum()
        for p in (reference.CDNA, reference.SIXTEEN_BITS["ampere"]):
            assert_same_bits(case.expected(p)[sure], case.expected(None)[sure])
    assert found >= 15
    a, b = (jnp.array([[1, 2.0**-13]], jnp.bfloat16),) * 2
    stages = analysis.dot_stages(a, b.T, hardware="hopper")
    assert [(s.exact, s.kept) for s in stages] == [(1, 1), (2**-26, 0), (1, 1)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("element", ["bfloat16", "tf32"])
def test_compare_measures_the_wide_units(element):
    x, w = normal(6, 43), normal(5, 43)
    [found] = host.hardware_errors(x, w, mx.Format(element, None), [hardware.ampere])
    [expected] = analysis.hardware_errors(x, w.T, element, ["ampere"])
    assert (found.differing, found.bias) == (expected.differing, expected.bias) and found.bias


def test_a_wide_path_that_cannot_take_a_change_is_left_out():
    rival, bfloat16 = hardware.gfx950.replace(products_per_group=16), mx.Format("bfloat16", None)
    assert hardware.gfx950.can_multiply(bfloat16, bfloat16)
    assert not rival.can_multiply(bfloat16, bfloat16)


def matmul(left, right, device):
    return mx.scaled_matmul(np.ones((1, 8), left), np.ones((8, 1), right), hardware=device)


def weight_only(x):
    return mx.dot_general(x, x, MATMUL, recipe=mx.recipes.qat("mxfp4", hardware="gfx950"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: matmul("f2", jnp.bfloat16, "hopper"), "cannot multiply float16 by bfloat16"),
        (lambda: matmul(jnp.bfloat16, jnp.bfloat16, "volta"), "It multiplies float16"),
        (lambda: matmul("f4", "f4", "hopper"), "the format may be 'tf32'"),
        (lambda: mx.recipes.ocp("tf32", hardware="gfx950"), "cannot multiply tf32"),
        (lambda: weight_only(normal(8, 8)), "Give that operand the format 'bfloat16'"),
        (lambda: mx.Format("bfloat16"), "takes no scales"),
        (lambda: mx.Format("tf32", None, tensor_scale=True), "takes no scales"),
    ],
)
def test_what_cannot_be_multiplied(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
