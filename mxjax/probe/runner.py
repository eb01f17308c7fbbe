"""Runs the probes in inputs.zip on this machine's GPU, and writes capture.zip.

    python run.py [--simulator]

It needs PyTorch and Triton, and nothing of mxjax. Give the capture to `mxjax probe fit`.
"""

import argparse
import json
import platform
import re
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

VERSION = 1

# Every instruction that multiplies matrices, converts floats or does arithmetic on them.
ARITHMETIC = re.compile(
    r"^\s*(?:@\S+\s+)?((?:v_s?mfma|v_s?wmma|v_cvt|mma\.|wgmma\.mma|tcgen05\.mma)\S*"
    r"|v_\w*(?:add|sub|mul|fma|mac|mad|dot)\w*_b?f(?:16|32|64)\w*"
    r"|(?:add|sub|mul|fma|mad|cvt)\.\S*f(?:16|32|64)\S*)",
    re.MULTILINE,
)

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
    A_BYTES: tl.constexpr,
    B_BYTES: tl.constexpr,
    BLOCKS: tl.constexpr,
    A_NAME: tl.constexpr,
    B_NAME: tl.constexpr,
    A_TYPE: tl.constexpr,
    B_TYPE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
) -> None:
    """Multiplies rows of a by rows of b, one instruction deep, and keeps the diagonal."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    x = tl.load(a + row[:, None] * A_BYTES + tl.arange(0, A_BYTES)[None, :])
    w = tl.load(b + row[None, :] * B_BYTES + tl.arange(0, B_BYTES)[:, None])
    x, w = x.to(A_TYPE, bitcast=True), w.to(B_TYPE, bitcast=True)
    each = tl.broadcast_to(row[:, None], (ROWS, ROWS))
    start = tl.load(c + each).to(tl.float32, bitcast=True)
    if BLOCKS:
        blocks = row[:, None] * BLOCKS + tl.arange(0, BLOCKS)[None, :]
        s = tl.load(scale_a + blocks).to(SCALE_TYPE, bitcast=True)
        t = tl.load(scale_b + blocks).to(SCALE_TYPE, bitcast=True)
        d = tl.dot_scaled(x, s, A_NAME, w, t, B_NAME, start)
    else:
        d = tl.dot(x, w, start)
    tl.store(result + each, d.to(tl.int32, bitcast=True), mask=each == row[None, :])


class Refused(Exception):
    """A job cannot be run as the instruction that it names."""


def check_assembly(job: Job, assembly: str) -> None:
    """Without other arithmetic, each result is one instruction's, and c can only be its addend."""
    found = [name.removesuffix("_e64") for name in ARITHMETIC.findall(assembly)]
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
    for name, data in (buffers | {"result": bytes(job["result_bytes"])}).items():
        dtype = torch.int32 if name in ("words", "c", "result") else torch.uint8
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
    torch.frombuffer(result, dtype=torch.int32).copy_(arguments["result"])
    return bytes(result)


def on_gpu(job: Job, buffers: dict[str, bytes]) -> bytes:
    kernel, arguments = prepare(job, buffers, "cuda")
    compile_checked(job, kernel, arguments)
    return launch(job, kernel, arguments)


def record(inputs: Path, capture: Path, device: dict[str, Any], execute: Execute) -> dict[str, str]:
    """Writes the inputs and their results to `capture`. Returns why any job was refused."""
    if capture.exists():
        sys.exit(f"{capture} exists. Move it away first.")
    partial, refused = capture.with_name(f"{capture.name}.partial"), {}
    try:
        with (
            zipfile.ZipFile(inputs) as old,
            zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as new,
        ):
            manifest = json.loads(old.read("manifest.json"))
            if (manifest["format"], manifest["version"]) != ("mxjax probe inputs", VERSION):
                sys.exit(f"{inputs} is not for this runner. Use the two files as they were made.")
            if device["architecture"] not in manifest["architectures"]:
                sys.exit(
                    f"These probes are for {manifest['target']}, but this GPU is {device['name']} "
                    f"({device['architecture']}). Make them again with the right --target."
                )
            for i, job in enumerate(manifest["jobs"]):
                print(f"{i + 1}/{len(manifest['jobs'])} {job['name']}", flush=True)
                buffers = {name: old.read(f"{i}/{name}") for name in job["buffers"]}
                try:
                    buffers["result"] = execute(job, buffers)
                except Refused as reason:
                    refused[job["name"]] = str(reason)
                    continue
                for name, data in buffers.items():
                    new.writestr(f"{i}/{name}", data, compresslevel=1)
            manifest |= {"format": "mxjax capture", "device": device, "refused": refused}
            new.writestr("manifest.json", json.dumps(manifest, indent=1))
        if len(refused) < len(manifest["jobs"]):
            partial.replace(capture)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        sys.exit(f"Cannot make {capture} from {inputs}: {error!r}. Check the disk and the copy.")
    finally:
        partial.unlink(missing_ok=True)
    return refused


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
    refused = record(capture.with_name("inputs.zip"), capture, device, on_gpu)
    print(f"Wrote {capture}." if capture.exists() else "Nothing was captured.")
    if refused:
        lines = (f"Refused {name}: {reason}." for name, reason in refused.items())
        sys.exit("\n".join([*lines, "Try Triton 3.9, with which these kernels were checked."]))


if __name__ == "__main__":
    main()
