"""How a tensor is cut into blocks."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import Format
from mxjax._src.formats.floats import INF, finite
from mxjax._src.formats.packing import join_axes, split_axis
from mxjax._src.xla.cuda import on_cuda
from mxjax._src.xla.reductions import flagged_maximum, integer_sum, largest_magnitude, wide_sum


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
        """Length of a block along the blocked axis."""
        return self.side(self.axis)

    @property
    def count(self) -> int:
        """The values in a block."""
        return math.prod(map(self.side, self.axes))

    def side(self, axis: int) -> int:
        """Length of a block along any axis, counted from the end."""
        return (self.format.along(axis).block_size or 1) if axis in self.axes else 1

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
        sides = map(self.side, range(-len(self.shape), 0))
        return tuple((n + side - 1) // side for n, side in zip(self.shape, sides, strict=True))

    @property
    def rows_shape(self) -> tuple[int, ...]:
        """One entry per row."""
        return tuple(1 if i == self.axis else n for i, n in enumerate(self.shape, -len(self.shape)))

    def split(self, x: Array) -> Array:
        """The split view of a tensor, with zeros after a ragged end."""
        for axis in self.axes:
            x = split_axis(x, axis, self.side(axis))
        return x

    def join(self, x: Array) -> Array:
        """Undoes `split`."""
        for axis in reversed(self.axes):
            x = join_axes(x, axis, self.shape[axis])
        return x

    def spread(self, x: Array) -> Array:
        """Lets block scales or tensor scales broadcast against the split view."""
        return jnp.expand_dims(align_leading(x, len(self.shape)), self.within)

    def maximum(self, magnitudes: Array) -> Array:
        """The largest of each block's magnitudes. Unlike a float maximum, it loses no NaN."""
        return largest_magnitude(magnitudes, self.within)

    def maxima(self, magnitudes: Array) -> tuple[Array, Array]:
        """Each block's largest finite magnitude, and its largest, or at least INF."""
        if not on_cuda():  # A CPU cannot vectorise the single pass.
            return self.maximum(finite(magnitudes)), self.maximum(magnitudes)
        flagged = jnp.where(magnitudes < INF, magnitudes << 1, 1).view(jnp.uint32)
        found = flagged_maximum(flagged, self.within)
        largest = (found >> 1).view(jnp.int32)
        return largest, jnp.where(found & 1 == 0, largest, INF)

    def sum(self, x: Array) -> Array:
        """The sum of each block of a float64 or int32 split view."""
        return (integer_sum if x.dtype == jnp.int32 else wide_sum)(x, self.within)

    def flatten(self, x: Array) -> Array:
        """A split view as `[*scales_shape, values in a block]`."""
        moved = jnp.moveaxis(x, self.within, range(-len(self.within), 0))
        return lax.collapse(moved, len(self.shape))


def align_leading(tensor_scale: Array, rank: int) -> Array:
    """Lines tensor scales up with a tensor's leading axes, where `vmap` and `scan` stack them."""
    return jnp.expand_dims(tensor_scale, range(tensor_scale.ndim, rank))
