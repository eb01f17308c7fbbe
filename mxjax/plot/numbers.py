"""What happens to single numbers: their rounding, their noise and their bits."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
from jax.typing import ArrayLike
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mxjax._src.measures.units import Stage
from mxjax.plot.style import COLOURS, panels

POINTS = 4000


def rounding(x: ArrayLike, rounded: Mapping[str, ArrayLike]) -> Figure:
    """Draws what each value of `x` became, in a panel for each named rounding of it.

    Returns:
        The figure.

    Examples:
        >>> import numpy as np
        >>> from mxjax import plot
        >>> x = np.linspace(-4, 4, 256)
        >>> plot.rounding(x, {"nearest": np.rint(x), "down": np.floor(x)})
        <Figure size 580x300 with 2 Axes>
    """
    figure, [axes] = panels(1, len(rounded), (2.7 * len(rounded) + 0.4, 3), sharey=True)
    for ax, (name, y) in zip(axes, rounded.items(), strict=True):
        ax.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
        ax.plot(*(np.ravel(t)[:POINTS] for t in (x, y)), ".", color=COLOURS[0], markersize=2)
        ax.set(title=name, xlabel="value")
    axes[0].set_ylabel("quantised value")
    return figure


def noise(x: ArrayLike, rounded: Mapping[str, ArrayLike]) -> Figure:
    """For each named rounding of `x`, draws the mean error in magnitude, and pairs of errors.

    Unbiased rounding has a flat mean. Independent rounding fills the four quadrants alike.

    Returns:
        The figure, with a column for each rounding.

    Examples:
        >>> import numpy as np
        >>> from mxjax import plot
        >>> x = np.random.default_rng(0).standard_normal(4096)
        >>> plot.noise(x, {"truncated": np.trunc(x)})
        <Figure size 310x500 with 2 Axes>
    """
    figure, axes = panels(
        2, len(rounded), (2.5 * len(rounded) + 0.6, 5), sharey="row", sharex="row"
    )
    magnitudes = np.abs(np.asarray(x, float)).ravel()
    runs = np.array_split(np.argsort(magnitudes), 60)
    for (above, below), (name, y) in zip(axes.T, rounded.items(), strict=True):
        errors = np.abs(np.asarray(y, float)).ravel() - magnitudes
        above.plot(
            *([t[run].mean() for run in runs] for t in (magnitudes, errors)), color=COLOURS[0]
        )
        above.set(title=name, xlabel="magnitude")
        pairs = errors.reshape(-1, 2)[:POINTS].T
        below.plot(*pairs, ".", color=COLOURS[1], markersize=2, alpha=0.5)
        below.set(xlabel="error of value 2i")
    axes[0, 0].set_ylabel("mean error in magnitude")
    axes[1, 0].set_ylabel("error of value 2i + 1")
    return figure


def _powers(value: float) -> list[int]:
    """The exponents of the set bits of a number's magnitude."""
    numerator, denominator = Fraction(abs(value)).as_integer_ratio()
    shift = denominator.bit_length() - 1
    return [i - shift for i in range(numerator.bit_length()) if numerator >> i & 1]


def bits(stages: Sequence[Stage]) -> Figure:
    """Draws the set bits of each term from `analysis.dot_stages`, before and after it is cut.

    Returns:
        The figure, with a row for each finite term.

    Examples:
        >>> import numpy as np, mxjax as mx
        >>> from mxjax import analysis, plot
        >>> a = mx.quantize(np.float32([[96, -1.625, 0.34375]]), "mxfp8")
        >>> figure = plot.bits(analysis.dot_stages(a, a.mT, hardware="gfx950"))
    """
    finite = [stage for stage in stages if math.isfinite(stage.kept)]
    figure, [[ax]] = panels(1, 1, (9, 0.27 * len(finite) + 1.5))
    legend = {"kept": COLOURS[0], "lost": COLOURS[1], "set by rounding": COLOURS[2]}
    for row, stage in enumerate(finite):
        exact, kept = set(_powers(stage.exact)), set(_powers(stage.kept))
        groups = (exact & kept, exact - kept, kept - exact)
        for powers, colour in zip(groups, legend.values(), strict=True):
            boxes = [(power - 0.45, 0.9) for power in powers]
            ax.broken_barh(boxes, (row - 0.4, 0.8), color=colour)
    several = len({stage.step for stage in finite}) > 1
    names = [
        f"{f'step {s.step}: ' * several}{s.term} ({'-' if s.exact < 0 else '+'})" for s in finite
    ]
    ax.set_yticks(range(len(names)), names)
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set(
        xlabel="bit's place (power of two)", title=stages[0].device, ylim=(len(names) - 0.4, -0.6)
    )
    ax.invert_xaxis()
    handles = [Patch(color=colour, label=name) for name, colour in legend.items()]
    figure.legend(handles=handles, loc="outside right upper", frameon=False)
    return figure
