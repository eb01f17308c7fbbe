import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from flax import nnx

import mxjax as mx
from mxjax import analysis
from mxjax import nnx as mxnn
from mxjax._src.formats import FORMATS
from mxjax._src.measures import host, sweep, windows
from mxjax._src.units.matrices import Piece
from tests.nnx.models import stacked
from tests.support import assert_same_bits, normal, quick_if


def test_errors_pool_by_adding():
    w = normal(8, 64)
    pooled = analysis.quantization_error(w[:4], "mxfp4") + analysis.quantization_error(
        w[4:], "mxfp4"
    )
    assert vars(pooled) == pytest.approx(vars(analysis.quantization_error(w, "mxfp4")))


def test_noise_without_a_signal():
    assert analysis.QuantizationError(values=1, noise=1).sqnr_db == -math.inf


def test_a_tensor_scale_clips_nothing():
    assert not any(
        analysis.quantization_error(normal(8, 8, seed=s), "fp8_e4m3").clipped for s in range(8)
    )


def test_hardware_errors_of_one_known_output():
    # gfx950 gives 127.5, and the exact sum is 2^-7 less: 1024 units in the last place.
    x, w = np.float32([[16, -1.625]]), np.float32([[8.25], [0.3125]])
    [error] = analysis.hardware_errors(x, w, "mxfp8", [mx.hardware.gfx950])
    relative = 2**-7 / 127.4921875
    expected = ["gfx950", "silicon", "mxfp8_e4m3", 1, 1024, 1024, relative, -relative, 2**-7 / 4]
    assert list(vars(error).values()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shape", "axis", "format"),
    [
        quick_if(True, (3, 1500, 37), -1, "nvfp4"),  # More rows than the matmul looks at.
        quick_if(True, (4200, 4, 5), 0, "fp8_e4m3"),
        quick_if(True, (70_001,), 0, "mxfp6_e2m3"),
        *(quick_if(False, (40, 70, 41), 1, format) for format in FORMATS),
    ],
    ids=str,
)
def test_a_sweep_by_windows_gives_the_whole_tensors_error(shape, axis, format):
    w = normal(*shape) ** 3
    w.flat[-1] = -500  # The tensor scale comes from the last window.
    rows = np.moveaxis(w, axis, -1).reshape(-1, shape[axis])
    with ThreadPoolExecutor(2) as pool:
        found = sweep.measure(w, axis, [FORMATS[format]], 7, pool)
    expected = analysis.quantization_error(rows, format)
    assert vars(found.errors[0]) == pytest.approx(vars(expected), rel=1e-11)
    assert_same_bits(found.sample, rows[:: math.ceil(len(rows) / 7), :4096])


@pytest.mark.parametrize(
    ("quantizer", "blocked"),
    [
        quick_if(True, mx.Quantizer("nvfp4", per_row=True), 1),
        quick_if(True, mx.Quantizer(mx.Format("e3m2", (12, 12))), 2),
        quick_if(False, mx.Quantizer("fp8_e4m3"), 0),
        quick_if(False, mx.Quantizer("mxfp4", prescale=0.75), 2),
        quick_if(False, mx.Quantizer(mx.Format(mx.Element.integer(3), 100)), 1),
    ],
    ids=str,
)
def test_windows_decode_as_dequantize_does(quantizer, blocked):
    q = mx.quantize(normal(2, 1100, 75) ** 3, quantizer, blocked)
    for axis in range(3):
        rows = windows.Rows(q, axis)
        found = np.vstack([rows.read(window) for window in rows.windows()])
        assert_same_bits(found, np.moveaxis(mx.dequantize(q), axis, -1).reshape(found.shape))


