"""How to quantise: a format, a scale rule, a rounding mode and a gradient."""

import dataclasses
import functools
from typing import Literal, get_args

from mxjax._src.choices import check_choice
from mxjax._src.formats import Format, as_format
from mxjax._src.formats.format import MAX_BLOCK
from mxjax._src.formats.rounding import Rounding
from mxjax._src.units.dither import AMD_ELEMENTS, ELEMENTS_PER_SEED, Target

ScaleRule = Literal[
    "floor",
    "ceil",
    "even",
    "rceil",
    "quest",
    "quest_nearest",
    "nearest",
    "four_over_six",
    "ms_eden",
    "search",
    "unit",
]
Gradient = Literal["identity", "clip"]
RUN = 128


@dataclasses.dataclass(frozen=True, init=False)
class Quantizer:
    """The settings of `quantize` and `fake_quantize`.

    Attributes:
        format: A `Format` or its name.
        scale_rule: For E8M0 scales, `"floor"` (the default), `"ceil"`, `"even"`, `"rceil"`,
            `"search"` or, with E2M1 elements, `"quest"` and `"quest_nearest"`. For other scales,
            `"nearest"` (the default), `"search"` or, with E2M1 elements, `"four_over_six"` and
            `"ms_eden"`, which needs a key. `"unit"` makes every scale 1.
        rounding: `"nearest_even"`, `"nearest_away"`, `"nearest_toward_zero"`, `"truncate"` or
            `"stochastic"`, which needs a key.
        gradient: `"identity"`, or `"clip"` for zero wherever a value reaches the format's limit.
        per_row: Whether each vector along the blocked axis gets a tensor scale of its own.
        headroom: The share of the largest element that a block's maximum is aimed at, for scales
            other than E8M0. With 16/17, a scale that was rounded down makes nothing clip.
        hardware: `"gfx950"` or `"gfx1250"`, to round stochastically with the bits that this chip's
            conversion instructions make from their seeds.
        prescale: A factor for the values, applied after their E8M0 scales are chosen, and undone
            by a tensor scale. With 3/4, nothing clips under `"floor"`.
        run: For `"ms_eden"`, how many elements share one correction of their scales.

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
    prescale: float
    run: int

    def __init__(
        self,
        format: Format | str,
        scale_rule: ScaleRule | None = None,
        rounding: Rounding = "nearest_even",
        gradient: Gradient = "identity",
        per_row: bool = False,
        headroom: float = 1.0,
        hardware: Target | None = None,
        prescale: float = 1.0,
        run: int = RUN,
    ) -> None:
        format = as_format(format)
        if format.power_of_two and format.tensor_scale:
            raise ValueError(
                "E8M0 scales span all of float32, so a tensor scale above them only undoes a "
                "prescale. Use tensor_scale=False, with Quantizer(..., prescale=...) if need be."
            )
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
        if prescale != 1 and not (format.power_of_two and 2**-8 <= prescale < 1):
            raise ValueError(
                f"prescale takes E8M0 scales and a factor from 1/256 to 1, such as 3/4; got "
                f"{format.name} and {prescale}. With other scales, use headroom."
            )
        if scale_rule == "unit" and (per_row or headroom != 1):
            raise ValueError("scale_rule='unit' computes no scale. Leave per_row and headroom out.")
        if scale_rule == "ms_eden":
            _check_ms_eden(format, rounding, run)
        elif run != RUN:
            raise ValueError("run applies to scale_rule='ms_eden' only. Leave it out.")
        values = (format, scale_rule, rounding, gradient, bool(per_row), float(headroom), hardware)
        for field, value in zip(
            dataclasses.fields(self), (*values, float(prescale), run), strict=True
        ):
            object.__setattr__(self, field.name, value)

    @property
    def stochastic(self) -> bool:
        """Whether it needs a random key."""
        return self.rounding == "stochastic" or self.scale_rule == "ms_eden"

    @property
    def only_shifts(self) -> bool:
        """Whether values are scaled by powers of two alone, and so keep their significands."""
        return self.format.power_of_two and self.prescale == 1

    @property
    def stored_format(self) -> Format:
        """The format of the result, which has a tensor scale if there is a prescale to undo."""
        if self.prescale == 1:
            return self.format
        return dataclasses.replace(self.format, tensor_scale=True)

    def _changes(self) -> dict[str, object]:
        default = vars(Quantizer(self.format))
        return {name: value for name, value in vars(self).items() if value != default[name]}

    def __str__(self) -> str:
        format = dataclasses.replace(self.format, block=self.format.block_size)
        notes = ["tiles"] * self.format.tiled + [
            v if isinstance(v, str) else k if v is True else f"{k}={v:.3g}"
            for k, v in self._changes().items()
        ]
        return format.name + (f" ({', '.join(notes)})" if notes else "")

    def __repr__(self) -> str:
        changed = [f", {name}={value!r}" for name, value in self._changes().items()]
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


def _check_ms_eden(format: Format, rounding: Rounding, run: int) -> None:
    if rounding == "stochastic":
        raise ValueError("MS-EDEN rounds the scales stochastically. Round elements to nearest.")
    size = format.block_size or 1
    if not isinstance(run, int) or not 0 < run <= MAX_BLOCK or run % size:
        raise ValueError(
            f"run must be a multiple of the block, {size}, up to {MAX_BLOCK}; got {run!r}."
        )


def scale_rules(format: Format) -> tuple[ScaleRule, ...]:
    """The rules that apply to a format, the default first."""
    rules: list[ScaleRule] = ["nearest"]
    fp4 = format.element.name == "e2m1"
    if format.power_of_two:
        rules = ["floor", "ceil", "even", "rceil", "search"]
        rules += ["quest", "quest_nearest"] if fp4 else []
    elif format.scale is not None:
        rules += ["four_over_six", "search"] if fp4 else ["search"]
        rules += ["ms_eden"] if fp4 and not format.tiled else []
    return (*rules, "unit")


def as_quantizer(quantizer: QuantizerLike) -> Quantizer:
    """Gives a format or its name the default settings."""
    return quantizer if isinstance(quantizer, Quantizer) else _default(as_format(quantizer))


_default = functools.cache(Quantizer)
