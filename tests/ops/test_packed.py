"""Bytes as kernels hold them, and PyTorch's tensors."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import mxjax as mx
from mxjax.isa import shuffles
from tests.support import MATMUL, assert_same_bits, normal, quick_if

NEEDS_PEERS = "needs the optional extra: pip install '.[peers]'"


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason=NEEDS_PEERS)


def bit_string(codes, bits, axis):
    digits = np.unpackbits(np.moveaxis(codes, axis, -1)[..., None], -1, bits, "little")
    joined = digits.reshape(*digits.shape[:-2], -1)
    return np.moveaxis(np.packbits(joined, -1, "little"), -1, axis)


@pytest.mark.parametrize(
    ("format", "axis", "length"),
    [
        quick_if(
            (format, axis, length) in [("mxfp4", -2, 37), ("mxfp6_e2m3", -1, 64)],
            format,
            axis,
            length,
        )
        for format in ("mxfp4", "mxfp6_e2m3", "mxfp8_e5m2")
        for axis in (-1, -2)
        for length in (64, 37)
    ],
)
def test_bytes_are_one_bit_string(format, axis, length):
    rng, bits = np.random.default_rng(0), mx.Quantizer(format).format.element.bits
    codes, scales = (
        np.moveaxis(rng.integers(0, top, (2, 3, n), np.uint8), -1, axis)
        for top, n in [(2**bits, length), (255, 2)]
    )
    data, expected = (
        bit_string(codes, bits, axis),
        mx.MXArray.from_codes(codes, scales, format, axis),
    )

    def read(data):
        return mx.MXArray.from_packed(data, scales, format, axis, length=length)

    assert_same_bits((read(data), jax.jit(read)(data)), (expected, expected))
    found = jax.jit(mx.MXArray.to_packed)(expected)
    assert_same_bits(np.asarray(found.data).view(np.uint8), data)
    assert_same_bits(found.scales, scales.view(ml_dtypes.float8_e8m0fnu))


def test_words_of_bytes_and_later_changes():
    data, scales = np.arange(128, dtype=np.uint8).reshape(2, 64), np.full((2, 4), 127, np.uint8)
    expected = mx.MXArray.from_packed(data.copy(), scales.copy(), "mxfp4")
    found = mx.MXArray.from_packed(data.view(np.int32), scales.view(np.int32), "mxfp4")
    data[...] = scales[...] = 0
    assert_same_bits(found, expected)


def nvidia_offset(r, c, columns):
    return ((r // 128) * (columns // 4) + c // 4) * 512 + 16 * (r % 32) + 4 * (r // 32 % 4) + c % 4


def amd_offset(r, c, columns):
    within = 64 * (c % 4) + 4 * (r % 16) + 2 * (c // 4 % 2) + r // 16 % 2
    return ((r // 32) * (columns // 8) + c // 8) * 256 + within


@pytest.mark.parametrize(
    ("shuffle", "offset", "shape"),
    [
        ("torchao", nvidia_offset, (2048,)),
        quick_if(False, "vllm", nvidia_offset, (256, 8)),
        quick_if(False, "triton", nvidia_offset, (1, 2, 2, 2, 256)),
        ("aiter", amd_offset, (5, 256)),
        quick_if(False, "aiter_asm", amd_offset, (256, 8)),
        quick_if(False, shuffles.gfx950_scale_16x16, amd_offset, (160, 8)),
    ],
)
def test_shuffled_scales_have_each_librarys_shape(shuffle, offset, shape):
    scales = np.random.default_rng(0).integers(1, 255, (130, 5), np.uint8)
    q = mx.MXArray.from_packed(np.zeros((130, 80), np.uint8), scales, "mxfp4")
    expected = np.zeros(shape, np.uint8)
    expected.flat[offset(*np.indices(scales.shape), 8)] = scales
    for x, axis in (q, -1), (q.mT, -2):
        data, stored, _ = x.to_packed(shuffle)
        assert_same_bits(np.asarray(stored).view(np.uint8), expected)
        assert_same_bits(mx.MXArray.from_packed(data, stored, "mxfp4", axis, shuffle=shuffle), x)


def test_unshuffling_never_guesses_the_shape():
    order, scales = shuffles.gfx950_scale_16x16, np.arange(1024 * 8, dtype=np.int32).reshape(-1, 8)
    folded = order.shuffle(scales).reshape(32, 256)
    assert_same_bits(order.unshuffle(folded, (1024, 8)), scales)
    with pytest.raises(ValueError, match=r"\(1024, 8\).*unshuffle\(stored, shape\)"):
        order.unshuffle(folded)
    with pytest.raises(ValueError, match="holds no matrix"):
        order.unshuffle(folded, (32, 8))


@pytest.mark.parametrize("format", ["nvfp4", quick_if(False, "mxfp4")])
def test_padded_scales_change_no_value(format):
    q = mx.quantize(normal(4, 64), format)
    scales = shuffles.blocked_128x4.pad(q.to_packed().scales)
    data = np.zeros((128, 2 * q.format.block), np.uint8)
    data[:4, :32] = q.to_packed().data
    values = np.asarray(
        mx.dequantize(mx.MXArray.from_packed(data, scales, format, -1, q.tensor_scale))
    )
    assert_same_bits(values[:4, :64], mx.dequantize(q))
    assert np.count_nonzero(values) == np.count_nonzero(values[:4, :64])


BYTES, SCALES = np.zeros((4, 32), np.uint8), np.zeros((4, 2), np.uint8)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((normal(4, 32), SCALES, "mxfp4"), {}, "For values, use quantize"),
        ((BYTES.view(ml_dtypes.float8_e5m2), SCALES, "mxfp8"), {}, "must be float8_e4m3fn"),
        ((BYTES, SCALES.view(ml_dtypes.float8_e4m3fn), "mxfp4"), {}, "must be float8_e8m0fnu"),
        ((BYTES, SCALES, "nvfp4"), {}, r"scales of shape \(4, 4\)"),
        ((BYTES, SCALES, "mxfp4"), {"shuffle": "torchao"}, "512 entries; got 8"),
        ((BYTES, SCALES, "mxfp4"), {"shuffle": "cutlass"}, "Choose from: torchao"),
        ((BYTES, None, "fp8_e4m3"), {"shuffle": "vllm"}, "no block scales"),
        ((BYTES, SCALES, "mxfp4"), {"length": 65}, "holds 64 elements"),
    ],
)
def test_bytes_that_do_not_fit(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mx.MXArray.from_packed(*arguments, **options)


@pytest.mark.exhaustive
def test_torchao_and_mxjax_read_each_others_nvfp4(torch):
    from torchao.prototype.mx_formats import nvfp4_tensor, utils

    x = torch.from_numpy(normal(128, 64)).bfloat16()
    g = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    theirs = nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=g, is_swizzled_scales=True)
    pairs = theirs.qdata.view(torch.float4_e2m1fn_x2)
    q = mx.MXArray.from_packed(pairs, theirs.scale, "nvfp4", -1, g.reshape(1), shuffle="torchao")
    np.testing.assert_allclose(mx.dequantize(q), theirs.dequantize(torch.float32), rtol=2e-7)
    data, scales, tensor_scale = q.to_packed("torchao", torch=True)
    assert (data.dtype, scales.dtype) == (pairs.dtype, torch.float8_e4m3fn)
    assert torch.equal(data.view(torch.uint8), theirs.qdata.view(torch.uint8))
    assert torch.equal(tensor_scale, g.reshape(1))
    blocked = utils.to_blocked(q.to_packed(torch=True).scales)
    assert torch.equal(scales.view(torch.uint8), blocked.view(torch.uint8))
    with pytest.raises(TypeError, match="NVFP4Tensor is no plain"):
        mx.quantize(theirs, "mxfp4")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "format", ["mxfp8", "fp8_e5m2", "bfloat16", mx.Format("e4m3", 128, "float32")]
)
def test_typed_tensors_come_back(torch, format):
    q = mx.quantize(normal(4, 64), format)
    data, scales, tensor_scale = q.to_packed(torch=True)
    assert data.is_floating_point() and data.shape == q.shape
    assert_same_bits(mx.MXArray.from_packed(data, scales, format, -1, tensor_scale), q)


@pytest.mark.exhaustive
def test_tensor_functions_take_pytorch_tensors(torch):
    x, c = normal(4, 64).astype(ml_dtypes.bfloat16), normal(4, 4).astype(ml_dtypes.bfloat16)
    recipe = mx.Recipe(mx.Matmul("mxfp4", "mxfp4"))

    def everything(x, c, g):
        q = mx.quantize(x, "mxfp4")
        return (
            mx.fake_quantize(x, "nvfp4", tensor_scale=g),
            mx.scaled_matmul(q, q.mT, c),
            mx.scaled_matmul(x, x.T),
            mx.dot_general(x, x.T, MATMUL, recipe=recipe),
            mx.einsum("mk,kn->mn", x, x.T, recipe=recipe),
        )

    strided = (
        torch.from_numpy(x.astype(np.float32).repeat(2, 1)).bfloat16().requires_grad_()[:, ::2]
    )
    found = everything(
        strided, torch.from_numpy(c.astype(np.float32)).bfloat16(), torch.tensor([0.01])
    )
    assert_same_bits(found, everything(jnp.asarray(x), c, 0.01))
    assert mx.quantize(torch.empty(0, 64), "mxfp4").shape == (0, 64)
    with pytest.raises(ValueError, match=r"on meta. Call \.cpu"):
        mx.quantize(torch.empty(4, 64, device="meta"), "mxfp4")
