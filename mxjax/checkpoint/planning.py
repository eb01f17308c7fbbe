"""Chooses a checkpoint's layouts and configuration, before any of it is written."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from mxjax._src.families import READERS, Family
from mxjax._src.formats import Format
from mxjax.checkpoint.layouts import COMPRESSED, GPT_OSS, LAYOUTS, Layout
from mxjax.checkpoint.serving import Activations, Contents, Obstacle, refuse

GPT_OSS_SETTINGS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


class Outline(NamedTuple):
    """What a plan needs to know of a tensor. `layout` is a servable one that holds it exactly."""

    ndim: int
    quantised: bool = False
    layout: Layout | None = None
    tensor_scale: float | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a checkpoint is to be written.

    Attributes:
        config: Its `config.json`.
        quantised: The names of its quantised tensors.
        layouts: The servable layout of each that gets one. The others get mxjax's own.
        readers: The programs that are known to read it.
        calibrated: The modules whose inputs need a stored tensor scale.
        notes: What a user should know of how it is read.
    """

    config: Mapping[str, Any]
    quantised: tuple[str, ...]
    layouts: Mapping[str, Layout]
    readers: tuple[str, ...] = ()
    calibrated: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def layout_for(
    name: str, format: Format, shape: tuple[int, ...], axis: int, family: Family | None
) -> Layout | None:
    """The layout in which servers take such a tensor, if there is one."""
    if family and family.experts_in_transformers == "gpt-oss" and family.stack(name):
        maker, elements, ndim = GPT_OSS, "_blocks", 3
    elif name.endswith(".weight"):
        format = format.along(-1)  # A tile is many blocks.
        maker, elements, ndim = COMPRESSED, "", 2
    else:
        return None
    if (len(shape), axis) != (ndim, -1) or 0 in shape or shape[-1] % (format.block_size or 1):
        return None
    fitting = (x for x in LAYOUTS if (x.maker, x.format) == (maker, format))
    return next((layout for layout in fitting if layout.elements.endswith(elements)), None)


def plan(
    config: Mapping[str, Any],
    family: Family | None,
    outlines: Mapping[str, Outline],
    activations: Activations,
    target: tuple[str, ...] | None,
) -> Plan:
    """Raises if one of the `target` would refuse or misread the result.

    With no target, that is every reader that can load such a model and such formats at all.
    """
    config = _unquantised(config)
    quantised = tuple(name for name, x in outlines.items() if x.quantised)
    layouts = {name: x.layout for name, x in outlines.items() if x.layout and target != ()}
    private = [name for name in quantised if name not in layouts]
    readers = target or ()
    if target is None and config and not private:
        readers = family.readers if family else READERS
    if private:
        cause = f"has no layout for the format or the shape of {private[0]!r}"
        repair = "use nvfp4, mxfp4, mxfp6_e2m3 or mxfp8 in whole blocks along a matrix's last axis"
        refuse([Obstacle(READERS, cause, repair)], readers)
    if family and (unable := tuple(r for r in READERS if r not in family.readers)):
        cause = f"is not known to load quantised {config['model_type']} models"
        refuse([Obstacle(unable, cause, "use another model")], readers)

    stacks = tuple(n for n, x in outlines.items() if not x.quantised and _is_stack(n, x, family))
    if any(layout.maker == GPT_OSS for layout in layouts.values()):
        if private or stacks or activations or any(not x.by_block for x in layouts.values()):
            raise ValueError(
                "Servers take gpt-oss with all experts in MXFP4, and no other weights or "
                "activations quantised. Do that, or use --for mxjax (target='mxjax' in Python)."
            )
        return Plan(config | {"quantization_config": GPT_OSS_SETTINGS}, quantised, layouts, readers)
    if not layouts:
        if activations:
            raise ValueError(
                "activations applies to the compressed-tensors layout, which no tensor has. Leave "
                "it out."
            )
        return Plan(config, quantised, {})

    formats = {name.removesuffix(".weight"): x.format_name for name, x in layouts.items()}
    matrices = (n for n, x in outlines.items() if x.ndim == 2 and n.endswith(".weight"))
    kept = tuple(name.removesuffix(".weight") for name in matrices if name not in layouts)
    contents = Contents(config, family, formats, kept, stacks, activations)
    refuse(contents.obstacles(), readers)
    config, notes = contents.configuration(readers)
    known = family and not contents.strangers and all(map(family.stack, stacks))
    return Plan(
        config,
        quantised,
        layouts,
        readers if known else (),
        tuple(module for module, format in formats.items() if contents.inputs(format) == "nvfp4"),
        tuple(notes),
    )


def _is_stack(name: str, x: Outline, family: Family | None) -> bool:
    return bool(family and family.stack(name)) or x.ndim == 3 and "experts" in name.split(".")


def _unquantised(config: Mapping[str, Any]) -> dict[str, Any]:
    """A configuration without the settings of an earlier quantisation, at any depth."""
    return {
        key: _unquantised(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }
