import functools

import jax
import numpy as np
import pytest

import mxjax as mx
from mxjax._src.quantize.noise import random_bits, subkey
from tests.support import MATMUL, RECIPES, assert_same_bits, normal, quick_if
from tests.training import reference
from tests.training.test_dot import dot_with, three_products

KEY = jax.random.key(7)


def noise(matmul, side):
    """The uniform numbers that an operand gets from KEY, laid out as the reference's blocks are."""
    key = subkey(KEY, 3 * matmul + side)

    def uniform(view):
        rows, _, count, size = view.shape
        if (matmul, side) == (0, 0) or matmul == 1:
            bits = random_bits(key, (rows, count, size))
        else:
            bits = random_bits(key, (count, size, rows)).transpose(2, 0, 1)
        return np.asarray(bits).reshape(view.shape) / 2**32

    return uniform


def signs(matmul, size):
    bits = np.asarray(random_bits(subkey(KEY, 3 * matmul + 2), (size,)))
    return np.where(bits >> 31, -1, 1)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        quick_if(n == 37 and name not in ("ocp", "quartet_first_draft"), name, (n, k, m))
        for name in RECIPES
        for n, k, m in [(37, 70, 21), (128, 128, 256)]
    ],
)
def test_three_products_equal_the_reference(name, shape):
    (tokens, inputs, outputs), recipe = shape, RECIPES[name]()
    x, w, dy = normal(tokens, inputs), normal(inputs, outputs, seed=1), normal(tokens, outputs)
    # On this grid a transform's sums are exact, so their order cannot move a value across a tie.
    x, w, dy = (np.round(t * 4096) / 4096 for t in (x, w, dy))
    found = jax.jit(functools.partial(three_products, dot_with(recipe, key=KEY)))(x, w, dy)
    expected = reference.three_products(name, x, w, dy, noise, signs)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "qat"])
@pytest.mark.exhaustive
def test_every_recipe_runs_on_a_device(name):
    device = "gfx1250" if name in ("nvfp4", "quartet2") else "gfx950"
    args = normal(20, 40), normal(40, 8), normal(20, 8)
    on_device, plain = (
        jax.jit(functools.partial(three_products, dot_with(RECIPES[name](hardware=h), key=KEY)))(
            *args
        )
        for h in (device, None)
    )
    assert RECIPES[name](hardware=device).wgrad.hardware.name.startswith(device)
    for a, b in zip(on_device, plain, strict=True):
        np.testing.assert_allclose(a, b, atol=0.01)


def errors(quantizer, transform=None):
    x = normal(1024, 1024)
    x = x if transform is None else np.asarray(transform(x, key=KEY))
    y = np.asarray(mx.fake_quantize(x, quantizer, key=KEY if quantizer.stochastic else None), float)
    return np.mean((y - x) ** 2), 1 - np.mean(x * y) / np.mean(np.square(x, dtype=float))


def test_published_gaussian_errors():
    """From the Quartet II authors' notebook, and Table 2 of the Quartet paper."""
    eden = errors(mx.Quantizer("nvfp4", "ms_eden"), mx.Hadamard(128, "random"))
    assert eden[0] == pytest.approx(9.8e-3, rel=0.01) and abs(eden[1]) < 1e-3
    noisy = errors(mx.Quantizer("mxfp4", rounding="stochastic", prescale=0.75))
    assert noisy[0] == pytest.approx(2.77e-2, rel=0.025) and abs(noisy[1]) < 5e-4
    assert errors(mx.Quantizer("mxfp4", prescale=0.75)) == pytest.approx(
        (1.37e-2, 9.3e-3), rel=0.05
    )


@pytest.mark.parametrize(
    ("rule", "expected"), [("quest", (2.70e-2, 6.4e-2)), ("quest_nearest", (1.27e-2, 1.2e-2))]
)
def test_quest_errors_are_those_of_its_formula(rule, expected):
    assert errors(mx.Quantizer("mxfp4", rule)) == pytest.approx(expected, rel=0.04)


