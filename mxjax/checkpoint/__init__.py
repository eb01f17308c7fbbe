"""Microscaled checkpoints: reading other programs' layouts, writing, and converting a model."""

from mxjax.checkpoint.converting import convert
from mxjax.checkpoint.reading import Checkpoint, load
from mxjax.checkpoint.writing import save

__all__ = ["Checkpoint", "convert", "load", "save"]
