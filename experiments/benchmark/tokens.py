"""Few tokens times packed weights, as when a model generates, over the same in float32."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mxjax as mx
from experiments.benchmark.contestants import MATMUL, normal
from experiments.benchmark.watching import Clock, best_times

TOKENS = (1, 6, 16, 64)
EXPERTS, CHOSEN = 16, 2
REPEATS = 4  # Calls that are queued at once, so that a GPU does not wait for each.


class Work(NamedTuple):
    """Matrices `[K, N]` in a `format`, times tokens that are floats or quantised `inputs`.

    The `kind` is a matrix for each of some `layers`; the same, stored `[N, K]`; or experts. Many
    layers do not fit in a cache together, as a single small one does.
    """

    format: str
    shape: tuple[int, int] = (4096, 4096)
    inputs: str = "float32"
    kind: str = "layer"
    layers: int = 1


WORKS = [
    *(Work(format) for format in ("mxfp4", "nvfp4", "mxfp6_e2m3", "mxfp8")),
    Work("mxfp4", inputs="bfloat16"),
    Work("nvfp4", inputs="nvfp4"),
    Work("mxfp4", kind="transposed"),
    Work("mxfp8", kind="transposed"),
    Work("mxfp4", (3001, 4000)),
    Work("mxfp4", (576, 1536)),
    Work("mxfp4", (576, 1536), layers=30),
    Work("mxfp4", (1024, 1024), kind="experts"),
]


def _products(work: Work, rows: int, *, packed: bool) -> Callable[..., Any]:
    """JAX's own for float32, but for experts: on a CPU it multiplies by all of them."""
    quantised = packed and work.inputs not in ("float32", "bfloat16")
    recipe = mx.Recipe(forward=mx.Matmul(work.inputs if quantised else None))
    dot: Any = functools.partial(jax.lax.dot_general, precision="highest")
    if work.kind == "experts":
        sizes = np.random.default_rng(0).multinomial(rows, [1 / EXPERTS] * EXPERTS)
        dot = functools.partial(mx.ragged_dot, group_sizes=jnp.int32(sizes), recipe=recipe)
    else:
        dot = functools.partial(mx.dot_general, recipe=recipe) if packed else dot
        axes = (((1,), (1,)), ((), ())) if work.kind == "transposed" else MATMUL
        dot = functools.partial(dot, dimension_numbers=axes)
    return lambda x, weights: [dot(x, w) for w in weights]


def _queued(function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    return lambda: [function(*args) for _ in range(REPEATS)]


def tokens(clock: Clock = time.perf_counter, works: list[Work] = WORKS) -> Iterator[dict[str, Any]]:
    """Time over float32's, jitted / eager; and in brackets, float32's milliseconds."""
    for work in works:
        stack, (k, n) = [EXPERTS] * (work.kind == "experts"), work.shape
        axis, shape = (-1, (n, k)) if work.kind == "transposed" else (-2, (*stack, k, n))
        floats = [jax.device_put(normal(*shape, seed=i)) for i in range(work.layers)]
        weights = [mx.quantize(w, work.format, axis) for w in floats]
        row = work._asdict() | {"shape": f"{k}x{n}"}
        for count in TOKENS:
            rows = count * CHOSEN if stack else count
            x = jax.device_put(normal(rows, k))
            given = x.astype(jnp.bfloat16) if work.inputs == "bfloat16" else x
            ours, plain = (_products(work, rows, packed=packed) for packed in (True, False))
            runs = [_queued(f, given, weights) for f in (jax.jit(ours), ours)]
            jitted, eager, base = best_times([*runs, _queued(jax.jit(plain), x, floats)], clock)
            row[str(count)] = f"{jitted / base:.2f} / {eager / base:.2f} ({base / REPEATS:.2f})"
        yield row
