import importlib
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import typer
from flax import nnx
from safetensors.numpy import save_file
from scipy import stats
from tokenizers import Tokenizer, models, pre_tokenizers

import mxjax as mx
from experiments import corpus, findings, results, tables, train_devices
from experiments.results import Results
from mxjax import checkpoint
from mxjax import nnx as mxnn
from mxjax.models import Decoder
from tests.support import assert_same_bits

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROOT = Path(__file__).parents[1]
RESULTS = sorted(ROOT.glob("experiments/results/*.jsonl"))


def run(name, folder, **options):
    main = importlib.import_module(f"experiments.{name}").main
    main(quick=True, output=folder / "r.jsonl", **options)
    return results.read(folder / "r.jsonl")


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
        corpus.pretrained(str(folder), False)[0].layers[0].mlp.up_proj.kernel[...]
        for folder in (model_folder, out)
    )
    assert_same_bits(found, mx.fake_quantize(original, "mxfp4", 0))


@pytest.mark.exhaustive
def test_hardware(tmp_path):
    ideal, hopper = findings.hardware(
        run("hardware", tmp_path, only=["fp8_e4m3 ideal", "hopper fp8_e4m3"])
    )
    assert ideal["windows"] == hopper["windows"] == 4 and ideal["above_ideal"] is None
    assert 0 < hopper["kl"] < ideal["kl"] and 0 < hopper["above_ideal"].margin < 0.1


@pytest.mark.exhaustive
def test_matmuls(tmp_path):
    gfx950, *dots = run("matmuls", tmp_path, only=["mxfp8_e4m3 gfx950", "64 hopper"])
    assert 0 < gfx950["error"] < gfx950["quantising_error"] / 100
    assert gfx950["differing"] > 0.5 and gfx950["certain_yet_differing"] == 0
    saved = results.read(ROOT / "experiments/results/matmuls.jsonl")
    wanted = [row for row in saved if row.get("length") == 64 and row["device"] == "hopper"]
    assert [row["differing"] for row in dots] == [row["differing"] for row in wanted]


@pytest.mark.exhaustive
def test_train(tmp_path):
    rows = run("train", tmp_path)
    assert len({row["loss"] for row in rows}) == 6
    assert all(row["loss"] < row["curve"][0] - 0.5 for row in rows)


@pytest.mark.exhaustive
def test_train_devices(tmp_path):
    [row] = run("train_devices", tmp_path, only=["tetrajet ideal"])
    assert len(set(row["loss"])) == 2 and max(row["loss"]) < row["curve"][0] - 0.5


def test_a_device_and_its_random_bits_reach_the_recipe():
    unit, chip = (
        train_devices.recipe_on("tetrajet", device) for device in ("gfx950", train_devices.OWN_BITS)
    )
    assert unit == mx.recipes.tetrajet(hardware="gfx950") and chip.forward == unit.forward
    noisy = mx.Quantizer("mxfp4", "rceil", "stochastic", hardware="gfx950")
    assert chip.dgrad == chip.wgrad == mx.Matmul(noisy, noisy, "gfx950")


@pytest.mark.exhaustive
def test_four_bits(tmp_path, capsys):
    prose, texts = corpus.read(None), {}
    for i, name in enumerate(("text", "test", "other")):
        texts[name] = tmp_path / f"{name}.txt"
        texts[name].write_text(prose[i * 5000 :][:5000], "utf-8")
    rows = run("four_bits", tmp_path, **texts, rate=[0, 1e-3], only=["mxfp4 W4A16"])
    nearest, calibrated, untrained, trained = (np.mean(row["test"]) for row in rows)
    assert untrained == nearest > max(calibrated, trained)
    assert findings.four_bits(rows)[-1]["rate"] == 1e-3
    with pytest.raises(typer.Exit):
        run("four_bits", tmp_path, **texts | {"test": texts["text"]})
    assert "what it was fitted to" in capsys.readouterr().err


def test_seeds(tmp_path):
    independent, random, thread, *_ = run("seeds", tmp_path)
    assert abs(independent["shrinkage"]) < 0.002 and abs(random["shrinkage"]) < 0.002
    assert abs(independent["correlation"]) < 0.02 < random["correlation"]
    assert thread["shrinkage"] > 0.1


def test_differences_are_paired_by_seed():
    ideal, device = np.random.default_rng(0).normal(size=(2, 6))
    rows = [
        {"recipe": "mxfp8", "device": "ideal", "first_seed": 0, "loss": [9.0, 9.0, *ideal]},
        {"recipe": "mxfp8", "device": "gfx950", "first_seed": 5, "loss": device[3:]},
        {"recipe": "mxfp8", "device": "gfx950", "first_seed": 2, "loss": device[:3]},
    ]
    mean, margin = findings.train_devices(rows)[1]["above_ideal"]
    wanted = stats.ttest_rel(device, ideal).confidence_interval()
    assert (mean - margin, mean + margin) == pytest.approx(wanted)


def test_a_run_resumes_and_keeps_other_results(tmp_path, capsys):
    path, calls = tmp_path / "r.jsonl", []
    options = {"text": tmp_path / "my text.txt", "seed": 0, "quick": False, "output": path}

    def square(n):
        calls.append(n)
        if calls == [3, 1, 2]:
            raise KeyboardInterrupt
        return {"square": n * n}

    def fill(only=None, text="a"):
        found = Results("seeds", options | {"only": only}, text=text)
        return [row["square"] for row in found.fill(square, [{"n": n} for n in (1, 2, 3)])]

    assert fill(["3"]) == [9]
    with pytest.raises(KeyboardInterrupt):
        fill()
    assert fill() == [9, 1, 4] and calls == [3, 1, 2, 2]
    command, saved = "python -m experiments.seeds --text 'my text.txt' --seed 0", path.read_text()
    assert [run["command"] for run in results.read(path, "run")] == [f"{command} --only 3", command]
    for mistake, advice in [({"text": "b"}, "another --output"), ({"only": ["4"]}, "no case")]:
        with pytest.raises(typer.Exit):
            fill(**mistake)
        assert advice in capsys.readouterr().err and path.read_text() == saved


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


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: path.stem)
def test_the_manual_shows_the_saved_results(path):
    page, shown = (ROOT / "docs/experiments.md").read_text(), getattr(tables, path.stem)
    assert all(table in page for table in shown(results.read(path)).split("\n\n"))
