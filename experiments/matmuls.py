"""How far one matmul on a matrix unit is from the ideal sum, beside the error of quantising."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import typer
from jax import Array

import mxjax as mx
from experiments import corpus, scoring, tables
from experiments.recipes import arithmetic
from experiments.results import Only, Output, Quick, Results, Row, Seed
from mxjax import analysis
from mxjax._src.training.observer import Observer, Product
from mxjax.models.layer import run
from mxjax.nnx.watching import watching

SCALED, UNSCALED = (
    ("gfx950", "gfx1250", "blackwell"),
    ("hopper", "ada", "hopper[promote_every=128]"),
)
# Every device for the three main formats, and gfx950 for the others whose sums may be certain.
IN_A_MODEL = {"mxfp8_e4m3": SCALED, "mxfp4": SCALED, "nvfp4": SCALED[1:]}
IN_A_MODEL |= dict.fromkeys(("mxfp6_e2m3", "mxfp6_e3m2"), SCALED[:1])
LONG_DOTS = dict.fromkeys(SCALED, "mxfp8") | dict.fromkeys(UNSCALED, "fp8_e4m3")
LONG_DOTS |= {"gfx942": "fp8_e4m3fnuz"}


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


def main(
    model: corpus.Model = None,
    text: corpus.Text = None,
    seed: Seed = 0,
    only: Only = None,
    quick: Quick = False,
    output: Output = None,
) -> None:
    """Run every linear layer of a model through each device, and then long dot products."""
    options, prose = dict(locals()), corpus.read(text)
    network, encode = corpus.pretrained(model, quick)
    window = corpus.windows(encode(prose), 1, 32 if quick else corpus.CONTEXT)
    inputs = {"text": corpus.checksum(prose), "model": corpus.name_of(model, quick), "seed": seed}

    def in_a_model(format: str, device: str) -> Row:
        recipe, sums = mx.recipes.qat(format, format, hardware=device), _Sums()
        x = network.embed(window[:, :-1])
        for layer in scoring.cast(network, recipe, share_scales=False).layers:
            with watching(layer, sums):
                x = run(layer, x).block_until_ready()
        return _figures(sums.found)

    def long_dots(length: int, values: str, device: str) -> Row:
        rng = np.random.default_rng([seed, length])
        x, w = (rng.standard_normal(shape, np.float32) for shape in [(32, length), (length, 64)])
        x, w = (np.abs(t) if values == "positive" else t for t in (x, w))
        [error] = analysis.hardware_errors(x, w, LONG_DOTS[device], [arithmetic(device)])
        return dataclasses.asdict(error)

    def measure(**case: Any) -> Row:
        return long_dots(**case) if "length" in case else in_a_model(**case)

    cases: list[Row] = [
        {"format": format, "device": device}
        for format, devices in IN_A_MODEL.items()
        for device in devices
    ]
    cases += [
        {"length": length, "values": values, "device": device}
        for length in ([64] if quick else [64, 512, 4096, 32768])
        for values in ("gaussian", "positive")
        for device in LONG_DOTS
    ]
    print(tables.matmuls(Results("matmuls", options, **inputs).fill(measure, cases)))


if __name__ == "__main__":
    typer.run(main)
