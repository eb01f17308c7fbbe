"""Tables, progress and errors on the terminal."""

import contextlib
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import rich.console
import rich.progress
import typer

from mxjax._src.table import Columns, markdown

# How XLA and Python's threads say so, in a RuntimeError.
NO_MEMORY = "RESOURCE_EXHAUSTED|Out of memory|allocate memory|can't start new thread"


def fail(message: object) -> NoReturn:
    """Ends the command with one line on standard error."""
    print("mxjax:", *str(message).splitlines(), file=sys.stderr)
    raise typer.Exit(1)


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns bad input, file errors and a lack of memory into `fail`."""
    try:
        yield
    except (ValueError, OSError) as error:
        fail(error)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search(NO_MEMORY, str(error)):
            raise
        detail = f" ({error})" if str(error) else ""
        fail(f"Out of memory{detail}. Free some, or raise this process's limit.")


@contextlib.contextmanager
def working(description: str) -> Iterator[None]:
    """`reporting_errors`, with a spinner on standard error if that is a terminal."""
    with reporting_errors(), rich.console.Console(stderr=True).status(description):
        yield


def progress[T](items: Sequence[T], description: str) -> Iterable[T]:
    """`items`, with a bar on standard error if that is a terminal."""
    console = rich.console.Console(stderr=True)
    hidden = not console.is_terminal
    return rich.progress.track(items, description, console=console, transient=True, disable=hidden)


def print_json(report: Mapping[str, Any]) -> None:
    """Prints strict JSON, in which an infinity or a NaN is null."""
    print(json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2))


def print_table(rows: Iterable[Mapping[str, Any]], columns: Columns) -> None:
    """Prints a Markdown table between blank lines."""
    print(f"\n{markdown(rows, columns)}\n")
