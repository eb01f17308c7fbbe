import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxjax as mx
from tests.support import NAMED, assert_same_bits, normal


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("format", NAMED)
def test_footprint_and_round_trips(format, axis):
    q = mx.quantize(normal(64, 96), format, axis)
    assert (q.shape, q.axis, q.ndim) == ((64, 96), axis - 2, 2)
    assert q.nbytes == q.size * q.format.bits_per_value / 8 + 4 * q.format.tensor_scale
    assert q.nbytes == sum(leaf.nbytes for leaf in jax.tree.leaves(q))
    assert_same_bits(mx.MXArray.from_codes(q.codes, q.scales, format, axis, q.tensor_scale), q)

    elements, scales = q.to_ml_dtypes()
    assert_same_bits(mx.MXArray.from_ml_dtypes(elements, scales, format, axis, q.tensor_scale), q)
    values = elements.astype(float) / (64 if format == "mxint8" else 1)
    if scales is not None:
        values *= np.repeat(scales.astype(float), q.format.block, axis)
    values *= 1 if q.tensor_scale is None else float(q.tensor_scale)
    assert_same_bits(mx.dequantize(q), values.astype(np.float32))


def test_repr_survives_any_leaves():
    q = mx.quantize(normal(4, 64), "nvfp4")
    assert repr(q) == repr(jax.eval_shape(lambda: q)) == "MXArray(nvfp4[4,64], axis=-1, 148 bytes)"
    assert repr(jax.tree.map(np.shape, q)) == "MXArray(nvfp4, (4, 8), (4, 4), ())"


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "quantizer", ["mxfp6_e2m3", "nvfp4", mx.Quantizer("nvfp4", per_row=True), "fp8_e4m3"], ids=str
)
@pytest.mark.exhaustive
def test_stacks_pass_through_vmap_and_scan(quantizer, axis):
    x = normal(3, 40, 20) * np.float32([1, 100, 0.01])[:, None, None]
    expected = np.stack([mx.fake_quantize(layer, quantizer, axis) for layer in x])
    stack = jax.vmap(lambda layer: mx.quantize(layer, quantizer, axis))(x)
    assert stack.shape == x.shape
    assert_same_bits(jax.lax.map(lambda layer: mx.quantize(layer, quantizer, axis), x), stack)
    assert_same_bits(mx.dequantize(stack), expected)
    assert_same_bits(jax.vmap(mx.dequantize)(stack), expected)
    assert_same_bits(jax.lax.map(mx.dequantize, stack), expected)


def test_mapping_over_the_blocked_axis_is_refused():
    with pytest.raises(ValueError, match="lost its blocked axis"):
        jax.vmap(mx.dequantize, in_axes=1)(mx.quantize(normal(64, 8), "mxfp8", axis=0))


def test_typed_jax_arrays_convert_under_jit():
    q = mx.quantize(normal(2, 32), "mxfp4")
    convert = jax.jit(lambda elements, scales: mx.MXArray.from_ml_dtypes(elements, scales, "mxfp4"))
    assert_same_bits(convert(*map(jnp.asarray, q.to_ml_dtypes())), q)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([16], [127], "mxfp4"), "from 0 to 15"),
        (([1], [256], "mxfp4"), "from 0 to 255"),
        (([1.0], [127], "mxfp4"), "from_ml_dtypes"),
        (([1], [127, 127], "mxfp4"), r"scales of shape \(1,\)"),
        (([1], None, "mxfp4"), r"scales of shape \(1,\)"),
        (([1], [127], "fp8_e4m3"), "scales=None"),
    ],
)
def test_codes_that_do_not_fit(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mx.MXArray.from_codes(*arguments)


def test_the_wrong_ml_dtype_is_refused():
    elements, scales = mx.quantize(normal(32), "mxfp8_e5m2").to_ml_dtypes()
    with pytest.raises(TypeError, match="float8_e4m3fn; got float8_e5m2"):
        mx.MXArray.from_ml_dtypes(elements, scales, "mxfp8")
