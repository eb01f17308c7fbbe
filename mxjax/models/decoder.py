"""A whole language model: the embedding, the layers and the output layer."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from mxjax.models.architecture import Architecture
from mxjax.models.layer import Layer, norm_of, plain_linear, run
from mxjax.models.sharding import compiled


class Decoder(nnx.Module):
    """A causal language model of ordinary NNX layers. `load` gives one with published weights.

    Args:
        config: The contents of a `config.json`, or an `Architecture`.
        dtype: That of the parameters and the activations.
        rngs: For the initial weights.

    Raises:
        ValueError: For a family or a setting that mxjax cannot run, which it names.

    Examples:
        >>> from flax import nnx
        >>> from mxjax import models
        >>> config = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64}
        >>> config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
        >>> model = models.Decoder(config, rngs=nnx.Rngs(0))
        >>> model([[1, 2]]).shape
        (1, 2, 64)
    """

    def __init__(
        self,
        config: Mapping[str, Any] | Architecture,
        *,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        a = config if isinstance(config, Architecture) else Architecture.of(config)
        options: dict[str, Any] = {"param_dtype": dtype, "rngs": rngs}
        self.architecture = a
        self.embed_tokens = nnx.Embed(a.vocabulary, a.width, **options)
        if a.rope is None:
            self.embed_positions = nnx.Embed(a.context or 0, a.width, **options)
        self.layers = nnx.List([Layer(a, i, dtype=dtype, rngs=rngs) for i in range(a.depth)])
        self.norm = norm_of(a, a.width, dtype, rngs)
        if not a.tied:
            self.lm_head = plain_linear(a.width, a.vocabulary, use_bias=False, **options)

    @property
    def kept(self) -> list[str]:
        """The linear layers that servers do not quantise, for `exclude` in `mxjax.nnx.convert`."""
        a = self.architecture
        return ["lm_head"] * (not a.tied) + [a.wiring.router] * any(a.routed)

    @property
    def head(self) -> tuple[Any, Any]:
        """The last norm, and the layer that turns its result into logits."""
        return self.norm, self.embed_tokens if self.architecture.tied else self.lm_head

    def __call__(self, tokens: ArrayLike) -> Array:
        """Returns the logits `[batch, length, vocabulary]`. Layers of one kind are compiled once.

        Raises:
            ValueError: If `tokens` are not integers `[batch, length]` that the model knows.
        """
        x = self.embed(tokens)
        for layer in self.layers:
            x = run(layer, x)
        return self.logits(x)

    def embed(self, tokens: ArrayLike) -> Array:
        """Returns the residual stream that `tokens` start.

        Raises:
            ValueError: If `tokens` are not integers `[batch, length]` that the model knows.
        """
        learned = [self.embed_positions] if self.architecture.rope is None else []
        return _embed((self.embed_tokens, *learned), checked_tokens(tokens, self.architecture))

    def logits(self, x: Array) -> Array:
        """Returns what the residual stream predicts."""
        return predict(self.head, x)


@compiled
def _embed(tables: tuple[nnx.Embed, ...], tokens: Array) -> Array:
    words, *positions = tables
    return sum((table.embedding[None, : tokens.shape[1]] for table in positions), words(tokens))


@compiled
def predict(head: tuple[Any, Any], x: Array) -> Array:
    """The logits that a model's `head` gives."""
    norm, output = head
    with jax.default_matmul_precision("highest"):  # `attend` has no argument for it.
        return output.attend(norm(x)) if isinstance(output, nnx.Embed) else output(norm(x))


def checked_tokens(tokens: Any, architecture: Architecture) -> Any:
    """A caller's tokens, if the model can read them. JAX would turn a stray one into NaN."""
    traced = isinstance(tokens, jax.core.Tracer)
    values = tokens if traced else np.asarray(tokens)
    if values.ndim != 2 or not values.size or not jnp.issubdtype(values.dtype, jnp.integer):
        raise ValueError(
            f"tokens must be integers of the shape [batch, length]; got {values.dtype} "
            f"{values.shape}."
        )
    if not traced and not 0 <= values.min() <= values.max() < architecture.vocabulary:
        raise ValueError(
            f"This model has the tokens 0 to {architecture.vocabulary - 1}; got {values.min()} to "
            f"{values.max()}. Use its own tokenizer."
        )
    if architecture.rope is None and values.shape[1] > (architecture.context or 0):
        raise ValueError(
            f"This model has {architecture.context} positions; got {values.shape[1]} tokens in a "
            "row. Use shorter windows."
        )
    return tokens if isinstance(tokens, Array) else values
