"""What a checkpoint's configuration says of its layout."""

import contextlib
import fnmatch
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from mxjax._src.choices import name_of
from mxjax._src.formats import FORMATS
from mxjax._src.formats.format import MAX_BLOCK
from mxjax._src.sources import SourceError, read_json
from mxjax.checkpoint.layouts import (
    COMPRESSED,
    COMPRESSED_NAMES,
    GPT_OSS,
    KNOWN,
    LAYOUTS,
    MODELOPT,
    QUARK,
    Layout,
    deepseek_layouts,
)

Config = Mapping[str, Any]
Formats = Callable[[str], Collection[str]]  # The formats that a module of this name may have.

MODELOPT_FORMATS = {
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "MXFP8": "mxfp8_e4m3",
    "FP8": "fp8_e4m3",
}
MODELOPT_FLOAT_SCALES = ("FP8_PB_WO", "FP8_PER_CHANNEL_PER_TOKEN")
QUARK_FORMATS = {"fp4": "mxfp4", "fp6_e2m3": "mxfp6_e2m3", "fp6_e3m2": "mxfp6_e3m2"}
# Algorithms whose whole effect is in the stored weights.
QUARK_FOLDED = ("awq", "smooth", "autosmoothquant", "gptq", "gptaq", "qronos", "autoround")


class Allowed(NamedTuple):
    """The layouts that can be recognised, and those that a module of some name may have."""

    known: Sequence[Layout]
    of_module: Callable[[str], Sequence[Layout]]


@contextlib.contextmanager
def parsing(folder: Path) -> Iterator[None]:
    """Turns the errors of settings that have the wrong structure into a `SourceError`."""
    try:
        yield
    except (TypeError, LookupError, AttributeError, re.error) as error:
        raise SourceError(
            f"The quantisation settings in {str(folder)!r} are malformed ({error!r}). Download "
            "the checkpoint's configuration again."
        ) from error


def stated_settings(folder: Path, config: Config) -> Config:
    """A model's quantisation settings, wherever it has them. ModelOpt's get a `quant_method`."""
    older, modelopt = read_json(folder / "hf_quant_config.json"), {"quant_method": "modelopt"}
    with parsing(folder):
        nested = config.get("text_config") or {}
        settings = config.get("quantization_config") or nested.get("quantization_config") or {}
        if older and settings.get("quant_method", "modelopt") == "modelopt":
            return older["quantization"] | modelopt
        return modelopt | settings if "quant_algo" in settings else settings


def allowed_layouts(folder: Path, config: Config) -> Allowed:
    """The layouts that the configuration leaves possible."""
    if not (settings := stated_settings(folder, config)):
        return Allowed(LAYOUTS, lambda module: LAYOUTS)
    with parsing(folder):
        method = settings.get("quant_method")
        given = _deepseek(config, settings) if method == "fp8" else []
        if given:  # ModelOpt may have quantised some layers again.
            method, settings = "modelopt", {"quant_algo": None, **settings}
        if method not in _BY_METHOD:
            _refuse(f"quant_method {method!r}")
        maker, parse = _BY_METHOD[method]
        formats = parse(settings)
    own = [layout for layout in LAYOUTS if layout.maker == maker]
    return Allowed(
        [*LAYOUTS, *given],
        lambda module: [layout for layout in own if layout.format_name in formats(module)] + given,
    )


def _refuse(what: str) -> NoReturn:
    raise SourceError(f"mxjax cannot apply {what}. Use a checkpoint in one of: {KNOWN}.")


def _deepseek(config: Config, settings: Config) -> list[Layout]:
    if (tile := settings.get("weight_block_size")) is None:
        _refuse("quant_method 'fp8' without a weight_block_size")
    if len(tile) != 2 or not all(type(side) is int and 1 <= side <= MAX_BLOCK for side in tile):
        _refuse(f"FP8 with the weight_block_size {reprlib.repr(tile)}")
    # Where it is not stated, transformers and vLLM both take packed experts for FP4.
    experts = config.get("expert_dtype") or settings.get("expert_dtype") or "fp4"
    if experts not in ("fp4", "fp8"):
        _refuse(f"FP8 with the expert_dtype {reprlib.repr(experts)}")
    return deepseek_layouts((tile[0], tile[1]), fp4=experts == "fp4")


