"""`python -m experiments.figures RESULTS FIGURES` draws the manual's figures from saved results."""

from pathlib import Path
from typing import Any

import numpy as np
import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments import findings, tables
from experiments.findings import grouped
from experiments.results import Row, read
from mxjax import plot
from mxjax.plot.style import panels, series


def _intervals(ax: Axes, lines: dict[str, dict[str, Any]], **settings: Any) -> None:
    """For each series, its estimates by label, with their intervals."""
    labels = list(dict.fromkeys(label for line in lines.values() for label in line))
    for i, (name, line) in enumerate(lines.items()):
        places = [labels.index(label) + 0.22 * (i - (len(lines) - 1) / 2) for label in line]
        means, margins = zip(*(x or (np.nan, np.nan) for x in line.values()), strict=True)
        ax.errorbar(means, places, xerr=margins, ls="", ms=4, capsize=2, label=name, **series(i))
    ax.set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.5, -0.5))
    ax.set(**settings)
    ax.axvline(0, color="0.4", linewidth=0.8)
    ax.locator_params("x", nbins=5)


def _legend(figure: Figure) -> Figure:
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=3, frameon=False)
    return figure


def hardware(rows: list[Row]) -> Figure:
    found = [row for row in findings.hardware(rows) if row["above_ideal"]]
    models = grouped(found, lambda row: row["model"])
    figure, [axes] = panels(1, len(models), (3 + 3 * len(models), 3.6), sharex=True, sharey=True)
    bases = {"above ideal sums": "above_ideal", "above the chip's BF16": "above_bfloat16"}
    for ax, (model, group) in zip(axes, models.items(), strict=True):
        lines = {
            name: {f"{row['format']}, {row['device']}": row[key] for row in group}
            for name, key in bases.items()
        }
        _intervals(ax, lines, title=model, xlabel="loss (nats per token)")
    return _legend(figure)


def train_devices(rows: list[Row]) -> Figure:
    found = [row for row in findings.train_devices(rows) if row["above_float32"]]
    figure, [axes] = panels(1, 2, (9, 3.2), sharex=True, sharey=True)
    for ax, base in zip(axes, ("float32", "ideal"), strict=True):
        line = {f"{row['recipe']}, {row['device']}": row[f"above_{base}"] for row in found}
        _intervals(ax, {base: line}, xlabel=f"held-out loss above {base} (nats per character)")
    return figure


def train(rows: list[Row]) -> Figure:
    gaps = {r["recipe"]: r["above_float32"] for r in findings.train(rows) if r["above_float32"]}
    figure, [[ax]] = panels(1, 1, (7, 3.6))
    ranked = dict(sorted(gaps.items(), key=lambda item: item[1]))
    _intervals(ax, {"": ranked}, xlabel="held-out loss above float32 (nats per character)")
    return figure


def four_bits(rows: list[Row]) -> Figure:
    methods = grouped(findings.four_bits(rows), lambda row: row["method"])
    figure, [axes] = panels(1, 2, (9.5, 3.8), sharex=True, sharey=True)
    titles = {"test": "The kind of text that was fitted", "other": "Another kind"}
    for ax, (text, title) in zip(axes, titles.items(), strict=True):
        lines = {
            method: {f"{row['weights']} {row['scheme']}": row[text] for row in group}
            for method, group in methods.items()
        }
        _intervals(ax, lines, title=title, xlabel="KL from float32 (nats per token)")
    return _legend(figure)


def matmuls(rows: list[Row]) -> Figure:
    dots = grouped((row for row in rows if row.get("values") == "gaussian"), tables.device)
    figure, [[ax]] = panels(1, 1, (6.5, 4.2))
    plot.curves(
        {name: [row["relative_to_quantization"] for row in group] for name, group in dots.items()},
        sorted({row["length"] for row in rows if "length" in row}),
        ax,
        xscale="log",
        yscale="log",
        xlabel="K (products per dot product)",
        ylabel="RMS error over that of quantising",
        title="One Gaussian FP8 matmul: device against ideal",
        ylim=(1e-10, 0.3),
    )
    ax.legend(loc="lower right", ncols=2, frameon=False, fontsize=8, columnspacing=1)
    return figure


def direct_cast(rows: list[Row]) -> Figure:
    groups = grouped((row for row in rows if "kl" in row), tables.quantizer)
    names = sorted(groups, key=lambda name: groups[name][-1]["kl"])
    figure, [[ax]] = panels(1, 1, (7, 4.6))
    for i, label in enumerate(("weights", "weights and activations")):
        ax.plot([groups[name][i]["kl"] for name in names], names, ls="", label=label, **series(i))
    ax.set(xscale="log", xlabel="KL divergence from float32 (nats per token)", title="Direct cast")
    ax.invert_yaxis()
    ax.legend(loc="lower left")
    return figure


def main(results: Path, figures: Path) -> None:
    """Draw each NAME.jsonl in RESULTS that has a figure as FIGURES/NAME.png."""
    for draw in (hardware, train_devices, four_bits, matmuls, train, direct_cast):
        if (path := results / f"{draw.__name__}.jsonl").exists():
            draw(read(path)).savefig(figures / f"{draw.__name__}.png", dpi=110)


if __name__ == "__main__":
    typer.run(main)
