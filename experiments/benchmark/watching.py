"""What experts cost over a dense layer, and a monitor over a plain training step."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import mxjax as mx
from experiments import fitting
from mxjax import analysis
from mxjax import nnx as mxnn

RECIPES = {"mxfp8": mx.recipes.mxfp8(), "nvfp4": mx.recipes.nvfp4()}
LAYERS = [(1024, 256, 256), (4096, 512, 512), (16384, 512, 512), (8192, 1024, 1024)]
GROUPS, ROUNDS = 16, 7
Clock = Callable[[], float]


def best_times(runs: list[Callable[[], Any]], clock: Clock) -> list[float]:
    """Each one's best milliseconds, taken in turns."""

    def once(run: Callable[[], Any]) -> float:
        start = clock()
        jax.block_until_ready(run())
        jax.effects_barrier()
        return 1000 * (clock() - start)

    return np.min([list(map(once, runs)) for _ in range(ROUNDS + 1)], 0).tolist()


def experts(clock: Clock = time.perf_counter) -> Iterator[dict[str, Any]]:
    """Forward and backward, with uneven groups."""
    rng, key = np.random.default_rng(0), jax.random.key(0)

    def products(layer: Any, x: Any, w: Any, dy: Any, sizes: Any) -> Any:
        y, pull = jax.vjp(lambda x, w: layer(x, w, sizes), x, w)
        return y, pull(dy)

    for name, recipe in RECIPES.items():
        options: Any = {"recipe": recipe, "key": key}
        grouped = functools.partial(mx.ragged_dot, **options)
        dense = functools.partial(mx.einsum, "td,df->tf", **options)
        for rows, k, n in LAYERS:
            shapes = (rows, k), (GROUPS, k, n), (rows, n)
            x, w, dy = (jax.device_put(rng.standard_normal(s, np.float32)) for s in shapes)
            sizes = np.int32(rng.multinomial(rows, rng.dirichlet([1] * GROUPS)))
            layers = [(grouped, w), (lambda x, w, _, dense=dense: dense(x, w), w[0])]
            jitted = [(jax.jit(functools.partial(products, f)), w) for f, w in layers]
            ours, base = best_times(
                [functools.partial(f, x, w, dy, sizes) for f, w in jitted], clock
            )
            yield {"recipe": name, "shape": f"{rows}x{k}x{n}"} | _row(ours, base)


def monitor(clock: Clock = time.perf_counter) -> Iterator[dict[str, Any]]:
    """Two Llama layers and AdamW, on 4 sequences of 256 bytes."""
    tokens = jax.device_put(np.random.default_rng(0).integers(0, 256, (4, 257), np.int32))

    @jax.jit(static_argnums=0)
    def step(graph: Any, state: Any) -> Any:
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, nnx.grad(fitting.loss)(model, tokens))
        return nnx.state((model, optimizer))

    for name, recipe in RECIPES.items():
        for width in (256, 768):
            model = fitting.small_llama(width, layers=2, vocabulary=256, seed=0)
            mxnn.convert(model, recipe, exclude=model.kept, rngs=nnx.Rngs(0))
            both = model, nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.Param)
            with analysis.Monitor().watching(model):
                watched = functools.partial(step, *nnx.split(both))
            ours, base = best_times([watched, functools.partial(step, *nnx.split(both))], clock)
            yield {"recipe": name, "width": width} | _row(ours, base)


def _row(ours: float, base: float) -> dict[str, str]:
    return {"ms": f"{ours:.1f}", "baseline, ms": f"{base:.1f}", "ratio": f"{ours / base:.2f}"}
