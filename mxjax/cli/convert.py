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
    format: Annotated[str, typer.Option(help="Such as nvfp4, mxfp4, mxfp8 or nf4.")],
    scale_rule: Annotated[str | None, typer.Option(help="Such as rceil or search.")] = None,
    exclude: Annotated[
        Patterns, typer.Option(help="More layers to keep, such as layers.0; repeatable.")
    ] = None,
    include: Annotated[
        Patterns, typer.Option(help="Layers to quantise although kept by default; repeatable.")
    ] = None,
    activations: Annotated[
        str | None, typer.Option(help="An MX format for servers to quantise inputs in.")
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
    """Quantise a model's linear layers and experts, for transformers and vLLM to load."""
    rule: Any = scale_rule
    with reporting_errors():
        report = checkpoint.convert(
            source,
            destination,
            Quantizer(format, rule),
            exclude=exclude or (),
            include=include or (),
            activations=activations or False,
            target=target or None,
            revision=revision,
            overwrite=overwrite,
            progress=functools.partial(progress, description="Quantising"),
        )
    print(report)
