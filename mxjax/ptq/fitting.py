"""From the moments of a layer's inputs to its quantised weights."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.xla.fusion import materialize
from mxjax.ptq import sweep
from mxjax.ptq.moments import Moments, outermost_jit

RETRIES = 3


@dataclasses.dataclass(frozen=True)
class Settings:
    """How weights are fitted. The defaults measured best.

    Attributes:
        correction: The share of earlier layers' errors that a layer repairs, from 0 to 1.
        damping: Added to the Hessian's diagonal, as a share of that diagonal's mean.
        shrinkage: Each entry of the diagonal also grows by this share, times inputs over tokens.
            So a layer that saw few tokens relies less on how their features went together.

    Raises:
        ValueError: If one is out of range.

    Examples:
        >>> from mxjax import ptq
        >>> ptq.Settings(correction=0)  # Plain GPTQ, with a search for the scales.
        Settings(correction=0, damping=0.03, shrinkage=0.7)
    """

    correction: float = 0.5
    damping: float = 0.03
    shrinkage: float = 0.7

    def __post_init__(self) -> None:
        finite = 0 < self.damping < np.inf and 0 <= self.shrinkage < np.inf
        if not (finite and 0 <= self.correction <= 1):
            raise ValueError(
                "correction must be from 0 to 1, damping positive and shrinkage not negative; got "
                f"{self}."
            )


class Fitted(NamedTuple):
    """Quantised weights `[in, out]`, the tokens behind them, and anything unusual about those."""

    weights: MXArray
    tokens: int
    note: str | None


def check_fittable(quantizer: Quantizer) -> None:
    """Raises unless each weight's rounding depends on its value and its scale alone."""
    if quantizer.stochastic or quantizer.rule.refines:
        raise ValueError(
            f"Calibration chooses each rounding itself, so it cannot apply {quantizer!r}. Use a "
            "quantiser that takes no key and does not refine its scales."
        )


def fit(
    name: str,
    weights: Array,
    moments: Moments,
    quantizer: Quantizer,
    settings: Settings,
    *,
    of_outputs: bool = False,
    tensor_scale: Array | None = None,
) -> Fitted:
    """Quantises weights `[in, out]`. Whatever the moments hold, the result is finite.

    Args:
        name: What an error calls the layer.
        weights: The original ones.
        moments: Of the layer's inputs.
        quantizer: For the weights.
        settings: How.
        of_outputs: Whether the moments' `Y` holds outputs, and not inputs.
        tensor_scale: One that is fixed already, because other weights share it.
    """
    tokens, dropped = int(moments.tokens), int(moments.dropped)
    note = f"{dropped} tokens were not finite, and were left out" if dropped else None
    hessian, drift, scale = _problem(weights, moments, tensor_scale, quantizer, of_outputs)
    solve = functools.partial(_solve, quantizer, weights, scale)
    shrinkage = settings.shrinkage * len(weights) / max(tokens, 1)
    for attempt in range(RETRIES if tokens else 0):
        damping = settings.damping * 10.0**attempt
        result, sound = solve(hessian, drift, float(settings.correction), damping, shrinkage)
        if sound:
            retried = f"its Hessian needed a damping of {damping:g}" if attempt else None
            return Fitted(result, tokens, retried or note)
    result, sound = solve(jnp.zeros_like(hessian), jnp.zeros_like(drift), 0.0, 1.0, 0.0)
    if not sound:
        raise ValueError(
            f"The weights of {name} hold NaN or infinity, or {quantizer} turns them into that. "
            "Repair the model or the quantiser, or exclude the layer."
        )
    why = "its Hessian is not finite" if tokens else note or "it saw no token"
    return Fitted(result, tokens, f"rounded without calibration, because {why}")


@functools.partial(outermost_jit, static_argnums=(3, 4))
def _problem(
    weights: Array, moments: Moments, scale: Array | None, quantizer: Quantizer, of_outputs: bool
) -> tuple[Array, Array, Array | None]:
    """`X^T X` and `X^T (Y - X W)`, over the mean of the first's diagonal; and the tensor scale."""
    hessian, drift = moments.hessian, jnp.zeros_like(weights)
    dot = functools.partial(jnp.dot, precision=sweep.HIGHEST)
    if (cross := moments.cross) is not None:
        drift = cross - dot(hessian, weights) if of_outputs else dot(cross - hessian, weights)
    mean = (jnp.diagonal(hessian) / len(hessian)).sum()
    unit = jnp.where(mean == 0, 1, mean)  # With no energy at all, the damping leaves the identity.
    scale = sweep.roomy_tensor_scale(weights, quantizer) if scale is None else scale
    return hessian / unit, drift / unit, scale


@functools.partial(outermost_jit, static_argnums=0)
def _solve(
    quantizer: Quantizer,
    weights: Array,
    tensor_scale: Array | None,
    hessian: Array,
    drift: Array,
    correction: float,
    damping: float,
    shrinkage: float,
) -> tuple[MXArray, Array]:
    """The quantised weights, and whether they are finite."""
    spare = (0, -len(weights) % sweep.run_length(quantizer))
    hessian = jnp.pad(hessian, (spare, spare))
    damped = hessian + jnp.diag(damping + shrinkage * jnp.diagonal(hessian))
    factor = sweep.factorise(damped, quantizer)
    target, drift = (jnp.pad(x, (spare, (0, 0))) for x in (weights, drift))
    target += correction * factor.solve(drift)  # Part of the least-squares step toward `Y`.
    return sweep.sweep(materialize(target), factor, quantizer, tensor_scale, len(weights))
