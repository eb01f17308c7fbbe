"""One kind of error, of one line, for all that can go wrong in reading."""

import contextlib
import json
import stat
import textwrap
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any

import safetensors

LARGEST_JSON = 1 << 27
# zipfile raises RuntimeErrors, as does deep JSON. NumPy's headers are Python's syntax.
_DAMAGE = (
    ValueError,
    EOFError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    safetensors.SafetensorError,
    zipfile.BadZipFile,
    zlib.error,
)


class SourceError(ValueError):
    """A source cannot be read. The message is one line, and names the repair."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the errors of reading `path` into a `SourceError`."""
    try:
        yield
    except SourceError:
        raise
    except OSError as error:
        raise SourceError(f"Cannot read {str(path)!r}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        cause = textwrap.shorten(str(error), 300) or type(error).__name__
        raise SourceError(
            f"{str(path)!r} is truncated or damaged ({cause}). Save or download it again."
        ) from error


def exists(path: Path) -> bool:
    """Whether there is a file or folder. A broken link, or a pipe, which may block, is an error."""
    with reading(path):
        try:
            path.lstat()  # `Path.exists` would take a forbidden file for a missing one.
        except FileNotFoundError, NotADirectoryError:
            return False
        if stat.S_IFMT(path.stat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
            raise SourceError(f"{str(path)!r} is a pipe or a device. Copy it to an ordinary file.")
        return True


def read_json(path: Path) -> dict[str, Any]:
    """A file's JSON object, or an empty one if there is no such file."""
    with reading(path):
        if not exists(path):
            return {}
        if path.stat().st_size > LARGEST_JSON:
            raise ValueError(f"it is over {LARGEST_JSON >> 20} MiB")
        if not isinstance(found := json.loads(path.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
    return found
