"""`mxjax convert --calibrate`, and mixed precision."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import mxjax as mx
from mxjax import checkpoint, models, ptq
from mxjax.cli import app
from tests.ptq.support import CALIBRATION, write_llama
from tests.support import assert_same_bits

pytestmark = pytest.mark.usefixtures("standard_promotion")

TEXT = "--calibrate text.txt --windows 8 --length 32"


def convert(options, destination="out", status=0):
    arguments = ["convert", "model", destination, *options.split()]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.exhaustive
def test_w4a4_is_one_command():
    tensors = write_llama()
    text = convert(f"--format nvfp4 --activations nvfp4 {TEXT} --exclude layers.1.mlp")
    assert "Quantised 11 weights to nvfp4" in text and "Calibrated on 256 tokens" in text
    saved, first = checkpoint.load("out"), "model.layers.0.self_attn"
    for name in tensors.keys() - saved.quantised:
        assert_same_bits(saved[name], tensors[name])
    assert len({float(saved[f"{first}.{x}_proj.weight"].tensor_scale) for x in "qkv"}) == 1
    x = tensors["model.embed_tokens.weight"][CALIBRATION]
    x = x / np.sqrt((x * x).mean(-1, keepdims=True))
    largest = abs(x * tensors["model.layers.0.input_layernorm.weight"]).max()
    for name in "qkv":
        scale = saved[f"{first}.{name}_proj.input_global_scale"]
        assert scale == pytest.approx([2688 / largest], rel=2**-8)

    Path("text.txt").write_bytes(
        Path("text.txt").read_text().replace("\n", "\r\n").encode("utf-16")
    )
    convert(f"--format nvfp4 --activations same {TEXT} --exclude layers.1.mlp", "again")
    assert_same_bits(dict(checkpoint.load("again")), dict(saved))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format mxfp4 --rotate", "need a text"),
        ("--format nvfp4 --windows 8", "need a text"),
        ("--format nvfp4 --format mxfp8 --bits 5", "need a text"),
        ("--format nvfp4 --activations nvfp4", "--calibrate"),
        ("--format nvfp4 --calibrate text.txt", "too short"),
        ("--format nvfp4 --calibrate absent.txt", "absent.txt"),
        (f"--format nvfp4 --format mxfp8 {TEXT}", "budget of bits"),
        (f"--format nvfp4 --bits 5 {TEXT}", "budget of bits"),
        (f"--format nvfp4 --format mxfp8 --bits 4 {TEXT}", "at least 4.5"),
        (f"--format nvfp4 --scale-rule ms_eden {TEXT}", "takes no key"),
        (f"--format nvfp4 --include embed_tokens --for transformers {TEXT}", "none of them"),
        (f"--format nvfp4 --exclude q_proj {TEXT}", "need one format"),
        (f"--format nvfp4 --activations mxfp8 {TEXT}", "has no kernel"),
    ],
)
def test_refusals(options, message):
    write_llama()
    text = convert(options, status=1)
    assert message in text and text.count("\n") == 1 and not Path("out").exists()


def test_rotating_never_replaces_the_source():
    write_llama()
    assert "replace the source" in convert(
        f"--format mxfp4 --rotate --overwrite {TEXT}", "model", 1
    )


@pytest.mark.exhaustive
def test_weights_that_are_not_finite_are_named():
    tensors = write_llama()
    tensors["model.layers.1.mlp.down_proj.weight"][0, 0] = np.nan
    save_file(tensors, "model/model.safetensors")
    text = convert(f"--format nvfp4 {TEXT}", status=1)
    assert "layers.1.mlp.down_proj" in text and "NaN" in text and not Path("out").exists()


@pytest.mark.parametrize("seed", range(5))
def test_no_choice_within_the_budget_is_better(seed):
    rng = np.random.default_rng(seed)
    quantizers = tuple(map(mx.Quantizer, ["mxfp4", "nvfp4", "mxfp8"]))
    widths, bits = np.array([4.25, 4.5, 8.25]), rng.uniform(4.25, 8.25)
    sizes, costs = rng.integers(1, 9, 6) * 4096, rng.lognormal(-9, 1, (6, 3)) / widths**4
    chosen = ptq.Sensitivity(quantizers, [(x,) for x in "abcdef"], sizes, costs).choose(bits)
    every = map(list, itertools.product(range(3), repeat=6))
    within = [picks for picks in every if widths[picks] @ sizes <= bits * sizes.sum()]
    best = min(within, key=lambda picks: costs[range(6), picks].sum())
    assert list(map(quantizers.index, chosen.values())) == best


@pytest.mark.exhaustive
def test_sensitivity_predicts_the_divergence():
    write_llama()
    tokens = np.random.default_rng(1).integers(3, 20, (128, 32))
    model, rule = models.load("model"), mx.Quantizer("nvfp4", "search")
    found = ptq.sensitivity(model, ["nvfp4", "mxfp8"], tokens)
    assert len(found.groups) == 8 and (found.kl[:, 1] < found.kl[:, 0] / 4).all()
    assert "layers.1.mlp.down_proj" in repr(found)
    for paths, (predicted, _) in zip(found.groups, found.kl, strict=True):
        changed = models.load("model")
        for _, index, path in (path.split(".", 2) for path in paths):
            kernel = changed.layers[int(index)].linear(path).kernel
            kernel[...] = mx.fake_quantize(kernel[...], rule, 0)
        measured = models.evaluate(changed, tokens, reference=model).kl
        assert predicted == pytest.approx(measured, rel=0.4), paths


@pytest.mark.exhaustive
def test_mixed_precision_keeps_its_budget():
    write_llama()
    assert "%) and " in convert(f"--format nvfp4 --format mxfp8 --bits 6 {TEXT}")
    saved = checkpoint.load("out")
    weights = [saved[name] for name in saved.quantised]
    assert (
        5.4
        < sum(x.format.bits_per_value * x.size for x in weights) / sum(x.size for x in weights)
        <= 6
    )
