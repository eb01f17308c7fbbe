"""Rearrangements of a matrix that only reorder the digits of its indices."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mxjax._src.quantize.torch_tensors import from_torch


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A permutation of a matrix's entries.

    The row index is written in digits, most significant first, and so is the column index. Storage
    runs through those digits in another order. The leading digit of each takes whatever range the
    matrix needs.

    Attributes:
        rows: The range of each further digit of the row index.
        columns: Likewise for the column index.
        order: The digits in storage order, numbered from the row's first to the column's last.

    Examples:
        >>> import numpy as np
        >>> from mxjax.isa import shuffles
        >>> print(shuffles.tiles(2, 2).shuffle(np.arange(8).reshape(2, 4)))
        [[0 1 4 5]
         [2 3 6 7]]
    """

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def tile(self) -> tuple[int, int]:
        """The shape that a matrix must be a multiple of."""
        return math.prod(self.rows), math.prod(self.columns)

    def digits(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the range of every digit, for a matrix or a stack of them.

        Raises:
            ValueError: If the matrix is not whole tiles.
        """
        if len(shape) < 2 or shape[-2] % self.tile[0] or shape[-1] % self.tile[1]:
            raise ValueError(
                f"The last two axes must be multiples of {self.tile}; got shape {shape}. "
                "Pad the matrix first, for example with Tiling.pad."
            )
        return shape[-2] // self.tile[0], *self.rows, shape[-1] // self.tile[1], *self.columns

    def pad(self, matrix: ArrayLike, fill: int = 0) -> Array:
        """Returns the matrix, extended to whole tiles with the code `fill`. Code 0 is never NaN.

        Raises:
            TypeError: If it is a PyTorch tensor of a type that JAX lacks.
            ValueError: If it has fewer than two axes.
        """
        matrix = jnp.asarray(from_torch(matrix))
        codes = matrix.view(f"u{matrix.dtype.itemsize}")
        ends = [(0, -n % side) for n, side in zip(matrix.shape[-2:], self.tile, strict=True)]
        return jnp.pad(codes, [(0, 0)] * (codes.ndim - 2) + ends, constant_values=fill).view(
            matrix.dtype
        )

    def shuffle(self, matrix: ArrayLike) -> Array:
        """Returns the entries of `[..., rows, columns]` in storage order, under the same shape.

        Raises:
            TypeError: If it is a PyTorch tensor of a type that JAX lacks.
            ValueError: If the matrix is not whole tiles.
        """
        matrix = jnp.asarray(from_torch(matrix))
        return _reorder(matrix, self.digits(matrix.shape), self.order)

    def unshuffle(self, stored: ArrayLike, shape: tuple[int, ...] | None = None) -> Array:
        """Returns the matrix of `shape` that was shuffled, under whichever shape it is stored.

        Raises:
            ValueError: If `shape` is left out, and `stored` could as well hold a row of tiles in
                each of its rows, as AITER's and Triton's `(rows / 32, 32 * columns)` does.
        """
        stored = jnp.asarray(from_torch(stored))
        if shape is None:
            shape, (height, width) = stored.shape, self.tile
            if (
                self.columns
                and stored.ndim > 1
                and stored.size
                and shape[-1] % (height * width) == 0
            ):
                raise ValueError(
                    f"Shape {shape} could be the matrix's own, or that of one of shape "
                    f"{(*shape[:-2], shape[-2] * height, shape[-1] // height)} with {height} rows "
                    "in each row. Pass the matrix's: unshuffle(stored, shape)."
                )
        if math.prod(shape) != stored.size:
            raise ValueError(f"An array of shape {stored.shape} holds no matrix of shape {shape}.")
        digits, inverse = self.digits(shape), np.argsort(self.order).tolist()
        return _reorder(stored.reshape(shape), tuple(digits[i] for i in self.order), inverse)

    def offsets(self, shape: tuple[int, int]) -> np.ndarray:
        """Returns where in storage each entry of a matrix lands."""
        entries = np.arange(math.prod(shape)).reshape(self.digits(shape))
        return np.argsort(entries.transpose(self.order), axis=None).reshape(shape)


def _reorder(x: Array, digits: tuple[int, ...], order: Sequence[int]) -> Array:
    batch = x.ndim - 2
    split = x.reshape(*x.shape[:batch], *digits)
    return split.transpose(*range(batch), *(batch + i for i in order)).reshape(x.shape)


def tiles(rows: int, columns: int) -> Tiling:
    """Returns row-major tiles of this shape, one after the other in row-major order.

    Examples:
        >>> from mxjax.isa import shuffles
        >>> shuffles.tiles(32, 4).tile
        (32, 4)
    """
    return Tiling((rows,), (columns,), (0, 2, 1, 3))
