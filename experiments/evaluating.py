"""`mxjax eval` beside transformers, on the same folders. It needs the `peers` extra."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import transformers
import typer

from mxjax import models
from mxjax.cli.output import print_table, reporting_errors

COLUMNS = {
    "model": ("model", ""),
    "mxjax": ("mxjax", ".3f"),
    "float32": ("transformers, float32", ".3f"),
    "loaded": ("as it loads", ".3f"),
    "mxjax_seconds": ("CPU s, mxjax", ".1f"),
    "float32_seconds": ("CPU s, float32", ".1f"),
}


@torch.no_grad()
def _perplexity(source: str, tokens: np.ndarray, float32: bool) -> float:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source)
    windows = torch.tensor(tokens).long()[:, None]
    if float32:  # The first call unpacks to bfloat16, and transformers' own cast refuses.
        model(windows[0, :, :1])
        torch.nn.Module.float(model)
    return float(np.exp(np.mean([model(x, labels=x, use_cache=False).loss for x in windows])))


def _timed(name: str, function: Callable[[], float]) -> dict[str, float]:
    start = time.process_time()
    return {name: function(), f"{name}_seconds": time.process_time() - start}


def _row(source: str, tokens: np.ndarray) -> dict[str, Any]:
    row = _timed("mxjax", lambda: models.evaluate(models.stream(source), tokens).perplexity)
    row |= _timed("float32", lambda: _perplexity(source, tokens, float32=True))
    return {"model": source, **row, "loaded": _perplexity(source, tokens, float32=False)}


def main(
    sources: Annotated[list[str], typer.Argument(help="Folders or Hub names.")],
    text: Annotated[Path, typer.Option()],
    windows: int = 8,
    length: int = 512,
) -> None:
    """Score each model with both programs. Times include loading and compiling."""
    for source in sources:
        with reporting_errors():
            tokens = models.read_tokens(source, text, windows=windows, length=length)
            print_table([_row(source, tokens)], COLUMNS)


if __name__ == "__main__":
    typer.run(main)
