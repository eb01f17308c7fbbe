"""What gfx950's packed stochastic rounding does with good seeds and with bad ones."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import typer

import mxjax as mx
from experiments import tables
from experiments.results import Output, Quick, Results, Row, Seed
from mxjax import analysis, isa

INSTRUCTIONS = {
    "mxfp4": isa.gfx950.cvt_scalef32_sr_pk_fp4_f32,
    "mxfp6_e2m3": isa.gfx950.cvt_scalef32_sr_pk32_fp6_f32,
}

# From each instruction's first value, its thread's number and a random word.
SEEDS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "random seeds": lambda value, thread, word: word,
    "thread number": lambda value, thread, word: thread,
    "hashed thread number (Primus-Turbo)": lambda value, thread, word: isa.seeds.primus_turbo(
        thread // 2, 1
    ),
    "value's bits (hipBLASLt)": lambda value, thread, word: isa.seeds.hipblaslt(value),
    "hashed value (Composable Kernel)": lambda value, thread, word: isa.seeds.composable_kernel(
        value, thread, 42
    ),
}


def main(seed: Seed = 0, quick: Quick = False, output: Output = None) -> None:
    """Round Gaussian rows of 1024 values with independent bits, and with each source of seeds."""
    results = Results("seeds", locals(), seed=seed)
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((128 if quick else 8192, 1024), np.float32)
    words = rng.integers(2**32, size=x.shape, dtype=np.uint32)

    def round_rows(format: str, name: str) -> Row:
        quantizer = mx.Quantizer(format, "rceil", "stochastic")
        if name == "independent bits":
            y = mx.fake_quantize(x, quantizer, key=jax.random.key(seed))
        else:
            value, word = (t[:, :: INSTRUCTIONS[format].count] for t in (x, words))
            thread = np.arange(value.size, dtype=np.uint32).reshape(value.shape)
            on_chip = dataclasses.replace(quantizer, hardware="gfx950")
            y = mx.fake_quantize(x, on_chip, seeds=SEEDS[name](value, thread, word))
        return dataclasses.asdict(analysis.rounding_noise(x, {name: y})[0])

    cases = [
        {"format": format, "name": name}
        for format in (["mxfp4"] if quick else INSTRUCTIONS)
        for name in ("independent bits", *SEEDS)
        if format == "mxfp4" or "Primus" not in name  # That kernel converts FP4 only.
    ]
    print(tables.seeds(results.fill(round_rows, cases)))


if __name__ == "__main__":
    typer.run(main)
