"""The runner's kernels, as far as they can be tried without a GPU."""

import ast
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from mxjax import hardware, probe
from mxjax.probe import capture, questions
from mxjax.probe.conversions import Convert
from mxjax.probe.targets import TARGETS
from tests.support import quick_if

pytest.importorskip("torch", reason="needs the optional extra: pip install '.[probe]'")
triton = pytest.importorskip("triton", reason="needs the optional extra: pip install '.[probe]'")
from triton.backends.compiler import GPUTarget  # noqa: E402

from mxjax.probe import runner  # noqa: E402


class Driver:
    """Lets Triton compile for a GPU that is not there."""

    def __init__(self, architecture):
        self.target = GPUTarget("hip", architecture, 32 if "gfx1250" in architecture else 64)
        if architecture.isdecimal():
            self.target = GPUTarget("cuda", int(architecture), 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch

    def get_current_stream(self, device):
        return 0


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def compile(architecture, job, **changes):
        monkeypatch.setattr(triton.runtime.driver, "_active", Driver(architecture))
        rng = np.random.default_rng(0)
        rows = [] if isinstance(job, Convert) else [questions._blank(job.form, 128)]
        launch, buffers = job.pack(*rows, rng)
        launch = json.loads(json.dumps(launch))
        launch["arguments"] |= changes
        data = {name: x.tobytes() for name, x in buffers.items()}
        runner.compile_checked(launch, *runner.prepare(launch, data, "cpu"))
        return launch["instruction"]

    return compile


@pytest.mark.parametrize(
    ("target", "part"),
    [quick_if(False, name, slice(None)) for name in TARGETS]
    + [quick_if(True, name, slice(1, 2)) for name in ("gfx950", "hopper")],
    ids=str,
)
def test_every_kernel_compiles_to_its_instruction(compile_for, target, part):
    jobs = list(TARGETS[target].jobs())
    assert len({job.name for job in jobs}) == len(jobs)
    for architecture in set(TARGETS[target].architectures) - {"gfx1250-strict"}:
        for job in jobs[part]:
            assert compile_for(architecture, job) == job.name.split()[0]


def test_a_strict_gfx1250_assembles_conversions_but_no_matrix_job(compile_for):
    first, *_, last = TARGETS["gfx1250"].jobs()
    assert compile_for("gfx1250-strict", last) == "v_cvt_scale_pk8_f16_fp4"
    with pytest.raises(runner.Refused, match="cannot compile"):
        compile_for("gfx1250-strict", first)


@pytest.mark.parametrize(
    ("kind", "block", "scales"),
    [("mxf8f6f4", 32, 1), ("mxf4", 32, 2), ("mxf4nvf4", 32, 2), ("mxf4nvf4", 16, 4)],
)
def test_older_tritons_spell_the_block_as_a_count_of_scales(kind, block, scales):
    stem = f"tcgen05.mma.cta_group::1.kind::{kind}.block_scale"
    job = {"instruction": f"{stem}.block{block}", "repeats": 1}
    runner.check_assembly(job, f"\t@%p1 {stem}.scale_vec::{scales}X [ %r1 + 0 ], %rd1;")
    for other in {1, 2, 4} - {scales}:
        with pytest.raises(runner.Refused):
            runner.check_assembly(job, f"\t@%p1 {stem}.scale_vec::{other}X [ %r1 + 0 ], %rd1;")


@pytest.mark.parametrize(
    ("target", "architecture", "changes"),
    [
        ("blackwell", "90", {}),  # No block scales: Triton converts to bfloat16.
        ("hopper", "90", {"num_warps": 1}),  # No warp group: it takes an older instruction.
        ("ada", "89", {"A_LENGTH": 64, "B_LENGTH": 64}),  # Two instructions for each result.
        ("gfx942", "gfx950", {}),  # Other FP8 types.
        ("gfx950", "gfx942", {}),  # The assembler does not know it.
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_fallback_is_refused(compile_for, target, architecture, changes):
    with pytest.raises(runner.Refused, match=r"in place of|cannot compile"):
        compile_for(architecture, next(TARGETS[target].jobs()), **changes)


@pytest.mark.parametrize("extra", ["add.f32 %f1, %f2, %f3;", "v_pk_add_f32 v[0:1], v[2:3], v[4:5]"])
def test_adding_c_afterwards_is_refused(extra):
    job = {"instruction": "v_mfma_x", "repeats": 1}
    runner.check_assembly(job, "\tv_add_u32 v0, v1, v2\n\tv_mfma_x v0, v1")
    with pytest.raises(runner.Refused):
        runner.check_assembly(job, f"\tv_mfma_x v0, v1\n\t{extra}")


INTERPRETED = """
import pathlib, run
device = {"name": "", "architecture": "100", "simulated": True, "software": {}}
execute = lambda job, buffers: run.launch(job, *run.prepare(job, buffers, "cpu"))
run.record(pathlib.Path("inputs.zip"), pathlib.Path("capture.zip"), device, execute)
"""


@pytest.mark.exhaustive
def test_the_tile_kernel_computes_its_rows_in_tritons_interpreter(tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "LEADING_ROWS", 256)
    folder = probe.make("blackwell", tmp_path / "probes", rows=256)
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", INTERPRETED], cwd=folder, env=environment, check=True)
    for job, rows in capture.read(folder / "capture.zip").dots.items():
        # The interpreter reads every scale as E8M0, and multiplies bfloat16 as integers.
        if job.name.endswith(("/e4m3", "bfloat16")):
            continue
        expected = rows.predict(hardware.gfx950.replace(group_bits=30, paths=())).view(np.float32)
        close = np.isclose(rows.d.view(np.float32), expected, rtol=1e-3, atol=0)
        assert close.mean() > 0.5 and (close & (expected != rows.c)).mean() > 0.25, job.name


@pytest.mark.exhaustive
def test_the_runner_stands_alone(monkeypatch):
    monkeypatch.setattr(capture, "LEADING_ROWS", 256)
    folder = probe.make("ada", "probes", rows=256)
    source = ast.parse((folder / "run.py").read_text())
    imports = [node for node in ast.walk(source) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {getattr(node, "module", node.names[0].name).split(".")[0] for node in imports}
    assert names - sys.stdlib_module_names == {"torch", "triton"}
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    command = [sys.executable, folder / "run.py"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 1 and "sees no GPU" in result.stderr
