"""Which lane holds what."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from mxjax.isa import Layout
from mxjax.plot.style import COLOURS

_AXES = {
    "a": ("m", "k"),
    "b": ("k", "n"),
    "c": ("m", "n"),
    "scale_a": ("m", "block"),
    "scale_b": ("block", "n"),
}


def layout(operand: Layout, ax: Axes | None = None) -> Axes:
    """Draws a matrix, with the lane and the registers or bytes that hold each run of it.

    Args:
        operand: One of a matrix instruction's `layouts()`.
        ax: Where to draw; by default, on a new figure.

    Returns:
        The axes, whose title names the instruction and the format.

    Examples:
        >>> from mxjax import isa, plot
        >>> layouts = isa.gfx950.mfma_scale_f32_16x16x128_f8f6f4.layouts(b_format="e2m1")
        >>> print(plot.layout(layouts.b).get_title())
        gfx950 mfma_scale_f32_16x16x128_f8f6f4
        b in e2m1: lane (L), register (v)
    """
    runs = [(lane, *run) for lane in operand.lanes for run in operand.runs(lane)]
    (height, width), tall = operand.shape, len(runs[0][1]) > 1
    if ax is None:
        across, down = width / len(runs[0][2]), height / len(runs[0][1])
        size = (0.24 * across, 1.2 * down) if tall else (1.2 * across, 0.24 * down)
        _, ax = plt.subplots(figsize=(max(size[0] + 1, 4), size[1] + 1.2), layout="constrained")
    for lane, rows, columns in runs:
        corner = (columns.start - 0.5, rows.start - 0.5)
        colour = (COLOURS[lane // 16], 0.35)
        ax.add_patch(Rectangle(corner, len(columns), len(rows), fc=colour, ec="white"))
        first, last = operand.locate(rows[0], columns[0]), operand.locate(rows[-1], columns[-1])
        unit, span = "v", (first.register, last.register)
        if operand.name.startswith("scale"):
            unit, span = "byte ", (first.slot, last.slot)
        text = f"L{lane} {unit}{'-'.join(map(str, dict.fromkeys(span)))}"
        centre = corner[0] + len(columns) / 2, corner[1] + len(rows) / 2
        ax.text(*centre, text, ha="center", va="center", size=8, rotation=90 * tall)
    ax.set_xticks(sorted({columns.start for _, _, columns in runs}))
    ax.set_yticks(sorted({rows.start for _, rows, _ in runs}))
    ax.tick_params(labelsize=7)
    ax.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
    ax.set(ylabel=_AXES[operand.name][0], xlabel=_AXES[operand.name][1])
    name = f"{operand.name} in {operand.format}" if operand.format else operand.name
    ax.set_title(
        f"{operand.instruction}\n{name}: lane (L){', register (v)' * (unit == 'v')}", size=10
    )
    return ax
