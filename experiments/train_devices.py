"""Does a matrix unit, or a chip's stochastic rounding, change training?"""

import dataclasses
import functools
from typing import Annotated, Any

import jax
import numpy as np
import typer
from flax import nnx
from jax import Array

import mxjax as mx
from experiments import corpus, fitting, tables
from experiments.recipes import RECIPES, arithmetic
from experiments.results import Only, Output, Quick, Results, Row, Seed
from mxjax import models
from mxjax import nnx as mxnn
from mxjax.cli.output import progress

LAYERS, LENGTH, RATE, HELD_OUT = 2, 64, 3e-3, 16384
OWN_BITS = "gfx950+bits"  # The chip's conversions and seed stepping, as well as its matrix unit.
DEVICES = {
    "float32": ("backend",),
    "mxfp8": ("ideal", "gfx950", "blackwell"),
    "tetrajet": ("ideal", "gfx950", OWN_BITS, "blackwell"),
    "nvfp4": ("ideal", "blackwell"),
}


def recipe_on(name: str, device: str) -> mx.Recipe:
    recipe = RECIPES.get(name, mx.Recipe()).per_token()
    if device == OWN_BITS:
        noisy: Any = recipe.dgrad.lhs
        backward = mx.Matmul(*[dataclasses.replace(noisy, hardware="gfx950")] * 2)
        return dataclasses.replace(recipe, dgrad=backward, wgrad=backward, hardware="gfx950")
    return dataclasses.replace(recipe, hardware=arithmetic(device))


def _fit(config: Row, recipe: mx.Recipe, seeds: np.ndarray, batches: Any, held_out: Any) -> Row:
    """Trains a model for each seed, side by side. `batches` is `[steps, seeds, rows, tokens]`."""
    adamw = fitting.adamw(RATE, len(batches))

    def start(seed: Array) -> Any:
        weights, rounding = jax.random.split(jax.random.key(seed))
        model = fitting.Scanned(models.Decoder(config, rngs=nnx.Rngs(weights)))
        mxnn.convert(model.layers, recipe, rngs=nnx.Rngs(rounding=rounding))
        return nnx.split((model, nnx.Optimizer(model, adamw, wrt=nnx.Param)))

    graph, state = jax.jit(jax.vmap(start))(seeds)

    @functools.partial(jax.jit, donate_argnums=0)
    @jax.vmap
    def step(state: Any, tokens: Array) -> tuple[Any, Array]:
        model, optimizer = nnx.merge(graph, state)
        loss, gradients = nnx.value_and_grad(fitting.loss)(model, tokens)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), loss

    def score(state: Any) -> Array:
        return fitting.loss(nnx.merge(graph, state)[0], held_out)

    losses = []
    for tokens in progress(batches, "Training"):
        state, loss = step(state, tokens)
        losses.append(np.asarray(loss, float).mean())
    final = np.asarray(jax.jit(functools.partial(jax.lax.map, score))(state), float)
    curve = [round(part.mean(), 4) for part in np.array_split(losses, 10)]
    return {"loss": final.round(6).tolist(), "curve": curve}


def main(
    text: corpus.Text = None,
    width: Annotated[int, typer.Option(min=16, max=1 << 14)] = 128,
    steps: fitting.Steps = 400,
    rows: fitting.Rows = 8,
    seeds: Annotated[int, typer.Option(min=2, max=1024, help="How many, side by side.")] = 16,
    first_seed: Seed = 0,
    only: Only = None,
    quick: Quick = False,
    output: Output = None,
) -> None:
    """Train a character-level model from each seed in each way, and score the text's last tenth."""
    options, prose = dict(locals()), corpus.read(text)
    letters, training, rest = corpus.characters(prose)
    width, steps, seeds, scored = (32, 20, 2, 256) if quick else (width, steps, seeds, HELD_OUT)
    held_out = corpus.windows(rest, scored, LENGTH)
    sizes = {"width": width, "steps": steps, "rows": rows, "seeds": seeds}
    results = Results("train_devices", options, text=corpus.checksum(prose), **sizes)
    config = {"model_type": "gpt_neox", "vocab_size": letters, "hidden_size": width}
    config |= {"num_hidden_layers": LAYERS, "num_attention_heads": 2}

    def train(recipe: str, device: str, first_seed: int) -> Row:
        numbers = np.arange(first_seed, first_seed + seeds, dtype=np.int32)
        batches = [fitting.batches(training, steps, rows, LENGTH, int(seed)) for seed in numbers]
        return _fit(config, recipe_on(recipe, device), numbers, np.stack(batches, 1), held_out)

    cases = [
        {"recipe": recipe, "device": device, "first_seed": first_seed}
        for recipe, devices in DEVICES.items()
        for device in devices
    ]
    print(tables.train_devices(results.fill(train, cases)))


if __name__ == "__main__":
    typer.run(main)
