"""`python -m experiments.certain`: the share of a real model's matmul outputs that is certain."""

import collections
import functools
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import jax
import numpy as np
import optax
import typer
from flax import nnx
from tokenizers import Tokenizer

import mxjax as mx
from experiments import llama
from mxjax.cli.output import fail, print_table, progress
from mxjax.formats import FORMATS
from mxjax.sources import SourceError


def linear_operands(model: llama.Llama, tokens: np.ndarray) -> tuple[list[Any], float]:
    """The activations and weights of every linear layer in a float32 pass, and its perplexity."""
    seen = []

    def record(x: jax.Array, w: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        seen.append((x[0], w))
        return jax.lax.dot_general(x, w, *args, **kwargs)

    for _, module in nnx.iter_modules(model):
        if isinstance(module, nnx.Linear):
            module.dot_general = record
    logits = model(jax.numpy.asarray(tokens[None, :-1]))[0]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()
    return seen, float(np.exp(loss))


@functools.partial(jax.jit, static_argnums=(2, 3))
def count(x: jax.Array, w: jax.Array, format: str, device: str) -> dict[str, Any]:
    a, b = mx.quantize(x, format), mx.quantize(w, format, axis=0)
    sure = mx.hardware.certain(a, b, hardware=device)
    exact = mx.scaled_matmul(a, b, hardware=device) == mx.scaled_matmul(a, b, hardware="ideal")
    return {
        "all": sure.size,
        "sure": sure.sum(),
        "exact": exact.sum(),
        "wrong": (sure & ~exact).sum(),
    }


def main(
    model: Annotated[
        str, typer.Option(help="A Hub name or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M",
    text: Annotated[Path | None, typer.Option(help="Default: Python's own documentation.")] = None,
    tokens: Annotated[int, typer.Option(min=1, max=8192)] = 256,
    format: Annotated[
        list[str] | None, typer.Option(help="Default: all that AMD multiplies.")
    ] = None,
) -> None:
    """Count the outputs of every linear layer that gfx950 or gfx1250 reaches without rounding."""
    try:
        chosen = [mx.Quantizer(name).format for name in format or FORMATS]
        prose = text.read_text("utf-8-sig") if text else "\n".join(topics.values())
        network, folder = llama.load(model)
    except (SourceError, OSError, ValueError) as error:
        fail(error)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    ids = tokenizer.encode(prose).ids[: tokens + 1]
    if len(ids) < 2:
        fail("The text has fewer than two tokens. Give a longer one.")
    operands, perplexity = linear_operands(network, np.array(ids, np.int32))
    rows = []
    for f in progress(chosen, "Counting"):
        for device in [
            d for d in (mx.hardware.gfx950, mx.hardware.gfx1250) if d.can_multiply(f, f)
        ][:1]:
            total: collections.Counter[str] = collections.Counter()
            for x, w in operands:
                total.update({key: int(n) for key, n in count(x, w, f.name, device.name).items()})
            shares = {key: total[key] / total["all"] for key in ("sure", "exact")}
            rows.append({"format": f.name, "device": str(device), "wrong": total["wrong"]} | shares)
    print(f"{len(operands)} layers, {len(ids) - 1} tokens, float32 perplexity {perplexity:.1f}.")
    columns = {"format": ("format", ""), "device": ("device", ""), "sure": ("certain", ".2%")}
    columns |= {"exact": ("equal to ideal", ".2%"), "wrong": ("certain, yet not equal", "d")}
    print_table(rows, columns)


if __name__ == "__main__":
    typer.run(main)
