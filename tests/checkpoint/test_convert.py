import os
import resource
import signal
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from typer.testing import CliRunner

import mxjax as mx
from mxjax import checkpoint
from mxjax._src.families import FAMILIES
from mxjax.checkpoint import converting, writing
from mxjax.cli import app
from tests.checkpoint.fixtures import listing, nf4_values, settings, stored, write
from tests.support import NAMED, assert_same_bits, normal, quick_if

EVEN, SEARCH = mx.Quantizer("mxfp4", "even"), mx.Quantizer("nvfp4", "search")
SHAPES = {"q_proj": 8, "k_proj": 4, "v_proj": 4, "o_proj": 5, "gate": 3}
MODEL = {
    f"model.layers.{i}.{name}.weight": (normal(rows, 64, seed=i) * (j + 1)).astype(
        ml_dtypes.bfloat16
    )
    for i in range(2)
    for j, (name, rows) in enumerate(SHAPES.items())
} | {
    "model.gate_proj.weight": np.full((3, 32), 1, np.float32),
    "model.up_proj.weight": np.full((3, 32), -2, np.float32),
    "model.ragged.o_proj.weight": normal(4, 40),
    "model.norm.weight": normal(64),
    "model.embed_tokens.weight": normal(9, 64),
    "lm_head.weight": normal(9, 64),
}


