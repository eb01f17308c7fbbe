import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxjax as mx
from mxjax._src.matmul import backend, ops
from mxjax._src.matmul.operand import Operand
from tests.support import MATMUL, NAMED, assert_same_bits, normal, quick_if

ROWS = mx.Quantizer("nvfp4", per_row=True)
WIDE = mx.Format("int8", 16, "e4m3")  # Its values have more bits than bfloat16.


def decoded(q):
    return np.asarray(mx.dequantize(q), float)


@pytest.mark.parametrize(
    ("left", "right"), [*zip(NAMED, NAMED[::-1], strict=True), (ROWS, ROWS), (WIDE, WIDE)], ids=str
)
def test_operands_are_exact(left, right):
    a, b = mx.quantize(normal(5, 70), left), mx.quantize(normal(70, 9), right, axis=0)
    np.testing.assert_allclose(mx.scaled_matmul(a, b), decoded(a) @ decoded(b), atol=1e-5)


@pytest.mark.parametrize(
    ("left", "right"), [((2, 3), (2, 3)), ((2, 3), ()), ((), (3,)), ((2, 1), (3,))], ids=str
)
def test_leading_axes_and_c_broadcast(left, right):
    a, b = (
        mx.quantize(normal(*left, 4, 40), "mxfp4"),
        mx.quantize(normal(*right, 40, 5), "mxfp4", -2),
    )
    c = normal(5)
    assert_same_bits(mx.scaled_matmul(a, b, c), (decoded(a) @ decoded(b) + c).astype(np.float32))


def test_ones():
    codes, scales = np.full((1, 4, 64), 0x38), np.full((1, 4, 2), 127)
    a = mx.MXArray.from_codes(codes, scales, "mxfp8")
    b = mx.MXArray.from_codes(codes.mT, scales.mT, "mxfp8", axis=-2)
    assert_same_bits(mx.scaled_matmul(a, b), np.full((1, 4, 4), 64, np.float32))


@pytest.mark.parametrize("format", ["fp8_e4m3", mx.Format("e2m1", (16, 16))], ids=str)
def test_scales_that_favour_no_axis_serve_both(format):
    q = mx.quantize(normal(40, 40), format)
    np.testing.assert_allclose(mx.scaled_matmul(q, q), decoded(q) @ decoded(q), atol=1e-5)


@pytest.mark.parametrize(("left", "right"), [(1e-17, 1e-17), (1e35, 1e-35), (1e-38, 1e30)])
def test_tensor_scales_neither_underflow_nor_overflow(left, right):
    a = mx.quantize(np.abs(normal(2, 32)) * np.float32(left), "nvfp4")
    b = mx.quantize(np.abs(normal(32, 2)) * np.float32(right), "nvfp4", axis=0)
    np.testing.assert_allclose(mx.scaled_matmul(a, b), decoded(a) @ decoded(b), rtol=1e-5)


def test_empty():
    a, b = mx.quantize(normal(2, 0), "mxfp4"), mx.quantize(normal(0, 3), "mxfp4", axis=0)
    assert_same_bits(mx.scaled_matmul(a, b), np.zeros((2, 3), np.float32))
    c = np.float32([[1, -0.0, 1e-40], [np.inf, 2, 3]])
    assert_same_bits(mx.scaled_matmul(a, b, c), c)
    a, b = mx.quantize(normal(0, 4), "mxfp4"), mx.quantize(normal(4, 3), "mxfp4", axis=0)
    assert mx.scaled_matmul(a, b).shape == (0, 3)


def dots(f, *args, platform):
    text = jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return re.findall(r"stablehlo.dot_general.*", text)


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
@pytest.mark.parametrize("recipe", [mx.recipes.qat("mxfp4", "mxfp8"), mx.recipes.ocp(WIDE)])
def test_no_float32_operand_can_become_tf32(recipe, platform):
    step = jax.value_and_grad(
        lambda x, w: mx.dot_general(x, w, MATMUL, recipe=recipe).sum(), (0, 1)
    )
    found = dots(step, normal(32, 32), normal(32, 32), platform=platform)
    assert found and all("xbf16>" in dot or "HIGHEST, HIGHEST" in dot for dot in found)


