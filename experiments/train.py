"""A character-level Llama trained from scratch under each recipe."""

import functools
from typing import Any

import jax
import numpy as np
import typer
from flax import nnx
from jax import Array

import mxjax as mx
from experiments import corpus, fitting, tables
from experiments.recipes import RECIPES
from experiments.results import Output, Quick, Results, Row, Seed
from mxjax import nnx as mxnn

WIDTH, LAYERS, ROWS, LENGTH = 128, 2, 16, 64
HELD_OUT = 32768
EVERY = {"float32": mx.Recipe()} | RECIPES


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _step(graph: Any, state: Any, tokens: Any) -> tuple[Any, Array]:
    model, optimizer = nnx.merge(graph, state)
    loss, gradients = nnx.value_and_grad(fitting.loss)(model, tokens)
    optimizer.update(model, gradients)
    return nnx.state((model, optimizer)), loss


def main(
    text: corpus.Text = None,
    steps: fitting.Steps = 800,
    seed: Seed = 0,
    quick: Quick = False,
    output: Output = None,
) -> None:
    """Train in float32 and with every recipe, from three seeds; score the text's last tenth."""
    options, prose = dict(locals()), corpus.read(text)
    letters, training, rest = corpus.characters(prose)
    held_out = corpus.windows(
        rest, max(min(256 if quick else HELD_OUT, len(rest) - LENGTH), 1), LENGTH
    )
    results = Results("train", options, text=corpus.checksum(prose), steps=steps)
    width, layers, steps = (32, 1, 20) if quick else (WIDTH, LAYERS, steps)
    adamw = fitting.adamw(5e-3, steps)
    evaluate = nnx.jit(fitting.loss)

    def train(recipe: str, seed: int) -> Row:
        model = fitting.small_llama(width, layers, letters, seed)
        mxnn.convert(
            model, EVERY[recipe].per_token(), rngs=nnx.Rngs(rounding=seed), share_scales=False
        )
        graph, state = nnx.split((model, nnx.Optimizer(model, adamw, wrt=nnx.Param)))
        losses = []
        for batch in fitting.batches(training, steps, ROWS, LENGTH, seed):
            state, loss = _step(graph, state, batch)
            losses.append(float(loss))
        curve = [round(float(part.mean()), 4) for part in np.array_split(losses, min(steps, 20))]
        return {
            "loss": float(evaluate(nnx.merge(graph, state)[0], jax.device_put(held_out))),
            "curve": curve,
        }

    cases = [
        {"recipe": recipe, "seed": seed + i}
        for recipe in (["float32", "tetrajet"] if quick else EVERY)
        for i in range(3)
    ]
    print(tables.train(results.fill(train, cases)))


if __name__ == "__main__":
    typer.run(main)
