"""`ragged_dot`: a linear layer for each group of rows, as in a mixture of experts."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from mxjax._src.matmul.grouped import Groups
from mxjax._src.matmul.operand import Operand
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.noise import typed_key
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.training.custom import OwnQuantizer
from mxjax._src.training.dot import as_matrices, checked_call, refuse_untransformed, result_type
from mxjax._src.training.hadamard import Hadamard
from mxjax._src.training.linear import Call, linear
from mxjax._src.training.observer import Watch
from mxjax._src.training.recipe import Recipe
from mxjax._src.xla.mappings import disposable_jit
from mxjax._src.xla.primitive import vary_together
from mxjax._src.xla.sharding import product_spec, sharded, spec_of

LONGEST_STEP = 128  # Of any matrix unit. A sum can only be resumed between two steps.
TILES = (8, 512)  # The fewest rows that are worth a matmul, and the most that make it faster.


def ragged_dot(
    lhs: ArrayLike | Operand,
    rhs: ArrayLike | MXArray,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
    *,
    recipe: Recipe,
    key: Array | None = None,
) -> Array:
    """`jax.lax.ragged_dot`, with the product and both of its gradients computed by `recipe`.

    Each group gets what `dot_general` gives for its rows alone: no block, run of a transform or
    tensor scale crosses from one group to the next.

    Args:
        lhs: The tokens `[M, K]`, sorted by group.
        rhs: The weights `[G, K, N]`, or a frozen `MXArray` that is blocked along `K`.
        group_sizes: How many rows each group has, which may be traced.
        precision: Always met, since products are exact and sums are float32.
        preferred_element_type: The result's type; by default, that of the unpacked operands.
        group_offset: Where `rhs` holds only some of the groups, the index of its first.
        out_sharding: The result's sharding on an explicit mesh.
        recipe: What to quantise, and how.
        key: A JAX random key, if the recipe rounds stochastically. Use a new one for each call.

    Returns:
        `[M, N]`. Rows that belong to none of the groups of `rhs` are zero.

    Raises:
        TypeError: If the tokens are not floats, or the sizes not integers.
        ValueError: If the shapes do not fit, or known sizes are negative or add up to over `M`.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> x, w = jnp.full((3, 32), 2.4), jnp.stack([jnp.ones((32, 1)), -jnp.ones((32, 1))])
        >>> print(mx.ragged_dot(x, w, jnp.array([2, 1]), recipe=mx.recipes.ocp("mxfp4")).T)
        [[ 64.  64. -64.]]
    """
    del precision
    refuse_untransformed(recipe, rhs)
    y = ragged(lhs, rhs, group_sizes, group_offset, preferred_element_type, recipe, key)
    return y if out_sharding is None else jax.reshard(y, out_sharding)


def ragged(
    lhs: Any,
    rhs: Any,
    group_sizes: ArrayLike,
    group_offset: ArrayLike | None,
    dtype: DTypeLike | None,
    recipe: Recipe,
    key: Array | None,
    watch: Watch | None = None,
) -> Array:
    """`ragged_dot`. Packed weights are taken to be transformed."""
    x, w, call = checked_call(lhs, rhs, recipe, key, watch)
    if isinstance(x, MXArray):
        raise TypeError("ragged_dot takes its tokens as floats. Call dequantize on them first.")
    sizes = _checked_sizes(group_sizes, x.shape, w.shape, whole=group_offset is None)
    offset = jnp.asarray(0 if group_offset is None else group_offset, jnp.int32).reshape(())
    return _ragged(x, w, sizes, offset, call, recipe).astype(dtype or result_type(x, w))


def _checked_sizes(sizes: Any, x: tuple[int, ...], w: tuple[int, ...], *, whole: bool) -> Array:
    sizes = jnp.asarray(sizes)
    if len(x) != 2 or len(w) != 3 or x[1] != w[1] or sizes.ndim != 1:
        raise ValueError(
            f"ragged_dot takes shapes [M, K], [G, K, N] and [G]; got {x}, {w} and {sizes.shape}."
        )
    if len(sizes) < w[0] or whole and len(sizes) > w[0]:
        raise ValueError(f"rhs has {w[0]} groups, but group_sizes has {len(sizes)}. Give one each.")
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must be integers; got {sizes.dtype}.")
    known = not isinstance(sizes, jax.core.Tracer)
    if known and (np.any(np.asarray(sizes) < 0) or np.asarray(sizes).sum() > x[0]):
        raise ValueError(
            f"group_sizes must not be negative, nor add up to more than the {x[0]} rows of lhs; "
            f"got {sizes}."
        )
    return sizes.astype(jnp.int32)


@functools.partial(disposable_jit, static_argnums=5, inline=True)
def _ragged(x: Any, w: Any, sizes: Array, offset: Array, call: Call, recipe: Recipe) -> Array:
    (rows, _), (count, _, width) = x.shape, w.shape

    def run(x: Any, w: Any, sizes: Array, offset: Array, call: Call) -> Array:
        if not rows * count:
            return jnp.zeros((rows, width), jnp.float32)
        edges = jnp.minimum(jnp.cumsum(jnp.pad(jnp.maximum(sizes, 0), (1, 0))), rows)
        edges = lax.dynamic_slice_in_dim(edges, offset, count + 1)
        groups = Groups(edges[:-1], jnp.diff(edges), rows, _tile(recipe, rows // count))
        x, w, groups, call = vary_together((x, as_matrices(w, (1,), (0,), -2), groups, call))
        if _needs_whole_groups(recipe):
            return _group_by_group(x, w, groups, call, recipe)
        return linear(x, w, dataclasses.replace(call, groups=groups), recipe)

    spec = product_spec((x, w), (spec_of(x), spec_of(w)[1:]), [[1], [0]], [[], []])
    return sharded(run, spec)(x, w, sizes, offset, call)


def _tile(recipe: Recipe, mean: int) -> int:
    """Half of the mean group, so that padding adds a quarter, in whole blocks, runs and steps."""
    wgrad = recipe.wgrad
    lengths = [getattr(wgrad.transform, "size", 1), LONGEST_STEP if wgrad.hardware else 1]
    for side in (wgrad.lhs, wgrad.rhs):
        if isinstance(side, Quantizer):
            lengths += [side.format.along(-2).block_size or 1, side.run or 1]
    whole = math.lcm(*lengths, TILES[0])
    return max(min(mean // 2, TILES[1]) // whole, 1) * whole


def _needs_whole_groups(recipe: Recipe) -> bool:
    """Whether tokens share tiles, or a user's function sees several at once, however it likes."""
    wgrad = recipe.wgrad
    return (
        type(wgrad.transform) not in (Hadamard, type(None))
        or OwnQuantizer in (type(wgrad.lhs), type(wgrad.rhs))
        or any(
            side.format.tiled if isinstance(side, Quantizer) else side and not side.per_vector
            for side in (recipe.forward.lhs, recipe.dgrad.lhs)
        )
    )


def _group_by_group(x: Any, w: Any, groups: Groups, call: Call, recipe: Recipe) -> Array:
    """Each group through a dense layer, with zeros for all the other rows."""
    positions = jnp.arange(groups.rows, dtype=jnp.int32)[:, None]

    @jax.checkpoint
    def group(x: Any, w: Any, index: Array, start: Array, size: Array) -> Array:
        def own(rows: Array) -> Array:
            return jnp.where(positions < size, rows, 0)

        key = call.key
        if key is not None:
            key = jax.random.key_data(jax.random.fold_in(typed_key(key), index))
        rows = jax.tree.map(lambda x: own(jnp.roll(x, -start, 0)) if x.ndim else x, x)
        matrix = jax.tree.map(lambda leaf: leaf[index] if leaf.ndim else leaf, w)
        y = linear(rows, matrix, dataclasses.replace(call, key=key, rows=size), recipe)
        return jnp.roll(own(y), start, 0)

    y = jnp.zeros_like(groups.sizes, jnp.float32, (groups.rows, w.shape[-1]))
    spans = jnp.arange(len(groups.sizes)), groups.starts, groups.sizes
    return lax.scan(lambda y, span: (y + group(x, w, *span), None), y, spans)[0]
