"""gfx950 (CDNA4), with waves of 64 lanes. A conversion names its result, then its source."""

import functools

from mxjax.isa.instruction import Basis
from mxjax.isa.matrix import MFMA, ScaledMFMA
from mxjax.isa.narrow import Narrow, StochasticNarrow, UnscaledNarrow, UnscaledStochasticNarrow
from mxjax.isa.seeds import Prng
from mxjax.isa.table import Family
from mxjax.isa.widen import UnscaledWiden, Widen, WidenToHalf

_EMULATOR = "Matches the emulator that AMD calibrated on an MI350X."
_CAPTURED = Basis(
    "silicon",
    "Matches 21 corner cases captured on an MI350X, and the emulator that AMD calibrated on it.",
    "No capture rounds between two nonzero codes, or has a selector other than 0.",
)
_CALIBRATED = Basis("published", _EMULATOR, "Which mode field flushes 16-bit inputs.")
_WIDENING = Basis(
    "published",
    _EMULATOR,
    "FP6 under a NaN scale, and which mode field flushes 16-bit results.",
)
_UNSCALED = Basis("published", _EMULATOR, "Which mode field flushes the results of a narrowing.")
_PRNG = Basis(
    "published",
    "Follows AMD's manual, as do the packed stochastic conversions of the calibrated emulator.",
    "The instruction itself has no capture.",
)
_MATRIX = Basis(
    "silicon",
    "Sums match 10 dot products captured on an MI350X. Whole waves match the emulator that AMD "
    "calibrated on it, in every pair of formats and of selectors.",
    "Modifiers on C. The captures cover six pairs of formats; only one is scaled.",
)

_captured = Family(Narrow, "gfx950", _CAPTURED)
_captured_stochastic = Family(StochasticNarrow, "gfx950", _CAPTURED)
_nearest = Family(Narrow, "gfx950", _CALIBRATED)
_stochastic = Family(StochasticNarrow, "gfx950", _CALIBRATED)
_widen = Family(Widen, "gfx950", _WIDENING)
_widen_to_half = Family(WidenToHalf, "gfx950", _WIDENING)
_plain_nearest = Family(UnscaledNarrow, "gfx950", _UNSCALED)
_plain_stochastic = Family(UnscaledStochasticNarrow, "gfx950", _UNSCALED)
_plain_widen = Family(UnscaledWiden, "gfx950", _UNSCALED)

cvt_scalef32_pk_fp8_f32 = _captured("cvt_scalef32_pk_fp8_f32")
cvt_scalef32_pk_fp4_f32 = _captured("cvt_scalef32_pk_fp4_f32")
cvt_scalef32_sr_fp8_f32 = _captured_stochastic("cvt_scalef32_sr_fp8_f32")

cvt_scalef32_pk_fp8_f16 = _nearest("cvt_scalef32_pk_fp8_f16")
cvt_scalef32_pk_fp8_bf16 = _nearest("cvt_scalef32_pk_fp8_bf16")
cvt_scalef32_pk_bf8_f32 = _nearest("cvt_scalef32_pk_bf8_f32")
cvt_scalef32_pk_bf8_f16 = _nearest("cvt_scalef32_pk_bf8_f16")
cvt_scalef32_pk_bf8_bf16 = _nearest("cvt_scalef32_pk_bf8_bf16")
cvt_scalef32_pk_fp4_f16 = _nearest("cvt_scalef32_pk_fp4_f16")
cvt_scalef32_pk_fp4_bf16 = _nearest("cvt_scalef32_pk_fp4_bf16")
cvt_scalef32_2xpk16_fp6_f32 = _nearest("cvt_scalef32_2xpk16_fp6_f32")
cvt_scalef32_2xpk16_bf6_f32 = _nearest("cvt_scalef32_2xpk16_bf6_f32")
cvt_scalef32_pk32_fp6_f16 = _nearest("cvt_scalef32_pk32_fp6_f16")
cvt_scalef32_pk32_fp6_bf16 = _nearest("cvt_scalef32_pk32_fp6_bf16")
cvt_scalef32_pk32_bf6_f16 = _nearest("cvt_scalef32_pk32_bf6_f16")
cvt_scalef32_pk32_bf6_bf16 = _nearest("cvt_scalef32_pk32_bf6_bf16")

