"""Calibrated folders of models that transformers built, run there."""

from pathlib import Path

import numpy as np
import pytest

import mxjax as mx
from mxjax import checkpoint, models, ptq
from mxjax.ptq.rotating import write_rotated
from tests.ptq.support import CALIBRATION, HELD_OUT

torch = pytest.importorskip("torch", reason="needs the optional extra: pip install '.[peers]'")
tiny = pytest.importorskip("tests.checkpoint.tiny")
decoding = pytest.importorskip("tests.checkpoint.decoding")
pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("standard_promotion")]


def logits(name, folder):
    model, problems = tiny.auto_class(name).from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    with torch.no_grad():
        return model(torch.tensor(HELD_OUT)).logits.float().numpy()


def error(name, folder):
    return np.square(logits(name, folder) - logits(name, "source")).sum()


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("qwen2", "nvfp4", {}),
        ("qwen2", ["nvfp4", "mxfp8"], {"bits": 6}),
        ("gpt_neox", "nvfp4", {}),
        ("mixtral", "mxfp4", {}),
        ("gpt_oss", "mxfp4", {}),
    ],
    ids=str,
)
def test_it_runs_as_decoded_and_beats_rounding(name, format, options):
    tiny.save(name, "source")
    assert ptq.convert("source", "out", format, CALIBRATION, **options).portable
    decoding.write_decoded("source", "out", "decoded")
    np.testing.assert_array_equal(logits(name, "out"), logits(name, "decoded"))
    checkpoint.convert("source", "plain", format[0] if options else format)
    assert error(name, "out") < 0.8 * error(name, "plain")


@pytest.mark.parametrize(("name", "tied"), [("llama", True), ("qwen2", False), ("qwen3", True)])
def test_rotating_keeps_the_predictions(name, tied):
    tiny.save(
        name,
        "plain",
        None,
        torch.float32,
        tie_word_embeddings=tied,
        attention_bias=True,
        mlp_bias=name == "llama",
    )
    model = tiny.auto_class(name).from_pretrained("plain")
    for parameter in model.parameters():  # Norms start as ones, and biases as zeros.
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained("source")
    write_rotated(models.stream("source"), Path("out"))
    np.testing.assert_allclose(logits(name, "out"), logits(name, "source"), atol=1e-4)
    assert (checkpoint.load("out")["model.norm.weight"] == 1).all()


def test_a_rotated_model_is_calibrated():
    tiny.save("qwen2", "source", tie_word_embeddings=True)
    report = ptq.convert("source", "out", "nvfp4", CALIBRATION, rotate=True)
    assert report.portable and "weights of its own" in str(report)
    checkpoint.convert("source", "plain", "nvfp4")
    assert error("qwen2", "out") < 0.8 * error("qwen2", "plain")
    tiny.save("gpt_neox", "other")
    with pytest.raises(ValueError, match="RMS norms"):
        ptq.convert("other", "more", "nvfp4", CALIBRATION, rotate=True)


def test_it_takes_the_static_scales():
    tiny.save("qwen2", "source")
    ptq.convert("source", "out", "nvfp4", CALIBRATION, activations=True)
    ptq.convert("source", "weights", "nvfp4", CALIBRATION)
    assert error("qwen2", "weights") < error("qwen2", "out") < 6 * error("qwen2", "weights")


@pytest.mark.parametrize("target", ["vllm", "mxjax"])
def test_stacked_experts_that_see_no_token(target):
    tiny.save("qwen3_moe", "apart")
    model = tiny.auto_class("qwen3_moe").from_pretrained("apart")
    model.save_pretrained("source", save_original_format=False)
    stack = "model.layers.0.mlp.experts.gate_up_proj"
    assert stack in checkpoint.load("source")
    served = target == "vllm"
    report = ptq.convert("source", "out", "nvfp4", [[5]], activations=served, target=target)
    assert "experts.gate_up_proj[" in str(report) and "saw no token" in str(report)
    saved = checkpoint.load("out")
    assert sum(".experts." in name and "input_global" in name for name in saved) == 24 * served
    ours, original = (models.load(x).layers[0].mlp.experts for x in ("out", "source"))
    for name in ("gate_proj", "up_proj", "down_proj"):
        found, expected = (getattr(x, name).kernel[...] for x in (ours, original))
        assert np.linalg.norm(mx.dequantize(found) - expected) < 0.15 * np.linalg.norm(expected)


def test_weights_that_are_stored_inputs_first():
    tiny.save("gpt2", "source")
    ptq.convert("source", "out", "nvfp4", CALIBRATION)
    original = models.load("source")
    ours, plain = models.load("out"), models.load("source", weights="nvfp4")
    ours, plain = (models.evaluate(x, HELD_OUT, reference=original).kl for x in (ours, plain))
    assert ours < 0.6 * plain
