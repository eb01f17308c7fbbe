"""Tensors from files, model folders and the Hugging Face Hub, read one at a time."""

import contextlib
import functools
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from tokenize import TokenError

import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, the name "bfloat16")
import numpy as np
import safetensors

Readers = dict[str, Callable[[], np.ndarray]]

PICKLES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")
INDEX = "model.safetensors.index.json"
_DAMAGE = (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error)


class SourceError(Exception):
    """A source cannot be read. The message is one line, and names the repair."""


class UnsupportedTensor(SourceError):
    """One tensor of a sound file has a type that NumPy cannot hold."""


def open_tensors(source: str) -> Readers:
    """A function that reads each tensor of a source, by name.

    Args:
        source: A `.npy`, `.npz` or `.safetensors` file, a folder of `.safetensors` files, or the
            `owner/name` of a model on the Hugging Face Hub.
    """
    path = Path(source).expanduser()
    with _reading(path):
        if path.is_dir():
            return _open_folder(path)
        if path.exists():
            return _open_file(path)
    # A mistyped path should not be sent to the Hub.
    is_file = path.suffix.lower() in (*_OPENERS, *PICKLES)
    if is_file or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) or path.parent.exists():
        raise SourceError(
            f"{source!r} does not exist. Give a file, a model folder, or a Hub model as owner/name."
        )
    return _open_folder(download(source, "*.safetensors", INDEX))


def download(name: str, *patterns: str) -> Path:
    """The folder in the Hub's cache that holds a model's top-level files matching `patterns`."""
    import huggingface_hub  # Slow to import, and seldom needed.

    try:
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=list(patterns), ignore_patterns=["*/*"]
        )
    except Exception as error:  # The Hub's errors and its HTTP client's share no narrower base.
        raise SourceError(
            f"{name!r} is not a path here, and the Hugging Face Hub did not supply it "
            f"({type(error).__name__}). Check the name, the connection and, if gated, your login."
        ) from error
    return Path(folder)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SourceError(f"Cannot read {str(path)!r}: {error.strerror or error}.") from error
    except (*_DAMAGE, safetensors.SafetensorError) as error:
        if re.search("pickle|Python objects", str(error)):
            raise _pickled(path) from error
        raise SourceError(
            f"{str(path)!r} is truncated or damaged ({' '.join(str(error).split())}). "
            "Save or download it again."
        ) from error


def _pickled(path: Path) -> SourceError:
    return SourceError(
        f"{str(path)!r} holds pickled objects or other data that is not arrays. Unpickling can run "
        "any code, so save the tensors as .safetensors or as numeric NumPy arrays."
    )


def _open_file(path: Path) -> Readers:
    suffix = path.suffix.lower()
    if suffix in PICKLES:
        raise _pickled(path)
    if suffix not in _OPENERS:
        raise SourceError(f"{str(path)!r} is not one of: {', '.join(_OPENERS)}, or a folder.")
    with _reading(path):
        return {name: _reading(path)(read) for name, read in _OPENERS[suffix](path).items()}


def _open_numpy(path: Path) -> Readers:
    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return {path.stem: lambda: loaded}

    def read(name: str) -> np.ndarray:
        return np.asarray(loaded[name])  # A member that is not an array arrives as bytes.

    return {name: functools.partial(read, name) for name in loaded.files}


def _open_safetensors(path: Path) -> Readers:
    def read(name: str) -> np.ndarray:
        with safetensors.safe_open(path, "numpy") as file:
            if re.match("F[468](_|$)", dtype := file.get_slice(name).get_dtype()):
                raise UnsupportedTensor(f"already quantised ({dtype})")
            return file.get_tensor(name)

    with safetensors.safe_open(path, "numpy") as file:
        return {name: functools.partial(read, name) for name in file.keys()}  # noqa: SIM118


_OPENERS = {".npy": _open_numpy, ".npz": _open_numpy, ".safetensors": _open_safetensors}


def _open_folder(folder: Path) -> Readers:
    listed = _read_index(folder / INDEX) if (folder / INDEX).exists() else {}
    files = sorted(folder.iterdir()) if folder.exists() else []
    shards = sorted({folder / name for name in listed.values()})
    shards = shards or [file for file in files if file.suffix.lower() == ".safetensors"]
    if not shards:
        raise SourceError(
            f"{str(folder)!r} has no .safetensors files. Pickled weights, such as .bin and .pt, "
            "are never loaded: convert them to safetensors."
        )
    readers: Readers = {}
    for shard in shards:
        found = _open_file(shard)
        if repeated := readers.keys() & found.keys():
            raise SourceError(
                f"Two files in {str(folder)!r} hold {min(repeated)!r}. Name the file that you mean."
            )
        readers |= found
    if missing := listed.keys() - readers.keys():
        raise SourceError(f"No shard in {str(folder)!r} holds {min(missing)!r}. Download it again.")
    return readers


def _read_index(path: Path) -> dict[str, str]:
    with _reading(path):
        index = json.loads(path.read_bytes())
    listed = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(listed, dict) or not all(
        isinstance(shard, str) and PurePath(shard).name == shard for shard in listed.values()
    ):
        raise SourceError(
            f"{str(path)!r} needs a weight_map from tensor names to files in the same folder."
        )
    return listed