@pytest.mark.parametrize(
    ("format", "device", "size"),
    [
        quick_if((name, model.name) == ("fp8_e4m3", "hopper") and size == 1, name, model.name, size)
        for name in ("mxfp8_e5m2", "mxfp4", "nvfp4", "fp8_e4m3", "fp8_e5m2fnuz")
        for model in mx.hardware.MODELS.values()
        for size in (1, 2.0**-135)
        if model.can_multiply(FORMATS[name], FORMATS[name]) and model.result_format == "float32"
    ],
)
def test_hardware_errors_on_the_host_are_the_compiled_ones(format, device, size):
    x, w = normal(4, 150), normal(600, 150, seed=1) ** 3 * np.float32(size)
    [found] = host.hardware_errors(x, w, FORMATS[format], [mx.hardware.MODELS[device]])
    [expected] = analysis.hardware_errors(x, w.T, format, [device])
    # The unquantised float64 product is summed in another order.
    share = pytest.approx(expected.relative_to_quantization, rel=1e-9, abs=0)
    assert found == dataclasses.replace(expected, relative_to_quantization=share)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([1, 2**-24], 1),
        ([1, 2**-24, 2**-100], 1 + 2**-23),
        ([1, 3 * 2**-24, -(2**-100)], 1 + 2**-23),
        ([2**100, 1, -(2**100)], 1),
    ],
)
def test_the_hosts_ideal_sum_is_rounded_once(terms, expected):
    values = np.float32(terms)[None, :, None]
    zeros = np.zeros(values.shape, np.int32)
    a, b = (Piece(x, zeros, zeros) for x in (values, np.ones_like(values)))
    assert host.ideal(a, b).item() == expected


def two_layers(recipe):
    """The second layer's inputs have an outlier in each block, so it suffers more."""
    rngs = nnx.Rngs(0)
    first, second = (nnx.Linear(64, 64, use_bias=False, rngs=rngs) for _ in range(2))
    first.kernel[...] *= np.where(np.arange(64) % 32, 1, 100).astype("f")[None]
    second.kernel[...] *= (np.arange(64) % 32 > 0).astype("f")[:, None]
    model = nnx.Sequential(first, second)
    mxnn.convert(model, recipe, rngs=rngs)
    return model


def energy(y):
    return (y * y).sum() / 2


def test_layer_errors_are_those_of_the_tensors_in_an_unquantised_pass():
    model, x = two_layers(mx.recipes.ocp("mxfp4")), normal(32, 64)
    table = analysis.layer_errors(model, x, loss=energy)
    rows = {(row.layer, row.tensor): row for row in table}
    assert len(rows) == 8 and "flushed to 0" in str(table)
    w, v = (np.asarray(layer.kernel[...]) for layer in model.layers)
    for name, tensor in (("inputs", x @ w), ("weights", v.T), ("gradient", x @ w @ v)):
        found, expected = rows["layers.1", name], analysis.quantization_error(tensor, "mxfp4")
        assert (found.sqnr_db, found.clipped, found.flushed) == pytest.approx(
            (expected.sqnr_db, expected.clipped, expected.flushed), rel=1e-4
        )
    noise = energy(model.layers[0](x) - x @ w)
    assert rows["layers.0", "outputs"].sqnr_db == pytest.approx(
        10 * np.log10(float(energy(x @ w) / noise)), rel=1e-4
    )
    assert rows["layers.1", "inputs"].flushed > 0.8 > 0.2 > rows["layers.0", "inputs"].flushed


def test_sensitivity_ranks_the_worst_layer_first():
    model, x = two_layers(mx.recipes.ocp("mxfp4")), normal(32, 64)
    worst, best = analysis.sensitivity(model, x)
    w, v = (np.asarray(layer.kernel[...]) for layer in model.layers)
    exact, alone = x @ w @ v, model.layers[0](x) @ v
    assert (worst.layer, best.layer, best.loss_increase) == ("layers.1", "layers.0", None)
    assert best.output_error == pytest.approx(
        float(energy(alone - exact) / energy(exact)) ** 0.5, 1e-4
    )
    by_loss = analysis.sensitivity(model, x, loss=lambda y: energy(y - exact))
    assert by_loss[1].loss_increase == pytest.approx(float(energy(alone - exact)), rel=1e-3)


