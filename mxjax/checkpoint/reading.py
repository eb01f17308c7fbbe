"""Opens a checkpoint, and puts each quantised weight's parts together."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from mxjax._src import sources
from mxjax._src.files import PathLike
from mxjax._src.formats.format import MAX_BLOCK, Format, format_from_fields
from mxjax._src.formats.scales import storage
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.blocks import Blocks, checked_axis
from mxjax._src.quantize.given import checked_tensor_scale
from mxjax._src.quantize.packed import to_words
from mxjax._src.sources import Entry, SourceError, locate
from mxjax.checkpoint.configs import Allowed, allowed_layouts
from mxjax.checkpoint.layouts import (
    DEEPSEEK_SCALES,
    FOREIGN_PARTS,
    KNOWN,
    METADATA,
    MODELOPT,
    VERSION,
    Layout,
    count_not_finite,
    part_types,
)

_PARTS = ("weight_packed", "weight_scale", "weight_scale_2", "weight_global_scale")
_STACKED_PARTS = ("_proj_weight_scale", "_proj_weight_scale_2", "_proj_scale_inv")
_SCALE = re.compile(r"(?P<owner>.*?)[._](weight_)?(scales?(_inv|_2)?|absmax|SCB)", re.DOTALL)
_NARROW_FLOATS = ("F4", "F6_", "F8_")
_CODED = (*_NARROW_FLOATS, "I8", "U8", "I32", "U32")

Tensor = MXArray | np.ndarray


class _Reader(NamedTuple):
    read: Callable[[], Tensor]
    shape: tuple[int, ...]


Readers = dict[str, _Reader | Entry]


class Checkpoint(Mapping[str, Tensor]):
    """Tensors by name. Each is read when it is asked for, and is not kept.

    Attributes:
        path: The file or folder.
        config: The contents of `config.json`, if there is one.
        files: The absolute paths of the files that the tensors are read from.
        shapes: Each tensor's shape, which is known without reading it.
        quantised: The names of the quantised ones.
        floating: The names of the other floating-point ones.
    """

    def __init__(
        self, readers: Readers, path: Path, config: dict[str, Any], files: list[Path]
    ) -> None:
        self._readers, self.path, self.config, self.files = readers, path, config, tuple(files)
        self.shapes = {name: reader.shape for name, reader in readers.items()}
        self.quantised = {name for name, x in readers.items() if isinstance(x, _Reader)}
        self.floating = {name for name, x in readers.items() if getattr(x, "floating", False)}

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


def load(source: PathLike, *, revision: str | None = None) -> Checkpoint:
    """Opens a checkpoint as a lazy mapping from the usual names, such as `"proj.weight"`.

    Args:
        source: A `.safetensors` file, a folder of them, or `owner/name` on the Hugging Face Hub.
            Plain arrays may also come from a `.npy` or `.npz` file.
        revision: A branch, tag or commit of a model on the Hub.

    Returns:
        Each quantised weight as an `MXArray`, packed and in its stored axis order, and the other
        tensors as NumPy arrays.

    Raises:
        ValueError: If the source cannot be read, or a layout cannot be applied in full or told from
            another.

    Examples:
        >>> import tempfile, numpy as np, mxjax as mx
        >>> from mxjax import checkpoint
        >>> weight = mx.quantize(np.ones((32, 32), np.float32), "mxfp4")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     checkpoint.save(folder, {"proj.weight": weight})
        ...     print(checkpoint.load(folder)["proj.weight"])
        MXArray(mxfp4[32,32], axis=-1, 544 bytes)
    """
    path = locate(source, revision=revision).absolute()
    files, stored, metadata = sources.open_tensors(path)
    if not metadata:
        return Checkpoint(dict(stored), path, {}, files)
    folder = sources.folder_of(path)
    config = sources.read_json(folder / "config.json")
    allowed, left, readers = allowed_layouts(folder, config), dict(stored), Readers()
    with sources.reading(path):
        noted = _take_noted(metadata, left, readers)
    for name in list(left):
        if name in left and (found := _layout(name, left, allowed)):
            stem, layout, shape = found
            _check_order(name, layout, metadata)
            parts = [left.pop(stem + suffix) for suffix in layout.parts]
            if (usual := stem + layout.name) in left or usual in readers:
                raise SourceError(f"{usual!r} is stored both packed and plain. Remove one of them.")
            read = functools.partial(_weight, usual, layout, shape, parts, *noted.get(usual, ()))
            readers[usual] = _Reader(sources.reading(path)(read), shape)
    for name, tensor in left.items():
        _check_plain(name, left)
        readers[name] = tensor
    return Checkpoint(dict(sorted(readers.items())), path, config, files)


def _take_noted(
    metadata: list[Mapping[str, str]], left: dict[str, Entry], readers: Readers
) -> dict[str, tuple[float, int | None]]:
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
                if not 0 <= (scale := float(entry["tensor_scale"] or 0)) < 2.0**127:
                    raise ValueError(f"its metadata gives {name!r} the tensor scale {scale}")
                rows = entry.get("tile_rows", 0)
                if type(rows) is not int or not 0 <= rows <= MAX_BLOCK:
                    raise ValueError(f"its metadata gives {name!r} tiles of {rows!r} rows")
                noted[name] = scale, rows if entry["tiled"] else None
            for name, entry in notes["arrays"].items():
                if entry["parts"][0] != name:
                    raise ValueError(f"its metadata gives {name!r} another tensor's elements")
                parts = [None if key is None else left.pop(key) for key in entry["parts"]]
                format = _noted_format(entry["format"])
                readers[name] = _own(name, parts, format, entry["axis"], entry["length"])
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"its metadata does not fit its tensors: {error!r}") from error
    return noted


@np.errstate(over="ignore")
def _noted_format(fields: dict[str, Any]) -> Format:
    format = format_from_fields(fields)
    # A codebook sorts its values, which would give the stored codes other meanings.
    if (
        "values" in fields["element"]
        and fields["element"]["values"] != format.element.grid.tolist()
    ):
        raise ValueError("its metadata has a codebook that is not float32 values in rising order")
    return format


def _own(name: str, parts: list[Any], format: Format, axis: int, length: int) -> _Reader:
    """An array in mxjax's own layout, once its parts are known to fit."""
    types = [f"{dtype.kind.upper()}{8 * dtype.itemsize}" for dtype in part_types(format)]
    try:
        if any(part and part.dtype != wanted for part, wanted in zip(parts, types, strict=True)):
            raise ValueError("its parts have other types")
        outlines: list[Any] = [part and jax.ShapeDtypeStruct(part.shape, "u1") for part in parts]
        data, scales, scale = outlines
        if data.shape[0] != 1 or (type(axis), type(length)) != (int, int) or length < 0:
            raise ValueError(f"it has shape {data.shape}, axis {axis!r} and length {length!r}")
        data = data.update(shape=data.shape[1:])
        outline = MXArray(
            data, scales, scale, format, checked_axis(axis, data.shape, format), length
        )
        outline.check()
        if scale is not None and (
            scale.ndim > data.ndim
            or any(n not in (1, m) for n, m in zip(scale.shape, outline.shape, strict=False))
        ):
            raise ValueError(f"its tensor scale has shape {scale.shape}")
    except (ValueError, TypeError, IndexError) as error:
        raise SourceError(f"{name!r} is damaged ({error}). Save it again.") from error

    def read() -> MXArray:
        data, scales, scale = (part and part.read() for part in parts)
        data, scales, scale = jax.device_put((data[0], scales, scale))
        return MXArray(data, scales, scale, format, outline.axis, length)

    return _Reader(read, outline.shape)