def bits_by_averaging(product, exact):
    """Bits of precision in the mean of 1, 4, 16 and 64 draws."""
    draws = np.asarray(
        jax.jit(lambda keys: jax.lax.map(product, keys))(jax.random.split(KEY, 64)), float
    )
    means = [draws.reshape(-1, n, *exact.shape).mean(1) for n in (1, 4, 16, 64)]
    return np.array([-np.log2(np.mean((m - exact) ** 2) / np.mean(exact**2)) / 2 for m in means])


X, W = normal(128, 512), normal(512, 128, seed=1)


def input_gradient(recipe):
    """That of `dy = X` through a layer with weights `W.T`, and what it should average to."""
    forward = mx.Recipe(recipe.forward, backward_from=recipe.backward_from)

    def gradient(recipe, key):
        return three_products(dot_with(recipe, key=key), X[:, :128], W.T, X)[1]

    return functools.partial(gradient, recipe), np.asarray(gradient(forward, KEY), float)


@pytest.mark.parametrize(
    "name",
    [quick_if(n == "mxfp4_tseng", n) for n in ("mxfp4_tseng", "tetrajet", "quartet_first_draft")],
)
def test_unbiased_recipes_gain_a_bit_for_each_fourfold_averaging(name):
    assert np.diff(bits_by_averaging(*input_gradient(RECIPES[name]()))) == pytest.approx(
        [1] * 3, abs=0.03
    )


@pytest.mark.exhaustive
def test_quartet2_gains_the_published_bits():
    bits = bits_by_averaging(*input_gradient(mx.recipes.quartet2()))
    assert bits == pytest.approx([2.847, 3.839, 4.843, 5.840], abs=0.04)


def test_nvfp4_with_headroom_gains_the_published_bits():
    noisy = mx.Quantizer("nvfp4", rounding="stochastic", headroom=16 / 17)
    recipe = mx.Recipe(mx.Matmul(noisy, noisy))
    bits = bits_by_averaging(lambda key: dot_with(recipe, key=key)(X, W), X.astype(float) @ W)
    assert bits == pytest.approx([2.197, 3.196, 4.196, 5.197], abs=0.03)


def test_choosing_four_over_six_after_the_noise_stalls():
    def biased(x, key):
        """The better of two stochastic roundings, which aim each block at 6 and at 4."""
        blocks, scale = x.reshape(-1, 16), np.abs(x).max() / (6 * 256)
        six, four = (
            mx.fake_quantize(
                blocks,
                mx.Quantizer("nvfp4", rounding="stochastic", headroom=h),
                key=key,
                tensor_scale=scale,
            )
            for h in (16 / 17, 16 / 17 / 1.5)
        )
        better = ((four - blocks) ** 2).sum(1) < ((six - blocks) ** 2).sum(1)
        return jax.numpy.where(better[:, None], four, six).reshape(x.shape)

    def product(key):
        first, second = jax.random.split(key)
        return biased(X, first) @ biased(W.T, second).T

    bits = bits_by_averaging(product, X.astype(float) @ W)
    assert bits[1] - bits[0] > 0.95 and bits[3] - bits[2] < 0.85


@pytest.mark.exhaustive
def test_a_recipe_that_rounds_to_nearest_stalls():
    assert np.diff(bits_by_averaging(*input_gradient(mx.recipes.quartet())))[-1] < 0.85


@pytest.mark.parametrize("size", [2, 16, 32, 128, 512])
def test_hadamard(size):
    x, flips = normal(3, 70), np.sign(normal(size)).astype(int)
    transform = mx.Hadamard(size, flips)
    y = transform(x)
    np.testing.assert_allclose(y, reference.hadamard(x, size, flips), atol=1e-5)
    np.testing.assert_allclose(transform.inverse(y)[:, :70], x, atol=1e-5)
    if size == 32:
        assert_same_bits(transform(x.T, axis=0).T, y)
        assert_same_bits(jax.jit(jax.vmap(transform, in_axes=1))(x.T), y)
        assert_same_bits(jax.jvp(transform, (x,), (x,))[1], y)
        np.testing.assert_allclose(jax.vjp(transform, x)[1](y)[0], x, atol=1e-5)


