"""What makes a step fast on each platform, and that the bits are the same."""

import functools
import re

import jax
import numpy as np
import pytest

import mxjax as mx
from mxjax._src.matmul import ops
from mxjax._src.units import accumulate, matmul
from mxjax._src.units.devices import as_arithmetic
from mxjax._src.xla.primitive import wide_types
from tests import reference as formats
from tests.hardware.cases import STYLES, Case, random_case, scaled, unscaled
from tests.hardware.reference import parameters
from tests.support import assert_same_bits, quick_if


def traced(device, format, size=512):
    x = jax.ShapeDtypeStruct((size, size), np.float32)
    a, b = jax.eval_shape(lambda x: (mx.quantize(x, format), mx.quantize(x, format, 0)), x)
    return jax.jit(functools.partial(mx.scaled_matmul, hardware=device)).trace(a, b)


def trace_for_a_cpu(*shapes):
    def product(a, b):
        return ops.accumulated(*ops.checked_operands(a, b, None), as_arithmetic("hopper"), cpu=True)

    with wide_types():
        jax.eval_shape(product, *(jax.ShapeDtypeStruct(shape, np.float16) for shape in shapes))


def control_flow(device, format):
    text = traced(device, format).lower(lowering_platforms=("cuda",)).as_text()
    return text.count("stablehlo.while"), len(re.findall(r"stablehlo\.(case|if)", text))


@pytest.mark.parametrize(("device", "format"), [("gfx950", "mxfp8"), ("hopper", "tf32")])
def test_a_gpu_runs_one_loop_and_never_branches(device, format):
    assert control_flow(device, format) == (1, 0)


def test_a_cpu_looks_for_infinities_only_in_steps_that_may_have_some(monkeypatch):
    asked, reach = [], accumulate._reach
    monkeypatch.setattr(accumulate, "_reach", lambda *slabs: asked.append(1) or reach(*slabs))
    trace_for_a_cpu((8, 64), (64, 8))
    assert asked


def test_a_run_of_products_is_summed_without_a_reduction():
    text = traced("gfx1250", "mxfp8").lower(lowering_platforms=("cpu",)).as_text()
    assert "applies stablehlo.maximum" in text and "applies stablehlo.add" not in text


def test_only_large_products_of_coarse_elements_try_a_plain_matmul():
    for format, size, tries in [("mxfp4", 512, True), ("mxfp4", 128, False), ("mxfp8", 512, False)]:
        assert ("dot_general" in traced("gfx950", format, size).lower().as_text()) == tries


@pytest.mark.parametrize(
    ("a", "b", "tile"),
    [((100, 64), (64, 2), (1, 2, 100)), ((3, 5, 64), (64, 70), (1, 15, 70))],
    ids=["vectors run along the longer side", "a batch with one matrix is more rows"],
)
def test_the_shape_of_a_tile(monkeypatch, a, b, tile):
    tiles = []
    monkeypatch.setattr(matmul, "by_slices", lambda a, b, c, **_: tiles.append(c.shape) or c)
    trace_for_a_cpu(a, b)
    assert tiles == [tile]


@pytest.mark.parametrize("device", [quick_if(True, "blackwell"), quick_if(False, "gfx1250")])
def test_a_cpu_stores_no_products_and_nothing_wider_than_32_bits(device):
    text = traced(device, "mxfp8", 200).lower().compile().as_text()
    stored = re.findall(r"= [a-z]+(\d+)\[([\d,]*)200,200\]\S* fusion\(", text)
    assert stored and max(int(bits) for bits, _ in stored) == 32
    assert not any("16" in axes.split(",") for _, axes in stored)
    assert "reduce-window" not in text  # That is how XLA finds a long maximum, slowly.
    assert device != "blackwell" or text.count(" floor(") < 16  # Its products are nudged.


@pytest.mark.parametrize(
    ("device", "a", "b"),
    [
        quick_if(True, "gfx950", scaled("e5m2"), scaled("e4m3")),
        quick_if(False, "gfx950", unscaled("bfloat16"), unscaled("bfloat16")),
        quick_if(False, "gfx1250_f16", unscaled("e5m2"), unscaled("e4m3")),
        quick_if(False, "gfx950", scaled("e2m1"), scaled("e2m1")),
    ],
    ids=str,
)
def test_the_lowering_for_gpus_gives_the_same_bits(device, a, b):
    @jax.jit
    def for_gpus(*arguments):
        operands = ops.checked_operands(*arguments)
        with wide_types():
            return ops.accumulated(*operands, as_arithmetic(device), cpu=False)

    rng, times = np.random.default_rng(0), 64 if a == scaled("e2m1") else 1
    for style in STYLES:
        case = random_case(rng, a, b, style)
        found = np.asarray(for_gpus(*case.repeated(times).arguments()))
        assert_same_bits(found[:6, :5], case.expected(parameters(device, a, b)))


@pytest.mark.parametrize("device", ["gfx950", "blackwell"])
def test_every_product_is_cut_toward_zero_at_every_depth(device):
    """Two large products cancel and leave their exponent, so the result is the third one, cut."""
    spec = scaled("e4m3")
    codes = np.uint8([code for code in range(256) if code & 0x7F != 0x7F])
    values = np.array([formats.value(code, "e4m3") for code in codes])
    scales = np.full((len(codes), 1), 127, np.uint8)
    for large in (0x38, 0x58, 0x78):
        a, b = (
            np.stack(np.broadcast_arrays(np.uint8(large), np.uint8(large | sign), codes), 1)
            for sign in (0x80, 0)
        )
        case = Case((a, scales), spec, (b, scales), spec, np.float32(0))
        found = np.asarray(mx.scaled_matmul(*case.arguments(), hardware=device))
        top = formats.value(large, "e4m3")
        unit = top**2 * 2.0 ** -{"gfx950": 13, "blackwell": 25}[device]
        expected = np.trunc(np.outer(values, values) / unit) * unit + 0.0
        below = np.ix_(*[abs(values) < 2 * top] * 2)
        assert_same_bits(found[below], expected[below].astype(np.float32))
