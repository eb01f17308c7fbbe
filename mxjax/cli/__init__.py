"""The `mxjax` command."""

import typer

from mxjax.cli.compare import compare

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
app.command()(compare)


@app.callback()
def main() -> None:
    """Microscaled numbers, down to the hardware's bits."""
