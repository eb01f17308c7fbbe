"""What a matrix unit does to a matmul, and to a single dot product."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mxjax._src.formats import Format
from mxjax._src.matmul import units
from mxjax._src.matmul.operand import Operand
from mxjax._src.matmul.ops import checked_operands, scaled_matmul
from mxjax._src.measures.tensors import ratio
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.ops import quantize
from mxjax._src.quantize.quantizer import QuantizerLike
from mxjax._src.table import Table, column
from mxjax._src.units.accumulate import stages
from mxjax._src.units.devices import Device, as_device, as_model
from mxjax._src.units.matrices import Matrices
from mxjax._src.units.model import Model
from mxjax._src.xla.primitive import wide_types

LONGEST_DOT = 256
FEW_PRODUCTS = 1 << 23  # Up to here, optimising a matmul takes longer than running it.

_unoptimised_matmul = jax.jit(
    scaled_matmul,
    static_argnames="hardware",
    compiler_options={"xla_backend_optimization_level": 0},
)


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

    device: str = column("device")
    evidence: str = column("evidence")
    format: str = column("format")
    differing: float = column("differ", ".1%")
    median_ulps: float = column("median ULPs", ".0f")
    p99_ulps: float = column("99% ULPs", ".0f")
    bias: float = column("bias", ".1e")
    shrinkage: float = column("shrinkage", ".1e")
    relative_to_quantization: float = column("error / quantising", ".1e")


def hardware_errors(
    x: ArrayLike, w: ArrayLike, quantizer: QuantizerLike, models: Sequence[Device | str]
) -> Table[HardwareError]:
    """Compares each model with ideal arithmetic on `x @ w`, with both matrices quantised.

    Returns:
        A row for each, with the share of outputs `differing`, and their errors in ULPs and beside
        those of quantising.

    Raises:
        TypeError, ValueError: If `quantize` or `scaled_matmul` would raise, as for a device that
            does not multiply this format.

    Examples:
        >>> import numpy as np
        >>> from mxjax import analysis
        >>> x, w = np.float32([[16, -1.625]]), np.float32([[8], [0.3125]])
        >>> analysis.hardware_errors(x, w, "mxfp8", ["gfx950"])[0].median_ulps
        1024.0
    """
    a, b = quantize(x, quantizer), quantize(w, quantizer, axis=-2)
    few = a.size * b.shape[-1] <= FEW_PRODUCTS
    product = _unoptimised_matmul if few else scaled_matmul
    rounded = np.asarray(product(a, b, hardware="ideal"))
    exact = np.asarray(x, float) @ np.asarray(w, float)
    return Table(
        hardware_error(model, a.format, np.asarray(product(a, b, hardware=model)), rounded, exact)
        for model in (as_device(model, "hardware_errors") for model in models)
    )


def hardware_error(
    model: Device, format: Format, found: np.ndarray, rounded: np.ndarray, exact: np.ndarray
) -> HardwareError:
    """From a product by `model`, the same in ideal arithmetic, and the unquantised one."""
    ideal, ulp = rounded.astype(float), np.spacing(np.abs(rounded))
    error, size = found.astype(float) - ideal, _rms(ideal)
    median, p99 = np.percentile(np.abs(error) / ulp, [50, 99]).tolist()
    return HardwareError(
        model.name,
        model.evidence,
        format.name,
        float(np.mean(error != 0)),
        median,
        p99,
        ratio(float(error.mean()), size),
        ratio(0 - float(np.mean(error * ideal)), size**2),
        ratio(_rms(error), _rms(ideal - exact)),
    )


def _rms(x: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(x)))


@dataclasses.dataclass(frozen=True)
class Stage:
    """A number that a matrix unit cuts on its way through a dot product."""

    device: str = column("device")
    step: int = column("step", "d")
    term: str = column("term")
    exact: float = column("exact", ".17g")
    kept: float = column("kept", ".17g")


def dot_stages(
    a: MXArray | ArrayLike,
    b: MXArray | ArrayLike,
    c: ArrayLike | None = None,
    *,
    hardware: Model | str,
) -> Table[Stage]:
    """Follows `scaled_matmul` of one row and one column through the unit, up to any tensor scale.

    Returns:
        A row for each term but zeros, `exact` and as it is `kept`. The last one holds the result.

    Raises:
        ValueError: Unless the operands are one row and one column of up to 256 finite values, which
            the device multiplies.

    Examples:
        >>> import numpy as np, mxjax as mx
        >>> from mxjax import analysis
        >>> a = mx.quantize(np.float32([[16, -1.625]]), "mxfp8")
        >>> b = mx.quantize(np.float32([[8], [0.3125]]), "mxfp8", axis=0)
        >>> [(s.exact, s.kept) for s in analysis.dot_stages(a, b, hardware="gfx950")][1]
        (-0.5078125, -0.5)
    """
    left, right, c = checked_operands(a, b, c)
    model, length = as_model(hardware, "dot_stages"), left.shape[-1]
    route = units.route_for(model, left, right)
    x, y = left.values(), right.values()
    finite = all(np.isfinite(np.asarray(t)).all() for t in (x, y, 0 if c is None else c))
    if (x.size, y.size) != (length, length) or not 0 < length <= LONGEST_DOT or not finite:
        raise ValueError(
            f"dot_stages follows one row and one column of 1 to {LONGEST_DOT} finite values; got "
            f"shapes {x.shape} and {y.shape}. Take a slice."
        )
    labels: list[tuple[int, str]] = []

    def run(a: Operand, b: Operand, c: Array | None) -> Array:
        pairs = []

        def follow(a: Matrices, b: Matrices, c: Array) -> Array:
            for step, term, exact, kept in stages(a, b, c, route.unit):
                labels.extend((step, name) for name in term)
                pairs.append(jnp.stack([exact.ravel(), kept.ravel()], -1))
            return c

        units.run(follow, a, b, c, route)
        return jnp.concatenate(pairs)

    with wide_types():
        found = np.asarray(jax.jit(run)(left, right, c)).tolist()
    rows = (Stage(str(model), *label, *pair) for label, pair in zip(labels, found, strict=True))
    return Table(row for row in rows if row.exact or row.term == "total")
