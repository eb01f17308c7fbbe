"""From a text file to windows of a model's tokens."""

import io
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from mxjax._src import sources
from mxjax._src.files import PathLike

Encode = Callable[[str], list[int]]

TOKENIZER = "tokenizer.json"
_MARGIN = 1024  # Tokens.


def read_text(path: PathLike) -> str:
    """A file's text, without any byte-order mark, and with every line ending as `\\n`."""
    path = Path(os.path.expanduser(path))
    with sources.reading(path):
        data = path.read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError:
        raise ValueError(f"{str(path)!r} is not UTF-8 text. Save it as UTF-8.") from None


def tokenizer_of(source: PathLike, revision: str | None = None) -> Encode:
    """A model's tokenizer, as a function that adds no token and cuts none off."""
    path = sources.locate(source, revision=revision, weights=False, names=[TOKENIZER])
    if not (file := sources.folder_of(path) / TOKENIZER).is_file():
        raise ValueError(f"{str(source)!r} has no {TOKENIZER}. Copy it from the original model.")
    try:
        tokenizer: Any = Tokenizer.from_file(str(file))
        if hasattr(tokenizer, "compile"):  # tokenizers 1. transformers still needs the older one.
            tokenizer.padding = tokenizer.truncation = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
    except Exception as error:  # The older one raises nothing narrower.
        raise ValueError(f"Cannot use {str(file)!r} ({error}). Download it again.") from error
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def read_tokens(
    source: PathLike,
    text: PathLike,
    *,
    windows: int = 32,
    length: int = 512,
    revision: str | None = None,
) -> np.ndarray:
    """Tokenises a text once, with no special tokens added, and cuts it into consecutive windows.

    Args:
        source: A model's folder, or its name on the Hub. It must have a `tokenizer.json`.
        text: A file in UTF-8 or UTF-16. A byte-order mark and the line endings make no difference.
        windows: How many to take, from the start.
        length: The number of tokens in each.
        revision: A branch, tag or commit of a model on the Hub.

    Returns:
        int32 `[windows, length]`.

    Raises:
        ValueError: If a file cannot be read, or the text is too short.

    Examples:
        >>> from mxjax import models
        >>> name = "HuggingFaceTB/SmolLM2-135M"
        >>> models.read_tokens(name, "text.txt", windows=8).shape  # doctest: +SKIP
        (8, 512)
    """
    prose = read_text(text)
    return windows_of(prose, os.fspath(text), windows, length, tokenizer_of(source, revision))


def windows_of(prose: str, name: str, windows: int, length: int, encode: Encode) -> np.ndarray:
    """`read_tokens`, for the text that a file of this `name` holds."""
    if windows < 1 or length < 1:
        raise ValueError(f"windows and length must be positive; got {windows} and {length}.")
    needed = windows * length
    # Of a huge text the start will do, if its cut lies far beyond the last token that is needed.
    for part in (prose[: 32 * (needed + _MARGIN)], prose):
        if (count := len(tokens := encode(part))) >= needed + _MARGIN or len(part) == len(prose):
            break
    if count < needed:
        fewer = f"--windows {count // length}" if count >= length else "a shorter --length"
        raise ValueError(
            f"{name!r} is too short: it has {count:,} tokens, and {windows:,} windows of "
            f"{length:,} need {needed:,}. Use a longer text, or {fewer}."
        )
    return np.array(tokens[:needed], np.int32).reshape(windows, length)
