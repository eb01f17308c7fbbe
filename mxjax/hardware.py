"""Models of GPU matrix units, for the `hardware=` argument of every matmul.

Each has an `evidence`. That of `gfx1250` is `"inferred"`: only its unscaled form with float16
accumulators, `gfx1250_f16`, has been recorded. `certain` tells which results do not depend on what
is unknown.
"""

from mxjax._src.matmul.ops import certain
from mxjax._src.units.devices import (
    MODELS,
    ada,
    blackwell,
    blackwell_f8f6f4,
    gfx942,
    gfx950,
    gfx1250,
    gfx1250_f16,
    hopper,
)
from mxjax._src.units.files import load, save
from mxjax._src.units.model import Model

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
    "gfx1250_f16",
    "hopper",
    "load",
    "save",
]
