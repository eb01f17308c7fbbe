import json
import pickle
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import mxjax
from mxjax import checkpoint, isa
from mxjax._src.sources import INDEX
from mxjax.cli import app
from tests import reference
from tests.checkpoint import fixtures
from tests.support import normal

W = normal(6, 64).astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.fixture(autouse=True)
def offline_in_an_empty_folder(tmp_path, monkeypatch):
    def download(name, **options):
        if name != "owner/model":
            raise OSError("404\nand a second line")
        save_file({"w": W}, "model.safetensors")
        return "."

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)


def run(*arguments):
    return CliRunner().invoke(app, ["compare", *arguments])


def report(*arguments, format="mxint8"):
    result = run(*arguments, "--format", format, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout, parse_constant=pytest.fail)


def refusal(*arguments):
    result = run(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    return result.stderr


def write_index(weight_map):
    with open(INDEX, "w") as file:
        json.dump({"weight_map": weight_map}, file)


@pytest.mark.exhaustive
def test_without_a_source(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "mxjax", "compare"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    rows = [line.replace("|", " ").split() for line in result.stdout.splitlines() if "|" in line]
    assert "seeded" in result.stdout and not result.stderr
    assert [row[0] for row in rows[2:13]] == list(reference.FORMATS)
    devices = [row[:2] for row in rows]
    assert ["gfx950", "silicon"] in devices and ["gfx1250", "inferred"] in devices
    assert len(rows) == 13 + 9


def test_figures_are_the_references():
    np.save("w.npy", W)
    found = report("w.npy", format="mxfp4")
    codes, scales, _ = reference.quantize(W, "mxfp4")
    decoded = reference.exact_values(codes, scales, "mxfp4")
    x = np.random.default_rng(64).standard_normal((16, 64), np.float32)
    exact = x.astype(float) @ W.T
    error = reference.exact_values(*reference.quantize(x, "mxfp4")[:2], "mxfp4") @ decoded.T - exact
    assert found["formats"][0] == pytest.approx(
        {
            "format": "mxfp4",
            "bits_per_value": 4.25,
            "sqnr_db": 10 * np.log10(np.sum(W.astype(float) ** 2) / np.sum((decoded - W) ** 2)),
            "clipped": np.mean(np.abs(W) > 6 * 2.0 ** (np.repeat(scales, 32, 1) - 127.0)),
            "flushed": np.mean((decoded == 0) & (W != 0)),
            "matmul_error": np.linalg.norm(error) / np.linalg.norm(exact),
        }
    )
    assert [(row["device"], row["differing"]) for row in found["devices"]] == [
        (device, 0) for device in ("gfx950", "gfx1250", "blackwell", "blackwell_f8f6f4")
    ]


def test_every_way_of_saving_gives_the_same_figures(tmp_path):
    np.save("plain.npy", W)
    np.save("fortran.npy", np.asfortranarray(W))
    np.save("big.npy", W.astype(">f8"))
    np.save("rank3.npy", W.reshape(2, 3, 64))
    np.savez_compressed("many.npz", w=W, steps=np.arange(3), rate=0.1, bad=np.float32([np.nan]))
    save_file({"w": W.astype(ml_dtypes.bfloat16)}, "My [red]Model.SAFETENSORS")
    expected = report("plain.npy")["formats"]
    for path in sorted(tmp_path.iterdir()):
        assert report(path.name)["formats"] == expected
    assert set(report("many.npz")["skipped"]) == {"steps", "rate", "bad"}
    assert "My [red]Model" in run("My [red]Model.SAFETENSORS", "--format", "mxint8").stdout
    (tmp_path / "My [red]Model.SAFETENSORS").unlink()
    assert report("owner/model")["formats"] == expected
    np.save("flax.npy", W.T)
    assert report("flax.npy", "--axis", "0")["formats"] == expected


def test_sharded_folder_and_filter():
    save_file({"mlp.w": W, "q": W.astype(ml_dtypes.float8_e4m3fn)}, "a.safetensors")
    save_file({"attn.w": W}, "b.safetensors")
    save_file({"stale": W}, "c.safetensors")
    write_index({"mlp.w": "a.safetensors", "q": "a.safetensors", "attn.w": "b.safetensors"})
    whole = report(".")
    assert (whole["tensors"], whole["skipped"]) == (2, {"q": "already quantised (float8_e4m3fn)"})
    assert report(".", "--tensors", "mlp*")["values"] == W.size
    assert "matches no whole name" in refusal(".", "--tensors", "mlp*", "--tensors", "head")


@pytest.mark.parametrize("value", [0, 2.0**100, 2.0**-130])
def test_an_exact_format_has_no_finite_sqnr(value):
    np.save("w.npy", np.full_like(W, value))
    row = report("w.npy")["formats"][0]
    assert (row["sqnr_db"], row["flushed"]) == (None, 0)


@pytest.mark.parametrize("keep", [0, 3, 40, -20])
@pytest.mark.parametrize("name", ["w.npy", "w.npz", "w.safetensors"])
def test_truncated_files(name, keep, tmp_path):
    np.save("w.npy", W), np.savez("w.npz", w=W), save_file({"w": W}, "w.safetensors")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:keep])
    message = refusal(name)
    assert name in message and ("truncated" in message or keep == 3)


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize("name", ["objects.npy", "objects.npz", "raw.npy", "model.pt", "."])
def test_nothing_is_unpickled(name, tmp_path):
    np.save("objects.npy", np.array([Trap()])), np.savez("objects.npz", w=np.array([Trap()]))
    for raw in ("raw.npy", "model.pt"):
        (tmp_path / raw).write_bytes(pickle.dumps(Trap()))
    assert "ickled" in refusal(name)
    assert not (tmp_path / "unpickled").exists()


