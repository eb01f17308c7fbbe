"""`mxjax probe`: make inputs for a GPU, and read what it made of them."""

from pathlib import Path
from typing import Annotated

import typer

from mxjax import hardware, probe
from mxjax._src.files import check_free
from mxjax.cli.output import working
from mxjax.probe.capture import ROWS
from mxjax.probe.targets import TARGETS

app = typer.Typer(no_args_is_help=True, help="Measure how a GPU's matrix unit adds.")

CapturePath = Annotated[
    Path, typer.Argument(help="The capture.zip that run.py wrote, or the folder of a killed run.")
]


@app.command()
def make(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    target: Annotated[str, typer.Option(help=f"One of: {', '.join(TARGETS)}.")],
    rows: Annotated[int, typer.Option(help="For each instruction and pair of formats.")] = ROWS,
    seed: Annotated[int, typer.Option(help="For the random rows.")] = 0,
) -> None:
    """Write the inputs, and a runner for the GPU.

    The runner needs only PyTorch and Triton.
    """
    with working("Drawing rows"):
        probe.make(target, folder, rows=rows, seed=seed)
    print(f"Copy {str(folder)!r} to the machine with the GPU, and in it run: python run.py")


@app.command()
def fit(
    capture: CapturePath,
    output: Annotated[
        Path | None, typer.Option(help="The model file. Default: beside the capture, as .json.")
    ] = None,
    instructions: Annotated[str, typer.Option(help="A glob, such as '*16x16*'.")] = "*",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model file.")] = False,
) -> None:
    """Infer a model from a capture, verify it, and save it."""
    with working("Fitting"):
        beside = capture / "capture.zip" if capture.is_dir() else capture
        output = output or beside.with_name(f"{beside.stem}.json")
        if output.resolve() == capture.resolve():
            raise ValueError("The model would replace the capture. Give another --output.")
        check_free(output, overwrite)
        report = probe.fit(capture, instructions)
    print(report)
    if report.model:
        verified = {x.job.name: x.rows for x in report.outcomes if not x.wrong}
        with working("Saving"):
            notes = {"device": report.capture.device, "held_out_rows": verified}
            hardware.save(report.model, output, notes=notes, overwrite=overwrite)
        print(f"Use it as hardware=mx.hardware.load({str(output)!r}).")
    raise typer.Exit(not report.matches)


@app.command()
def check(
    capture: CapturePath,
    model: Annotated[
        str | None,
        typer.Option("--hardware", help="A model's name or file. Default: the capture's target."),
    ] = None,
) -> None:
    """Compare a capture with a model, and with mxjax.isa."""
    with working("Comparing"):
        is_file = model is not None and model not in hardware.MODELS and Path(model).suffix
        report = probe.check(capture, hardware.load(model) if model and is_file else model)
    print(report)
    raise typer.Exit(not report.matches or any(x.wrong for x in report.capture.conversions))
