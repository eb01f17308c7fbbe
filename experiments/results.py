"""An experiment's results: saved as JSON after every row, so that a run can be resumed."""

import json
import platform
import shlex
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from mxjax.cli.output import fail, progress

Row = dict[str, Any]

Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1)]
Quick = Annotated[bool, typer.Option("--quick", help="A few seconds' worth, with no download.")]
Output = Annotated[
    Path | None, typer.Option(help="Default: NAME.json. If it exists, the run resumes from it.")
]


class Results:
    """The rows of one run of `python -m experiments.<name>`.

    Args:
        name: The experiment's module.
        output: Where to save.
        options: Its command-line options. Files are recorded by name alone.
        inputs: Whatever else the results depend on, such as a text's checksum.
    """

    def __init__(self, name: str, output: Path | None, options: Row, **inputs: Any) -> None:
        self.path = output or Path(f"{name}{'-quick' * options['quick']}.json")
        words = ["python", "-m", f"experiments.{name}"]
        for key, value in options.items():
            if value is not None and value is not False:
                value = value.name if isinstance(value, Path) else value
                words += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])]
        packages = {package: version(package) for package in ("mxjax", "jax", "flax", "optax")}
        self.header = {
            "command": shlex.join(words),
            "inputs": inputs,
            "versions": {"python": platform.python_version(), **packages},
            "device": jax.devices()[0].device_kind,
        }
        self.rows: list[Row] = self._resumed() if self.path.exists() else []
        self._save()

    def _resumed(self) -> list[Row]:
        try:
            saved = json.loads(self.path.read_bytes())
            rows, changed = saved["rows"], [k for k in self.header if saved[k] != self.header[k]]
        except (OSError, ValueError, KeyError, TypeError):
            fail(f"{str(self.path)!r} is not a file of results. Choose another --output.")
        if changed:
            fail(f"{str(self.path)!r} differs in its {changed[0]}. Choose another --output.")
        return rows

    def _save(self) -> None:
        lines = ",\n".join(f"  {json.dumps(row)}" for row in self.rows)
        header = json.dumps(self.header, indent=1).removesuffix("\n}")
        unfinished = self.path.with_name(f".{self.path.name}.partial")
        try:
            unfinished.write_text(f'{header},\n "rows": [\n{lines}\n ]\n}}\n')
            unfinished.replace(self.path)
        except OSError as error:
            fail(f"Cannot write {str(self.path)!r}: {error.strerror}. Choose another --output.")

    def fill(self, compute: Callable[..., Row], cases: Iterable[Row]) -> list[Row]:
        """The row of each case: its keys, and what `compute` returns for them."""
        found = []
        for case in progress(list(cases), compute.__name__.replace("_", " ").capitalize()):
            row = next((row for row in self.rows if case.items() <= row.items()), None)
            if row is None:
                start = time.perf_counter()
                row = case | compute(**case) | {"seconds": round(time.perf_counter() - start, 1)}
                self.rows.append(row)
                self._save()
            found.append(row)
        return found
