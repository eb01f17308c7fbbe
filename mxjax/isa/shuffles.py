"""The orders in which kernels keep scales and weights in memory.

Each is a `Tiling` of a row-major byte matrix, with `shuffle` and `unshuffle`. Columns are blocks
along K for scales, and bytes along K for weights.
"""

from mxjax._src.quantize.shuffles import SCALE_TILINGS, blocked
from mxjax._src.quantize.tiling import Tiling, tiles

__all__ = [
    "blocked",
    "blocked_128x4",
    "gate_up_gfx950",
    "gate_up_gfx1250",
    "gfx950_scale_16x16",
    "gfx950_scale_32x32",
    "gfx1250_scale_16x4",
    "gfx1250_scale_32x4",
    "gfx1250_scale_32x8",
    "tiles",
    "weight_bytes_16x16",
    "weight_bytes_32x16",
]

gfx950_scale_16x16 = SCALE_TILINGS["gfx950_scale_16x16"]
"""Lane `l` loads word `l` of a tile, for four MFMAs with selector `2 * (K step) + (row half)`."""

gfx950_scale_32x32 = SCALE_TILINGS["gfx950_scale_32x32"]
"""Lane `l` loads word `l` of a tile, for four MFMAs whose selector is the K step."""

gfx1250_scale_32x4 = SCALE_TILINGS["gfx1250_scale_32x4"]
"""Lane `l` loads word `l`: a 32-row A, or two 16-row operands through selectors 0 and 1."""

gfx1250_scale_32x8 = SCALE_TILINGS["gfx1250_scale_32x8"]
"""The same for blocks of 16, which take two words a lane."""

gfx1250_scale_16x4 = SCALE_TILINGS["gfx1250_scale_16x4"]
"""The default of AITER's Triton GEMM."""

weight_bytes_16x16 = tiles(16, 16)
"""The usual order of 4-bit and 8-bit weights on both chips."""

weight_bytes_32x16 = tiles(32, 16)
"""Weights for gfx950's 32x32x64 instruction."""

blocked_128x4 = SCALE_TILINGS["blocked_128x4"]
"""NVIDIA's order for block scales, and Triton's on gfx1250."""


def _gate_up(rows: int, run: int) -> Tiling:
    if rows <= 0 or rows % (2 * run):
        raise ValueError(f"rows must be a positive multiple of {2 * run}; got {rows}.")
    return Tiling((2, rows // (2 * run), run), (), (0, 2, 1, 3, 4))


def gate_up_gfx950(rows: int) -> Tiling:
    """Returns the order that alternates 16 rows of a fused gate with 16 of its up projection.

    Raises:
        ValueError: If `rows` is not a positive multiple of 32.

    Examples:
        >>> from mxjax.isa import shuffles
        >>> print(shuffles.gate_up_gfx950(64).offsets((64, 1))[::16, 0])
        [ 0 32 16 48]
    """
    return _gate_up(rows, 16)


def gate_up_gfx1250(rows: int) -> Tiling:
    """Returns the order that alternates the rows of a fused gate with those of its up projection.

    Raises:
        ValueError: If `rows` is not positive and even.

    Examples:
        >>> from mxjax.isa import shuffles
        >>> print(shuffles.gate_up_gfx1250(4).offsets((4, 1))[:, 0])
        [0 2 1 3]
    """
    return _gate_up(rows, 1)
