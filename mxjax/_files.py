"""Writing that leaves either the whole result or nothing."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


def check_free(path: Path, overwrite: bool) -> None:
    """Raises if writing to `path` would destroy something, unless that is asked for."""
    if not overwrite and path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise FileExistsError(f"{str(path)!r} exists. Choose another name, or ask to overwrite it.")


@contextlib.contextmanager
def new_file_or_folder(path: PathLike, overwrite: bool) -> Iterator[Path]:
    """Gives a path to write. If the block completes, what is there takes the place of `path`."""
    target = Path(path).expanduser().resolve()
    check_free(target, overwrite)
    if target == Path.cwd() or target.is_mount():
        raise FileExistsError(f"{str(path)!r} is in use as a folder. Name a new one inside it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mxjax-", dir=target.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        yield new
        check_free(target, overwrite)
        try:
            if target.is_dir() and new.is_dir():
                target.rename(old)
            new.replace(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
