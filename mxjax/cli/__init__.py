"""The `mxjax` command."""

import signal
from typing import Annotated

import typer

import mxjax
from mxjax.cli import probe
from mxjax.cli.compare import compare
from mxjax.cli.convert import convert
from mxjax.cli.eval import evaluate
from mxjax.cli.instructions import instructions
from mxjax.cli.layout import layout

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
app.command()(compare)
app.command("eval")(evaluate)
app.command()(convert)
app.command()(instructions)
app.command()(layout)
app.add_typer(probe.app, name="probe")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mxjax {mxjax.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Microscaled numbers, down to the hardware's bits."""
    # A scheduler's stop or a closed terminal then cleans up, as Ctrl-C does. nohup still holds.
    for stop in signal.Signals:
        if stop.name in ("SIGTERM", "SIGHUP") and signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, signal.default_int_handler)
