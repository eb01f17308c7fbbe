"""`mxjax convert`: a model's checkpoint in a microscaled format."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

from mxjax import checkpoint
from mxjax._src.quantize.quantizer import Quantizer
from mxjax.cli.output import progress, reporting_errors

Patterns = list[str] | None


def convert(
    source: Annotated[
        str,
        typer.Argument(help="A model folder, a .safetensors file, or a Hub model as owner/name."),
    ],
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    formats: Annotated[
        list[str],
        typer.Option("--format", help="Such as nvfp4, mxfp4, mxfp8 or nf4; several with --bits."),
    ],
    scale_rule: Annotated[
        str | None, typer.Option(help="Such as floor. Default: even for MX, or search.")
    ] = None,
    calibrate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A text to fit the weights to, with GPTQ.")
    ] = None,
    windows: Annotated[
        int | None, typer.Option(help="How many windows of that text. Default: 32.")
    ] = None,
    length: Annotated[int | None, typer.Option(help="Tokens in each. Default: 512.")] = None,
    bits: Annotated[
        float | None, typer.Option(help="Mix the formats, to this many bits per weight.")
    ] = None,
    rotate: Annotated[
        bool, typer.Option("--rotate", help="Fold rotations into the weights, which helps MXFP4.")
    ] = False,
    exclude: Annotated[
        Patterns, typer.Option(help="More layers to keep, such as layers.0; repeatable.")
    ] = None,
    include: Annotated[
        Patterns, typer.Option(help="Layers to quantise although kept by default; repeatable.")
    ] = None,
    activations: Annotated[
        str | None,
        typer.Option(help="A format for servers to quantise inputs in, or same as the weights."),
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option("--for", help="transformers, vllm, or mxjax alone. Default: the first two."),
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A Hub model's branch or commit.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint at DEST.")
    ] = False,
) -> None:
    """Quantise a model for transformers and vLLM to load.

    Its linear layers and experts are quantised, and the report says what was kept.
    """
    options: dict[str, Any] = {
        "exclude": exclude or (),
        "include": include or (),
        "activations": activations == "same" or activations or False,
        "target": target or None,
        "revision": revision,
        "overwrite": overwrite,
        "progress": functools.partial(progress, description="Quantising"),
    }
    sizes = {name: n for name, n in (("windows", windows), ("length", length)) if n is not None}
    with reporting_errors():
        chosen = [Quantizer(name, scale_rule) if scale_rule else name for name in formats]
        if calibrate is not None:
            from mxjax import models, ptq  # Only this path needs Flax.

            tokens = models.read_tokens(source, calibrate, revision=revision, **sizes)
            report = ptq.convert(
                source, destination, chosen, tokens, bits=bits, rotate=rotate, **options
            )
        elif sizes or rotate or bits is not None or len(chosen) > 1:
            raise ValueError(
                "--windows, --length, --bits, --rotate and a second --format need a text. Give one "
                "with --calibrate FILE."
            )
        else:
            report = checkpoint.convert(source, destination, chosen[0], **options)
    print(report)
