"""Tensors from files, model folders and the Hugging Face Hub, read one at a time."""

import contextlib
import functools
import itertools
import json
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from tokenize import TokenError
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors

PICKLES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")
INDEX = "model.safetensors.index.json"
LARGEST_JSON = 1 << 27
FLOAT8 = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}
_DAMAGE = (ValueError, EOFError, RecursionError, TokenError, zipfile.BadZipFile, zlib.error)


class SourceError(ValueError):
    """A source cannot be read. The message is one line, and names the repair."""


class Stored(NamedTuple):
    """A tensor that has not been read. Only a safetensors file tells its type and shape."""

    read: Callable[[], np.ndarray]
    dtype: str = ""
    shape: tuple[int, ...] = ()


class Source(NamedTuple):
    """A file or folder, its tensors, and the metadata of each safetensors file."""

    path: Path
    tensors: dict[str, Stored]
    metadata: list[Mapping[str, str]]


def locate(source: str, *patterns: str) -> Path:
    """A file or folder; for a Hub model, a folder of its files that match `patterns`."""
    path = Path(source).expanduser()
    with reading(path):
        if path.exists():
            return path
    # A mistyped path should not be sent to the Hub.
    is_file = path.suffix.lower() in (*_OPENERS, *PICKLES)
    if is_file or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) or path.parent.exists():
        raise SourceError(
            f"{source!r} does not exist. Give a file, a model folder, or a Hub model as owner/name."
        )
    return download(source, *patterns)


def open_tensors(path: Path) -> Source:
    """Opens a `.npy`, `.npz` or `.safetensors` file, or a folder of the last."""
    with reading(path):
        return _open_folder(path) if path.is_dir() else _open_file(path)


def read_json(path: Path) -> dict[str, Any]:
    """A file's JSON object, or an empty one if there is no such file."""
    with reading(path):
        if not path.exists():
            return {}
        if path.stat().st_size > LARGEST_JSON:
            raise ValueError(f"it is over {LARGEST_JSON >> 20} MiB")
        if not isinstance(found := json.loads(path.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
    return found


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
def reading(path: Path) -> Iterator[None]:
    """Turns the errors of reading `path` into a `SourceError`."""
    try:
        yield
    except SourceError:
        raise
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


def _open_file(path: Path) -> Source:
    suffix = path.suffix.lower()
    if suffix in PICKLES:
        raise _pickled(path)
    if suffix not in _OPENERS:
        raise SourceError(f"{str(path)!r} is not one of: {', '.join(_OPENERS)}, or a folder.")
    with reading(path):
        source = _OPENERS[suffix](path)
    guarded = {k: x._replace(read=reading(path)(x.read)) for k, x in source.tensors.items()}
    return source._replace(tensors=guarded)


def _open_numpy(path: Path) -> Source:
    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    arrays = {path.stem: loaded} if isinstance(loaded, np.ndarray) else loaded

    def read(name: str) -> np.ndarray:
        x = np.asarray(arrays[name])  # A member that is not an array arrives as bytes.
        return x.astype(x.dtype.newbyteorder("="), copy=False)

    return Source(path, {name: Stored(functools.partial(read, name)) for name in arrays}, [])


def _open_safetensors(path: Path) -> Source:
    file, path = safetensors.safe_open(path, "numpy", backend="pread"), path.absolute()
    slices = {name: file.get_slice(name) for name in file.offset_keys()}
    kinds = {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}
    # The library makes no 8-bit floats for NumPy. It has checked that the tensors fill the file's
    # end in this order, so their sizes say where each one starts.
    sizes = [math.prod(shape) * _width(dtype) // 8 for dtype, shape in kinds.values()]
    first = path.stat().st_size - sum(sizes)
    starts = dict(zip(kinds, itertools.accumulate(sizes, initial=first), strict=False))

    def read(name: str) -> np.ndarray:
        dtype, shape = kinds[name]
        if dtype in FLOAT8:
            raw = np.fromfile(path, np.uint8, math.prod(shape), offset=starts[name])
            return raw.reshape(shape).view(FLOAT8[dtype])
        if _width(dtype) < 8:
            raise SourceError(f"{name!r} is {dtype}, which NumPy lacks. Store its bytes as U8.")
        return file.get_tensor(name)

    tensors = {name: Stored(functools.partial(read, name), *kinds[name]) for name in kinds}
    return Source(path, tensors, [file.metadata() or {}])


def _width(dtype: str) -> int:
    return 8 if dtype == "BOOL" else int(re.findall(r"\d+", dtype)[0])


_OPENERS = {".npy": _open_numpy, ".npz": _open_numpy, ".safetensors": _open_safetensors}


def _open_folder(folder: Path) -> Source:
    listed = _read_index(folder / INDEX) if (folder / INDEX).exists() else {}
    shards = sorted({folder / name for name in listed.values()})
    shards = shards or [f for f in sorted(folder.iterdir()) if _is_shard(f)]
    if not shards:
        raise SourceError(
            f"{str(folder)!r} has no .safetensors files. Pickled weights, such as .bin and .pt, "
            "are never loaded: convert them to safetensors."
        )
    whole = Source(folder, {}, [])
    for shard in shards:
        # Without an index, the names still say how many shards there were.
        numbered = re.search(r"-of-\d+\.safetensors$", shard.name)
        found = sum(other.name.endswith(numbered[0]) for other in shards) if numbered else 0
        if not shard.exists() or numbered and found < int(re.findall(r"\d+", numbered[0])[0]):
            absent = f"a shard beside {shard.name!r}" if shard.exists() else repr(shard.name)
            raise SourceError(f"{str(folder)!r} lacks {absent}. Copy or download it again.")
        part = _open_file(shard)
        if repeated := whole.tensors.keys() & part.tensors.keys():
            raise SourceError(
                f"Two files in {str(folder)!r} hold {min(repeated)!r}. Name the file that you mean."
            )
        whole.tensors.update(part.tensors)
        whole.metadata.extend(part.metadata)
    if missing := listed.keys() - whole.tensors.keys():
        raise SourceError(f"No shard in {str(folder)!r} holds {min(missing)!r}. Download it again.")
    return whole


def _is_shard(file: Path) -> bool:
    """macOS leaves a hidden twin of each file on other file systems."""
    return file.suffix.lower() == ".safetensors" and not file.name.startswith(".")


def _read_index(path: Path) -> dict[str, str]:
    listed = read_json(path).get("weight_map")
    if not isinstance(listed, dict) or not all(
        isinstance(shard, str) and PurePath(shard).name == shard for shard in listed.values()
    ):
        raise SourceError(
            f"{str(path)!r} needs a weight_map from tensor names to files in the same folder."
        )
    return listed
