"""A Llama-style language model in ordinary NNX layers, with Hugging Face's parameter names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from mxjax import checkpoint
from mxjax.nnx import load_weights

Config = dict[str, Any]
Apply = Callable[["Layer", Array], Array]

# The output layer is tied, and the experiments choose their own scales for activations.
UNUSED = ("lm_head", "inv_freq", "input_scale", "input_global_scale", "k_scale", "v_scale")


def small_config(width: int, layers: int, vocabulary: int) -> Config:
    """A model to train from scratch."""
    heads = max(width // 64, 2)
    return {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
    }


def _linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


def _norm(config: Config, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config["hidden_size"], epsilon=config["rms_norm_eps"], rngs=rngs)


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width = config["hidden_size"]
        self.head, self.theta = width // config["num_attention_heads"], config["rope_theta"]
        shared = self.head * config["num_key_value_heads"]
        self.q_proj, self.o_proj = _linear(width, width, rngs), _linear(width, width, rngs)
        self.k_proj, self.v_proj = _linear(width, shared, rngs), _linear(width, shared, rngs)

    def rotate(self, x: Array) -> Array:
        frequencies = self.theta ** -(np.arange(0, self.head, 2) / self.head)
        angles = np.arange(x.shape[1])[None, :, None, None] * frequencies
        cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def __call__(self, x: Array) -> Array:
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (layer(x).reshape(*x.shape[:2], -1, self.head) for layer in projections)
        mixed = jax.nn.dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        return self.o_proj(mixed.reshape(x.shape))


class MLP(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.gate_proj, self.up_proj = _linear(width, hidden, rngs), _linear(width, hidden, rngs)
        self.down_proj = _linear(hidden, width, rngs)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.input_layernorm, self.self_attn = _norm(config, rngs), Attention(config, rngs)
        self.post_attention_layernorm, self.mlp = _norm(config, rngs), MLP(config, rngs)

    def __call__(self, x: Array) -> Array:
        x += self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    """Maps tokens `[batch, length]` to logits. The output layer is tied to the embedding."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.embed_tokens = nnx.Embed(config["vocab_size"], config["hidden_size"], rngs=rngs)
        self.layers = nnx.List([Layer(config, rngs) for _ in range(config["num_hidden_layers"])])
        self.norm = _norm(config, rngs)

    def __call__(self, tokens: Array, apply: Apply = Layer.__call__) -> Array:
        return self.embed_tokens.attend(self.features(tokens, apply))

    def features(self, tokens: Array, apply: Apply) -> Array:
        """What the output layer gets."""
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = apply(layer, x)
        return self.norm(x)


# The layers are alike, so a deep model that is run this way, outside any jit, compiles only one.
layer_by_layer: Apply = nnx.jit(Layer.__call__)


def loss(model: Llama, tokens: Array, apply: Apply = Layer.__call__) -> Array:
    """The mean cross-entropy of each token after the first, in nats."""
    logits = model(tokens[:, :-1], apply)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def load(source: str) -> tuple[Llama, Path]:
    """A pretrained model in float32, and its folder. Quantised weights are decoded."""
    stored = checkpoint.load(source)
    config = dict(stored.config)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {"rope_type": "default"}
    plain = config.get("tie_word_embeddings") and rope.get("rope_type") == "default"
    if config.get("model_type") != "llama" or not plain:
        raise ValueError(
            f"{source!r} is not a Llama with tied embeddings and plain rotary positions. "
            "Use one such as HuggingFaceTB/SmolLM2-135M."
        )
    config.setdefault("rope_theta", rope.get("rope_theta", 1e4))
    model = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))
    load_weights(model, stored, prefix="model.", ignore=UNUSED)
    return model, stored.path
