"""Published training recipes. Each runs its quantised matmuls on the `hardware` it is given.

`H16` is `Hadamard(16)`, and so on.
"""

from mxjax._src.training.recipes import (
    deepseek,
    mxfp4_amd,
    mxfp4_tseng,
    mxfp8,
    nvfp4,
    ocp,
    qat,
    quartet,
    quartet2,
    tetrajet,
)

__all__ = [
    "deepseek",
    "mxfp4_amd",
    "mxfp4_tseng",
    "mxfp8",
    "nvfp4",
    "ocp",
    "qat",
    "quartet",
    "quartet2",
    "tetrajet",
]
