"""The Hadamard transform, which spreads outliers over a run of values."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching
from jax.typing import ArrayLike

from mxjax._src.formats import codes, floats
from mxjax._src.formats.format import MAX_BLOCK
from mxjax._src.formats.packing import join_axes, split_axis
from mxjax._src.quantize.blocks import checked_axis
from mxjax._src.quantize.noise import checked_key, key_words, random_bits
from mxjax._src.quantize.ops import checked_floats
from mxjax._src.xla.fusion import materialize
from mxjax._src.xla.primitive import Primitive

RADIX = 16  # The most values that one pass over the tensor combines.


@dataclasses.dataclass(frozen=True, init=False)
class Hadamard:
    """Replaces each run `v` of values by `v S H`: signs, then the orthonormal Sylvester matrix.

    Applied to both operands along what a matmul contracts, it leaves their product as it was.

    Attributes:
        size: The length of a run: a power of two.
        signs: `None` for none, `"random"` for new ones from each key, or `size` values of 1 or -1.

    Raises:
        ValueError: If the size or the signs are none of these.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> print(mx.Hadamard(4)(jnp.array([0.0, 8.0, 0.0, 0.0])))
        [ 4. -4.  4. -4.]
    """

    size: int
    signs: Literal["random"] | tuple[int, ...] | None

    def __init__(self, size: int, signs: Literal["random"] | Sequence[int] | None = None) -> None:
        if not isinstance(size, int) or not 2 <= size <= MAX_BLOCK or size & size - 1:
            raise ValueError(f"size must be a power of two from 2 to {MAX_BLOCK}; got {size!r}.")
        if signs is not None and not (isinstance(signs, str) and signs == "random"):
            if np.shape(signs) != (size,) or not np.isin(signs, (1, -1)).all():
                raise ValueError(
                    f"signs must be None, 'random' or {size} values of 1 or -1; got {signs!r}."
                )
            signs = tuple(map(int, signs))
        object.__setattr__(self, "size", size)
        object.__setattr__(self, "signs", signs)

    @property
    def stochastic(self) -> bool:
        """Whether it needs a random key."""
        return self.signs == "random"

    def __call__(self, x: ArrayLike, axis: int = -1, *, key: Array | None = None) -> Array:
        """Returns the transform along `axis` in float32, after zeros have filled the last run.

        Raises:
            TypeError: If `x` is not floats.
            ValueError: If there is no such axis, or `key` is missing or has no use.
        """
        runs, signs, axis = self._runs(x, axis, key)
        return _join(_sylvester_p(_flip(runs, signs), axis=axis)[0], axis)

    def inverse(self, x: ArrayLike, axis: int = -1, *, key: Array | None = None) -> Array:
        """Returns what the transform that had the same key was given. Any padding stays.

        Raises:
            TypeError: As the transform does.
            ValueError: Likewise.
        """
        runs, signs, axis = self._runs(x, axis, key)
        return _join(_flip(_sylvester_p(runs, axis=axis)[0], signs), axis)

    def _runs(self, x: ArrayLike, axis: int, key: Array | None) -> tuple[Array, Any, int]:
        x = checked_floats(x)
        axis = checked_axis(axis, x.shape)
        if key is not None and not self.stochastic:
            raise ValueError(f"{self} uses no key. Leave it out, or pass signs='random'.")
        signs: Any = None if self.stochastic else self.signs
        # Two operands must get the same signs, however each is sharded.
        if (key := checked_key(key, self.stochastic, ())) is not None:
            [signs] = _signs_p(key_words(key), size=self.size)
        runs = split_axis(x, axis, self.size)
        if signs is not None:
            shape = [self.size if i == axis else 1 for i in range(-runs.ndim, 0)]
            signs = jnp.asarray(signs, runs.dtype).reshape(shape)
        return runs, signs, axis


def _random_signs(key: Array, size: int) -> Array:
    return 1 - 2 * (random_bits(key, (size,)) >> 31).astype(jnp.float32)


def _flip(runs: Array, signs: Array | None) -> Array:
    return runs if signs is None else runs * signs


def _join(runs: Array, axis: int) -> Array:
    return join_axes(runs, axis, runs.shape[axis - 1] * runs.shape[axis])


def _sylvester(x: Array, axis: int) -> Array:
    """Sums in a fixed order, where a matmul's bits would depend on its shape and its backend."""
    shape, size, at, stride = x.shape, x.shape[axis], x.ndim + axis, 1
    x = materialize(floats.from_bits(codes.widen(x)))
    while stride < size:
        radix = min(RADIX if size != 2 * RADIX else RADIX // 2, size // stride)
        x = x.reshape(*shape[:at], size // stride // radix, radix, stride, *shape[at + 1 :])
        odd = np.bitwise_count(np.arange(radix) & np.arange(radix)[:, None]) % 2
        signs = np.where(odd, -1, 1).astype(np.float32)
        terms = [
            lax.index_in_dim(x, i, at + 1) * row.reshape(radix, *[1] * -axis)
            for i, row in enumerate(signs)
        ]
        x, stride = sum(terms[1:], terms[0]), stride * radix
        x = materialize(x * np.float32(size**-0.5) if stride == size else x)
    return x.reshape(shape)


def _batch(leaves: Any, axes: Any, **params: Any) -> tuple[Any, Any]:
    return _sylvester_p.primitive.bind(jnp.moveaxis(leaves[0], axes[0], 0), **params), [0]


def _transpose(cotangents: Any, x: Any, **params: Any) -> list[Array]:
    """The matrix is symmetric."""
    [result] = _sylvester_p.primitive.bind(ad.instantiate_zeros(cotangents[0]), **params)
    return [result.astype(x.aval.dtype)]


_signs_p = Primitive("mx_signs", _random_signs, once=True)
_sylvester_p: Primitive = Primitive(
    "mx_hadamard", _sylvester, lambda _, dots, axis: _sylvester_p(dots[0], axis=axis)[0], once=True
)
batching.primitive_batchers[_sylvester_p.primitive] = _batch
ad.primitive_transposes[_sylvester_p.primitive] = _transpose
