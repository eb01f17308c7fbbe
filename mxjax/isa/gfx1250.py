"""gfx1250 (CDNA5), with waves of 32 lanes. A conversion names its result, then its source."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from mxjax.isa import widen
from mxjax.isa.instruction import Basis, element_named, selector
from mxjax.isa.matrix import ScaledWMMA
from mxjax.isa.narrow import Narrow, StochasticNarrow
from mxjax.isa.seeds import Prng
from mxjax.isa.table import Family

_NEAREST = Basis(
    "inferred",
    "Follows AMD's manual, and matches the expectations of AMD's device tests.",
    "The code of a NaN, and the result under a NaN scale; gfx950's are used.",
)
_STOCHASTIC = Basis(
    "inferred",
    "Follows AMD's manual, which AMD's emulator contradicts: see seed_reading.",
    "Which seed bits each element gets, and how they line up with it.",
)
_WIDENING = Basis(
    "inferred",
    "Follows AMD's manual, and matches the expectations of AMD's device tests.",
    "The bits of a NaN; flushing; the scale lanes of FP8's scale_sel 9 and 10, on which sources "
    "disagree; blocks of 16 on A0 silicon.",
)
_PRNG = Basis("inferred", "Follows AMD's manual, which defines it in full.", "It has no capture.")
_MATRIX = Basis(
    "inferred",
    "Layouts are those of AMD's manual, emulator and kernels. Sums are taken to follow the "
    "recordings of the unscaled instruction with FP16 accumulators.",
    "How sums are rounded, wherever they are not certain; NaN's bits; FP16_OVFL; negative E4M3 "
    "scales.",
)

_nearest = Family(Narrow, "gfx1250", _NEAREST)
_stochastic = Family(StochasticNarrow, "gfx1250", _STOCHASTIC)
_widen = Family(widen.CrossLaneWiden, "gfx1250", _WIDENING)

cvt_scalef32_pk8_fp8_f32 = _nearest("cvt_scalef32_pk8_fp8_f32")
cvt_scalef32_pk8_fp8_f16 = _nearest("cvt_scalef32_pk8_fp8_f16")
cvt_scalef32_pk8_fp8_bf16 = _nearest("cvt_scalef32_pk8_fp8_bf16")
cvt_scalef32_pk8_bf8_f32 = _nearest("cvt_scalef32_pk8_bf8_f32")
cvt_scalef32_pk8_bf8_f16 = _nearest("cvt_scalef32_pk8_bf8_f16")
cvt_scalef32_pk8_bf8_bf16 = _nearest("cvt_scalef32_pk8_bf8_bf16")
cvt_scalef32_pk16_fp6_f32 = _nearest("cvt_scalef32_pk16_fp6_f32")
cvt_scalef32_pk16_fp6_f16 = _nearest("cvt_scalef32_pk16_fp6_f16")
cvt_scalef32_pk16_fp6_bf16 = _nearest("cvt_scalef32_pk16_fp6_bf16")
cvt_scalef32_pk16_bf6_f32 = _nearest("cvt_scalef32_pk16_bf6_f32")
cvt_scalef32_pk16_bf6_f16 = _nearest("cvt_scalef32_pk16_bf6_f16")
cvt_scalef32_pk16_bf6_bf16 = _nearest("cvt_scalef32_pk16_bf6_bf16")
cvt_scalef32_pk8_fp4_f32 = _nearest("cvt_scalef32_pk8_fp4_f32")
cvt_scalef32_pk8_fp4_f16 = _nearest("cvt_scalef32_pk8_fp4_f16")
cvt_scalef32_pk8_fp4_bf16 = _nearest("cvt_scalef32_pk8_fp4_bf16")

cvt_scalef32_sr_pk8_fp8_f32 = _stochastic("cvt_scalef32_sr_pk8_fp8_f32")
cvt_scalef32_sr_pk8_fp8_f16 = _stochastic("cvt_scalef32_sr_pk8_fp8_f16")
cvt_scalef32_sr_pk8_fp8_bf16 = _stochastic("cvt_scalef32_sr_pk8_fp8_bf16")
cvt_scalef32_sr_pk8_bf8_f32 = _stochastic("cvt_scalef32_sr_pk8_bf8_f32")
cvt_scalef32_sr_pk8_bf8_f16 = _stochastic("cvt_scalef32_sr_pk8_bf8_f16")
cvt_scalef32_sr_pk8_bf8_bf16 = _stochastic("cvt_scalef32_sr_pk8_bf8_bf16")
cvt_scalef32_sr_pk16_fp6_f32 = _stochastic("cvt_scalef32_sr_pk16_fp6_f32")
cvt_scalef32_sr_pk16_fp6_f16 = _stochastic("cvt_scalef32_sr_pk16_fp6_f16")
cvt_scalef32_sr_pk16_fp6_bf16 = _stochastic("cvt_scalef32_sr_pk16_fp6_bf16")
cvt_scalef32_sr_pk16_bf6_f32 = _stochastic("cvt_scalef32_sr_pk16_bf6_f32")
cvt_scalef32_sr_pk16_bf6_f16 = _stochastic("cvt_scalef32_sr_pk16_bf6_f16")
cvt_scalef32_sr_pk16_bf6_bf16 = _stochastic("cvt_scalef32_sr_pk16_bf6_bf16")
cvt_scalef32_sr_pk8_fp4_f32 = _stochastic("cvt_scalef32_sr_pk8_fp4_f32")
cvt_scalef32_sr_pk8_fp4_f16 = _stochastic("cvt_scalef32_sr_pk8_fp4_f16")
cvt_scalef32_sr_pk8_fp4_bf16 = _stochastic("cvt_scalef32_sr_pk8_fp4_bf16")

cvt_scale_pk8_f32_fp8 = _widen("cvt_scale_pk8_f32_fp8")
cvt_scale_pk8_f16_fp8 = _widen("cvt_scale_pk8_f16_fp8")
cvt_scale_pk8_bf16_fp8 = _widen("cvt_scale_pk8_bf16_fp8")
cvt_scale_pk8_f32_bf8 = _widen("cvt_scale_pk8_f32_bf8")
cvt_scale_pk8_f16_bf8 = _widen("cvt_scale_pk8_f16_bf8")
cvt_scale_pk8_bf16_bf8 = _widen("cvt_scale_pk8_bf16_bf8")
cvt_scale_pk16_f32_fp6 = _widen("cvt_scale_pk16_f32_fp6")
cvt_scale_pk16_f16_fp6 = _widen("cvt_scale_pk16_f16_fp6")
cvt_scale_pk16_bf16_fp6 = _widen("cvt_scale_pk16_bf16_fp6")
cvt_scale_pk16_f32_bf6 = _widen("cvt_scale_pk16_f32_bf6")
cvt_scale_pk16_f16_bf6 = _widen("cvt_scale_pk16_f16_bf6")
cvt_scale_pk16_bf16_bf6 = _widen("cvt_scale_pk16_bf16_bf6")
cvt_scale_pk8_f32_fp4 = _widen("cvt_scale_pk8_f32_fp4")
cvt_scale_pk8_f16_fp4 = _widen("cvt_scale_pk8_f16_fp4")
cvt_scale_pk8_bf16_fp4 = _widen("cvt_scale_pk8_bf16_fp4")

prng_b32 = Prng("prng_b32", "gfx1250", _PRNG)

_wmma = functools.partial(ScaledWMMA, target="gfx1250", basis=_MATRIX, wave=32, c_run=8)
_wmma16 = functools.partial(_wmma, block=16)

wmma_scale_f32_16x16x128_f8f6f4 = _wmma("wmma_scale_f32_16x16x128_f8f6f4", shape=(16, 16, 128))
wmma_scale_f32_32x16x128_f4 = _wmma("wmma_scale_f32_32x16x128_f4", shape=(32, 16, 128))
wmma_scale16_f32_16x16x128_f8f6f4 = _wmma16(
    "wmma_scale16_f32_16x16x128_f8f6f4", shape=(16, 16, 128)
)
wmma_scale16_f32_32x16x128_f4 = _wmma16("wmma_scale16_f32_32x16x128_f4", shape=(32, 16, 128))

_WIDENINGS = {
    (op.element, op.dtype): op
    for op in list(globals().values())
    if isinstance(op, widen.CrossLaneWiden)
}


def scale_sources(format: str | int, scale_sel: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lane and the byte that hold each lane's scale, in a `cvt_scale_pk*`.

    Raises:
        ValueError: If the format is unknown, or has no such `scale_sel`.

    Examples:
        >>> from mxjax.isa import gfx1250
        >>> lanes, bytes_ = gfx1250.scale_sources("e2m1", scale_sel=1)
        >>> print(lanes[::16], bytes_[::16])
        [16 16] [0 1]
    """
    bits = element_named("scale_sources", "format", format).bits
    return widen.scale_sources(bits, scale_sel, "scale_sources")


