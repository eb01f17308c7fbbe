"""The model, the loss, the optimiser and the batches of the experiments that train."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import optax
import typer
from flax import nnx
from jax import Array

from mxjax.cli.output import fail
from mxjax.models import Decoder

Steps = Annotated[int, typer.Option(min=2, max=1 << 20)]


def small_llama(width: int, layers: int, vocabulary: int, seed: int) -> Decoder:
    """A model to train from scratch. Its output layer is tied to the embedding."""
    config = {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": max(width // 64, 2),
        "rms_norm_eps": 1e-5,
    }
    model = Decoder(config, rngs=nnx.Rngs(seed))
    for layer in model.layers:  # The saved results' seeds drew these in the order q, o, k, v.
        parts = layer.linear("self_attn")
        parts.o_proj, parts.k_proj, parts.v_proj = parts.k_proj, parts.v_proj, parts.o_proj
    return model


def loss(model: Decoder, tokens: Array) -> Array:
    """The mean cross-entropy of each token after the first, in nats."""
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def adamw(peak: float, steps: int) -> optax.GradientTransformation:
    """AdamW with clipping, a warm-up over a tenth of the steps, and a cosine decay to a tenth."""
    rate = optax.warmup_cosine_decay_schedule(
        peak / 10, peak, max(steps // 10, 1), steps, peak / 10
    )
    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95, weight_decay=0.01))


def batches(tokens: Any, steps: int, rows: int, length: int, seed: int) -> Iterator[np.ndarray]:
    """Rows of `length + 1` tokens from random places."""
    if len(tokens) <= length:
        fail(f"The text leaves only {len(tokens)} tokens to train on. Use a longer one.")
    starts = np.random.default_rng(seed).integers(len(tokens) - length, size=(steps, rows, 1))
    array = np.asarray(tokens, np.int32)
    return (array[start + np.arange(length + 1)] for start in starts)
