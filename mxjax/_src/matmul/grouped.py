"""The grouped matmul primitive: each group of rows has a matrix of its own.

Rows are laid out in tiles, and each group starts a new one. So whatever works on whole blocks of a
tile cannot cross from one group to the next.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.formats import codes, floats
from mxjax._src.matmul import backend
from mxjax._src.matmul.operand import Operand
from mxjax._src.matmul.ops import accumulated, rescaled
from mxjax._src.quantize.ops import shared_tensor_scale
from mxjax._src.units.devices import Arithmetic, Device, resumes
from mxjax._src.xla.fusion import materialize
from mxjax._src.xla.primitive import Primitive

_STATIC = {"static": True}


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
        """Each tile's group. Unused tiles go to the last."""
        return _group_of(self.spans[1], self.count)

    def _moves(self) -> tuple[Array, Array]:
        """The row at each place of the tiles, and the place of each row; out of range for none."""
        first, owners, places = self.spans[0] * self.tile, self.owners, self.count * self.tile
        within = jnp.arange(places, dtype=jnp.int32).reshape(-1, self.tile) - first[owners, None]
        sources = jnp.where(
            within < self.sizes[owners, None], within + self.starts[owners, None], self.rows
        )
        group = _group_of(self.starts + self.sizes, self.rows)
        within = jnp.arange(self.rows, dtype=jnp.int32) - self.starts[group]
        member = (within >= 0) & (within < self.sizes[group])
        return sources.ravel(), jnp.where(member, first[group] + within, places)

    def tiled(self, x: Array) -> Array:
        """`[rows, ...]` as `[count, tile, ...]`, with zeros after each group."""
        return _moved(x, *self._moves()).reshape(self.count, self.tile, *x.shape[1:])

    def untiled(self, x: Array) -> Array:
        """Undoes `tiled`. Rows of no group are zero."""
        return _moved(lax.collapse(x, 0, 2), *self._moves()[::-1])

    def scaled(self, x: Operand, *, tiles: bool) -> Operand:
        """`x`, which is `tiles` of rows or each group's matrix, with each group's tensor scale."""
        quantizer = x.quantizer
        if quantizer is None or not quantizer.measures_tensor or x.tensor_scale is not None:
            return x
        if quantizer.per_row and not (tiles and x.axis == -2):
            return x
        magnitudes = codes.widen(lax.stop_gradient(x.x)) & floats.MAGNITUDE
        finite = jnp.where(magnitudes < floats.INF, magnitudes, 0)
        largest = finite.max(1, keepdims=True, initial=0)
        largest = largest if quantizer.per_row else largest.max((1, 2), initial=0)
        if tiles:
            largest = jax.ops.segment_max(largest, self.owners, len(self.sizes))[self.owners]
        quantizer = dataclasses.replace(quantizer, per_row=False)
        scales = jax.vmap(lambda top: shared_tensor_scale([top], (quantizer,)))(
            floats.from_bits(largest).ravel()
        )
        return dataclasses.replace(
            x, quantizer=quantizer, tensor_scale=scales.reshape(largest.shape)
        )


def _group_of(ends: Array, count: int) -> Array:
    positions = jnp.arange(count, dtype=jnp.int32)
    return jnp.minimum(jnp.searchsorted(ends, positions, side="right"), len(ends) - 1)


@jax.custom_vjp
def _moved(x: Array, sources: Array, places: Array) -> Array:
    """No row is taken twice, so the transpose is a gather too, which is faster than a scatter."""
    return x.at[sources].get(mode="fill", fill_value=0, wrap_negative_indices=False)


_moved.defvjp(
    lambda x, *moves: (_moved(x, *moves), moves),
    lambda moves, dy: (_moved(dy, *moves[::-1]), None, None),
)


def grouped_matmul(
    a: Operand, b: Operand, groups: Groups, *, hardware: Arithmetic, run: int = 1
) -> Array:
    """The tiles `a` times their groups' matrices `b`; or each group's sum over the rows of both.

    A transform has filled each group's rows up to a multiple of `run`.
    """
    return _grouped_p(a, b, groups, hardware=hardware, run=run)[0]


def _part(x: Operand, index: Array) -> Operand:
    """One matrix of a stack, with noise of its own."""

    def take(leaf: Array) -> Array:
        return lax.dynamic_index_in_dim(leaf, index, keepdims=False) if leaf.ndim else leaf

    values, scale = jax.tree.map(take, (x.x, x.tensor_scale))
    key = x.key
    if key is not None:
        key = key.at[-1].set(key[-1] ^ index.astype(jnp.uint32) * np.uint32(0x85EBCA6B))
    return dataclasses.replace(x, x=values, tensor_scale=scale, key=key)


def _by_rows(a: Operand, b: Operand, groups: Groups, hardware: Arithmetic, cpu: bool) -> Array:
    first, end = groups.spans
    used = jnp.argsort(groups.sizes == 0, stable=True).astype(jnp.int32)

    def group(i: Array, y: Array) -> Array:
        given = matrix = _part(b, used[i])
        if hardware is None:
            matrix = materialize(backend.decoded(given, cpu=cpu))
        elif given.quantizer is not None:
            matrix = given.pack()

        def tile(t: Array, y: Array) -> Array:
            rows = _part(a, t)
            total = accumulated(rows, matrix, None, hardware, cpu)
            return lax.dynamic_update_index_in_dim(y, rescaled(total, rows, given, hardware), t, 0)

        return lax.fori_loop(first[used[i]], end[used[i]], tile, y)

    y = jnp.zeros_like(groups.sizes, jnp.float32, (*a.shape[:2], b.shape[-3 - b.axis]))
    return lax.fori_loop(0, (groups.sizes > 0).sum(), group, y)


def _over_rows(
    a: Operand, b: Operand, groups: Groups, hardware: Arithmetic, run: int, cpu: bool
) -> Array:
    zeros = jnp.zeros_like(groups.sizes, jnp.float32, (a.shape[-1], b.shape[-1]))

    def add(pair: list[Operand], rows: Array, total: Array | None) -> Array:
        length = (rows + run - 1) // run * run
        # A device takes a codebook only beside wide values, whose padding is zero.
        left, right = pair if isinstance(hardware, Device) else (_cut(x, length) for x in pair)
        return accumulated(left, right, total, hardware, cpu, length)

    def whole(x: Operand, first: Array, end: Array) -> Operand:
        tiles = first + jnp.arange(-(-groups.rows // groups.tile))
        rows = x.x.at[jnp.where(tiles < end, tiles, groups.count)].get(mode="fill", fill_value=0)
        return dataclasses.replace(_part(x, first), x=lax.collapse(rows, 0, 2))

    def group(spans: tuple[Array, Array, Array]) -> Array:
        first, end, size = spans

        def tile(t: Array, total: Array) -> Array:
            return add([_part(a, t), _part(b, t)], size - (t - first) * groups.tile, total)

        if resumes(hardware, groups.tile):
            total = lax.fori_loop(first, end, tile, zeros)
        else:
            total = add([whole(x, first, end) for x in (a, b)], size, None)
        return rescaled(total, _part(a, first), _part(b, first), hardware)

    return lax.map(group, (*groups.spans, groups.sizes))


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
    cpu=functools.partial(_grouped, cpu=True),
)
