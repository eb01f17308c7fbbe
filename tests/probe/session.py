"""Runs of `make` and of the runner, in the present folder."""

import re
from pathlib import Path
from unittest import mock

import pytest

from mxjax.probe import capture
from mxjax.probe.targets import TARGETS
from tests.probe import devices
from tests.probe.commands import run

pytest.importorskip("torch", reason="needs the optional extra: pip install '.[probe]'")
pytest.importorskip("triton", reason="needs the optional extra: pip install '.[probe]'")
from mxjax.probe import runner

INPUTS, CAPTURE = Path("my probes/inputs.zip"), Path("capture.zip")


def make(target, only=".", rows=None):
    """Makes the jobs whose names match, all with so many rows if that is given."""
    jobs = [job for job in TARGETS[target].jobs() if re.search(only, job.name)]
    options = ["--rows", str(rows)] if rows else []
    with (
        mock.patch.dict(TARGETS, {target: TARGETS[target]._replace(jobs=lambda: iter(jobs))}),
        mock.patch.object(capture, "LEADING_ROWS", rows or capture.LEADING_ROWS),
    ):
        assert "python run.py" in run("make", "--target", target, "my probes", *options)


def record(target, execute, only=".", simulated=False, rows=None):
    """Makes jobs, and captures them."""
    make(target, only, rows)
    device = devices.device(TARGETS[target].architectures[0], simulated)
    runner.record(INPUTS, CAPTURE, device, execute)
