"""Seeds for stochastic rounding: the chips' own generator, and the sources that real kernels use.

The sources are readings of those kernels' code. Each result suits an instruction's `seed`, and
`quantize`'s `seeds`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mxjax._src.units.dither import prng
from mxjax._src.xla.primitive import wide_types
from mxjax.isa.instruction import Instruction, floats, words

__all__ = ["Prng", "aiter", "composable_kernel", "hipblaslt", "philox", "primus_turbo"]

_step = jax.jit(prng)


class Prng(Instruction):
    """V_PRNG_B32.

    Examples:
        >>> from mxjax.isa import gfx950
        >>> print(gfx950.prng_b32([1, 2**31]))
        [  2 197]
    """

    def __call__(self, seed: ArrayLike) -> Array:
        """Returns each seed shifted left, and XORed with 0xC5 if its top bit fell out.

        It is no hash: zero stays zero, and a small seed stays small.

        Raises:
            TypeError: If the seeds are not uint32.
        """
        return _step(words(self, "seed", seed))


def hipblaslt(x: ArrayLike) -> Array:
    """Returns hipBLASLt's seed for each float32: one generator step on its bits.

    The top bits are then the value's exponent, so this is far from a uniform dither.

    Raises:
        TypeError: If `x` is not float32.

    Examples:
        >>> from mxjax.isa import seeds
        >>> hex(seeds.hipblaslt(1.0).item())
        '0x7f000000'
    """
    return _step(floats("hipblaslt", "x", x, "f4").view(jnp.uint32))


def composable_kernel(x: ArrayLike, thread: ArrayLike, constant: int) -> Array:
    """Returns Composable Kernel's older seed for each float32: a hash of it and the thread.

    Its kernels for gfx950 and gfx1250 seed from the clock instead, which cannot be reproduced.

    Raises:
        TypeError: If `x` is not float32, or the others are not uint32.

    Examples:
        >>> from mxjax.isa import seeds
        >>> seeds.composable_kernel([1.0, 2.0], thread=3, constant=42).shape
        (2,)
    """
    bits = floats("composable_kernel", "x", x, "f4").view(jnp.uint32)
    folded = (bits & 0xFFFF) ^ (bits >> 16)
    rotated = ((folded & 31) << 11) | (folded >> 5)
    salt = words("composable_kernel", "thread", thread) * 229791
    mixed = (rotated * 0x7000149) ^ 0x13371337
    return mixed ^ salt ^ words("composable_kernel", "constant", constant)


def primus_turbo(thread: ArrayLike, launch: ArrayLike) -> Array:
    """Returns Primus-Turbo's seed for each thread: Wang's hash of its id XOR a count of launches.

    A thread gives the same seed to both of the FP4 conversions for its four elements.

    Raises:
        TypeError: If an argument is not uint32.

    Examples:
        >>> from mxjax.isa import seeds
        >>> seeds.primus_turbo([0, 1], launch=7).shape
        (2,)
    """
    x = words("primus_turbo", "thread", thread) ^ words("primus_turbo", "launch", launch)
    x = (x ^ 61 ^ (x >> 16)) * 9
    x = (x ^ (x >> 4)) * 0x27D4EB2D
    return x ^ (x >> 15)


def philox(key: ArrayLike, counter: ArrayLike) -> Array:
    """Returns Philox4x32-10's four words for a `key` of two and a `counter` of four, low first.

    Transformer Engine's FP4 kernel gives each word to two conversions, so four elements share it.

    Raises:
        TypeError: If an argument is not uint32.
        ValueError: If its last axis has another length.

    Examples:
        >>> from mxjax.isa import seeds
        >>> hex(seeds.philox([0, 0], [0, 0, 0, 0])[0].item())
        '0x6627e8d5'
    """
    key, counter = words("philox", "key", key, 2), words("philox", "counter", counter, 4)
    with wide_types():
        return _philox(key, counter)


@jax.jit
def _philox(key: Array, counter: Array) -> Array:
    def multiply(x: Array, factor: int) -> tuple[Array, Array]:
        product = x.astype(jnp.uint64) * factor
        return (product >> 32).astype(jnp.uint32), product.astype(jnp.uint32)

    def one_round(state: list[Array], bump: Array) -> tuple[list[Array], None]:
        a, b, c, d = state
        (a_high, a_low), (c_high, c_low) = multiply(a, 0xD2511F53), multiply(c, 0xCD9E8D57)
        k0, k1 = jnp.unstack(key + bump, axis=-1)
        return [c_high ^ b ^ k0, c_low, a_high ^ d ^ k1, a_low], None

    start = jnp.broadcast_arrays(*jnp.unstack(counter, axis=-1), key[..., 0])[:4]
    bumps = np.arange(10, dtype=np.uint32)[:, None] * np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
    return jnp.stack(jax.lax.scan(one_round, list(start), jnp.asarray(bumps))[0], axis=-1)


def aiter(shape: tuple[int, ...], seed: int, offset: int = 0) -> Array:
    """Returns AITER's seeds for an MXFP4 tensor of this shape, one for each pair in a row.

    Each run of eight elements takes the four words of Triton's `randint4x(seed, offset + run)`.

    Raises:
        ValueError: If the last axis is no multiple of 8, or `seed` or `offset` is out of range.

    Examples:
        >>> from mxjax.isa import seeds
        >>> seeds.aiter((2, 32), seed=1).shape
        (2, 16)
    """
    if not shape or shape[-1] % 8 or not (0 <= seed < 2**64 and 0 <= offset < 2**63):
        raise ValueError(
            f"aiter needs a last axis that is a multiple of 8, and a seed and an offset that are "
            f"not negative and fit 64 bits; got {shape}, {seed} and {offset}."
        )
    counters = np.zeros((math.prod(shape) // 8, 2), "<u8")
    counters[:, 0] = offset + np.arange(len(counters))
    found = philox(np.array([seed], "<u8").view("<u4"), counters.view("<u4"))
    return found.reshape(*shape[:-1], shape[-1] // 2)
