"""Flax NNX layers whose matmuls follow a recipe, and the conversion of existing models."""

from mxjax._src.rewriting.report import Report
from mxjax.nnx.freezing import Packed, freeze, thaw
from mxjax.nnx.hooks import InputScale, PerLayer
from mxjax.nnx.layers import Conv, Einsum, Linear, LinearGeneral, MultiHeadAttention
from mxjax.nnx.surgery import convert, revert
from mxjax.nnx.weights import load_weights, weights

__all__ = [
    "Conv",
    "Einsum",
    "InputScale",
    "Linear",
    "LinearGeneral",
    "MultiHeadAttention",
    "Packed",
    "PerLayer",
    "Report",
    "convert",
    "freeze",
    "load_weights",
    "revert",
    "thaw",
    "weights",
]
