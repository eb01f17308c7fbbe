"""Tables, progress and errors on the terminal."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import rich.console
import rich.progress
import typer

from mxjax._table import Columns, markdown

T = TypeVar("T")


def fail(message: object) -> NoReturn:
    """Ends the command with one line on standard error."""
    print(f"mxjax: {message}", file=sys.stderr)
    raise typer.Exit(1)


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns bad input and file errors into `fail`."""
    try:
        yield
    except (ValueError, OSError) as error:
        fail(error)


@contextlib.contextmanager
def working(description: str) -> Iterator[None]:
    """`reporting_errors`, with a spinner on standard error if that is a terminal."""
    with reporting_errors(), rich.console.Console(stderr=True).status(description):
        yield


def progress(items: Sequence[T], description: str) -> Iterable[T]:
    """`items`, with a bar on standard error if that is a terminal."""
    console = rich.console.Console(stderr=True)
    hidden = not console.is_terminal
    return rich.progress.track(items, description, console=console, transient=True, disable=hidden)


def print_table(rows: Iterable[Mapping[str, Any]], columns: Columns) -> None:
    """Prints a Markdown table between blank lines."""
    print(f"\n{markdown(rows, columns)}\n")
