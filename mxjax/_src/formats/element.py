"""Scalar number formats: the elements of a block, and its scale."""

import dataclasses
import math
import reprlib
from typing import Any, Literal, get_args

import numpy as np
from jax import Array

from mxjax._src.choices import check_choice, name_of
from mxjax._src.xla.tables import count_below, look_up

Specials = Literal["none", "nan", "ieee", "fnuz"]


@dataclasses.dataclass(frozen=True, init=False)
class Element:
    """A small floating-point or fixed-point number format.

    Attributes:
        exponent_bits: Width of the exponent field.
        mantissa_bits: Width of the fraction field.
        bias: Exponent bias; `2**(exponent_bits - 1) - 1` unless given.
        specials: Which codes are not finite: `"none"`; `"nan"`, the largest magnitude (E4M3);
            `"ieee"`, the largest exponent (E5M2); or `"fnuz"`, the code of negative zero.
        signed: Whether there is a sign bit. Only scales go without.
        twos_complement: Whether negative values are stored as integers store them.

    Raises:
        ValueError: If a width or the bias is out of range, or no codes are left for `specials`.

    Examples:
        >>> import mxjax as mx
        >>> mx.Element(1, 2).max, mx.Element.integer(4).max
        (3.5, 1.75)
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials
    signed: bool
    twos_complement: bool

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        bias: int | None = None,
        specials: Specials = "none",
        signed: bool = True,
        twos_complement: bool = False,
    ) -> None:
        check_choice("specials", specials, get_args(Specials))
        widths = (exponent_bits, mantissa_bits, bias or 0)
        if not all(isinstance(n, int) for n in widths) or exponent_bits < 1 or mantissa_bits < 0:
            raise ValueError(
                "Element needs whole numbers, with exponent_bits >= 1 and mantissa_bits >= 0; got "
                f"{exponent_bits!r} and {mantissa_bits!r}. For integers use Element.integer(bits)."
            )
        if max(exponent_bits, mantissa_bits) > 32 or abs(bias or 0) > 256:
            raise ValueError(f"An element's widths go up to 32 and its bias to 256; got {widths}.")
        if not all(flag in (False, True) for flag in (signed, twos_complement)):
            raise ValueError("An element's signed and twos_complement must be True or False.")
        if twos_complement and specials != "none" or specials == "ieee" and not mantissa_bits:
            raise ValueError(f"This element has no codes to spare for specials={specials!r}.")
        bias = 2 ** (exponent_bits - 1) - 1 if bias is None else bias
        values = (exponent_bits, mantissa_bits, bias, specials, signed, twos_complement)
        for field, value in zip(dataclasses.fields(Element), values, strict=True):
            object.__setattr__(self, field.name, value)

    @classmethod
    def integer(cls, bits: int) -> Element:
        """Returns the symmetric integers of `bits` bits, over `2**(bits - 2)` as in MXINT8."""
        return cls(1, bits - 2, bias=1, twos_complement=True)

    @staticmethod
    def codebook(values: Any) -> Element:
        """Returns the element whose codes stand for these values, in rising order.

        Raises:
            ValueError: Unless there are 2 to 256 different finite values, of moderate size.

        Examples:
            >>> import mxjax as mx
            >>> mx.Element.codebook([-1, -0.4, 0, 0.3, 1]).bits
            3
        """
        return Codebook(values)

    @property
    def bits(self) -> int:
        """Width of a code."""
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def magnitude_mask(self) -> int:
        """The bits of a code below its sign."""
        return (1 << self.exponent_bits + self.mantissa_bits) - 1

    @property
    def max_code(self) -> int:
        """Code of the largest finite value."""
        reserved = {"nan": 1, "ieee": 1 << self.mantissa_bits}.get(self.specials, 0)
        return self.magnitude_mask - reserved

    @property
    def nan_code(self) -> int | None:
        """Code that a quantiser writes for NaN, if there is one."""
        return None if self.specials == "none" else self.magnitude_mask + (self.specials == "fnuz")

    @property
    def has_negative_zero(self) -> bool:
        """Whether zero keeps its sign."""
        return self.signed and not self.twos_complement and self.specials != "fnuz"

    @property
    def emin(self) -> int:
        """Exponent of the smallest normal value."""
        return 1 - self.bias

    @property
    def emax(self) -> int:
        """Exponent of the largest finite value."""
        return math.frexp(self.max)[1] - 1

    @property
    def max(self) -> float:
        """The largest finite value."""
        return self.value(self.max_code)

    def value(self, magnitude: int) -> float:
        """Returns what a finite code without its sign is worth."""
        binade = max((magnitude >> self.mantissa_bits) - 1, 0)
        steps = magnitude - (binade << self.mantissa_bits)
        return math.ldexp(steps, self.emin + binade - self.mantissa_bits)

    @property
    def name(self) -> str:
        """The usual name, such as `"e2m1"`; for other formats, the call that builds them."""
        return name_of(self, ELEMENTS | SCALES | WIDE) or repr(self)

    @property
    def grid(self) -> np.ndarray:
        """Every finite value, as float32 in rising order."""
        field, fraction = np.divmod(np.arange(self.max_code + 1), 1 << self.mantissa_bits)
        significand = (field > 0) + fraction / (1 << self.mantissa_bits)
        values = np.ldexp(significand, np.maximum(field, 1) - self.bias).astype(np.float32)
        return np.concatenate([-values[:0:-1], values]) if self.signed else values

    def neighbours(self, x: Array) -> tuple[Array, Array]:
        """Returns the ends of the `grid`'s interval that holds each of `x`, or is nearest to it.

        Examples:
            >>> import jax.numpy as jnp, mxjax as mx
            >>> print(*mx.Element(2, 1).neighbours(jnp.array([-0.7, 3.0, 9.0])))
            [-1.  3.  4.] [-0.5  4.   6. ]
        """
        grid = self.grid
        below = count_below(grid[1:-1], x)
        return look_up(grid[:-1], below), look_up(grid[1:], below)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Codebook(Element):
    """An element that is a table. Its `exponent_bits` are 0."""

    values: tuple[float, ...]

    def __init__(self, values: Any) -> None:
        table = np.unique(np.asarray(values, np.float32)) + np.float32(0)
        if (
            np.ndim(values) != 1
            or not 2 <= len(table) <= 256
            or not 2**-20 < abs(table).max() < 2**20
        ):
            raise ValueError(
                "A codebook needs a list of 2 to 256 different finite values, the largest in size "
                f"between 2^-20 and 2^20; got {reprlib.repr(values)}."
            )
        fields = 0, (len(table) - 1).bit_length() - 1, 0, "none", True, False, tuple(table.tolist())
        vars(self).update(zip((f.name for f in dataclasses.fields(self)), fields, strict=True))

    @property
    def max(self) -> float:
        """The largest magnitude."""
        return float(abs(self.grid).max())

    @property
    def grid(self) -> np.ndarray:
        return np.array(self.values, np.float32)

    def __repr__(self) -> str:
        return f"Element.codebook([{', '.join(map(str, self.grid))}])"


@dataclasses.dataclass(frozen=True, init=False)
class TensorFloat(Element):
    """TF32. Its code is a whole float32 word, of which the lowest bits are ignored."""

    ignored_bits: int

    def __init__(self) -> None:
        super().__init__(8, 10, specials="ieee")
        vars(self).update(ignored_bits=13)

    @property
    def bits(self) -> int:
        return 32

    @property
    def nan_code(self) -> int:
        return self.magnitude_mask << self.ignored_bits


def element_from_fields(fields: dict[str, Any]) -> Element:
    """Undoes `dataclasses.asdict`."""
    if "ignored_bits" in fields:
        return TF32
    return Codebook(fields["values"]) if "values" in fields else Element(**fields)


ELEMENTS = {
    "e4m3": Element(4, 3, specials="nan"),
    "e5m2": Element(5, 2, specials="ieee"),
    "e2m3": Element(2, 3),
    "e3m2": Element(3, 2),
    "e2m1": Element(2, 1),
    "int8": Element.integer(8),
    "e4m3fnuz": Element(4, 3, bias=8, specials="fnuz"),
    "e5m2fnuz": Element(5, 2, bias=16, specials="fnuz"),
    # QLoRA's quantiles of a normal distribution, to the four places that torchao has.
    "nf4": Codebook(
        [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0]  # noqa: RUF005
        + [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1]
    ),
}

# E8M0 alone has no zero: code 0 is 2^-127. It is therefore handled as an exponent, never decoded.
E8M0 = Element(8, 0, specials="nan", signed=False)
FLOAT32, BFLOAT16 = Element(8, 23, specials="ieee"), Element(8, 7, specials="ieee")
FLOAT16, TF32 = Element(5, 10, specials="ieee"), TensorFloat()

# Elements that need no scale, and take none.
WIDE = {"float16": FLOAT16, "bfloat16": BFLOAT16, "tf32": TF32}

# Those that matrix units take.
NARROW_SCALES = {
    "e8m0": E8M0,
    "e4m3": ELEMENTS["e4m3"],
    "e5m3": Element(5, 3, specials="nan", signed=False),
}
SCALES = NARROW_SCALES | {"float16": FLOAT16, "bfloat16": BFLOAT16, "float32": FLOAT32}

ML_DTYPES = {
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e2m3": "float6_e2m3fn",
    "e3m2": "float6_e3m2fn",
    "e2m1": "float4_e2m1fn",
    "int8": "int8",
    "e4m3fnuz": "float8_e4m3fnuz",
    "e5m2fnuz": "float8_e5m2fnuz",
    "e8m0": "float8_e8m0fnu",
    "e5m3": "float8_e5m3fnu",
    "tf32": "float32",
    **{name: name for name in ("float16", "bfloat16", "float32")},
}
