"""The exact sum of a dot product, rounded once.

Each row is written in digits of about 20 bits below its largest value. A float64 matmul of two
digits is exact. The digit products are added from the least significant up, as in long
multiplication, so the work follows the range that the data really has.
"""

import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import floats
from mxjax._src.formats.floats import add_to_odd, power_of_two
from mxjax._src.units.matrices import NOT_FINITE, Matrices, contract
from mxjax._src.xla.fusion import largest


def ideal(a: Matrices, b: Matrices, c: Array) -> Array:
    """`c + a.T @ b`, from and to float32 patterns. A sum that is exactly zero gives +0."""
    # Up to 2^5 digit products share a column, each a sum of K terms of 2 * width bits.
    width = (53 - 5 - (a.length - 1).bit_length()) // 2
    (x, x_top, x_count), (y, y_top, y_count) = _normalized(a, width), _normalized(b, width)
    start = floats.signed_float64(floats.from_bits(c))
    top = x_top.mT + y_top

    def digit(x: Array, i: Array) -> Array:
        return _above(x, -width * (i + 1)) - _above(x, -width * i)

    def column(done: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Adds the digit products with `i + j = place`, and settles the digit that they end in."""
        low, carry, rest = state
        place = x_count + y_count - 2 - done
        first, last = jnp.maximum(place - y_count + 1, 0), jnp.minimum(place, x_count - 1)
        higher = _above(rest, -width * (place + 1))
        total = lax.fori_loop(
            first,
            last + 1,
            lambda i, total: total + contract(digit(x, i), digit(y, place - i)),
            carry + (rest - higher),
        )
        carry = _above(total, -width * (place + 1))
        return add_to_odd(total - carry, low), carry, higher

    # c is fed in digit by digit too. Its part below every product starts the low sum.
    scaled = jnp.where(jnp.isfinite(start), start, 0) * power_of_two(-top)
    rest = _above(scaled, -width * (x_count + y_count))
    state = (scaled - rest, jnp.zeros_like(rest), rest)
    low, carry, rest = lax.fori_loop(0, x_count + y_count - 1, column, state)
    total = add_to_odd(add_to_odd(carry, rest), low) * power_of_two(top)

    def signs(operand: Matrices) -> Array:
        values = operand.whole().values
        return jnp.where(jnp.isfinite(values), jnp.sign(values), values)

    unusual = largest(jnp.maximum(x_top.max(), y_top.max())) >= NOT_FINITE
    special = lax.cond(unusual, lambda: start + contract(signs(a), signs(b)), lambda: start)
    total = jnp.where(jnp.isfinite(special), total, special)
    return jnp.where(total == 0, 0, floats.signed_bits(total))


def _normalized(operand: Matrices, width: int) -> tuple[Array, Array, Array]:
    """Values with each row scaled below 1/2; the exponents taken out; and the digits needed."""
    piece = operand.whole()
    low, top = piece.extremes(16)
    # A number is below 4 times its nominal power of two.
    top = jnp.maximum(top.max(1, keepdims=True), -200).astype(jnp.int64) + 3
    low = low.min(1, keepdims=True)
    depth = jnp.where(top >= NOT_FINITE, 1, jnp.maximum(top - low, 1))
    return piece.exact() * power_of_two(-top), top, (largest(depth) + width - 1) // width


def _above(x: Array, exponent: Array) -> Array:
    """The nearest multiple of `2**exponent`."""
    units = x * power_of_two(-exponent)  # This can overflow, for an x that is a multiple already.
    return jnp.where(jnp.abs(units) < 2.0**53, jnp.rint(units) * power_of_two(exponent), x)
