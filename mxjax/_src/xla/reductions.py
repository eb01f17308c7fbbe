"""Reductions over a few short axes, which XLA's CPU backend is slow at."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.xla.fusion import keep_shape
from mxjax._src.xla.primitive import Primitive

LANES = 8  # int32 values in a 256-bit vector

Reduction = Callable[..., Array]


def _reduction(name: str, plain: Reduction, on_cpu: Reduction) -> Primitive:
    """Of an array and its negative `axes`."""

    def folded(x: Array, axes: tuple[int, ...]) -> Array:
        if axes[-1] != -1 or x.shape[-1] % LANES:
            return on_cpu(x, axes)
        # XLA gathers when it reduces a long last axis. Folding it into one vector first is five
        # times faster; the barrier keeps XLA from merging the two reductions again.
        lanes = x.reshape(*x.shape[:-1], x.shape[-1] // LANES, LANES)
        return on_cpu(lax.optimization_barrier(on_cpu(lanes, [axis - 1 for axis in axes])), [-1])

    return Primitive(name, lambda x, axes: plain(x, axes), cpu=folded)


def _keeping_axes(reduction: Primitive) -> Reduction:
    return lambda x, axes: (
        keep_shape(jnp.expand_dims(reduction(x, axes=axes)[0], axes)) if axes else x
    )


def fused_sum(x: Array, axes: Sequence[int]) -> Array:
    """Passes floats as bits. XLA would store each term of a plain sum for a library to add."""
    bits = x.view(f"i{x.itemsize}")
    return lax.reduce(bits, bits.dtype.type(0), _add_bits, [x.ndim + i for i in axes]).view(x.dtype)


def _add_bits(a: Array, b: Array) -> Array:
    floats = f"f{a.itemsize}"
    return (a.view(floats) + b.view(floats)).view(a.dtype)


def _integer_sum(x: Array, axes: Sequence[int]) -> Array:
    return x.sum(axes, dtype=x.dtype)


def _fused_maximum(x: Array, axes: Sequence[int]) -> Array:
    """Compares float32 as integers in the same order, for the same reason."""

    def flip(bits: Array) -> Array:
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    ordered = jnp.where(jnp.isnan(x), 0x7FFFFFFF, flip(x.view(np.int32)))
    return flip(ordered.max(axes)).view(np.float32)


def _flagged_maximum(x: Array, axes: Sequence[int]) -> Array:
    """The largest of uint32, with its lowest bit set if that of any is."""
    axes = [x.ndim + axis for axis in axes]
    return lax.reduce(x, np.uint32(0), lambda a, b: lax.max(a, b) | ((a | b) & 1), axes)


_float_maximum = _reduction("mx_float_maximum", jnp.max, _fused_maximum)
largest_magnitude = _keeping_axes(_reduction("mx_maximum", jnp.max, jnp.max))
flagged_maximum = _keeping_axes(
    _reduction("mx_flagged_maximum", _flagged_maximum, _flagged_maximum)
)
integer_sum = _keeping_axes(_reduction("mx_integer_sum", _integer_sum, _integer_sum))
wide_sum = _keeping_axes(_reduction("mx_sum", jnp.sum, fused_sum))


def with_fused_maxima(function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)`, on JAX's usual types, with the same float32 maxima found faster."""

    def faster(eqn: Any) -> Any:
        if eqn.primitive is not lax.reduce_max_p or eqn.invars[0].aval.dtype != np.float32:
            return eqn
        axes = tuple(sorted(axis - eqn.invars[0].aval.ndim for axis in eqn.params["axes"]))
        params = {"tree": jax.tree.structure((x,)), "mapped": (), "axes": axes}
        return eqn.replace(primitive=_float_maximum.primitive, params=params) if axes else eqn

    with jax.enable_x64(False):
        traced = jax.make_jaxpr(function)(x)
        jaxpr = traced.jaxpr.replace(eqns=list(map(faster, traced.jaxpr.eqns)))
        return jax.core.eval_jaxpr(jaxpr, traced.consts, x)[0]
