"""Conversions from 8, 6 and 4 bits to floats."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from mxjax._src.formats import Format, codes, packing
from mxjax._src.formats.floats import INF, MAGNITUDE, NAN, SIGN
from mxjax._src.formats.scales import Scales
from mxjax._src.xla.primitive import Primitive
from mxjax.isa.instruction import common_shape, floats, mode, selector, words
from mxjax.isa.narrow import Conversion, per_element, scale_code

__all__ = ["CrossLaneWiden", "UnscaledWiden", "Widen", "WidenToHalf"]

WAVE = 32


class _Widening(Conversion):
    def _run(
        self,
        src: ArrayLike,
        scale: Array,
        sel: int,
        fp16_ovfl: bool,
        flush_denormals: bool,
        scale_sel: int | None = None,
    ) -> Array:
        lanes = () if scale_sel is None else (WAVE,)
        src = words(self, "src", src, *lanes, self.registers)
        common_shape(self, src=src.shape[:-1], scale=scale.shape)
        return _widen_p(
            src,
            scale,
            instruction=self,
            sel=selector(self, "sel", sel, self.selectors),
            scale_sel=scale_sel,
            saturate=mode(self, "fp16_ovfl", fp16_ovfl),
            flush=mode(self, "flush_denormals", flush_denormals),
        )[0]


class Widen(_Widening):
    """A scaled conversion in which each lane works alone.

    Examples:
        >>> from mxjax.isa import gfx950
        >>> print(gfx950.cvt_scalef32_pk_f32_fp4([0xF1], 2.0))
        [  1. -12.]
    """

    def __call__(
        self,
        src: ArrayLike,
        scale: ArrayLike,
        sel: int = 0,
        *,
        fp16_ovfl: bool = False,
        flush_denormals: bool = False,
    ) -> Array:
        """Unpacks elements and multiplies them by a power of two.

        Args:
            src: uint32 `[..., registers]`.
            scale: float32 `[...]`. Only its exponent field counts.
            sel: The byte or half to read, for forms that read part of a register.
            fp16_ovfl: Whether float16 results saturate, unless they overflow float32 too.
            flush_denormals: Whether subnormal results become zero.

        Returns:
            `[..., elements]`, of the result type.

        Raises:
            TypeError: If an operand has another type, or a selector or a mode is traced.
            ValueError: If a shape, a selector or a format is not one that the instruction takes.
        """
        return self._run(src, floats(self, "scale", scale, "f4"), sel, fp16_ovfl, flush_denormals)


class WidenToHalf(Widen):
    """A scaled conversion that writes one half of a register.

    Examples:
        >>> from mxjax.isa import gfx950
        >>> print(gfx950.cvt_scalef32_f16_fp8([0x38], 4.0))
        [4.]
    """

    def __call__(
        self,
        src: ArrayLike,
        scale: ArrayLike,
        sel: int = 0,
        *,
        old: ArrayLike | None = None,
        dst_sel: int = 0,
        fp16_ovfl: bool = False,
        flush_denormals: bool = False,
    ) -> Array:
        """Converts byte `sel` of `src` to float16, as the packed forms convert two.

        Returns float16 `[..., 1]`. Given the destination register `old`, as uint32 `[...]`, it
        returns both halves of that as float16 `[..., 2]`, with half `dst_sel` replaced.

        Raises:
            TypeError: If an operand has another type, or a selector or a mode is traced.
            ValueError: If a shape, a selector or a format is not one that the instruction takes.
        """
        dst_sel = selector(self, "dst_sel", dst_sel, (0, 1))
        new = super().__call__(
            src, scale, sel, fp16_ovfl=fp16_ovfl, flush_denormals=flush_denormals
        )
        if old is None and dst_sel == 0:
            return new
        kept = words(self, "old", 0 if old is None else old)
        shape = (*common_shape(self, src=new.shape[:-1], old=kept.shape), 2)
        halves = jnp.broadcast_to(lax.bitcast_convert_type(kept, jnp.uint16), shape)
        return halves.at[..., dst_sel].set(new[..., 0].view(jnp.uint16)).view(jnp.float16)


class UnscaledWiden(_Widening):
    """A conversion without a scale.

    Examples:
        >>> from mxjax.isa import gfx950
        >>> print(gfx950.cvt_f32_fp8([0x7E38], sel=1))
        [448.]
    """

    def __call__(self, src: ArrayLike, sel: int = 0) -> Array:
        """Converts the byte or half `sel` of uint32 `[..., 1]` exactly.

        Returns:
            float32 `[..., elements]`.

        Raises:
            TypeError: If an operand has another type, or a selector or a mode is traced.
            ValueError: If a shape, a selector or a format is not one that the instruction takes.
        """
        return self._run(src, jnp.float32(1), sel, False, False)


class CrossLaneWiden(_Widening):
    """A scaled conversion in which a lane's scale can come from another lane.

    Examples:
        >>> from mxjax.isa import gfx1250
        >>> ones, scales = [[0x22222222]] * 32, [0x807F] * 32
        >>> print(gfx1250.cvt_scale_pk8_f32_fp4(ones, scales)[::16, 0])
        [1. 2.]
    """

    def __call__(
        self,
        src: ArrayLike,
        scale: ArrayLike,
        scale_sel: int = 0,
        *,
        fp16_ovfl: bool = False,
        flush_denormals: bool = False,
    ) -> Array:
        """Unpacks and scales a wave's elements.

        Args:
            src: uint32 `[..., 32, registers]`.
            scale: uint32 `[..., 32]`: four E8M0 bytes in each lane.
            scale_sel: Which lane and byte serve each lane: see `gfx1250.scale_sources`.
            fp16_ovfl: Whether float16 results saturate, unless they overflow float32 too.
            flush_denormals: Whether subnormal results become zero.

        Returns:
            `[..., 32, elements]`, of the result type.

        Raises:
            TypeError: If an operand has another type, or a selector or a mode is traced.
            ValueError: If a shape, a selector or a format is not one that the instruction takes.
        """
        scale_sources(self.element.bits, scale_sel, self)
        scale = words(self, "scale", scale, WAVE)
        return self._run(src, scale, 0, fp16_ovfl, flush_denormals, int(scale_sel))


def scale_selectors(bits: int) -> range:
    """The values of `scale_sel` for elements of this width."""
    return range(12 if bits == 8 else 16)


def scale_sources(bits: int, scale_sel: int, owner: object) -> tuple[np.ndarray, np.ndarray]:
    """For each lane of a wave, the lane and the byte that hold its scale."""
    scale_sel = selector(owner, "scale_sel", scale_sel, scale_selectors(bits))
    s0, s1, s2, s3 = ((scale_sel >> i) & 1 for i in range(4))
    half, row = np.divmod(np.arange(WAVE, dtype=np.uint32), 16)
    if bits == 8:
        byte = 2 * s1 + (half if s3 else np.full_like(half, s2))
    else:
        byte = s1 + 2 * half if s2 else 2 * s1 + half
    return row + 16 * s0, byte


def _widen(
    src: Array,
    scale: Array,
    instruction: Conversion,
    sel: int,
    scale_sel: int | None,
    saturate: bool,
    flush: bool,
) -> Array:
    element, dtype = instruction.element, instruction.dtype
    if scale_sel is None:
        code_of_scale = scale_code(scale)
    else:
        lane, byte = scale_sources(element.bits, scale_sel, instruction)
        code_of_scale = ((scale[..., lane] >> (8 * byte)) & 0xFF).astype(jnp.int32)
    stored = packing.unpack(src >> (sel * instruction.bits), element.bits, instruction.count)
    shape = jnp.broadcast_shapes(stored.shape, (*scale.shape, 1))
    scales = Scales(Format(element), per_element(code_of_scale[..., None], shape))
    bits = scales.times_block(*codes.decode(per_element(stored, shape), element), in_range=False)
    bits = jnp.where((bits & MAGNITUDE) > INF, NAN | SIGN, bits).reshape(shape)
    result = codes.narrow(bits, dtype, saturate=saturate)
    if not flush:
        return result
    pattern, info = result.view(f"i{dtype.itemsize}"), jnp.finfo(dtype)
    exponent = (pattern >> info.nmant) & ((1 << info.nexp) - 1)
    sign = pattern & -(1 << (info.bits - 1))
    return jnp.where(exponent == 0, sign, pattern).view(dtype)


_widen_p = Primitive("mx_widen", _widen)
