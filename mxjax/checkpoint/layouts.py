"""How each program names and types the parts of a quantised weight.

In all of them, the codes along the blocked axis are one little-endian bit string.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mxjax._src.formats import FORMATS, Format


class Layout(NamedTuple):
    """A weight called `stem + name` is stored as `stem + elements`, `stem + scales` and so on.

    Attributes:
        divides: Whether the stored tensor scale is the reciprocal of ours.
        by_block: Whether the elements have an axis for the bytes within a block.
        axis: The blocked axis.
        stacked: Whether the weight is a stack of experts' matrices.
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

    @property
    def format(self) -> Format:
        return FORMATS[self.format_name]

    @property
    def parts(self) -> dict[str, tuple[str, ...]]:
        """The suffix of each part, and the safetensors types that it may have."""
        types = [
            (self.elements, ("F8_E4M3",) if self.format.element.bits == 8 else ("U8",)),
            (self.scales, ("U8", "F8_E8M0") if self.format.power_of_two else ("F8_E4M3",)),
            (self.tensor_scale, ("F32",)),
        ]
        return {suffix: allowed for suffix, allowed in types if suffix}

    def shape(self, parts: Sequence[tuple[int, ...]]) -> tuple[int, ...] | None:
        """The shape of the weight whose parts have these shapes, if they fit each other."""
        size, rows = self.format.block_size or 1, parts[1 if self.scales else 0]
        if len(rows) < 2 or self.tensor_scale and parts[-1] not in ((), (1,), rows[:-2]):
            return None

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

KNOWN = ", ".join(dict.fromkeys(map(str, LAYOUTS)))

# The key and version of what mxjax notes in a safetensors file's metadata.
METADATA, VERSION = "mxjax", 1
