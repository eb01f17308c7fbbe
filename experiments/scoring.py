"""Perplexity, and the distance between two models' predictions."""

from typing import Any

import numpy as np
from flax import nnx

import mxjax as mx
from mxjax import nnx as mxnn
from mxjax.models import Decoder
from mxjax.models.scoring import Pass


def cast(model: Decoder, weights: Any, activations: Any, hardware: Any = None) -> Decoder:
    """A copy with its linear layers quantised. No token sees a later one through a tensor scale."""
    copy = nnx.clone(model)
    recipe = mx.recipes.qat(weights, activations, hardware=hardware).per_token()
    # The formats are compared layer by layer.
    mxnn.convert(copy, recipe, exclude=model.kept, share_scales=False)
    return copy


def score(found: Pass, base: Pass | None = None) -> dict[str, Any]:
    """The perplexity of a pass and, given a `base`, how the two differ.

    `loss_change` is the mean in nats per token, and `loss_change_error` its standard error over
    runs of 32 tokens, which a single window has too. `kl` is in nats per token.
    """
    loss, *compared = found.by_token(base).astype(float)
    result = {"perplexity": float(np.exp(loss.mean()))}
    if base is None:
        return result
    kl, agreement, change = compared
    runs = change.reshape(-1, 32).mean(1)
    return result | {
        "loss_change": float(runs.mean()),
        "loss_change_error": float(runs.std() / max(len(runs) - 1, 1) ** 0.5),
        "kl": float(kl.mean()),
        "top1_changed": float((1 - agreement).mean()),
    }
