"""Text, and the pretrained model that reads it."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import numpy as np
import typer

from experiments import fitting
from experiments.results import Results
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


def pretrained(
    source: str | None, quick: bool, seed: int
) -> tuple[models.Decoder, Callable[[str], Any]]:
    """A model in float32, and the function that turns text into its tokens."""
    if quick and source is None:
        return fitting.small_llama(32, 2, 256, seed), lambda text: list(text.encode())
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


def prepare(
    name: str, output: Path | None, options: dict[str, Any], quick_tokens: int
) -> tuple[models.Decoder, np.ndarray, Results]:
    """The model, the rows of tokens and the results so far, for an experiment that only scores."""
    prose, quick = read(options["text"]), options["quick"]
    network, encode = pretrained(options["model"], quick, options["seed"])
    sizes = (quick_tokens, QUICK_CONTEXT) if quick else (options["tokens"], CONTEXT)
    rows = windows(encode(prose), *sizes)
    return network, rows, Results(name, output, options, text=checksum(prose))
