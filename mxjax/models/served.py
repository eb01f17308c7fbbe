"""How a server quantises the inputs of a checkpoint's layers, by what its configuration says."""

import fnmatch
import re
import reprlib
from collections.abc import Callable, Sequence
from typing import Literal, NoReturn

import numpy as np

from mxjax._src.families import Family
from mxjax._src.formats import Format
from mxjax._src.quantize.quantizer import Quantizer, QuantizerLike, as_quantizer
from mxjax._src.sources import folder_of
from mxjax.checkpoint import Checkpoint
from mxjax.checkpoint.configs import (
    QUARK_FORMATS,
    Config,
    compressed_arguments,
    parsing,
    stated_settings,
)
from mxjax.checkpoint.layouts import COMPRESSED_NAMES
from mxjax.checkpoint.reading import reciprocal

# compressed-tensors' scale rules. For MXFP8 it takes the next scale from 1.75 on, as "rceil" does
# beyond it.
RULES = {"mxfp4": "even", "mxfp6_e2m3": "even", "mxfp6_e3m2": "even", "mxfp8_e4m3": "rceil"}


def as_served(activations: QuantizerLike) -> Quantizer:
    """A format with the scale rule that servers give activations; a `Quantizer` as it is."""
    if isinstance(activations, Quantizer):
        return activations
    format = as_quantizer(activations).format
    return Quantizer(format, RULES.get(format.name))


class Server:
    """What a checkpoint asks for beyond its weights."""

    def __init__(self, checkpoint: Checkpoint, family: Family) -> None:
        self.checkpoint, self.family = checkpoint, family
        self.settings = stated_settings(folder_of(checkpoint.path), checkpoint.config)

    @property
    def quantises_cache(self) -> bool:
        """Whether the keys and values are to be quantised as well."""
        keys = ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quant_config")
        return any(self.settings.get(key) for key in keys)

    def inputs(
        self, modules: Sequence[str], weights: Format, chosen: Quantizer | Literal[False] | None
    ) -> tuple[Quantizer | None, np.float32 | None]:
        """How the inputs of packed weights are quantised, and their static tensor scale, if any.

        Args:
            modules: A linear layer, or all of a layer's experts.
            weights: Their format.
            chosen: A caller's quantiser, or `False` for none, in place of the checkpoint's.
        """
        quantizer = self._stated(modules[0], weights) if chosen is None else chosen or None
        if quantizer is None or not quantizer.measures_tensor:
            return quantizer, None
        scales = [scale for module in modules if (scale := self._input_scale(module)) is not None]
        if chosen is None and len(scales) < len(modules):
            raise ValueError(
                f"{modules[0]!r} lacks the static scale that its {quantizer} activations need. "
                "Calibrate the model again, or pass --activations."
            )
        # A stored scale is for activations in the weights' own format.
        usable = scales and (chosen is None or quantizer.format == weights)
        return quantizer, max(scales) if usable else None

    def _stated(self, module: str, weights: Format) -> Quantizer | None:
        if (parse := _BY_METHOD.get(self.settings.get("quant_method", ""))) is None:
            return None
        with parsing(self.checkpoint.path):
            return parse(self.settings, self.family.spellings(module), weights)

    def _input_scale(self, module: str) -> np.float32 | None:
        for suffix in (".input_global_scale", ".input_scale", "_input_scale"):
            if (name := module + suffix) in self.checkpoint:
                stored = np.asarray(self.checkpoint[name], np.float32)
                scale = reciprocal(stored) if "global" in suffix else stored
                if not scale.size or not np.all((scale > 0) & (scale < np.inf)):
                    raise ValueError(f"{name!r} is not positive and finite. Calibrate it again.")
                return scale.max()
        return None


def _refuse(what: object) -> NoReturn:
    raise ValueError(
        f"mxjax cannot quantise activations as this checkpoint asks ({reprlib.repr(what)}). Choose "
        "their format with --activations, or leave them unquantised with --activations none."
    )


def _compressed(settings: Config, names: set[str], weights: Format) -> Quantizer | None:
    def rank(target: str) -> int:
        """A name comes before an expression, and that before a class."""
        if target.startswith("re:"):
            return 2 * any(re.match(target[3:], name) for name in names)
        return 3 if target in names else target == "Linear"

    groups = [g for g in settings.get("config_groups", {}).values() if isinstance(g, dict)]
    group = max(groups, key=lambda g: max(map(rank, g["targets"]), default=0), default={})
    if group.get("output_activations"):
        _refuse("output_activations")
    if not (inputs := group.get("input_activations")):
        return None
    asked = {key: inputs.get(key) for key in ("type", "num_bits", "group_size", "dynamic")}
    for name in COMPRESSED_NAMES:
        ours = compressed_arguments(name) | {"dynamic": "local" if name == "nvfp4" else True}
        if asked.items() <= ours.items():
            return as_served(name)
    _refuse(asked)


def _modelopt(settings: Config, names: set[str], weights: Format) -> Quantizer | None:
    layers = settings.get("quantized_layers") or {}
    own = (x for key, x in layers.items() if any(f"{n}.".startswith(f"{key}.") for n in names))
    return None if next(own, settings)["quant_algo"].startswith("W4A16") else as_served(weights)


def _quark(settings: Config, names: set[str], weights: Format) -> Quantizer | None:
    layers = settings.get("layer_quant_config") or {}
    own = (x for key, x in layers.items() if any(fnmatch.fnmatchcase(n, key) for n in names))
    if not (inputs := next(own, settings["global_quant_config"]).get("input_tensors")):
        return None
    keys = ("dtype", "group_size", "is_dynamic", "scale_calculation_mode")
    dtype, size, dynamic, rule = map(inputs.get, keys)
    if dtype not in QUARK_FORMATS or (size, dynamic) != (32, True) or rule not in (None, "even"):
        _refuse({key: inputs.get(key) for key in keys})
    return as_served(QUARK_FORMATS[dtype])


def _tiles(settings: Config, names: set[str], weights: Format) -> Quantizer:
    if (scheme := settings.get("activation_scheme", "dynamic")) != "dynamic":
        _refuse({"activation_scheme": scheme})
    if settings.get("scale_fmt") == "ue8m0":
        return Quantizer(Format("e4m3", settings["weight_block_size"][1]), "rceil")
    return Quantizer(Format("e4m3", settings["weight_block_size"][1], "float32"))


_BY_METHOD: dict[str, Callable[[Config, set[str], Format], Quantizer | None]] = {
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
    "quark": _quark,
    "fp8": _tiles,
}
