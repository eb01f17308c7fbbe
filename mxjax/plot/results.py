"""Tables of measurements, and curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mxjax._src.choices import check_choice
from mxjax._src.table import columns
from mxjax.plot.style import panels, series


def table(rows: Sequence[Any], *fields: str, log: bool = False) -> Figure:
    """Draws a table from `mxjax.analysis`, with a panel for each numeric field, or for `fields`.

    A layer's tensors share its line. Inferred models are drawn hollow. `log` applies to all but
    percentages.

    Returns:
        The figure.

    Raises:
        ValueError: If there are no rows, or a field is not one of their numeric ones.

    Examples:
        >>> import numpy as np
        >>> from mxjax import analysis, plot
        >>> x = np.random.default_rng(0).standard_normal((4, 32), np.float32)
        >>> figure = plot.table(analysis.format_errors(x, ["mxfp4"]), "sqnr_db", "clipped")
    """
    if not rows:
        raise ValueError("The table is empty. Measure something first.")
    known = columns(rows[0])
    numeric = [
        k for k, (_, spec) in known.items() if spec and any(vars(r)[k] is not None for r in rows)
    ]
    for field in fields:
        check_choice("field", field, numeric)
    text = [key for key, (_, spec) in known.items() if not spec and key != "tensor"]
    labels = [", ".join(getattr(row, key) for key in text) for row in rows]
    lines = list(dict.fromkeys(labels))
    kinds = list(dict.fromkeys(getattr(row, "tensor", "") for row in rows))
    shown = fields or numeric
    height = (0.2 + 0.08 * len(kinds)) * len(lines) + 1.2
    size = (2.6 * len(shown) + 0.075 * max(map(len, lines)) + 0.6, height)
    figure, [axes] = panels(1, len(shown), size, sharey=True)
    for ax, field in zip(axes, shown, strict=True):
        handles = {}
        for row, label in zip(rows, labels, strict=True):
            kind, fill = getattr(row, "tensor", ""), "none" if "inferred" in label else "full"
            value, style = getattr(row, field), series(kinds.index(kind))
            nudge = 0.15 * (kinds.index(kind) - (len(kinds) - 1) / 2)
            point = (np.nan if value is None else value, lines.index(label) + nudge)
            [handles[kind]] = ax.plot(*point, linestyle="", fillstyle=fill, **style)
        heading, spec = known[field]
        ax.set_xlabel(heading)
        if log and not spec.endswith("%"):
            ax.set_xscale("log")
        else:
            ax.xaxis.set_major_locator(MaxNLocator(4))
        if spec.endswith("%"):
            top = max(ax.dataLim.x1, 1e-3)
            ax.set_xlim(min(ax.dataLim.x0, 0) - 0.05 * top, 1.05 * top)
            ax.xaxis.set_major_formatter(PercentFormatter(1))
    axes[0].set_yticks(range(len(lines)), lines, parse_math=False)
    axes[0].set_ylim(len(lines) - 0.5, -0.5)
    if len(kinds) > 1:
        figure.legend(handles.values(), handles, loc="outside upper center", ncols=4, frameon=False)
    return figure


def curves(
    lines: Mapping[str, Any], x: Any = None, ax: Axes | None = None, **settings: Any
) -> Axes:
    """Draws named lines over `x`, or over their index. Names with "inferred" are dashed.

    `settings` go to `Axes.set`, such as `xlabel="step"` and `yscale="log"`.

    Returns:
        `ax`, or the axes of a new figure.

    Examples:
        >>> from mxjax import plot
        >>> ax = plot.curves({"float32": [3, 2, 1], "mxfp4": [3, 2.2, 1.3]}, xlabel="step")
    """
    ax = ax or panels(1, 1, (6.5, 3.6))[1].item()
    for index, (name, y) in enumerate(lines.items()):
        dashes = "--" if "inferred" in name else "-"
        style: dict[str, Any] = series(index) | {"markevery": max(len(y) // 10, 1), "markersize": 4}
        ax.plot(range(len(y)) if x is None else x, y, linestyle=dashes, label=name, **style)
    ax.set(**settings)
    ax.legend(frameon=False, fontsize="small")
    return ax
