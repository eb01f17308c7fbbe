import importlib
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import typer
from flax import nnx
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import mxjax as mx
from experiments import corpus, fitting, scoring, tables
from experiments.results import Results
from mxjax import checkpoint
from mxjax import nnx as mxnn
from mxjax.models import Decoder
from mxjax.models.scoring import Pass
from tests.support import assert_same_bits

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROOT = Path(__file__).parents[1]
NAMES = ["direct_cast", "hardware", "train", "recovery", "seeds"]


def run(name, folder, **options):
    importlib.import_module(f"experiments.{name}").main(
        quick=True, output=folder / "r.json", **options
    )
    return json.loads((folder / "r.json").read_text())["rows"]


@pytest.fixture
def model_folder(tmp_path):
    config = {"model_type": "llama", "vocab_size": 3, "hidden_size": 32, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "tie_word_embeddings": True}
    tensors = mxnn.weights(Decoder(config, rngs=nnx.Rngs(0)), "model.")
    save_file(jax.tree.map(np.ascontiguousarray, tensors), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "the": 1, "is": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.mark.exhaustive
def test_direct_cast_from_a_folder(model_folder):
    _, *rows = run("direct_cast", model_folder, model=str(model_folder))
    fp8, fp8_both, fp4, fp4_both = (row["kl"] for row in rows)
    assert 0 < fp8 < fp4 and fp8_both < fp4_both


@pytest.mark.exhaustive
def test_a_converted_model_is_decoded(model_folder, tmp_path_factory):
    checkpoint.convert(model_folder, out := tmp_path_factory.mktemp("out"), mx.Quantizer("mxfp4"))
    original, found = (
        corpus.pretrained(str(folder), False, 0)[0].layers[0].mlp.up_proj.kernel[...]
        for folder in (model_folder, out)
    )
    assert_same_bits(found, mx.fake_quantize(original, "mxfp4", 0))


@pytest.mark.exhaustive
def test_hardware(tmp_path):
    ideal, gfx950, *dots = run("hardware", tmp_path)
    assert 0 < gfx950["error"] < gfx950["quantising_error"] / 100
    assert gfx950["differing"] > 0.5 and gfx950["certain_yet_differing"] == 0
    assert len(ideal["drift"]) == 2 and all(row["differing"] > 0.5 for row in dots)


@pytest.mark.exhaustive
def test_train(tmp_path):
    rows = run("train", tmp_path)
    assert len({row["loss"] for row in rows}) == 6
    assert all(row["loss"] < row["curve"][0] - 0.5 for row in rows)


@pytest.mark.exhaustive
def test_recovery(tmp_path):
    before, plain, qat = run("recovery", tmp_path)
    assert plain["float32"] < before["float32"] / 2 and qat["mxfp4"] < before["mxfp4"] / 2
    assert qat["mxfp4"] != plain["mxfp4"]


def test_seeds(tmp_path):
    independent, random, thread, *_ = run("seeds", tmp_path)
    assert abs(independent["shrinkage"]) < 0.002 and abs(random["shrinkage"]) < 0.002
    assert abs(independent["correlation"]) < 0.02 < random["correlation"]
    assert thread["shrinkage"] > 0.1


@pytest.mark.exhaustive
def test_scores_are_the_models_loss_and_divergence():
    model, encode = corpus.pretrained(None, True, 0)
    rows = corpus.windows(encode(corpus.read(None)), 96, 32)
    other = scoring.cast(model, "mxfp4", None)
    found = scoring.score(Pass.of(other, rows), Pass.of(model, rows))
    p, q = (np.asarray(nnx.softmax(m(rows[:, :-1])), float) for m in (model, other))
    assert found["perplexity"] == pytest.approx(np.exp(float(fitting.loss(other, rows))), rel=1e-4)
    assert found["kl"] == pytest.approx((p * np.log(p / q)).sum(-1).mean(), rel=1e-3)
    assert found["top1_changed"] == np.mean(p.argmax(-1) != q.argmax(-1))


def test_a_run_resumes_and_keeps_other_results(tmp_path, capsys):
    path, calls = tmp_path / "r.json", []
    options = {"text": tmp_path / "my text.txt", "seed": 0, "quick": False}

    def square(n):
        calls.append(n)
        if calls == [1, 2]:
            raise KeyboardInterrupt
        return {"square": n * n}

    cases = [{"n": 1}, {"n": 2}]
    with pytest.raises(KeyboardInterrupt):
        Results("seeds", path, options).fill(square, cases)
    assert [row["square"] for row in Results("seeds", path, options).fill(square, cases)] == [1, 4]
    saved = path.read_text()
    assert calls == [1, 2, 2]
    assert (
        json.loads(saved)["command"] == "python -m experiments.seeds --text 'my text.txt' --seed 0"
    )
    with pytest.raises(typer.Exit):
        Results("seeds", path, options | {"seed": 1})
    assert "another --output" in capsys.readouterr().err and path.read_text() == saved


def test_text_as_people_save_it(tmp_path, capsys):
    path = tmp_path / "text.txt"
    path.write_bytes("\ufeffcafé\r\nau lait\r\n".encode())
    assert corpus.read(path) == "café\nau lait\n"
    path.write_bytes("café".encode("latin-1"))
    with pytest.raises(typer.Exit):
        corpus.read(path)
    with pytest.raises(typer.Exit):
        corpus.windows([1, 2, 3], 3, 3)
    assert "Save it as UTF-8" in (err := capsys.readouterr().err) and "a longer one" in err


@pytest.mark.parametrize("name", NAMES)
def test_the_manual_shows_the_saved_results(name):
    rows = json.loads((ROOT / f"experiments/results/{name}.json").read_text())["rows"]
    page = (ROOT / "docs/experiments.md").read_text()
    assert all(table in page for table in getattr(tables, name)(rows).split("\n\n"))
