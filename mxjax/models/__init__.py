"""Published language models as NNX modules, and what quantising does to their predictions."""

from mxjax.models.architecture import Architecture
from mxjax.models.decoder import Decoder
from mxjax.models.experts import Experts
from mxjax.models.layer import Layer
from mxjax.models.loading import Streamed, load, stream
from mxjax.models.scoring import Score, evaluate
from mxjax.models.text import read_tokens

__all__ = [
    "Architecture",
    "Decoder",
    "Experts",
    "Layer",
    "Score",
    "Streamed",
    "evaluate",
    "load",
    "read_tokens",
    "stream",
]
