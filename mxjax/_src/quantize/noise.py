"""Random bits for stochastic rounding: a hash of the key and each element's position.

`jax.random.bits` would cost several times as much as the quantiser. This hash fuses into its loop,
and does not depend on sharding.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from mxjax._src.formats.packing import join_axes
from mxjax._src.quantize.blocks import Blocks
from mxjax._src.quantize.torch_tensors import from_torch
from mxjax._src.units.dither import ELEMENTS_PER_SEED, SEED_READING, Target, dither
from mxjax._src.xla.cuda import on_cuda, stored
from mxjax._src.xla.primitive import varying_axes

GOLDEN = np.uint32(0x9E3779B9)


class Seeds(NamedTuple):
    """A caller's own seeds, one per element or per conversion instruction, in place of a key."""

    words: Array


def _seeds_shape(chip: Target | None, blocks: Blocks) -> tuple[int, ...]:
    count = ELEMENTS_PER_SEED[chip][blocks.format.element.bits] if chip else 1
    shape = list(blocks.shape)
    shape[blocks.axis] = (shape[blocks.axis] + count - 1) // count
    return tuple(shape)


def checked_seeds(seeds: ArrayLike, chip: Target | None, blocks: Blocks) -> Seeds:
    """`seeds`, once they are known to suit the quantiser and the tensor."""
    given = seeds if isinstance(seeds, Array) else np.asarray(from_torch(seeds))
    if (given.dtype, given.shape) != (np.uint32, shape := _seeds_shape(chip, blocks)):
        taker = f"{chip} instruction" if chip else "element, unless the quantiser has hardware"
        raise ValueError(
            f"seeds must be uint32 of shape {shape}, one for each {taker}; got {given.dtype} of "
            f"shape {given.shape}."
        )
    return Seeds(jnp.asarray(given))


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


def key_words(key: Array) -> Array:
    """The uint32 words of a key, typed or not."""
    return key if key.dtype == jnp.uint32 else jax.random.key_data(key)


def subkey(key: Array, index: int) -> Array:
    """The words of another key. Generators stir their keys, and `fold_in` is slow to compile."""
    words = key_words(key)
    return words ^ (np.arange(len(words)) == 0) * np.uint32((index + 1) * int(GOLDEN) % 2**32)


def typed_key(words: Array) -> Array:
    """A `subkey` for a user's function, which may give it to `jax.random`."""
    return jax.random.wrap_key_data(words, impl="threefry2x32" if len(words) == 2 else "rbg")


def _mix(x: Array, salt: Array) -> Array:
    """A bijection with good top bits. The multipliers are those of Chris Wellons's lowbias32."""
    x = (x ^ x >> 16 ^ salt) * np.uint32(0x7FEB352D)
    return (x ^ x >> 15) * np.uint32(0x846CA68B)


def noise(
    source: Array | Seeds, chip: Target | None, blocks: Blocks, like: Array, dtype: DTypeLike
) -> Array:
    """The random bits for each element of `like`, the split view of a tensor of `dtype`."""
    if chip is None:
        if isinstance(source, Seeds):
            return blocks.split(source.words)
        return random_bits(source, like.shape)
    element, axis = blocks.format.element, blocks.axis
    seeds = (
        source.words
        if isinstance(source, Seeds)
        else random_bits(source, _seeds_shape(chip, blocks))
    )
    count = ELEMENTS_PER_SEED[chip][element.bits]
    index = jnp.arange(count).reshape(count, *[1] * (-1 - axis))
    bits = dither(jnp.expand_dims(seeds, axis), index, SEED_READING[chip], dtype, element)
    return blocks.split(join_axes(bits, axis, blocks.shape[axis]))


def random_bits(key: Array, shape: tuple[int, ...]) -> Array:
    """One uint32 for each position in `shape`."""
    # Consecutive seeds make keys that differ in one bit, so both words are stirred first.
    offset, salt = jnp.uint32(1), jnp.uint32(2)
    for word in key_words(key):
        offset = _mix(offset + word, salt)
        salt = _mix(salt + GOLDEN, offset)
    offset = _mix(offset, salt)
    if on_cuda():  # One kernel stirs, where XLA would have one for each word.
        offset, salt = stored(jnp.stack([offset, salt]))
    counter, stride = jnp.uint32(0), jnp.uint32(GOLDEN)
    for axis in reversed(range(len(shape))):
        counter += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
        stride *= jnp.asarray(shape[axis]).astype(jnp.uint32)
    return _mix(counter + offset, salt)