def scale_sel(
    format: str | int,
    block_size: int = 32,
    first_scale_lane: int = 0,
    first_scale_byte: int = 0,
    *,
    as_mlir_lowers: bool = False,
) -> int:
    """Returns the `scale_sel` for the attributes of MLIR's `amdgpu.scaled_ext_packed_matrix`.

    By default it is the value that makes the hardware do what MLIR's documentation describes.
    MLIR's lowering appears to emit other values, which `as_mlir_lowers` gives.

    Raises:
        ValueError: If MLIR does not allow these attributes for this format.

    Examples:
        >>> from mxjax.isa import gfx1250
        >>> gfx1250.scale_sel("e2m1", block_size=32, first_scale_lane=16)
        1
    """
    element = element_named("scale_sel", "format", format)
    fine = selector("scale_sel", "block_size", block_size, (16, 32)) == 16
    if isinstance(first_scale_lane, int) and first_scale_lane == 1:
        raise ValueError("first_scale_lane=1 is the older spelling of 16. Pass 16.")
    half = selector("scale_sel", "first_scale_lane", first_scale_lane, (0, 16)) // 16
    owner = f"{element.name} with block_size={block_size} and first_scale_lane={first_scale_lane}"
    if element.bits < 8:
        byte = selector(owner, "first_scale_byte", first_scale_byte, (0, 1) if fine else (0, 2))
        if as_mlir_lowers:
            return 4 * half + 2 * (byte == 2) + fine
        return 4 + half + 2 * byte if fine else half + byte
    byte = selector(owner, "first_scale_byte", first_scale_byte, (2 * half,) if fine else range(4))
    if as_mlir_lowers:
        return 8 * half + 2 * byte + fine
    return 8 * fine + half + (byte & 2) + 4 * (byte & 1)


