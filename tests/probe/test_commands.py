"""`mxjax probe`, with stand-ins for the GPU."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import mxjax as mx
from mxjax import hardware, probe
from mxjax.probe import capture
from tests.probe import devices
from tests.probe.commands import corrected, run, verdicts
from tests.probe.session import record
from tests.support import assert_same_bits, normal, quick_if


@pytest.mark.exhaustive
def test_a_fit_corrects_the_built_in_model():
    truth = hardware.hopper.replace(products_per_step=16, c_bits=15, result_rounding="down")
    record("hopper", devices.tiles(lambda job: truth), only="e5m2 e5m2")
    assert "hopper (silicon) does not match" in run("check", "capture.zip", status=1)
    found = verdicts(text := run("fit", "capture.zip"))
    assert {name for name, (_, verdict, _) in found.items() if verdict == "corrected"} == {
        "products_per_step",
        "c_bits",
        "result_rounding",
    }
    assert found["sum_bits"] == ("13", "confirmed", "")
    assert found["min_exponent"][:2] == ("-133", "undetermined")
    assert "Stand-in [bold]" in text
    model = hardware.load("capture.json")
    assert (model.evidence, model.parameters) == ("silicon", truth.parameters)
    a, b = mx.quantize(normal(4, 70), "fp8_e5m2"), mx.quantize(normal(70, 3), "fp8_e5m2", 0)
    assert_same_bits(*(mx.scaled_matmul(a, b, hardware=h) for h in (model, truth)))
    with pytest.raises(ValueError, match="cannot multiply fp8_e4m3"):
        mx.scaled_matmul(mx.quantize(normal(4, 70), "fp8_e4m3"), b, hardware=model)
    assert "hopper_probed (silicon) matches" in run(
        "check", "capture.zip", "--hardware", "capture.json"
    )
    assert "exists" in run("fit", "capture.zip", status=1)
    assert "would replace the capture" in run(
        "fit", "capture.zip", "--output", "capture.zip", status=1
    )
    assert "none of the formats" in run("check", "capture.zip", "--hardware", "gfx942", status=1)


@pytest.mark.exhaustive
def test_paths_are_fitted_apart_and_a_simulator_is_no_silicon():
    execute = devices.tiles(lambda job: "blackwell")
    record("blackwell", execute, only="e5m2/32/e8m0 e5m2|mxf4", simulated=True)
    run("check", "capture.zip")
    report = probe.fit("capture.zip")
    narrow = hardware.blackwell.paths[0], hardware.blackwell
    assert [unit.evidence for unit in report.model.units] == ["inferred"] * 2
    for ours, theirs in zip(report.model.units, narrow, strict=True):
        assert ours.parameters == theirs.parameters
    assert "corrected" not in str(report) and "simulated" in str(report)


@pytest.mark.exhaustive
def test_only_forms_whose_held_out_rows_match_become_silicon():
    plain = devices.tiles(lambda job: "ada")

    def execute(job, buffers):
        d = np.frombuffer(plain(job, buffers), np.uint32).copy()
        d[-1] ^= job["name"].endswith("e4m3 e4m3")  # One bit of one held-out row.
        return d.tobytes()

    record("ada", execute, only="e5m2 e5m2|e4m3 e4m3")
    assert "leaves out 1 pairs" in run("fit", "capture.zip", status=1)
    model, e4m3, e5m2 = (
        hardware.load("capture.json"),
        mx.Format("e4m3", None),
        mx.Format("e5m2", None),
    )
    assert model.can_multiply(e5m2, e5m2) and not model.can_multiply(e4m3, e4m3)


@pytest.mark.exhaustive
def test_instructions_that_differ_are_fitted_one_at_a_time():
    other = hardware.gfx942.replace(group_bits=20)
    execute = devices.tiles(lambda job: other if "32x32" in job["name"] else "gfx942")
    record("gfx942", execute, only="bf8_bf8")
    assert probe.fit("capture.zip").model is None
    assert probe.fit("capture.zip", "*32x32*").model.group_bits == 20
    assert "matches no matrix" in run("fit", "capture.zip", "--instructions", "x", status=1)


@pytest.mark.exhaustive
def test_a_capture_outside_the_family():
    one, other = devices.tiles(lambda job: "ada"), devices.tiles(lambda job: "hopper")

    def execute(job, buffers):
        x, y = (np.frombuffer(f(job, buffers), np.uint32) for f in (one, other))
        return np.where(np.arange(len(x)) % 2, x, y).tobytes()

    record("ada", execute, only="e5m2 e5m2")
    text = run("fit", "capture.zip", status=1)
    assert "No parameters were found" in text and "The smallest rows that disagree" in text
    assert not Path("capture.json").exists()


@pytest.mark.parametrize(
    ("target", "only", "changes"),
    [
        quick_if(False, "ampere", ".", {"sum_bits": 22, "min_exponent": -134}),
        quick_if(False, "gfx950", "32x32x16_bf16", {"products_per_step": 16, "c_bits": 26}),
        quick_if(True, "hopper_f16", ".", {"result_rounding": "down"}),
    ],
    ids=str,
)
def test_wide_units_are_captured_and_corrected(target, only, changes):
    truth = hardware.MODELS[target].replace(**changes)
    record(target, devices.tiles(lambda job: truth), only, rows=4096)
    assert "does not match" in run("check", "capture.zip", status=1)
    assert corrected(run("fit", "capture.zip")) == {k: str(v) for k, v in changes.items()}
    model = hardware.load("capture.json")
    assert model.evidence == "silicon"
    for unit in model.units:
        for a, _ in unit.inputs:
            format = mx.Format(a.element, None)
            assert unit.parameters == truth.path(format, format).parameters


def rewritten(change):
    with zipfile.ZipFile("capture.zip") as old, zipfile.ZipFile("other.zip", "w") as new:
        members = {name: old.read(name) for name in old.namelist()}
        manifest = json.loads(members["manifest.json"])
        change(manifest, members)
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            new.writestr(name, data)
    return "other.zip"


def test_damaged_foreign_and_mismatched_captures():
    record("ada", lambda job, buffers: buffers["c"], rows=256)
    whole = Path("capture.zip").read_bytes()
    Path("cut.zip").write_bytes(whole[:-100])
    Path("flipped.zip").write_bytes(whole[:200] + bytes(8) + whole[208:])
    np.savez("arrays.npz", x=np.ones(3))

    def refusal(path):
        text = run("check", path, status=1)
        assert text.count("\n") == 1
        return text

    assert "not a zip file" in refusal("cut.zip")
    assert "not a whole capture" in refusal("flipped.zip")
    assert "manifest.json" in refusal("arrays.npz")
    assert "'mxjax probe inputs'" in refusal("my probes/inputs.zip")
    assert "No such file" in refusal("absent.zip")
    for change, message in [
        (lambda m, _: m.update(version=3), "needs a newer mxjax"),
        (lambda m, _: m.update(target="hopper"), "was run on '89'"),
        (lambda m, _: m["jobs"][1].update(name="other"), "no job for ada"),
        (lambda m, _: m["device"].pop("simulated"), "simulated"),
        (lambda _, files: files.pop("2/result"), "2/result"),
        (lambda _, files: files.update({"0/result": files["0/result"][:-4]}), "not a whole"),
    ]:
        assert message in refusal(rewritten(change))


def test_make_is_seeded_and_destroys_nothing(monkeypatch):
    monkeypatch.setattr(capture, "LEADING_ROWS", 256)

    def inputs(folder, *options):
        run("make", "--target", "Hopper", folder, *options)
        return zipfile.ZipFile(f"{folder}/inputs.zip").read("1/a")

    assert inputs("one") == inputs("two") != inputs("three", "--seed", "1")
    assert "exists" in run("make", "--target", "ada", "one", status=1)
    assert "Choose from: gfx950" in run("make", "--target", "mi300", "new", status=1)
    assert "multiple of 256" in run("make", "--target", "ada", "--rows", "9", "new", status=1)
    assert sorted(path.name for path in Path().iterdir()) == ["one", "three", "two"]
