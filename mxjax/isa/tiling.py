"""Rearrangements of a matrix that only reorder the digits of its indices."""

from mxjax._src.quantize.tiling import Tiling, tiles

__all__ = ["Tiling", "tiles"]