def _layout(
    name: str, stored: dict[str, Entry], allowed: Allowed
) -> tuple[str, Layout, tuple[int, ...]] | None:
    """The stem, layout and shape of the weight whose elements are `name`, if they are any."""
    named = [
        layout
        for layout in allowed.known
        if name.endswith(layout.elements) and stored[name].dtype in layout.parts[layout.elements]
        if not layout.stacked or len(stored[name].shape) == 3
    ]
    if not named:
        return None
    stem = name.removesuffix(named[0].elements)
    candidates = [layout for layout in allowed.of_module(stem.rstrip(".")) if layout in named]
    shapes = {layout: shape for layout in candidates if (shape := _shape(layout, stem, stored))}
    fitting = {layout.format: layout for layout in shapes}
    if len(fitting) == 1:
        [layout] = fitting.values()
        return stem, layout, shapes[layout]
    if fitting:
        raise SourceError(
            f"{name!r} could be {' or '.join(map(str, fitting.values()))}. Put the checkpoint's "
            "config.json beside it, with one format for this layer."
        )
    for suffix in DEEPSEEK_SCALES:
        if stem + suffix in stored and not any(suffix == layout.scales for layout in candidates):
            _refuse_scale(stem + suffix, stored)
    suffixes = dict.fromkeys(suffix for layout in named for suffix in layout.parts)
    found = [f"{s}: {x.dtype} {x.shape}" for s in suffixes if (x := stored.get(stem + s))]
    wanted = dict.fromkeys(f"{layout} ({', '.join(layout.parts)})" for layout in candidates)
    raise SourceError(
        f"{name!r} lacks a scale, or its parts have inconsistent shapes or types. Found "
        f"{'; '.join(found)}. Expected {' or '.join(wanted) or 'none such, by the configuration'}. "
        "Check that the checkpoint is whole, and its scales neither padded nor swizzled."
    )


