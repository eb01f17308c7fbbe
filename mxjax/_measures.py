"""Measures of what quantising, and what a matrix unit, does to real tensors."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mxjax._hardware.model import Model
from mxjax.formats import codes, floats
from mxjax.ops.matmul import scaled_matmul
from mxjax.ops.primitive import CPU_OPTIONS
from mxjax.ops.quantize import checked_floats, dequantize, quantize, scaled_magnitude
from mxjax.ops.quantizer import Quantizer, QuantizerLike, as_quantizer

PROBE_ROWS = 16
PROBE_SIZE = 4096  # Of the rows of a tensor, and of their length, that the matmul error looks at.
FEW_PRODUCTS = 1 << 23  # Up to here, optimising a matmul takes longer than running it.
UNOPTIMISED = {"xla_backend_optimization_level": 0}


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
class HardwareError:
    """How a device's results differ from the ideal ones for the same quantised operands.

    Attributes:
        device: The model's name.
        evidence: The model's evidence.
        format: The format of both operands.
        differing: The share of outputs with other bits.
        median_ulps: The median error, in units in the last place of the ideal result.
        p99_ulps: The 99th percentile of the same.
        bias: The mean error over the RMS result.
        shrinkage: The least-squares share by which results are pulled towards zero.
        relative_to_quantization: The RMS error over the RMS error of quantising the operands.
    """

    device: str
    evidence: str
    format: str
    differing: float
    median_ulps: float
    p99_ulps: float
    bias: float
    shrinkage: float
    relative_to_quantization: float


def hardware_errors(
    x: ArrayLike, w: ArrayLike, quantizer: QuantizerLike, models: Sequence[Model]
) -> list[HardwareError]:
    """Compares each model with ideal arithmetic on `x @ w`, with both matrices quantised."""
    a, b = quantize(x, quantizer), quantize(w, quantizer, axis=-2)
    options = UNOPTIMISED if a.size * b.shape[-1] <= FEW_PRODUCTS else CPU_OPTIONS

    def product(hardware: Model | str) -> Array:
        multiply = functools.partial(scaled_matmul, hardware=hardware)
        return jax.jit(multiply, compiler_options=options)(a, b)

    rounded = np.asarray(product("ideal"))
    ideal, ulp = rounded.astype(float), np.spacing(np.abs(rounded))
    size = _rms(ideal)
    quantization = _rms(ideal - np.asarray(x, float) @ np.asarray(w, float))

    def compare(model: Model) -> HardwareError:
        error = np.asarray(product(model), float) - ideal
        median, p99 = np.percentile(np.abs(error) / ulp, [50, 99]).tolist()
        return HardwareError(
            model.name,
            model.evidence,
            a.format.name,
            float(np.mean(error != 0)),
            median,
            p99,
            ratio(float(error.mean()), size),
            ratio(0 - float(np.mean(error * ideal)), size**2),
            ratio(_rms(error), quantization),
        )

    return [compare(model) for model in models]


def _rms(x: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(x)))
