"""A run that stops keeps its results, and the next one goes on from there."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from mxjax.probe import capture
from tests.probe.commands import run
from tests.probe.devices import device
from tests.probe.session import CAPTURE, INPUTS, make, runner

HOPPER = device("90")


@pytest.fixture(autouse=True)
def four_jobs(in_an_empty_folder):
    make("hopper", "k32", rows=256)


class Card:
    """Returns c, or raises what `faults` has for the formats that end a job's name."""

    def __init__(self, **faults):
        self.faults, self.asked = faults, []

    def __call__(self, job, buffers):
        self.asked.append("_".join(job["name"].split()[1:]))
        if fault := self.faults.get(self.asked[-1]):
            raise fault
        return buffers["c"]


def results(path=CAPTURE):
    found = capture.read(path)
    assert all(rows.d.tobytes() == rows.c.tobytes() for rows in found.dots.values())
    return len(found.dots), len(found.refused), len(found.unfinished)


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (RuntimeError("HIP error: illegal instruction"), SystemExit),
        (OSError("The device is gone"), SystemExit),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
    ids=repr,
)
def test_a_fault_at_the_last_job_keeps_the_others(fault, raised):
    with pytest.raises(raised, match="Run this again" if raised is SystemExit else None):
        runner.record(INPUTS, CAPTURE, HOPPER, Card(e4m3_e4m3=fault))
    assert results() == (3, 0, 1)
    assert "Run run.py again" in run("check", CAPTURE, status=1)
    runner.record(INPUTS, CAPTURE, HOPPER, card := Card())
    assert card.asked == ["e4m3_e4m3"] and results() == (4, 0, 0)
    assert {path.name for path in Path().iterdir()} == {"my probes", "capture.zip"}
    with pytest.raises(SystemExit, match="exists"):
        runner.record(INPUTS, CAPTURE, HOPPER, card)


def test_a_job_that_always_fails_holds_up_no_other():
    card = Card(e5m2_e4m3=RuntimeError())
    for expected in (1, 3):
        with pytest.raises(SystemExit):
            runner.record(INPUTS, CAPTURE, HOPPER, card)
        assert results() == (expected, 0, 4 - expected)
    assert card.asked == ["e5m2_e5m2", "e5m2_e4m3", "e4m3_e5m2", "e4m3_e4m3", "e5m2_e4m3"]


def test_refused_jobs_are_tried_again_with_other_software():
    assert len(runner.record(INPUTS, CAPTURE, HOPPER, Card(e5m2_e4m3=runner.Refused("no")))) == 1
    assert results() == (3, 1, 0) and "refused 'wgmma" in run("check", CAPTURE, status=1)
    newer = HOPPER | {"software": HOPPER["software"] | {"triton": "4"}}
    runner.record(INPUTS, CAPTURE, newer, card := Card())
    assert card.asked == ["e5m2_e4m3"] and results() == (4, 0, 0)
    assert "torch 2, triton 3 and 4," in str(capture.read(CAPTURE))


def test_results_of_different_runs_are_never_mixed():
    runner.record(INPUTS, CAPTURE, HOPPER, Card(e4m3_e4m3=runner.Refused("no")))
    before = CAPTURE.read_bytes()
    for other in (HOPPER | {"name": "H200"}, device("90", simulated=True)):
        with pytest.raises(SystemExit, match="another GPU"):
            runner.record(INPUTS, CAPTURE, other, Card())
    shutil.rmtree(INPUTS.parent)
    make("hopper", "k32", rows=512)
    with pytest.raises(SystemExit, match="other inputs"):
        runner.record(INPUTS, CAPTURE, HOPPER, Card())
    shutil.copy(INPUTS, ".")
    assert "for another inputs.zip" in run("check", ".", status=1)
    assert "no unfinished run" in run("check", INPUTS.parent, status=1)
    Path("capture.partial/manifest.json").unlink()
    CAPTURE.rename("kept.zip")
    with pytest.raises(SystemExit, match="no manifest"):
        runner.record(INPUTS, CAPTURE, HOPPER, Card())
    assert Path("kept.zip").read_bytes() == before


KILLED = f"""
import os, pathlib, signal, sys
from unittest import mock
sys.modules.update(dict.fromkeys(["torch", "triton", "triton.language"], mock.MagicMock()))
import run

def execute(job, buffers):
    if job["name"].endswith("e4m3 e5m2"):
        os.kill(os.getpid(), signal.SIGKILL)
    return buffers["c"]

run.record(pathlib.Path("inputs.zip"), pathlib.Path("capture.zip"), {HOPPER!r}, execute)
"""


def test_a_killed_run_can_be_read_and_resumed():
    folder = INPUTS.parent
    assert subprocess.run([sys.executable, "-c", KILLED], cwd=folder).returncode == -9
    assert results(folder) == (2, 0, 2)
    runner.record(INPUTS, folder / "capture.zip", HOPPER, card := Card())
    assert card.asked == ["e4m3_e4m3", "e4m3_e5m2"] and results(folder / "capture.zip") == (4, 0, 0)


def test_a_run_without_results_writes_no_capture():
    def refuse(job, buffers):
        raise runner.Refused("no")

    with pytest.raises(SystemExit, match=r"for hopper, but this GPU is .*89"):
        runner.record(INPUTS, CAPTURE, device("89"), Card())
    with pytest.raises(KeyboardInterrupt):
        runner.record(INPUTS, CAPTURE, HOPPER, Card(e5m2_e5m2=KeyboardInterrupt()))
    assert len(runner.record(INPUTS, CAPTURE, HOPPER, refuse)) == 4
    assert zipfile.is_zipfile(INPUTS)
    INPUTS.write_bytes(INPUTS.read_bytes()[:-40])
    with pytest.raises(SystemExit, match="BadZipFile"):
        runner.record(INPUTS, CAPTURE, HOPPER, refuse)
    assert not CAPTURE.exists()