def convert(*options, status=0, destination="out"):
    result = CliRunner().invoke(
        app, ["convert", "model", destination, *options], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize("format", [quick_if(name == "nvfp4", name) for name in NAMED])
def test_convert(format, monkeypatch):
    monkeypatch.setattr(converting, "CHUNK", 192)
    write(MODEL, model_type="llama")
    for name in ("tokenizer.json", "notes.json"):
        Path("model", name).write_text("é")
    text = convert("--format", format, "--exclude", "layers.1.o_proj")
    assert "Quantised 9 weights" in text or format[0] == "f"
    assert listing("out") == ["config.json", "model.safetensors", "notes.json", "tokenizer.json"]
    loaded = checkpoint.load("out")
    assert loaded.config["model_type"] == "llama" and list(loaded) == sorted(MODEL)
    quantizer = mx.Quantizer(format, {"m": "even", "n": "search", "f": None}[format[0]])
    kept = ["gate.", "norm", "embed", "lm_head", "1.o_proj", *["ragged"] * (format[0] != "f")]
    for name, x in MODEL.items():
        if any(part in name for part in kept):
            assert_same_bits(loaded[name], x)
            continue
        group = next(
            (g for g in (["q_", "k_", "v_"], ["gate_", "up_"]) if any(f".{p}" in name for p in g)),
            [],
        )
        members = [MODEL[f"{name.rsplit('.', 2)[0]}.{p}proj.weight"] for p in group] or [x]
        scale = mx.quantize(np.vstack(members), format).tensor_scale
        assert_same_bits(loaded[name], mx.quantize(x, quantizer, tensor_scale=scale))
    if format == "nvfp4":
        # A server that fuses these keeps one tensor scale.
        gate, up = loaded["model.gate_proj.weight"], loaded["model.up_proj.weight"]
        assert gate.tensor_scale == up.tensor_scale
        assert (mx.dequantize(gate) == 1).all() and (mx.dequantize(up) == -2).all()


def by_place(blocks, format):
    """A rule that only works on a whole matrix."""
    return abs(blocks).max() / np.arange(1, 31, dtype=np.float32).reshape(5, 6)


def toward_zero(scaled, element):
    below, above = element.neighbours(scaled)
    return jnp.where(scaled < 0, above, below)


@pytest.mark.parametrize(
    ("quantizer", "layout"),
    [
        quick_if(False, mx.Format("e4m3", 48, "bfloat16"), "mxjax"),
        quick_if(False, mx.Format(mx.Element.codebook([-1, 0, 0.3, 0.6, 1]), 3, "e5m2"), "mxjax"),
        quick_if(True, mx.Quantizer("nvfp4", by_place), "compressed-tensors"),
        quick_if(False, mx.Quantizer("mxfp4", rounding=toward_zero), "compressed-tensors"),
        quick_if(True, mx.Quantizer("nvfp4", tensor_scale=0.003), "compressed-tensors"),
        quick_if(False, mx.Quantizer("nvfp4", tensor_scale=1e-42), "mxjax"),
        quick_if(False, mx.Quantizer("nvfp4", "unit"), "compressed-tensors"),
        quick_if(False, mx.Quantizer("mxfp4", prescale=0.75), "mxjax"),
    ],
    ids=str,
)
def test_any_quantiser_converts_as_it_quantises(quantizer, layout, monkeypatch):
    monkeypatch.setattr(converting, "CHUNK", 200)
    x = normal(5, 96)
    write({"o_proj.weight": x}, model_type="llama")
    quantizer = quantizer if isinstance(quantizer, mx.Quantizer) else mx.Quantizer(quantizer)
    assert checkpoint.convert("model", "out", quantizer).layout == layout
    assert_same_bits(checkpoint.load("out")["o_proj.weight"], mx.quantize(x, quantizer))


def test_nf4(monkeypatch):
    monkeypatch.setattr(converting, "CHUNK", 200)
    x = normal(5, 128)
    write({"o_proj.weight": x}, model_type="llama")
    text = convert("--format", "nf4", "--scale-rule", "nearest")
    assert "to nf4, in a layout that only mxjax reads" in text
    assert_same_bits(mx.dequantize(checkpoint.load("out")["o_proj.weight"]), nf4_values(x))
    assert "no layout" in convert("--format", "nf4", "--for", "vllm", status=1, destination="b")


def test_a_rule_that_gives_nan_writes_nothing():
    write({"o_proj.weight": normal(2, 32)})
    with pytest.raises(ValueError, match=r"turns 'o_proj\.weight' into NaN"):
        checkpoint.convert("model", "out", mx.Quantizer("mxfp4", lambda x, _: -abs(x).max(-1)))
    assert listing() == ["model"]


def test_gpt2_is_blocked_along_its_inputs():
    write({"h.0.mlp.c_fc.weight": normal(64, 7), "wte.weight": normal(9, 64)}, model_type="gpt2")
    assert "only mxjax reads" in convert("--format", "mxfp4", "--include", "wte")
    expected = mx.quantize(normal(64, 7), EVEN, 0), mx.quantize(normal(9, 64), EVEN)
    assert_same_bits(tuple(checkpoint.load("out").values()), expected)


def test_convert_destroys_nothing(monkeypatch):
    write(MODEL)
    options = ("--format", "mxfp4")
    assert "matches no layer" in convert(*options, "--exclude", "typo", status=1)
    assert "No weight can be" in convert(*options, "--exclude", "*", status=1)
    assert "replace the source" in convert(*options, "--overwrite", destination="model", status=1)
    convert(*options)
    before = Path("out/model.safetensors").read_bytes()
    assert "exists" in convert(*options, status=1)
    with pytest.raises(ValueError, match="mxfp4 already"):
        checkpoint.convert("out", "again", "nvfp4")

    for stop in (signal.SIGTERM, signal.SIGHUP):
        with monkeypatch.context() as patch:
            patch.setattr(writing, "_read_back", lambda *_, stop=stop: signal.raise_signal(stop))
            signal.signal(stop, signal.SIG_DFL)  # The tests themselves may run under nohup.
            convert(*options, "--overwrite", status=130)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # As a full disk does.
    try:
        text = convert(*options, "--overwrite", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "nothing was saved" in text
    write(MODEL | {"z.weight": np.full((2, 32), -np.inf, np.float16)})
    assert "'z.weight' holds NaN or infinity" in convert(*options, "--overwrite", status=1)
    assert listing() == ["model", "out"] and Path("out/model.safetensors").read_bytes() == before

    convert(*options, "--overwrite", "--exclude", "z", "--scale-rule", "ceil")
    assert Path("out/model.safetensors").read_bytes() != before
    Path("out/notes.md").touch()
    assert "would delete 'notes.md'" in convert(*options, "--overwrite", status=1)


def test_convert_takes_arrays_as_numpy_saves_them():
    w, others = normal(6, 64), {"steps": np.arange(3), "a <b>.bias": normal(6).astype("f8")}
    with open("My [red]Model.NPZ", "wb") as file:
        np.savez(file, **{"a <b>.weight": np.asfortranarray(w).astype(">f4")}, **others)
    checkpoint.convert("My [red]Model.NPZ", "new folder/out", "mxfp4")
    expected = others | {"a <b>.weight": mx.quantize(w, EVEN)}
    assert_same_bits(dict(checkpoint.load("new folder/out")), expected)
    np.savez("wide.npz", **{"a.weight": w.astype("f8")})
    with pytest.raises(ValueError, match=r"is float64\. Save it as float32"):
        checkpoint.convert("wide.npz", "out", "mxfp4")


def test_the_manual_lists_each_family_under_its_readers():
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    rows = [line.split("|") for line in page.split("## Families")[1].split("\n## ")[0].splitlines()]
    both, one = ("".join(row[i] for row in rows if len(row) == 5) for i in (2, 3))
    for name, family in FAMILIES.items():
        cell = [page, one, both][len(family.readers)]
        assert f"`{name}`" in cell and (
            not family.readers or (f"`{name}`\\*" in cell) != family.in_place
        )


def layers(*names, shape=(4, 32)):
    return {f"{name}.weight": normal(*shape, seed=i) * (i + 1) for i, name in enumerate(names)}


def test_an_unknown_family_is_unverified_and_still_handled_with_care():
    routers = ["layers.0.router.proj", "layers.0.mlp.gate", "a.moe_router", "a.gate.wg", "lm_head"]
    tensors = layers("x.in_proj_qkv", "x.in_proj_z", "x.gate_proj", *routers)
    write(tensors | {"x.experts.w": normal(2, 32, 32)}, model_type="mine")
    report = checkpoint.convert("model", "out", "nvfp4")
    assert not report.portable and report.readers == () and "Unverified" in str(report)
    assert list(report.kept) == sorted([*(f"{name}.weight" for name in routers), "x.experts.w"])
    loaded = checkpoint.load("out")
    assert loaded["x.in_proj_qkv.weight"].tensor_scale == loaded["x.in_proj_z.weight"].tensor_scale


def test_only_what_the_table_knows_is_called_portable():
    write(layers("model.o_proj", "model.adapter"), model_type="llama")
    report = checkpoint.convert("model", "out", "mxfp4")
    assert (report.readers, list(report.kept)) == (
        ("transformers", "vllm"),
        ["model.adapter.weight"],
    )
    assert "model.adapter" in settings("out")["ignore"]
    assert not checkpoint.convert("model", "more", "mxfp4", include="adapter").portable
    assert not checkpoint.convert("model/model.safetensors", "file", "mxfp4").portable
    write(layers("encoder.dense"), model_type="llama")  # The tensors belie the configuration.
    assert not checkpoint.convert("model", "other", "mxfp4").portable


EXPERTS = [f"model.mlp.experts.{i}.{x}_proj" for i in range(2) for x in ("gate", "up", "down")]
MIXTURE = layers(*(f"model.{x}_proj" for x in "qkv"), "model.embed_tokens", *EXPERTS)


@pytest.mark.parametrize(
    ("options", "refuser", "message"),
    [
        ("nvfp4", "transformers", "drops the tensor scales"),
        ("mxfp8", "transformers", "cannot load MXFP8 experts"),
        ("mxfp4 --exclude experts", "transformers", "plain experts"),
        ("mxfp4 --exclude k_proj", "vllm", "quantise or exclude all"),
        ("mxfp4 --include embed_tokens", "vllm", "no quantised embedding"),
        ("mxfp6_e2m3 --activations mxfp6_e2m3", "vllm", "choose mxfp8_e4m3 activations"),
    ],
)
def test_what_a_reader_would_get_wrong_is_refused_for_that_reader(options, refuser, message):
    write(MIXTURE, model_type="qwen3_moe")
    options, [other] = ["--format", *options.split()], {"transformers", "vllm"} - {refuser}
    for target in ([], ["--for", refuser], ["--for", refuser, "--for", other]):
        text = convert(*options, *target, status=1)
        assert message in text and f"For {refuser}," in text and text.count("\n") == 1
    assert f"--for {other}" in text and listing() == ["model"]
    convert(*options, "--for", other)


def test_a_format_that_no_server_reads():
    write(MIXTURE, model_type="qwen3_moe")
    assert "has no layout" in convert("--format", "mxint8", "--for", "vllm", status=1)
    assert "only mxjax reads" in convert("--format", "mxint8")
    assert "only mxjax reads" in convert("--format", "nvfp4", "--for", "mxjax", "--overwrite")
    assert "quantization_config" not in checkpoint.load("out").config
    assert "calibrated" in convert(
        "--format", "nvfp4", "--for", "vllm", "--activations", "nvfp4", status=1
    )


STACKS = {"m.experts.gate_up_proj": normal(2, 32, 128), "m.experts.down_proj": normal(2, 64, 32)}


def test_gpt_oss_gets_its_own_layout():
    write(STACKS | layers("m.q_proj", "m.router"), model_type="gpt_oss", hidden_size=32)
    assert "use mxfp4" in convert("--format", "nvfp4", status=1)
    report = checkpoint.convert("model", "out", "mxfp4")
    assert report.portable and sorted(report.converted) == sorted(STACKS)
    assert stored("out")["m.experts.gate_up_proj_blocks"] == ("U8", 2, 128, 1, 16)
    loaded = checkpoint.load("out")
    for name, x in STACKS.items():
        assert_same_bits(loaded[name], mx.quantize(x.mT, EVEN))
    checkpoint.save("again", loaded, base="out")
    assert (stored("again"), settings("again")) == (stored("out"), settings("out"))
    checkpoint.convert("model", "own", "mxfp4", target="mxjax")
    found = checkpoint.load("own")["m.experts.down_proj"]
    assert_same_bits(found, mx.quantize(STACKS["m.experts.down_proj"], EVEN, -2))


@pytest.mark.parametrize("turned", [False, True])
def test_stacked_experts_are_served_one_by_one_whatever_their_axes(turned):
    stacks = {name: np.ascontiguousarray(x.mT) if turned else x for name, x in STACKS.items()}
    write(stacks | layers("m.q_proj"), model_type="qwen3_vl_moe", text_config={"hidden_size": 32})
    checkpoint.convert("model", "out", "nvfp4", target="vllm")
    loaded, both = checkpoint.load("out"), STACKS["m.experts.gate_up_proj"][1].T
    whole = mx.dequantize(mx.quantize(both, SEARCH))
    halves = [mx.dequantize(loaded[f"m.experts.1.{x}_proj.weight"]) for x in ("gate", "up")]
    assert_same_bits(np.concatenate(halves), whole)
    down = STACKS["m.experts.down_proj"][0].T
    assert_same_bits(loaded["m.experts.0.down_proj.weight"], mx.quantize(down, SEARCH))


def files(folder):
    return {p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file()}


def touch(folder, *names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(name)


def test_every_other_file_is_carried_over_or_named():
    write(layers("o_proj"), model_type="llama")
    carried = [
        "tiktoken.model",
        "processing_toy.py",
        "pkg/é x.py",
        ".gitattributes",
        "training_args.bin",
    ]
    carried += ["2_Dense/model.safetensors", "2_Dense/config.json", "adapter_model.safetensors"]
    left = ["pytorch_model.bin", "original/consolidated.00.pth", "consolidated.safetensors"]
    touch("model", *carried, *left, ".git/objects/a")
    touch(".", "blob")
    for name, target in [("linked", "../blob"), ("broken", "nowhere"), ("up", ".."), ("me", "me")]:
        Path("model", name).symlink_to(target)
    os.mkfifo("model/pipe")
    report = checkpoint.convert("model", "model/out", "mxfp4")
    own = ["config.json", "model.safetensors", "model.safetensors.index.json"]
    assert files("model/out") == {*carried, *own, "linked"}
    assert (
        Path("model/out/linked").read_text() == "blob" and not Path("model/out/linked").is_symlink()
    )
    assert set(report.left) == {*left, ".git", "broken", "up", "me", "pipe"}
    assert all(repr(name) in str(report) for name in report.left)
    with pytest.raises(ValueError, match="replace the source"):
        checkpoint.convert("model", "model/2_Dense", "nvfp4", overwrite=True)


def test_only_a_checkpoint_is_overwritten():
    options = ("--format", "mxfp4", "--overwrite")
    touch(write(layers("o_proj"), folder="other"), "LICENSE", "code/mine.py")
    write(layers("o_proj"))
    touch("out", "modeling_mine.py", "config.json")
    assert "no checkpoint" in convert(*options, status=1)
    write(layers("a"), folder="out")
    assert "would delete 'modeling_mine.py'" in convert(*options, status=1)
    Path("out/modeling_mine.py").unlink()
    checkpoint.convert("other", "out", "mxfp4", overwrite=True)
    Path("out/code/mine.py").write_text("edited")
    assert "would delete 'code/mine.py'" in convert(*options, status=1)
    touch("out", "code/mine.py")  # What was only carried over may go.
    convert(*options)
    assert listing("out") == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("onward", [False, True])
def test_what_the_source_links_to_is_not_overwritten(name, onward):
    for folder in ("model", "out"):
        touch(write(layers("o_proj"), folder=folder), "tokenizer.json")
    Path("model", name).unlink()
    Path("model", name).symlink_to(Path("../out", name))
    if onward:
        Path("out", name).rename("blob")
        Path("out", name).symlink_to("../blob")
    assert "replace the source" in convert("--format", "mxfp4", "--overwrite", status=1)


@pytest.mark.parametrize(
    "destination", ["loop", "loop/out", "~nobody-at-all/out", "model/config.json/a"]
)
def test_a_destination_that_cannot_be(destination):
    write(layers("o_proj"))
    Path("loop").symlink_to("loop")
    assert convert("--format", "mxfp4", status=1, destination=destination).count("\n") == 1