@pytest.mark.parametrize(("native", "operand"), [(True, "32xbf16>"), (False, "32xf32>")])
def test_a_cpu_gets_bfloat16_only_if_it_can_multiply_it(monkeypatch, native, operand):
    monkeypatch.setattr(backend, "cpu_multiplies_bfloat16", lambda: native)
    a, b = mx.quantize(normal(6 + native, 32), "mxfp4"), mx.quantize(normal(32, 7), "mxfp4", 0)
    [dot] = dots(mx.scaled_matmul, a, b, platform="cpu")
    assert operand in dot
    assert_same_bits(mx.scaled_matmul(a, b), (decoded(a) @ decoded(b)).astype(np.float32))


def test_a_product_can_be_transposed_under_jit():
    a, b = mx.quantize(normal(6, 32), "mxfp4"), mx.quantize(normal(32, 7), "mxfp4", 0)
    found = jax.jit(lambda a, b: mx.scaled_matmul(a, b).T)(a, b)
    assert_same_bits(found, (decoded(a) @ decoded(b)).astype(np.float32).T)


@pytest.mark.exhaustive
def test_a_layer_does_not_hold_all_of_its_quantised_operands_at_once():
    def step(x, w, dy):
        y, pull = jax.vjp(
            lambda x, w: mx.dot_general(x, w, MATMUL, recipe=mx.recipes.ocp(WIDE)), x, w
        )
        return y, pull(dy)

    x, w, dy = normal(256, 256), normal(256, 1024), normal(256, 1024)
    held = jax.jit(step).lower(x, w, dy).compile().memory_analysis().temp_size_in_bytes
    assert held < x.nbytes + w.nbytes + dy.nbytes


@pytest.mark.parametrize("rows", [1, quick_if(False, 8)])
def test_a_bfloat16_operand_keeps_its_rounding_under_jit(rows):
    x, w = normal(rows, 32).astype(jnp.bfloat16), mx.quantize(np.eye(32, dtype="f4"), "mxfp4", 0)
    found = jax.jit(lambda x: mx.scaled_matmul(x * x, w))(x)
    assert_same_bits(found, (x * x).astype(np.float32))


@pytest.mark.exhaustive
def test_square_tiles_are_quantised_once_for_both_axes():
    tiles, x, w = mx.Quantizer(mx.Format("e2m1", (16, 16))), normal(4, 32), normal(32, 32)

    def both(w):
        sides = (Operand(w, quantizer=tiles, axis=axis) for axis in (-2, -1))
        return [ops.matmul(Operand(x), side, hardware=None) for side in sides]

    compiled, values = jax.jit(both).lower(w).compile(), decoded(mx.quantize(w, tiles))
    assert len(re.findall(r" call\(.*mx_operand", compiled.as_text())) == 1
    np.testing.assert_allclose(compiled(w), [x @ values, x @ values.T], atol=1e-5)


def test_operands_that_do_not_fit():
    x = normal(32, 32)
    a, b = mx.quantize(x, "mxfp4"), mx.quantize(x, "mxfp4", axis=0)
    for arguments, message in [
        ((x, b), r"quantize\(a, format, axis=-1\)"),
        ((a, a), "Quantise it with axis=-2"),
        ((mx.quantize(x, mx.Quantizer("fp8_e4m3", per_row=True), 0), b), "with axis=-1"),
        ((mx.quantize(x[0], "mxfp4"), b), "two axes"),
        ((a, mx.quantize(x[:5], "mxfp4", 0)), r"got \(32, 32\) and \(5, 32\)"),
        ((a, b, x[:5]), "c must broadcast"),
        ((a, b, x.astype(np.int32)), "got int32"),
        ((mx.quantize(x, "nvfp4"), b, x), "Add c to the result"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mx.scaled_matmul(*arguments)


@pytest.mark.parametrize(
    ("quantizer", "dtype"),
    [
        quick_if(True, mx.Quantizer.like("compressed-tensors", "nvfp4"), jnp.bfloat16),
        quick_if(False, mx.Quantizer.like("qwix", "nvfp4"), jnp.bfloat16),
        quick_if(False, mx.Quantizer("mxfp4", "rceil"), jnp.float16),
    ],
    ids=str,
)
def test_the_values_of_an_operand_are_those_that_it_is_multiplied_as(quantizer, dtype):
    x = np.clip(normal(16, 64) * 25000, -62000, 62000).astype(dtype)
    found, pull = jax.vjp(lambda x: Operand(x, quantizer=quantizer).values(), x)
    assert_same_bits(found, mx.dequantize(mx.quantize(x, quantizer)))
    assert_same_bits(pull(np.ones(x.shape, np.float32))[0], np.ones_like(x))
