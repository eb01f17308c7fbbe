"""Text, and the pretrained model that reads it."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import numpy as np
import typer
from flax import nnx
from tokenizers import Tokenizer

from experiments import llama
from experiments.results import Results
from mxjax.checkpoint.reading import locate
from mxjax.cli.output import fail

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
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        fail(f"Cannot read {str(path)!r}: {error.strerror}. Give a text file.")
    except UnicodeDecodeError:
        fail(f"{str(path)!r} is not UTF-8 text. Save it as UTF-8.")


def checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def pretrained(
    source: str | None, quick: bool, seed: int
) -> tuple[llama.Llama, Callable[[str], Any]]:
    """A model, and the function that turns text into its tokens."""
    if quick and source is None:
        model = llama.Llama(llama.small_config(32, layers=2, vocabulary=256), nnx.Rngs(seed))
        return model, lambda text: list(text.encode())
    try:
        model, folder = llama.load(str(locate(source or SMOLLM2, side_files=True)))
    except ValueError as error:
        fail(error)
    if not (file := folder / "tokenizer.json").exists():
        fail(f"{source!r} has no tokenizer.json. Copy it from the original model.")
    tokenizer = Tokenizer.from_file(str(file))
    return model, lambda text: tokenizer.encode(text).ids


def windows(tokens: Any, count: int, length: int) -> np.ndarray:
    """Rows of `length + 1` tokens from the start, with `count` or more tokens to predict."""
    rows = -(-count // length)
    if len(tokens) <= rows * length:
        fail(f"The text gives {len(tokens):,} tokens, not {rows * length + 1:,}. Use a longer one.")
    return np.array([tokens[i * length : (i + 1) * length + 1] for i in range(rows)], np.int32)


def prepare(
    name: str, output: Path | None, options: dict[str, Any], quick_tokens: int
) -> tuple[llama.Llama, np.ndarray, Results]:
    """The model, the rows of tokens and the results so far, for an experiment that only scores."""
    prose, quick = read(options["text"]), options["quick"]
    network, encode = pretrained(options["model"], quick, options["seed"])
    sizes = (quick_tokens, QUICK_CONTEXT) if quick else (options["tokens"], CONTEXT)
    rows = windows(encode(prose), *sizes)
    return network, rows, Results(name, output, options, text=checksum(prose))
