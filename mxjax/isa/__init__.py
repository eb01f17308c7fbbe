"""AMD's microscaling instructions, as functions from registers to registers.

Registers are uint32, with any leading axes for more lanes or waves. Instructions do what the chip
does, which includes overflowing to NaN. Each states its `evidence`.
"""

from mxjax._src.quantize.tiling import Tiling
from mxjax.isa import gfx950, gfx1250, seeds, shuffles
from mxjax.isa.instruction import Instruction
from mxjax.isa.layout import Layout, Layouts, Location, pack_scales

INSTRUCTIONS = tuple(
    value
    for chip in (gfx950, gfx1250)
    for value in vars(chip).values()
    if isinstance(value, Instruction)
)
"""Every instruction of both chips."""

__all__ = [
    "INSTRUCTIONS",
    "Instruction",
    "Layout",
    "Layouts",
    "Location",
    "Tiling",
    "gfx950",
    "gfx1250",
    "pack_scales",
    "seeds",
    "shuffles",
]
