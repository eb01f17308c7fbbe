"""Writing that leaves either the whole result or nothing."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


def destination(path: PathLike) -> Path:
    """Where writing to `path` really goes."""
    try:
        target = Path(os.path.realpath(Path(path).expanduser()))
    except RuntimeError as error:
        raise ValueError(f"{str(path)!r} names no user's home. Write the path in full.") from error
    if any(part.is_symlink() for part in (target, *target.parents)):
        raise OSError(errno.ELOOP, "Its links form a loop. Choose another path", str(path))
    return target


def route(path: Path) -> Iterator[Path]:
    """Every folder, link and file that opening an existing path goes through."""
    for part in (path.absolute(), *path.absolute().parents):
        yield (place := part.parent.resolve() / part.name)
        if place.is_symlink():
            yield from route(place.parent / place.readlink())


def check_free(path: Path, overwrite: bool) -> None:
    """Raises if writing to `path` would destroy something, unless that is asked for."""
    if not overwrite and path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise FileExistsError(f"{str(path)!r} exists. Choose another name, or ask to overwrite it.")


@contextlib.contextmanager
def new_file_or_folder(path: PathLike, overwrite: bool) -> Iterator[Path]:
    """Gives a path to write. If the block completes, what is there takes the place of `path`."""
    target = destination(path)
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
