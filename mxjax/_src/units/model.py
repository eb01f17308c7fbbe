"""The parameters that describe how a matrix unit adds up a dot product."""

import dataclasses
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from mxjax._src.choices import check_choice
from mxjax._src.formats import FORMATS, WIDE, Element, Format

Evidence = Literal["silicon", "published", "inferred"]
Cut = Literal["toward_zero", "down", "nearest_even"]
ResultFormat = Literal["float32", "float16"]

EXACT_BITS = 53  # Sums are whole numbers held in float64.
_LIMITS = {name: np.finfo(name) for name in get_args(ResultFormat)}
_DESCRIPTIVE = ("name", "evidence", "inputs", "paths", "modes")


class Input(NamedTuple):
    """An operand's format as an instruction sees it: without tiles or a tensor scale."""

    element: Element
    block: int | None = None
    scale: Element | None = None

    @classmethod
    def of(cls, format: Format) -> Input:
        return cls(format.element, format.block_size, format.scale)

    @property
    def format(self) -> Format:
        """For decoding its codes, which the length of a block does not change."""
        return Format(self.element, self.block or 1, self.scale or "e8m0")

    @property
    def wide(self) -> bool:
        """Whether it is bfloat16, float16 or TF32."""
        return self.element in WIDE.values()

    def fits(self, own: Input) -> bool:
        """Whether an instruction for `own` can take it, with each scale repeated if need be."""
        whole = (self.block or 1) % (own.block or 1) == 0
        return whole and (self.element, self.scale) == (own.element, own.scale)

    def __str__(self) -> str:
        if self.wide:
            return self.element.name
        if name := next((n for n, format in FORMATS.items() if Input.of(format) == self), None):
            return name
        scales = f"{self.scale.name} per {self.block}" if self.scale else "unscaled"
        return f"{self.element.name} ({scales})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """A matrix unit. `docs/hardware.md` walks through the algorithm that these fields steer.

    A width counts the fraction bits that survive below the exponent being aligned to.

    Attributes:
        name: What tables call it.
        evidence: `"silicon"` if it matches recorded hardware results, `"published"` if it matches a
            model that its authors validated, and otherwise `"inferred"`.
        modes: The parameters that the device itself can switch, so that the evidence covers them.
        inputs: The pairs of formats that it can multiply.
        products_per_step: How many products are added before the accumulator is rounded.
        products_per_group: How many products of a step are summed first.
        interleaved_groups: Whether products are dealt out to the groups in turn.
        group_exponent: Whether a group's exponent is its `"largest"` product's or its `"scales"`'.
        group_bits: Width of a product within its group; `None` sums groups exactly.
        group_rounding: How products are cut to that width.
        min_exponent: A floor under the exponent that groups are aligned to.
        sum_bits: Width of a group within the step's sum.
        sum_rounding: How groups are cut to that width.
        c_joins: Whether the accumulator's exponent counts `"early"`, when the groups are aligned,
            or `"late"`, once they have been summed.
        late_sum_bits: Width of that sum beside a late accumulator, rounding down.
        c_bits: Width of the accumulator.
        c_rounding: How the accumulator is cut to that width.
        c_dropped_beyond: The accumulator counts as zero if it is more binades down than this.
        normalized_bits: Width of the normalised total before its last rounding, rounding down.
        result_format: The accumulator's type, which sets its range and its subnormals.
        result_bits: Fraction bits of the result, if its format has that many.
        result_rounding: How the total is cut to that width.
        products_overflow: Whether a product of 2^128 or more counts as an infinity.
        fp16_ovfl: AMD's mode bit: after each step, NaN becomes +0 and infinities saturate.
        signed_scales: Whether bit 7 of an E4M3 scale is a sign; if not, it is ignored.
        nan_bits: The float32 pattern of a NaN result. A float16 takes its leading bits.
        operand_nan_bits: The pattern where an element or a scale is NaN, if that has its own.
        keeps_c_nan: Whether a NaN accumulator keeps its payload, until a step makes another NaN.
        paths: Other models, each of which takes over for the inputs that it lists.

    Raises:
        ValueError: If a parameter is unknown or out of range, or contradicts another.

    Examples:
        >>> from mxjax import hardware
        >>> adder = {"products_per_step": 8, "sum_bits": 20, "c_bits": 20}
        >>> print(hardware.Model(name="mine", inputs=hardware.hopper.inputs, **adder))
        mine (inferred)
    """

    name: str
    evidence: Evidence = dataclasses.field(default="inferred", init=False)
    modes: tuple[str, ...] = dataclasses.field(default=(), init=False, repr=False, compare=False)
    inputs: frozenset[tuple[Input, Input]] = dataclasses.field(repr=False)
    products_per_step: int
    products_per_group: int = 1
    interleaved_groups: bool = False
    group_exponent: Literal["largest", "scales"] = "largest"
    group_bits: int | None = None
    group_rounding: Cut = "toward_zero"
    min_exponent: int | None = None
    sum_bits: int
    sum_rounding: Cut = "toward_zero"
    c_joins: Literal["early", "late"] = "early"
    late_sum_bits: int | None = None
    c_bits: int
    c_rounding: Cut = "toward_zero"
    c_dropped_beyond: int | None = None
    normalized_bits: int | None = None
    result_format: ResultFormat = "float32"
    result_bits: int = 23
    result_rounding: Cut = "toward_zero"
    products_overflow: bool = False
    fp16_ovfl: bool = False
    signed_scales: bool = True
    nan_bits: int = 0x7FFFFFFF
    operand_nan_bits: int | None = None
    keeps_c_nan: bool = False
    paths: tuple[Model, ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        for stage in ("group", "sum", "c", "result"):
            check_choice(f"{stage}_rounding", getattr(self, f"{stage}_rounding"), get_args(Cut))
        check_choice("group_exponent", self.group_exponent, ("largest", "scales"))
        check_choice("c_joins", self.c_joins, ("early", "late"))
        check_choice("result_format", self.result_format, get_args(ResultFormat))
        for name in (field.name for field in dataclasses.fields(self) if field.type is bool):
            if getattr(self, name) not in (False, True):
                raise ValueError(f"{name} must be True or False; got {getattr(self, name)!r}.")
        sizes = [1 << n for n in range(8)]
        step, group = self.products_per_step, self.products_per_group
        if step not in sizes or group not in sizes or group > step:
            raise ValueError(
                f"products_per_step={step} and products_per_group={group} must be powers of two up "
                "to 128, and a group must fit in a step."
            )
        if (self.c_joins == "late") != (self.late_sum_bits is not None):
            raise ValueError("Give late_sum_bits with c_joins='late', and None with 'early'.")
        # A product is below 16 times its nominal power of two, and the accumulator adds a carry.
        widest = EXACT_BITS - 4 - step.bit_length()
        limits = dict.fromkeys(("group_bits", "sum_bits", "late_sum_bits", "c_bits"), (0, widest))
        limits |= {"result_bits": (1, 23), "normalized_bits": (1, EXACT_BITS - 1)}
        limits |= {"c_dropped_beyond": (0, 500), "min_exponent": (-500, 127)}
        for name, (low, high) in limits.items():
            value = getattr(self, name)
            optional = value is None and name not in ("sum_bits", "c_bits", "result_bits")
            if not (optional or isinstance(value, int) and low <= value <= high):
                raise ValueError(
                    f"{name} must be a whole number from {low} to {high}, or the sums would "
                    f"overflow; got {value!r}."
                )
        for name, bits in zip(("nan_bits", "operand_nan_bits"), self._nans, strict=True):
            if not (0 <= bits < 1 << 32 and (bits & self._stored & 0x7FFFFFFF) > 0x7F800000):
                raise ValueError(
                    f"{name}={bits:#x} is no {self.result_format} NaN, as 0xFFC00000 is."
                )
        for side in {side for pair in self.inputs for side in pair}:
            if side.scale if side.wide else side.element.emax > 16:
                raise ValueError(
                    "Elements of 2^17 and more would overflow a model's exponents, except for "
                    "bfloat16 and TF32. Those two and float16 take no scales."
                )

    def replace(self, **changes: Any) -> Model:
        """Returns a model with other parameters, in its paths too unless `paths` is given.

        Its evidence is `"inferred"`, unless only the device's own `modes` change. A path for 16-bit
        or TF32 operands that cannot take the changes is left out.

        Raises:
            ValueError: If the model, or any other path, cannot take the changes.

        Examples:
            >>> from mxjax import hardware
            >>> print(hardware.hopper, "|", hardware.hopper.replace(sum_bits=14))
            hopper (silicon) | hopper[sum_bits=14] (inferred)
            >>> print(hardware.gfx950.replace(fp16_ovfl=True))
            gfx950[fp16_ovfl=True] (silicon)
        """
        name = f"{self.name}[{', '.join(f'{key}={value}' for key, value in changes.items())}]"
        fields: dict[str, Any] = {"name": name} | changes
        model = dataclasses.replace(self, **fields)
        if "paths" not in changes:
            dropped = self.inputs - model.inputs
            paths = [_follow(path, changes, dropped) for path in self.paths]
            model = dataclasses.replace(model, paths=tuple(p for p in paths if p and p.inputs))
        only_modes = changes and changes.keys() <= set(self.modes)
        return attested(self.evidence, model, self.modes) if only_modes else model

    def can_multiply(self, a: Format, b: Format) -> bool:
        """Returns whether the unit has an instruction for these formats."""
        return find_unit(self, *seen_by_unit(Input.of(a), Input.of(b))) is not None

    def path(self, a: Format, b: Format) -> Model:
        """Returns the model that multiplies these formats.

        Raises:
            ValueError: If none does. The message lists what can be multiplied.
        """
        inputs = seen_by_unit(Input.of(a), Input.of(b))
        if (unit := find_unit(self, *inputs)) is None:
            raise ValueError(refusal(self, *inputs))
        return unit

    @property
    def units(self) -> tuple[Model, ...]:
        """Its paths and itself, in the order in which they are offered a pair of formats."""
        return (*self.paths, self)

    @property
    def parameters(self) -> dict[str, Any]:
        """The fields that steer the arithmetic."""
        return {key: value for key, value in vars(self).items() if key not in _DESCRIPTIVE}

    @property
    def result(self) -> np.finfo:
        """The limits of `result_format`."""
        return _LIMITS[self.result_format]

    @property
    def precision(self) -> int:
        """The fraction bits that a result really has."""
        return min(self.result_bits, self.result.nmant)

    @property
    def nans(self) -> tuple[int, int]:
        """The float32 patterns of NaN from an invalid operation, and of NaN from an operand."""
        return self._nans[0] & self._stored, self._nans[1] & self._stored

    @property
    def _nans(self) -> tuple[int, int]:
        own = self.operand_nan_bits
        return self.nan_bits, self.nan_bits if own is None else own

    @property
    def _stored(self) -> int:
        return -1 << 23 - self.result.nmant

    def __str__(self) -> str:
        return f"{self.name} ({self.evidence})"


def seen_by_unit(a: Input, b: Input) -> tuple[Input, Input]:
    """Beside a wide operand, a kernel decodes a quantised one to the same type."""
    if a.wide == b.wide:
        return a, b
    return (a, a) if a.wide else (b, b)


def find_unit(model: Model, a: Input, b: Input) -> Model | None:
    """The first unit with an instruction for these inputs, among those with the longest blocks."""
    found = [
        ((left.block or 0) + (right.block or 0), unit)
        for unit in model.units
        for left, right in unit.inputs
        if a.fits(left) and b.fits(right)
    ]
    return max(found, key=lambda pair: pair[0])[1] if found else None


def refusal(model: Model, a: Input, b: Input) -> str:
    """Says that a model has no instruction for these inputs, and lists what it has."""
    pairs = [pair for unit in model.units for pair in unit.inputs]
    partners = {second for first, second in pairs if a.fits(first)}
    known = sorted(partners or {first for first, _ in pairs}, key=lambda x: (x.wide, str(x)))
    return (
        f"{model} cannot multiply {a} by {b}. It multiplies "
        f"{f'{a} by: ' if partners else ''}{', '.join(map(str, known))}."
    )


def _follow(
    path: Model, changes: dict[str, Any], dropped: frozenset[tuple[Input, Input]]
) -> Model | None:
    """A path of a model that gets these changes and loses these inputs."""
    own = {key: value for key, value in changes.items() if key != "inputs"}
    if path.inputs & dropped:
        own |= {"name": changes.get("name", path.name), "inputs": path.inputs - dropped}
    try:
        return path.replace(**own) if own else path
    except ValueError as error:
        if all(a.wide for a, _ in path.inputs):
            return None
        raise ValueError(
            f"The changes do not fit the path {path.name}: {error} Change that parameter too, or "
            "give paths=, such as () for none."
        ) from None


def attested(evidence: Evidence, model: Model, modes: tuple[str, ...] = ()) -> Model:
    """Marks a new model as backed by evidence, which no copy with other parameters inherits."""
    vars(model).update(evidence=evidence, modes=modes)
    return model
