"""What each format does to a pretrained model, with no training."""

import functools
from typing import Any

import typer

import mxjax as mx
from experiments import corpus, scoring, tables
from experiments.results import Output, Quick, Row, Seed
from mxjax._src.formats import FORMATS
from mxjax.models.scoring import Pass


def main(
    model: corpus.Model = None,
    text: corpus.Text = None,
    tokens: corpus.Tokens = 16384,
    seed: Seed = 0,
    quick: Quick = False,
    output: Output = None,
) -> None:
    """Score every format, and MXFP4's scale rules, on weights and on weights with activations."""
    options = {"model": model, "text": text, "tokens": tokens, "seed": seed, "quick": quick}
    network, rows, results = corpus.prepare("direct_cast", output, options, quick_tokens=64)
    base = functools.cache(lambda: Pass.of(network, rows))

    def direct_cast(format: str, scale_rule: Any, activations: bool) -> Row:
        if format == "float32":
            return scoring.score(base())
        quantizer = mx.Quantizer(format, scale_rule)
        quantised = scoring.cast(network, quantizer, quantizer if activations else None)
        return scoring.score(Pass.of(quantised, rows), base())

    quantizers: list[tuple[str, str | None]] = [(name, None) for name in FORMATS]
    quantizers += [("mxfp4", rule) for rule in ("even", "rceil", "ceil", "search")]
    cases = [
        {"format": format, "scale_rule": rule, "activations": activations}
        for format, rule in ([("mxfp8_e4m3", None), ("mxfp4", None)] if quick else quantizers)
        for activations in (False, True)
    ]
    unquantised = {"format": "float32", "scale_rule": None, "activations": False}
    print(tables.direct_cast(results.fill(direct_cast, [unquantised, *cases])))


if __name__ == "__main__":
    typer.run(main)
