"""Models of GPU matrix units, for the `hardware=` argument of every matmul.

Each has an `evidence`. That of `gfx1250` is `"inferred"`: only its unscaled form with float16
accumulators, `gfx1250_f16`, has been recorded. `certain` tells which results do not depend on what
is unknown. A `Kernel` adds split-K and promotion to float32 to any of them.
"""

from mxjax._src.matmul.ops import certain
from mxjax._src.units.builtin import (
    MODELS,
    ada,
    ada_f16,
    ampere,
    ampere_f16,
    blackwell,
    blackwell_f8f6f4,
    blackwell_f16,
    gfx942,
    gfx950,
    gfx1250,
    gfx1250_f16,
    hopper,
    hopper_f16,
    volta,
    volta_f16,
)
from mxjax._src.units.devices import Kernel
from mxjax._src.units.files import load, save
from mxjax._src.units.model import Model

__all__ = [
    "MODELS",
    "Kernel",
    "Model",
    "ada",
    "ada_f16",
    "ampere",
    "ampere_f16",
    "blackwell",
    "blackwell_f8f6f4",
    "blackwell_f16",
    "certain",
    "gfx942",
    "gfx950",
    "gfx1250",
    "gfx1250_f16",
    "hopper",
    "hopper_f16",
    "load",
    "save",
    "volta",
    "volta_f16",
]
