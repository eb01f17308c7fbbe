"""Perplexity, and the distance between two models' predictions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import mxjax as mx
from experiments import llama
from mxjax import nnx as mxnn

BATCH = 2


def cast(model: llama.Llama, weights: Any, activations: Any, hardware: Any = None) -> llama.Llama:
    """A copy with its linear layers quantised. No token sees a later one through a tensor scale."""
    copy = nnx.clone(model)
    recipe = mx.recipes.qat(weights, activations, hardware=hardware).per_token()
    mxnn.convert(copy, recipe, share_scales=False)  # The formats are compared layer by layer.
    return copy


def features(
    model: llama.Llama, rows: np.ndarray, apply: llama.Apply = llama.layer_by_layer
) -> Array:
    """The output layer's input for all but the last token of each row."""
    batches = (jnp.asarray(rows[i : i + BATCH, :-1]) for i in range(0, len(rows), BATCH))
    return jnp.concatenate([model.features(batch, apply).block_until_ready() for batch in batches])


@jax.jit
def _per_token(embedding: Array, targets: Array, found: Array, base: Array | None) -> list[Array]:
    q = jax.nn.log_softmax(found @ embedding.T)
    p = q if base is None else jax.nn.log_softmax(base @ embedding.T)
    losses = [-jnp.take_along_axis(logs, targets[:, None], -1)[:, 0] for logs in (q, p)]
    return [*losses, (jnp.exp(p) * (p - q)).sum(-1), q.argmax(-1) != p.argmax(-1)]


def score(
    model: llama.Llama, rows: np.ndarray, found: Array, base: Array | None = None
) -> dict[str, Any]:
    """The perplexity that features give and, given `base` features, how the two differ.

    `loss_change` is the mean in nats per token, and `loss_change_error` its standard error over
    runs of 32 tokens. `kl` is the divergence from the base, in nats per token.
    """
    embedding = model.embed_tokens.embedding[...]
    parts = [
        jax.device_get(_per_token(embedding, row[1:], found[i], None if base is None else base[i]))
        for i, row in enumerate(rows)
    ]
    loss, base_loss, kl, changed = (
        np.concatenate(p).astype(float) for p in zip(*parts, strict=True)
    )
    result = {"perplexity": float(np.exp(loss.mean()))}
    if base is None:
        return result
    runs = (loss - base_loss).reshape(-1, 32).mean(1)
    return result | {
        "loss_change": float(runs.mean()),
        "loss_change_error": float(runs.std() / max(len(runs) - 1, 1) ** 0.5),
        "kl": float(kl.mean()),
        "top1_changed": float(changed.mean()),
    }
