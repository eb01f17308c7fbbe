"""Does a matrix unit's arithmetic change what a pretrained model predicts?"""

import functools

import typer

import mxjax as mx
from experiments import corpus, scoring, tables
from experiments.recipes import arithmetic
from experiments.results import Only, Output, Quick, Results, Row
from mxjax.models.scoring import Pass
from mxjax.models.served import as_served

BATCH = 16  # The windows of a case. More tokens add cases, and keep the earlier ones.
DEVICES = {
    "bfloat16": ("gfx950", "hopper"),  # Blackwell's 16-bit unit is Hopper's.
    "mxfp8": ("ideal", "gfx950", "blackwell", "backend"),
    "fp8_e4m3": ("ideal", "hopper", "hopper[promote_every=128]"),
    "mxfp4": ("ideal", "gfx950", "blackwell"),
    "nvfp4": ("ideal", "blackwell"),
}


def main(
    model: corpus.Model = None,
    text: corpus.Text = None,
    tokens: corpus.Tokens = 32768,
    only: Only = None,
    quick: Quick = False,
    output: Output = None,
) -> None:
    """Score a model in each format, with ideal sums and with those of each device."""
    options, prose = dict(locals()), corpus.read(text)
    network, encode = corpus.pretrained(model, quick)
    size, length, tokens = (2, 32, 128) if quick else (BATCH, corpus.CONTEXT, tokens)
    batches = -(-tokens // (size * length))
    windows = corpus.windows(encode(prose), batches * size * length, length)
    results = Results("hardware", options, text=corpus.checksum(prose))

    @functools.lru_cache(8)
    def run(batch: int, format: str | None, device: str) -> Pass:
        part = windows[batch * size :][:size]
        if format is None:
            return scoring.run(network, part)
        quantizer = as_served(format)
        recipe = mx.recipes.qat(quantizer, quantizer, hardware=arithmetic(device))
        return scoring.run(scoring.cast(network, recipe), part)

    def score(model: str, format: str, device: str, batch: int) -> Row:
        """Ideal sums and BF16 are compared with the float32 model, and the rest with ideal sums."""
        base = run(batch, None if device == "ideal" or format == "bfloat16" else format, "ideal")
        return scoring.by_window(run(batch, format, device), base)

    cases = [
        {"model": corpus.name_of(model, quick), "format": format, "device": device, "batch": batch}
        for batch in range(batches)
        for format, devices in DEVICES.items()
        for device in devices
    ]
    print(tables.hardware(results.fill(score, cases)))


if __name__ == "__main__":
    typer.run(main)
