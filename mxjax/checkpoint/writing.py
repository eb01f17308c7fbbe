"""Writes a checkpoint folder, a shard at a time."""

import dataclasses
import fnmatch
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
import safetensors.numpy

from mxjax import _sources as sources
from mxjax._files import PathLike, new_file_or_folder
from mxjax.checkpoint.configs import compressed_config
from mxjax.checkpoint.layouts import COMPRESSED, LAYOUTS, METADATA, VERSION, Layout
from mxjax.checkpoint.reading import SIDE_FILES, locate, reciprocal
from mxjax.ops.array import MXArray

SHARD_BYTES = 1 << 29


def save(
    path: PathLike,
    tensors: Mapping[str, Any],
    *,
    base: PathLike | None = None,
    activations: bool = False,
    overwrite: bool = False,
) -> None:
    """Writes a folder that `load` reads back bit for bit. It appears whole, or not at all.

    A matrix named `*.weight` in MXFP4, MXFP6 E2M3, MXFP8 E4M3 or NVFP4, with whole blocks or tiles
    along its last axis, takes the compressed-tensors layout. Any other is readable by mxjax only.

    Args:
        path: A new or empty folder.
        tensors: Quantised and plain arrays by name, such as `mxjax.nnx.weights(model)`.
        base: A model folder or Hub name, whose configuration and tokenizer files are carried over.
        activations: Whether to tell servers to quantise these layers' inputs in the same format.
            For NVFP4, `tensors` must then hold each layer's `input_global_scale`.
        overwrite: Whether to replace a checkpoint that is there.
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError("save takes a path, and then a mapping from names to tensors.")
    side = None if base is None else locate(base, weights=False)
    if side and not side.is_dir():
        raise ValueError(f"base must be a model's folder or Hub name; got the file {str(side)!r}.")
    write(path, tensors.items(), side, activations, overwrite)


def compressed_layout(name: str, x: MXArray) -> Layout | None:
    """The compressed-tensors layout that holds an array exactly, if there is one."""
    format = dataclasses.replace(x.format, block=x.format.block_size)  # A tile is many blocks.
    layout = next((y for y in LAYOUTS if (y.maker, y.format) == (COMPRESSED, format)), None)
    if not (layout and name.endswith(".weight") and (x.ndim, x.axis) == (2, -1) and x.size):
        return None
    assert x.format.block_size and x.format.scale and x.format.scale.nan_code
    nan, scale = x.format.scale.nan_code, x.tensor_scale
    moderate = scale is not None and scale.ndim == 0 and 2.0**-126 <= float(scale) <= 2.0**126
    whole = x.length % x.format.block_size == 0 and not (np.asarray(x.scales) & nan == nan).any()
    return layout if whole and moderate == x.format.tensor_scale else None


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
        if x.format.tiled:
            scales = np.repeat(scales, x.format.block_size or 1, 0)[: len(data)]
        values = [np.ascontiguousarray(data), scales]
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
    base: Path | None,
    activations: bool,
    overwrite: bool,
) -> None:
    """`save`, for tensors that are made one at a time."""
    if overwrite:
        _check_replaceable(Path(path).expanduser())
    config = sources.read_json(base / "config.json") if base else {}
    config.pop("quantization_config", None)
    formats, others, places, total = dict[str, str](), list[str](), dict[str, int](), 0

    def shards() -> Iterator[_Shard]:
        shard, size, index = _Shard(), 0, 0
        for name, x in tensors:
            x = x if isinstance(x, MXArray) else _checked_array(name, x)
            if size and size + x.nbytes > SHARD_BYTES:
                yield shard
                shard, size, index = _Shard(), 0, index + 1
            layout = compressed_layout(name, x) if isinstance(x, MXArray) else None
            if layout:
                formats[name.removesuffix(".weight")] = layout.format_name
            elif name.endswith(".weight") and x.ndim == 2:
                others.append(name.removesuffix(".weight"))
            for key, part in shard.parts(name, x, layout).items():
                if key in places or key == "__metadata__":
                    raise ValueError(f"Two tensors would be stored as {key!r}. Rename one.")
                shard.tensors[key], places[key] = np.asarray(part, order="C"), index
            size += x.nbytes
        yield shard

    with new_file_or_folder(path, overwrite) as folder:
        folder.mkdir()
        for file in sorted(base.iterdir()) if base else []:
            if file.is_file() and any(fnmatch.fnmatchcase(file.name, p) for p in SIDE_FILES):
                shutil.copyfile(file, folder / file.name)
        for count, shard in enumerate(shards(), 1):
            _write_shard(shard, folder / f"{count}.part", path)
            total += sum(x.nbytes for x in shard.tensors.values())
            shard.tensors.clear()
        if activations:
            _check_activations(formats, places)
        if formats:
            config["quantization_config"] = compressed_config(config, formats, others, activations)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        for i, name in enumerate(names if count > 1 else ["model.safetensors"], 1):
            # The library writes files that only their owner can read.
            shutil.copymode(folder / "config.json", (folder / f"{i}.part").rename(folder / name))
        if count > 1:
            index = {key: names[i] for key, i in places.items()}
            text = json.dumps({"metadata": {"total_size": total}, "weight_map": index}, indent=2)
            (folder / sources.INDEX).write_text(text + "\n")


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


def _check_activations(formats: Mapping[str, str], stored: Mapping[str, int]) -> None:
    if not formats:
        raise ValueError(
            "activations applies to the compressed-tensors layout, which no tensor has."
        )
    for module, format in formats.items():
        if format == "nvfp4" and f"{module}.input_global_scale" not in stored:
            raise ValueError(
                f"NVFP4 activations need a calibrated '{module}.input_global_scale': float32 of "
                "shape (1,), 2688 over the largest input. Add it, or leave activations out."
            )


def _check_replaceable(folder: Path) -> None:
    ours = (*SIDE_FILES, "*.safetensors", sources.INDEX)
    for file in folder.iterdir() if folder.exists() else []:
        if file.is_dir() or not any(fnmatch.fnmatchcase(file.name, pattern) for pattern in ours):
            raise FileExistsError(
                f"Replacing {str(folder)!r} would delete {file.name!r}, which is no part of a "
                "checkpoint. Move it away, or choose another folder."
            )
