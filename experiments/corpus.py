"""Text, and the pretrained model that reads it."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import numpy as np
import typer

from experiments import fitting
from mxjax import models
from mxjax import nnx as mxnn
from mxjax.cli.output import fail, reporting_errors
from mxjax.models.text import read_text, tokenizer_of
from mxjax.nnx.hooks import hooked

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
CONTEXT, QUICK_CONTEXT = 512, 32

Text = Annotated[Path | None, typer.Option(help="UTF-8. Default: Python's own documentation.")]
Model = Annotated[
    str | None,
    typer.Option(help=f"A Hub name or a folder. Default: {SMOLLM2}; a random one with --quick."),
]
Tokens = Annotated[int, typer.Option(min=1, max=1 << 22, help="How many to score, at least.")]


def read(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    with reporting_errors():
        return read_text(path)


def checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def name_of(source: str | None, quick: bool) -> str:
    """A model's name, without its owner or the folders above it."""
    return "random" if quick and source is None else Path(source or SMOLLM2).resolve().name


def pretrained(source: str | None, quick: bool) -> tuple[models.Decoder, Callable[[str], Any]]:
    """A model in float32, and the function that turns text into its tokens."""
    if quick and source is None:
        return fitting.small_llama(32, 2, 256, seed=0), lambda text: list(text.encode())
    with reporting_errors():
        model, encode = models.load(source or SMOLLM2), tokenizer_of(source or SMOLLM2)
    if hooked(model):  # The experiments choose their own formats.
        mxnn.thaw(model)
        mxnn.revert(model)
    return model, encode


def windows(tokens: Any, count: int, length: int) -> np.ndarray:
    """Rows of `length + 1` tokens from the start, with `count` or more tokens to predict."""
    rows = -(-count // length)
    if len(tokens) <= rows * length:
        fail(f"The text gives {len(tokens):,} tokens, not {rows * length + 1:,}. Use a longer one.")
    return np.array([tokens[i * length : (i + 1) * length + 1] for i in range(rows)], np.int32)


def characters(text: str) -> tuple[int, np.ndarray, np.ndarray]:
    """How many distinct characters a text has, and the tokens of nine tenths and of the rest."""
    alphabet, tokens = np.unique(
        np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True
    )
    cut = len(tokens) * 9 // 10
    return len(alphabet), tokens[:cut], tokens[cut:]
