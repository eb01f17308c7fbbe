"""Block formats: an element, a block shape and the scales above them."""

import dataclasses
import operator
from typing import Any

import numpy as np

from mxjax._src.choices import check_choice, name_of
from mxjax._src.formats.element import (
    E8M0,
    ELEMENTS,
    NARROW_SCALES,
    SCALES,
    WIDE,
    Codebook,
    Element,
    element_from_fields,
)

MAX_BLOCK = 1 << 16


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Format:
    """A microscaling format. A value is `element * block scale * tensor scale`.

    Attributes:
        element: An `Element` or its name. `"bfloat16"`, `"float16"` and `"tf32"` take no scales.
        block: Elements per scale; `(rows, columns)` for tiles over the last two axes; or `None`
            for no block scales.
        scale: Format of the block scales: `"e8m0"`, `"e4m3"`, `"e5m3"`, `"float32"`, `"bfloat16"`,
            `"float16"`, or any small float as an `Element` or its name.
        tensor_scale: Whether a float32 scale stands above the blocks.

    Raises:
        ValueError: If a name is unknown, or the element, the block and the scales do not fit.

    Examples:
        >>> import mxjax as mx
        >>> mx.Format("e2m1", block=16, scale="e4m3", tensor_scale=True).name
        'nvfp4'
        >>> mx.Format(mx.Element.integer(4), block=64).bits_per_value
        4.125
    """

    element: Element
    block: int | tuple[int, int] | None
    scale: Element | None
    tensor_scale: bool

    def __init__(
        self,
        element: Element | str,
        block: int | tuple[int, int] | None = 32,
        scale: Element | str | None = "e8m0",
        tensor_scale: bool = False,
    ) -> None:
        element = _checked_element(element)
        if element in WIDE.values() and (block is not None or tensor_scale):
            raise ValueError(
                f"{element.name} takes no scales. Use the format {element.name!r}, or block=None."
            )
        if block is None:
            if scale not in (None, "e8m0", E8M0):
                raise ValueError(f"scale={scale!r} needs blocks to scale. Give a block size.")
            if element.nan_code is None:
                raise ValueError(
                    f"{element.name} has no NaN code, so it needs block scales to hold one. "
                    "Give a block size."
                )
        else:
            block = _checked_block(block)
        object.__setattr__(self, "element", element)
        object.__setattr__(self, "block", block)
        object.__setattr__(self, "scale", _checked_scale(scale, element) if block else None)
        object.__setattr__(self, "tensor_scale", bool(tensor_scale))

    @property
    def tiled(self) -> bool:
        """Whether blocks are tiles."""
        return isinstance(self.block, tuple)

    @property
    def block_size(self) -> int | None:
        """Length of a block along one axis; for a tile, along the last."""
        return self.block[-1] if isinstance(self.block, tuple) else self.block

    def along(self, axis: int) -> Format:
        """Returns the format of the vectors along axis -1 or -2, in which a tile is many blocks."""
        block = self.block
        return dataclasses.replace(self, block=block[axis]) if isinstance(block, tuple) else self

    @property
    def mT(self) -> Format:
        """The format with the sides of any tiles swapped."""
        block = self.block
        return dataclasses.replace(self, block=block[::-1]) if isinstance(block, tuple) else self

    @property
    def narrow(self) -> bool:
        """Whether elements and scales are small floats, whose products are exact in float32."""
        scales = None, *NARROW_SCALES.values()
        return self.scale in scales and not (self.wide or isinstance(self.element, Codebook))

    @property
    def wide(self) -> bool:
        """Whether it is bfloat16, float16 or TF32."""
        return self.element in WIDE.values()

    @property
    def power_of_two(self) -> bool:
        """Whether the block scales are E8M0."""
        return self.scale == E8M0

    @property
    def bits_per_value(self) -> float:
        """Storage per value, with its share of the block scale."""
        return self.element.bits + (
            self.scale.bits / int(np.prod(self.block or 1)) if self.scale else 0.0
        )

    @property
    def name(self) -> str:
        """The usual name, such as `"mxfp4"`; for other formats, the call that builds them."""
        return name_of(self, _NAMES) or repr(self)

    def __repr__(self) -> str:
        element, scale = (name_of(x, ELEMENTS | SCALES) or x for x in (self.element, self.scale))
        return (
            f"Format({element!r}, block={self.block}, scale={scale!r}, "
            f"tensor_scale={self.tensor_scale})"
        )


