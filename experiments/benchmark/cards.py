"""Work that is large enough to fill a GPU."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

import mxjax as mx
from experiments.benchmark.contestants import Case
from experiments.benchmark.timing import Arena, label, rate

TENSOR = (16384, 8192)
LAYER = (8192, 4096, 4096)
MATMULS = [(1024, 1024, 1024), (4096, 4096, 4096), (32, 4096, 4096)]
FORMATS = ["mxfp8", "mxfp4", "nvfp4"]
CALLS, ROUNDS = 10, 3


def quantisers() -> Iterator[dict[str, Any]]:
    arena = Arena()
    for dtype, work, format in itertools.product(
        ["float32", "bfloat16"], ["fake_quantize", "quantize"], FORMATS
    ):
        case = Case(work, format, TENSOR, dtype=dtype, calls=CALLS)
        times = arena.race(case, "mxjax", "float32", "qwix", "torchao_compiled", rounds=ROUNDS)
        ours, negating, qwix, torchao = (timing.warm for timing in times.values())
        down = arena.race(case._replace(axis=0), "mxjax", rounds=ROUNDS)["mxjax"].warm
        bits = 8 * jnp.dtype(dtype).itemsize
        written = bits if work == "fake_quantize" else mx.Quantizer(format).format.bits_per_value
        yield {
            "work": work,
            "format": format,
            "input": dtype,
            "ms": f"{ours:.2f}",
            "axis 0": f"{down:.2f}",
            "bandwidth": f"{(bits + written) / (2 * bits) * negating / ours:.0%}",
            "speed over compiled torchao's": f"{torchao / ours:.2f}",
            "over Qwix's": f"{qwix / ours:.2f}",
        }


def layers() -> Iterator[dict[str, Any]]:
    arena = Arena()
    for format in FORMATS:
        case = Case("layer", format, LAYER, dtype="bfloat16", calls=CALLS)
        ours, plain, qwix = arena.race(case, "mxjax", "float32", "qwix", rounds=ROUNDS).values()
        yield {
            "format": format,
            "shape": label(LAYER),
            "ms": f"{ours.warm:.2f}",
            "time over bfloat16's": f"{ours.warm / plain.warm:.2f}",
            "speed over Qwix's": f"{qwix.warm / ours.warm:.2f}",
            "first call": f"{ours.first:.0f}",
        }


def units(devices: list[tuple[Any, str]]) -> Iterator[dict[str, Any]]:
    arena = Arena()
    for hardware, format in devices:
        row = {"hardware": getattr(hardware, "name", hardware), "format": format}
        for shape in MATMULS:
            ours = arena.race(Case("matmul", format, shape, hardware=hardware), "mxjax", rounds=1)
            row[label(shape)] = f"{rate(shape, ours['mxjax'].warm):.0f}"
        yield row | {"first call": f"{ours['mxjax'].first:.0f}"}
