"""`mxjax eval`: what each format, and each device, does to a language model's predictions."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.units.devices import as_arithmetic
from mxjax.cli.output import fail, print_json, print_table, progress, reporting_errors

Names = list[str] | None
Row = dict[str, Any]

NONE = "none"
# Each figure's heading, and the format of its value.
FIGURES = {
    "perplexity": ("perplexity", ".2f"),
    "loss_change": ("loss change", "+.4f"),
    "kl": ("KL", ".4f"),
    "top1": ("top-1 agreement", ".1%"),
}


def evaluate(
    source: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model's folder, or a Hub model as owner/name.")
    ],
    text: Annotated[Path, typer.Option(metavar="FILE", help="The text to predict, in UTF-8.")],
    weights: Annotated[
        Names,
        typer.Option(metavar="FORMAT", help="Such as nvfp4, or mxfp4:rceil; repeatable."),
    ] = None,
    activations: Annotated[
        Names,
        typer.Option(metavar="FORMAT", help="Likewise, or none. Default: as the checkpoint asks."),
    ] = None,
    hardware: Annotated[
        Names, typer.Option(metavar="DEVICE", help="Such as gfx950, or none; repeatable.")
    ] = None,
    exclude: Annotated[
        Names,
        typer.Option(metavar="PATTERN", help="Layers to keep, such as layers.0; repeatable."),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="What to compare with. Default: MODEL as it is."),
    ] = None,
    windows: Annotated[int, typer.Option(min=1, help="How many, from the text's start.")] = 16,
    length: Annotated[int, typer.Option(min=2, help="Tokens in each window.")] = 512,
    revision: Annotated[str | None, typer.Option(help="A Hub model's branch or commit.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Score a language model on a text, in each format.

    There is a row for the model as it is, and one for each combination of the given options.
    """
    from mxjax import models  # Flax is slow to import, and most commands do without it.
    from mxjax.models.loading import fetch
    from mxjax.models.text import read_text, tokenizer_of, windows_of

    with reporting_errors(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        changes = _combinations(weights, activations, hardware)
        if exclude and not any(changes):
            fail("--exclude applies to --weights, --activations or --hardware. Give one of them.")
        cut = functools.partial(windows_of, read_text(text), str(text), windows, length)
        tokens = cut(tokenizer_of(source, revision))
        folder, runs = fetch(source, revision), []
        if reference is None:
            changes = [{}, *filter(None, changes)]
        elif np.array_equal(tokens, cut(tokenizer_of(reference))):
            runs.append((reference, models.stream(reference)))
        else:
            fail(f"{reference!r} cuts the text into other tokens. Compare with MODEL's original.")
        for change in changes:
            kept = (change and exclude) or ()
            runs.append((source, models.stream(folder, **change, exclude=kept)))
        if length > (context := runs[-1][1].architecture.context or length):
            warnings.warn(f"The model was made for windows of {context:,} at most.", stacklevel=1)
        rows = _rows(runs, tokens)
    notes = [str(warning.message) for warning in caught if warning.category is UserWarning]
    report = {"text": str(text), "windows": windows, "length": length, "rows": rows}
    (print_json if as_json else _print)(report | {"notes": list(dict.fromkeys(notes))})


def _combinations(weights: Names, activations: Names, hardware: Names) -> list[Row]:
    """The arguments of `models.stream` for each combination."""

    def quantizer(text: str) -> Any:
        name, ruled, rule = text.partition(":")
        return Quantizer(name, rule) if ruled else name

    def choices(texts: Names, parse: Callable[[str], Any], none: Any = None) -> list[Any]:
        return [none if x == NONE else parse(x) for x in dict.fromkeys(texts or [])] or [None]

    options = {
        "weights": choices(weights, quantizer),
        "activations": choices(activations, quantizer, False),
        "hardware": choices(hardware, as_arithmetic),
    }
    chosen = (zip(options, values, strict=True) for values in itertools.product(*options.values()))
    return [{key: value for key, value in pairs if value is not None} for pairs in chosen]


def _rows(runs: list[tuple[str, Any]], tokens: np.ndarray) -> list[Row]:
    """Each model's scores against the first's. A model is let go once it is scored."""
    from mxjax.models import scoring

    for _, model in runs:  # Whatever is wrong with a later one shows before the work begins.
        scoring.check_comparable(model, runs[0][1])
        scoring.rehearse(model, tokens)
    rows, base, count = list[Row](), None, len(runs)
    while runs:
        name, model = runs.pop(0)
        bar = functools.partial(progress, description=f"Scoring {len(rows) + 1} of {count}")
        found = scoring.Pass.of(model, tokens, bar)
        score = found.score(base, functools.partial(progress, description="Predicting"))
        rows.append({"model": name, **found.census.settings(), **dataclasses.asdict(score)})
        base = base or found
        del found
    return rows


def _print(report: Row) -> None:
    rows = report["rows"]
    print(f"{rows[0]['tokens']:,} tokens of {report['text']!r}, from ", end="")
    print(f"{report['windows']:,} windows of {report['length']:,}.")
    names = ["model"] * (len({row["model"] for row in rows}) > 1) + ["weights", "activations"]
    names += ["hardware"] * any(row["hardware"] for row in rows)
    columns = {name: (name, "") for name in names} | {"bits_per_weight": ("bits", ".2f")}
    figures = [key for key in FIGURES if rows[-1][key] is not None]
    columns |= {key: (FIGURES[key][0], ">") for key in figures}
    print_table([row | {key: _figure(row, key) for key in figures} for row in rows], columns)
    against = " The last three columns compare with the first row." * (len(rows) > 1)
    print(f"± is one standard error over windows.{against}")
    for note in report["notes"]:
        print(note)


def _figure(row: Row, key: str) -> str | None:
    value, error, spec = row[key], row[f"{key}_error"], FIGURES[key][1]
    if value is None or math.isnan(error):
        return None if value is None else format(value, spec)
    return f"{value:{spec}} ± {error:{spec.lstrip('+')}}"
