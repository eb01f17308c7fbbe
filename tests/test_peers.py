"""Agreement with other libraries, on the inputs that they get right."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

import mxjax as mx
from tests import reference
from tests.hardware.cases import STYLES, random_case, scaled, unscaled
from tests.support import MX, assert_same_bits, normal

NEEDS_PEERS = "needs the optional extra: pip install '.[peers]'"


def spread(rows):
    """Blocks of many sizes, half of them with the ties that bfloat16 brings."""
    x = normal(rows, 32) * 2.0 ** np.random.default_rng(0).integers(-60, 60, (rows, 1))
    x[::2] = x[::2].astype(ml_dtypes.bfloat16)
    return x.astype(np.float32)


@pytest.mark.parametrize(
    ("rounding", "mode"),
    [("nearest_even", "TiesToEven"), ("nearest_away", "TiesToAway"), ("truncate", "TowardZero")],
)
@pytest.mark.parametrize("format", MX)
def test_gfloat(format, rounding, mode):
    info = getattr(gfloat.formats, f"format_info_{format.replace('mxfp4', 'mxfp4_e2m1')}")
    x = np.vstack([spread(60), normal(4, 32) * np.float32(2**-130)])
    if format == "mxint8":  # gfloat's range is asymmetric: it uses -128.
        x = np.abs(x)
    q = mx.quantize(x, mx.Quantizer(format, rounding=rounding))
    for block, scale, codes in zip(
        x.astype(float), q.scales.tolist(), q.codes.tolist(), strict=True
    ):
        unit = gfloat.compute_scale_amax(info.etype.emax, block)
        theirs = gfloat.encode_block(info, unit, block / unit, gfloat.RoundMode[mode])
        assert list(theirs) == scale + codes


@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize("format", MX[:5])
def test_torchao(format, rule):
    torch = pytest.importorskip("torch", reason=NEEDS_PEERS)
    from torchao.prototype.mx_formats import mx_tensor

    elements = [torch.float8_e4m3fn, torch.float8_e5m2, "fp6_e2m3", "fp6_e3m2"]
    element = [*elements, torch.float4_e2m1fn_x2][MX.index(format)]
    x, mode = spread(4096), mx_tensor.ScaleCalculationMode(rule)
    scales, data = mx_tensor.to_mx(torch.from_numpy(x), element, 32, mode)
    q = mx.quantize(x, mx.Quantizer(format, rule))
    assert_same_bits(q.scales, scales.view(torch.uint8).numpy())
    ours = q.codes if "fp6" in format else np.asarray(q.data).view(np.uint8)
    assert_same_bits(ours, data.view(torch.uint8).numpy())


def test_torchao_nvfp4():
    torch = pytest.importorskip("torch", reason=NEEDS_PEERS)
    from torchao.prototype.mx_formats import nvfp4_tensor

    x = normal(256, 256)
    g = nvfp4_tensor.per_tensor_amax_to_scale(torch.from_numpy(x).abs().max())
    scales, data = nvfp4_tensor.nvfp4_quantize(torch.from_numpy(x), 16, g)
    q = mx.quantize(x, "nvfp4")
    found = q.tensor_scale, q.scales, np.asarray(q.data).view(np.uint8)
    assert_same_bits(found, (g.numpy(), scales.view(torch.uint8).numpy(), data.numpy()))


NVFP4 = scaled("e2m1", 16, "e4m3")


@pytest.mark.parametrize(
    ("device", "a", "b", "instruction"),
    [
        ("ada", unscaled("e4m3"), unscaled("e5m2"), "m16n8k32.f32.e4m3.e5m2.f32"),
        ("hopper", unscaled("e5m2"), unscaled("e4m3"), "m64n8k32.f32.e5m2.e4m3"),
        ("gfx942", unscaled("e4m3fnuz"), unscaled("e5m2fnuz"), "f32_16x16x32_fp8_bf8"),
        (
            "blackwell",
            scaled("e5m2"),
            scaled("e2m3"),
            "k32.kind::mxf8f6f4.block32.f32.e5m2.e2m3.ue8m0",
        ),
        ("blackwell", scaled("e2m1"), scaled("e2m1"), "k64.kind::mxf4.block32.f32.e2m1.e2m1.ue8m0"),
        ("blackwell", NVFP4, NVFP4, "k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.ue4m3"),
    ],
    ids=str,
)
def test_mmasim(device, a, b, instruction):
    pytest.importorskip("mmasim", reason=NEEDS_PEERS)
    import torch

    from tests.hardware.mmasim import elements, unit_of

    unit = unit_of(device, instruction)
    rng = np.random.default_rng(0)
    for style in STYLES:
        case = random_case(rng, a, b, style, (24, 192, 16))
        d, finite = torch.from_numpy(case.c), np.ones(case.c.shape, bool)
        for k in range(0, 192, unit.k):
            finite &= np.isfinite(d.numpy())
            x = elements(case.a[0][:, k : k + unit.k], a, unit.a_type)
            w = elements(case.b[0][:, k : k + unit.k], b, unit.b_type)
            scales = []
            if block := a[1]:
                pieces = (s[:, k // block : (k + unit.k) // block] for _, s in (case.a, case.b))
                s, t = (torch.from_numpy(s.copy()).view(unit.s_type) for s in pieces)
                scales = [s, t.T]
            d = unit(x, w.T, d, *scales)
        found, expected = (
            np.asarray(mx.scaled_matmul(*case.arguments(), hardware=device)),
            d.numpy(),
        )
        if device == "gfx942":
            # MMA-Sim writes another NaN than an MI300X, and can lose a non-finite accumulator.
            values = [reference.exact_values(*x, spec) for x, spec in ((case.a, a), (case.b, b))]
            sound = finite & np.isfinite(values[0] @ values[1].T)
            assert not np.isfinite(found[~sound]).any()
            found, expected = found[sound], expected[sound]
        assert_same_bits(found, expected)


def test_torchao_nf4():
    torch = pytest.importorskip("torch", reason=NEEDS_PEERS)
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    x, grid = normal(1024, 256), mx.Format("nf4").element.grid
    ties = ((grid[1:] + grid[:-1]) / 2).view(np.int32)[:, None] + np.int32([-1, 0, 1])
    x[0, :64] = np.pad([1, *ties.view(np.float32).ravel()], (0, 18))
    theirs, ours = to_nf4(torch.from_numpy(x), 64, 256), mx.quantize(x, "nf4")
    packed = theirs.quantized_data.numpy()
    assert_same_bits(ours.codes.ravel(), np.stack([packed >> 4, packed & 15], -1).ravel())
    assert_same_bits(grid, theirs.nf4.numpy())
    assert_same_bits(ours.scale_values, abs(x).reshape(1024, 4, 64).max(-1))


def test_gfloat_ties_without_a_mantissa():
    info = gfloat.FormatInfo(
        "e3m0", 4, 1, bias=3, is_signed=True, domain=gfloat.Domain.Finite, has_nz=True,
        num_high_nans=0, has_subnormals=True, is_twos_complement=False,
    )  # fmt: skip
    x = np.float32([0.125, 0.375, 0.75, 1.5, 3, -6, 12])
    found = mx.fake_quantize(x, mx.Quantizer(mx.Format(mx.Element(3, 0)), "unit"))
    assert found.tolist() == [gfloat.round_float(info, value) for value in x.tolist()]
    assert found[2] == 0.5
