"""Split-K and promotion to float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxjax as mx
from mxjax import hardware
from mxjax.hardware import Kernel
from tests import reference as formats
from tests.hardware import reference
from tests.hardware.cases import STYLES, random_case, scaled, unscaled
from tests.hardware.reference import parameters
from tests.support import MATMUL, assert_same_bits, normal, quick_if

E4M3, FP4 = unscaled("e4m3"), scaled("e2m1")
DEEPSEEK = mx.Format("e4m3", 128, "float32")


@pytest.mark.parametrize(
    ("device", "spec", "options"),
    [
        quick_if(True, "hopper", unscaled("e5m2"), {"promote_every": 32, "split_k": 2}),
        quick_if(False, "ada", E4M3, {"split_k": 4}),
        quick_if(False, "ada", E4M3, {"split_k": 1000}),
        quick_if(False, "gfx950", scaled("e4m3"), {"promote_every": 48}),
        quick_if(False, "blackwell", FP4, {"promote_every": 256}),
        quick_if(False, "hopper", unscaled("bfloat16"), {"split_k": 3}),
        quick_if(False, "ampere_f16", unscaled("float16"), {"promote_every": 16, "split_k": 3}),
    ],
    ids=str,
)
def test_random_matmuls(device, spec, options):
    rng, p = np.random.default_rng(0), parameters(device, spec, spec)
    for style in STYLES:
        case = random_case(rng, spec, spec, style)
        found = mx.scaled_matmul(*case.arguments(), hardware=Kernel(device, **options))
        assert_same_bits(found, case.expected(p, **options))


def random_scales(rng, kind, shape, style):
    """Codes and their values, whose products may be subnormal or overflow."""
    centre = {"tiny": -70, "huge": 60}.get(style, 0)
    exponents = centre + rng.integers(-6, 6, shape) * (20 if style == "any" else 1)
    if kind == "e8m0":
        codes = np.uint8(exponents + 127)
        return codes, np.vectorize(formats.value)(codes.astype(int), kind)
    values = np.ldexp(rng.uniform(1, 2, shape), exponents).astype(np.float32)
    values[0, 0] = {"any": np.nan, "sparse": 0, "tiny": 1e-41}.get(style, 1)
    return values.view(np.uint32), values.astype(float)


@pytest.mark.parametrize(
    ("device", "blocks", "kind", "options"),
    [
        quick_if(True, "hopper", (64, 128), "float32", {"promote_every": 64}),
        quick_if(False, "hopper", (32, 32), "e8m0", {"promote_every": 32, "split_k": 2}),
        quick_if(False, "gfx950", (None, 96), "float32", {"promote_every": 48}),
    ],
    ids=str,
)
def test_scales_are_applied_at_promotion(device, blocks, kind, options):
    rng, p = np.random.default_rng(1), parameters(device, E4M3, E4M3)
    for style in STYLES:
        case, operands, values = random_case(rng, E4M3, E4M3, style), [], []
        for (codes, _), block in zip((case.a, case.b), blocks, strict=True):
            scales, worth = random_scales(rng, kind, (len(codes), -(-150 // (block or 1))), style)
            format = mx.Format("e4m3", block, block and kind)
            operands.append(mx.MXArray.from_codes(codes, block and scales, format))
            values.append(worth.repeat(block, 1) if block else np.ones_like(worth))
        kernel = Kernel(device, **options)
        found = mx.scaled_matmul(operands[0], operands[1].mT, case.c, hardware=kernel)
        for i, j in np.ndindex(found.shape):
            row, column = (reference.factors(x, None, E4M3) for x in (case.a[0][i], case.b[0][j]))
            scales = list(zip(values[0][i].tolist(), values[1][j].tolist(), strict=False))
            bits = reference.kernel_dot(row, column, case.c[i, j], p, scales=scales, **options)
            assert np.asarray(found).view(np.uint32)[i, j] == bits


def test_the_multiply_add_is_rounded_once():
    # 1 + 641 * 6700417 * 2^-56 is 2^-56 above a tie, on which a float64 sum would land.
    x, w = np.zeros((6, 150), np.float32), np.zeros((150, 5), np.float32)
    x[0, 0], w[0, 0], x[0, 64:67], w[64:67, 0] = 1, 1, (384, 256, 1), 1
    scales = np.float32([[1, 6700417 * 2.0**-56, 1]] * 6)
    a = mx.quantize(x, mx.Format("e4m3", 64, "float32"), scales=1.0)
    a = mx.MXArray.from_codes(a.codes, scales, a.format)
    b = mx.quantize(w, DEEPSEEK, 0, scales=1.0)
    found = mx.scaled_matmul(a, b, 0 * x[:, :5], hardware=Kernel("hopper", promote_every=64))
    assert found[0, 0] == 1 + 2**-23


@pytest.mark.parametrize(
    ("device", "spec"),
    [
        quick_if(True, "blackwell", scaled("e4m3", 128)),
        quick_if(False, "gfx950", scaled("e2m1", 96)),
    ],
    ids=str,
)
def test_blocks_may_be_a_multiple_of_the_units(device, spec):
    rng = np.random.default_rng(2)
    for style in STYLES:
        case = random_case(rng, spec, spec, style)
        found = mx.scaled_matmul(*case.arguments(), hardware=Kernel(device))
        assert_same_bits(found, case.expected(parameters(device, spec, spec)))


@pytest.mark.exhaustive
def test_deepseeks_recipe_runs_as_on_hopper():
    x, w, dy = normal(130, 200), normal(200, 140, seed=1), normal(130, 140)
    recipe, tiles = mx.recipes.deepseek(hardware="hopper"), mx.Format("e4m3", (128, 128), "float32")
    y, pull = jax.vjp(
        functools.partial(mx.dot_general, dimension_numbers=MATMUL, recipe=recipe), x, w
    )
    stored = mx.fake_quantize(x, DEEPSEEK), mx.fake_quantize(w, tiles)
    pairs = [(x, w.T, tiles), (dy, stored[1], tiles), (stored[0].T, dy.T, DEEPSEEK)]
    for found, (left, right, format) in zip((y, *pull(dy)), pairs, strict=True):
        a, b = mx.quantize(left, DEEPSEEK), mx.quantize(right, format)
        for i, j in [(0, 0), (5, 129), (-1, -1)]:
            row, column = (reference.factors(t, None, E4M3) for t in (a.codes[i], b.codes[j]))
            own = b.scale_values[j % len(right) // (128 if format.tiled else 1)]
            scales = np.stack([a.scale_values[i], own], 1).repeat(128, 0).tolist()
            bits = reference.kernel_dot(row, column, 0, reference.UNITS["hopper"], 128, 1, scales)
            assert np.asarray(found).view(np.uint32)[i, j] == bits


@pytest.mark.exhaustive
def test_certain_outputs_hold_under_any_kernel():
    a, b = mx.quantize(normal(256, 300), "mxfp4"), mx.quantize(normal(300, 256), "mxfp4", axis=0)
    kernel, c = Kernel("gfx950", promote_every=64, split_k=2), np.round(normal(256, 256))
    assert hardware.certain(a, b, c, hardware=kernel).all()
    exact = np.float32(np.float64(mx.dequantize(a)) @ np.float64(mx.dequantize(b)) + c + 0)
    assert_same_bits(mx.scaled_matmul(a, b, c, hardware=kernel), exact)
    c[0, 0] = 1e-30  # One doubtful output sends all of them through the steps.
    assert_same_bits(mx.scaled_matmul(a, b, c, hardware=kernel)[1:], exact[1:])


RAGGED = {
    "split": mx.recipes.ocp("fp8_e4m3", hardware=Kernel("hopper", promote_every=32, split_k=3)),
    "deepseek": mx.recipes.deepseek(hardware="hopper"),
    "long tiles": mx.Recipe(wgrad=mx.Matmul("tf32", "tf32", Kernel("ada", promote_every=48))),
    "own quantiser": mx.Recipe(
        wgrad=mx.Matmul(
            lambda x, axis, _: mx.quantize(x, "fp8_e4m3", axis),
            "fp8_e4m3",
            Kernel("ada", split_k=3),
        )
    ),
    "bfloat16": mx.recipes.ocp("bfloat16", hardware="ampere"),
    "plain": mx.Recipe(
        mx.Matmul(None, "nvfp4", "gfx950"),
        wgrad=mx.Matmul(None, "nf4", Kernel("ampere", split_k=4)),
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RAGGED)
def test_each_group_has_the_bits_of_a_dense_layer(name):
    def products(function, x, w, dy):
        y, pull = jax.vjp(functools.partial(function, recipe=RAGGED[name]), x, w)
        return y, *pull(dy)

    @jax.jit
    def grouped(x, w, dy, sizes):
        return products(functools.partial(mx.ragged_dot, group_sizes=sizes), x, w, dy)

    x, w, dy = normal(290, 40), normal(3, 40, 40), normal(290, 40, seed=1)
    x = x.astype(jnp.bfloat16) if name == "plain" else x
    y, dx, dw = map(np.asarray, grouped(x, w, dy, np.int32([140, 0, 140])))
    dot = functools.partial(mx.dot_general, dimension_numbers=MATMUL)
    dense = jax.jit(functools.partial(products, dot))
    for group, rows in [(0, slice(140)), (2, slice(140, 280))]:
        found, expected = (y[rows], dx[rows], dw[group]), dense(x[rows], w[group], dy[rows])
        for role, *pair in zip(("forward", "dgrad", "wgrad"), found, expected, strict=True):
            if getattr(RAGGED[name], role).hardware:
                assert_same_bits(*pair)
    assert not dw[1].any()


def test_a_kernel_is_named_and_compared_by_its_parts():
    kernel = Kernel("hopper", promote_every=128, split_k=np.int64(4))
    assert repr(kernel) == "Kernel('hopper', promote_every=128, split_k=4)"
    assert str(kernel) == "hopper[promote_every=128, split_k=4] (silicon)"
    assert kernel in {Kernel(hardware.hopper, promote_every=128, split_k=4)}
    assert Kernel("gfx1250", split_k=2).evidence == "inferred"
    assert kernel.can_multiply(DEEPSEEK, DEEPSEEK)
    assert not Kernel("hopper", split_k=4).can_multiply(DEEPSEEK, DEEPSEEK)
    assert mx.recipes.deepseek(hardware=kernel).wgrad.hardware is kernel


def certain_under_promotion():
    q = mx.quantize(normal(1, 128), DEEPSEEK)
    return hardware.certain(q, q.mT, hardware=Kernel("hopper", promote_every=128))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Kernel("ideal"), "needs a device"),
        (lambda: Kernel(Kernel("ada")), "Pass its .model"),
        (lambda: Kernel("ada", split_k=0), "split_k must be a whole number"),
        (lambda: Kernel("ada", promote_every=True), "promote_every must be a whole number"),
        (lambda: Kernel("ada", promote_every=12.8), "promote_every must be a whole number"),
        (lambda: mx.Matmul(*["fp8_e4m3"] * 2, Kernel("hopper", promote_every=48)), "steps of 32"),
        (lambda: mx.Matmul(DEEPSEEK, DEEPSEEK, "hopper"), r"Kernel\('hopper', promote_every=128"),
        (lambda: mx.recipes.mxfp8(hardware=Kernel("ada", promote_every=128)), "promote_every=32"),
        (lambda: mx.recipes.ocp(mx.Format("e4m3", 48), hardware="gfx950"), "cannot multiply"),
        (certain_under_promotion, "outside the unit"),
    ],
)
def test_what_cannot_work_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
