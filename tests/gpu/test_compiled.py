"""Compiles every format, recipe and device model for an H100 and a B200, with no card present."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.compilation_cache import compilation_cache

import mxjax as mx
from tests.gpu.compiling import CARDS, compile_for
from tests.support import MATMUL, NAMED, RECIPES, needs_vectors

pytestmark = [pytest.mark.cards, needs_vectors, pytest.mark.parametrize("card", CARDS)]

SIDE = 1024
VALUES = SIDE * SIDE
X = jax.ShapeDtypeStruct((SIDE, SIDE), jnp.bfloat16)

# The most kernels in a layer's forward and backward pass.
KERNELS = {
    **{"mxfp8": 12, "ocp": 12, "qat": 12, "mxfp4_amd": 17, "mxfp4_tseng": 17, "tetrajet": 24},
    **{"deepseek": 28, "nvfp4": 38, "quartet": 43, "quartet_first_draft": 43, "quartet2": 78},
}


@pytest.fixture(autouse=True, scope="module")
def compiler():
    """A cached program would leave no PTX to read."""
    pytest.importorskip(
        "jax_cuda13_plugin", reason="needs the optional extra: pip install '.[cards]'"
    )
    for enabled in (False, True):
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()
        if not enabled:
            yield


def operands(left, right, a_shape=X.shape, b_shape=X.shape):
    def both():
        return mx.quantize(jnp.ones(a_shape), left), mx.quantize(jnp.ones(b_shape), right, -2)

    return jax.eval_shape(both)


@pytest.mark.parametrize("format", NAMED)
def test_a_quantiser_has_few_kernels_and_stores_only_scales(card, format):
    packed = operands(format, format)[0]
    for function, x in [
        (lambda x: mx.fake_quantize(x, format), X),
        (lambda x: mx.quantize(x, format), X),
        (mx.dequantize, packed),
    ]:
        compiled = compile_for(card, function, x)
        assert compiled.kernels <= (6 if packed.format.tensor_scale else 3)
        assert compiled.temporary_bytes < VALUES  # Under a byte for each.
        assert compiled.largest_float64 <= VALUES // 16


@pytest.mark.parametrize("name", RECIPES)
def test_a_layer_multiplies_bfloat16_in_few_kernels(card, name):
    def step(x, w, dy, key):
        dot = functools.partial(mx.dot_general, recipe=RECIPES[name](), key=key)
        y, pull = jax.vjp(lambda x, w: dot(x, w, MATMUL), x, w)
        return y, pull(dy)

    compiled = compile_for(card, step, X, X, X, jax.eval_shape(jax.random.key, 0))
    assert compiled.kernels <= KERNELS[name]
    assert compiled.temporary_bytes <= 24 * VALUES  # All six operands, in float32.
    assert not any("tf32" in x for x in compiled.instructions)


@pytest.mark.parametrize("name", mx.hardware.MODELS)
def test_a_device_model_keeps_off_tf32_and_stores_no_products(card, name):
    model = mx.hardware.MODELS[name]
    usual = ["mxfp8", "fp8_e4m3", "fp8_e4m3fnuz", "bfloat16", "float16"]
    formats = [mx.Quantizer(x).format for x in usual]
    format = next(x for x in formats if model.can_multiply(x, x))
    multiply = functools.partial(mx.scaled_matmul, hardware=model)
    compiled = compile_for(card, multiply, *operands(format, format))
    assert compiled.kernels <= 20
    assert compiled.temporary_bytes <= 32 * VALUES
    assert not any("tf32" in x for x in compiled.instructions)


@pytest.mark.parametrize(
    ("left", "right", "on_blackwell"),
    [
        ("mxfp8", "mxfp8_e5m2", "kind::mxf8f6f4.block_scale"),
        ("mxfp8", "mxfp4", "kind::mxf8f6f4.block_scale"),
        ("mxfp4", "mxfp4", "kind::mxf4.block_scale"),
        ("nvfp4", "nvfp4", "blockScaledDot"),
        ("mxfp6_e2m3", "mxfp6_e2m3", False),
    ],
)
@pytest.mark.parametrize("shapes", [(X.shape, X.shape), ((2, 3, 130, 100), (3, 100, 200))], ids=str)
def test_native_gets_the_cards_instruction(card, left, right, on_blackwell, shapes):
    if (card, left) == ("b200", "nvfp4"):
        pytest.skip("XLA asks cuDNN itself about the call, which needs a card")
    multiply = functools.partial(mx.scaled_matmul, hardware="native")
    compiled = compile_for(card, multiply, *operands(left, right, *shapes))
    scaled = [x for x in compiled.instructions if "block" in x]
    if card == "b200" and on_blackwell:
        assert len(scaled) == 1 and on_blackwell in scaled[0]
    else:
        assert not scaled
    assert compiled.largest_float64 < math.prod(shapes[0][:-1])
