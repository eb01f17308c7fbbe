"""What quantising does to a tensor."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mxjax._table import Table, column
from mxjax.formats import codes, floats
from mxjax.ops.quantize import checked_floats, dequantize, quantize, scaled_magnitude
from mxjax.ops.quantizer import Quantizer, QuantizerLike, as_quantizer

PROBE_ROWS = 16
PROBE_SIZE = 4096  # Of the rows of a tensor, and of their length, that the matmul error looks at.


@dataclasses.dataclass(frozen=True)
class QuantizationError:
    """Sums over quantised values. Adding two of them pools their tensors."""

    values: float = 0
    nbytes: float = 0
    signal: float = 0
    noise: float = 0
    clipped_values: float = 0
    flushed_values: float = 0
    product_signal: float = 0
    product_noise: float = 0

    def __add__(self, other: "QuantizationError") -> "QuantizationError":
        return QuantizationError(*(x + vars(other)[name] for name, x in vars(self).items()))

    @property
    def bits_per_value(self) -> float:
        """Storage per value, scales included."""
        return ratio(8 * self.nbytes, self.values)

    @property
    def sqnr_db(self) -> float:
        """Energy of the values over that of their errors, in decibels; infinite if exact."""
        return 10 * math.log10(self.signal / self.noise) if self.noise else math.inf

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


@functools.cache
def activations(length: int) -> np.ndarray:
    """The seeded Gaussian rows that weights with rows of `length` are multiplied by."""
    return np.random.default_rng(length).standard_normal((PROBE_ROWS, length), np.float32)


def quantization_error(weights: ArrayLike, quantizer: QuantizerLike) -> QuantizationError:
    """What quantising does to a finite tensor whose last axis is the contracted one.

    Examples:
        >>> weights = np.random.default_rng(0).standard_normal((512, 512), np.float32)
        >>> round(quantization_error(weights, "mxfp4").sqnr_db, 1)
        18.8
    """
    w = checked_floats(weights)
    x = activations(min(w.shape[-1], PROBE_SIZE))
    return _error(w, x, as_quantizer(quantizer), -1, jax.random.key(0))


def value_error(x: ArrayLike, quantizer: Quantizer, axis: int, key: Array) -> QuantizationError:
    """`quantization_error` along any axis, without the matmul."""
    return _error(checked_floats(x), None, quantizer, axis, key)


def _error(*args: Any) -> QuantizationError:
    with floats.wide_types():
        return QuantizationError(*map(float, _sums(*args)))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sums(w: Array, x: Array | None, quantizer: Quantizer, axis: int, key: Array) -> list[Any]:
    def wide(x: Array) -> Array:  # No square overflows in float64, and no subnormal is flushed.
        return floats.signed_float64(floats.from_bits(codes.widen(x)))

    def product(x: Array, w: Array) -> Array:
        return wide(x) @ wide(w.reshape(-1, w.shape[-1])[:PROBE_SIZE, :PROBE_SIZE]).T

    keys = jax.random.split(key) if quantizer.stochastic else (None, None)
    packed = quantize(w, quantizer, axis, key=keys[0])
    decoded = dequantize(packed)
    # A computed tensor scale is rounded, which can put the maximum a hair beyond the limit.
    limit = quantizer.format.element.max * (1 + 2**-22 * quantizer.format.tensor_scale)
    sums = [
        w.size,
        packed.nbytes,
        jnp.square(wide(w)).sum(),
        jnp.square(wide(decoded) - wide(w)).sum(),
        (scaled_magnitude(w, quantizer, packed.axis) > limit).sum(),
        ((wide(decoded) == 0) & (wide(w) != 0)).sum(),
    ]
    if x is None:
        return sums
    exact, rounded = product(x, w), dequantize(quantize(x, quantizer, key=keys[1]))
    return [*sums, jnp.square(exact).sum(), jnp.square(product(rounded, decoded) - exact).sum()]


@dataclasses.dataclass(frozen=True)
class FormatError:
    """A row of `format_errors`, with the figures of `QuantizationError`."""

    quantizer: str = column("quantiser")
    bits_per_value: float = column("bits/value", ".2f")
    sqnr_db: float = column("SQNR (dB)", ".2f")
    clipped: float = column("clipped", ".2%")
    flushed: float = column("flushed to 0", ".2%")


def format_errors(x: ArrayLike, quantizers: Iterable[QuantizerLike]) -> Table[FormatError]:
    """What each quantiser does to a tensor, along its last axis."""
    chosen = map(as_quantizer, quantizers)
    errors = ((str(q), value_error(x, q, -1, jax.random.key(0))) for q in chosen)
    return Table(
        FormatError(n, e.bits_per_value, e.sqnr_db, e.clipped, e.flushed) for n, e in errors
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
    """Compares named roundings of `x`, whose last axis must have an even length."""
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
