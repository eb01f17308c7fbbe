"""What a matrix unit's arithmetic does to a pretrained model, beside the error of quantising."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import typer
from jax import Array

import mxjax as mx
from experiments import corpus, scoring, tables
from experiments.results import Output, Quick, Row, Seed
from mxjax import analysis, models
from mxjax._src.formats import as_format
from mxjax._src.training.observer import Observer, Product
from mxjax.models.layer import run
from mxjax.nnx.watching import watching

DEVICES = ("gfx950", "gfx1250", "blackwell")
# Every device for the three main formats, and gfx950 for the others whose sums may be certain.
RUNS = {"mxfp8": DEVICES, "mxfp4": DEVICES, "nvfp4": DEVICES[1:]}
RUNS |= dict.fromkeys(("mxfp6_e2m3", "mxfp6_e3m2"), DEVICES[:1])
LONG_DOTS = dict.fromkeys(DEVICES, "mxfp8") | dict.fromkeys(("hopper", "ada"), "fp8_e4m3")
PROMOTED = mx.hardware.Kernel("hopper", promote_every=128)
LONG_DOTS |= {"gfx942": "fp8_e4m3fnuz", PROMOTED.name: "fp8_e4m3"}


def _sums(x: Array, w: Array, y: Array, forward: mx.Matmul) -> dict[str, Any]:
    """A layer's outputs `y` against the ideal ones for the same operands."""
    assert isinstance(forward.lhs, mx.Quantizer) and isinstance(forward.rhs, mx.Quantizer)
    assert isinstance(forward.hardware, mx.hardware.Model)
    a, b = mx.quantize(x, forward.lhs), mx.quantize(w, forward.rhs, axis=0)
    ideal = mx.scaled_matmul(a, b, hardware="ideal")
    certain, error = mx.hardware.certain(a, b, hardware=forward.hardware), y - ideal
    terms = {
        "outputs": jnp.ones_like(y, int),
        "differing": error != 0,
        "certain": certain,
        "certain_yet_differing": certain & (error != 0),
        "error": error,
        "error_squared": error**2,
        "error_along": error * ideal,
        "ideal_squared": ideal**2,
        "quantising_squared": (ideal - jnp.matmul(x, w, precision="highest")) ** 2,
    }
    return {name: term.sum() for name, term in terms.items()}


class _Sums(Observer):
    """Collects the `_sums` of every matmul."""

    def __init__(self) -> None:
        self.found: list[dict[str, Any]] = []

    def measure(self, path: str, product: Product) -> Any:
        return _sums(product.given[0], product.given[1], product.result, product.config)

    def receive(self, path: str, index: tuple[int, ...], seen: dict[str, Any]) -> None:
        self.found.append(seen["forward"])


def _figures(sums: list[dict[str, Any]]) -> Row:
    """Counts are pooled. Errors are relative to each matmul's own outputs, and then averaged."""
    t = {name: np.array([s[name] for s in sums], float) for name in sums[0]}
    size = np.sqrt(t["ideal_squared"] * t["outputs"])
    return {
        "differing": t["differing"].sum() / t["outputs"].sum(),
        "certain": t["certain"].sum() / t["outputs"].sum(),
        "certain_yet_differing": int(t["certain_yet_differing"].sum()),
        "bias": np.mean(t["error"] / size),
        "shrinkage": 0 - np.mean(t["error_along"] / t["ideal_squared"]),
        "error": np.sqrt(t["error_squared"] / t["ideal_squared"]).mean(),
        "quantising_error": np.sqrt(t["quantising_squared"] / t["ideal_squared"]).mean(),
    }


@dataclasses.dataclass
class Pass:
    """A model's features, its hidden states after each layer, and each matmul's sums."""

    features: scoring.Pass
    hidden: list[np.ndarray]
    sums: list[dict[str, Any]]

    @classmethod
    def of(cls, model: models.Decoder, rows: np.ndarray, measure: bool = False) -> "Pass":
        hidden, sums = [], _Sums()

        def apply(layer: models.Layer, x: Array) -> Array:
            with watching(layer, sums) if measure else contextlib.nullcontext():
                hidden.append(np.asarray(y := run(layer, x)))
            return y

        features = scoring.Pass.of(model, rows, apply=apply)
        by_layer = np.split(np.concatenate(hidden), len(model.layers))
        return cls(features, by_layer, sums.found)

    def drift(self, base: "Pass") -> list[float]:
        """After each layer, the mean over tokens of the relative distance from `base`."""
        norm = functools.partial(np.linalg.norm, axis=-1)
        pairs = zip(self.hidden, base.hidden, strict=True)
        return [float(f"{np.mean(norm(x - y) / norm(y)):.4g}") for x, y in pairs]


def main(
    model: corpus.Model = None,
    text: corpus.Text = None,
    tokens: corpus.Tokens = 512,
    seed: Seed = 0,
    quick: Quick = False,
    output: Output = None,
) -> None:
    """Run every linear layer through each device, and then long dot products."""
    options = {"model": model, "text": text, "tokens": tokens, "seed": seed, "quick": quick}
    network, rows, results = corpus.prepare("hardware", output, options, quick_tokens=32)

    @functools.lru_cache(2)
    def base(format: str | None) -> Pass:
        return Pass.of(scoring.cast(network, format, format, "ideal") if format else network, rows)

    def whole_model(format: str, device: str) -> Row:
        """Ideal arithmetic is compared with float32, and each device with ideal arithmetic."""
        if device == "ideal":
            against, found, row = base(None), base(format), {}
        else:
            found = Pass.of(scoring.cast(network, format, format, device), rows, measure=True)
            against, row = base(format), _figures(found.sums)
        scores = scoring.score(found.features, against.features)
        return row | scores | {"drift": found.drift(against)}

    def long_dots(length: int, values: str, device: str) -> Row:
        rng = np.random.default_rng([seed, length])
        x, w = (rng.standard_normal(shape, np.float32) for shape in [(32, length), (length, 64)])
        x, w = (np.abs(t) if values == "positive" else t for t in (x, w))
        hardware = PROMOTED if device == PROMOTED.name else device
        [error] = analysis.hardware_errors(x, w, LONG_DOTS[device], [hardware])
        return dataclasses.asdict(error)

    runs = {"mxfp8": DEVICES[:1]} if quick else RUNS
    cases = [
        {"format": as_format(format).name, "device": device}
        for format, devices in runs.items()
        for device in ("ideal", *devices)
    ]
    dots = [
        {"length": length, "values": values, "device": device}
        for length in ([64] if quick else [64, 512, 4096, 32768])
        for values in ("gaussian", "positive")
        for device in (["hopper"] if quick else LONG_DOTS)
    ]
    print(tables.hardware(results.fill(whole_model, cases) + results.fill(long_dots, dots)))


if __name__ == "__main__":
    typer.run(main)
