"""A whole quantiser, or a transform, of a user's own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mxjax._src.matmul.ops import along
from mxjax._src.quantize import plugins
from mxjax._src.quantize.array import MXArray


@dataclasses.dataclass(frozen=True)
class OwnQuantizer:
    """Stands in for a `Quantizer`, around `function(x, axis, key)`.

    Attributes:
        function: Gives an `MXArray` or floats, of the shape of `x`.
        per_vector: Whether it is called on each vector alone, so that none can affect another.
    """

    function: Callable[[Array, int, Array | None], Any]
    per_vector: bool = False

    @property
    def stochastic(self) -> bool:
        """Whether it needs a key."""
        return getattr(self.function, "stochastic", None) or _uses_key(self.function)

    def __call__(self, x: Array, axis: int, key: Array | None) -> Array | MXArray:
        if not self.per_vector:
            return self._checked(x, axis, key)
        vectors = x if axis == -1 else x.mT
        function: Any = lambda vector, key: self._checked(vector, -1, key)  # noqa: E731
        for _ in range(x.ndim - 1):
            function = jax.vmap(function)
        result = function(
            vectors, None if key is None else jax.random.split(key, vectors.shape[:-1])
        )
        return result if axis == -1 else result.mT

    def _checked(self, x: Array, axis: int, key: Array | None) -> Array | MXArray:
        result = self.function(x, axis, key)
        if not isinstance(result, MXArray):
            return plugins.checked_result("quantiser", self.function, result, x.shape)
        try:
            if result.shape != x.shape:
                raise ValueError(f"It has shape {result.shape}, not {x.shape}.")
            return along(result, axis)
        except ValueError as error:
            raise ValueError(f"The quantiser {self} returned what does not fit. {error}") from None

    def __str__(self) -> str:
        return plugins.label(self.function)


@functools.lru_cache(maxsize=256)
def _uses_key(function: Any) -> bool:
    """Found by tracing it. One that takes only some shapes must have the attribute `stochastic`."""
    if hasattr(function, "stochastic"):
        return False
    arguments = jax.ShapeDtypeStruct((128, 128), jnp.float32), jax.eval_shape(jax.random.key, 0)
    try:
        jaxpr = jax.make_jaxpr(lambda x, key: function(x, -1, key))(*arguments).jaxpr
    except Exception:  # The real call will raise it, if it is no matter of the shape.
        return False
    return any(var is jaxpr.invars[1] for eqn in jaxpr.eqns for var in eqn.invars)


def checked_transform(transform: Any) -> Any:
    """`transform`, if it can stand where a `Hadamard` does."""
    if not all(hasattr(transform, name) for name in ("__call__", "inverse", "stochastic")):
        raise TypeError(
            "transform must be None, such as Hadamard(32), or an object with its __call__, inverse "
            f"and stochastic; got {transform!r}."
        )
    return plugins.checked_callable("transform", transform)


def apply_transform(transform: Any, x: Array, axis: int, key: Array | None) -> Array:
    """It may lengthen the axis, as padding does."""
    result, shape = transform(x, axis, key=key), list(x.shape)
    if getattr(result, "ndim", None) == x.ndim:
        shape[axis] = max(shape[axis], result.shape[axis])
    return plugins.checked_result("transform", transform, result, tuple(shape))
