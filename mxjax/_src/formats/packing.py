"""Codes packed into uint32 words, as GPU registers and checkpoints hold them.

Code `i` of width `w` takes bits `w * i` to `w * i + w - 1` of a little-endian bit string. So the
first FP4 code is the low nibble, and FP6 codes straddle words.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.xla.cuda import on_cuda
from mxjax._src.xla.fusion import materialize


def word_count(length: int, bits: int) -> int:
    """How many words hold `length` codes."""
    return (length * bits + 31) // 32


def resize(x: Array, axis: int, length: int) -> Array:
    """Pads the end of an axis with zeros, or cuts it, to reach `length`."""
    if x.shape[axis] == length:
        return x
    edges = [(0, 0, 0)] * x.ndim
    edges[axis] = (0, length - x.shape[axis], 0)
    return lax.pad(x, np.zeros((), x.dtype), edges)


def split_axis(x: Array, axis: int, size: int) -> Array:
    """Cuts an axis, counted from the end, into runs of `size`. Zeros fill the last run."""
    at = x.ndim + axis
    runs = (x.shape[at] + size - 1) // size
    return resize(x, at, runs * size).reshape(*x.shape[:at], runs, size, *x.shape[at + 1 :])


def join_axes(x: Array, axis: int, length: int) -> Array:
    """Undoes `split_axis`, for an axis that had `length` entries."""
    return resize(lax.collapse(x, x.ndim + axis - 1, x.ndim + axis + 1), axis, length)


def _shift(x: Array, bits: int, word: int, direction: int, axis: int) -> Array:
    """Moves a run's codes up to their places in one of its words (1), or down from there (-1)."""
    run = 32 // math.gcd(bits, 32)
    # A CPU folds computed shifts into its loop. A GPU would give each set of them a kernel.
    xp: Any = np if on_cuda() else jnp
    places = xp.arange(run, dtype=np.int32).reshape(run, *[1] * (-1 - axis)) * bits - 32 * word
    shifts = xp.expand_dims(direction * places, tuple(range(x.ndim + axis)))
    up, down = (xp.maximum(s, 0).astype(np.uint32) for s in (shifts, -shifts))
    if 32 % bits == 0:
        return x << up if direction > 0 else x >> down
    return x << up >> down


def pack(codes: Array, bits: int, axis: int = -1) -> Array:
    """Packs codes of `bits` bits along an axis, counted from the end."""
    common = math.gcd(bits, 32)
    stored = materialize(codes.astype(f"u{(bits + 7) // 8}"))
    runs = split_axis(stored, axis, 32 // common).astype(jnp.uint32)
    if on_cuda() and 32 % bits:
        words = _straddling_words(runs, bits, axis)
    else:
        shifted = (_shift(runs, bits, word, 1, axis) for word in range(bits // common))
        words = jnp.stack([x.sum(axis, dtype=jnp.uint32) for x in shifted], axis)
    return join_axes(words, axis, word_count(codes.shape[axis], bits))


def _straddling_words(runs: Array, bits: int, axis: int) -> Array:
    """All words of each run in one sum. A GPU would store the codes for several."""
    run, count = runs.shape[axis], runs.shape[axis] * bits // 32
    width = max((32 * w + 31) // bits - 32 * w // bits + 1 for w in range(count))
    starts = np.minimum(32 * np.arange(count) // bits, run - width)
    slices = [lax.slice_in_dim(runs, i, i + width, axis=axis) for i in starts.tolist()]
    windows = jnp.stack(slices, axis - 1)
    places = (starts[:, None] + np.arange(width)) * bits - 32 * np.arange(count)[:, None]
    shifts = places.reshape(count, width, *[1] * (-1 - axis))
    up, down = (np.maximum(s, 0).astype(np.uint32) for s in (shifts, -shifts))
    return (windows << up >> down).sum(axis, dtype=jnp.uint32)


def unpack(words: Array, bits: int, length: int, axis: int = -1) -> Array:
    """The first `length` codes along an axis, counted from the end, as uint32."""
    count = bits // math.gcd(bits, 32)
    runs = split_axis(words, axis, count)
    pieces = [
        _shift(lax.index_in_dim(runs, word, runs.ndim + axis), bits, word, -1, axis)
        for word in range(count)
    ]
    mask = np.uint32((1 << bits) - 1)
    return join_axes(functools.reduce(jnp.bitwise_or, pieces) & mask, axis, length)
