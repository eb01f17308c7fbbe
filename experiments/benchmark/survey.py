"""Everything public, against a copy or against float32, to show where the worst gaps are.

`python -m experiments.benchmark.survey [seeded] [shapes] [large]` times `mxjax compare` alone.
"""

import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from safetensors.numpy import save_file

import mxjax as mx
from experiments.benchmark.contestants import normal
from mxjax import analysis
from mxjax import linen as mxlinen
from mxjax import nnx as mxnn
from mxjax.cli.output import print_table, progress

Row = dict[str, Any]
SQUARE = (1024, 1024)
# The shape, the blocked axis and the type.
INPUTS = {
    "1024²": (SQUARE, -1, "float32"),
    "4096²": ((4096, 4096), -1, "float32"),
    "1001x1051": ((1001, 1051), -1, "float32"),
    "axis 0": (SQUARE, 0, "float32"),
    "bfloat16": (SQUARE, -1, "bfloat16"),
    "float16": (SQUARE, -1, "float16"),
}


def own_floor(blocks: jax.Array, format: mx.Format) -> jax.Array:
    """The default rule, as a user would write it."""
    return 2.0 ** (jnp.floor(jnp.log2(abs(blocks).max(-1))) - format.element.emax)


QUANTIZERS = [
    *map(mx.Quantizer, ("mxfp4", "mxint8", "nvfp4", "fp8_e4m3", "nf4")),
    mx.Quantizer(mx.Format("e4m3", 128, "float32")),
    mx.Quantizer("mxfp4", own_floor),
    mx.Quantizer(mx.Format("e2m1", (32, 32))),
    mx.Quantizer("nvfp4", per_row=True),
    mx.Quantizer("mxfp4", rounding="stochastic", hardware="gfx950"),
    *(mx.Quantizer("mxfp4", rule) for rule in ("quest", "search")),
    *(mx.Quantizer("nvfp4", rule) for rule in ("four_over_six", "ms_eden", "search")),
]
# A child's own `ru_maxrss` starts from its parent's, so the peak is read from Linux's VmHWM.
MEASURED_COMMAND = """
import re, sys, time
from mxjax.cli import app
assert not app(standalone_mode=False)
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.process_time(), int(peak) * 1024 / 1e6, file=sys.stderr)
"""


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def _best(function: Callable[..., Any], *args: Any) -> tuple[float, float]:
    """Seconds for the fastest warm call, and for the first."""
    first, times = _seconds(run := functools.partial(function, *args)), list[float]()
    while len(times) < 3 or sum(times) < 0.1:
        times.append(_seconds(run))
    return min(times), first


