"""The files that go to a GPU, and the one that comes back.

Both are zip archives of a `manifest.json` and, for job `i`, raw little-endian buffers `i/NAME`.
A runner that is killed leaves the manifest and the results in a folder, which can be read too.
"""

import dataclasses
import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from mxjax._src.choices import check_choice
from mxjax._src.files import PathLike, new_file_or_folder
from mxjax._src.units.builtin import MODELS
from mxjax._src.units.files import check_version
from mxjax._src.units.model import Input, Model
from mxjax.probe import questions
from mxjax.probe.conversions import Comparison, Convert
from mxjax.probe.jobs import Dot
from mxjax.probe.rows import Form, Rows
from mxjax.probe.targets import TARGETS, Job

VERSION = 2  # Version 1 kept every row on a diagonal, and had no unfinished jobs.
ROWS, LEADING_ROWS, MOST_ROWS = 2048, 1 << 15, 1 << 16
LARGEST_BUFFER = 1 << 26


def make(target: str, folder: PathLike, *, rows: int = ROWS, seed: int = 0) -> Path:
    """Writes `inputs.zip` and the runner, `run.py`, into a new folder.

    Args:
        target: `"gfx950"`, `"gfx1250"`, `"gfx942"`, `"blackwell"`, `"hopper"`, `"ada"` or
            `"ampere"`; or one of the last four with `_f16`, for float16 accumulators.
        folder: A folder that is empty or does not exist yet.
        rows: Dot products for each instruction and pair of formats: a multiple of 256 up to 65,536.
            A few leading forms, which the fit rests on, get at least 32,768.
        seed: Seeds the rows.

    Returns:
        The folder.

    Raises:
        FileExistsError: If the folder holds anything.
        ValueError: If there is no such target, or `rows` or `seed` is out of range.

    Examples:
        >>> import tempfile
        >>> from mxjax import probe
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     print(sorted(path.name for path in probe.make("hopper_f16", folder).iterdir()))
        ['inputs.zip', 'run.py']
    """
    check_choice("target", target := target.lower(), TARGETS)
    if rows not in range(256, MOST_ROWS + 1, 256) or seed < 0:
        raise ValueError(
            f"rows must be a multiple of 256 up to {MOST_ROWS}, and seed not negative; got {rows} "
            f"and {seed}."
        )
    jobs, leading = list[dict[str, Any]](), leaders(TARGETS[target].jobs())
    with new_file_or_folder(folder, overwrite=False) as new:
        new.mkdir()
        shutil.copyfile(Path(__file__).with_name("runner.py"), new / "run.py")
        with zipfile.ZipFile(
            new / "inputs.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as file:
            for i, job in enumerate(TARGETS[target].jobs()):
                rng = np.random.default_rng([seed, i])
                if isinstance(job, Convert):
                    launch, buffers = job.pack(rng)
                else:
                    count = max(rows, LEADING_ROWS) if job in leading else rows
                    near = built_in(target, job.form)
                    launch, buffers = job.pack(questions.draw(job.form, count, rng, near), rng)
                for name, buffer in buffers.items():
                    file.writestr(f"{i}/{name}", buffer.tobytes())
                jobs.append({"name": job.name, "buffers": list(buffers), **launch})
            manifest = {"format": "mxjax probe inputs", "version": VERSION, "target": target}
            manifest |= {"architectures": TARGETS[target].architectures, "seed": seed, "jobs": jobs}
            file.writestr("manifest.json", json.dumps(manifest, indent=1))
    return Path(folder)


def leaders(jobs: Iterable[Job]) -> list[Dot]:
    """The first form, and the first of each kind that is likely to take a path of its own."""
    families: dict[object, Dot] = {}
    for job in jobs:
        if isinstance(job, Dot):
            families.setdefault(job.family, job)
    return list(families.values())


def unit_for(model: Model, form: Form) -> Model | None:
    """The unit of `model` that multiplies a form's formats, if there is one."""
    pair = form[:2]
    listing = (unit for unit in model.units if pair in unit.inputs)
    # Instructions also take FP6 and FP4 without scales, which no tensor format does.
    with_scales = (
        unit
        for unit in model.units
        if any((Input(a.element), Input(b.element)) == pair for a, b in unit.inputs)
    )
    return next(listing, None) or next(with_scales, None)


def built_in(target: str, form: Form) -> Model:
    """The unit that a target is expected to use for a form."""
    return unit_for(MODELS[target], form) or MODELS[target]


@dataclasses.dataclass(frozen=True)
class Capture:
    """What a runner recorded.

    Attributes:
        device: Its name, architecture and software, and whether it was simulated.
        refused: Why the runner left a job out, by name.
        unfinished: The names of the other jobs that have no result.
        version: That of the file.
    """

    target: str
    device: dict[str, Any]
    dots: dict[Dot, Rows]
    conversions: list[Comparison]
    refused: dict[str, str]
    unfinished: list[str]
    version: int

    @property
    def from_silicon(self) -> bool:
        return self.device["simulated"] is False

    def __str__(self) -> str:
        software = ", ".join(f"{name} {v}" for name, v in self.device["software"].items())
        origin = "" if self.from_silicon else "simulated "
        return f"{self.target}, captured on {origin}{self.device['name']!r} with {software!r}."


def read(path: PathLike) -> Capture:
    """Opens a capture, or a killed run's folder, and compares its conversions with `mxjax.isa`."""
    source = Path(os.path.expanduser(path))
    journal = source / "capture.partial" if source.is_dir() else None
    if journal and not journal.is_dir():
        raise ValueError(f"{str(path)!r} holds no unfinished run. Give the capture.zip itself.")
    with (source / "inputs.zip" if journal else source).open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as file:
                if any(member.file_size > LARGEST_BUFFER for member in file.infolist()):
                    raise ValueError(f"a member is over {LARGEST_BUFFER >> 20} MiB")
                if journal:
                    return _read_journal(journal, file)
                return _read(json.loads(file.read("manifest.json")), file.read)
        except (
            ValueError, TypeError, LookupError, AttributeError, EOFError, RuntimeError, OSError,
            zipfile.BadZipFile, zlib.error,
        ) as error:  # fmt: skip
            raise ValueError(
                f"{str(path)!r} is not a whole capture: {str(error).strip('.')}. Give the "
                "capture.zip that run.py wrote on the GPU, or copy it again."
            ) from error


def _read_journal(journal: Path, inputs: zipfile.ZipFile) -> Capture:
    def member(name: str) -> bytes:
        index, buffer = name.split("/")
        return (journal / index).read_bytes() if buffer == "result" else inputs.read(name)

    manifest = json.loads((journal / "manifest.json").read_text())
    made = json.loads(inputs.read("manifest.json"))
    if any(manifest[key] != made[key] for key in ("seed", "jobs")):
        raise ValueError("its results are for another inputs.zip")
    jobs = enumerate(manifest["jobs"])
    unfinished = [job["name"] for i, job in jobs if not (journal / str(i)).exists()]
    return _read(manifest | {"unfinished": unfinished}, member)


def _read(manifest: Any, member: Callable[[str], bytes]) -> Capture:
    version = 1 if manifest.get("version") == 1 else VERSION
    check_version(manifest, "mxjax capture", version)
    target, device = manifest["target"], manifest["device"]
    check_choice("target", target, TARGETS)
    if device["architecture"] not in TARGETS[target].architectures:
        raise ValueError(f"it is for {target}, but was run on {device['architecture']!r}")
    refused = dict(manifest["refused"])
    unfinished = [name for name in manifest.get("unfinished", []) if name not in refused]
    capture = Capture(target, device, {}, [], refused, unfinished, version)
    str(capture)  # Fails here if the device is not described in full.
    known = {job.name: job for job in TARGETS[target].jobs()}
    for i, entry in enumerate(manifest["jobs"]):
        if (job := known.pop(entry["name"], None)) is None:
            raise ValueError(f"{entry['name']!r} is repeated, or is no job for {target}")
        if job.name in refused or job.name in unfinished:
            continue
        names = {*entry["buffers"], "result"}
        buffers = {name: np.frombuffer(member(f"{i}/{name}"), np.uint8) for name in names}
        if isinstance(job, Convert):
            capture.conversions.append(job.compare(buffers))
        elif len(rows := job.unpack(buffers, version)) < 256:
            raise ValueError(f"{job.name!r} has too few rows")
        else:
            capture.dots[job] = rows
    return capture
