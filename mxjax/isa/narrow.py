"""Conversions from floats to 8, 6 and 4 bits."""

import dataclasses
from typing import Literal, get_args

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from mxjax._src.choices import check_choice
from mxjax._src.formats import Element, codes, packing
from mxjax._src.formats.floats import (
    INF,
    MAGNITUDE,
    SIGN,
    bits_of,
    scale_down,
    to_bits,
    unsigned_min,
)
from mxjax._src.formats.rounding import round_to_grid
from mxjax._src.units.dither import SEED_READING, SeedReading, dither
from mxjax._src.xla.fusion import materialize
from mxjax._src.xla.primitive import Primitive
from mxjax.isa.instruction import Instruction, common_shape, floats, mode, selector, words

__all__ = ["Conversion", "Narrow", "StochasticNarrow", "UnscaledNarrow", "UnscaledStochasticNarrow"]

NAN_CODES = {"e4m3": 0xFF, "e5m2": 0xFE}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Conversion(Instruction):
    """Converts `count` elements in each lane, between `element` and the float type `dtype`.

    Examples:
        >>> from mxjax.isa import gfx950
        >>> op = gfx950.cvt_scalef32_pk32_f32_fp6
        >>> op.element.name, op.count, op.registers
        ('e2m3', 32, 6)
    """

    element: Element
    dtype: jnp.dtype
    count: int

    @property
    def bits(self) -> int:
        """Width of the packed elements."""
        return self.count * self.element.bits

    @property
    def registers(self) -> int:
        """How many registers hold them."""
        return packing.word_count(self.count, self.element.bits)

    @property
    def selectors(self) -> range:
        """The bytes or halves of a register that they can take."""
        return range(max(32 // self.bits, 1))


class _Narrowing(Conversion):
    @property
    def saturated_infinity(self) -> Literal["largest", "nan", "unchanged"]:
        """What an infinite input becomes in FP8 and BF8 under FP16_OVFL."""
        if isinstance(self, UnscaledNarrow | UnscaledStochasticNarrow):
            return "unchanged"
        return "nan" if self.target == "gfx1250" else "largest"

    def _run(
        self,
        x: ArrayLike,
        scale: ArrayLike,
        seed: ArrayLike | None,
        old: ArrayLike,
        sel: int,
        fp16_ovfl: bool,
        flush_denormals: bool,
        *,
        reading: SeedReading | None = None,
        flush_results: bool = False,
    ) -> Array:
        if self.bits >= 32 and not (isinstance(old, int) and old == 0):
            raise ValueError(f"{self} writes whole registers, so old cannot apply. Leave it out.")
        x, scale = floats(self, "x", x, self.dtype, self.count), floats(self, "scale", scale, "f4")
        seed, old = None if seed is None else words(self, "seed", seed), words(self, "old", old)
        if old.ndim == x.ndim and old.shape[-1] == 1:  # The result of an earlier conversion.
            old = old[..., 0]
        common_shape(
            self,
            x=x.shape[:-1],
            scale=scale.shape,
            old=old.shape,
            seed=jnp.shape(old if seed is None else seed),
        )
        return _narrow_p(
            x,
            scale,
            seed,
            old,
            instruction=self,
            sel=selector(self, "sel", sel, self.selectors),
            saturate=mode(self, "fp16_ovfl", fp16_ovfl),
            flush=mode(self, "flush_denormals", flush_denormals),
            flush_results=mode(self, "flush_results", flush_results),
            reading=reading or SEED_READING[self.target],
        )[0]


class Narrow(_Narrowing):
    """A scaled conversion that rounds to nearest, with ties to even.

    Examples:
        >>> from mxjax.isa import gfx950
        >>> hex(gfx950.cvt_scalef32_pk_fp4_f32([1.0, -12.0], 2.0).item())
        '0xf1'
    """

    def __call__(
        self,
        x: ArrayLike,
        scale: ArrayLike,
        *,
        old: ArrayLike = 0,
        sel: int = 0,
        fp16_ovfl: bool = False,
        flush_denormals: bool = False,
    ) -> Array:
        """Divides by a power of two, rounds to nearest and packs.

        Args:
            x: `[..., elements]`, of the source type. For 2xpk16, the first source, then the second.
            scale: float32 `[...]`. Only its exponent field counts.
            old: The destination register, for forms that write part of one.
            sel: The byte or half that those forms write.
            fp16_ovfl: Whether FP8 and BF8 saturate. If not, they overflow to NaN and Inf.
            flush_denormals: Whether subnormal inputs count as zero.

        Returns:
            uint32 `[..., registers]`.

        Raises:
            TypeError: If an operand has another type, or a selector or a mode is traced.
            ValueError: If a shape, a selector or a format is not one that the instruction takes.
        """
        return self._run(x, scale, None, old, sel, fp16_ovfl, flush_denormals)


class StochasticNarrow(_Narrowing):
    """A scaled conversion that rounds stochastically.

    Examples:
        >>> from mxjax.isa import gfx950
        >>> [gfx950.cvt_scalef32_sr_fp8_f32([17.0], 1.0, seed).item() for seed in (0, 2**31)]
        [88, 89]
    """

    def __call__(
        self,
        x: ArrayLike,
        scale: ArrayLike,
        seed: ArrayLike,
        *,
        old: ArrayLike = 0,
        sel: int = 0,
        fp16_ovfl: bool = False,
        flush_denormals: bool = False,
        seed_reading: SeedReading | None = None,
    ) -> Array:
        """Divides by a power of two, rounds stochastically and packs.

        Args:
            x: `[..., elements]`, of the source type.
            scale: float32 `[...]`. Only its exponent field counts.
            seed: uint32 `[...]`. Its top bits dither the first element; 0 truncates.
            old: The destination register, for forms that write part of one.
            sel: The byte or half that those forms write.
            fp16_ovfl: Whether FP8 and BF8 saturate. If not, they overflow to NaN and Inf.
            flush_denormals: Whether subnormal inputs count as zero.
            seed_reading: On gfx1250, `"halves"` (the default, from AMD's manual) gives each element
                16 bits, and `"words"` (from AMD's emulator) steps the seed as gfx950 does.

        Returns:
            uint32 `[..., registers]`.

        Raises:
            TypeError: If an operand has another type, or a selector or a mode is traced.
            ValueError: If a shape, a selector or a format is not one that the instruction takes.
        """
        if seed_reading is not None:
            known = get_args(SeedReading) if self.target == "gfx1250" else ["words"]
            check_choice(f"seed_reading for {self.target}:", seed_reading, known)
        seed = words(self, "seed", seed)  # None would round to nearest.
        return self._run(x, scale, seed, old, sel, fp16_ovfl, flush_denormals, reading=seed_reading)


class UnscaledNarrow(_Narrowing):
    """A conversion without a scale that rounds to nearest.

    Examples:
        >>> from mxjax.isa import gfx950
        >>> hex(gfx950.cvt_pk_fp8_f32([1.0, 448.0]).item())
        '0x7e38'
    """

    def __call__(
        self,
        x: ArrayLike,
        *,
        old: ArrayLike = 0,
        sel: int = 0,
        fp16_ovfl: bool = False,
        flush_denormals: bool = False,
        flush_results: bool = False,
    ) -> Array:
        """Rounds float32 `[..., 2]` into half `sel` of `old`, like the scaled form at scale 1.

        Unlike that, it never saturates an infinite input. With `flush_results`, what would be
        subnormal at full precision becomes a signed zero.

        Returns:
            uint32 `[..., 1]`.

        Raises:
            TypeError: If an operand has another type, or a selector or a mode is traced.
            ValueError: If a shape, a selector or a format is not one that the instruction takes.
        """
        return self._run(
            x, 1.0, None, old, sel, fp16_ovfl, flush_denormals, flush_results=flush_results
        )


class UnscaledStochasticNarrow(_Narrowing):
    """A conversion without a scale that rounds stochastically.

    Examples:
        >>> from mxjax.isa import gfx950
        >>> gfx950.cvt_sr_fp8_f32([17.0], seed=2**31).item()
        89
    """

    def __call__(
        self,
        x: ArrayLike,
        seed: ArrayLike,
        *,
        old: ArrayLike = 0,
        sel: int = 0,
        fp16_ovfl: bool = False,
        flush_denormals: bool = False,
        flush_results: bool = False,
    ) -> Array:
        """Rounds float32 `[..., 1]` into byte `sel` of `old`, like the scaled form at scale 1.

        Unlike that, it never saturates an infinite input. With `flush_results`, a subnormal result
        becomes a signed zero.

        Returns:
            uint32 `[..., 1]`.

        Raises:
            TypeError: If an operand has another type, or a selector or a mode is traced.
            ValueError: If a shape, a selector or a format is not one that the instruction takes.
        """
        seed = words(self, "seed", seed)
        return self._run(
            x, 1.0, seed, old, sel, fp16_ovfl, flush_denormals, flush_results=flush_results
        )


def scale_code(scale: Array) -> Array:
    """The E8M0 code in a float32 scale operand: its exponent field."""
    return (to_bits(scale) >> 23) & 0xFF


def per_element(byte: Array, shape: tuple[int, ...]) -> Array:
    """A byte for each element of each lane, stored, with lanes and elements along one axis.

    XLA vectorises a long loop over these, but not a short one over a lane's few elements.
    """
    return materialize(merge_lanes(byte.astype(jnp.uint8), shape)).astype(jnp.int32)


def merge_lanes(x: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasts to `[..., lanes, elements]`, and merges those two axes."""
    return lax.collapse(jnp.broadcast_to(x, shape), max(len(shape) - 2, 0))


def _narrow(
    x: Array,
    scale: Array,
    seed: Array | None,
    old: Array,
    instruction: _Narrowing,
    sel: int,
    saturate: bool,
    flush: bool,
    flush_results: bool,
    reading: SeedReading,
) -> Array:
    element, bits = instruction.element, codes.widen(x)
    if "2xpk16" in instruction.name:
        bits = bits.reshape(*bits.shape[:-1], 2, 16).mT.reshape(bits.shape)
    lanes = jnp.broadcast_shapes(x.shape[:-1], scale.shape, () if seed is None else seed.shape)
    shape = (*lanes, instruction.count)
    bits, code_of_scale = merge_lanes(bits, shape), per_element(scale_code(scale)[..., None], shape)
    magnitude = bits & MAGNITUDE
    if flush:
        magnitude = jnp.where(magnitude < bits_of(2.0 ** jnp.finfo(x.dtype).minexp), 0, magnitude)
    scaled = unsigned_min(scale_down(magnitude, code_of_scale - 127), bits_of(2 * element.max))
    if seed is None:
        code = round_to_grid(scaled, element).code
    else:
        noise = dither(seed[..., None], jnp.arange(instruction.count), reading, x.dtype, element)
        code = round_to_grid(scaled, element, "stochastic", merge_lanes(noise, shape)).code
    if flush_results:
        # Nearest rounding tests for that as if exponents had no lower limit.
        least = 2.0**element.emin * (1 - 2.0 ** -(element.mantissa_bits + 2))
        tiny = magnitude < bits_of(least) if seed is None else code < (1 << element.mantissa_bits)
        code = jnp.where(tiny, 0, code)

    # The code after the largest is NaN in FP8 and Inf in BF8. Narrower formats have neither.
    limit = element.max_code + (element.bits == 8 and not saturate)
    code = jnp.where((magnitude >= INF) | (code_of_scale == 255), limit, jnp.minimum(code, limit))
    if instruction.saturated_infinity == "unchanged":
        code = jnp.where(magnitude == INF, element.max_code + 1, code)
    code = codes.attach_sign(bits & SIGN, code, element)
    if element.bits == 8:
        infinity_is_nan = saturate and instruction.saturated_infinity == "nan"
        least_nan = INF if infinity_is_nan else INF + 1
        nan = (magnitude >= least_nan) | (code_of_scale == 255)
        code = jnp.where(nan, NAN_CODES[element.name], code)
    packed = packing.pack(materialize(code.astype(jnp.uint8)).reshape(shape), element.bits)
    if instruction.bits >= 32:
        return packed
    shift = sel * instruction.bits
    written = jnp.uint32(((1 << instruction.bits) - 1) << shift)
    return (old[..., None] & ~written) | (packed << shift)


_narrow_p = Primitive("mx_narrow", _narrow)