def _shape(layout: Layout, stem: str, stored: dict[str, Entry]) -> tuple[int, ...] | None:
    """The weight's shape, if its parts are there as `layout` has them."""
    if any(
        stem + s not in stored or stored[stem + s].dtype not in t for s, t in layout.parts.items()
    ):
        return None
    return layout.shape([stored[stem + suffix].shape for suffix in layout.parts])


def _check_order(name: str, layout: Layout, metadata: list[Mapping[str, str]]) -> None:
    """Swizzled scales can have the usual shape. ModelOpt marks only that it rewrote a file."""
    rewritten = any("quantization_config" in entries for entries in metadata)
    if rewritten and (layout.maker, layout.format_name) == (MODELOPT, "nvfp4"):
        raise SourceError(
            f"The scales of {name!r} may be swizzled or padded: ModelOpt has rewritten this file "
            "for deployment, and does not record how. Export it without enable_swizzle_layout, "
            "padding_strategy and merged_base_safetensor_path."
        )


def _check_plain(name: str, stored: dict[str, Entry]) -> None:
    """Refuses a tensor that no layout has taken, if it is a quantised weight or a part of one."""
    last, dtype = name.rpartition(".")[2], stored[name].dtype
    if scale := _SCALE.fullmatch(name):
        owners = (stored.get(scale["owner"] + suffix) for suffix in ("", ".weight"))
        if any(owner and owner.dtype.startswith(_CODED) for owner in owners):
            _refuse_scale(name, stored)
    scales = name.endswith((".scales", "_scales")) and dtype == "U8"
    coded = last == "weight" and dtype.startswith(_NARROW_FLOATS)
    if last in FOREIGN_PARTS or last in _PARTS or last.endswith(_STACKED_PARTS) or scales or coded:
        raise SourceError(
            f"mxjax cannot apply {name!r} ({dtype} {stored[name].shape}): the weight that it "
            f"belongs to is missing, or has another layout. Use a whole checkpoint in one of: "
            f"{KNOWN}."
        )


def _refuse_scale(name: str, stored: dict[str, Entry]) -> NoReturn:
    raise SourceError(
        f"mxjax cannot apply {name!r} ({stored[name].dtype} {stored[name].shape}), which scales a "
        f"weight in another layout. Use a checkpoint in one of: {KNOWN}."
    )


def _weight(
    name: str,
    layout: Layout,
    shape: tuple[int, ...],
    parts: list[Entry],
    multiplier: float = 0,
    tile_rows: int | None = None,
) -> MXArray:
    """What `save` has noted, an exact `multiplier` or tiles, applies if the parts still agree.

    `tile_rows` is 0 for square tiles.
    """
    format, values = layout.format, [part.read() for part in parts]
    data, scales, tensor_scale = values[0].view(np.uint8), None, None
    if layout.by_block:
        data = data.reshape(*shape[:-1], data.shape[-2] * data.shape[-1])
    if format.element.bits < 8:
        data = to_words(data, layout.axis)
    if layout.tensor_scale:
        stored = value = values[-1].reshape(() if values[-1].size == 1 else values[-1].shape)
        if layout.divides:
            value = reciprocal(stored)
            if multiplier and np.array_equal(reciprocal(np.float32(multiplier)), stored):
                value = np.array(multiplier, np.float32)
        try:
            tensor_scale = checked_tensor_scale(value, Blocks(shape, format, layout.axis))
        except ValueError as error:
            raise SourceError(f"In {name!r}, {error} Export the checkpoint again.") from error
    if format.scale and (size := format.block_size):
        scales = values[1].view(storage(format.scale))
        if count := count_not_finite(scales, format.scale):
            kind = "NaN or infinite" if format.scale.specials == "ieee" else "NaN"
            raise SourceError(
                f"{name!r} has {count} {kind} block scales. Export the checkpoint again."
            )
        if tile_rows is not None and scales.ndim == 2 and not format.tiled:
            rows = tile_rows or size
            if np.array_equal(scales, scales[np.arange(len(scales)) // rows * rows]):
                format, scales = dataclasses.replace(format, block=(rows, size)), scales[::rows]
    data, scales = jax.device_put((data, scales))
    return MXArray(data, scales, tensor_scale, format, layout.axis, shape[layout.axis])  # type: ignore[arg-type]


@np.errstate(all="ignore")
def reciprocal(x: Any) -> np.ndarray:
    """`1 / x` in float32."""
    return np.asarray(np.float32(1) / np.asarray(x))
