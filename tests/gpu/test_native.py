"""`hardware="native"` on this machine. `test_compiled.py` checks the instructions that it gets."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import mxjax as mx
from mxjax._src.matmul import native
from mxjax._src.matmul.operand import Operand
from tests.support import assert_same_bits, normal, quick_if

TILES = mx.Format("e2m1", (16, 16), "e4m3", tensor_scale=True)
PAIRS = [
    quick_if(True, "mxfp8", "mxfp4"),
    quick_if(False, "mxfp8_e5m2", "mxfp8"),
    quick_if(False, "mxfp4", "mxfp4"),
    quick_if(False, "nvfp4", "nvfp4"),
    quick_if(True, "nvfp4", TILES),
]
SHAPES = [quick_if(True, (2, 5, 70), (70, 19)), quick_if(False, (2, 1, 130, 96), (3, 96, 40))]


def ragged_operands(left, right, a_shape, b_shape):
    rising = 2.0 ** (np.arange(a_shape[-1]) // 16)  # So that each block has a scale of its own.
    x, w = normal(*a_shape) * rising.astype(np.float32), normal(*b_shape)
    return mx.quantize(x, left), mx.quantize(w, right, -2)


def assert_product(got, a, b):
    x, w = (np.asarray(mx.dequantize(q), np.float64) for q in (a, b))
    assert (abs(got - x @ w) <= 1e-5 * (abs(x) @ abs(w))).all()


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
def test_jax_reads_the_codes_and_scales_as_they_are_meant(left, right, a_shape, b_shape):
    """A CPU runs `lax.scaled_dot` by JAX's own decoding."""
    a, b = ragged_operands(left, right, a_shape, b_shape)
    if a.tensor_scale is not None:
        a, b = (dataclasses.replace(q, tensor_scale=np.float32(1)) for q in (a, b))
    multiply = functools.partial(native.multiply, native.PATHS[0].product)
    with jax.default_device(jax.devices("cpu")[0]), jax.numpy_dtype_promotion("standard"):
        got = jax.jit(multiply)(*jax.device_get((Operand(a), Operand(b, axis=-2))), None)
    assert_product(got, a, b)


@pytest.mark.parametrize(("left", "right"), [*PAIRS, quick_if(False, "mxfp6_e2m3", "mxint8")])
@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
def test_it_multiplies_on_any_device(left, right, a_shape, b_shape):
    a, b = ragged_operands(left, right, a_shape, b_shape)
    assert_product(got := mx.scaled_matmul(a, b, hardware="native"), a, b)
    if jax.default_backend() == "cpu":
        assert_same_bits(got, mx.scaled_matmul(a, b))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_a_mapped_layer_and_experts_train_as_without_it(name):
    def gradients(hardware, x, w):
        options = {"recipe": getattr(mx.recipes, name)(hardware=hardware), "key": jax.random.key(0)}

        def loss(x, w):
            dense = jax.vmap(lambda w: mx.einsum("mk,kn->mn", x, w, **options))(w)
            return dense.sum() + mx.ragged_dot(x, w, np.array([24, 40]), **options).sum()

        return jax.value_and_grad(loss, (0, 1))(x, w)

    run = functools.partial(
        jax.jit(gradients, static_argnums=0), x=normal(64, 64), w=normal(2, 64, 32)
    )
    for got, expected in zip(*map(jax.tree.leaves, (run("native"), run(None))), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(
    ("platform", "left", "right", "call"),
    [
        ("cuda", "mxfp8", "mxfp8_e5m2", "xla.scaled_dot"),
        ("cuda", "nvfp4", "nvfp4", "block_scaled_dot"),
        ("cuda", "mxfp6_e2m3", "mxfp8", None),
        ("rocm", "mxfp8", "mxfp8", "xla.scaled_dot"),
        ("rocm", "mxfp4", "mxfp4", "xla.scaled_dot"),
        ("rocm", "mxfp8", "mxfp4", None),
        ("rocm", "nvfp4", "nvfp4", None),
    ],
)
def test_only_operands_that_fit_reach_it_and_only_when_asked(platform, left, right, call):
    a, b = jax.eval_shape(lambda: ragged_operands(left, right, (8, 64), (64, 8)))
    for hardware, expected in (("native", call), (None, None)):
        traced = jax.jit(functools.partial(mx.scaled_matmul, hardware=hardware)).trace(a, b)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert (
            next((x for x in ("block_scaled_dot", "xla.scaled_dot") if x in text), None) == expected
        )
