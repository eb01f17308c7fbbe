"""Writes a checkpoint folder, a shard at a time."""

import dataclasses
import json
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
import safetensors.numpy

from mxjax._src import sources
from mxjax._src.families import Family, family_of, fused_groups
from mxjax._src.files import PathLike, destination, new_file_or_folder
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.packed import byte_count, to_bytes
from mxjax._src.sources import locate
from mxjax.checkpoint import folders
from mxjax.checkpoint.layouts import (
    METADATA,
    VERSION,
    Layout,
    count_not_finite,
    is_moderate,
    part_types,
)
from mxjax.checkpoint.planning import Outline, Plan, layout_for, plan
from mxjax.checkpoint.reading import Checkpoint, load, reciprocal
from mxjax.checkpoint.serving import Activations, Target, as_readers

SHARD_BYTES = 1 << 29


def save(
    path: PathLike,
    tensors: Mapping[str, Any],
    *,
    base: PathLike | None = None,
    revision: str | None = None,
    activations: Activations = False,
    target: Target = None,
    overwrite: bool = False,
) -> None:
    """Writes a folder that `load` reads back bit for bit. It appears whole, or not at all.

    A matrix named `*.weight` in MXFP4, MXFP6 E2M3, MXFP8 E4M3 or NVFP4, with whole blocks or tiles
    along its last axis, takes the compressed-tensors layout. Any other is readable by mxjax only.

    Args:
        path: A new or empty folder.
        tensors: Quantised and plain arrays by name, such as `mxjax.nnx.weights(model)`.
        base: A model folder or Hub name. Its configuration and its other files are carried over.
        revision: The branch, tag or commit of a `base` on the Hub.
        activations: The format in which servers are to quantise these layers' inputs, or `True` for
            that of the weights. For NVFP4, `tensors` must hold each layer's `input_global_scale`.
        target: Who must be able to read it: `"transformers"`, `"vllm"`, a list of them, or
            `"mxjax"` for its own layout. With a `base`, the default is both programs.
        overwrite: Whether to replace a checkpoint that is there.

    Raises:
        ValueError: If a target would refuse or misread the folder, or `load` would refuse it.
        FileExistsError: If something is at `path` that is not to be replaced.
        TypeError: If `tensors` does not map names to arrays.

    Examples:
        >>> import os, tempfile, numpy as np, mxjax as mx
        >>> from mxjax import checkpoint
        >>> weight = mx.quantize(np.ones((32, 32), np.float32), "mxfp4")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     checkpoint.save(folder, {"proj.weight": weight})
        ...     print(sorted(os.listdir(folder)))
        ['config.json', 'model.safetensors']
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError("save takes a path, and then a mapping from names to tensors.")
    if base is None and revision is not None:
        raise ValueError("revision applies to base. Give a base, or leave revision out.")
    side = None if base is None else locate(base, revision=revision, weights=False, side_files=True)
    if side and not side.is_dir():
        raise ValueError(f"base must be a model's folder or Hub name; got the file {str(side)!r}.")
    config = sources.read_json(side / "config.json") if side else {}
    family, readers = family_of(config, tensors), as_readers(target)
    outlines = {name: _outline(name, x, family) for name, x in tensors.items()}
    if readers != () and (group := _unshared(outlines, family)):
        cause = (
            f"{', '.join(group)} have different tensor scales, and vLLM would use one for all. "
            "mxjax.nnx.convert makes them share one from then on"
        )
        if readers or config or activations:
            raise ValueError(f"{cause}. To save them as they are, pass target='mxjax'.")
        warnings.warn(f"{cause}. Saving in a layout that only mxjax reads.", stacklevel=2)
        readers = ()
    chosen = plan(config, family, outlines, activations, readers)
    _check_input_scales(chosen, tensors, family)
    # A checkpoint may be saved over itself, but not over what another one links to.
    folder, needed = destination(path), list[Path]()
    if isinstance(tensors, Checkpoint) and destination(tensors.path) != folder:
        needed += tensors.files
    if side and destination(side) != folder:
        needed += folders.every_file(side)
    write(path, tensors.items(), chosen, side, needed, overwrite, reread=chosen.quantised)


def _outline(name: str, x: Any, family: Family | None) -> Outline:
    if not isinstance(x, MXArray):
        return Outline(_checked_array(name, x).ndim)
    x.check()
    for part, dtype in zip((x.data, x.scales, x.tensor_scale), part_types(x.format), strict=True):
        if part is not None and np.asarray(part).dtype != dtype:
            raise ValueError(f"A part of {name!r} is not {dtype}. Use MXArray.from_codes.")
    scale, layout = x.tensor_scale, layout_for(name, x.format, x.shape, x.axis, family)
    if scale is not None and not np.all((np.asarray(scale) > 0) & (np.asarray(scale) < np.inf)):
        raise ValueError(f"The tensor scale of {name!r} must be positive and finite; got {scale}.")
    if layout:
        assert x.format.scale
        moderate = scale is not None and scale.ndim == 0 and is_moderate(float(scale))
        broken = count_not_finite(np.asarray(x.scales), x.format.scale)
        if moderate != x.format.tensor_scale or broken:
            layout = None
    return Outline(x.ndim, True, layout, float(scale) if layout and scale is not None else None)


def _unshared(outlines: Mapping[str, Outline], family: Family | None) -> tuple[str, ...]:
    """The first group of layers that a server fuses, and whose tensor scales differ."""
    scales = {n.removesuffix(".weight"): x.tensor_scale for n, x in outlines.items() if x.layout}
    groups = fused_groups((module for module, scale in scales.items() if scale), family)
    return next((group for group in groups if len({scales[module] for module in group}) > 1), ())


def _check_input_scales(chosen: Plan, tensors: Mapping[str, Any], family: Family | None) -> None:
    scales = {}
    for module in chosen.calibrated:
        x = np.asarray(tensors.get(name := f"{module}.input_global_scale", ()))
        if (x.dtype, x.shape) != (np.float32, (1,)) or not 0 < x[0] < np.inf:
            raise ValueError(
                f"NVFP4 activations need a calibrated {name!r}: a positive float32 of shape (1,), "
                "2688 over the largest input. Add it, or leave activations out."
            )
        scales[module] = float(x[0])
    for group in fused_groups(scales, family):
        if len({scales[module] for module in group}) > 1:
            raise ValueError(
                f"{', '.join(group)} read the same input, so a server keeps one "
                "input_global_scale for them. Give each the smallest of theirs."
            )


@dataclasses.dataclass
class _Shard:
    tensors: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    notes: dict[str, Any] = dataclasses.field(
        default_factory=lambda: {"version": VERSION, "plain": [], "weights": {}, "arrays": {}}
    )

    def parts(self, name: str, x: Any, layout: Layout | None) -> dict[str, Any]:
        """The tensors that stand for `x`. Notes what `load` will need to know of them."""
        if not isinstance(x, MXArray):
            self.notes["plain"].append(name)
            return {name: x}
        data, scales, scale = jax.device_get((x.data, x.scales, x.tensor_scale))
        if layout is None:
            # With an axis too many, no other program takes the codes for the weight's values.
            parts = {
                name: data[None],
                f"{name}.mx_scales": scales,
                f"{name}.mx_tensor_scale": scale,
            }
            self.notes["arrays"][name] = {
                "format": dataclasses.asdict(x.format),
                "axis": x.axis,
                "length": x.length,
                "parts": [None if part is None else key for key, part in parts.items()],
            }
            return {key: part for key, part in parts.items() if part is not None}
        # Two divisions need not give the tensor scale back, so it is noted exactly.
        exact = None if scale is None else float(scale)
        self.notes["weights"][name] = {"tensor_scale": exact, "tiled": x.format.tiled}
        if isinstance(x.format.block, tuple):
            rows, columns = x.format.block
            scales = scales[np.arange(len(data)) // rows]
            if rows != columns:
                self.notes["weights"][name]["tile_rows"] = rows
        if (bits := x.format.element.bits) < 8:
            data = to_bytes(data, x.axis, byte_count(x.length, bits))
        values = [np.ascontiguousarray(data), scales]
        if layout.by_block:
            values[0] = values[0].reshape(*scales.shape, -1)
        if scale is not None:
            values.append(reciprocal(scale).reshape(1))
        views = {"U8": np.uint8, "F8_E4M3": ml_dtypes.float8_e4m3fn, "F32": np.float32}
        return {
            name.removesuffix(layout.name) + suffix: value.view(views[types[0]])
            for (suffix, types), value in zip(layout.parts.items(), values, strict=True)
        }


def write(
    path: PathLike,
    tensors: Iterable[tuple[str, Any]],
    chosen: Plan,
    base: Path | None,
    needed: Iterable[Path],
    overwrite: bool,
    reread: Iterable[str] = (),
) -> dict[str, str]:
    """Carries out a plan, on tensors that are made one at a time.

    Args:
        path: As for `save`.
        tensors: Names and arrays.
        chosen: Their layouts, and the configuration.
        base: The folder whose other files are carried over.
        needed: Files that must not depend on what is replaced.
        overwrite: As for `save`.
        reread: Tensors whose values `load` is to check, as it always checks the layouts.

    Returns:
        Why each file of `base` that was not carried over was left.
    """
    side = folders.SideFiles.of(base, destination(path)) if base else folders.SideFiles()
    if overwrite:
        folders.check_replaceable(destination(path), side, needed)
    places, total = dict[str, int](), 0

    def shards(shard: _Shard) -> Iterator[_Shard]:
        size, index = 0, 0
        for name, x in tensors:
            x = x if isinstance(x, MXArray) else np.asarray(x)
            if size and size + x.nbytes > SHARD_BYTES:
                yield shard
                shard, size, index = _Shard(), 0, index + 1
            for key, part in shard.parts(name, x, chosen.layouts.get(name)).items():
                if key in places or key == "__metadata__":
                    raise ValueError(f"Two tensors would be stored as {key!r}. Rename one.")
                shard.tensors[key], places[key] = np.asarray(part, order="C"), index
            size += x.nbytes
        yield shard

    with new_file_or_folder(path, overwrite) as folder:
        folder.mkdir()
        first = _Shard()
        first.notes["files"] = side.copy(folder)
        for count, shard in enumerate(shards(first), 1):
            _write_shard(shard, folder.with_name(f"{count}.part"), path)
            total += sum(x.nbytes for x in shard.tensors.values())
            shard.tensors.clear()
        (folder / "config.json").write_text(json.dumps(chosen.config, indent=2) + "\n")
        names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        names = names if count > 1 else ["model.safetensors"]
        for i, name in enumerate(names, 1):
            # The library writes files that only their owner can read.
            shard_file = folder.with_name(f"{i}.part").rename(folder / name)
            shutil.copymode(folder / "config.json", shard_file)
        # Without an index, vLLM takes every .safetensors file for a shard.
        if len(list(folder.glob("*.safetensors"))) > 1:
            index = {key: names[i] for key, i in places.items()}
            text = json.dumps({"metadata": {"total_size": total}, "weight_map": index}, indent=2)
            (folder / sources.INDEX).write_text(text + "\n")
        _read_back(folder, reread)
    return side.left


def _read_back(folder: Path, names: Iterable[str]) -> None:
    try:
        written = load(folder)
        for name in names:
            written[name]
    except ValueError as error:
        raise ValueError(f"Nothing was saved, because load would refuse it: {error}") from error


def _checked_array(name: str, x: Any) -> np.ndarray:
    array = np.asarray(x)
    if not jax.dtypes.issubdtype(array.dtype.newbyteorder("="), np.number) and array.dtype != bool:
        raise TypeError(
            f"{name!r} must be an array of numbers or an MXArray; got {type(x).__name__}."
        )
    return array


def _write_shard(shard: _Shard, file: Path, shown: PathLike) -> None:
    metadata = {"format": "pt", METADATA: json.dumps(shard.notes)}
    try:
        safetensors.numpy.save_file(shard.tensors, file, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {str(shown)!r}, so nothing was saved: {error}.") from error
