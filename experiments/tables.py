"""Each experiment's rows as Markdown."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any

import mxjax as mx
from experiments.results import Row
from mxjax._src.table import markdown


def grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def device(row: Row) -> str:
    """A device's name, with its evidence."""
    if "evidence" in row:
        return f"{row['device']} ({row['evidence']})"
    return str(mx.hardware.MODELS.get(row["device"], row["device"]))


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
    named = [row | {"device": device(row)} for row in rows]
    names = {"format": ("format", ""), "device": ("device", "")}
    matmuls = _table(
        (row for row in named if "certain" in row),
        **names,
        differing=("differ", ".4%"),
        certain=("certain", ".4%"),
        bias=("bias", "+.1e"),
        shrinkage=("shrinkage", "+.1e"),
        error=("error", ".1e"),
        quantising_error=("error of quantising", ".1e"),
    )
    model = _table(
        (
            row
            | {"against": "float32" if row["device"] == "ideal" else "ideal"}
            | {"change": f"{row['loss_change']:+.3f} ± {row['loss_change_error']:.3f}"}
            for row in named
            if "perplexity" in row
        ),
        **names,
        perplexity=("perplexity", ".2f"),
        against=("against", ""),
        change=("loss change", "s"),
        kl=("KL", ".4f"),
        top1_changed=("top-1 changed", ".1%"),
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
    return f"{matmuls}\n\n{model}\n\n{long}"


def gaps(rows: list[Row]) -> dict[str, list[float]]:
    """Each recipe's losses above those of float32 from the same seeds."""
    base = {row["seed"]: row["loss"] for row in rows if row["recipe"] == "float32"}
    groups = grouped(rows, lambda row: row["recipe"])
    return {name: [row["loss"] - base[row["seed"]] for row in g] for name, g in groups.items()}


def train(rows: list[Row]) -> str:
    def spread(values: list[float], sign: str) -> str:
        deviation = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
        return f"{statistics.mean(values):{sign}.3f}{deviation}"

    return _table(
        (
            {"recipe": name, "seeds": len(group), "loss": spread([r["loss"] for r in group], "")}
            | ({} if name == "float32" else {"gap": spread(gaps(rows)[name], "+")})
            for name, group in grouped(rows, lambda row: row["recipe"]).items()
        ),
        recipe=("recipe", ""),
        seeds=("seeds", "d"),
        loss=("held-out loss", "s"),
        gap=("above float32", "s"),
    )


def recovery(rows: list[Row]) -> str:
    return _table(
        rows,
        method=("fine-tuning", ""),
        float32=("perplexity in float32", ".2f"),
        mxfp4=("perplexity in MXFP4", ".2f"),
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
