"""What quantising does to a tensor."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mxjax._src.formats import Format
from mxjax._src.formats.element import FLOAT32
from mxjax._src.matmul.operand import Operand
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.ops import checked_floats, quantize, scaled_values
from mxjax._src.quantize.quantizer import Quantizer, QuantizerLike
from mxjax._src.table import Table, column
from mxjax._src.training.custom import OwnQuantizer
from mxjax._src.training.recipe import as_side

PROBE_ROWS = 16
PROBE_SIZE = 4096  # Of the rows of a tensor, and of their length, that the matmul error looks at.
SUMMED_AT_ONCE = 1 << 16
SERIAL_PRODUCTS = 1 << 18  # Up to here, OpenBLAS multiplies on the calling thread.

AnyQuantizer = QuantizerLike | Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class QuantizationError:
    """Sums over quantised values. Adding two of them pools their tensors.

    A whole quantiser of a user's does not say what it clips, nor, if it gives floats, what it would
    store. Those figures are NaN.
    """

    values: float = 0
    nbytes: float = 0
    signal: float = 0
    noise: float = 0
    clipped_values: float = 0
    flushed_values: float = 0
    product_signal: float = 0
    product_noise: float = 0

    def __add__(self, other: QuantizationError) -> QuantizationError:
        return QuantizationError(*(x + vars(other)[name] for name, x in vars(self).items()))

    @property
    def bits_per_value(self) -> float:
        """Storage per value, scales included."""
        return ratio(8 * self.nbytes, self.values)

    @property
    def sqnr_db(self) -> float:
        """Energy of the values over that of their errors, in decibels; infinite if exact."""
        if not self.noise:
            return math.inf
        return 10 * math.log10(self.signal / self.noise) if self.signal else -math.inf

    @property
    def clipped(self) -> float:
        """The share of values that lay beyond the largest element, once scaled."""
        return ratio(self.clipped_values, self.values)

    @property
    def flushed(self) -> float:
        """The share of values that were not zero and became zero."""
        return ratio(self.flushed_values, self.values)

    @property
    def matmul_error(self) -> float:
        """Relative RMS error of a product with Gaussian activations, both sides quantised."""
        return math.sqrt(ratio(self.product_noise, self.product_signal))


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def known(figure: float) -> float | None:
    """A figure for a table, which leaves NaN blank."""
    return None if math.isnan(figure) else figure


def _checked(quantizer: AnyQuantizer) -> Quantizer | OwnQuantizer:
    if (side := as_side(quantizer)) is None:
        raise TypeError("None quantises nothing. Give a format, a Quantizer or a function.")
    return side


@functools.lru_cache(maxsize=32)
def activations(length: int) -> np.ndarray:
    """The seeded Gaussian rows that weights with rows of `length` are multiplied by."""
    return np.random.default_rng(length).standard_normal((PROBE_ROWS, length), np.float32)


def quantization_error(weights: ArrayLike, quantizer: AnyQuantizer) -> QuantizationError:
    """What quantising does to a finite tensor whose last axis is the contracted one.

    Returns:
        Sums, which give figures such as `sqnr_db`, and which `+` pools over tensors.

    Raises:
        TypeError, ValueError: If `quantize` would raise.

    Examples:
        >>> import numpy as np
        >>> from mxjax import analysis
        >>> weights = np.random.default_rng(0).standard_normal((16, 4096), np.float32)
        >>> round(analysis.quantization_error(weights, "mxfp4").sqnr_db)
        19
    """
    w, quantizer = checked_floats(weights), _checked(quantizer)
    first, second = jax.random.split(jax.random.key(0))
    error, decoded = _value_error(w, quantizer, first)
    x = activations(min(w.shape[-1], PROBE_SIZE))
    rounded = _round(x, quantizer, second)[0]
    corners = (
        np.asarray(t).reshape(-1, w.shape[-1])[:PROBE_SIZE, :PROBE_SIZE] for t in (w, decoded)
    )
    exact, approximate = map(float64, corners)
    return error + product_error(dots(float64(x), exact), dots(float64(rounded), approximate))


def _value_error(
    x: Array, quantizer: Quantizer | OwnQuantizer, key: Array
) -> tuple[QuantizationError, np.ndarray]:
    decoded, clipped, packed = _round(x, quantizer, key)
    flat = [np.asarray(t).ravel() for t in (x, decoded, clipped)]
    error = QuantizationError(
        nbytes=float(packed.nbytes) if isinstance(packed, MXArray) else math.nan,
        clipped_values=math.nan if isinstance(quantizer, OwnQuantizer) else 0,
    )
    for start in range(0, x.size, SUMMED_AT_ONCE):
        exact, approximate, beyond = (t[start : start + SUMMED_AT_ONCE] for t in flat)
        error += rounding_error(float64(exact), float64(approximate), beyond)
    return error, np.asarray(decoded)


@functools.partial(jax.jit, static_argnums=1)
def _round(
    x: Array, quantizer: Quantizer | OwnQuantizer, key: Array
) -> tuple[Array, Array, Array | MXArray]:
    """The decoded values, which of them were clipped, and their storage."""
    used = key if quantizer.stochastic else None
    if isinstance(quantizer, OwnQuantizer):
        stored, clipped = quantizer(x, -1, used), jnp.zeros(x.shape, bool)
    else:
        scaled = scaled_values(x, used, None, quantizer=quantizer, axis=-1)
        stored, clipped = quantize(x, quantizer, key=used), clips(scaled, quantizer.format)
    return Operand(stored).values(), clipped, stored


def clips(scaled: Array, format: Format) -> Array:
    """Which values, already over their scales, lie beyond either end of the elements."""
    # A computed float32 scale is rounded, which can put the maximum a hair beyond the limit.
    element, rounded = format.element, format.tensor_scale or format.scale == FLOAT32
    slack = element.max * 2**-22 * rounded
    low, high = element.grid[[0, -1]].tolist()
    return (scaled < low - slack) | (scaled > high + slack)


@np.errstate(invalid="ignore")
def float64(x: ArrayLike) -> np.ndarray:
    """`x` in float64, where no square of a float32 overflows or is flushed."""
    return np.asarray(x, np.float64)


@np.errstate(invalid="ignore")
def rounding_error(x: np.ndarray, decoded: np.ndarray, clipped: np.ndarray) -> QuantizationError:
    """The sums over float64 values and what they decode to, other than their storage."""
    return QuantizationError(
        values=float(x.size),
        signal=energy(x),
        noise=energy(decoded - x),
        clipped_values=float(np.count_nonzero(clipped)),
        flushed_values=float(np.count_nonzero((decoded == 0) & (x != 0))),
    )


@np.errstate(invalid="ignore")
def product_error(exact: np.ndarray, approximate: np.ndarray) -> QuantizationError:
    """The sums over a float64 product, and the same with both sides quantised."""
    noise = energy(approximate - exact)
    return QuantizationError(product_signal=energy(exact), product_noise=noise)


@np.errstate(invalid="ignore")
def dots(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """`x @ w.T` for a few rows `x`, in parts too small to wake BLAS's threads, which then spin."""
    step = max(SERIAL_PRODUCTS // max(x.size, 1), 1)
    return np.hstack([x @ w[i : i + step].T for i in range(0, max(len(w), 1), step)])


def energy(x: np.ndarray) -> float:
    """The sum of squares."""
    return float(np.einsum("i,i", x.ravel(), x.ravel()))  # BLAS would wake its threads for this.


@dataclasses.dataclass(frozen=True)
class FormatError:
    """A row of `format_errors`, with the figures of `QuantizationError`."""

    quantizer: str = column("quantiser")
    bits_per_value: float | None = column("bits/value", ".2f")
    sqnr_db: float = column("SQNR (dB)", ".2f")
    clipped: float | None = column("clipped", ".2%")
    flushed: float = column("flushed to 0", ".2%")


def format_errors(x: ArrayLike, quantizers: Iterable[AnyQuantizer]) -> Table[FormatError]:
    """What each quantiser does to a tensor, along its last axis.

    Returns:
        A row for each, with its `bits_per_value`, its `sqnr_db` and the shares `clipped` and
        `flushed`.

    Raises:
        TypeError, ValueError: If `quantize` would raise.

    Examples:
        >>> import numpy as np
        >>> from mxjax import analysis
        >>> [row] = analysis.format_errors(np.float32([7, 0.1, 2, 3]), ["mxfp4"])
        >>> row.clipped, row.flushed
        (0.25, 0.25)
    """
    chosen, (key, _) = map(_checked, quantizers), jax.random.split(jax.random.key(0))
    errors = ((str(q), _value_error(checked_floats(x), q, key)[0]) for q in chosen)
    return Table(
        FormatError(n, known(e.bits_per_value), e.sqnr_db, known(e.clipped), e.flushed)
        for n, e in errors
    )


@dataclasses.dataclass(frozen=True)
class RoundingNoise:
    """How rounding errors behave together.

    Attributes:
        name: The rounding's name.
        shrinkage: The least-squares share by which values are pulled towards zero: its bias.
        correlation: Between the errors in magnitude of values `2i` and `2i + 1` of a row.
        mixed_signs: The mean squared error of a row's sum, per value. That is a dot product whose
            terms have the tensor's signs.
        same_sign: The same for the sum of magnitudes, in which no errors cancel by sign.
    """

    name: str = column("rounding")
    shrinkage: float = column("shrinkage", "+.2%")
    correlation: float = column("neighbour correlation", "+.3f")
    mixed_signs: float = column("dot MSE, mixed signs", ".2e")
    same_sign: float = column("dot MSE, same sign", ".2e")


def rounding_noise(x: ArrayLike, rounded: Mapping[str, ArrayLike]) -> Table[RoundingNoise]:
    """Compares named roundings of `x`.

    Returns:
        A row for each, with its `shrinkage`, the `correlation` of neighbours' errors, and the error
        of a row's sum with `mixed_signs` and with the `same_sign`.

    Raises:
        ValueError: If the last axis has an odd length, or there are fewer than four values.

    Examples:
        >>> import numpy as np
        >>> from mxjax import analysis
        >>> x = np.float32([[1.5, -1.25], [2.5, 2.75]])
        >>> [row] = analysis.rounding_noise(x, {"cut": np.trunc(x)})
        >>> round(row.shrinkage, 2)
        0.25
    """
    exact = np.asarray(x, float)
    if exact.ndim == 0 or exact.shape[-1] % 2 or exact.size < 4:
        raise ValueError(f"x needs rows of whole pairs, and two pairs or more; got {exact.shape}.")

    def measure(name: str, y: np.ndarray) -> RoundingNoise:
        error, outward = y - exact, np.abs(y) - np.abs(exact)
        shrinkage = ratio(-float(np.vdot(error, exact)), float(np.vdot(exact, exact)))
        (first, shared), (_, second) = np.cov(outward.reshape(-1, 2).T)
        sums = (float(np.mean(e.sum(-1) ** 2)) / e.shape[-1] for e in (error, outward))
        return RoundingNoise(name, shrinkage, float(ratio(shared, (first * second) ** 0.5)), *sums)

    return Table(measure(name, np.asarray(y, float)) for name, y in rounded.items())