def scaled_ext_packed_matrix(
    src: ArrayLike,
    scale: ArrayLike,
    *,
    format: str | int,
    dtype: DTypeLike = jnp.float32,
    block_size: int = 32,
    first_scale_lane: int = 0,
    first_scale_byte: int = 0,
) -> Array:
    """MLIR's `amdgpu.scaled_ext_packed_matrix`, as its documentation describes it.

    Args:
        src: uint32 `[..., 32, registers]`.
        scale: uint32 `[..., 32]`: four E8M0 bytes in each lane.
        format: The elements' format, by name or by ISA code.
        dtype: float32, float16 or bfloat16.
        block_size: 16 or 32.
        first_scale_lane: 0 or 16: the half of the wave that holds the scales.
        first_scale_byte: The byte that lanes 0 to 15 use.

    Returns:
        `[..., 32, elements]`, of `dtype`.

    Raises:
        TypeError: If `dtype` is another type, or an operand is not uint32.
        ValueError: If a shape is wrong, or MLIR does not allow these attributes for this format.

    Examples:
        >>> from mxjax.isa import gfx1250
        >>> ones, scales = [[0x22222222]] * 32, [0x807F] * 32
        >>> print(gfx1250.scaled_ext_packed_matrix(ones, scales, format="e2m1")[::16, 0])
        [1. 2.]
    """
    select = scale_sel(format, block_size, first_scale_lane, first_scale_byte)
    key = element_named("scaled_ext_packed_matrix", "format", format), jnp.dtype(dtype)
    if key not in _WIDENINGS:
        raise TypeError(f"dtype must be float32, float16 or bfloat16; got {key[1]}.")
    return _WIDENINGS[key](src, scale, select)
