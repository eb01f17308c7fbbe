"""Perplexity, and how far a model's predictions are from another's."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from mxjax.checkpoint.converting import Progress
from mxjax.models.census import Census
from mxjax.models.decoder import Decoder, checked_tokens, predict
from mxjax.models.layer import run
from mxjax.models.loading import Streamed
from mxjax.models.sharding import batch_tokens, compiled
from mxjax.nnx.hooks import hook_of, modules
from mxjax.nnx.reaching import reach_of

Model = Decoder | Streamed

LOGITS = 1 << 14  # For each token of a batch, the most that are held at once for each model.


@dataclasses.dataclass(frozen=True)
class Score:
    """What `evaluate` found. Each `_error` is a standard error over windows; NaN for one window.

    Attributes:
        perplexity: The exponential of the mean loss.
        kl: The divergence `KL(reference || model)` in nats per token. Like the next two, it is
            `None` without a reference.
        top1: The share of tokens at which both models rank the same token first.
        loss_change: The mean loss less the reference's, in nats. Both read the same text, so its
            error is far smaller than those of the two perplexities.
        bits_per_weight: The mean over the layers' linear weights, with their scales.
        tokens: How many were predicted: all but the first of each window.
    """

    perplexity: float
    perplexity_error: float
    bits_per_weight: float
    tokens: int
    kl: float | None = None
    kl_error: float | None = None
    top1: float | None = None
    top1_error: float | None = None
    loss_change: float | None = None
    loss_change_error: float | None = None


def evaluate(
    model: Model,
    tokens: ArrayLike,
    *,
    reference: Model | None = None,
    progress: Progress = iter,
) -> Score:
    """Scores a model on windows of tokens. All of them pass one layer before the next is read.

    Args:
        model: From `load` or `stream`, or any other `Decoder`.
        tokens: Integers `[windows, length]`, such as `read_tokens` gives.
        reference: The model to compare with, usually the unquantised one.
        progress: Wraps each sequence of steps, as `tqdm` does.

    Returns:
        The perplexity and, with a `reference`, the distance from it, each with its standard error.

    Raises:
        ValueError: If the tokens do not suit the models, or a recipe would let a token see later
            ones through a shared scale.

    Examples:
        >>> from flax import nnx
        >>> from mxjax import models
        >>> config = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64}
        >>> config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
        >>> model = models.Decoder(config, rngs=nnx.Rngs(0))
        >>> score = models.evaluate(model, [[1, 2, 3]], reference=model)
        >>> score.tokens, score.kl, score.top1
        (2, 0.0, 1.0)
    """
    if reference is not None:
        check_comparable(model, reference)
    base = None if reference is None else Pass.of(reference, tokens, progress)
    return Pass.of(model, tokens, progress).score(base, progress)


def check_comparable(model: Model, reference: Model) -> None:
    """Raises unless both predict the same tokens."""
    ours, theirs = (m.architecture.vocabulary for m in (model, reference))
    if ours != theirs:
        raise ValueError(
            f"The model has {ours:,} tokens and the reference {theirs:,}, so their predictions "
            "cannot be compared. Use the model's own original as the reference."
        )


def rehearse(model: Streamed, tokens: np.ndarray) -> None:
    """Raises what the first layer would on these tokens, without running it."""
    checked_tokens(tokens, model.architecture)
    layer, shape = model.layers[0], (1, 1, model.architecture.width)
    jax.eval_shape(lambda x: run(layer, x), jax.ShapeDtypeStruct(shape, model.dtype))


class Pass(NamedTuple):
    """Windows of `tokens`, and the `residual` that all but their last leave after every layer."""

    tokens: np.ndarray
    residual: np.ndarray
    head: tuple[Any, Any]
    census: Census

    @classmethod
    def of(cls, model: Model, tokens: Any, progress: Progress = iter) -> Pass:
        """Holds one layer at a time, and the residual stream in the host's memory."""
        tokens = np.asarray(checked_tokens(tokens, model.architecture))
        windows, length = tokens.shape
        if length < 2:
            raise ValueError("A window of one token predicts nothing. Use a length of 2 or more.")
        size = _even_share(windows, batch_tokens() // length)
        starts = range(0, windows, size)
        batches = [np.asarray(model.embed(tokens[i : i + size, :-1])) for i in starts]
        layer: Any = None
        census = Census()
        for step in progress(range(len(model.layers) * len(batches))):
            index, batch = divmod(step, len(batches))
            if batch == 0:
                layer = None  # Freed before the next is read.
                layer = model.layers[index]
                _check_causal(layer, f"layers.{index}")
                census.add(layer)
            batches[batch] = np.asarray(run(layer, batches[batch]))
        _check_causal(model.head[1], "lm_head")
        return cls(tokens, np.concatenate(batches), model.head, census)

    def by_token(self, reference: Pass | None = None, progress: Progress = iter) -> np.ndarray:
        """The losses `[1, windows, length - 1]`, and with a reference `_measure`'s other rows."""
        passes = [self] if reference is None else [self, reference]
        targets, heads = self.tokens[:, 1:], [p.head for p in passes]
        output = heads[0][1]
        vocabulary = output.num_embeddings if isinstance(output, nnx.Embed) else output.out_features
        size = _even_share(targets.size, batch_tokens() * min(LOGITS, vocabulary) // vocabulary)
        parts = []
        for start in progress(range(0, targets.size, size)):
            # The last part wraps round, to keep its shape.
            at = np.divmod(np.arange(start, start + size) % targets.size, targets.shape[1])
            parts.append(
                np.asarray(_measure(heads, (targets[at], [p.residual[at] for p in passes])))
            )
        return np.concatenate(parts, 1)[:, : targets.size].reshape(-1, *targets.shape)

    def score(self, reference: Pass | None = None, progress: Progress = iter) -> Score:
        """Alone, or against another model's pass over the same tokens."""
        by_token = self.by_token(reference, progress)
        with np.errstate(all="ignore"):  # A ruined model gets an infinite or NaN score.
            (loss, error), *others = map(_mean_and_error, by_token.mean(-1, dtype=float))
            perplexity = float(np.exp(loss))
        rest = (figure for pair in others for figure in pair)
        return Score(
            perplexity, perplexity * error, self.census.bits_per_weight, by_token[0].size, *rest
        )


def _even_share(count: int, most: int) -> int:
    """The least size that covers `count` in as few parts as `most` would."""
    return -(-count // -(-count // max(most, 1)))


def _mean_and_error(windows: np.ndarray) -> tuple[float, float]:
    error = windows.std() / math.sqrt(len(windows) - 1) if len(windows) > 1 else math.nan
    return float(windows.mean()), float(error)


@compiled
def _measure(heads: list[Any], batch: tuple[Array, list[Array]]) -> Array:
    """Each token's loss; with a reference, also the KL, the agreement and the loss change."""
    targets, residuals = batch
    logits = [predict(head, x) for head, x in zip(heads, residuals, strict=True)]
    # Token by token, every pass over the vocabulary stays in a CPU's cache.
    in_turn = functools.partial(jax.lax.map, _measure_one)
    return jax.lax.platform_dependent(
        (targets, logits), cpu=in_turn, default=jax.vmap(_measure_one)
    ).T


def _measure_one(token: tuple[Array, list[Array]]) -> Array:
    target, logits = token
    q, *base = (jax.nn.log_softmax(x.astype(jnp.float32)) for x in logits)
    if not base:
        return -q[target, None]
    [p] = base
    agree = (_top(q) == _top(p)).astype(jnp.float32)
    return jnp.stack([-q[target], (jnp.exp(p) * (p - q)).sum(), agree, p[target] - q[target]])


def _top(x: Array) -> Array:
    """`argmax`, as two reductions that a CPU vectorises."""
    return jnp.where(x == x.max(), jnp.arange(len(x)), len(x)).min()


def _check_causal(module: nnx.Module, name: str) -> None:
    for path, part in modules(module):
        hook, reach = hook_of(part), reach_of(part)
        recipes = [hook.recipe] if hook and hook.input_scale is None else []
        if any(r != r.per_token() for r in recipes + (reach.recipes if reach else [])):
            raise ValueError(
                f"The recipe of {f'{name}.{path}'.rstrip('.')!r} shares a scale between tokens, so "
                "each would see later ones. Convert the model with recipe.per_token()."
            )
