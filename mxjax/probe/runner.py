"""Runs the probes in inputs.zip on this machine's GPU, and writes capture.zip.

    python run.py [--simulator]

It needs PyTorch and Triton, and nothing of mxjax. Give the capture to `mxjax probe fit`.
Each result is saved at once. If the run stops, the same command goes on from there.
"""

import argparse
import contextlib
import hashlib
import json
import os
import platform
import re
import shutil
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import torch
import triton
import triton.language as tl

VERSION = 2

# Every instruction that multiplies matrices, converts floats or does arithmetic on them.
ARITHMETIC = re.compile(
    r"^\s*(?:@\S+\s+)?((?:v_s?mfma|v_s?wmma|v_cvt|mma\.|wgmma\.mma|tcgen05\.mma)\S*"
    r"|v_\w*(?:add|sub|mul|fma|mac|mad|dot)\w*_b?f(?:16|32|64)\w*"
    r"|(?:add|sub|mul|fma|mad|cvt)\.\S*f(?:16|32|64)\S*)",
    re.MULTILINE,
)

# PTX also names a block by how many scales serve a row: the instruction's depth over the block.
SCALE_VECTOR = re.compile(r"(kind::(\w+)\.block_scale)\.scale_vec::([124])X")

Job = dict[str, Any]
Execute = Callable[[Job, dict[str, bytes]], bytes]