def _checked_element(element: Element | str) -> Element:
    if not isinstance(element, Element):
        check_choice("element format", element, names := ELEMENTS | WIDE)
        return names[element]
    if isinstance(element, Codebook) or element in WIDE.values():
        return element
    if element.bits > 8 or not element.signed:
        raise ValueError(f"Elements must be signed and at most 8 bits wide; got {element}.")
    # Within this range, every element times every E8M0 scale is exact in float32 or overflows.
    if not (abs(element.bias) < 64 and element.value(1) >= 2**-22 and 1 <= element.max < 2**64):
        raise ValueError(
            f"{element} is out of range: its smallest positive value must be at least 2^-22, and "
            "its largest between 1 and 2^64. Change its bias or use fewer exponent bits."
        )
    return element


def _checked_scale(scale: Element | str | None, element: Element) -> Element:
    if not isinstance(scale, Element):
        check_choice("scale format", scale, names := SCALES | ELEMENTS)
        scale = names[str(scale)]
    if scale == E8M0 and 0 not in element.grid:
        raise ValueError("E8M0 has no zero, so this codebook needs one. Or use scale='float32'.")
    small = not isinstance(scale, Codebook) and scale.bits <= 8 and abs(scale.bias) < 64
    spare = scale.bits < 8 or scale.signed or scale.nan_code
    if scale not in SCALES.values() and not (small and spare and scale.max < 2**64):
        raise ValueError(
            f"{scale.name} cannot be a scale. Use a float of at most 8 bits, with a bias below 64, "
            f"values below 2^64 and a code to spare for NaN; or one of: {', '.join(SCALES)}."
        )
    return scale


def _checked_block(block: int | tuple[int, int]) -> int | tuple[int, int]:
    tiled = isinstance(block, tuple | list)
    sides = list(block) if isinstance(block, tuple | list) else [block, block]
    whole = all(hasattr(side, "__index__") for side in sides)
    if not (whole and len(sides) == 2 and 1 <= min(sides) <= max(sides) <= MAX_BLOCK):
        raise ValueError(
            f"block must be a size from 1 to {MAX_BLOCK}, a tile such as (16, 16), or None; "
            f"got {block!r}."
        )
    rows, columns = map(operator.index, sides)
    return (rows, columns) if tiled else rows


FORMATS = {
    "mxfp8_e4m3": Format("e4m3"),
    "mxfp8_e5m2": Format("e5m2"),
    "mxfp6_e2m3": Format("e2m3"),
    "mxfp6_e3m2": Format("e3m2"),
    "mxfp4": Format("e2m1"),
    "mxint8": Format("int8"),
    "nvfp4": Format("e2m1", block=16, scale="e4m3", tensor_scale=True),
    "fp8_e4m3": Format("e4m3", block=None, tensor_scale=True),
    "fp8_e5m2": Format("e5m2", block=None, tensor_scale=True),
    "fp8_e4m3fnuz": Format("e4m3fnuz", block=None, tensor_scale=True),
    "fp8_e5m2fnuz": Format("e5m2fnuz", block=None, tensor_scale=True),
}
_NAMES = FORMATS | {"mxfp8": FORMATS["mxfp8_e4m3"], "nf4": Format("nf4", 64, "float32")}
_NAMES |= {name: Format(name, None) for name in WIDE}


def as_format(format: Format | str) -> Format:
    """Looks a format up by name, unless it is a `Format` already."""
    if isinstance(format, Format):
        return format
    check_choice("format", format, _NAMES)
    return _NAMES[format]


def format_from_fields(fields: dict[str, Any]) -> Format:
    """Undoes `dataclasses.asdict`."""
    elements = {
        key: fields[key] and element_from_fields(fields[key]) for key in ("element", "scale")
    }
    return Format(**{**fields, **elements})  # type: ignore[arg-type]
