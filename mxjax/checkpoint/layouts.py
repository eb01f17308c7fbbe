"""How each program names and types the parts of a quantised weight.

In all of them blocks run along the last axis, and a row's codes are one little-endian bit string.
"""

from typing import NamedTuple

from mxjax.formats import FORMATS, Format


class Layout(NamedTuple):
    """A weight called `stem + name` is stored as `stem + elements`, `stem + scales` and so on.

    Attributes:
        divides: Whether the stored tensor scale is the reciprocal of ours.
        by_block: Whether the elements have an axis for the bytes within a block.
    """

    maker: str
    format_name: str
    elements: str
    scales: str = "weight_scale"
    tensor_scale: str | None = None
    divides: bool = False
    name: str = "weight"
    by_block: bool = False

    @property
    def format(self) -> Format:
        return FORMATS[self.format_name]

    @property
    def parts(self) -> dict[str, tuple[str, ...]]:
        """The suffix of each part, and the safetensors types that it may have."""
        types = {
            self.elements: ("F8_E4M3",) if self.format.element.bits == 8 else ("U8",),
            self.scales: ("U8", "F8_E8M0") if self.format.power_of_two else ("F8_E4M3",),
        }
        return types | ({self.tensor_scale: ("F32",)} if self.tensor_scale else {})

    def __str__(self) -> str:
        return f"{self.maker} {self.format_name}"


GPT_OSS, COMPRESSED, MODELOPT, QUARK = "gpt-oss", "compressed-tensors", "ModelOpt", "Quark"

LAYOUTS = (
    Layout(GPT_OSS, "mxfp4", ".blocks", ".scales", name="", by_block=True),
    Layout(GPT_OSS, "mxfp4", "_blocks", "_scales", name="", by_block=True),
    Layout(COMPRESSED, "nvfp4", "weight_packed", tensor_scale="weight_global_scale", divides=True),
    Layout(COMPRESSED, "mxfp4", "weight_packed"),
    Layout(COMPRESSED, "mxfp6_e2m3", "weight_packed"),
    Layout(COMPRESSED, "mxfp8_e4m3", "weight"),
    Layout(MODELOPT, "nvfp4", "weight", tensor_scale="weight_scale_2"),
    Layout(MODELOPT, "mxfp8_e4m3", "weight"),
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
)

# The key and version of what mxjax notes in a safetensors file's metadata.
METADATA, VERSION = "mxjax", 1
