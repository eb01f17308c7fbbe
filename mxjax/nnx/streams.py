"""Random streams for rounding, which refuse to give the same key for ever.

A stream counts its keys. If a compiled function drops the new count, each call or iteration
repeats the last one's noise, and nothing would show it. So the old count and the new one each pass
through a primitive. JAX removes the second if nothing keeps its result, and the first then fails.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.extend import core
from jax.interpreters import batching, mlir

from mxjax._src.xla.keys import fold_in

TAG = "rounding"
# Flax counts in uint32 once it has split or reseeded a stream, and such counts may be dropped.
GUARDED = jnp.int32


def source_key(rngs: nnx.Rngs, *, initialising: bool) -> Array:
    """A key to seed new streams with."""
    if TAG in rngs:
        return rngs[TAG]()
    if not initialising:
        return jax.random.fold_in(rngs.params(), 0xFFFFFFFF)
    # Drawing a key from the parameters' stream would change how later layers are initialised.
    salted = jax.random.fold_in(rngs.params.key[...], 0xFFFFFFFF)
    return jax.random.fold_in(salted, rngs.params.count[...])


def new_stream(key: Array, stack: tuple[int, ...]) -> nnx.RngStream:
    """A stream, or one for each layer of a `stack`."""
    stream = nnx.RngStream(jax.random.split(key, stack) if stack else key, tag=TAG)
    stream.count = nnx.RngCount(jnp.zeros(stack, GUARDED), tag=TAG)
    return stream


def draw(stream: nnx.RngStream, operands: list[Array], *, forward: bool) -> Array:
    """The stream's next key, for the `forward` pass of `operands` or for their gradients only."""
    count = stream.count[...]
    if count.dtype != GUARDED or not isinstance(new := count + 1, jax.core.Tracer):
        return stream()
    witness = _Witness()
    if isinstance(count, jax.core.Tracer):  # One that is closed over is the same at every call.
        new = _count_p.bind(new, witness=witness, new=True)
    stream.count[...] = new
    if forward:
        count = _count_p.bind(count, witness=witness, new=False)
    else:
        count = _in_training(witness, count, operands)
    return fold_in(stream.key[...], count)


class _Witness:
    kept = False


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_training(witness: _Witness, count: Array, operands: list[Any]) -> Array:
    """The old count, which is guarded only if the operands are differentiated."""
    return count


@_in_training.defjvp
def _(witness: _Witness, primals: Any, tangents: Any) -> tuple[Array, Any]:
    return _count_p.bind(primals[0], witness=witness, new=False), tangents[0]


def _lower(context: Any, count: Any, *, witness: _Witness, new: bool) -> list[Any]:
    witness.kept |= new
    if not witness.kept:
        raise ValueError(
            "This compiled function drops a layer's random state, so every call would round with "
            "the same noise. Use nnx.jit, or pass the model's nnx.RngState into jax.jit and return "
            "it. To scan one layer, carry its state: nnx.StateAxes({nnx.RngState: nnx.Carry, ...: "
            "None}). To supply each call's key yourself, use nnx.reseed(model, rounding=key)."
        )
    return [count]


_count_p = core.Primitive("mx_count")
_count_p.def_impl(lambda count, **_: count)
_count_p.def_abstract_eval(lambda count, **_: count)
batching.defvectorized(_count_p)
mlir.register_lowering(_count_p, _lower)
