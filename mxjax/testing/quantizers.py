"""The verdict on a quantising kernel."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.libraries import ROWS
from mxjax._src.quantize.ops import checked_floats, quantize
from mxjax._src.quantize.quantizer import Quantizer, QuantizerLike, as_quantizer, scale_rules
from mxjax._src.quantize.rules import SCALE_RULES
from mxjax._src.quantize.rules.like import Like
from mxjax.testing import mistakes
from mxjax.testing.problem import Decoded
from mxjax.testing.verdict import UNKNOWN, Verdict, error_map

FIXED_ROUNDINGS = ["nearest_even", "nearest_away", "nearest_toward_zero", "truncate"]


def matching_quantizers(got: MXArray, x: ArrayLike) -> list[Quantizer]:
    """Returns the known quantisers that turn `x` into `got`: built-in rules, and libraries.

    If none computes `got`'s tensor scale from `x`, that is taken as given.

    Raises:
        TypeError, ValueError: If `got` is no `MXArray` of `x`'s shape.

    Examples:
        >>> import numpy as np, mxjax as mx
        >>> from mxjax import testing
        >>> x = np.float32([1.999, 0.7])
        >>> got = mx.quantize(x, mx.Quantizer("mxint8", "floor", "truncate"))
        >>> testing.matching_quantizers(got, x)[0]
        Quantizer('mxint8', rounding='truncate')
    """
    x = _checked_input(got, x)
    return [quantizer for quantizer, result in _near(got, x) if _same(got, result)]


def assert_quantized(got: MXArray, x: ArrayLike, quantizer: QuantizerLike, **options: Any) -> None:
    """Passes if `got` has the bits of `quantize`. The arguments are those of `explain_quantized`.

    Raises:
        AssertionError: With the likely cause, or else with a map of the errors.

    Examples:
        >>> import numpy as np, mxjax as mx
        >>> from mxjax import testing
        >>> x = np.float32([0.25, 1.25, 2.5, 7.5])
        >>> testing.assert_quantized(mx.quantize(x, "mxfp4"), x, "mxfp4")
    """
    __tracebackhide__ = True
    explain_quantized(got, x, quantizer, **options).require()


def explain_quantized(
    got: MXArray, x: ArrayLike, quantizer: QuantizerLike, **options: Any
) -> Verdict:
    """Whether `got` has the bits of `quantize`, and if not, whose it has or what went wrong.

    Args:
        got: The kernel's result, as from `MXArray.from_packed`. Its axis is the one used.
        x: The kernel's input, in the type that it read.
        quantizer: What the kernel is meant to do.
        **options: For `quantize`, such as `seeds` or `tensor_scale`.

    Returns:
        A verdict, whose `cause` is `None` if `got` is right.

    Raises:
        TypeError, ValueError: If `got` is no `MXArray` of `x`'s shape and the quantiser's format.

    Examples:
        >>> import numpy as np, mxjax as mx
        >>> from mxjax import testing
        >>> x = np.float32([0.25, 1.25, 2.5, 7.5])
        >>> got = mx.MXArray.from_packed(np.uint8([0x02, 0x47]), np.uint8([127]), "mxfp4")
        >>> testing.explain_quantized(got, x, "mxfp4")
        Verdict(cause='swapped nibbles')
    """
    x, quantizer = _checked_input(got, x), as_quantizer(quantizer)
    if got.format != quantizer.stored_format:
        raise ValueError(f"got is {got.format.name}, but {quantizer!r} gives another format.")
    expected = quantize(x, quantizer, got.axis, **options)
    found, right = (Decoded.of(q, q.axis) for q in (got, expected))
    if _same(got, expected):
        return Verdict(None, np.zeros(x.shape, bool), f"All bits are those of {quantizer!r}.")
    wrong = np.asarray(got.codes) != np.asarray(expected.codes)
    summary = f"{wrong.sum()} of {wrong.size} elements"
    if found.scales is not None:
        scales = _differ(found.scales, right.scales)
        summary += f" and {scales.sum()} of {scales.size} block scales"
        spread = np.moveaxis(found.spread(scales), -1, got.axis)
        wrong |= spread.reshape(wrong.shape) > 0
    summary += f" differ from those of {quantizer!r}."
    if _differ(got.tensor_scale, expected.tensor_scale).any():
        summary += f" The tensor scale is {got.tensor_scale!s}, and not {expected.tensor_scale!s}."
    with np.errstate(all="ignore"):
        cause, detail = next(_causes(got, expected, x), (UNKNOWN, ""))
    if cause != UNKNOWN:
        return Verdict(cause, wrong, f"{summary}\nLikely cause: {cause}. {detail}".rstrip())
    lines = [
        summary,
        "No known quantiser or mistake fits.",
        error_map(wrong) if wrong.any() else "",
    ]
    return Verdict(cause, wrong, "\n".join(lines).rstrip())


def _checked_input(got: MXArray, x: ArrayLike) -> Array:
    if not isinstance(got, MXArray):
        raise TypeError(
            f"got must be an MXArray; got {type(got).__name__}. Use MXArray.from_packed."
        )
    if (x := checked_floats(x)).shape != got.shape:
        raise ValueError(f"got has shape {got.shape}, but x has {x.shape}.")
    return x


def _causes(got: MXArray, expected: MXArray, x: Array) -> Iterator[tuple[str, str]]:
    """The cheapest to find come first."""
    found, right = (Decoded.of(q, q.axis) for q in (got, expected))
    if _alike(found, right):
        yield "the sign of zero", "All values are equal."
    for cause, detail, mistaken in mistakes.in_operand(right):
        if _alike(found, mistaken):
            yield cause, detail
    near = _near(got, x)
    if same := [quantizer for quantizer, result in near if _same(got, result)]:
        others = ", ".join(map(repr, same[1:]))
        yield f"the arithmetic of {same[0]!r}", others and f"These give its bits too: {others}."
    for quantizer, result in near:
        if _alike(found, Decoded.of(result, got.axis)):
            yield f"the arithmetic of {quantizer!r}, but for the sign of zero", ""
    for quantizer, result in near:
        if quantizer.rounding == "truncate" and _within_a_step(found, Decoded.of(result, got.axis)):
            yield (
                "a stochastic or unknown rounding",
                f"The scales are those of scale_rule={quantizer.scale_rule!r}, and each element "
                "is one of the two next to its value.",
            )


def _near(got: MXArray, x: Array) -> list[tuple[Quantizer, MXArray]]:
    """The known quantisers that give `got`'s scales, and their results, under several roundings.

    Each one tried is compiled, so those that are less likely wait until the others have failed.
    """
    known, scale = list(_known(got, x.dtype)), got.tensor_scale
    found = _with_its_scales(got, x, known)
    if not found and scale is not None and scale.size == 1 and 0 < scale.item() < np.inf:
        given = (dataclasses.replace(q, tensor_scale=scale.item(), per_row=False) for q in known)
        found = _with_its_scales(got, x, given)
    near: list[tuple[Quantizer, MXArray]] = []
    for quantizer, result in found:
        near.append((quantizer, result))
        roundings = FIXED_ROUNDINGS
        if isinstance(quantizer.rule, Like):  # Releases differ only in their ties.
            roundings = [] if any(_same(got, q) for _, q in found) else roundings[:2]
        for rounding in (name for name in roundings if name != quantizer.rounding):
            if not _same(got, near[-1][1]):
                other = dataclasses.replace(quantizer, rounding=rounding)
                near.append((other, quantize(x, other, got.axis)))
    return near


def _with_its_scales(
    got: MXArray, x: Array, quantizers: Iterable[Quantizer]
) -> list[tuple[Quantizer, MXArray]]:
    results = ((quantizer, quantize(x, quantizer, got.axis)) for quantizer in quantizers)
    return [(quantizer, result) for quantizer, result in results if _same_scales(got, result)]


def _known(got: MXArray, dtype: Any) -> Iterator[Quantizer]:
    """The built-in rules that need no key, and then the libraries."""
    format, scale = got.format, got.tensor_scale
    if format.power_of_two and format.tensor_scale:  # It undoes a prescale, which could be any.
        return
    per_row = scale is not None and scale.ndim == got.ndim and not format.tiled
    for name in scale_rules(format):
        if not (rule := SCALE_RULES[name]).stochastic:
            yield Quantizer(format, name, per_row=per_row and rule.adaptive)
    for row in ROWS:
        followed = not (row.in_source_type and dtype == np.float16)
        if row.suits(format) and followed and Like(row.library, row.rule).suits(format):
            yield Quantizer.like(row.library, format, row.rule, per_row=per_row)


def _differ(x: Any, y: Any) -> np.ndarray:
    """Which entries differ. NaN equals NaN."""
    x, y = (np.zeros(()) if part is None else np.asarray(part) for part in (x, y))
    return (x != y) & ((x == x) | (y == y))


def _same_scales(x: MXArray, y: MXArray) -> bool:
    return not (_differ(x.scales, y.scales).any() or _differ(x.tensor_scale, y.tensor_scale).any())


def _same(x: MXArray, y: MXArray) -> bool:
    return _same_scales(x, y) and np.array_equal(x.data, y.data)


def _alike(x: Decoded, y: Decoded) -> bool:
    """Whether the parts have equal values, with tensor scales as float32."""
    if _differ(x.scales, y.scales).any() or _differ(x.elements, y.elements).any():
        return False
    first, second = (1.0 if side.tensor_scale is None else side.tensor_scale for side in (x, y))
    return not _differ(np.float32(first), np.float32(second)).any()


def _within_a_step(found: Decoded, truncated: Decoded) -> bool:
    grid = found.format.element.grid
    steps = np.searchsorted(grid, found.elements) - np.searchsorted(grid, truncated.elements)
    outwards = np.where(np.signbit(truncated.elements), -steps, steps)
    return bool(np.isin(np.where(truncated.elements == 0, abs(steps), outwards), (0, 1)).all())
