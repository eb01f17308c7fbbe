"""`mxjax compare`: what each format, and each device, does to a set of tensors."""

import collections
import concurrent.futures
import dataclasses
import fnmatch
import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import typer

from mxjax import checkpoint, hardware
from mxjax._src.formats import FORMATS, Format, as_format
from mxjax._src.measures import host, sweep, tensors, units
from mxjax._src.measures.windows import Unusable
from mxjax._src.table import by_reason, columns
from mxjax.cli.output import fail, print_json, print_table, progress, reporting_errors

DEVICE_ROWS = 512
THREADS = 2

FORMAT_COLUMNS = {
    "format": ("format", ""),
    **{key: column for key, column in columns(tensors.FormatError).items() if key != "quantizer"},
    "matmul_error": ("matmul error", ".2%"),
}


def compare(
    source: Annotated[
        str | None,
        typer.Argument(
            help="A .npy, .npz or .safetensors file, a model folder, or a Hugging Face model as "
            "owner/name. Without one, seeded random tensors are used."
        ),
    ] = None,
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format",
            help="A format to try; repeatable. Default: all but nf4, bfloat16, float16 and tf32.",
        ),
    ] = None,
    patterns: Annotated[
        list[str] | None,
        typer.Option("--tensors", help="A glob for tensor names, such as '*mlp*'; repeatable."),
    ] = None,
    axis: Annotated[
        int, typer.Option(help="The contracted axis: -1 for PyTorch weights, 0 for Flax kernels.")
    ] = -1,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit of a Hugging Face model.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Measure each format's and device's error on your tensors."""
    if source is None and revision is not None:
        fail("--revision needs a Hugging Face model. Give one as owner/name, or leave it out.")
    with reporting_errors():
        chosen = list(dict.fromkeys(map(as_format, formats or FORMATS)))
        found = _seeded() if source is None else checkpoint.load(source, revision=revision)
        report = _measure(found, _select(found, patterns), chosen, axis, bool(formats))
    report = {"source": source, "seeded": source is None, "axis": axis} | report
    (print_json if as_json else _print)(report)


def _seeded() -> dict[str, np.ndarray]:
    rng, shape = np.random.default_rng(0), (512, 1024)
    return {"gaussian": rng.standard_normal(shape), "heavy_tailed": rng.standard_t(4, shape)}


def _select(source: Mapping[str, Any], patterns: list[str] | None) -> list[str]:
    names: set[str] = set()
    for pattern in patterns or []:
        if not (found := {n for n in source if n == pattern or fnmatch.fnmatchcase(n, pattern)}):
            examples = ", ".join(map(repr, list(source)[:3]))
            fail(
                f"--tensors {pattern!r} matches no whole name. Use * freely; names are {examples}."
            )
        names |= found
    return [name for name in source if not patterns or name in names]


def _measure(
    source: Mapping[str, Any], names: list[str], formats: list[Format], axis: int, each_format: bool
) -> dict[str, Any]:
    decoded: collections.Counter[str] = collections.Counter()
    totals = [tensors.QuantizationError()] * len(formats)
    skipped, samples = {}, collections.defaultdict(list)
    wanted = math.ceil(DEVICE_ROWS / max(len(names), 1))
    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        # Compile before reading: short of memory, NumPy raises an error but the compiler aborts.
        list(pool.map(sweep.prepare, formats))
        for name in progress(names, "Quantising"):
            try:
                found = sweep.measure(source[name], axis, formats, wanted, pool)
            except Unusable as reason:
                skipped[name] = str(reason)
                continue
            if found.stored_as:
                decoded[found.stored_as.name] += 1
            totals = [total + error for total, error in zip(totals, found.errors, strict=True)]
            samples[found.sample.shape[1]].append(found.sample)
        if not samples:
            reasons = "; ".join(sorted(set(skipped.values()))) or "the source is empty"
            fail(f"No tensor can be quantised: {reasons}. Give finite floating-point tensors.")

        w = np.vstack(max(samples.values(), key=lambda parts: sum(map(np.size, parts))))
        x = tensors.activations(w.shape[1])
        jobs = [
            pool.submit(host.hardware_errors, x, w, format, models)
            for format, models in _pair_devices(formats, each_format).items()
        ]
        devices = [error for job in progress(jobs, "Multiplying") for error in job.result()]
    return {
        "tensors": len(names) - len(skipped),
        "decoded": dict(decoded),
        "values": int(totals[0].values),
        "skipped": skipped,
        "formats": [
            {key: getattr(total, key, format.name) for key in FORMAT_COLUMNS}
            for format, total in zip(formats, totals, strict=True)
        ],
        "device_matmul": [*x.shape, len(w)],
        "devices": [dataclasses.asdict(error) for error in devices],
    }


def _pair_devices(formats: list[Format], each_format: bool) -> dict[Format, list[hardware.Model]]:
    """Each device with the first format that it can multiply, or with each such format.

    Operands that fill FP8's range would overflow a float16 accumulator, so those are left out.
    """
    pairs = collections.defaultdict(list)
    for model in (m for m in hardware.MODELS.values() if m.result_format == "float32"):
        usable = [format for format in formats if model.can_multiply(format, format)]
        for format in usable if each_format else usable[:1]:
            pairs[format].append(model)
    return pairs


def _print(report: dict[str, Any]) -> None:
    origin = repr(report["source"])
    if report["seeded"]:
        origin = "No SOURCE given, so these are seeded Gaussian and heavy-tailed tensors"
    print(f"{origin}.\nTensors: {report['tensors']:,}. Values: {report['values']:,}. ", end="")
    print(f"Blocks run along axis {report['axis']}.")
    for format, count in report["decoded"].items():
        print(f"{count} were stored as {format}: their decoded values count as the originals.")
    for line in by_reason("Skipped", report["skipped"]):
        print(line)
    print_table(report["formats"], FORMAT_COLUMNS)
    if report["devices"]:
        m, k, n = report["device_matmul"]
        print(
            f"Each device against the exact sum, on {m} Gaussian rows x {n} sampled rows, K = {k}."
        )
        print_table(report["devices"], columns(units.HardwareError))
        print(
            "'error / quantising' is the device's RMS error over that of quantising the operands."
        )
        if any(row["evidence"] == "inferred" for row in report["devices"]):
            print("'inferred' models are hypotheses: those instructions have not been recorded.")
