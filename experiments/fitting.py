"""The optimiser and the batches of the experiments that train."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import optax
import typer

from mxjax.cli.output import fail

Steps = Annotated[int, typer.Option(min=2, max=1 << 20)]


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
