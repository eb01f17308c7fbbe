"""An experiment's results: a line of JSON for each case, so that runs can resume and share them."""

import json
import platform
import shlex
import sys
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

import mxjax
from mxjax.cli.output import fail

Row = dict[str, Any]

Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1)]
Quick = Annotated[bool, typer.Option("--quick", help="A few seconds' worth, with no download.")]
Output = Annotated[
    Path | None, typer.Option(help="Default: NAME.jsonl. Cases that it holds are not run again.")
]
Only = Annotated[
    list[str] | None,
    typer.Option(help="Run the cases with all of these words, as in 'mxfp8 ideal'. Repeatable."),
]


def read(path: Path, kind: str = "case") -> list[Row]:
    """The lines of one kind. A case comes together with its results."""
    lines = map(json.loads, path.read_bytes().splitlines())
    return [line[kind] | line.get("results", {}) for line in lines if kind in line]


class Results:
    """The file of `python -m experiments.<name>`. Several processes may add to it at once.

    Args:
        name: The experiment's module.
        options: Its command-line options. Files are recorded by name alone.
        inputs: What must be the same for results to be compared, such as a text's checksum.
    """

    def __init__(self, name: str, options: Row, **inputs: Any) -> None:
        self.path = options["output"] or Path(f"{name}{'-quick' * options['quick']}.jsonl")
        self.only = [set(words.split()) for words in options.get("only") or [""]]
        packages = {package: version(package) for package in ("jax", "flax", "optax")}
        self.run = {
            "command": _command(name, options),
            "inputs": inputs | {"experiment": name, "quick": options["quick"]},
            "versions": {"python": platform.python_version(), "mxjax": mxjax.__version__}
            | packages,
            "device": jax.devices()[0].device_kind,
        }
        if not self.path.exists() or not self.path.stat().st_size:
            self._add({"run": self.run})
        try:
            earlier = read(self.path, "run")[0]["inputs"]
        except OSError, ValueError, LookupError, TypeError:
            fail(f"{str(self.path)!r} is not a file of results. Choose another --output.")
        if changed := [
            key for key, value in self.run["inputs"].items() if earlier.get(key) != value
        ]:
            fail(f"{str(self.path)!r} differs in its {changed[0]}. Choose another --output.")

    def _add(self, line: Row) -> None:
        try:
            with self.path.open("ab", buffering=0) as file:  # One write, so lines never mix.
                file.write(f"{json.dumps(line)}\n".encode())
        except OSError as error:
            fail(f"Cannot write {str(self.path)!r}: {error.strerror}. Choose another --output.")

    def fill(self, compute: Callable[..., Row], cases: Iterable[Row]) -> list[Row]:
        """Stores what `compute` gives for each case that is missing, and returns every row."""
        names = {" ".join(map(str, case.values())): case for case in cases}
        chosen = [name for name in names if any(words <= set(name.split()) for words in self.only)]
        if not chosen:
            fail(f"--only matches no case. The first is {next(iter(names))!r}.")
        for name in chosen:
            if not any(names[name].items() <= row.items() for row in read(self.path)):
                print(name, file=sys.stderr, flush=True)
                start, found = time.perf_counter(), compute(**names[name])
                seconds = round(time.perf_counter() - start, 1)
                if self.run not in read(self.path, "run"):
                    self._add({"run": self.run})
                self._add({"case": names[name], "results": found | {"seconds": seconds}})
        return read(self.path)


def _command(name: str, options: Row) -> str:
    words = ["python", "-m", f"experiments.{name}"]
    for key, given in options.items():
        for value in given if isinstance(given, list) else [given]:
            if key != "output" and value is not None and value is not False:
                shown = Path(str(value)).name if Path(str(value)).is_absolute() else str(value)
                words += [f"--{key.replace('_', '-')}", *([] if value is True else [shown])]
    return shlex.join(words)
