"""Agreement with the layouts' own makers. Each test skips without that package."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mxjax as mx
from mxjax import checkpoint
from mxjax._src.sources import locate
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

    convert(locate(SMOLLM2, side_files=True), tmp_path / "out", format)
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


@pytest.mark.parametrize("scheme", ["NVFP4", "FP8", "MXFP8", "mixed"])
@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_modelopt_exports(family, scheme):
    """Each weight decodes to what ModelOpt's own quantiser gave the model."""
    mtq = pytest.importorskip("modelopt.torch.quantization")
    transformers = pytest.importorskip("transformers")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    sizes = {"hidden_size": 64, "intermediate_size": 96, "intermediate_size_mlp": 96}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    sizes |= {"num_hidden_layers": 1, "num_local_experts": 3, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=64, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.config.architectures = [type(model).__name__]
    original = {name: x.clone() for name, x in model.state_dict().items()}
    settings = getattr(mtq, f"{scheme.replace('mixed', 'NVFP4')}_DEFAULT_CFG")
    if scheme == "mixed":
        fp8 = {"quantizer_name": "*_attn.*_proj.*t_quantizer", "cfg": {"num_bits": (4, 3)}}
        settings = settings | {"quant_cfg": [*settings["quant_cfg"], fp8]}
    mtq.quantize(model, settings, lambda model: model(torch.arange(32)[None]))
    export_hf_checkpoint(model, export_dir="out")

    packed = {k: x for k, x in checkpoint.load("out").items() if isinstance(x, mx.MXArray)}
    assert sum(x.ndim == 3 for x in packed.values()) == 2
    assert len({x.format for x in packed.values()}) == 1 + (scheme == "mixed")
    for name, x in packed.items():
        w = original[name].transpose(x.axis, -1).contiguous()
        scale = None if x.tensor_scale is None else torch.tensor(float(x.tensor_scale))
        if x.format.name == "nvfp4":
            q, scales, _ = qtensor.NVFP4QTensor.quantize(w, 16, weights_scaling_factor_2=scale)
            theirs = q.dequantize(scale=scales, double_scale=scale, block_sizes={-1: 16})
        elif x.format.name == "fp8_e4m3":
            theirs = qtensor.FP8QTensor.quantize(w, scale)[0].dequantize(scale=scale)
        else:
            q, scales = qtensor.MXFP8QTensor.quantize(w)
            theirs = q.dequantize(scale=scales)
        ours = np.asarray(mx.dequantize(x))
        np.testing.assert_array_max_ulp(ours, theirs.transpose(x.axis, -1).numpy(), 2)
        assert np.linalg.norm(ours - original[name].numpy()) < 0.11 * np.linalg.norm(ours)


@pytest.mark.parametrize("rows", [128, 48])
def test_modelopt_swizzled_exports(rows):
    export = pytest.importorskip("modelopt.torch.export.unified_export_hf")
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    q, scales, top = NVFP4QTensor.quantize(torch.from_numpy(normal(rows, 64)), 16)
    tensors = {"weight": q._quantized_data, "weight_scale": scales, "weight_scale_2": top}
    config = fixtures.modelopt("NVFP4")
    assert decoded({f"proj.{k}": x for k, x in tensors.items()}, config).shape == (rows, 64)
    export._postprocess_safetensors(Path("model"), None, config, enable_swizzle_layout=True)
    with pytest.raises(ValueError, match="swizzled"):
        checkpoint.load("model")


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
