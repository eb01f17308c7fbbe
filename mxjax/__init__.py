"""Microscaled numbers in JAX: quantisers, scaled matmuls and training recipes."""

import importlib as _importlib
from types import ModuleType as _Module

from mxjax import hardware, recipes, stages
from mxjax._src.formats import Element, Format
from mxjax._src.matmul.ops import scaled_matmul
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.ops import dequantize, fake_quantize, quantize
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.rewriting.transform import transform
from mxjax._src.training.dot import dot_general
from mxjax._src.training.einsum import einsum
from mxjax._src.training.hadamard import Hadamard
from mxjax._src.training.ragged import ragged_dot
from mxjax._src.training.recipe import Matmul, Recipe

__version__ = "0.2.0"

__all__ = [
    "Element",
    "Format",
    "Hadamard",
    "MXArray",
    "Matmul",
    "Quantizer",
    "Recipe",
    "dequantize",
    "dot_general",
    "einsum",
    "fake_quantize",
    "hardware",
    "quantize",
    "ragged_dot",
    "recipes",
    "scaled_matmul",
    "stages",
    "transform",
]
_LAZY = (
    "analysis",
    "checkpoint",
    "isa",
    "linen",
    "models",
    "nnx",
    "plot",
    "probe",
    "ptq",
    "testing",
)


def __getattr__(name: str) -> _Module:
    """Imports the other public modules when they are first used."""
    if name not in _LAZY:
        raise AttributeError(f"module 'mxjax' has no attribute {name!r}")
    return _importlib.import_module(f"mxjax.{name}")
