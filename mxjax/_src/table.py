"""Results that print as Markdown tables."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

Columns = Mapping[str, tuple[str, str]]


def markdown(rows: Iterable[Mapping[str, Any]], columns: Columns) -> str:
    """`columns` maps each key to a heading and a format specification. `None` shows as nothing."""
    import rich.box  # `import mxjax` does without these.
    import rich.console
    import rich.table

    table = rich.table.Table(box=rich.box.MARKDOWN)
    for heading, spec in columns.values():
        table.add_column(heading, justify="right" if spec else "left")
    for row in rows:
        cells = ((row[key], spec) for key, (_, spec) in columns.items())
        table.add_row(*("" if value is None else format(value, spec) for value, spec in cells))
    # Figures must not be cut to fit the window, nor names be read as markup.
    console = rich.console.Console(
        width=1000, markup=False, emoji=False, color_system=None, force_jupyter=False
    )
    with console.capture() as capture:
        console.print(table)
    return capture.get().strip()


def by_reason(verb: str, reasons: Mapping[str, str]) -> list[str]:
    """One line for each reason, with the first of the names that have it."""
    lines = []
    for reason in dict.fromkeys(reasons.values()):
        first, *others = (name for name, why in reasons.items() if why == reason)
        lines.append(f"{verb} {first!r}{f' and {len(others)} more' if others else ''}: {reason}.")
    return lines


def column(heading: str, spec: str = "") -> Any:
    """A field of a `Table`'s rows."""
    return dataclasses.field(metadata={"column": (heading, spec)})


def columns(row: Any) -> Columns:
    """Those of a dataclass whose fields come from `column`."""
    return {field.name: field.metadata["column"] for field in dataclasses.fields(row)}


class Table[Row](tuple[Row, ...]):
    """A tuple of dataclasses that prints as a table."""

    def __repr__(self) -> str:
        return markdown(map(vars, self), columns(self[0])) if self else "Table()"
