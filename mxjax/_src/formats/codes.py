"""Codes to float32 bit patterns and back, for elements and for the 16-bit float types."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from mxjax._src.formats.element import TF32, Codebook, Element
from mxjax._src.formats.floats import INF, MAGNITUDE, NAN, SIGN, bits_of, from_bits, to_bits
from mxjax._src.xla.cuda import on_cuda
from mxjax._src.xla.tables import look_up


def decode(codes: Array, element: Element, *, unpacked: bool = False) -> tuple[Array, Array]:
    """The sign bit and the magnitude of each code, as parts of a float32 pattern.

    Whether the codes were just `unpacked` changes only the speed.
    """
    codes = codes.astype(jnp.int32)
    if isinstance(element, Codebook):
        unused = [np.nan] * ((1 << element.bits) - len(element.values))
        table = np.array([*element.values, *unused], np.float32).view(np.int32)
        bits = look_up(table, codes, unpacked=unpacked)
        return bits & SIGN, bits & MAGNITUDE
    if element == TF32:
        return codes & SIGN, codes & MAGNITUDE & (-1 << TF32.ignored_bits)
    if element.exponent_bits == 8:  # A float32's leading bits, but for E8M0's least value.
        magnitude = codes << 23 - element.mantissa_bits & MAGNITUDE
        if element.signed:
            return codes << 32 - element.bits & SIGN, magnitude
        return jnp.zeros_like(codes), jnp.where(codes == 255, NAN, jnp.maximum(magnitude, 1 << 22))
    sign = codes << 32 - element.bits & SIGN if element.signed else jnp.zeros_like(codes)
    if element.twos_complement:
        field = jnp.abs(codes << 32 - element.bits >> 32 - element.bits)
    else:
        field = codes & element.magnitude_mask
    magnitude = to_bits(field.astype(jnp.float32) * element.value(1))
    if element.exponent_bits > 1:
        normal = (field << 23 - element.mantissa_bits) + (127 - element.bias << 23)
        magnitude = jnp.where(field < 1 << element.mantissa_bits, magnitude, normal)
    if element.specials == "fnuz":
        magnitude = jnp.where(codes == element.nan_code, NAN, magnitude)
    elif element.specials != "none":
        magnitude = jnp.where(field > element.max_code, NAN, magnitude)
    if element.specials == "ieee":
        magnitude = jnp.where(field == element.max_code + 1, INF, magnitude)
    return sign, magnitude


def attach_sign(sign: Array, code: Array, element: Element) -> Array:
    """The code of a value, from its sign bit and the code of its magnitude."""
    if element == TF32:
        return sign | (code << TF32.ignored_bits)
    if element.twos_complement:
        return jnp.where(sign < 0, -code, code) & (1 << element.bits) - 1
    bit = (sign >> (32 - element.bits)) & (1 << (element.bits - 1))
    return code | (bit if element.has_negative_zero else jnp.where(code > 0, bit, 0))


def widen(x: Array) -> Array:
    """The float32 pattern of a float32, bfloat16 or float16.

    XLA would merge a plain conversion with whatever produced `x`, and skip the rounding to 16 bits.
    """
    if x.dtype == jnp.bfloat16:
        return x.view(jnp.int16).astype(jnp.int32) * (1 << 16)  # Triton takes no shift.
    if x.dtype == jnp.float16:
        x = lax.optimization_barrier(x)
    return to_bits(x.astype(jnp.float32))


def narrow(bits: Array, dtype: DTypeLike, *, saturate: bool = True, one_nan: bool = False) -> Array:
    """A float32 pattern as `dtype`, rounded to nearest.

    With `saturate`, finite stays finite. `one_nan` promises that no NaN is negative.
    """
    if dtype == jnp.float32:
        return from_bits(bits)
    magnitude = bits & MAGNITUDE
    if saturate:
        largest = bits_of(float(jnp.finfo(dtype).max))
        bits = jnp.where((magnitude > largest) & (magnitude < INF), bits & SIGN | largest, bits)
    if dtype == jnp.bfloat16 and not on_cuda():
        return cut_to_bfloat16(bits + 0x7FFF + (bits >> 16 & 1))
    up, down = np.array([np.nan, -np.nan], dtype).view(np.int16)  # Backends differ in their NaNs.
    nan = up if one_nan else jnp.where(bits < 0, down, up)
    return jnp.where(magnitude > INF, nan, from_bits(bits).astype(dtype).view(jnp.int16)).view(
        dtype
    )


def cut_to_bfloat16(bits: Array) -> Array:
    """The upper half of a float32 pattern. A GPU may give any NaN for a NaN."""
    if on_cuda():  # Triton takes no shift.
        return from_bits(bits & -(1 << 16)).astype(jnp.bfloat16)
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)
