"""Opens a checkpoint, and puts each quantised weight's parts together."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mxjax import _sources as sources
from mxjax._files import PathLike
from mxjax._sources import SourceError, Stored
from mxjax.checkpoint.configs import allowed_layouts
from mxjax.checkpoint.layouts import FOREIGN_PARTS, LAYOUTS, METADATA, VERSION, Layout
from mxjax.formats.format import format_from_fields
from mxjax.ops.array import MXArray, checked_tensor_scale
from mxjax.ops.blocks import Blocks, checked_axis

# What belongs with a model's weights: its configuration, tokenizer, code and licence.
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "sentencepiece*.model",
    "*.tiktoken",
    "chat_template.*",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
    "LICENSE*",
    "NOTICE*",
)

Tensor = MXArray | np.ndarray


class _Reader(NamedTuple):
    read: Callable[[], Tensor]
    shape: tuple[int, ...]


Readers = dict[str, _Reader | Stored]


class Checkpoint(Mapping[str, Tensor]):
    """Tensors by name. Each is read when it is asked for, and is not kept.

    Attributes:
        path: The file or folder.
        config: The contents of `config.json`, if there is one.
        files: The absolute paths of the files that the tensors are read from.
        shapes: Each tensor's shape, which is known without reading it.
    """

    def __init__(
        self, readers: Readers, path: Path, config: dict[str, Any], files: list[Path]
    ) -> None:
        self._readers, self.path, self.config, self.files = readers, path, config, tuple(files)
        self.shapes = {name: reader.shape for name, reader in readers.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, {len(self)} tensors)"


def locate(
    source: PathLike, *, revision: str | None = None, weights: bool = True, side_files: bool = False
) -> Path:
    """A file or folder. A model on the Hub is downloaded: its configuration, and what is asked.

    Args:
        source: As for `load`.
        revision: As for `load`.
        weights: Whether to download one copy of the weights.
        side_files: Whether to download every file that is not a copy of the weights. If the Hub
            cannot supply some, a warning names them, and the folder holds what is cached.
    """
    return sources.locate(
        os.fspath(source), revision=revision, weights=weights, side_files=side_files
    )


def load(source: PathLike, *, revision: str | None = None) -> Checkpoint:
    """Opens a checkpoint as a lazy mapping from the usual names, such as `"proj.weight"`.

    Each quantised weight is an `MXArray`, packed and in its stored axis order. Others are NumPy
    arrays. A layout that cannot be applied in full, or told from another, raises a `ValueError`.

    Args:
        source: A `.safetensors` file, a folder of them, or `owner/name` on the Hugging Face Hub.
            Plain arrays may also come from a `.npy` or `.npz` file.
        revision: A branch, tag or commit of a model on the Hub.
    """
    path = locate(source, revision=revision).absolute()
    files, stored, metadata = sources.open_tensors(path)
    if not metadata:
        return Checkpoint(dict(stored), path, {}, files)
    folder = path if path.is_dir() else path.parent
    config = sources.read_json(folder / "config.json")
    allowed, left, readers = allowed_layouts(folder, config), dict(stored), Readers()
    with sources.reading(path):
        noted = _take_noted(metadata, left, readers)
    for name in list(left):
        if name in left and (found := _layout(name, left, allowed)):
            stem, layout = found
            parts = [left.pop(stem + suffix) for suffix in layout.parts]
            if (usual := stem + layout.name) in left:
                raise SourceError(f"{usual!r} is stored both packed and plain. Remove one of them.")
            read = functools.partial(_weight, usual, layout, parts, *noted.get(usual, ()))
            *rows, blocks = parts[1].shape
            readers[usual] = _Reader(read, (*rows, blocks * (layout.format.block_size or 1)))
    for name, tensor in left.items():
        _check_plain(name, tensor)
        readers[name] = tensor
    return Checkpoint(dict(sorted(readers.items())), path, config, files)


def _take_noted(
    metadata: list[Mapping[str, str]], left: dict[str, Stored], readers: Readers
) -> dict[str, tuple[float, bool]]:
    """Moves the tensors that `save` has described to `readers`; returns `_weight`'s notes."""
    noted = {}
    for entries in metadata:
        if "_quantization_metadata" in entries:
            raise SourceError("mxjax cannot apply ComfyUI's layouts, whose nibble order varies.")
        if METADATA not in entries:
            continue
        try:
            notes = json.loads(entries[METADATA])
            if notes["version"] != VERSION:
                raise SourceError(
                    f"This checkpoint has version {notes['version']!r}. Update mxjax."
                )
            readers |= {name: left.pop(name) for name in notes["plain"] if name in left}
            for name, entry in notes["weights"].items():
                noted[name] = float(entry["tensor_scale"] or 0), bool(entry["tiled"])
            for name, entry in notes["arrays"].items():
                parts = [key and left.pop(key) for key in entry["parts"]]
                static = format_from_fields(entry["format"]), entry["axis"], entry["length"]
                shape = list(parts[0].shape[1:])
                shape[entry["axis"]] = entry["length"]
                readers[name] = _Reader(functools.partial(_own, name, parts, *static), tuple(shape))
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"its metadata does not fit its tensors: {error!r}") from error
    return noted


