"""`mxjax compare`: what each format, and each device, does to a set of tensors."""

import collections
import concurrent.futures
import dataclasses
import fnmatch
import json
import math
from collections.abc import Mapping
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
import typer

from mxjax import checkpoint, hardware
from mxjax._measures import tensors, units
from mxjax._table import by_reason, columns
from mxjax.cli.output import fail, print_table, progress, reporting_errors
from mxjax.formats import FORMATS, Format, as_format
from mxjax.ops.array import MXArray
from mxjax.ops.quantize import dequantize

DEVICE_ROWS = 512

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
        typer.Option("--format", help="A format to try; repeatable. Default: all."),
    ] = None,
    patterns: Annotated[
        list[str] | None,
        typer.Option("--tensors", help="A glob for tensor names, such as '*mlp*'; repeatable."),
    ] = None,
    axis: Annotated[
        int, typer.Option(help="The contracted axis: -1 for PyTorch weights, 0 for Flax kernels.")
    ] = -1,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Measure the error of each format on your tensors, and of each device's arithmetic."""
    with reporting_errors():
        chosen = list(dict.fromkeys(map(as_format, formats or FORMATS)))
        found = _seeded() if source is None else checkpoint.load(source)
        report = _measure(found, _select(found, patterns), chosen, axis, bool(formats))
    report = {"source": source, "seeded": source is None, "axis": axis} | report
    if as_json:  # JSON has no infinity, which is the SQNR of an exact format.
        print(json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2))
    else:
        _print(report)


class Unusable(Exception):
    """Why a tensor is skipped."""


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


def _as_rows(tensor: Any, axis: int) -> np.ndarray:
    """A tensor as float32 rows that run along `axis`."""
    tensor = np.asarray(dequantize(tensor)) if isinstance(tensor, MXArray) else tensor
    if not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise Unusable(f"not floating-point ({tensor.dtype})")
    if tensor.itemsize == 1:
        raise Unusable(f"already quantised ({tensor.dtype})")
    if tensor.size == 0 or not -tensor.ndim <= axis < tensor.ndim:
        raise Unusable(f"no values along axis {axis}")
    with np.errstate(over="ignore"):
        rows = np.moveaxis(tensor, axis, -1).reshape(-1, tensor.shape[axis]).astype(np.float32)
    if not np.isfinite(rows).all():
        raise Unusable("NaN, infinite or beyond float32")
    return rows


def _measure(
    source: Mapping[str, Any], names: list[str], formats: list[Format], axis: int, each_format: bool
) -> dict[str, Any]:
    decoded: collections.Counter[str] = collections.Counter()
    totals = [tensors.QuantizationError()] * len(formats)
    skipped, samples = {}, collections.defaultdict(list)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:  # One compiles while the other traces.
        for name in progress(names, "Quantising"):
            try:
                rows = _as_rows(tensor := source[name], axis)
            except Unusable as reason:
                skipped[name] = str(reason)
                continue
            if isinstance(tensor, MXArray):
                decoded[tensor.format.name] += 1
            errors = pool.map(
                tensors.quantization_error, [jnp.asarray(rows)] * len(formats), formats
            )
            totals = [total + error for total, error in zip(totals, errors, strict=True)]
            stride = math.ceil(len(rows) / math.ceil(DEVICE_ROWS / len(names)))
            sample = rows[::stride, : tensors.PROBE_SIZE]
            samples[sample.shape[1]].append(sample.copy())
        if not samples:
            reasons = "; ".join(sorted(set(skipped.values()))) or "the source is empty"
            fail(f"No tensor can be quantised: {reasons}. Give finite floating-point tensors.")

        w = max(map(np.vstack, samples.values()), key=np.size).T
        x = tensors.activations(len(w))
        jobs = [
            pool.submit(units.hardware_errors, x, w, format, models)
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
        "device_matmul": [len(x), *w.shape],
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
