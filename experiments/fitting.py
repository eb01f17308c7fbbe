"""The model, the loss, the optimiser and the batches of the experiments that train."""

import operator
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer
from flax import nnx
from jax import Array

from mxjax.cli.output import fail
from mxjax.models import Decoder, Layer

Steps = Annotated[int, typer.Option(min=2, max=1 << 20)]
Rows = Annotated[int, typer.Option(min=1, max=1 << 12, help="The windows in each step.")]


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


def through(layers: Layer, x: Array, remat: bool = False) -> Array:
    """Runs a stack of layers. With `remat`, the backward pass runs each again, to save memory."""

    def run(x: Array, layer: Layer) -> Array:
        return layer(x)

    return nnx.scan(nnx.remat(run) if remat else run, out_axes=nnx.Carry)(x, layers)


class Scanned(nnx.Module):
    """A decoder whose layers are alike and stacked, so that a training step compiles only one."""

    def __init__(self, model: Decoder) -> None:
        self.ends = nnx.clone(model)
        self.layers = jax.tree.map(lambda *x: jnp.stack(x), *self.ends.layers)
        self.ends.layers = nnx.List()

    def __call__(self, tokens: Array) -> Array:
        return self.ends.logits(through(self.layers, self.ends.embed(tokens)))

    def unstacked(self) -> Decoder:
        model = nnx.clone(self.ends)
        for index in range(model.architecture.depth):
            model.layers.append(jax.tree.map(operator.itemgetter(index), self.layers))
        return model


def loss(model: Callable[[Array], Array], tokens: Array) -> Array:
    """The mean cross-entropy of each token after the first, in nats."""
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def adamw(peak: Any, steps: int) -> optax.GradientTransformation:
    """AdamW with clipping, a warm-up over a tenth of the steps, and a cosine decay to a tenth."""
    share = optax.warmup_cosine_decay_schedule(0.1, 1, max(steps // 10, 1), steps, 0.1)
    update = optax.adamw(lambda step: peak * share(step), b2=0.95, weight_decay=0.01)
    return optax.chain(optax.clip_by_global_norm(1), update)


def batches(tokens: Any, steps: int, rows: int, length: int, seed: int) -> np.ndarray:
    """For each step, rows of `length + 1` tokens from random places."""
    if len(tokens) <= length:
        fail(f"The text leaves only {len(tokens)} tokens to train on. Use a longer one.")
    starts = np.random.default_rng(seed).integers(len(tokens) - length, size=(steps, rows, 1))
    return np.asarray(tokens, np.int32)[starts + np.arange(length + 1)]
