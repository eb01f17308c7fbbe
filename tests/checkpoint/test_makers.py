"""Agreement with the layouts' own makers. Each test skips without that package."""

import ml_dtypes
import numpy as np
import pytest

import mxjax as mx
from mxjax import checkpoint
from tests.checkpoint import fixtures
from tests.support import assert_same_bits, normal

torch = pytest.importorskip("torch", reason="needs the optional extra: pip install '.[peers]'")
pytestmark = pytest.mark.exhaustive

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
FORMATS = ["nvfp4", "mxfp4", "mxfp8", "mxfp6_e2m3"]
W = torch.from_numpy(normal(6, 96))


def in_transformers(folder):
    transformers = pytest.importorskip("transformers")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = torch.tensor([tokenizer.encode("One, two, three, four, five, six,")])
    with torch.no_grad():
        assert tokenizer.decode(model(tokens).logits[0, -1].argmax()) == " seven"
    return model.state_dict()  # The first call has had compressed-tensors decode the weights.


def assert_same_weights(folder, format):
    theirs, count = in_transformers(folder), 0
    for name, x in checkpoint.load(folder).items():
        if isinstance(x, mx.MXArray):
            ours, count = np.asarray(mx.dequantize(x)), count + 1
            found = theirs[name].float().numpy()
            # The package gives bfloat16, which holds every MX value. NVFP4's are rounded to it, and
            # a tie goes by the last float32 bits, in which its division differs from our product.
            ends = [ours * np.float32(1 + e * (format == "nvfp4")) for e in (-(2**-22), 2**-22)]
            low, high = (end.astype(ml_dtypes.bfloat16).astype(np.float32) for end in ends)
            assert ((found == low) | (found == high)).all()
            assert format == "nvfp4" or (found == ours).all()
    assert count == 210


@pytest.mark.parametrize("format", FORMATS)
def test_compressed_tensors_reads_ours(format):
    pytest.importorskip("compressed_tensors")
    checkpoint.convert(SMOLLM2, "out", format)
    assert_same_weights("out", format)


@pytest.mark.parametrize("format", FORMATS)
def test_we_read_compressed_tensors(format, tmp_path):
    pytest.importorskip("compressed_tensors")
    from experiments.benchmark.compressing import convert

    convert(checkpoint.load(SMOLLM2).path, tmp_path / "out", format)
    assert_same_weights("out", format)


def decoded(tensors, config, name="proj.weight"):
    from safetensors.torch import save_file

    folder = fixtures.write({}, config)
    save_file(tensors, f"{folder}/model.safetensors")
    return np.asarray(mx.dequantize(checkpoint.load(folder)[name]))


def test_gpt_oss_as_transformers_decodes_it():
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    codes, scales = fixtures.random_codes("mxfp4", (3, 5, 64))
    blocks = torch.from_numpy(fixtures.packed(codes, 4).reshape(3, 5, 2, 16))
    tensors = {"up_blocks": blocks, "up_scales": torch.from_numpy(scales)}
    theirs = mxfp4.convert_moe_packed_tensors(*tensors.values(), dtype=torch.float32)
    assert_same_bits(decoded(tensors, {"quant_method": "mxfp4"}, "up").mT, theirs.numpy())


def test_modelopt():
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    q, scales, top = qtensor.NVFP4QTensor.quantize(W, 16)
    tensors = {"proj.weight": q._quantized_data, "proj.weight_scale": scales}
    theirs = q.dequantize(scale=scales, double_scale=top, block_sizes={-1: 16})
    ours = decoded(tensors | {"proj.weight_scale_2": top}, fixtures.modelopt("NVFP4"))
    np.testing.assert_array_max_ulp(ours, theirs.numpy(), 1)  # It rounds twice.
    q, scales = qtensor.MXFP8QTensor.quantize(W)
    tensors = {"proj.weight": q._quantized_data, "proj.weight_scale": scales}
    theirs = q.dequantize(scale=scales)
    assert_same_bits(decoded(tensors, fixtures.modelopt("MXFP8")), theirs.numpy())


@pytest.mark.parametrize("name", ["fp4", "fp6_e2m3", "fp6_e3m2"])
def test_quark(name):
    pack = pytest.importorskip("quark.torch.utils.pack")
    q = mx.quantize(W.numpy(), f"mx{name}")
    elements = torch.from_numpy(q.to_ml_dtypes()[0].astype(np.float32))
    tensors = {
        "proj.weight": pack.create_pack_method("per_group", name).pack(elements, True),
        "proj.weight_scale": torch.from_numpy(np.array(q.scales)),
    }
    assert_same_bits(decoded(tensors, fixtures.quark(name)), mx.dequantize(q))
