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
        per_matrix: Whether it is called on each matrix of a stack alone.
    """

    function: Callable[[Array, int, Array | None], Any]
    per_vector: bool = False
    per_matrix: bool = False

    @property
    def stochastic(self) -> bool:
        """Whether it needs a key."""
        return bool(getattr(self.function, "stochastic", None) or _uses_key(self.function))

    def __call__(self, x: Array, axis: int, key: Array | None) -> Array | MXArray:
        if self.per_matrix:
            each = dataclasses.replace(self, per_matrix=False)
            keys = None if key is None else jax.random.split(key, len(x))
            return jax.vmap(lambda x, key: each(x, axis, key))(x, keys)
        if not self.per_vector:
            return self._checked(x, axis, key)
        vectors = x if axis == -1 else x.mT
        function: Any = functools.partial(self._vector, axis)
        for _ in range(x.ndim - 1):
            function = jax.vmap(function)
        result = function(
            vectors, None if key is None else jax.random.split(key, vectors.shape[:-1])
        )
        return result if axis == -1 else result.mT

    def _vector(self, axis: int, x: Array, key: Array | None) -> Array | MXArray:
        """The function gets a matrix of one row or column, in which a tile is a block."""
        q = self._checked(jnp.expand_dims(x, -3 - axis), axis, key)
        if not isinstance(q, MXArray):
            return q.ravel()
        data, scales = jax.tree.map(jnp.ravel, (q.data, q.scales))
        scale = None if q.tensor_scale is None else q.tensor_scale.reshape(())
        return MXArray(data, scales, scale, q.format.along(axis), -1, q.length)

    def _checked(self, x: Array, axis: int, key: Array | None) -> Array | MXArray:
        try:
            result = self.function(x, axis, key)
        except Exception as error:
            if key is None and _uses_key(self.function) is None:
                error.add_note(
                    f"The quantiser {self} got key=None, as it fails on the 128x128 matrix that "
                    "shows whether it needs one. If it does, give it the attribute stochastic=True."
                )
            raise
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
def _uses_key(function: Any) -> bool | None:
    """Found by tracing it, unless it has the attribute `stochastic`. `None` if that fails."""
    if hasattr(function, "stochastic"):
        return False
    arguments = jax.ShapeDtypeStruct((128, 128), jnp.float32), jax.eval_shape(jax.random.key, 0)
    try:
        jaxpr = jax.make_jaxpr(lambda x, key: function(x, -1, key))(*arguments).jaxpr
    except Exception:  # The real call will raise it, if it is no matter of the shape.
        return None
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


def invert_transform(transform: Any, w: Array, shape: tuple[int, ...]) -> Array:
    """Undoes the transform of weights that had `shape`, padding included."""
    result = transform.inverse(w, -2, key=None)
    if getattr(result, "shape", None) == w.shape:
        result = result[..., : shape[-2], :]
    return plugins.checked_result("inverse of the transform", transform, result, shape)