def _compressed(settings: Config) -> Formats:
    if settings.get("transform_config"):
        _refuse(f"{COMPRESSED} with a transform_config")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _refuse(f"{COMPRESSED} with {sparsity} sparsity")
    groups = [g for g in settings.get("config_groups", {}).values() if isinstance(g, dict)]
    formats = {name_of(group.get("format"), COMPRESSED_NAMES) for group in (settings, *groups)}
    for weights in (group["weights"] for group in groups if group.get("weights")):
        found = [n for n in COMPRESSED_NAMES if _agrees(weights, compressed_arguments(n))]
        if not found:
            shown = {
                key: weights.get(key) for key in ("type", "num_bits", "group_size", "symmetric")
            }
            _refuse(f"{COMPRESSED} {settings.get('format')!r} with weights {shown}")
        formats.update(found)
    return lambda module: [name for name in formats if name]


def _agrees(weights: Config, ours: Config) -> bool:
    keys = ("type", "num_bits", "group_size", "symmetric")
    return all(weights.get(key, True) == ours[key] for key in keys)


def _modelopt(settings: Config) -> Formats:
    mixed = settings["quant_algo"] == "MIXED_PRECISION"
    formats = set()
    for layer in settings["quantized_layers"].values() if mixed else [settings]:
        if (algorithm := layer["quant_algo"]) is None:  # Only the cache is quantised.
            continue
        if algorithm in MODELOPT_FLOAT_SCALES:
            _refuse(f"{MODELOPT} {algorithm}, which has float32 scales for blocks or channels")
        if algorithm not in MODELOPT_FORMATS:
            _refuse(f"{MODELOPT} {algorithm}")
        formats.add(name := MODELOPT_FORMATS[algorithm])
        if name == "nvfp4" and (size := layer.get("group_size")) not in (16, None):
            _refuse(f"{MODELOPT} {algorithm} in blocks of {size!r}")
    return lambda module: formats


def _quark(settings: Config) -> Formats:
    def formats(layer: Config) -> list[str]:
        if not (weight := layer.get("weight")):
            return []
        if isinstance(weight, list):
            _refuse(f"{QUARK} with {len(weight)} stages of scales")
        keys = ("dtype", "group_size", "scale_format", "ch_axis")
        dtype, *rest = (weight.get(key) for key in keys)
        if dtype not in QUARK_FORMATS or rest[0] != 32 or rest[1:] not in _QUARK_SCALES:
            _refuse(f"{QUARK} with weights { ({key: weight.get(key) for key in keys}) }")
        return [QUARK_FORMATS[dtype]]

    for algorithm in settings.get("algo_config") or []:
        if algorithm["name"] not in QUARK_FOLDED:
            _refuse(f"{QUARK} with the algorithm {algorithm['name']!r}")
    by_name = {key: formats(x) for key, x in (settings.get("layer_quant_config") or {}).items()}
    # Tensors do not tell a layer's type, so any of those settings may be the one.
    others = [
        settings["global_quant_config"],
        *(settings.get("layer_type_quant_config") or {}).values(),
    ]
    default = [name for layer in others for name in formats(layer)]
    return lambda module: next(
        (by_name[p] for p in by_name if fnmatch.fnmatchcase(module, p)), default
    )


_QUARK_SCALES = [[scale, axis] for scale in ("e8m0", None) for axis in (-1, 1, None)]

_BY_METHOD: dict[str, tuple[str, Callable[[Config], Formats]]] = {
    "mxfp4": (GPT_OSS, lambda settings: lambda module: ["mxfp4"]),
    "compressed-tensors": (COMPRESSED, _compressed),
    "modelopt": (MODELOPT, _modelopt),
    "quark": (QUARK, _quark),
}


def compressed_arguments(name: str) -> dict[str, Any]:
    """How compressed-tensors describes weights in the format of this name."""
    format = FORMATS[name]
    return {
        "type": "float",
        "num_bits": format.element.bits,
        "group_size": format.block,
        "symmetric": True,
        "dynamic": False,
        "strategy": "tensor_group" if format.tensor_scale else "group",
        "scale_dtype": "torch.uint8" if format.power_of_two else "torch.float8_e4m3fn",
    }
