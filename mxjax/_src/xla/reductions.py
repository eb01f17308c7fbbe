"""Reductions over a few short axes, which XLA's CPU backend is slow at."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.xla.fusion import keep_shape
from mxjax._src.xla.primitive import Primitive

LANES = 8  # int32 values in a 256-bit vector

Reduction = Callable[..., Array]


def _reduction(name: str, plain: Reduction, on_cpu: Reduction) -> Reduction:
    """A function of an array and its negative `axes`, which it keeps with length 1."""

    def folded(x: Array, axes: tuple[int, ...]) -> Array:
        if axes[-1] != -1 or x.shape[-1] % LANES:
            return on_cpu(x, axes)
        # XLA gathers when it reduces a long last axis. Folding it into one vector first is five
        # times faster; the barrier keeps XLA from merging the two reductions again.
        lanes = x.reshape(*x.shape[:-1], x.shape[-1] // LANES, LANES)
        return on_cpu(lax.optimization_barrier(on_cpu(lanes, [axis - 1 for axis in axes])), [-1])

    primitive = Primitive(name, lambda x, axes: plain(x, axes), cpu=folded)
    return lambda x, axes: (
        keep_shape(jnp.expand_dims(*primitive(x, axes=axes), axes)) if axes else x
    )


def _fused_sum(x: Array, axes: Sequence[int]) -> Array:
    """Passes float64 as bits. XLA would store each term of a plain sum for a library to add."""
    bits = lax.reduce(x.view(np.int64), np.int64(0), _add_bits, [x.ndim + i for i in axes])
    return bits.view(np.float64)


def _add_bits(a: Array, b: Array) -> Array:
    return (a.view(np.float64) + b.view(np.float64)).view(np.int64)


_maximum = functools.partial(jnp.max, initial=0)
largest_magnitude = _reduction("mx_maximum", _maximum, _maximum)
wide_sum = _reduction("mx_sum", jnp.sum, _fused_sum)
