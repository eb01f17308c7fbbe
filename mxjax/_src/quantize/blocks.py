"""How a tensor is cut into blocks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.formats import Format
from mxjax._src.formats.packing import join_axes, split_axis
from mxjax._src.xla.fusion import keep_shape

LANES = 8  # int32 values in a 256-bit vector


def checked_axis(axis: int, shape: tuple[int, ...], format: Format | None = None) -> int:
    """The blocked axis counted from the end, which adding or removing leading axes leaves valid."""
    rank = len(shape)
    if not hasattr(axis, "__index__") or not -rank <= axis < rank:
        repair = "Choose one of its axes." if rank else "Reshape a scalar to (1,)."
        raise ValueError(f"axis={axis!r} is not an axis of an array of shape {shape}. {repair}")
    axis = int(axis) % rank - rank
    if format and format.tiled and (rank < 2 or axis < -2):
        raise ValueError(
            f"Tiles of {format.block} cover the last two axes, so axis must be one of them; got "
            f"axis={axis} for shape {shape}. Reshape or transpose the array."
        )
    return axis


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A tensor's *split view*, in which each blocked axis becomes two: blocks, and within a block.

    Whatever exists once per block has length 1 within a block, so that it broadcasts.
    """

    shape: tuple[int, ...]
    format: Format
    axis: int

    @property
    def size(self) -> int:
        """Length of a block along one axis."""
        return self.format.block_size or 1

    @property
    def axes(self) -> tuple[int, ...]:
        """The blocked axes of the tensor, in rising order."""
        return () if self.format.block is None else (-2, -1) if self.format.tiled else (self.axis,)

    @property
    def within(self) -> tuple[int, ...]:
        """The axes of the split view that run within a block."""
        return (-3, -1) if self.format.tiled else self.axes

    @property
    def along(self) -> tuple[int, ...]:
        """The axes of the split view that make up a row. Formats with tiles have no rows."""
        return (self.axis - 1, self.axis) if self.axes else (self.axis,)

    @property
    def scales_shape(self) -> tuple[int, ...]:
        """One entry per block."""
        return tuple(
            (n + self.size - 1) // self.size if axis in self.axes else n
            for axis, n in enumerate(self.shape, -len(self.shape))
        )

    @property
    def rows_shape(self) -> tuple[int, ...]:
        """One entry per row."""
        return tuple(1 if i == self.axis else n for i, n in enumerate(self.shape, -len(self.shape)))

    def split(self, x: Array) -> Array:
        """The split view of a tensor, with zeros after a ragged end."""
        for axis in self.axes:
            x = split_axis(x, axis, self.size)
        return x

    def join(self, x: Array) -> Array:
        """Undoes `split`."""
        for axis in reversed(self.axes):
            x = join_axes(x, axis, self.shape[axis])
        return x

    def spread(self, x: Array) -> Array:
        """Lets block scales or tensor scales broadcast against the split view."""
        return jnp.expand_dims(align_leading(x, len(self.shape)), self.within)

    def maximum(self, magnitudes: Array, platform: str | None) -> Array:
        """The largest of each block's magnitudes. Unlike a float maximum, it loses no NaN."""
        return self._reduce(functools.partial(jnp.max, initial=0), magnitudes, platform)

    def sum(self, x: Array, platform: str | None) -> Array:
        """The sum of each block of a float64 split view."""
        return self._reduce(_fused_sum if platform == "cpu" else jnp.sum, x, platform)

    def _reduce(self, reduction: Callable[..., Array], x: Array, platform: str | None) -> Array:
        if not (axes := self.within):
            return x
        if platform == "cpu" and axes[-1] == -1 and self.size % LANES == 0:
            # XLA gathers when it reduces a long last axis. Folding it into one vector first is five
            # times faster; the barrier keeps XLA from merging the two reductions again.
            folded = reduction(split_axis(x, -1, LANES), [axis - 1 for axis in axes])
            reduced = reduction(lax.optimization_barrier(folded), [-1])
        else:
            reduced = reduction(x, axes)
        return keep_shape(jnp.expand_dims(reduced, axes))


def _fused_sum(x: Array, axes: Sequence[int]) -> Array:
    """Passes float64 as bits. XLA would store each term of a plain sum for a library to add."""
    bits = lax.reduce(x.view(np.int64), np.int64(0), _add_bits, [x.ndim + i for i in axes])
    return bits.view(np.float64)


def _add_bits(a: Array, b: Array) -> Array:
    return (a.view(np.float64) + b.view(np.float64)).view(np.int64)


def align_leading(tensor_scale: Array, rank: int) -> Array:
    """Lines tensor scales up with a tensor's leading axes, where `vmap` and `scan` stack them."""
    return jnp.expand_dims(tensor_scale, range(tensor_scale.ndim, rank))
