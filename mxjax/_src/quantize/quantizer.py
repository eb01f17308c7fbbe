"""How to quantise: a format, a scale rule, a rounding mode and a gradient."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mxjax._src.choices import check_choice, name_of
from mxjax._src.formats import Format, as_format
from mxjax._src.quantize import plugins
from mxjax._src.quantize.gradients import GRADIENTS, Gradient
from mxjax._src.quantize.roundings import ROUNDINGS, OwnRounding, Rounding
from mxjax._src.quantize.rules import SCALE_RULES
from mxjax._src.quantize.rules.like import Like
from mxjax._src.quantize.rules.own import OwnRule, default_rule
from mxjax._src.quantize.rules.rule import ScaleRule
from mxjax._src.quantize.torch_tensors import from_torch
from mxjax._src.units.dither import AMD_ELEMENTS, ELEMENTS_PER_SEED, Target

Stage = str | Callable[..., Any]


@dataclasses.dataclass(frozen=True, init=False)
class Quantizer:
    """The settings of `quantize` and `fake_quantize`.

    The scale rule, the rounding and the gradient each take a name or a function of your own. See
    `mxjax.stages`.

    Attributes:
        format: A `Format` or its name.
        scale_rule: For E8M0 scales, `"floor"` (the default), `"ceil"`, `"even"`, `"rceil"`,
            `"search"` or, with E2M1 elements, `"quest"` and `"quest_nearest"`. For other scales,
            `"nearest"` (the default), `"search"` or, with E2M1 elements, `"four_over_six"` and
            `"ms_eden"`, which needs a key. `"unit"` makes every scale 1.
        rounding: `"nearest_even"`, `"nearest_away"`, `"nearest_toward_zero"`, `"truncate"` or
            `"stochastic"`, which needs a key.
        gradient: `"identity"`; `"clip"`, for zero wherever a value reaches the format's limit;
            `"smooth"`, the slope of a smooth step; or `"lsq"`, for learned scales.
        per_row: Whether each vector along the blocked axis gets a tensor scale of its own.
        headroom: The share of the largest element that a block's maximum is aimed at, for scales
            other than E8M0. With 16/17, a scale that was rounded down makes nothing clip.
        hardware: `"gfx950"` or `"gfx1250"`, to round stochastically with the bits that this chip's
            conversion instructions make from their seeds.
        prescale: A factor for the values, applied after their E8M0 scales are chosen, and undone
            by a tensor scale. With 3/4, nothing clips under `"floor"`.
        tensor_scale: A static tensor scale, in place of the one computed from each tensor.

    Args:
        run: Short for `scale_rule=stages.MsEden(run)`: how many elements share one correction.

    Raises:
        TypeError: If a stage is neither a name nor a hashable function.
        ValueError: If a name is unknown, or a setting cannot apply to the format.

    Examples:
        >>> import mxjax as mx
        >>> mx.Quantizer("mxfp4", scale_rule="rceil", rounding="stochastic")
        Quantizer('mxfp4', scale_rule='rceil', rounding='stochastic')
    """

    format: Format
    scale_rule: Stage
    rounding: Stage
    gradient: Stage
    per_row: bool
    headroom: float
    hardware: Target | None
    prescale: float
    tensor_scale: float | None

    def __init__(
        self,
        format: Format | str,
        scale_rule: Stage | None = None,
        rounding: Stage = "nearest_even",
        gradient: Stage = "identity",
        per_row: bool = False,
        headroom: float = 1.0,
        hardware: Target | None = None,
        prescale: float = 1.0,
        run: int | None = None,
        tensor_scale: float | None = None,
    ) -> None:
        format = as_format(format)
        scale_rule = default_rule(format) if scale_rule is None else scale_rule
        vars(self).update(
            format=format,
            scale_rule=_named("scale_rule", _with_run(scale_rule, run), SCALE_RULES, format),
            rounding=_named("rounding", rounding, ROUNDINGS),
            gradient=_named("gradient", gradient, GRADIENTS),
            per_row=bool(per_row),
            headroom=float(headroom),
            hardware=hardware,
            prescale=float(prescale),
            tensor_scale=None if tensor_scale is None else _static_scale(tensor_scale, format),
        )
        self._check()

    @classmethod
    def like(
        cls,
        library: str,
        format: Format | str,
        scale_rule: str | None = None,
        *,
        global_scale: float | None = None,
        **options: Any,
    ) -> Quantizer:
        """Returns the quantiser with another library's bits: its ties, clamps and faults too.

        Args:
            library: `"torchao"`, `"transformer-engine"`, `"vllm"`, `"compressed-tensors"`,
                `"modelopt"`, `"aiter"`, `"triton"`, `"deepgemm"`, `"microxcaling"` or `"qwix"`.
            format: A `Format` or its name. Qwix's `"nvfp4"` has no tensor scale.
            scale_rule: One of the library's, where it has several; its default if left out.
            global_scale: The library's given reciprocal of the tensor scale, where it works with
                that. Passing `1 / global_scale` as a `tensor_scale` could lose its last bit.
            **options: `rounding`, `gradient`, `per_row`, `hardware` or `tensor_scale`.

        Raises:
            ValueError: If the library's arithmetic for this format is not known.

        Examples:
            >>> import numpy as np, mxjax as mx
            >>> x = np.float32([4.75] + [0] * 15 + [2, -0.59375])  # The last is a tie, nearly.
            >>> for quantizer in ("nvfp4", mx.Quantizer.like("transformer-engine", "nvfp4")):
            ...     print(mx.quantize(x, quantizer).codes[-1])
            11
            12
        """
        format, rule = as_format(format), Like(library, scale_rule)
        if (row := rule.row(format)).tensor is None:
            format = dataclasses.replace(format, tensor_scale=False)
        if global_scale is not None:
            if not row.inverse or "tensor_scale" in options:
                raise ValueError(
                    "global_scale is for libraries that keep the tensor scale's reciprocal, and "
                    f"takes the place of tensor_scale. For {library}, pass only tensor_scale."
                )
            rule = Like(library, scale_rule, given := _static_scale(global_scale, format))
            options["tensor_scale"] = 1 / given
        options.setdefault("rounding", row.rounding)
        return cls(format, rule, **options)

    def _check(self) -> None:
        format, headroom, prescale = self.format, self.headroom, self.prescale
        if format.scale and format.scale.exponent_bits == 8 and format.tensor_scale:
            raise ValueError(
                f"{format.scale.name} scales span all of float32, so a tensor scale above them "
                "only undoes a prescale. Use tensor_scale=False, with Quantizer(..., prescale=...) "
                "if need be."
            )
        if not self.rule.suits(format):
            raise ValueError(
                f"The scale rule {plugins.label(self.scale_rule)} cannot choose the scales of "
                f"{format.name}. Choose from: {', '.join(scale_rules(format))}."
            )
        if self.per_row and (format.tiled or not format.tensor_scale or self.tensor_scale):
            raise ValueError(
                "per_row needs a format with a tensor scale that is not static, and no tiles, "
                f"such as nvfp4; got {format.name}."
            )
        if headroom != 1 and (format.power_of_two or not (format.scale or format.tensor_scale)):
            raise ValueError(
                f"headroom cannot apply to {format.name}. With E8M0 scales, use "
                "scale_rule='rceil' to avoid clipping."
            )
        if not 2**-8 <= headroom <= 2:
            raise ValueError(f"headroom must be from 1/256 to 2, such as 16/17; got {headroom}.")
        if self.hardware is not None:
            _check_converter(self.hardware, format, self.rounder)
        if prescale != 1 and not (format.power_of_two and format.narrow and 2**-8 <= prescale < 1):
            raise ValueError(
                f"prescale takes E8M0 scales and a factor from 1/256 to 1, such as 3/4; got "
                f"{format.name} and {prescale}. With other scales, use headroom."
            )
        if isinstance(self.rule, Like) and (headroom, prescale) != (1, 1):
            raise ValueError(f"{self.rule.library} has no headroom or prescale. Leave them out.")
        if not self.rule.adaptive and (self.per_row or headroom != 1):
            raise ValueError(
                f"scale_rule={self.scale_rule!r} computes no scale. Leave per_row and headroom out."
            )
        self.rule.check(format, self.rounder)

    @property
    def rule(self) -> ScaleRule:
        """The scale rule, as an object."""
        rule = _looked_up(self.scale_rule, SCALE_RULES)
        return rule if isinstance(rule, ScaleRule) else OwnRule(rule)

    @property
    def rounder(self) -> Rounding | OwnRounding:
        """The rounding, as an object."""
        rounding = _looked_up(self.rounding, ROUNDINGS)
        return rounding if isinstance(rounding, Rounding) else OwnRounding(rounding)

    @property
    def estimator(self) -> Gradient:
        """The gradient, as a function."""
        return _looked_up(self.gradient, GRADIENTS)

    @property
    def run(self) -> int | None:
        """The scale rule's `run`, if it has one."""
        return getattr(self.rule, "run", None)

    @functools.cached_property
    def stochastic(self) -> bool:
        """Whether it needs a random key."""
        return self.rounder.stochastic or self.rule.stochastic

    @property
    def measures_tensor(self) -> bool:
        """Whether it computes a tensor scale from the values."""
        return self.format.tensor_scale and self.rule.adaptive and self.tensor_scale is None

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
        default, names = as_quantizer(self.format), (f.name for f in dataclasses.fields(self))
        return {n: getattr(self, n) for n in names if getattr(self, n) != getattr(default, n)}

    def __str__(self) -> str:
        format = self.format.along(-1) if self.format == self.format.mT else self.format
        notes = ["tiles"] * (format != self.format) + [
            k if v is True else f"{k}={v:.3g}" if isinstance(v, float) else plugins.label(v)
            for k, v in self._changes().items()
        ]
        return format.name + (f" ({', '.join(notes)})" if notes else "")

    def __repr__(self) -> str:
        changed = [f", {name}={value!r}" for name, value in self._changes().items()]
        name = self.format.name
        return f"Quantizer({name if name == repr(self.format) else repr(name)}{''.join(changed)})"


