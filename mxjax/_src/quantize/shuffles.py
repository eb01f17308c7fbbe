"""The orders and shapes in which libraries hand block scales to their kernels."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mxjax._src.choices import check_choice
from mxjax._src.quantize.blocks import Blocks
from mxjax._src.quantize.tiling import Tiling, tiles


def blocked(columns: int) -> Tiling:
    """Returns scale tiles of 128 rows. NVIDIA's have 4 columns; AITER's may have 8 or 16.

    Examples:
        >>> from mxjax.isa import shuffles
        >>> shuffles.blocked(4).tile
        (128, 4)
    """
    return Tiling((4, 32), (columns,), (0, 3, 2, 1, 4))


SCALE_TILINGS = {
    "blocked_128x4": blocked(4),
    "gfx950_scale_16x16": Tiling((2, 16), (2, 4), (0, 3, 5, 2, 4, 1)),
    "gfx950_scale_32x32": Tiling((32,), (4, 2), (0, 2, 4, 1, 3)),
    "gfx1250_scale_32x4": tiles(32, 4),
    "gfx1250_scale_32x8": tiles(32, 8),
    "gfx1250_scale_16x4": tiles(16, 4),
}


class Shuffle(NamedTuple):
    """How a library stores scales `[..., rows, blocks]`.

    Attributes:
        tiling: Their order.
        shape: Maps the padded rows and blocks to the shape of one stored matrix.
        rows: Rows are padded to a multiple of this, as well as to whole tiles.
    """

    tiling: Tiling
    shape: Callable[[int, int], tuple[int, ...]] = lambda rows, blocks: (rows, blocks)
    rows: int = 1

    def padded(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of scales with their padding."""
        if len(shape) < 2:
            raise ValueError("Only the scales of matrices are shuffled. Leave shuffle out.")
        sides = math.lcm(self.rows, self.tiling.tile[0]), self.tiling.tile[1]
        return *shape[:-2], *(n + -n % side for n, side in zip(shape[-2:], sides, strict=True))

    def store(self, scales: Array) -> Array:
        """Scale codes, padded with zeros, in the library's order and shape."""
        *stack, rows, blocks = self.padded(scales.shape)
        tall = tiles(rows or 1, 1).pad(scales)
        return self.tiling.shuffle(self.tiling.pad(tall)).reshape(*stack, *self.shape(rows, blocks))

    def load(self, stored: Array, shape: tuple[int, ...]) -> Array:
        """Undoes `store`, for scales of `shape`. Only the size of `stored` matters."""
        padded = self.padded(shape)
        if stored.size != math.prod(padded):
            raise ValueError(
                f"These elements have scales of shape {shape}, which this shuffle pads to "
                f"{padded}, or {math.prod(padded)} entries; got {stored.size}, of shape "
                f"{stored.shape}. Check the format and the shuffle."
            )
        return self.tiling.unshuffle(stored, padded)[..., : shape[-2], : shape[-1]]


_NVIDIA, _AMD = SCALE_TILINGS["blocked_128x4"], SCALE_TILINGS["gfx950_scale_16x16"]
SHUFFLES = {
    "torchao": Shuffle(_NVIDIA, lambda rows, blocks: (rows * blocks,)),
    "vllm": Shuffle(_NVIDIA),
    "triton": Shuffle(_NVIDIA, lambda rows, blocks: (1, rows // 128, blocks // 4, 2, 256)),
    "aiter": Shuffle(_AMD, lambda rows, blocks: (rows // 32, 32 * blocks)),
    "aiter_asm": Shuffle(_AMD, rows=256),
}


def shuffled(scales: Array | None, shuffle: Tiling | str, axis: int) -> Array:
    """The scales of a tensor that is blocked along `axis`, as a library stores them.

    What kernels shuffle has a row of blocks for each vector along that axis.
    """
    return _looked_up(shuffle).store(jnp.moveaxis(_needed(scales), axis, -1))


def unshuffled(stored: Array | None, shuffle: Tiling | str, blocks: Blocks) -> Array:
    """Undoes `shuffled`."""
    shape = list(blocks.scales_shape)
    shape.append(shape.pop(blocks.axis))
    return jnp.moveaxis(_looked_up(shuffle).load(_needed(stored), tuple(shape)), -1, blocks.axis)


def _looked_up(shuffle: Tiling | str) -> Shuffle:
    if isinstance(shuffle, Tiling):
        return Shuffle(shuffle)
    check_choice("shuffle", shuffle, SHUFFLES)
    return SHUFFLES[shuffle]


def _needed(scales: Array | None) -> Array:
    if scales is None:
        raise ValueError("There are no block scales to shuffle. Leave shuffle out.")
    return scales
