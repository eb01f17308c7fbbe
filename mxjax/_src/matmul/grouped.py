"""The grouped matmul primitive: each group of rows has a matrix of its own.

A sum over rows takes them in tiles, and each group starts a new one. So whatever works on whole
blocks of a tile cannot cross from one group to the next.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.formats import codes, floats
from mxjax._src.formats.packing import split_axis
from mxjax._src.matmul import backend
from mxjax._src.matmul.operand import Operand
from mxjax._src.matmul.ops import accumulated, rescaled
from mxjax._src.quantize.ops import shared_tensor_scale
from mxjax._src.units.devices import Arithmetic, Device, resumes
from mxjax._src.xla.fusion import materialize
from mxjax._src.xla.primitive import Primitive
from mxjax._src.xla.reductions import largest_magnitude

_STATIC = {"static": True}
LONGEST_RUN = 256  # More rows at once make a matmul no faster.
RUN_COST = 48  # The backend arranges a matrix in the time that it multiplies so many rows by it.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Consecutive groups of a matrix's `rows`, from `starts` on, in tiles of `tile` rows."""

    starts: Array
    sizes: Array
    rows: int = dataclasses.field(metadata=_STATIC)
    tile: int = dataclasses.field(metadata=_STATIC)

    @property
    def count(self) -> int:
        """The most tiles that any sizes need."""
        return min(self.rows, (self.rows + len(self.sizes) * (self.tile - 1)) // self.tile)

    @property
    def spans(self) -> tuple[Array, Array]:
        """Each group's first tile, and the one after its last."""
        tiles = (self.sizes + self.tile - 1) // self.tile
        return jnp.cumsum(tiles) - tiles, jnp.cumsum(tiles)

    @property
    def owners(self) -> Array:
        """Each row's group; for a row of none, the number of groups."""
        rows = jnp.arange(self.rows, dtype=jnp.int32)
        groups = jnp.searchsorted(self.starts + self.sizes, rows, side="right").astype(jnp.int32)
        return jnp.where(rows < self.starts[0], len(self.sizes), groups)

    @property
    def tile_owners(self) -> Array:
        """Each tile's group. Unused tiles go to the last."""
        groups = jnp.searchsorted(self.spans[1], jnp.arange(self.count, dtype=jnp.int32), "right")
        return jnp.minimum(groups, len(self.sizes) - 1)

    def window(self, x: Array, group: Array, first: Any, length: int) -> Array:
        """So many rows of a group from its `first`, with zeros after its last."""
        within = first + jnp.arange(length, dtype=jnp.int32)
        rows = jnp.where(within < self.sizes[group], self.starts[group] + within, self.rows)
        return x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def tiled(self, x: Array) -> Array:
        """`[rows, ...]` as `[count, tile, ...]`."""
        owners = self.tile_owners
        firsts = (jnp.arange(self.count, dtype=jnp.int32) - self.spans[0][owners]) * self.tile
        return jax.vmap(lambda group, first: self.window(x, group, first, self.tile))(
            owners, firsts
        )

    def scaled(self, x: Operand, *, rows: bool) -> Operand:
        """`x`, which is the `rows`, tiled or not, or else the matrices, with its tensor scales.

        There is one for each matrix; for each tile, if the rows are summed; or else for each row.
        """
        quantizer, summed = x.quantizer, rows and x.axis == -2
        if quantizer is None or not quantizer.measures_tensor or x.tensor_scale is not None:
            return x
        if quantizer.per_row and not summed:
            return x
        magnitudes = codes.widen(lax.stop_gradient(x.x)) & floats.MAGNITUDE
        largest = jnp.where(magnitudes < floats.INF, magnitudes, 0)
        if largest.ndim == 3:
            largest = _maximum(largest, -2).squeeze(-2)
        largest = largest if quantizer.per_row else _maximum(largest, -1)
        if rows:
            owners = self.tile_owners if len(x.shape) == 3 else self.owners
            largest = jnp.maximum(jax.ops.segment_max(largest, owners, len(self.sizes)), 0)
        whole = dataclasses.replace(quantizer, per_row=False)
        scale = jax.vmap(jax.vmap(lambda top: shared_tensor_scale([top], (whole,))))
        scales = scale(floats.from_bits(largest))
        if rows:
            scales = scales.at[self.tile_owners if summed else self.owners].get(mode="clip")
        if summed or not rows:
            scales = scales[:, None] if quantizer.per_row else scales[:, 0]
        return dataclasses.replace(x, quantizer=whole, tensor_scale=scales)


def _maximum(magnitudes: Array, axis: int) -> Array:
    """In short runs first, because XLA stores the magnitudes to reduce a long axis."""
    runs = materialize(largest_magnitude(split_axis(magnitudes, axis, 16), (axis,)))
    return runs.max(axis - 1, initial=0)


def grouped_matmul(
    a: Operand, b: Operand, groups: Groups, *, hardware: Arithmetic, run: int = 1
) -> Array:
    """The rows `a` times their groups' matrices `b`; or each group's sum over the rows of both.

    For a sum they may be tiled already, and filled by a transform up to a multiple of `run`.
    """
    hardware = None if hardware == "native" else hardware  # JAX has no such grouped product.
    return _grouped_p(a, b, groups, hardware=hardware, run=run)[0]


def _part(x: Operand, index: Array, take: Callable[[Array], Array]) -> Operand:
    """Some of `x`, with noise of its own."""

    def taken(leaf: Array) -> Array:
        if not leaf.ndim or leaf.dtype != jnp.bfloat16:
            return take(leaf) if leaf.ndim else leaf
        # A CPU converts all of a bfloat16 array to slice it. Tied to the index, the cast that
        # avoids this stays in the loop, where it merges with the slice.
        tied, _ = lax.optimization_barrier((leaf, index))
        return take(tied.view(jnp.uint16)).view(leaf.dtype)

    values, scale = jax.tree.map(taken, (x.x, x.tensor_scale))
    key = x.key
    if key is not None:
        key = key.at[-1].set(key[-1] ^ index.astype(jnp.uint32) * np.uint32(0x85EBCA6B))
    return dataclasses.replace(x, x=values, tensor_scale=scale, key=key)


def _member(x: Operand, index: Array) -> Operand:
    return _part(x, index, lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False))