def _own(name: str, parts: list[Stored | None], *static: Any) -> MXArray:
    data, scales, tensor_scale = (part and jnp.asarray(part.read()) for part in parts)
    try:
        array = MXArray(data[0], scales, tensor_scale, *static)  # type: ignore[index, arg-type]
        checked_axis(array.axis, array.data.shape, array.format)
        array.check()
        storage = np.uint8 if array.format.element.bits == 8 else np.uint32
        if array.data.dtype != storage or array.scales is not None and array.scales.dtype != "u1":
            raise ValueError("its parts have other types")
    except (ValueError, TypeError, IndexError) as error:
        raise SourceError(f"{name!r} is damaged ({error}). Save it again.") from error
    return array


def _layout(
    name: str, stored: dict[str, Stored], allowed: Callable[[str], list[Layout]]
) -> tuple[str, Layout] | None:
    """The stem and the layout of the weight whose elements are `name`, if they are any."""
    named = [
        layout
        for layout in LAYOUTS
        if name.endswith(layout.elements) and stored[name].dtype in layout.parts[layout.elements]
    ]
    if not named:
        return None
    stem = name.removesuffix(named[0].elements)
    candidates = [layout for layout in named if layout in allowed(stem.rstrip("."))]
    fitting = {layout.format: layout for layout in candidates if _fits(layout, stem, stored)}
    if len(fitting) == 1:
        return stem, *fitting.values()  # type: ignore[return-value]
    if fitting:
        raise SourceError(
            f"{name!r} could be {' or '.join(map(str, fitting.values()))}. Put the checkpoint's "
            "config.json beside it, with one format for this layer."
        )
    suffixes = dict.fromkeys(suffix for layout in named for suffix in layout.parts)
    found = [f"{s}: {x.dtype} {x.shape}" for s in suffixes if (x := stored.get(stem + s))]
    wanted = [f"{layout} ({', '.join(layout.parts)})" for layout in candidates]
    raise SourceError(
        f"{name!r} lacks a scale, or its parts have inconsistent shapes or types. Found "
        f"{'; '.join(found)}. Expected {' or '.join(wanted) or 'none such, by the configuration'}. "
        "Check that the checkpoint is whole."
    )


def _fits(layout: Layout, stem: str, stored: dict[str, Stored]) -> bool:
    if any(
        stem + s not in stored or stored[stem + s].dtype not in t for s, t in layout.parts.items()
    ):
        return False
    elements, scales, *others = (stored[stem + suffix].shape for suffix in layout.parts)
    size = (layout.format.block_size or 1) * layout.format.element.bits // 8
    if len(scales) < 2 or any(shape not in ((), (1,), scales[:-2]) for shape in others):
        return False
    return elements == ((*scales, size) if layout.by_block else (*scales[:-1], scales[-1] * size))


def _check_plain(name: str, tensor: Stored) -> None:
    parts = {suffix for layout in LAYOUTS if layout.name for suffix in layout.parts} - {"weight"}
    last = name.rpartition(".")[2]
    scales = name.endswith((".scales", "_scales")) and tensor.dtype == "U8"
    coded = last == "weight" and tensor.dtype.startswith(("F4", "F6_", "F8_"))
    if last in (*parts, *FOREIGN_PARTS) or scales or coded:
        raise SourceError(
            f"mxjax cannot apply {name!r} ({tensor.dtype} {tensor.shape}): the weight that it "
            "belongs to is missing, or has another layout. Use a whole checkpoint in one of: "
            f"{', '.join(dict.fromkeys(map(str, LAYOUTS)))}."
        )


def _weight(
    name: str, layout: Layout, parts: list[Stored], multiplier: float = 0, tiled: bool = False
) -> MXArray:
    """What `save` has noted, an exact `multiplier` or tiles, applies if the parts still agree."""
    format, (elements, scales, *others) = layout.format, (part.read() for part in parts)
    assert format.block_size and format.scale and format.scale.nan_code
    scales, length = scales.view(np.uint8), scales.shape[-1] * format.block_size
    if count := np.count_nonzero(scales & format.scale.nan_code == format.scale.nan_code):
        raise SourceError(f"{name!r} has {count} NaN block scales. Export the checkpoint again.")
    data = elements.view(np.uint8).reshape(*scales.shape[:-1], length * format.element.bits // 8)
    tensor_scale = None
    if others:
        stored = value = others[0].reshape(() if others[0].size == 1 else others[0].shape)
        if layout.divides:
            value = reciprocal(stored)
            if multiplier and np.array_equal(reciprocal(np.float32(multiplier)), stored):
                value = np.array(multiplier, np.float32)
        try:
            tensor_scale = checked_tensor_scale(
                value, Blocks((*data.shape[:-1], length), format, -1)
            )
        except ValueError as error:
            raise SourceError(f"In {name!r}, {error} Export the checkpoint again.") from error
    size = format.block_size
    if tiled and np.array_equal(scales, scales[::size].repeat(size, 0)[: len(scales)]):
        format, scales = dataclasses.replace(format, block=(size, size)), scales[::size]
    data = data if format.element.bits == 8 else data.view("<u4")
    return MXArray(jnp.asarray(data), jnp.asarray(scales), tensor_scale, format, -1, length)


@np.errstate(all="ignore")
def reciprocal(x: Any) -> np.ndarray:
    """`1 / x` in float32."""
    return np.asarray(np.float32(1) / np.asarray(x))