def test_gradient_errors_tell_bias_from_variance():
    def measure(recipe):
        model = mxnn.Linear(256, 256, use_bias=False, recipe=recipe, rngs=nnx.Rngs(0))
        table = analysis.gradient_errors(model, normal(256, 256), loss=lambda y: (y * dy).sum())
        assert [row.parameter for row in table] == ["all", "kernel"]
        return table[0]

    dy = normal(256, 256, seed=1)
    unbiased, fixed = measure(mx.recipes.mxfp4_tseng()), measure(mx.recipes.ocp("mxfp4"))
    # Each operand adds its published relative error, 0.028.
    assert unbiased.variance == pytest.approx(0.057, rel=0.06) and unbiased.bias < 0.02
    assert unbiased.cosine == pytest.approx(1.057**-0.5, abs=0.003)
    assert (fixed.variance, fixed.bias) == (0, pytest.approx(0.163, rel=0.06))


@pytest.fixture
def quick_to_compile():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("standard_promotion", "quick_to_compile")
def test_diagnostics_on_scanned_layers_with_attention():
    class Scanned(nnx.Module):
        def __init__(self):
            self.blocks = stacked(lambda r: nnx.MultiHeadAttention(2, 32, decode=False, rngs=r), 2)

        def __call__(self, x):
            return nnx.scan(nnx.remat(lambda x, b: x + b(x)), out_axes=nnx.Carry)(x, self.blocks)

    model, x = Scanned(), normal(2, 16, 32)
    mxnn.convert(model, mx.recipes.quartet(), attention=True, rngs=nnx.Rngs(0))
    before = nnx.to_pure_dict(nnx.state(model, nnx.RngCount))
    assert len(analysis.layer_errors(model, x, loss=energy)) == 4 * 4
    assert all(row.output_error > 0 for row in analysis.sensitivity(model, x))
    overall = analysis.gradient_errors(model, x, loss=energy, draws=4)[0]
    assert overall.variance > 0 and 0.3 < overall.cosine < 1
    assert_same_bits(nnx.to_pure_dict(nnx.state(model, nnx.RngCount)), before)


@pytest.mark.parametrize(
    ("device", "format"),
    [
        quick_if(True, "gfx950", "mxfp8"),
        quick_if(False, "gfx1250", "mxfp8_e5m2"),
        quick_if(False, "gfx942", "fp8_e4m3fnuz"),
        quick_if(False, "blackwell", "mxfp4"),
        quick_if(False, "ada", "fp8_e4m3"),
    ],
)
def test_the_stages_of_a_dot_product_add_up_to_the_devices_result(device, format):
    a, b = (
        dataclasses.replace(mx.quantize(t, format, axis), tensor_scale=None)
        for t, axis in ((normal(1, 40) ** 3, 1), (normal(40, 1) ** 3, 0))
    )
    stages = analysis.dot_stages(a, b, 0.1, hardware=device)
    assert stages[-1].kept == mx.scaled_matmul(a, b, 0.1, hardware=device).item()
    exact = (np.asarray(mx.dequantize(a), float) * np.asarray(mx.dequantize(b)).T).ravel()
    products = {int(s.term[8:]): s.exact for s in stages if s.term.startswith("product")}
    assert products == {k: value for k, value in enumerate(exact) if value}
    lost = math.fsum(stage.exact - stage.kept for stage in stages)
    assert math.fsum([*exact, float(np.float32(0.1)), -lost]) == stages[-1].kept
    with pytest.raises(ValueError, match="one row and one column"):
        analysis.dot_stages(mx.quantize(normal(2, 40), format), b, hardware=device)


def test_rounding_noise():
    x, y = [[1.5, -1.5], [1.5, -1.5]], [[2, -2], [1, -1]]
    [row] = analysis.rounding_noise(x, {"together": y})
    assert dataclasses.astuple(row) == ("together", 0, pytest.approx(1), 0, 0.5)


def test_format_errors_print_as_a_plain_table(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # As in a notebook.
    [row] = table = analysis.format_errors(
        np.float32([7, 0.1, 2, 3]), [mx.Quantizer("mxfp4", "even")]
    )
    assert (row.clipped, row.flushed) == (0, 0.25)
    assert (
        repr(table).startswith("| quantiser ")
        and "| mxfp4 (even) |" in repr(table)
        and "25.00%" in repr(table)
    )
