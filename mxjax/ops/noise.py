"""Random bits for stochastic rounding: a hash of the key and each element's position.

`jax.random.bits` would cost several times as much as the quantiser. This hash fuses into its loop,
and does not depend on sharding.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax.ops.primitive import varying_axes

GOLDEN = np.uint32(0x9E3779B9)


def checked_key(key: Array | None, stochastic: bool, operands: object) -> Array | None:
    """The key to round `operands` with, if any. Inside `shard_map`, each shard gets its own."""
    if not stochastic:
        return None
    if key is None:
        raise ValueError("Stochastic rounding needs a key. Pass key=jax.random.key(seed).")
    typed = hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    raw = getattr(key, "dtype", None) == jnp.uint32
    if not (typed and key.ndim == 0 or raw and key.shape in [(2,), (4,)]):
        raise TypeError(f"key must be a single key, such as jax.random.key(0); got {key!r}.")
    for axis in sorted(varying_axes(operands) - varying_axes(key), key=str):
        key = jax.random.fold_in(key, lax.axis_index(axis))
    return key


def _mix(x: Array, salt: Array) -> Array:
    """A bijection with good top bits. The multipliers are those of Chris Wellons's lowbias32."""
    x = (x ^ x >> 16 ^ salt) * np.uint32(0x7FEB352D)
    return (x ^ x >> 15) * np.uint32(0x846CA68B)


def random_bits(key: Array, shape: tuple[int, ...]) -> Array:
    """One uint32 for each position in `shape`."""
    # Consecutive seeds make keys that differ in one bit, so both words are stirred first.
    offset, salt = jnp.uint32(1), jnp.uint32(2)
    for word in jax.random.key_data(key):
        offset = _mix(offset + word, salt)
        salt = _mix(salt + GOLDEN, offset)
    offset = _mix(offset, salt)
    counter, stride = offset, jnp.uint32(GOLDEN)
    for axis in reversed(range(len(shape))):
        counter += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
        stride *= jnp.asarray(shape[axis]).astype(jnp.uint32)
    return _mix(counter, salt)
