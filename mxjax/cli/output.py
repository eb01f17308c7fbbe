"""Tables, progress and errors on the terminal."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import rich.box
import rich.console
import rich.progress
import rich.table
import typer

T = TypeVar("T")


def fail(message: object) -> NoReturn:
    """Ends the command with one line on standard error."""
    print(f"mxjax: {message}", file=sys.stderr)
    raise typer.Exit(1)


def progress(items: Sequence[T], description: str) -> Iterable[T]:
    """`items`, with a bar on standard error if that is a terminal."""
    console = rich.console.Console(stderr=True)
    hidden = not console.is_terminal
    return rich.progress.track(items, description, console=console, transient=True, disable=hidden)


def print_table(rows: Iterable[Mapping[str, Any]], columns: Mapping[str, tuple[str, str]]) -> None:
    """Prints a Markdown table. `columns` maps each key to a heading and a format specification."""
    table = rich.table.Table(box=rich.box.MARKDOWN)
    for heading, spec in columns.values():
        table.add_column(heading, justify="right" if spec else "left")
    for row in rows:
        table.add_row(*(format(row[key], spec) for key, (_, spec) in columns.items()))
    # Figures must not be cut to fit the window, nor names be read as markup.
    console = rich.console.Console(width=1000, markup=False, emoji=False, highlight=False)
    with console.capture() as capture:
        console.print(table)
    print(f"\n{capture.get().strip()}\n")
