"""Flax NNX layers whose matmuls follow a recipe, and the conversion of existing models."""

from mxjax.nnx.freezing import Packed, freeze, thaw
from mxjax.nnx.layers import Conv, Einsum, Linear, LinearGeneral, MultiHeadAttention
from mxjax.nnx.surgery import Report, convert, revert
from mxjax.nnx.weights import load_weights, weights

__all__ = [
    "Conv",
    "Einsum",
    "Linear",
    "LinearGeneral",
    "MultiHeadAttention",
    "Packed",
    "Report",
    "convert",
    "freeze",
    "load_weights",
    "revert",
    "thaw",
    "weights",
]
