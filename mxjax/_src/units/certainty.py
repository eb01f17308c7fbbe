"""Which results a matrix unit reaches without ever rounding.

If `c` and all products are multiples of `2**q`, and neither their absolute sum nor any nominal
exponent stands further above that than the unit's narrowest adder, no stage loses a bit. Groups
have a narrower adder, so they must pass the same test among the products of a window.
"""

import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import floats
from mxjax._src.formats.floats import power_of_two
from mxjax._src.formats.packing import split_axis
from mxjax._src.units.matrices import LONGEST_PIECE, NO_EXPONENT, Matrices, Piece, contract
from mxjax._src.units.model import Model
from mxjax._src.xla.fusion import largest, materialize

FAR = -2 * NO_EXPONENT

# Of the products so far: the lowest set bit, the largest nominal exponent, the widest gap between
# those two within one window, and a measure of their size.
Summary = tuple[Array, Array, Array, Array]


def certain(a: Matrices, b: Matrices, c: Array, model: Model) -> Array:
    """Whether each result is the exact sum, whatever the model's grouping and rounding modes."""
    size = _window(model)

    def outer(x: Array, y: Array) -> Array:
        # Halves, because LLVM vectorises only the reductions that it can unroll.
        x, y = materialize((split_axis(x, -2, 16), split_axis(y, -2, 16)))
        return x[..., :, None] + y[..., None, :]

    def window(index: Array, so_far: Summary) -> Summary:
        x, y = _piece(a, index, size, model), _piece(b, index, size, model)
        low = materialize(outer(x.lowest_bits(), y.lowest_bits()).min(2)).min(1)
        top = materialize(outer(x.nominal, y.nominal).max(2)).max(1)
        return _merge(so_far, (low, top, top - low, contract(abs(x.exact()), abs(y.exact()))))

    return _fits(lax.fori_loop(0, a.pieces(size), window, _nothing(c)), c, model)


def all_certain(a: Matrices, b: Matrices, c: Array, model: Model, branches: bool) -> Array:
    """A quick test, from each row's extremes, that a float32 matmul gives the model's bits.

    With `branches`, it reads K piece by piece, and gives up at the first that rules this out.
    """
    size = LONGEST_PIECE if branches else a.codes.shape[1]

    def summary(operand: Matrices, index: Array) -> Summary:
        piece = _piece(operand, index, size, model)
        low, top = piece.extremes(_window(model))
        return low.min(1), top.max(1), (top - low).max(1), jnp.square(piece.exact()).sum(1)

    def hopeful(state: tuple[Array, Summary, Summary]) -> Array:
        index, x, y = state
        widest = _width(model) if model.group_bits is None else model.group_bits
        return (index < a.pieces(size)) & (largest(x[2]) + largest(y[2]) <= widest)

    def advance(state: tuple[Array, Summary, Summary]) -> tuple[Array, Summary, Summary]:
        index, x, y = state
        return index + 1, _merge(x, summary(a, index)), _merge(y, summary(b, index))

    start = (jnp.int32(0), _nothing(c[:, :, 0]), _nothing(c[:, 0, :]))
    done, x, y = lax.while_loop(hopeful, advance, start)
    low, top, span = (i[:, :, None] + j[:, None, :] for i, j in zip(x[:3], y[:3], strict=True))
    # The matmul needs operands that are normal in float32. The bound is Cauchy and Schwarz's.
    norms = [jnp.where((s[0] >= -126) & (s[1] < 126), jnp.sqrt(s[3]), jnp.inf) for s in (x, y)]
    bound = 1.001 * norms[0][:, :, None] * norms[1][:, None, :]
    return (done == a.pieces(size)) & ~largest(~_fits((low, top, span, bound), c, model))


def _window(model: Model) -> int:
    """A run of products that holds whole groups, and whole groups of any size up to 32."""
    return max(
        32, model.products_per_step if model.interleaved_groups else model.products_per_group
    )


def _width(model: Model) -> int:
    """The fraction bits of the narrowest adder after the groups."""
    widths = (model.sum_bits, model.late_sum_bits, model.c_bits, model.c_dropped_beyond)
    return min(n for n in (*widths, model.normalized_bits, model.precision) if n is not None)


def _piece(operand: Matrices, index: Array, size: int, model: Model) -> Piece:
    piece = operand.piece(index, size)
    if model.group_exponent == "largest":
        return piece
    raised = jnp.maximum(piece.nominal, piece.exponents.astype(jnp.int16))
    return piece._replace(nominal=jnp.where(piece.values == 0, piece.nominal, raised))


def _nothing(like: Array) -> Summary:
    far = jnp.full_like(like, FAR, jnp.int16)
    return far, -far, -far, jnp.zeros_like(like, jnp.float64)


def _merge(x: Summary, y: Summary) -> Summary:
    return jnp.minimum(x[0], y[0]), jnp.maximum(x[1], y[1]), jnp.maximum(x[2], y[2]), x[3] + y[3]


def _fits(products: Summary, c: Array, model: Model) -> Array:
    low, top, span, total = products
    width, floor, ceiling = _width(model), model.result.minexp, model.result.maxexp
    if model.min_exponent is not None:
        floor = max(floor, model.min_exponent - width)
    magnitude = c & floats.MAGNITUDE
    q = jnp.minimum(low, jnp.where(magnitude == 0, FAR, floats.lowest_bit(magnitude)))
    limit = power_of_two(jnp.clip(q + width + 1, -FAR, ceiling).astype(jnp.int64))
    fits = (q >= floor) & (top <= jnp.minimum(q + width, 126))
    fits &= total + floats.from_bits(magnitude) < limit
    return fits if model.group_bits is None else fits & (span <= model.group_bits)
