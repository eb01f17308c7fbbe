"""The tensors of one `.safetensors`, `.npy` or `.npz` file."""

import functools
import itertools
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
from numpy.lib import format as npy

from mxjax._src.sources.errors import SourceError, exists, reading
from mxjax._src.sources.pinned import PinnedFile

PICKLES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")
FLOAT8 = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}
_TYPES: dict[str, Any] = {
    **FLOAT8,
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BF16": ml_dtypes.bfloat16,
    "BOOL": bool,
    "C64": "<c8",
}
_ALIGNMENT = 64  # JAX takes over such a buffer on the CPU, and copies any other.
_GREATEST_COMPRESSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


class Entry(NamedTuple):
    """A tensor that has not been read. Its type has a name only in a safetensors file."""

    read: Callable[[], np.ndarray]
    dtype: str = ""
    shape: tuple[int, ...] = ()
    floating: bool = False


class Opened(NamedTuple):
    """The files that were opened, their tensors, and the metadata of each safetensors file."""

    files: list[Path]
    tensors: dict[str, Entry]
    metadata: list[Mapping[str, str]]


def open_file(path: Path) -> Opened:
    """Reads a file's headers."""
    suffix = path.suffix.lower()
    if suffix in PICKLES:
        raise _pickled(path)
    if suffix not in OPENERS or not exists(path) or path.is_dir():
        raise SourceError(f"{str(path)!r} is not one of: {', '.join(OPENERS)}, or a model folder.")
    with reading(path):
        source = OPENERS[suffix](PinnedFile(path))
    guarded = {k: x._replace(read=reading(path)(x.read)) for k, x in source.tensors.items()}
    return source._replace(tensors=guarded)


def _pickled(path: Path) -> SourceError:
    return SourceError(
        f"{str(path)!r} holds pickled objects or other data that is not arrays. Unpickling can run "
        "any code, so save the tensors as .safetensors or as numeric NumPy arrays."
    )


def _untyped(path: Path, name: str, code: str) -> SourceError:
    return SourceError(
        f"{name!r} in {str(path)!r} is raw bytes ({code}), which is how NumPy saves bfloat16 and "
        "the 8-bit floats: the type is lost. Save it as .safetensors, or as float32."
    )


def _open_safetensors(file: PinnedFile) -> Opened:
    with safetensors.safe_open(file.path, "numpy", backend="pread") as header:
        slices = {name: header.get_slice(name) for name in header.offset_keys()}
        kinds = {name: (x.get_dtype(), tuple(x.get_shape())) for name, x in slices.items()}
        metadata = header.metadata() or {}
    file.check(file.path.stat())
    # The library makes no 8-bit floats for NumPy, and does not notice that a file has changed. It
    # has checked that the tensors fill the file's end in this order, so their sizes place them.
    sizes = [math.prod(shape) * _width(dtype) // 8 for dtype, shape in kinds.values()]
    starts = itertools.accumulate(sizes, initial=file.size - sum(sizes))

    def read(name: str, start: int, size: int) -> np.ndarray:
        dtype, shape = kinds[name]
        if dtype not in _TYPES:
            raise SourceError(f"{name!r} is {dtype}, which NumPy lacks. Store its bytes as U8.")
        spare = np.empty(size + _ALIGNMENT, np.uint8)
        raw = spare[-spare.ctypes.data % _ALIGNMENT :][:size]
        if file.read_at(start, raw) != size:
            raise EOFError(f"it ends within {name!r}")
        return raw.view(_TYPES[dtype]).reshape(shape)

    tensors = {
        name: Entry(functools.partial(read, name, start, size), *kinds[name], "F" in kinds[name][0])
        for name, start, size in zip(kinds, starts, sizes, strict=False)
    }
    return Opened([file.path], tensors, [metadata])


def _width(dtype: str) -> int:
    return 8 if dtype == "BOOL" else int(re.findall(r"\d+", dtype)[0])


def _open_numpy(file: PinnedFile) -> Opened:
    """As for `np.load`, the first bytes tell one array from an archive, and the suffix does not."""
    start, name = file.read(2), file.path.stem
    if start.startswith(b"\x80"):
        raise _pickled(file.path)
    if start != b"PK":
        array = _array(file.path, name, file.reopened, file.size)
        return Opened([file.path], {name: array}, [])
    archive = zipfile.ZipFile(file)
    tensors = {}
    for member in archive.infolist():
        if (name := member.filename.removesuffix(".npy")) in tensors:
            raise ValueError(f"it holds {name!r} twice")
        if member.compress_type not in _GREATEST_COMPRESSION:
            raise ValueError(f"{name!r} is not compressed as NumPy compresses")
        stored = min(member.compress_size, file.size)
        if member.file_size > stored * _GREATEST_COMPRESSION[member.compress_type]:
            raise ValueError(f"{name!r} claims {member.file_size:,} bytes")
        stream = functools.partial(archive.open, member)
        if name == member.filename:  # Such as a note: NumPy gives its bytes.
            tensors[name] = Entry(functools.partial(_bytes, stream))
        else:
            tensors[name] = _array(file.path, name, stream, member.file_size)
    return Opened([file.path], tensors, [])


def _bytes(stream: Callable[[], Any]) -> np.ndarray:
    with stream() as data:
        return np.asarray(data.read())


def _array(path: Path, name: str, stream: Callable[[], Any], size: int) -> Entry:
    """An array in NumPy's format, which takes `size` bytes of each new `stream()`."""
    with stream() as data:
        header = (
            npy.read_array_header_1_0 if npy.read_magic(data)[0] == 1 else npy.read_array_header_2_0
        )
        try:
            with warnings.catch_warnings(action="ignore"):  # Python's parser warns of damage too.
                shape, _, dtype = header(data)
        except ValueError as error:
            if "'<f1'" in str(error):  # NumPy writes this for E5M2, and cannot read it.
                raise _untyped(path, name, "f1") from error
            raise
        wanted, found = math.prod(shape) * dtype.itemsize, size - data.tell()
    if not dtype.hasobject and (wanted != found or min(shape, default=0) < 0):
        raise ValueError(f"{name!r} is {dtype} {shape}, but has {found:,} bytes")

    def read() -> np.ndarray:
        if dtype.hasobject:
            raise _pickled(path)
        if dtype.kind == "V" and not dtype.names:
            raise _untyped(path, name, f"V{dtype.itemsize}")
        with stream() as data:
            x = npy.read_array(data, allow_pickle=False)
        return x if dtype.isnative or dtype.names else x.byteswap(True).view(dtype.newbyteorder())

    return Entry(read, shape=shape, floating=dtype.kind == "f")


OPENERS = {".npy": _open_numpy, ".npz": _open_numpy, ".safetensors": _open_safetensors}
