"""Few rows times packed weights, which are decoded as they are used and never stored whole."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import floats, packing
from mxjax._src.matmul.operand import Operand, product_shape
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.parts import unpack
from mxjax._src.xla.cuda import on_cuda
from mxjax._src.xla.fusion import materialize
from mxjax._src.xla.primitive import Primitive
from mxjax._src.xla.reductions import fused_sum

Product = Callable[[Array, MXArray], Array]

SMALLEST = 1 << 16  # A matrix with fewer weights is decoded in no time.
FEW_ROWS = 512  # With more, the matmul takes much longer than storing the decoded weights.
PIECE = 1 << 20  # So many floats stay in a CPU's cache: decoded weights, or the sums of runs.


def is_large(shape: tuple[int, ...], beside: tuple[int, ...]) -> bool:
    """Whether matrices of `shape` are too large to store needlessly. Both shapes must be known."""
    symbolic = any(map(jax.export.is_symbolic_dim, (*shape, *beside)))
    return not symbolic and math.prod(shape[-2:]) >= SMALLEST


def values(w: MXArray) -> Array:
    """As `Operand.bits`, but faster on a CPU, which may flush subnormals and give any NaN."""
    parts = unpack(w)
    if on_cuda() or not w.format.narrow:
        return floats.from_bits(parts.blocks.join(parts.block_scaled()))
    elements, scales = floats.from_bits(parts.sign | parts.magnitude), parts.scales
    if w.format.power_of_two:  # The least scale is subnormal, though its products need not be.
        assert scales.block is not None
        elements *= jnp.where(scales.block == 0, jnp.float32(0.5), 1)
        scales = scales.with_codes(jnp.maximum(scales.block, 1))
    return parts.blocks.join(elements * scales.block_value())


def product(x: Array, w: MXArray, whole: Product, *, cpu: bool) -> Array:
    """`whole(x, w)`, in the way that suits how many rows of `x` there are for each matrix of `w`.

    Args:
        x: Floats `[..., M, K]`.
        w: Matrices that are blocked along K, which is either of their last two axes.
        whole: Their matmul without tensor scales, which decodes all of its weights first.
        cpu: Whether a CPU will run it.
    """

    @jax.custom_batching.custom_vmap
    def chosen(x: Array, w: MXArray) -> Array:
        if not is_large(w.shape, x.shape):  # An exported `vmap` may have an unknown size.
            return whole(x, w)
        rows = math.prod(_result_shape(x, w)[:-1]) // max(math.prod(w.shape[:-2]), 1)
        if rows != 1:
            return _in_pieces(whole, x, w, PIECE) if cpu and 0 < rows <= FEW_ROWS else whole(x, w)
        # A CPU reads whole bytes down a column quickly only if it can unroll the run.
        run = 8 if cpu and w.axis == -2 and w.format.element.bits >= 8 else 32
        if not cpu:
            return _fused(x, w, run)
        return _in_pieces(lambda x, w: _fused_p(x, w, run=run)[0], x, w, run * PIECE // 2)

    @chosen.def_vmap
    def _(size: int, batched: list[Any], *operands: Any) -> tuple[Array, bool]:
        # A mapped axis may bring many more rows, so it becomes a leading one before the choice.
        mapped = [any(jax.tree.leaves(flags)) for flags in batched]
        rank = max(x.ndim - flag for x, flag in zip(operands, mapped, strict=True))

        def leading(leaf: Array, has_axis: bool) -> Array:
            leaf = leaf if has_axis else lax.broadcast(leaf, [size])
            return jnp.expand_dims(leaf, range(1, rank + 2 - leaf.ndim))

        each = zip(operands, batched, mapped, strict=True)
        aligned = [jax.tree.map(leading, x, has) if flag else x for x, has, flag in each]
        return chosen(*aligned), True

    return chosen(x, _in_vectors(w))


def _result_shape(x: Array, w: MXArray) -> tuple[int, ...]:
    return product_shape(Operand(x), Operand(w, axis=w.axis))


def _in_vectors(w: MXArray) -> MXArray:
    """`w` without its tensor scale, and with each tile's scale repeated for all of its vectors."""
    scales = None if w.scales is None else Operand(w, axis=w.axis).untiled(w.scales)
    return dataclasses.replace(w, scales=scales, tensor_scale=None, format=w.format.along(w.axis))


def _in_pieces(product: Product, x: Array, w: MXArray, size: int) -> Array:
    """`product`, for a few of the result's columns at a time, which take about `size` weights."""
    shape, mesh = _result_shape(x, w), jax.typeof(w.data).sharding.mesh
    width = -(-shape[-1] // -(-w.size // size) // 64) * 64
    # A loop over an axis that may be sharded would gather the weights on every device.
    if width >= shape[-1] or math.prod(mesh.shape[axis] for axis in mesh.auto_axes) > 1:
        return product(x, w)

    def piece(index: Array, y: Array) -> Array:
        start = jnp.minimum(index * width, shape[-1] - width)
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=width)
        part = jax.tree.map(lambda leaf: take(leaf, axis=leaf.ndim - 3 - w.axis), w)
        return lax.dynamic_update_slice_in_dim(y, product(x, part), start, -1)

    return lax.fori_loop(0, -(-shape[-1] // width), piece, jnp.zeros_like(x, jnp.float32, shape))


def _fused(x: Array, w: MXArray, run: int) -> Array:
    """Decodes inside the sum, so that only the sum of each `run` of terms is stored."""
    axis, whole = w.axis, math.lcm(run, w.format.block_size or 1)
    if w.length % whole:  # A loop that pads as it goes is not vectorised.
        w = materialize(_padded(w, whole))
    x = materialize(packing.resize(x.astype(jnp.float32), -1, w.length))
    terms = jnp.expand_dims(x, -3 - axis) * values(w)[..., None, :, :]
    return materialize(fused_sum(packing.split_axis(terms, axis, run), [axis])).sum(axis)


def _padded(w: MXArray, multiple: int) -> MXArray:
    length, bits = -(-w.length // multiple) * multiple, w.format.element.bits
    data = packing.resize(w.data, w.axis, length if bits == 8 else packing.word_count(length, bits))
    scales = w.scales
    if scales is not None:
        scales = packing.resize(scales, w.axis, length // (w.format.block_size or 1))
    return dataclasses.replace(w, data=data, scales=scales, length=length)


# Inside a loop, XLA would move some of the decoding out of it, and not vectorise what is left.
_fused_p = Primitive("mx_decoding_sum", _fused, once=True)