def test_random_signs_come_before_the_matrix_and_from_the_key():
    transform = mx.Hadamard(64, "random")
    a, b = (np.abs(transform(np.ones(64, "f"), key=jax.random.key(s))) for s in range(2))
    assert a.max() < 4 and (a != b).any()


def test_a_prescale_is_undone_by_a_tensor_scale():
    x, quantizer = np.float32([7.9, 1, 2, -4]), mx.Quantizer("mxfp4", prescale=0.75)
    q = mx.quantize(x, quantizer)
    assert (q.codes.tolist(), q.scales.tolist()) == ([7, 2, 3, 13], [127])
    assert mx.dequantize(q).tolist() == pytest.approx([8, 4 / 3, 2, -4])
    assert_same_bits(mx.fake_quantize(x, quantizer), mx.dequantize(q))
    assert_same_bits(mx.MXArray.from_codes(q.codes, q.scales, q.format, -1, q.tensor_scale), q)


@pytest.mark.parametrize(
    "quantizer",
    [
        mx.Quantizer("mxfp4", "quest"),
        mx.Quantizer("mxfp4", "quest_nearest"),
        mx.Quantizer("mxfp4", "unit"),
        mx.Quantizer("mxfp4", prescale=0.75),
        mx.Quantizer("nvfp4", "ms_eden", run=32),
        mx.Quantizer("nvfp4", "unit"),
    ],
    ids=str,
)
def test_edge_cases_of_the_recipes_quantisers(quantizer):
    x = np.zeros((5, 40), np.float32)
    x[1], x[2], x[3, :32], x[4] = 3.4e38, [3.4e38, -3.4e38] * 20, np.nan, 1e-42
    y = np.asarray(mx.fake_quantize(x, quantizer, key=KEY if quantizer.stochastic else None))
    assert (np.isfinite(y) == np.isfinite(x)).all() and not y[0].any()
    assert (np.sign(y[1:3]) == np.sign(x[1:3])).all()


def test_unit_scales():
    for format, one in (("mxfp4", 127), ("nvfp4", 0x38)):
        q = mx.quantize(np.float32([0.2, 2.4, 100]), mx.Quantizer(format, "unit"))
        assert (mx.dequantize(q).tolist(), q.scales.tolist()) == ([0, 2, 6], [one])


def test_per_token_recipes_keep_rows_apart():
    x, w = normal(2, 32) * np.float32([[1e-3], [1e4]]), normal(32, 8)
    dot = dot_with(mx.recipes.nvfp4().per_token(), key=KEY)
    assert_same_bits(dot(x, w)[0], dot(x * np.float32([[1], [0]]), w)[0])
    assert not dot_with(mx.recipes.nvfp4(), key=KEY)(x, w)[0].any()
    assert mx.recipes.mxfp8().per_token() == mx.recipes.mxfp8()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mx.Hadamard(24), "power of two"),
        (lambda: mx.Hadamard(4, [1, 0, 1, 1]), "1 or -1"),
        (lambda: mx.Hadamard(4, "fixed"), "'random'"),
        (lambda: mx.Hadamard(4, "random")(normal(4)), "needs a key"),
        (lambda: mx.Hadamard(4)(normal(4), key=KEY), "uses no key"),
        (lambda: mx.Matmul(transform=32), "Hadamard"),
        (lambda: mx.Quantizer("nvfp4", prescale=0.75), "use headroom"),
        (lambda: mx.Quantizer("mxfp8", "quest"), "Choose from"),
        (lambda: mx.Quantizer("nvfp4", "ms_eden", run=24), "multiple of the block"),
        (lambda: mx.Quantizer("nvfp4", "ms_eden", "stochastic"), "to nearest"),
        (lambda: mx.Quantizer("nvfp4", run=32), "ms_eden"),
        (lambda: mx.Quantizer("nvfp4", "unit", per_row=True), "computes no scale"),
        (lambda: mx.quantize(normal(16), mx.Quantizer("nvfp4", "ms_eden")), "needs a key"),
        (
            lambda: mx.dot_general(
                X, mx.quantize(W, "mxfp4", 0), MATMUL, recipe=mx.recipes.quartet(), key=KEY
            ),
            "nnx.freeze",
        ),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