cvt_scalef32_sr_fp8_f16 = _stochastic("cvt_scalef32_sr_fp8_f16")
cvt_scalef32_sr_fp8_bf16 = _stochastic("cvt_scalef32_sr_fp8_bf16")
cvt_scalef32_sr_bf8_f32 = _stochastic("cvt_scalef32_sr_bf8_f32")
cvt_scalef32_sr_bf8_f16 = _stochastic("cvt_scalef32_sr_bf8_f16")
cvt_scalef32_sr_bf8_bf16 = _stochastic("cvt_scalef32_sr_bf8_bf16")
cvt_scalef32_sr_pk_fp4_f32 = _stochastic("cvt_scalef32_sr_pk_fp4_f32")
cvt_scalef32_sr_pk_fp4_f16 = _stochastic("cvt_scalef32_sr_pk_fp4_f16")
cvt_scalef32_sr_pk_fp4_bf16 = _stochastic("cvt_scalef32_sr_pk_fp4_bf16")
cvt_scalef32_sr_pk32_fp6_f32 = _stochastic("cvt_scalef32_sr_pk32_fp6_f32")
cvt_scalef32_sr_pk32_fp6_f16 = _stochastic("cvt_scalef32_sr_pk32_fp6_f16")
cvt_scalef32_sr_pk32_fp6_bf16 = _stochastic("cvt_scalef32_sr_pk32_fp6_bf16")
cvt_scalef32_sr_pk32_bf6_f32 = _stochastic("cvt_scalef32_sr_pk32_bf6_f32")
cvt_scalef32_sr_pk32_bf6_f16 = _stochastic("cvt_scalef32_sr_pk32_bf6_f16")
cvt_scalef32_sr_pk32_bf6_bf16 = _stochastic("cvt_scalef32_sr_pk32_bf6_bf16")

cvt_scalef32_f32_fp8 = _widen("cvt_scalef32_f32_fp8")
cvt_scalef32_f32_bf8 = _widen("cvt_scalef32_f32_bf8")
cvt_scalef32_pk_f32_fp8 = _widen("cvt_scalef32_pk_f32_fp8")
cvt_scalef32_pk_f16_fp8 = _widen("cvt_scalef32_pk_f16_fp8")
cvt_scalef32_pk_bf16_fp8 = _widen("cvt_scalef32_pk_bf16_fp8")
cvt_scalef32_pk_f32_bf8 = _widen("cvt_scalef32_pk_f32_bf8")
cvt_scalef32_pk_f16_bf8 = _widen("cvt_scalef32_pk_f16_bf8")
cvt_scalef32_pk_bf16_bf8 = _widen("cvt_scalef32_pk_bf16_bf8")
cvt_scalef32_pk_f32_fp4 = _widen("cvt_scalef32_pk_f32_fp4")
cvt_scalef32_pk_f16_fp4 = _widen("cvt_scalef32_pk_f16_fp4")
cvt_scalef32_pk_bf16_fp4 = _widen("cvt_scalef32_pk_bf16_fp4")
cvt_scalef32_pk32_f32_fp6 = _widen("cvt_scalef32_pk32_f32_fp6")
cvt_scalef32_pk32_f16_fp6 = _widen("cvt_scalef32_pk32_f16_fp6")
cvt_scalef32_pk32_bf16_fp6 = _widen("cvt_scalef32_pk32_bf16_fp6")
cvt_scalef32_pk32_f32_bf6 = _widen("cvt_scalef32_pk32_f32_bf6")
cvt_scalef32_pk32_f16_bf6 = _widen("cvt_scalef32_pk32_f16_bf6")
cvt_scalef32_pk32_bf16_bf6 = _widen("cvt_scalef32_pk32_bf16_bf6")
cvt_scalef32_f16_fp8 = _widen_to_half("cvt_scalef32_f16_fp8")
cvt_scalef32_f16_bf8 = _widen_to_half("cvt_scalef32_f16_bf8")

cvt_pk_fp8_f32 = _plain_nearest("cvt_pk_fp8_f32")
cvt_pk_bf8_f32 = _plain_nearest("cvt_pk_bf8_f32")
cvt_sr_fp8_f32 = _plain_stochastic("cvt_sr_fp8_f32")
cvt_sr_bf8_f32 = _plain_stochastic("cvt_sr_bf8_f32")
cvt_f32_fp8 = _plain_widen("cvt_f32_fp8")
cvt_f32_bf8 = _plain_widen("cvt_f32_bf8")
cvt_pk_f32_fp8 = _plain_widen("cvt_pk_f32_fp8")
cvt_pk_f32_bf8 = _plain_widen("cvt_pk_f32_bf8")

prng_b32 = Prng("prng_b32", "gfx950", _PRNG)

_scaled = functools.partial(ScaledMFMA, target="gfx950", basis=_MATRIX, wave=64, c_run=4)
_unscaled = functools.partial(MFMA, target="gfx950", basis=_MATRIX, wave=64, c_run=4)

mfma_scale_f32_16x16x128_f8f6f4 = _scaled("mfma_scale_f32_16x16x128_f8f6f4", shape=(16, 16, 128))
mfma_scale_f32_32x32x64_f8f6f4 = _scaled("mfma_scale_f32_32x32x64_f8f6f4", shape=(32, 32, 64))
mfma_f32_16x16x128_f8f6f4 = _unscaled("mfma_f32_16x16x128_f8f6f4", shape=(16, 16, 128))
mfma_f32_32x32x64_f8f6f4 = _unscaled("mfma_f32_32x32x64_f8f6f4", shape=(32, 32, 64))
