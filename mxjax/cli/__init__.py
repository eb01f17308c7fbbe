"""The `mxjax` command."""

import signal

import typer

from mxjax.cli import probe
from mxjax.cli.compare import compare
from mxjax.cli.convert import convert
from mxjax.cli.instructions import instructions, layout

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
for command in (compare, convert, layout, instructions):
    app.command()(command)
app.add_typer(probe.app, name="probe")


@app.callback()
def main() -> None:
    """Microscaled numbers, down to the hardware's bits."""
    # A scheduler's stop then cleans up, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
