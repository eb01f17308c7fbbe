"""The arithmetic of other libraries' quantisers, a row for each. `docs/migrating.md` cites them.

In the formulas, `top` is the tensor's largest magnitude and `a` a block's; `t` is the library's
own number for the tensor, or 1; `b` is the block scale as stored; and `e` is the element format.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from mxjax._src.formats import Element, Format
from mxjax._src.formats.floats import MIN_NORMAL
from mxjax._src.formats.rounding import Mode
from mxjax._src.quantize.single import Single

LARGEST = float(np.finfo(np.float32).max)
LEAST_SCALE = 2.0**-127
UPWARDS = MIN_NORMAL - 1  # Added to a float32's bits, any fraction carries into the exponent.


@dataclasses.dataclass(frozen=True)
class Row:
    """How one library quantises one kind of format.

    Attributes:
        elements: The elements' names.
        scale: The block scale's name.
        block: Maps `(a, t, e)` to the block scale, which is then rounded to its type, saturating.
        divisor: Maps `(b, t)` to what each value is divided by.
        factor: In its place, what each value is multiplied by.
        finish: Maps each result and `e` to what is rounded. Libraries differ in the sign of zero.
        tensor: Maps `top` to `t`, in formats with a tensor scale.
        inverse: Whether `t` is a "global scale", the reciprocal of our tensor scale.
        rule: The name of this choice of scales, where the library has several.
        in_source_type: Whether some steps are rounded to the input's type.
        flushes: Whether subnormal inputs count as zero.
    """

    library: str
    elements: str
    scale: str
    block: Callable[[Single, Single, Element], Single]
    divisor: Callable[[Single, Single], Single] = lambda b, t: b
    factor: Callable[[Single, Single], Single] | None = None
    finish: Callable[[Single, Element], Single] = lambda v, e: v
    tensor: Callable[[Single], Single] | None = None
    inverse: bool = False
    rounding: Mode = "nearest_even"
    rule: str | None = None
    in_source_type: bool = False
    flushes: bool = False

    def suits(self, format: Format) -> bool:
        """Whether it is for this format's elements and scales, in blocks of any shape."""
        element = format.element.name in self.elements.split()
        return element and format.scale is not None and format.scale.name == self.scale


def _halfway(e: Element) -> int:
    """Added to a float32's bits, this carries if rounding to the elements' precision would."""
    return MIN_NORMAL >> e.mantissa_bits + 1


def _log_rounded_up(a: Single, t: Single, e: Element) -> Single:
    return (a / e.max).log2().exp2(jnp.ceil)


def _positive_zero(v: Single, e: Element) -> Single:
    """The sign comes from a comparison with zero, so only a rounded value gives -0."""
    return v.swap(0, 0.0)


def _torchao(rule: str, carry: Callable[[Element], int]) -> Row:
    return Row(
        "torchao", _MX, "e8m0",
        block=lambda a, t, e: a.exponent(carry(e)) / 2**e.emax,
        divisor=lambda b, t: b.clip(2.0**-126),
        rule=rule,
    )  # fmt: skip


def _triton(rule: str, block: Callable[[Single, Single, Element], Single]) -> Row:
    def factor(b: Single, t: Single) -> Single:
        return (1 / b).where(b.value == LEAST_SCALE, 0)

    return Row("triton", "e4m3 e5m2 e2m1", "e8m0", block, factor=factor, rule=rule)


def _deepgemm(scale: str, rounded: Callable[[Single], Single]) -> Row:
    def finish(v: Single, e: Element) -> Single:
        return v.where(abs(v.value) <= 0.25, 0.0) if e.bits == 4 else v

    return Row(
        "deepgemm", "e4m3 e2m1", scale,
        block=lambda a, t, e: rounded(a.clip(1e-4) / e.max),
        factor=lambda b, t: 1 / b,
        finish=finish,
    )  # fmt: skip


def _compressed_nvfp4(a: Single, t: Single, e: Element) -> Single:
    scale = t * (a / 6).narrow()
    return scale.where(scale.value <= 2**-10, 0.125)  # These would round to zero.


def _compressed_mx(a: Single, t: Single, e: Element) -> Single:
    # Even for FP8, it carries where FP4 would. An overflow becomes code 255.
    power = a.masked(_halfway(e) if e.bits == 6 else MIN_NORMAL >> 2)
    return power.swap(np.inf, np.nan) / 2**e.emax


