"""How tight `mxjax.testing.bound` is, and what a verdict and another library's arithmetic cost.

Run `python -m experiments.benchmark.verdicts`.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mxjax as mx
from mxjax import testing
from mxjax._src.table import markdown

UNITS: list[tuple[Any, Any]] = [
    (None, "mxfp8"),
    ("gfx950", "mxfp4"),
    ("gfx950", "mxfp8"),
    ("gfx950", "bfloat16"),
    ("blackwell", "nvfp4"),
    ("blackwell", "mxfp8"),
    ("hopper", "bfloat16"),
    (mx.hardware.Kernel("hopper", promote_every=128), "fp8_e4m3"),
    ("hopper", "fp8_e4m3"),
]


def gaussian(rows: int, k: int, format: Any, seed: int) -> mx.MXArray:
    return mx.quantize(np.random.default_rng(seed).standard_normal((rows, k), np.float32), format)


def error(a: mx.MXArray, b: mx.MXArray, hardware: Any) -> np.ndarray:
    got, true = (
        np.asarray(mx.scaled_matmul(a, b.mT, hardware=x), float) for x in (hardware, "ideal")
    )
    return abs(got - true)


def tightness(hardware: Any, format: str, k: int) -> dict[str, float]:
    """The median bound over the outputs' size, and over the largest error in two orders of K."""
    a, b = gaussian(64, k, format, 0), gaussian(64, k, format, 1)
    limit = np.median(testing.bound(a, b.mT, hardware=hardware))
    # For each output on the diagonal, the blocks with the largest sums go first.
    x, y, block = (
        np.asarray(mx.dequantize(a)),
        np.asarray(mx.dequantize(b)),
        a.format.block_size or 1,
    )
    order = np.argsort(-(x * y).reshape(64, -1, block).sum(-1))

    def in_order(q: mx.MXArray) -> mx.MXArray:
        codes = np.take_along_axis(np.asarray(q.codes).reshape(64, -1, block), order[..., None], 1)
        scales = None if q.scales is None else np.take_along_axis(np.asarray(q.scales), order, 1)
        return mx.MXArray.from_codes(codes.reshape(64, k), scales, q.format, -1, q.tensor_scale)

    sizes = {
        "output": np.sqrt(np.mean((x @ y.T) ** 2)),
        "error": error(a, b, hardware).max(),
        "error, sorted": error(in_order(a), in_order(b), hardware).diagonal().max(),
    }
    return {f"K={k}: / {name}": limit / size if size else np.nan for name, size in sizes.items()}


def seconds(function: Callable[[], Any], repeats: int = 1) -> float:
    """CPU time for each call."""
    start = time.process_time()
    for _ in range(repeats):
        jax.block_until_ready(function())
    return (time.process_time() - start) / repeats


def verdict_times(n: int) -> dict[str, Any]:
    a, b = gaussian(n, n, "mxfp8", 0), gaussian(n, n, "mxfp4", 1).mT
    right, row = np.asarray(mx.scaled_matmul(a, b)), {"size": f"{n}^3"}
    testing.explain(right, a, b)  # It compiles the decoding.
    times = {
        name: seconds(partial(testing.explain, got, a, b, hardware="gfx950"))
        for name, got in [("right", right), ("wrong", 2 * right)]
    }
    return row | times


def like_times(format: str, library: str) -> dict[str, Any]:
    x = jnp.asarray(np.random.default_rng(0).standard_normal((2048, 2048)), jnp.bfloat16)
    row: dict[str, Any] = {"format": format, "library": library}
    for name, quantizer in ("own", format), ("like", mx.Quantizer.like(library, format)):
        row[f"{name}, first call"] = seconds(partial(mx.quantize, x, quantizer))
        row[name] = seconds(partial(mx.quantize, x, quantizer), 10)
    return row


def show(rows: list[dict[str, Any]]) -> None:
    formats = {
        key: (key, "" if isinstance(value, str) else ".2g") for key, value in rows[0].items()
    }
    print(markdown(rows, formats), end="\n\n")


def main() -> None:
    rows = []
    for hardware, format in UNITS:
        row: dict[str, Any] = {
            "hardware": str(getattr(hardware, "name", hardware)),
            "format": format,
        }
        for k in (256, 4096):
            row |= tightness(hardware, format, k)
        rows.append(row)
    show(rows)
    print("CPU seconds for explain, and for quantize on 2048 x 2048 bfloat16:")
    show([verdict_times(n) for n in (128, 1024, 4096)])
    show([like_times("nvfp4", "transformer-engine"), like_times("mxfp4", "torchao")])


if __name__ == "__main__":
    main()