@triton.jit
def registers(
    words: tl.tensor,
    result: tl.tensor,
    ASSEMBLY: tl.constexpr,
    CONSTRAINTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One wave loads registers, runs the assembly on them, and stores the first few."""
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    loaded = ()
    for i in tl.static_range(INPUTS):
        loaded += (tl.load(words + lane * INPUTS + i),)  # type: ignore[assignment]
    out = tl.inline_asm_elementwise(ASSEMBLY, CONSTRAINTS, loaded, (tl.int32,) * OUTPUTS, False, 1)
    for i in tl.static_range(OUTPUTS):
        tl.store(result + lane * OUTPUTS + i, out[i])


@triton.jit
def tile(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    result: tl.tensor,
    ROWS: tl.constexpr,
    A_LENGTH: tl.constexpr,
    B_LENGTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    A_NAME: tl.constexpr,
    B_NAME: tl.constexpr,
    A_TYPE: tl.constexpr,
    B_TYPE: tl.constexpr,
    C_TYPE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Multiplies rows of a by rows of b, one instruction deep, and keeps one result for each.

    Each program rotates b's rows further, so that the results come from all over the tile.
    """
    first = tl.program_id(0) * ROWS
    row = first + tl.arange(0, ROWS)
    column = first + (tl.arange(0, ROWS) + tl.program_id(0)) % ROWS
    x = tl.load(a + row[:, None] * A_LENGTH + tl.arange(0, A_LENGTH)[None, :])
    w = tl.load(b + column[None, :] * B_LENGTH + tl.arange(0, B_LENGTH)[:, None])
    x, w = x.to(A_TYPE, bitcast=True), w.to(B_TYPE, bitcast=True)
    each = tl.broadcast_to(row[:, None], (ROWS, ROWS))
    start = tl.load(c + each).to(C_TYPE, bitcast=True)
    if BLOCKS:
        blocks = tl.arange(0, BLOCKS)[None, :]
        s = tl.load(scale_a + row[:, None] * BLOCKS + blocks).to(SCALE_TYPE, bitcast=True)
        t = tl.load(scale_b + column[:, None] * BLOCKS + blocks).to(SCALE_TYPE, bitcast=True)
        d = tl.dot_scaled(x, s, A_NAME, w, t, B_NAME, start)
    else:
        d = tl.dot(x, w, start, input_precision=PRECISION, out_dtype=C_TYPE)
    tl.store(
        result + each, d.to(result.dtype.element_ty, bitcast=True), mask=each == column[None, :]
    )


class Refused(Exception):
    """A job cannot be run as the instruction that it names."""


def usual_spelling(name: str) -> str:
    """An instruction's name as the jobs write it, whichever version of Triton emitted it."""

    def block(match: re.Match[str]) -> str:
        depth = 32 if match[2] == "mxf8f6f4" else 64
        return f"{match[1]}.block{depth // int(match[3])}"

    return SCALE_VECTOR.sub(block, name.removesuffix("_e64"))


def check_assembly(job: Job, assembly: str) -> None:
    """Without other arithmetic, each result is one instruction's, and c can only be its addend."""
    found = [usual_spelling(name) for name in ARITHMETIC.findall(assembly)]
    if found != [job["instruction"]] * job["repeats"]:
        raise Refused(
            f"Triton emitted {len(found)} of {' and '.join(sorted(set(found)))} "
            f"in place of {job['repeats']} of {job['instruction']}"
        )


def prepare(job: Job, buffers: dict[str, bytes], device: str) -> tuple[Any, dict[str, Any]]:
    """A job's kernel, and its arguments with the buffers on the device."""
    arguments = {
        key: getattr(tl, value) if key.endswith("_TYPE") else value
        for key, value in job["arguments"].items()
    } | {"enable_fp_fusion": False}
    types = {"a": "A_TYPE", "b": "B_TYPE", "c": "C_TYPE", "result": "C_TYPE"}
    for name, data in (buffers | {"result": bytes(job["result_bytes"])}).items():
        # Floats travel as integers of their width. The scales are bytes, and registers are words.
        own = arguments.get(types.get(name, ""), tl.uint8 if "scale" in name else tl.int32)
        dtype = {8: torch.uint8, 16: torch.int16, 32: torch.int32}[own.primitive_bitwidth]
        arguments[name] = torch.frombuffer(bytearray(data or b"\0"), dtype=dtype).to(device)
    return {"registers": registers, "tile": tile}[job["kernel"]], arguments


def compile_checked(job: Job, kernel: Any, arguments: dict[str, Any]) -> None:
    """Compiles a job for the present GPU, and checks the assembly that will run."""
    try:
        compiled = kernel.warmup(grid=(job["programs"],), **arguments)
    except Exception as error:  # Triton's front end, passes and assemblers raise many kinds.
        raise Refused(f"Triton cannot compile it: {str(error).strip()[-200:]!r}") from error
    check_assembly(job, compiled.asm["amdgcn" if "amdgcn" in compiled.asm else "ptx"])


def launch(job: Job, kernel: Any, arguments: dict[str, Any]) -> bytes:
    """Runs a prepared job."""
    kernel[(job["programs"],)](**arguments)
    result = bytearray(job["result_bytes"])
    torch.frombuffer(result, dtype=arguments["result"].dtype).copy_(arguments["result"])
    return bytes(result)


def on_gpu(job: Job, buffers: dict[str, bytes]) -> bytes:
    kernel, arguments = prepare(job, buffers, "cuda")
    compile_checked(job, kernel, arguments)
    return launch(job, kernel, arguments)


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """Writes a file that is on the disk in full or as it was before, even if the machine dies."""
    new = path.with_name(f"{path.name}.new")
    try:
        with new.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


class Journal:
    """What a run has so far, in a folder: the capture's manifest, and job `i`'s result as `i`.

    Attributes:
        manifest: Its `refused` says why a job was left out, and `launches` how often one began.
    """

    def __init__(self, folder: Path, fresh: dict[str, Any]) -> None:
        self.folder, self.manifest = folder, fresh
        if (folder / "manifest.json").exists():
            self._resume(json.loads((folder / "manifest.json").read_text()))
        else:
            folder.mkdir(exist_ok=True)
            if any(path.name.isdecimal() for path in folder.iterdir()):
                sys.exit(f"{folder} holds results but no manifest.json. Move it away first.")
        self.save()

    def _resume(self, earlier: dict[str, Any]) -> None:
        then, now = earlier["device"], self.manifest["device"]
        if earlier["inputs_sha256"] != self.manifest["inputs_sha256"] or any(
            then[key] != now[key] for key in ("name", "architecture", "simulated")
        ):
            sys.exit(
                f"{self.folder} holds results for other inputs, another GPU or another choice of "
                "--simulator. To start again, copy run.py and inputs.zip to a new folder."
            )
        for name, version in now["software"].items():
            if str(version) not in str(then["software"][name]).split(" and "):
                then["software"][name] = f"{then['software'][name]} and {version}"
        self.manifest = earlier

    def result(self, index: int) -> Path:
        return self.folder / str(index)

    def missing(self) -> list[tuple[int, Job]]:
        """The jobs without a result. Those of an instruction that has stopped a run come last."""
        jobs = [x for x in enumerate(self.manifest["jobs"]) if not self.result(x[0]).exists()]
        own, kin = Counter[str](self.manifest["launches"]), Counter[str]()
        for _, job in jobs:
            kin[job["instruction"]] += own[job["name"]]
        return sorted(jobs, key=lambda x: (own[x[1]["name"]], kin[x[1]["instruction"]]))

    def run(self, index: int, job: Job, buffers: dict[str, bytes], execute: Execute) -> None:
        """Runs a job. Its start is saved first, because a fault on a GPU can kill the process."""
        name, launches = job["name"], self.manifest["launches"]
        launches[name] = launches.get(name, 0) + 1
        self.manifest["refused"].pop(name, None)
        self.save()
        try:
            result = execute(job, buffers)
        except Refused as reason:
            self.manifest["refused"][name] = str(reason)
        except Exception as error:  # After a fault, this process cannot trust the GPU.
            sys.exit(f"{name} failed: {error!r}. Run this again: it goes on with the other jobs.")
        else:
            with whole_file(self.result(index)) as file:
                file.write(result)
        del launches[name]

    def save(self) -> None:
        with whole_file(self.folder / "manifest.json") as file:
            file.write(json.dumps(self.manifest).encode())

    def close(self, inputs: zipfile.ZipFile, capture: Path) -> None:
        """Writes the results, if there are any, with their inputs. The folder goes once all are."""
        self.save()
        missing = dict(self.missing())
        done = [x for x in enumerate(self.manifest["jobs"]) if x[0] not in missing]
        if not done:
            return
        print(f"Writing {len(done)} of {len(done) + len(missing)} results.", flush=True)
        with (
            whole_file(capture) as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
        ):
            for i, job in done:
                for name in job["buffers"]:
                    new.writestr(f"{i}/{name}", inputs.read(f"{i}/{name}"))
                new.writestr(f"{i}/result", self.result(i).read_bytes())
            unfinished = [job["name"] for job in missing.values()]
            manifest = self.manifest | {"unfinished": unfinished}
            new.writestr("manifest.json", json.dumps(manifest, indent=1))
        if not missing:
            shutil.rmtree(self.folder)


def blank_manifest(inputs: zipfile.ZipFile, device: dict[str, Any]) -> dict[str, Any]:
    """The manifest of a capture with no results yet. Exits unless the inputs are for `device`."""
    manifest = json.loads(inputs.read("manifest.json"))
    if (manifest["format"], manifest["version"]) != ("mxjax probe inputs", VERSION):
        sys.exit(f"{inputs.filename} is not for this runner. Use the two files as they were made.")
    if device["architecture"] not in manifest["architectures"]:
        sys.exit(
            f"These probes are for {manifest['target']}, but this GPU is {device['name']} "
            f"({device['architecture']}). Make them again with the right --target."
        )
    checksums = [(member.filename, member.CRC) for member in inputs.infolist()]
    return manifest | {
        "format": "mxjax capture",
        "inputs_sha256": hashlib.sha256(json.dumps(checksums).encode()).hexdigest(),
        "device": device | {"software": dict(device["software"])},
        "refused": {},
        "launches": {},
    }


def record(inputs: Path, capture: Path, device: dict[str, Any], execute: Execute) -> dict[str, str]:
    """Runs the jobs that have no result yet, and writes `capture` however that ends.

    Returns why any job was refused.
    """
    folder = capture.with_suffix(".partial")
    if capture.exists() and not (folder / "manifest.json").exists():
        sys.exit(f"{capture} exists. Move it away first.")
    try:
        with zipfile.ZipFile(inputs) as old:
            journal = Journal(folder, blank_manifest(old, device))
            try:
                for i, job in journal.missing():
                    print(f"{i + 1}/{len(journal.manifest['jobs'])} {job['name']}", flush=True)
                    buffers = {name: old.read(f"{i}/{name}") for name in job["buffers"]}
                    journal.run(i, job, buffers, execute)
            finally:
                journal.close(old, capture)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        sys.exit(f"Cannot make {capture} from {inputs}: {error!r}. Check the disk and the copy.")
    return journal.manifest["refused"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulator", action="store_true", help="the GPU is not real silicon")
    simulated = parser.parse_args().simulator
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. Install its CUDA or ROCm build, on a machine that has one.")
    device = {
        "name": torch.cuda.get_device_name(),
        "architecture": str(triton.runtime.driver.active.get_current_target().arch),
        "simulated": simulated,
        "software": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "triton": triton.__version__,
            "runtime": torch.version.hip or torch.version.cuda,
        },
    }
    capture = Path(__file__).with_name("capture.zip")
    try:
        refused = record(capture.with_name("inputs.zip"), capture, device, on_gpu)
    except KeyboardInterrupt:
        sys.exit("Stopped. The results so far are kept; run this again to go on.")
    print(f"Wrote {capture}." if capture.exists() else "Nothing was captured.")
    if refused:
        lines = (f"Refused {name}: {reason}." for name, reason in refused.items())
        advice = "These kernels were checked with Triton 3.9. Another run tries only the refused."
        if device["architecture"] == "gfx1250-strict":
            advice = "gfx1250-strict lacks some instructions, so refusals are expected. " + advice
        sys.exit("\n".join([*lines, advice]))


if __name__ == "__main__":
    main()
