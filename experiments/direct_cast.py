"""What each format does to a pretrained model, with no training."""

import functools
from typing import Any

import typer

import mxjax as mx
from experiments import corpus, scoring, tables
from experiments.results import Only, Output, Quick, Results, Row
from mxjax._src.formats import FORMATS


def main(
    model: corpus.Model = None,
    text: corpus.Text = None,
    tokens: corpus.Tokens = 16384,
    only: Only = None,
    quick: Quick = False,
    output: Output = None,
) -> None:
    """Score every format, and MXFP4's scale rules, on weights and on weights with activations."""
    options, prose = dict(locals()), corpus.read(text)
    network, encode = corpus.pretrained(model, quick)
    windows = corpus.windows(encode(prose), *((64, 32) if quick else (tokens, corpus.CONTEXT)))
    inputs = {"text": corpus.checksum(prose), "model": corpus.name_of(model, quick)}
    results = Results("direct_cast", options, **inputs, tokens=tokens)
    base = functools.cache(lambda: scoring.run(network, windows))

    def direct_cast(format: str, scale_rule: Any, activations: bool) -> Row:
        if format == "float32":
            return {"perplexity": base().score().perplexity}
        quantizer = mx.Quantizer(format, scale_rule)
        recipe = mx.recipes.qat(quantizer, quantizer if activations else None)
        found = scoring.run(scoring.cast(network, recipe, share_scales=False), windows)
        score = found.score(base())
        return {"perplexity": score.perplexity, "kl": score.kl}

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
