"""`evaluate`, `read_tokens` and `mxjax eval`."""

import codecs
import itertools
import json
import math
import subprocess
import sys

import numpy as np
import pytest
from scipy import special, stats
from typer.testing import CliRunner

import mxjax as mx
from mxjax import checkpoint, models
from mxjax import nnx as mxnn
from mxjax.cli import app
from mxjax.models import scoring, sharding
from tests.models import folders
from tests.models.folders import LLAMA, TOKENS

TEXT = "Un café, s'il vous plaît.\nMerci !\n" * 3
SIZES = ("--windows", "4", "--length", "17")


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return tmp_path / "text.txt"


def run(*arguments):
    return CliRunner().invoke(app, ["eval", "--text", "text.txt", *SIZES, *map(str, arguments)])


def rows(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout, parse_constant=pytest.fail)["rows"]


def test_scores_are_their_definitions(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "LOGITS", 6)  # Parts that straddle windows, and wrap.
    model, other = models.load(llama), models.stream(folders.write(tmp_path / "other", seed=1))
    q, p = (special.log_softmax(np.float64(m(TOKENS[:, :-1])), -1) for m in (model, other))
    loss, base = (-np.take_along_axis(x, TOKENS[:, 1:, None], -1)[..., 0] for x in (q, p))
    kl = stats.entropy(np.exp(p), np.exp(q), axis=-1)
    score = vars(models.evaluate(model, TOKENS, reference=other))
    expected = {"bits_per_weight": 32, "tokens": 64, "perplexity": np.exp(loss.mean())}
    expected["perplexity_error"] = expected["perplexity"] * stats.sem(loss.mean(1))
    agree = q.argmax(-1) == p.argmax(-1)
    for name, x in {"kl": kl, "top1": agree, "loss_change": loss - base}.items():
        expected |= {name: x.mean(), f"{name}_error": stats.sem(x.mean(1))}
    assert score == pytest.approx(expected, rel=1e-4)


@pytest.mark.exhaustive
def test_no_token_sees_a_later_one_or_another_window(mixtral, monkeypatch):
    model = models.load(mixtral, activations="nvfp4")
    rng, expected = np.random.default_rng(0), scoring.Pass.of(model, TOKENS).by_token()[0]
    for window, start in zip(rng.integers(4, size=8), rng.integers(2, 16, 8), strict=True):
        tokens = rng.integers(0, 256, TOKENS.shape)
        tokens[window, :start] = TOKENS[window, :start]
        found = scoring.Pass.of(model, tokens).by_token()[0]
        np.testing.assert_array_equal(found[window, : start - 1], expected[window, : start - 1])
    monkeypatch.setattr(sharding, "CPU_BATCH", 2 * 17)
    found = scoring.Pass.of(model, TOKENS).by_token()[0]
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_a_recipe_that_shares_a_scale_between_tokens_is_refused(llama):
    mxnn.convert(model := models.load(llama), {"up_proj": mx.recipes.ocp("nvfp4")})
    with pytest.raises(ValueError, match=r"'layers.0.mlp.up_proj' shares.*per_token"):
        models.evaluate(model, TOKENS)
    folders.change_config(llama, tie_word_embeddings=True)
    folders.change_tensors(llama, {"lm_head.weight": None})
    tied = models.load(llama)
    mxnn.convert(tied, {"embed_tokens": mx.recipes.ocp("nvfp4")}, include="embed_tokens")
    with pytest.raises(ValueError, match=r"'lm_head' shares"):
        models.evaluate(tied, TOKENS)


@pytest.mark.parametrize(
    "tokens, message",
    [
        ([1, 2], "shape"),
        ([[0.5, 1]], "integers"),
        (np.zeros((0, 4), int), "shape"),
        ([[1, 256]], "tokens 0 to 255"),
        ([[-1, 2]], "tokens 0 to 255"),
        ([[1]], "predicts nothing"),
    ],
)
def test_tokens_that_do_not_suit(tokens, message, llama):
    with pytest.raises(ValueError, match=message):
        models.evaluate(models.stream(llama), tokens)


def test_windows_are_consecutive_and_have_no_special_token(llama, text):
    text.write_text("abcdefg" * 9000)  # Longer than the part that is tokenised first.
    tokens = models.read_tokens(llama, text, windows=3, length=2)
    assert tokens.dtype == np.int32 and tokens.tolist() == [[97, 98], [99, 100], [101, 102]]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_as_people_save_it(encoding, ending, llama, text):
    expected = models.read_tokens(llama, text, windows=4, length=17)
    text.write_bytes(codecs.encode("\ufeff" + TEXT.replace("\n", ending), encoding))
    np.testing.assert_array_equal(models.read_tokens(llama, text, windows=4, length=17), expected)


