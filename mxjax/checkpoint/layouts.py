"""How each program names and types the parts of a quantised weight.

In all of them, the codes along the blocked axis are one little-endian bit string.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mxjax._src.formats import FORMATS, Element, Format
from mxjax._src.formats.scales import storage
from mxjax._src.quantize.blocks import Blocks

# The safetensors types in which other programs store each kind of block scale.
_SCALE_TYPES = {
    "e8m0": ("U8", "F8_E8M0"),
    "e4m3": ("F8_E4M3",),
    "float32": ("F32",),
    "bfloat16": ("BF16",),
    "float16": ("F16",),
}


class Layout(NamedTuple):
    """A weight called `stem + name` is stored as `stem + elements`, `stem + scales` and so on.

    Attributes:
        divides: Whether the stored tensor scale is the reciprocal of ours.
        by_block: Whether the elements have an axis for the bytes within a block.
        axis: The blocked axis.
        stacked: Whether the weight is a stack of experts' matrices.
        packed_as: The safetensors type of elements narrower than a byte.
        given: The format, where a configuration gives it. Its blocks may end ragged.
    """

    maker: str
    format_name: str
    elements: str
    scales: str | None = "weight_scale"
    tensor_scale: str | None = None
    divides: bool = False
    name: str = "weight"
    by_block: bool = False
    axis: int = -1
    stacked: bool = False
    packed_as: str = "U8"
    given: Format | None = None

    @property
    def format(self) -> Format:
        return self.given or FORMATS[self.format_name]

    @property
    def parts(self) -> dict[str, tuple[str, ...]]:
        """The suffix of each part, and the safetensors types that it may have."""
        types = [
            (self.elements, ("F8_E4M3" if self.format.element.bits == 8 else self.packed_as,)),
            (self.scales, _scale_types(self.format.scale)),
            (self.tensor_scale, ("F32",)),
        ]
        return {suffix: allowed for suffix, allowed in types if suffix}

    def shape(self, parts: Sequence[tuple[int, ...]]) -> tuple[int, ...] | None:
        """The shape of the weight whose parts have these shapes, if they fit each other."""
        size, rows = self.format.block_size or 1, parts[1 if self.scales else 0]
        if len(rows) < 2 or self.tensor_scale and parts[-1] not in ((), (1,), rows[:-2]):
            return None
        if self.given:
            return parts[0] if Blocks(parts[0], self.given, -1).scales_shape == rows else None

        def times(factor: int) -> tuple[int, ...]:
            return tuple(
                n * factor if i == self.axis else n for i, n in enumerate(rows, -len(rows))
            )

        width = size * self.format.element.bits // 8
        return (
            times(size) if parts[0] == ((*rows, width) if self.by_block else times(width)) else None
        )

    def __str__(self) -> str:
        return f"{self.maker} {self.format_name}"


GPT_OSS, COMPRESSED, MODELOPT, QUARK = "gpt-oss", "compressed-tensors", "ModelOpt", "Quark"
DEEPSEEK = "DeepSeek"


@functools.cache
def _scale_types(scale: Element | None) -> tuple[str, ...]:
    return _SCALE_TYPES[scale.name] if scale else ()


def _stacked(format_name: str, scales: str | None, tensor_scale: str | None, axis: int) -> Layout:
    """ModelOpt's `gate_up_proj` and `down_proj`, which are (experts, in, out)."""
    scales, tensor_scale = (suffix and f"_proj_{suffix}" for suffix in (scales, tensor_scale))
    return Layout(
        MODELOPT, format_name, "_proj", scales, tensor_scale, name="_proj", axis=axis, stacked=True
    )


