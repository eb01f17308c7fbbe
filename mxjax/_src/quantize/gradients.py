"""The built-in estimators of a quantiser's derivative. They are written as a user's would be."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax._src.formats import Element, Format

Gradient = Callable[[Array, Element], Array]


def identity(scaled: Array, element: Element) -> Array:
    """Straight through."""
    return jnp.ones_like(scaled)


def clip(scaled: Array, element: Element) -> Array:
    """Straight through, but zero wherever a value reaches either end of the elements."""
    return (scaled > element.grid[0]) & (scaled < element.grid[-1])


@dataclasses.dataclass(frozen=True)
class SmoothStep:
    """The slope of a smooth step between neighbours: DGE, of arXiv:2501.17116.

    With `t` the distance from their middle, over half of theirs, it is `t**(1/k - 1) / k`, but at
    most `limit`. Beyond the elements' range it is zero.

    Examples:
        >>> import mxjax as mx
        >>> from mxjax import stages
        >>> mx.Quantizer("mxfp4", gradient=stages.SmoothStep(k=3))
        Quantizer('mxfp4', gradient=SmoothStep(k=3, limit=3))
    """

    k: float = 5
    limit: float = 3

    def __call__(self, scaled: Array, element: Element) -> Array:
        """Returns the factor on the derivative of each value, which is over its scales."""
        low, high = element.neighbours(scaled)
        t = jnp.abs(2 * scaled - low - high) / (high - low)
        slope = jnp.minimum(t ** (1 / self.k - 1) / self.k, self.limit)
        return jnp.where((scaled >= low) & (scaled <= high), slope, 0)


@dataclasses.dataclass(frozen=True)
class LearnedStep:
    """Learned step sizes: LSQ, of arXiv:1902.08153. It is for `fake_quantize(..., scales=)`.

    Values get `clip`'s gradient. A scale gets the usual one, over the square root of the number of
    values that it serves times the largest element.

    Examples:
        >>> import mxjax as mx
        >>> from mxjax import stages
        >>> mx.Quantizer("mxfp4", gradient=stages.LearnedStep())
        Quantizer('mxfp4', gradient='lsq')
    """

    def __call__(self, scaled: Array, element: Element) -> Array:
        """Returns whether each value, which is over its scales, gets a gradient."""
        return clip(scaled, element)

    def of_scale(self, scaled: Array, rounded: Array, format: Format) -> Array:
        """Returns the derivative of each decoded value by its block's scale."""
        slope = rounded - jnp.where(clip(scaled, format.element), scaled, 0)
        return slope / math.sqrt(int(np.prod(format.block or 1)) * format.element.max)


GRADIENTS: dict[str, Gradient] = {
    "identity": identity,
    "clip": clip,
    "smooth": SmoothStep(),
    "lsq": LearnedStep(),
}