@functools.cache
def _input(shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jnp.asarray(normal(*shape), dtype)


def _functions() -> Iterator[tuple[str, Callable[..., Any], Callable[..., Any]]]:
    """A name, a function of an operand and an axis, and what makes that operand from a tensor."""

    def itself(x: jax.Array, axis: int) -> jax.Array:
        return x

    for q in QUANTIZERS:
        key = jax.random.key(0) if q.stochastic else None
        name = f"fake_quantize {'mxfp4 (tiles)' if q.format.tiled else q}"
        yield name, lambda x, axis, q=q, key=key: mx.fake_quantize(x, q, axis, key=key), itself
    yield "quantize mxfp4", lambda x, axis: mx.quantize(x, "mxfp4", axis), itself
    yield "dequantize mxfp4", lambda q, _: mx.dequantize(q), lambda x, i: mx.quantize(x, "mxfp4", i)
    clip = mx.Quantizer("mxfp4", gradient="clip")
    yield "clip gradient", jax.grad(lambda x, axis: mx.fake_quantize(x, clip, axis).sum()), itself
    for size in (16, 128):
        yield f"Hadamard({size})", mx.Hadamard(size), itself


def tensors() -> list[Row]:
    """Functions of one tensor, worst first."""
    rows, negate = [], jax.jit(jnp.negative)
    for name, function, prepare in progress(list(_functions()), "Timing"):
        jitted = jax.jit(function, static_argnums=1)
        row: Row = {"function": name}
        for label, (shape, axis, dtype) in INPUTS.items():
            x = _input(shape, dtype)
            warm, first = _best(jitted, prepare(x, axis), axis)
            row[label] = f"{warm / _best(negate, _input(shape, 'float32'))[0]:.1f}"
            if label == "1024²":
                base, compiling = warm, first
        small, large = (prepare(_input(s, "float32"), -1) for s in (SQUARE, (10240, 1024)))
        uses = (jitted.lower(x, -1).compile().memory_analysis() for x in (small, large))
        memory = [m.temp_size_in_bytes + m.output_size_in_bytes for m in uses if m]
        block = prepare(_input((1, 32), "float32"), -1)
        row["eager"] = f"{_best(function, small, -1)[0] / base:.1f}"
        row["ten times"] = f"{_best(jitted, large, -1)[0] / base:.0f}, {memory[1] / memory[0]:.0f}"
        row["one block"] = f"{1000 * _best(function, block, -1)[0]:.2f}"
        rows.append(row | {"first call": f"{1000 * compiling:.0f}"})
        jax.clear_caches()
    return sorted(rows, key=lambda row: -float(row["1024²"]))


def _layers(width: int, recipe: mx.Recipe | None) -> Iterator[tuple[str, Callable[..., Any], Any]]:
    """A name, a function of parameters and `[batch, length, width]`, and the parameters."""
    ours: dict[str, Any] = {"recipe": recipe} if recipe else {}
    new: Any = mxnn if recipe else nnx
    old: Any = mxlinen if recipe else linen
    options = ours | {"rngs": nnx.Rngs(0)}
    for name, layer in {
        "Linear": new.Linear(width, width, **options),
        "LinearGeneral": new.LinearGeneral(width, (4, width // 4), **options),
        "Einsum": new.Einsum("btd,df->btf", (width, width), **options),
        "Conv": new.Conv(width, width, 3, **options),
        "MultiHeadAttention": new.MultiHeadAttention(4, width, decode=False, **options),
    }.items():
        graph, state = nnx.split(layer)
        yield f"nnx.{name}", lambda state, x, graph=graph: nnx.merge(graph, state)(x), state
    dense = old.Dense(width, **ours)
    yield "linen.Dense", dense.apply, dense.init(jax.random.key(0), jnp.ones((1, width)))
    w, einsum = _input((width, width), "float32"), mx.einsum if recipe else jnp.einsum
    yield "einsum", lambda w, x: einsum("btd,df->btf", x, w, **ours), w  # type: ignore[operator]
    product: Any = mx.transform(jnp.matmul, recipe) if recipe else jnp.matmul
    yield "transform", lambda w, x: product(x, w), w


def layers() -> list[Row]:
    """Forward and backward in MXFP8, over the same in float32."""
    rows: dict[str, Row] = {}
    for shape in progress([(1, 8, 32), (3, 111, 500), (4, 256, 1024)], "Timing"):
        x, label = _input(shape, "float32"), "x".join(map(str, shape))
        pairs = zip(_layers(shape[-1], mx.recipes.mxfp8()), _layers(shape[-1], None), strict=True)
        for pair in pairs:
            times = []
            for _, apply, state in pair:
                step = jax.grad(lambda s, x, f=apply: jnp.square(f(s, x)).sum(), (0, 1))
                times.append([_best(jax.jit(step), state, x), _best(step, state, x)])
            (jitted, eager), (plain, plain_eager) = times
            row = rows.setdefault(pair[0][0], {"layer": pair[0][0]})
            row[label] = f"{jitted[0] / plain[0]:.1f} / {eager[0] / plain_eager[0]:.1f}"
            row.pop("first call", None)  # The last shape's stays, as the last column.
            row["first call"] = f"{1000 * jitted[1]:.0f}"
        jax.clear_caches()
    return list(rows.values())


def commands() -> list[Row]:
    """Seconds for whole commands, and for the diagnostics' first calls."""

    def python(*arguments: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, *(part.format(folder) for part in arguments)]
            return _seconds(lambda: subprocess.run(command, check=True, capture_output=True).stdout)

    imports = [[python("-c", f"import {name}") for name in ("jax", "mxjax")] for _ in range(7)]
    plain, ours = map(min, zip(*imports, strict=True))
    seconds = {"import mxjax, over import jax": ours - plain}
    for line in progress(
        [
            "layout mfma_scale_f32_16x16x128_f8f6f4",
            "convert HuggingFaceTB/SmolLM2-135M {}/out --format nvfp4",
            "probe make --target gfx950 {}/out",
        ],
        "Timing",
    ):
        seconds[f"mxjax {line.replace('{}/out', 'DEST')}"] = python("-m", "mxjax", *line.split())
    x = _input(SQUARE, "float32")
    model = mxnn.Linear(1024, 1024, recipe=mx.recipes.mxfp8(), rngs=nnx.Rngs(0))
    for function in (analysis.layer_errors, analysis.gradient_errors, analysis.sensitivity):
        run = functools.partial(function, model, x, loss=lambda y: jnp.square(y).mean())
        seconds[f"{function.__name__} of a Linear, 1024²"] = _seconds(run)  # type: ignore[arg-type]
    return [{"work": work, "seconds": f"{value:.2f}"} for work, value in seconds.items()]


def _compare(*arguments: str) -> Row:
    """Times `mxjax compare` in a process of its own."""
    command = [sys.executable, "-c", MEASURED_COMMAND, "compare", *arguments]
    start = time.perf_counter()
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    seconds, (cpu, peak) = time.perf_counter() - start, map(float, result.stderr.split()[-2:])
    return {"seconds": f"{seconds:.1f}", "CPU seconds": f"{cpu:.1f}", "peak MB": f"{peak:.0f}"}


def comparisons(*cases: str) -> list[Row]:
    """`mxjax compare` on the `"seeded"` tensors, on many `"shapes"` and on a `"large"` tensor."""
    known = ("seeded", "shapes", "large")
    if unknown := set(cases) - set(known):
        raise SystemExit(f"{min(unknown)!r} is not one of: {', '.join(known)}.")
    runs: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:

        def saved(name: str, tensors: dict[str, np.ndarray]) -> str:
            save_file(tensors, path := Path(folder, f"{name}.safetensors"))
            return str(path)

        rng, cases = np.random.default_rng(0), cases or known
        if "seeded" in cases:
            runs["no argument"] = []
        if "shapes" in cases:
            small = {f"t{i}": rng.standard_normal((8 + i, 33 + i), np.float32) for i in range(120)}
            runs["one small tensor"] = [saved("one", {"t": small["t60"]})]
            runs["120 small tensors of as many shapes"] = [saved("many", small)]
        if "large" in cases:
            w = np.empty((50_000, 4096), jnp.bfloat16)
            for band in np.split(w, 50):
                band[...] = rng.standard_normal(band.shape, np.float32)
            path = saved("large", {"w": w})
            runs |= {f"50,000x4,096 bfloat16, axis {i}": [path, f"--axis={i}"] for i in (-1, 0)}
        return [{"compare": name} | _compare(*runs[name]) for name in progress([*runs], "Timing")]


if __name__ == "__main__":
    table = comparisons(*sys.argv[1:])
    print_table(table, {key: (key, "") for key in table[0]})
