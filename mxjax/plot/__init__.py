"""Figures. This package needs matplotlib, from the `plot` extra."""

from mxjax.plot.lanes import layout
from mxjax.plot.numbers import bits, noise, rounding
from mxjax.plot.results import curves, table

__all__ = ["bits", "curves", "layout", "noise", "rounding", "table"]
