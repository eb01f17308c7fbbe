"""`python -m experiments.figures RESULTS FIGURES` draws the manual's figures from saved results."""

import json
from pathlib import Path

import numpy as np
import typer
from matplotlib.figure import Figure

from experiments import tables
from experiments.results import Row
from mxjax import plot
from mxjax.plot.style import panels, series


def direct_cast(rows: list[Row]) -> Figure:
    groups = tables.grouped((row for row in rows if "kl" in row), tables.quantizer)
    names = sorted(groups, key=lambda name: groups[name][-1]["kl"])
    figure, [[ax]] = panels(1, 1, (7, 4.6))
    for i, label in enumerate(("weights", "weights and activations")):
        ax.plot([groups[name][i]["kl"] for name in names], names, ls="", label=label, **series(i))
    ax.set(xscale="log", xlabel="KL divergence from float32 (nats per token)", title="Direct cast")
    ax.invert_yaxis()
    ax.legend(loc="lower left")
    return figure


def hardware(rows: list[Row]) -> Figure:
    figure, [[left, right]] = panels(1, 2, (11, 4.4))
    dots = tables.grouped((row for row in rows if row.get("values") == "gaussian"), tables.device)
    errors = {}
    for name, group in dots.items():
        label = name + ", unpromoted" * (group[0]["device"] in ("hopper", "ada"))
        errors[label] = [row["relative_to_quantization"] for row in group]
    plot.curves(
        errors,
        sorted({row["length"] for row in rows if "length" in row}),
        left,
        xscale="log",
        yscale="log",
        xlabel="K (products per dot product)",
        ylabel="RMS error over that of quantising",
        title="One Gaussian FP8 matmul: device against ideal",
        ylim=(1e-10, 0.3),
    )
    left.legend(loc="lower right", ncols=2, frameon=False, fontsize=7.5, columnspacing=1)
    runs = {tables.device(r): r for r in rows if "drift" in r and r["format"] == "mxfp8_e4m3"}
    ideal = runs.pop("ideal")["drift"]
    lines = {f"{name} against ideal": row["drift"] for name, row in runs.items()}
    plot.curves(
        lines | {"ideal against float32": ideal},
        range(1, len(ideal) + 1),
        right,
        yscale="log",
        xlabel="layer",
        ylabel="relative distance between hidden states",
        title="A language model in MXFP8",
    )
    return figure


def train(rows: list[Row]) -> Figure:
    gaps = {name: gap for name, gap in tables.gaps(rows).items() if name != "float32"}
    figure, [[ax]] = panels(1, 1, (7, 3.8))
    for name in sorted(gaps, key=lambda name: np.mean(gaps[name])):
        fill = "none" if "inferred" in name else "full"
        ax.plot(gaps[name], [name] * len(gaps[name]), fillstyle=fill, linewidth=1, **series(0))
    ax.axvline(0, color="0.4", linewidth=0.8)
    ax.set(xlabel="held-out loss above float32 (nats per character)", title="One point per seed")
    ax.invert_yaxis()
    return figure


def main(results: Path, figures: Path) -> None:
    """Draw each NAME.json in RESULTS that has a figure as FIGURES/NAME.png."""
    for draw in (direct_cast, hardware, train):
        if (path := results / f"{draw.__name__}.json").exists():
            rows = json.loads(path.read_bytes())["rows"]
            draw(rows).savefig(figures / f"{draw.__name__}.png", dpi=110)


if __name__ == "__main__":
    typer.run(main)