def test_the_command_scores_as_evaluate_does(llama):
    tokens = models.read_tokens(llama, "text.txt", windows=4, length=17)
    quantised = models.load(llama, weights=mx.Quantizer("mxfp4", "rceil"))
    score = models.evaluate(quantised, tokens, reference=models.load(llama))
    first, second = rows(llama, "--weights", "mxfp4:rceil")
    assert vars(score).items() <= second.items() and score.bits_per_weight == 4.25
    assert (first["weights"], second["weights"], first["kl"]) == ("float", "mxfp4 (rceil)", None)
    assert math.log(second["perplexity"] / first["perplexity"]) == pytest.approx(
        score.loss_change, abs=1e-6
    )
    table = run(llama, "--weights", "mxfp4:rceil").stdout
    assert f"{score.kl:.4f} ± {score.kl_error:.4f}" in table and "64 tokens" in table


@pytest.mark.exhaustive
def test_a_checkpoint_against_its_original_and_on_a_device(llama):
    checkpoint.convert(llama, "[packed]", "mxfp8", activations="mxfp8")
    options = "--activations", "mxfp8", "--hardware", "none", "--hardware", "gfx950"
    original, plain, device = rows("[packed]", "--reference", llama, *options)
    assert (original["model"], device["hardware"]) == (str(llama), "gfx950 (silicon)")
    assert plain["activations"] == "mxfp8_e4m3 (rceil)" and plain["bits_per_weight"] == 8.25
    assert plain["kl"] != device["kl"] == pytest.approx(plain["kl"], rel=0.2)
    assert rows("[packed]", "--reference", llama)[1] == plain
    assert "| [packed]" in run("[packed]", "--reference", llama).stdout
    both, weights_only = rows("[packed]", "--activations", "none")
    assert both["perplexity"] == plain["perplexity"] and weights_only["activations"] == "float"


@pytest.mark.exhaustive
def test_one_window_beyond_the_context_and_a_ruined_model(llama):
    options = "--windows", 1, "--length", 65
    assert "windows of 64 at most" in run(llama, *options).stdout
    assert rows(llama, *options)[0]["perplexity_error"] is None
    folders.change_tensors(llama, {"model.norm.weight": np.full(64, np.nan, np.float32)})
    assert rows(llama, *options)[0]["perplexity"] is None and "nan" in run(llama, *options).stdout


@pytest.mark.parametrize(
    "arguments, message",
    [
        (
            ["--windows", 7],
            "it has 102 tokens, and 7 windows of 17 need 119. Use a longer text, or --windows 6",
        ),
        (["--text", "absent.txt"], "Cannot read 'absent.txt'"),
        (["--text", "latin.txt"], "is not UTF-8 text"),
        (["--text", "llama/model.safetensors"], "is not UTF-8 text"),
        (["--weights", "mxfp5"], "Unknown format 'mxfp5'"),
        (["--weights", "nvfp4:even"], "Unknown scale_rule for nvfp4"),
        (["--hardware", "tpu"], "Unknown hardware 'tpu'"),
        (["--hardware", "gfx950"], "quantises nothing"),
        (["--hardware", "gfx950", "--weights", "mxfp4:floor"], "does not multiply float32"),
        (["--exclude", "layers.0"], "--exclude applies to"),
        (["--reference", "absent"], "'absent' does not exist"),
        (["--reference", "."], "has no tokenizer.json"),
        (["--reference", "reversed"], "cuts the text into other tokens"),
        (["--reference", "wider"], "256 tokens and the reference 300"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(arguments, message, llama, tmp_path, monkeypatch):
    monkeypatch.delattr(scoring.Pass, "of")
    (tmp_path / "latin.txt").write_text(TEXT, "latin-1")
    if "reversed" in arguments or "wider" in arguments:
        folders.write(other := tmp_path / arguments[1], LLAMA | {"vocab_size": 300})
        folders.write_tokenizer(other, reverse="reversed" in arguments)
    result = run("llama", *arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


CAPPED = """
import os, resource, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # Each thread's stack counts.
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]),) * 2)
from mxjax.cli import app
app(sys.argv[2:])
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="only there does the limit cover mappings")
def test_a_model_larger_than_the_memory_that_the_command_may_use(tmp_path):
    """Two random layers, then many of zeros, which change nothing and take no room on disk."""
    wide = LLAMA | {"hidden_size": 512, "intermediate_size": 4096}
    folder, cap, depth = folders.write(tmp_path / "big", wide), 3 << 29, 80
    options = [folder, "--weights", "mxfp4", "--json"]
    expected = rows(*options)
    shapes = {k: x for k, x in checkpoint.load(folder).shapes.items() if ".layers.0." in k}
    header, size = {}, 0
    for index, (name, shape) in itertools.product(range(2, depth), shapes.items()):
        span = [size, size := size + 4 * math.prod(shape)]
        entry = {"dtype": "F32", "shape": shape, "data_offsets": span}
        header[name.replace(".0.", f".{index}.")] = entry
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    with open(folder / "zeros.safetensors", "wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    folders.change_config(folder, num_hidden_layers=depth)
    command = [sys.executable, "-c", CAPPED, str(cap), "eval", "--text", "text.txt", *SIZES]
    found = json.loads(subprocess.check_output([*command, *options]))["rows"]
    assert size > 1.3 * cap
    for key in ("perplexity", "kl"):
        assert found[1][key] == pytest.approx(expected[1][key], rel=1e-4)
