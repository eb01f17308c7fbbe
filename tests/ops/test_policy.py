"""Edge cases, and faults that users of other libraries have reported."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import mxjax as mx
from tests.support import DTYPES, MX, NAMED, assert_same_bits, normal


def block(*values):
    return np.pad(np.float32(values), (0, 32 - len(values)))


@pytest.mark.parametrize(
    ("format", "largest", "expected"),
    [
        ("mxfp4", 4, [(127, 4), (127, 4), (127, 4), (127, 4)]),
        ("mxfp4", 5, [(127, 4), (128, 4), (127, 4), (127, 4)]),
        ("mxfp4", 6, [(127, 6), (128, 6), (127, 6), (127, 6)]),
        ("mxfp4", 6.5, [(127, 6), (128, 6), (127, 6), (128, 6)]),
        ("mxfp4", 7, [(127, 6), (128, 8), (128, 8), (128, 8)]),
        ("mxfp8", 448, [(127, 448), (128, 448), (127, 448), (127, 448)]),
        ("mxfp8", 480, [(127, 448), (128, 480), (127, 448), (128, 480)]),
        ("mxfp8", 500, [(127, 448), (128, 512), (128, 512), (128, 512)]),
        ("mxfp6_e2m3", 7.75, [(127, 7.5), (128, 8), (128, 8), (128, 8)]),
    ],
)
def test_worked_scale_rules(format, largest, expected):
    rules = ["floor", "ceil", "even", "rceil"]
    found = [mx.quantize(block(largest), mx.Quantizer(format, rule)) for rule in rules]
    assert [(int(q.scales[0]), float(mx.dequantize(q)[0])) for q in found] == expected


@pytest.mark.parametrize(
    ("format", "x", "floor", "rceil"),
    [("mxfp8", block(957, 960), 896, 960), ("mxfp8_e5m2", block(127.99999), 112, 128)],
)
def test_floor_saturates_the_top_of_a_binade(format, x, floor, rceil):
    assert mx.fake_quantize(x, format)[0] == floor
    assert mx.fake_quantize(x, mx.Quantizer(format, "rceil"))[0] == rceil


def test_ceil_sees_every_mantissa_bit():
    each_bit = (0x3F800000 + (1 << np.arange(23))).astype(np.int32).view(np.float32)
    x = np.concatenate([np.float32([1, 1.125, 1.25, 5]), each_bit])[:, None]
    scales = mx.quantize(x, mx.Quantizer("mxint8", "ceil")).to_ml_dtypes()[1]
    assert scales.astype(float).ravel().tolist() == [1, 2, 2, 8] + [2] * 23


@pytest.mark.parametrize(("x", "element"), [(2.0**-120, 128), (2.0**-130, 0.125)])
def test_tiny_blocks_keep_their_values(x, element):
    x = np.full(32, x, np.float32)
    q = jax.jit(lambda x: mx.quantize(x, "mxfp8"))(x)
    assert q.scales.tolist() == [0]
    assert set(q.to_ml_dtypes()[0].astype(float)) == {element}
    assert_same_bits(mx.dequantize(q), x)


def test_a_prescale_keeps_subnormal_values():
    x = np.ldexp(block(4, 2), -130)
    quantizer = mx.Quantizer("mxfp8", prescale=0.5)
    assert_same_bits(mx.fake_quantize(x, quantizer), x)


@pytest.mark.parametrize("format", NAMED)
def test_zeros(format):
    one_zero_row = normal(4, 64) * np.float32([[0], [1], [1], [1]])
    clip = mx.Quantizer(format, gradient="clip")
    for x in (np.zeros((4, 64), np.float32), one_zero_row):
        q = mx.quantize(x, format)
        assert not np.asarray(mx.dequantize(q))[0].any()
        assert q.scales is None or np.isfinite(q.to_ml_dtypes()[1].astype(float)).all()
        assert q.tensor_scale is None or 0 < q.tensor_scale < np.inf
        assert (jax.grad(lambda x: mx.fake_quantize(x, clip).sum())(x)[0] == 1).all()


@pytest.mark.parametrize("format", [*MX, "nvfp4"])
def test_nan_and_inf_poison_their_own_block_only(format):
    x, size = normal(64, 64), 16 if format == "nvfp4" else 32
    x[0, 1] = 9  # The tensor's maximum shares a block with a NaN.
    clean = np.array(mx.fake_quantize(x, format))
    rows = np.arange(size)
    x[rows, rows] = np.resize([np.nan, np.nan, np.inf, -np.inf], size)
    x[0, 1], x[1, 1] = 9, -np.nan
    clean[:size, :size] = np.nan
    for run in (mx.fake_quantize, jax.jit(mx.fake_quantize, static_argnums=1)):
        assert_same_bits(run(x, format), clean)
    assert (mx.quantize(x, format).scales[:size, 0] == (127 if format == "nvfp4" else 255)).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "quantizer",
    [
        mx.Quantizer("mxfp8", "rceil"),
        mx.Quantizer("mxfp4", "ceil", "stochastic"),
        mx.Quantizer("mxint8", "even"),
        mx.Quantizer("nvfp4", "four_over_six", "stochastic"),
        mx.Quantizer("fp8_e5m2"),
    ],
    ids=repr,
)
def test_finite_inputs_stay_finite(quantizer, dtype):
    x = (np.linspace(-1, 1, 256) * float(ml_dtypes.finfo(dtype).max)).astype(dtype)
    key = jax.random.key(0) if quantizer.rounding == "stochastic" else None
    q = mx.quantize(x, quantizer, key=key)
    for y in (mx.dequantize(q), *(mx.dequantize(q, dtype) for dtype in DTYPES)):
        assert np.isfinite(np.asarray(y, float)).all()


def test_a_block_scale_beyond_e4m3_saturates():
    q = mx.quantize(block(3000), "nvfp4", tensor_scale=1.0)
    assert (q.scales[0], mx.dequantize(q)[0]) == (0x7E, 2688)


def test_four_over_six():
    quantizer = mx.Quantizer("nvfp4", "four_over_six")
    tie = mx.quantize(block(6), quantizer).to_ml_dtypes()
    assert (float(tie[0][0]), float(tie[1][0])) == (6, 256)
    x = block(10, 20, 30, 40)
    np.testing.assert_allclose(mx.fake_quantize(x, quantizer), x, rtol=1e-7)
    np.testing.assert_allclose(mx.fake_quantize(x, "nvfp4")[2], 80 / 3, rtol=1e-7)


def test_per_row_scales_keep_rows_apart():
    x, quantizer = normal(2, 64) * np.float32([[1e-3], [1e4]]), mx.Quantizer("nvfp4", per_row=True)
    assert_same_bits(mx.fake_quantize(x, quantizer)[:1], mx.fake_quantize(x[:1], quantizer))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_jit_keeps_every_rounding_to_16_bits(dtype):
    def f(x, y):
        product = x.astype(dtype) * y.astype(dtype)
        return mx.fake_quantize(product, "nvfp4").astype(np.float32), mx.quantize(product, "mxint8")

    x, y = normal(64, 128), normal(64, 128, seed=1)
    assert_same_bits(jax.jit(f)(x, y), f(jnp.asarray(x), jnp.asarray(y)))


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0,)])
@pytest.mark.parametrize("format", ["mxfp6_e2m3", "nvfp4", "fp8_e4m3"])
def test_empty_arrays(format, shape):
    x = np.zeros(shape, np.float32)
    q = mx.quantize(x, format)
    assert q.codes.shape == mx.dequantize(q).shape == mx.fake_quantize(x, format).shape == shape


@pytest.mark.parametrize("dtype", ["float64", "int32", "complex64", "bool", "float8_e4m3fn"])
def test_other_types_are_refused_by_name(dtype):
    with jax.enable_x64(True), pytest.raises(TypeError, match=f"got {dtype}.*astype"):
        mx.quantize(np.ones(32, dtype), "mxfp4")


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_configuration_changes_nothing(format):
    x, key = normal(5, 40), jax.random.key(0)
    quantizer = mx.Quantizer(format, "search", "stochastic")
    expected = mx.quantize(x, quantizer, key=key)
    with jax.enable_x64(True), jax.disable_jit(), jax.debug_nans(True), jax.checking_leaks():
        assert_same_bits(mx.quantize(x, quantizer, key=key), expected)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantizer": mx.Quantizer("mxfp4", rounding="stochastic")}, "key=jax.random.key"),
        ({"quantizer": mx.Quantizer("mxfp4", rounding="stochastic"), "key": 0}, "single key"),
        ({"quantizer": "mxfp4", "key": np.uint32([0, 1])}, "rounding='stochastic'"),
        ({"quantizer": "mxfp4", "axis": 3}, "not an axis"),
        ({"quantizer": mx.Format("e2m1", (4, 4)), "axis": 0}, "last two axes"),
        ({"quantizer": "mxfp4", "tensor_scale": 1.0}, "has no tensor scale"),
        ({"quantizer": "nvfp4", "tensor_scale": 0.0}, "positive and finite"),
        ({"quantizer": "nvfp4", "tensor_scale": np.ones(5)}, r"scalar.*\(2, 3, 1\)"),
        ({"quantizer": mx.Quantizer("nvfp4", per_row=True), "tensor_scale": 1.0}, "Leave it"),
    ],
)
def test_options_that_cannot_apply(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mx.fake_quantize(normal(2, 3, 4), **arguments)


@pytest.mark.parametrize("bad", [0.0, -1.0, np.inf, np.nan])
@pytest.mark.parametrize("format", ["nvfp4", "fp8_e4m3"])
def test_a_traced_tensor_scale_that_is_invalid_gives_nan(format, bad):
    run = jax.jit(lambda x, g: mx.fake_quantize(x, format, tensor_scale=g))
    assert np.isnan(run(normal(32), bad)).all()


def test_import_is_light_and_changes_nothing():
    script = """
import sys, jax
before = dict(jax.config.values)
import mxjax
assert before == {name: jax.config.values[name] for name in before}
assert not {"flax", "matplotlib", "rich", "torch"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend has started.
"""
    subprocess.run([sys.executable, "-c", script], check=True)