def test_other_mistakes(tmp_path):
    assert "mxfp4" in refusal("--format", "mxfp5")
    (tmp_path / "models").mkdir()
    for missing in ("w.npy", "weights", "models/typo", "other/w.safetensors"):
        assert "does not exist" in refusal(missing)
    assert "Hugging Face Hub did not supply it" in refusal("owner/typo")
    np.save("counts.npy", np.arange(5))
    assert "not floating-point (int64)" in refusal("counts.npy")
    save_file({"w": W}, "a.safetensors"), save_file({"w": W}, "b.safetensors")
    assert "Two files" in refusal(".")
    for weight_map, message in [
        ({"w": "gone.safetensors"}, "gone.safetensors"),
        ({"v": "a.safetensors"}, "No shard"),
        ({"w": "../a.safetensors"}, "same folder"),
        ([], "weight_map"),
    ]:
        write_index(weight_map)
        assert message in refusal(".")


@pytest.fixture
def compilations():
    """The names of the programs compiled so far, whether or not a cache had them."""
    names = []

    def listener(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield names
    jax.monitoring.unregister_event_duration_listener(listener)


def test_new_shapes_compile_nothing(compilations):
    types = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
    shapes = [(2, 1 + i % 5, 3 + i)[i % 3 :] for i in range(24)] + [(3, 5000)]
    save_file({"w": W}, "one.safetensors")
    many = {f"t{i}": normal(*shape).astype(types[i % 4]) for i, shape in enumerate(shapes)}
    save_file(many, "many.safetensors")
    formats = "--format", "nvfp4", "--format", "fp8_e4m3"
    jax.clear_caches()
    assert report("one.safetensors", *formats)["devices"] and compilations
    compilations.clear()
    for axis in ("-1", "0", "1"):
        found = report("many.safetensors", "--axis", axis, *formats)
        assert found["tensors"] == (17 if axis == "1" else 25) and found["devices"]
    assert compilations == []


def test_decoding_new_shapes_compiles_nothing(compilations):
    shapes = {"a.weight": (2, 32), "b.weight": (3, 48), "ragged": (2, 3, 70)}
    checkpoint.save("stored", {k: mxjax.quantize(normal(*x), "nvfp4") for k, x in shapes.items()})
    jax.clear_caches()
    report("stored", "--tensors", "a.weight")
    compilations.clear()
    for axis in ("-1", "0"):
        assert report("stored", "--axis", axis)["decoded"] == {"nvfp4": 3}
    assert compilations == []


@pytest.mark.parametrize("shape", [(3, 128), (13, 5120)], ids=str)  # The second is cut in two.
def test_nf4(shape):
    np.save("w.npy", w := normal(*shape))
    found = report("w.npy", format="nf4")
    [row], errors = found["formats"], (fixtures.nf4_values(w) - w.astype(float)) ** 2
    assert (row["format"], row["bits_per_value"], found["devices"]) == ("nf4", 4.5, [])
    assert row["sqnr_db"] == pytest.approx(10 * np.log10((w**2.0).sum() / errors.sum()), abs=1e-5)


def test_tiles_with_float32_scales_are_decoded_by_one_program(compilations):
    tensors, values = {}, {}
    for name, shape in {"a": (5, 9), "b": (70, 131), "c": (2, 7, 50)}.items():
        parts, values[name] = fixtures.fp8_tiles(shape, (3, 20))
        tensors |= {f"{name}.{key}": x for key, x in parts.items()}
    fixtures.write(tensors, fixtures.deepseek((3, 20)))
    np.savez("decoded.npz", **values)
    report("model", "--tensors", "a.*")
    compilations.clear()
    for axis in ("-1", "0"):
        found, expected = (report(source, "--axis", axis) for source in ("model", "decoded.npz"))
        assert found["formats"] == expected["formats"] and found["tensors"] == 3
    assert compilations == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "format",
    [
        "nf4",
        mxjax.Format(mxjax.Element.codebook([-1, 0, 0.3, 0.6, 1]), (5, 3), "bfloat16"),
        mxjax.Format("e2m1", 48, "float16", tensor_scale=True),
    ],
    ids=str,
)
def test_stored_open_formats_count_as_their_decoded_values(format):
    q = mxjax.quantize(normal(70, 45), format, 0)
    checkpoint.save("stored", {"a": q})
    np.save("decoded.npy", mxjax.dequantize(q))
    assert report("stored")["formats"] == report("decoded.npy")["formats"]


