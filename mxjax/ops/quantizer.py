"""How to quantise: a format, a scale rule, a rounding mode and a gradient."""

import dataclasses
import functools
from typing import Literal, get_args

from mxjax._choices import check_choice
from mxjax._hardware.dither import AMD_ELEMENTS, ELEMENTS_PER_SEED, Target
from mxjax.formats import Format, as_format
from mxjax.formats.rounding import Rounding

ScaleRule = Literal["floor", "ceil", "even", "rceil", "nearest", "four_over_six", "search"]
Gradient = Literal["identity", "clip"]


@dataclasses.dataclass(frozen=True, init=False)
class Quantizer:
    """The settings of `quantize` and `fake_quantize`.

    Attributes:
        format: A `Format` or its name.
        scale_rule: For E8M0 scales, `"floor"` (the default), `"ceil"`, `"even"`, `"rceil"` or
            `"search"`. For other scales, `"nearest"` (the default), `"search"` or, with E2M1
            elements, `"four_over_six"`.
        rounding: `"nearest_even"`, `"nearest_away"`, `"nearest_toward_zero"`, `"truncate"` or
            `"stochastic"`, which needs a key.
        gradient: `"identity"`, or `"clip"` for zero wherever a value reaches the format's limit.
        per_row: Whether each vector along the blocked axis gets a tensor scale of its own.
        headroom: The share of the largest element that a block's maximum is aimed at, for scales
            other than E8M0. With 16/17, a scale that was rounded down makes nothing clip.
        hardware: `"gfx950"` or `"gfx1250"`, to round stochastically with the bits that this chip's
            conversion instructions make from their seeds.

    Examples:
        >>> Quantizer("mxfp4", scale_rule="rceil", rounding="stochastic")
        Quantizer('mxfp4', scale_rule='rceil', rounding='stochastic')
    """

    format: Format
    scale_rule: ScaleRule
    rounding: Rounding
    gradient: Gradient
    per_row: bool
    headroom: float
    hardware: Target | None

    def __init__(
        self,
        format: Format | str,
        scale_rule: ScaleRule | None = None,
        rounding: Rounding = "nearest_even",
        gradient: Gradient = "identity",
        per_row: bool = False,
        headroom: float = 1.0,
        hardware: Target | None = None,
    ) -> None:
        format = as_format(format)
        rules = scale_rules(format)
        scale_rule = rules[0] if scale_rule is None else scale_rule
        check_choice(f"scale_rule for {format.name}:", scale_rule, rules)
        check_choice("rounding", rounding, get_args(Rounding))
        check_choice("gradient", gradient, get_args(Gradient))
        if per_row and (format.tiled or not format.tensor_scale):
            raise ValueError(
                f"per_row needs a format with a tensor scale and no tiles, such as nvfp4; "
                f"got {format.name}."
            )
        if headroom != 1 and (format.power_of_two or not (format.scale or format.tensor_scale)):
            raise ValueError(
                f"headroom cannot apply to {format.name}. With E8M0 scales, use "
                "scale_rule='rceil' to avoid clipping."
            )
        if not 2**-8 <= headroom <= 2:
            raise ValueError(f"headroom must be from 1/256 to 2, such as 16/17; got {headroom}.")
        if hardware is not None:
            _check_converter(hardware, format, rounding)
        values = (format, scale_rule, rounding, gradient, bool(per_row), float(headroom), hardware)
        for field, value in zip(dataclasses.fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)

    def __repr__(self) -> str:
        default = vars(Quantizer(self.format))
        changed = [f", {k}={v!r}" for k, v in vars(self).items() if v != default[k]]
        name = self.format.name
        return f"Quantizer({name if name == repr(self.format) else repr(name)}{''.join(changed)})"


QuantizerLike = Quantizer | Format | str


def _check_converter(hardware: Target, format: Format, rounding: Rounding) -> None:
    check_choice("hardware for a Quantizer:", hardware, ELEMENTS_PER_SEED)
    check_choice(f"element for {hardware}:", format.element.name, AMD_ELEMENTS.values())
    if rounding != "stochastic":
        raise ValueError(
            "On a Quantizer, hardware only chooses the random bits. Add rounding='stochastic', or "
            "leave hardware out."
        )
    count = ELEMENTS_PER_SEED[hardware][format.element.bits]
    if (format.block_size or count) % count:
        raise ValueError(
            f"{hardware} converts {count} {format.element.name} elements under one scale. Use "
            f"blocks that are a multiple of that; got {format.block}."
        )


def scale_rules(format: Format) -> tuple[ScaleRule, ...]:
    """The rules that apply to a format, the default first."""
    if format.power_of_two:
        return ("floor", "ceil", "even", "rceil", "search")
    if format.scale is None:
        return ("nearest",)
    if format.element.name == "e2m1":
        return ("nearest", "four_over_six", "search")
    return ("nearest", "search")


def as_quantizer(quantizer: QuantizerLike) -> Quantizer:
    """Gives a format or its name the default settings."""
    return quantizer if isinstance(quantizer, Quantizer) else _default(as_format(quantizer))


_default = functools.cache(Quantizer)
