"""Each experiment's rows as Markdown."""

from collections.abc import Iterable

import mxjax as mx
from experiments import findings
from experiments.findings import grouped
from experiments.results import Row
from mxjax._src.table import markdown


def device(row: Row) -> str:
    """A device's name, marked if its model is only inferred."""
    model = mx.hardware.MODELS.get(row["device"])
    return str(model) if model and model.evidence == "inferred" else row["device"]


def quantizer(row: Row) -> str:
    return row["format"] + (f" ({row['scale_rule']})" if row["scale_rule"] else "")


def _table(rows: Iterable[Row], **columns: tuple[str, str]) -> str:
    return markdown((dict.fromkeys(columns) | row for row in rows), columns)


def direct_cast(rows: list[Row]) -> str:
    pairs = (
        {"name": name} | {f"{k}{int(r['activations'])}": v for r in group for k, v in r.items()}
        for name, group in grouped(rows, quantizer).items()
    )
    return _table(
        pairs,
        name=("format", ""),
        perplexity0=("weights: perplexity", ".2f"),
        kl0=("KL", ".4f"),
        perplexity1=("with activations: perplexity", ".2f"),
        kl1=("KL", ".4f"),
    )


def hardware(rows: list[Row]) -> str:
    return "\n\n".join(
        _table(
            group,
            format=(model, ""),
            device=("sums", ""),
            windows=("windows", "d"),
            above_bfloat16=("loss above BF16", "+.4f"),
            above_ideal=("loss above ideal", "+.4f"),
            kl=("KL", ".1e"),
            top1_changed=("top-1 changed", ".1%"),
        )
        for model, group in grouped(findings.hardware(rows), lambda row: row["model"]).items()
    )


def matmuls(rows: list[Row]) -> str:
    named = [row | {"device": device(row)} for row in rows]
    names = {"format": ("format", ""), "device": ("device", "")}
    in_a_model = _table(
        (row for row in named if "certain" in row),
        **names,
        differing=("differ", ".4%"),
        certain=("certain", ".4%"),
        bias=("bias", "+.1e"),
        shrinkage=("shrinkage", "+.1e"),
        error=("error", ".1e"),
        quantising_error=("error of quantising", ".1e"),
    )
    dots = grouped((row for row in named if "length" in row), lambda r: (r["values"], r["device"]))
    lengths = sorted({row["length"] for row in rows if "length" in row})
    long = _table(
        (
            group[0] | {f"k{row['length']}": row["relative_to_quantization"] for row in group}
            for group in dots.values()
        ),
        values=("values", ""),
        **names,
        **{f"k{length}": (f"K = {length}", ".1e") for length in lengths},
    )
    return f"{in_a_model}\n\n{long}"


def train(rows: list[Row]) -> str:
    return _table(
        findings.train(rows),
        recipe=("recipe", ""),
        loss=("held-out loss", ".3f"),
        above_float32=("above float32", "+.3f"),
    )


def train_devices(rows: list[Row]) -> str:
    return _table(
        findings.train_devices(rows),
        recipe=("recipe", ""),
        device=("sums", ""),
        seeds=("seeds", "d"),
        loss=("held-out loss", ".4f"),
        above_float32=("above float32", "+.4f"),
        above_ideal=("above ideal", "+.4f"),
    )


def four_bits(rows: list[Row]) -> str:
    return _table(
        findings.four_bits(rows),
        weights=("weights", ""),
        scheme=("scheme", ""),
        method=("method", ""),
        rate=("rate", "g"),
        perplexity=("perplexity", ".2f"),
        test=("KL", ".3f"),
        other=("KL, other text", ".3f"),
    )


def seeds(rows: list[Row]) -> str:
    base = {row["format"]: row for row in rows if row["name"] == "independent bits"}
    return _table(
        (r | {k: r[k] / base[r["format"]][k] for k in ("mixed_signs", "same_sign")} for r in rows),
        format=("format", ""),
        name=("random bits", ""),
        shrinkage=("shrinkage", "+.2%"),
        correlation=("neighbour correlation", "+.3f"),
        mixed_signs=("dot MSE, mixed signs", ".2f"),
        same_sign=("dot MSE, same sign", ".2f"),
    )