QuantizerLike = Quantizer | Format | str


def _check_converter(hardware: Target, format: Format, rounding: Any) -> None:
    check_choice("hardware for a Quantizer:", hardware, ELEMENTS_PER_SEED)
    check_choice(f"element for {hardware}:", format.element.name, AMD_ELEMENTS.values())
    if not (isinstance(rounding, Rounding) and rounding.stochastic):
        raise ValueError(
            "On a Quantizer, hardware only chooses the random bits. Add rounding='stochastic', or "
            "leave hardware out."
        )
    count = ELEMENTS_PER_SEED[hardware][format.element.bits]
    if np.any(np.array(format.block or count) % count):
        raise ValueError(
            f"{hardware} converts {count} {format.element.name} elements under one scale. Use "
            f"blocks that are a multiple of that; got {format.block}."
        )


def _looked_up(stage: Stage, table: Mapping[str, Any]) -> Any:
    return table[stage] if isinstance(stage, str) else stage


def _named(what: str, stage: Any, table: Mapping[str, Any], format: Format | None = None) -> Stage:
    """A built-in's name, however it was given, or else the user's own function."""
    if not isinstance(stage, str):
        return name_of(plugins.checked_callable(what, stage), table) or stage
    if format is None:
        check_choice(what, stage, table)
    else:
        check_choice(f"{what} for {format.name}:", stage, scale_rules(format))
    return stage