def test_stored_weights_count_as_their_decoded_values():
    q = mxjax.quantize(W, "nvfp4")
    checkpoint.save("stored", {"a.weight": q})
    np.save("decoded.npy", mxjax.dequantize(q))
    found, expected = report("stored"), report("decoded.npy")
    assert found["decoded"] == {"nvfp4": 1}
    assert (found["formats"], found["devices"]) == (expected["formats"], expected["devices"])


@pytest.mark.parametrize(
    ("shape", "axis"), [((4096, 4096), -1), ((4096, 4096), 0), ((1 << 24,), 0)], ids=str
)
def test_a_tensor_is_never_copied(shape, axis, monkeypatch):
    w = np.resize(W.astype(ml_dtypes.bfloat16), shape)
    monkeypatch.setattr(checkpoint, "load", lambda source, revision: {"w": w})
    monkeypatch.setattr(sys.modules["mxjax.cli.compare"], "DEVICE_ROWS", 8)
    tracemalloc.start()
    try:
        assert report("large", "--axis", str(axis))["values"] == w.size
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < w.nbytes / 2


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ValueError("two\nlines"), "two lines"),
        (MemoryError(), "Out of memory. Free some"),
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 8 GB"), "Out of memory (RESOURCE"),
        (RuntimeError("can't start new thread"), "Out of memory"),
    ],
)
def test_a_failure_to_read_is_one_line(error, message, monkeypatch):
    class Failing(dict):
        def __getitem__(self, name):
            raise error

    monkeypatch.setattr(checkpoint, "load", lambda source, revision: Failing(w=W))
    assert message in refusal("any", "--format", "mxint8")


