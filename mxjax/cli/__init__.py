"""The `mxjax` command."""

import typer

from mxjax.cli.compare import compare
from mxjax.cli.instructions import instructions, layout

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
for command in (compare, layout, instructions):
    app.command()(command)


@app.callback()
def main() -> None:
    """Microscaled numbers, down to the hardware's bits."""
