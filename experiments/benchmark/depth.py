"""What a deep model costs to compile when its layers are written out."""

import concurrent.futures
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from experiments import fitting
from experiments.recipes import RECIPES
from mxjax import nnx as mxnn

WIDTH = 192
DEPTHS = {12: list(RECIPES), 32: ["mxfp8", "nvfp4"]}
Clock = Callable[[], float]


def _first_call(name: str, layers: int, clock: Clock) -> tuple[float, float]:
    """Seconds to trace, compile and run a Llama's gradient, and the process's peak GiB."""
    model = fitting.small_llama(WIDTH, layers, vocabulary=256, seed=0)
    if name != "float32":
        mxnn.convert(model, RECIPES[name], exclude=model.kept, rngs=nnx.Rngs(0))
    tokens = np.random.default_rng(0).integers(0, 256, (4, 65), np.int32)
    start = clock()
    jax.block_until_ready(nnx.jit(nnx.value_and_grad(fitting.loss))(model, tokens))
    return clock() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def first_calls(clock: Clock = time.perf_counter) -> Iterator[dict[str, Any]]:
    """Each in a fresh process, on 4 sequences of 64 bytes."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for layers, names in DEPTHS.items():
            found = {
                name: pool.submit(_first_call, name, layers, clock).result()
                for name in ["float32", *names]
            }
            for name, (seconds, peak) in found.items():
                yield {
                    "layers": layers,
                    "recipe": name,
                    "first call, s": f"{seconds:.1f}",
                    "over float32's": f"{seconds / found['float32'][0]:.1f}",
                    "peak GiB": f"{peak:.2f}",
                }