def _microxcaling_scale(a: Single, t: Single, e: Element) -> Single:
    power = a.swap(0, 2.0**-126).log2().narrow().exp2(jnp.floor)
    return (power / 2**e.emax).swap(np.inf, np.nan)


def _microxcaling_finish(v: Single, e: Element) -> Single:
    """It adds half a step in the input's type, which takes the value just below that half up."""
    v, half = v.narrow().swap(0, 0.0), e.value(1) / 2
    carried = (abs(v.value) < half) & ((abs(v) + half).narrow().value == 2 * half)
    return v.where(carried, v * 1.5)


def _qwix_scale(a: Single, e: Element) -> Single:
    scale = (a * (1 / e.max)).narrow()
    return scale.where(scale.value < 2.0**-63, 1)


def _qwix_mx(a: Single, t: Single, e: Element) -> Single:
    margin = a.constant(12 / 7 if e.bits == 4 else 56 / 29)
    return (_qwix_scale(a, e) * margin).to(jnp.bfloat16).masked()


_MX = "e4m3 e5m2 e2m3 e3m2 e2m1"

# fmt: off
ROWS = (
    _torchao("floor", lambda e: 0),
    _torchao("ceil", lambda e: UPWARDS),
    _torchao("even", _halfway),
    Row("torchao", _MX, "e8m0", _log_rounded_up,
        factor=lambda b, t: 1 / b.swap(LEAST_SCALE, 1),
        rule="rceil"),
    Row("torchao", "e2m1", "e4m3",
        tensor=lambda top: top / 2688,
        block=lambda a, t, e: (a / 6 / t).clip(2**-6),
        factor=lambda b, t: 1 / t / b),
    Row("transformer-engine", "e2m1", "e4m3",
        tensor=lambda top: (2688 / top).clip(high=LARGEST).swap(0, 1), inverse=True,
        block=lambda a, t, e: a * (t * (1 / 6)),
        factor=lambda b, t: (1 / (b * (1 / t))).clip(high=LARGEST),
        finish=_positive_zero),
    Row("vllm", "e2m1", "e4m3",
        tensor=lambda top: 1 / top * 2688, inverse=True,
        block=lambda a, t, e: t * (a * (1 / 6)),
        factor=lambda b, t: 1 / (b * (1 / t.swap(0, 1e8))).swap(0, 1e8),
        finish=_positive_zero),
    Row("compressed-tensors", "e2m1", "e4m3", _compressed_nvfp4,
        tensor=lambda top: ((1 / top.clip(2.0**-126)).narrow() * 2688).narrow().swap(np.inf, 1),
        inverse=True,
        divisor=lambda b, t: b / t,
        finish=_positive_zero,
        in_source_type=True),
    Row("compressed-tensors", "e4m3 e2m3 e2m1", "e8m0", _compressed_mx,
        finish=lambda v, e: v.narrow().swap(0, 0.0),
        in_source_type=True),
    Row("modelopt", "e2m1", "e4m3",
        tensor=lambda top: top / 2688,
        block=lambda a, t, e: (a / (t * 6)).swap(0, 1).clip(2**-9),
        divisor=lambda b, t: b * t,
        finish=_positive_zero),
    Row("modelopt", "e2m1", "e8m0", _log_rounded_up,
        finish=lambda v, e: v.swap(0, -0.0),
        rounding="nearest_toward_zero"),
    Row("modelopt", "e4m3", "e8m0", _log_rounded_up),
    Row("aiter", "e2m1", "e8m0", lambda a, t, e: a.masked(_halfway(e)) / 4),
    _triton("rceil", lambda a, t, e: (a / e.max).masked(UPWARDS)),
    _triton("floor", lambda a, t, e: (a / 2**e.emax).masked()),
    _deepgemm("float32", lambda scale: scale),
    _deepgemm("e8m0", lambda scale: scale.exponent(UPWARDS)),
    Row("microxcaling", f"{_MX} int8", "e8m0", _microxcaling_scale,
        finish=_microxcaling_finish,
        rounding="nearest_away",
        in_source_type=True),
    Row("qwix", "e4m3 e2m1", "e8m0", _qwix_mx, in_source_type=True, flushes=True),
    Row("qwix", "e2m1", "e4m3",
        block=lambda a, t, e: _qwix_scale(a, e),
        finish=lambda v, e: v.narrow().where(jnp.isnan(v.value), -0.0),
        in_source_type=True, flushes=True),
)
# fmt: on

LIBRARIES = tuple(dict.fromkeys(row.library for row in ROWS))
