"""Which 4-bit configuration to ship: rounded to nearest, calibrated, or trained by distillation?"""

import functools
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer
from flax import nnx
from jax import Array

import mxjax as mx
from experiments import corpus, fitting, scoring, tables
from experiments.results import Only, Output, Quick, Results, Row, Seed
from mxjax import models, ptq
from mxjax import nnx as mxnn
from mxjax.checkpoint.converting import best_quantizer
from mxjax.cli.output import fail, progress
from mxjax.models.served import as_served

RATES = [1e-4, 4e-4]


def recipe_of(weights: str, scheme: str) -> mx.Recipe:
    """With the scale rules of `mxjax convert` for the weights, and of servers for activations."""
    activations = {"W4A16": None, "W4A8": as_served("mxfp8"), "W4A4": as_served(weights)}
    return mx.recipes.qat(best_quantizer(weights), activations[scheme])


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _step(graph: Any, steps: int, state: Any, teacher: Any, tokens: Array, rate: float) -> Any:
    def divergence(weights: Any) -> Array:
        x = fitting.through(nnx.merge(graph, weights), teacher.ends.embed(tokens), remat=True)
        found = nnx.log_softmax(teacher.ends.logits(x))
        return (jnp.exp(wanted) * (wanted - found)).sum(-1).mean()

    (weights, moments), wanted = state, nnx.log_softmax(teacher(tokens))
    updates, moments = fitting.adamw(rate, steps).update(
        jax.grad(divergence)(weights), moments, weights
    )
    return optax.apply_updates(weights, updates), moments


def distilled(model: models.Decoder, recipe: mx.Recipe, batches: Any, rate: float) -> Any:
    """A float model whose layers are trained to predict, under the recipe, what `model` does."""
    teacher, student = fitting.Scanned(model), fitting.Scanned(model)
    mxnn.convert(student.layers, recipe)
    graph, weights = nnx.split(student.layers)
    state = weights, fitting.adamw(rate, len(batches)).init(weights)
    for tokens in progress(batches, "Distilling"):
        state = _step(graph, len(batches), state, teacher, tokens[:, :-1], rate)
        jax.block_until_ready(state)
    nnx.update(student.layers, state[0])
    mxnn.revert(student.layers)
    return student.unstacked()


def main(
    text: Annotated[Path, typer.Option(help="To calibrate, to validate and to train on.")],
    test: Annotated[Path, typer.Option(help="To score, of the same kind.")],
    other: Annotated[Path, typer.Option(help="To score, of another kind.")],
    model: corpus.Model = None,
    windows: Annotated[int, typer.Option(min=4, help="To calibrate on, and to score.")] = 32,
    steps: fitting.Steps = 120,
    rows: fitting.Rows = 4,
    rate: Annotated[list[float], typer.Option(min=0, help="QAT's peak. Repeatable.")] = RATES,
    seed: Seed = 0,
    only: Only = None,
    quick: Quick = False,
    output: Output = None,
) -> None:
    """Score NVFP4 and MXFP4 weights in W4A16, W4A8 and W4A4, as each method gives them."""
    options, texts = dict(locals()), [corpus.read(path) for path in (text, test, other)]
    if texts[0] in texts[1:]:
        fail("The model would be scored on what it was fitted to. Give --text another file.")
    network, encode = corpus.pretrained(model, quick)
    length, windows, steps = (32, 4, 8) if quick else (corpus.CONTEXT, windows, steps)
    own, *scored = map(encode, texts)
    fitted = corpus.windows(own, (windows + windows // 2) * length, length)
    calibration, training = fitted[:windows, :-1], own[fitted.size :]
    parts = {
        "test": corpus.windows(scored[0], windows * length, length),
        "other": corpus.windows(scored[1], windows // 2 * length, length),
        "validation": fitted[windows:],
    }
    everything, ends = np.concatenate([*parts.values()]), [windows, windows + windows // 2]
    inputs = {"texts": list(map(corpus.checksum, texts)), "windows": windows, "rows": rows}
    results = Results("four_bits", options, **inputs)
    base = functools.cache(lambda: scoring.run(network, everything))

    def score(model: str, weights: str, scheme: str, method: str, **qat: Any) -> Row:
        recipe = recipe_of(weights, scheme)
        if method == "calibrated":
            ptq.calibrate(quantised := nnx.clone(network), recipe, [calibration])
        elif method == "QAT":
            batches = fitting.batches(training, steps, rows, length, seed)
            quantised = scoring.cast(distilled(network, recipe, batches, qat["rate"]), recipe)
        else:
            quantised = scoring.cast(network, recipe)
        found = scoring.by_window(scoring.run(quantised, everything), base())
        kl = dict(zip(parts, (x.tolist() for x in np.split(found["kl"], ends)), strict=True))
        return kl | {"loss": found["loss"][:windows]}

    methods: list[Row] = [{"method": "nearest"}, {"method": "calibrated"}]
    methods += [{"method": "QAT", "steps": steps, "rate": r, "seed": seed} for r in rate]
    cases = [
        {"model": corpus.name_of(model, quick), "weights": weights, "scheme": scheme} | method
        for method in methods
        for weights in ("nvfp4", "mxfp4")
        for scheme in ("W4A16", "W4A8", "W4A4")
    ]
    print(tables.four_bits(results.fill(score, cases)))


if __name__ == "__main__":
    typer.run(main)