def _with_run(stage: Any, run: int | None) -> Any:
    if run is None:
        return stage
    rule = SCALE_RULES.get(stage) if isinstance(stage, str) else stage
    if not (isinstance(rule, ScaleRule) and hasattr(rule, "run")):
        raise ValueError("run applies to scale_rule='ms_eden' only. Leave it out.")
    return dataclasses.replace(rule, run=run)  # type: ignore[call-arg]


def _static_scale(scale: Any, format: Format) -> float:
    if not format.tensor_scale:
        raise ValueError(
            f"{format.name} has no tensor scale. Leave tensor_scale out, or use nvfp4."
        )
    given = np.asarray(from_torch(scale), np.float32)
    if given.size != 1 or not 0 < (value := given.item()) < np.inf:
        raise ValueError(
            f"A static tensor_scale must be one positive, finite number; got {scale!r}."
        )
    return value


def scale_rules(format: Format) -> tuple[str, ...]:
    """The names of the built-in rules that apply to a format."""
    return tuple(name for name, rule in SCALE_RULES.items() if rule.suits(format))


def as_quantizer(quantizer: QuantizerLike) -> Quantizer:
    """Gives a format or its name the default settings."""
    return quantizer if isinstance(quantizer, Quantizer) else _default(as_format(quantizer))


_default = functools.cache(Quantizer)
