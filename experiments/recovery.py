"""How much of what MXFP4 costs a pretrained model a short fine-tuning wins back."""

from pathlib import Path
from typing import Annotated, Any

import jax
import typer
from flax import nnx

from experiments import corpus, fitting, scoring, tables
from experiments.results import Output, Quick, Results, Row, Seed
from mxjax import models

RATE, QUICK_RATE = 2e-4, 2e-2  # The quick model starts from random weights.


@nnx.jit(donate_argnums=(0, 1))
def _update(model: models.Decoder, optimizer: nnx.Optimizer, gradients: Any) -> None:
    optimizer.update(model, gradients)


def main(
    model: corpus.Model = None,
    text: corpus.Text = None,
    held_out: Annotated[
        Path | None, typer.Option(help="The text to score. Default: the start of --text.")
    ] = None,
    tokens: corpus.Tokens = 8192,
    steps: fitting.Steps = 48,
    seed: Seed = 0,
    quick: Quick = False,
    output: Output = None,
) -> None:
    """Fine-tune in float32 and by QAT on the same tokens, and score each in MXFP4."""
    options = {"model": model, "text": text, "held_out": held_out, "tokens": tokens}
    options |= {"steps": steps, "seed": seed, "quick": quick}
    prose = corpus.read(text)
    test = corpus.read(held_out) if held_out else prose
    network, encode = corpus.pretrained(model, quick, seed)
    tokens, length, steps = (
        (64, corpus.QUICK_CONTEXT, 8) if quick else (tokens, corpus.CONTEXT, steps)
    )
    rows = corpus.windows(encode(test), tokens, length)
    training = encode(prose)[rows.size if test == prose else 0 :]
    checksums = {"text": corpus.checksum(prose), "held_out": corpus.checksum(test)}
    results = Results("recovery", output, options, **checksums)
    adamw = fitting.adamw(QUICK_RATE if quick else RATE, steps)

    def fine_tune(method: str) -> Row:
        tuned = jax.tree.map(lambda x: x.copy(), network)
        if method == "QAT":
            tuned = scoring.cast(tuned, "mxfp4", "mxfp4")
        losses = []
        if method != "none":
            optimizer = nnx.Optimizer(tuned, adamw, wrt=nnx.Param)
            for batch in fitting.batches(training, steps, 1, length, seed):
                loss, gradients = nnx.value_and_grad(fitting.loss)(tuned, batch)
                _update(tuned, optimizer, gradients)
                losses.append(round(float(loss), 3))
        scored = {"mxfp4": scoring.cast(tuned, "mxfp4", "mxfp4")}
        scored |= {} if method == "QAT" else {"float32": tuned}
        scores = {name: models.evaluate(m, rows).perplexity for name, m in scored.items()}
        return scores | {"curve": losses}

    cases = [{"method": method} for method in ("none", "float32", "QAT")]
    print(tables.recovery(results.fill(fine_tune, cases)))


if __name__ == "__main__":
    typer.run(main)