def _run_length(groups: Groups, hardware: Arithmetic) -> int:
    """The rows to multiply at once. Each group wastes half a run, and each run has a fixed cost."""
    mean = groups.rows / len(groups.sizes)
    if mean <= 0.5:  # As when a model generates: most groups that have a row have only one.
        return 1
    best = math.sqrt(2 * mean * RUN_COST) if hardware is None else mean / 4
    return min(groups.rows, max(int(best) // 16, 1) * 16, LONGEST_RUN)


def _by_rows(a: Operand, b: Operand, groups: Groups, hardware: Arithmetic, cpu: bool) -> Array:
    """Each row is quantised alone, so a run of them is multiplied where it lies."""
    used = jnp.argsort(groups.sizes == 0, stable=True).astype(jnp.int32)
    length = _run_length(groups, hardware)
    # Packed weights that one run will probably finish with are decoded as it uses them.
    stored = hardware is not None or not b.packed or 2 * groups.rows > length * len(used)
    short = backend.takes_bfloat16(a, b, cpu=cpu)
    if hardware is None and a.quantizer is not None:
        a = materialize(backend.as_floats(a, short))

    def group(i: Array, y: Array) -> Array:
        start, size = groups.starts[used[i]], groups.sizes[used[i]]
        matrix = _member(b, used[i])
        if hardware is None and stored:
            matrix = materialize(backend.as_floats(matrix, short))
        elif matrix.quantizer is not None:
            matrix = matrix.pack()

        def run(step: Array, y: Array) -> Array:
            first = jnp.minimum(start + step * length, groups.rows - length)
            take = functools.partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=length)
            rows = _part(a, start + step * length, take)
            new = rescaled(accumulated(rows, matrix, None, hardware, cpu), rows, matrix, hardware)
            within = first - start + jnp.arange(length, dtype=jnp.int32)[:, None]
            new = jnp.where((within >= 0) & (within < size), new, take(y))
            return lax.dynamic_update_slice_in_dim(y, new, first, 0)

        return lax.fori_loop(jnp.int32(0), (size + length - 1) // length, run, y)

    y = jnp.zeros_like(groups.sizes, jnp.float32, (groups.rows, b.shape[-3 - b.axis]))
    return lax.fori_loop(0, (groups.sizes > 0).sum(), group, y)


def _over_rows(
    a: Operand, b: Operand, groups: Groups, hardware: Arithmetic, run: int, cpu: bool
) -> Array:
    zeros = jnp.zeros_like(groups.sizes, jnp.float32, (a.shape[-1], b.shape[-1]))
    source, stride = groups, 1  # The tiles that are taken at once.
    if hardware is None:
        stride = max(round(_run_length(groups, hardware) / groups.tile), 1)
    if len(a.shape) == 3:  # Tiles that have been laid out hold their own padding.
        first, end = (edge * groups.tile for edge in groups.spans)
        source = Groups(first, end - first, groups.count * groups.tile, groups.tile)

    def group(spans: tuple[Array, ...]) -> Array:
        index, first, end = spans

        def part(x: Operand, tile: Array, length: int) -> Operand:
            flat = lax.collapse(x.x, 0, -1)
            rows = materialize(source.window(flat, index, (tile - first) * groups.tile, length))
            return dataclasses.replace(_member(dataclasses.replace(x, x=None), tile), x=rows)

        def add(tile: Array, total: Array | None, length: int = stride * groups.tile) -> Array:
            left = groups.sizes[index] - (tile - first) * groups.tile
            filled, pair = (left + run - 1) // run * run, [part(x, tile, length) for x in (a, b)]
            # A device takes a codebook only beside wide values, whose padding is zero.
            pair = pair if isinstance(hardware, Device) else [_cut(x, filled) for x in pair]
            return accumulated(pair[0], pair[1], total, hardware, cpu, filled)

        if resumes(hardware, groups.tile):
            steps = (end - first + stride - 1) // stride
            total = lax.fori_loop(
                jnp.int32(0), steps, lambda i, y: add(first + i * stride, y), zeros
            )
        else:
            total = add(first, None, -(-groups.rows // groups.tile) * groups.tile)
        return rescaled(total, part(a, first, 1), part(b, first, 1), hardware)

    return lax.map(group, (jnp.arange(len(groups.sizes), dtype=jnp.int32), *groups.spans))


def _cut(x: Operand, rows: Array) -> Operand:
    """A codebook may have no zero for the padding after `rows` to round to."""
    if x.format is None or 0 in x.format.element.grid:
        return x
    bits = jnp.where(jnp.arange(x.shape[0])[:, None] < rows, x.bits(), 0)
    return Operand(floats.from_bits(bits), axis=x.axis)


def _grouped(
    a: Operand, b: Operand, groups: Groups, hardware: Arithmetic, run: int, cpu: bool
) -> Array:
    if a.axis == -1:
        return _by_rows(a, b, groups, hardware, cpu)
    return _over_rows(a, b, groups, hardware, run, cpu)


def _no_tangent(*args: Any, **params: Any) -> Array:
    raise TypeError("ragged_dot has no second derivative. Use dot_general for each group.")


_grouped_p = Primitive(
    "mx_grouped_matmul",
    functools.partial(_grouped, cpu=False),
    _no_tangent,
    once=True,
    cpu=functools.partial(_grouped, cpu=True),
)