def test_odd_types_are_skipped(monkeypatch):
    types = ["?", "c8", "U2", "S2", "V2", "M8[s]", "f4,f4", ml_dtypes.int4, ml_dtypes.float4_e2m1fn]
    odd = {str(i): np.zeros((2, 2), dtype) for i, dtype in enumerate(types)}
    odd |= {
        "empty": W[:0],
        "huge": np.full(70_000, 1e300),
        "late": np.append(W.repeat(200), np.float32("nan")),
    }
    usable = {"long": W.astype(np.longdouble), "deep": W.reshape(*[1] * 30, 6, 64)}
    monkeypatch.setattr(checkpoint, "load", lambda source, revision: odd | usable)
    found = report("any")
    assert (set(found["skipped"]), found["values"]) == (set(odd), 2 * W.size)


def test_revision(monkeypatch):
    asked = []
    monkeypatch.setattr(checkpoint, "load", lambda _, revision: asked.append(revision) or {"w": W})
    report("owner/model", "--revision", "v2"), report("owner/model")
    assert asked == ["v2", None]
    assert "needs a Hugging Face model" in refusal("--revision", "v2")


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"mxjax {mxjax.__version__}\n")
    assert re.fullmatch(r"\d+\.\d+\.\d+", mxjax.__version__)


def layout(arguments):
    return CliRunner().invoke(app, ["layout", *arguments.split()])


def test_layout():
    table = layout("V_MFMA_SCALE_F32_16X16X128_F8F6F4 --b-format 4 --a-sel 2").stdout
    [row] = (line for line in table.splitlines() if line.startswith("|   37 |"))
    cells = [cell.strip() for cell in row.split("|")[2:-1]]
    assert cells == ["[5, 32:48] [5, 96:112]", "[64:96, 5]", "[8:12, 5]", "[5, 2]", "[2, 5]"]
    assert "(silicon)" in table and "from byte 2" in table
    found = layout("wmma_scale_f32_32x16x128_f4 --find A 21 70").stdout
    assert "lane 5, register 12, bits 27:24; scaled by lane 21" in found
    for wrong, hint in [("mfma", "wmma_scale16"), ("wmma_scale_f32_32x16x128_f4 --a-sel 1", "[0]")]:
        assert layout(wrong).exit_code == 1 and hint in layout(wrong).stderr


def instructions(words="", columns=80):
    return CliRunner(env={"COLUMNS": str(columns)}).invoke(app, ["instructions", *words.split()])


def listed(words):
    return re.findall(r"\b(?:cvt|prng|mfma|wmma)_\w+", instructions(words).stdout)


@pytest.mark.parametrize("columns", [50, 80])
def test_instructions_fit_the_terminal(columns):
    for words in ("", "wmma", "sr_pk8"):
        assert 40 < max(map(len, instructions(words, columns).stdout.splitlines())) <= columns


def test_instructions_are_filtered():
    assert sorted(listed("")) == sorted(op.name for op in isa.INSTRUCTIONS)
    assert listed("V_CVT_PK_FP8_F32") == ["cvt_pk_fp8_f32"]
    assert listed("silicon cvt*fp4") == ["cvt_scalef32_pk_fp4_f32"]
    assert listed("gfx1250 prng") == ["prng_b32"]
    result = instructions("gfx950 wmma")
    assert (result.exit_code, result.stdout) == (1, "") and "'gfx950 wmma'" in result.stderr


def test_instructions_show_signatures_and_evidence():
    text = " ".join(instructions("cvt_scalef32_sr_fp8_f32").stdout.split())
    assert "gfx950 (silicon): cvt_scalef32_sr_fp8_f32(x, scale, seed, *, old=0, sel=0," in text
    assert isa.gfx950.cvt_scalef32_sr_fp8_f32.basis.unknown in text
    assert "seed: uint32" in text and "seed: uint32" not in instructions("fp8").stdout
