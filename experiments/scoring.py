"""Quantised copies of a model, and how far their predictions are from another's."""

import functools
from typing import Any

import numpy as np
from flax import nnx

import mxjax as mx
from experiments.results import Row
from mxjax import nnx as mxnn
from mxjax.cli.output import progress
from mxjax.models import Decoder
from mxjax.models.scoring import Pass


def cast(model: Decoder, recipe: mx.Recipe, **options: Any) -> Decoder:
    """A copy whose layers' linear layers follow a recipe."""
    copy = nnx.clone(model)
    mxnn.convert(copy, recipe, exclude=model.kept, **options)
    return copy


def run(model: Decoder, windows: np.ndarray) -> Pass:
    return Pass.of(model, windows, functools.partial(progress, description="Scoring"))


def by_window(found: Pass, base: Pass) -> Row:
    """For each window: the mean loss, the KL from `base`, and how often the top token is its."""
    loss, kl, top1, _ = found.by_token(base).mean(-1, dtype=float).round(7).tolist()
    return {"loss": loss, "kl": kl, "top1": top1}
