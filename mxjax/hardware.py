"""Models of GPU matrix units, for the `hardware=` argument of every matmul.

Each has an `evidence`. That of `gfx950` and `gfx1250` is `"inferred"`: no recording of either has
been published. `certain` tells which of their results do not depend on what is unknown.
"""

from mxjax._hardware.devices import (
    MODELS,
    ada,
    blackwell,
    blackwell_f8f6f4,
    gfx942,
    gfx950,
    gfx1250,
    hopper,
)
from mxjax._hardware.files import load, save
from mxjax._hardware.model import Model
from mxjax.ops.matmul import certain

__all__ = [
    "MODELS",
    "Model",
    "ada",
    "blackwell",
    "blackwell_f8f6f4",
    "certain",
    "gfx942",
    "gfx950",
    "gfx1250",
    "hopper",
    "load",
    "save",
]