LAYOUTS = (
    Layout(GPT_OSS, "mxfp4", ".blocks", ".scales", name="", by_block=True),
    Layout(GPT_OSS, "mxfp4", "_blocks", "_scales", name="", by_block=True),
    Layout(COMPRESSED, "nvfp4", "weight_packed", tensor_scale="weight_global_scale", divides=True),
    Layout(COMPRESSED, "mxfp4", "weight_packed"),
    Layout(COMPRESSED, "mxfp6_e2m3", "weight_packed"),
    Layout(COMPRESSED, "mxfp8_e4m3", "weight"),
    Layout(MODELOPT, "nvfp4", "weight", tensor_scale="weight_scale_2"),
    Layout(MODELOPT, "mxfp8_e4m3", "weight"),
    Layout(MODELOPT, "fp8_e4m3", "weight", None, "weight_scale"),
    _stacked("nvfp4", "weight_scale", "weight_scale_2", -2),
    _stacked("mxfp8_e4m3", "weight_scale", None, -1),  # Its blocks run along the outputs.
    _stacked("fp8_e4m3", None, "weight_scale", -2),
    Layout(QUARK, "mxfp4", "weight"),
    Layout(QUARK, "mxfp6_e2m3", "weight"),
    Layout(QUARK, "mxfp6_e3m2", "weight"),
)

# In spite of its name, `weight_scale_inv` multiplies. DeepSeek-V4 calls it `scale`.
DEEPSEEK_SCALES = ("weight_scale_inv", "scale")


def deepseek_layouts(tile: tuple[int, int], fp4: bool) -> list[Layout]:
    """Those of `quant_method` "fp8". Ragged edges hide the tile, so it must be given."""
    name = f"FP8 in tiles of {tile[0]}x{tile[1]}"
    layouts = [
        Layout(DEEPSEEK, "mxfp4", "weight", s, packed_as="I8") for s in DEEPSEEK_SCALES * fp4
    ]
    for scale in ("float32", "bfloat16", "float16", "e8m0"):
        format = Format("e4m3", tile, scale)
        format = format.along(-1) if tile[0] == 1 else format
        layouts += [Layout(DEEPSEEK, name, "weight", s, given=format) for s in DEEPSEEK_SCALES]
        stack = Layout(DEEPSEEK, name, "_proj", "_proj_scale_inv", name="_proj", stacked=True)
        layouts.append(stack._replace(given=format))
    return layouts


def part_types(format: Format) -> tuple[np.dtype, np.dtype, np.dtype]:
    """The types of an `MXArray`'s data, scales and tensor scale, which mxjax's own layout keeps."""
    scales = storage(format.scale) if format.scale else np.dtype("u1")
    return np.dtype("u1" if format.element.bits == 8 else "u4"), scales, np.dtype("f4")


def count_not_finite(codes: np.ndarray, scale: Element) -> int:
    """How many block scales are NaN or infinite, which no other program's layout may hold."""
    return int(np.count_nonzero((codes & scale.magnitude_mask) > scale.max_code))


def is_moderate(tensor_scale: float) -> bool:
    """Whether a layout can hold its reciprocal."""
    return 2.0**-126 <= tensor_scale <= 2.0**126


# What compressed-tensors calls each of its layouts.
COMPRESSED_NAMES = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp6_e2m3": "mxfp6-pack-quantized",
    "mxfp8_e4m3": "mxfp8-quantized",
}

# Tensors that change what a weight means, and that no layout here applies.
FOREIGN_PARTS = (
    "weight_scale_inv",
    "weight_zero_point",
    "weight_g_idx",
    "pre_quant_scale",
    "svdquant_lora_a",
    "svdquant_lora_b",
    "input_rotation",
    "qweight",
    "comfy_quant",
    "mx_tensor_scale",  # Ours, where the metadata that describes it is lost.
)

KNOWN = ", ".join(
    [*dict.fromkeys(map(str, LAYOUTS)), f"{DEEPSEEK} FP8 tiles and mxfp4 with their config.json"]
)

# The key and version of what mxjax notes in a safetensors file's metadata.
METADATA, VERSION = "mxjax", 1
