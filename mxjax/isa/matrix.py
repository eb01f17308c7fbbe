"""The block-scaled matrix instructions: layouts around `scaled_matmul`."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mxjax._src.formats import ELEMENTS, Format
from mxjax._src.formats.floats import MAGNITUDE, SIGN, from_bits, to_bits
from mxjax._src.matmul.ops import scaled_matmul
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.tiling import Tiling
from mxjax._src.units.devices import MODELS
from mxjax._src.units.dither import AMD_ELEMENTS
from mxjax._src.units.model import Model
from mxjax._src.xla.primitive import Primitive
from mxjax.isa.instruction import Instruction, common_shape, mode, named, selector
from mxjax.isa.layout import Layout, Layouts, as_registers

__all__ = ["MFMA", "MatrixInstruction", "ScaledMFMA", "ScaledWMMA"]

# In the order of the ISA's codes.
SCALE_FORMATS = {name: name for name in ("e8m0", "e5m3", "e4m3")}
SCALE_OF_ONE = {"e8m0": 0x7F, "e5m3": 0x78, "e4m3": 0x38}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MatrixInstruction(Instruction):
    """`D = C + A @ B` across a wave.

    The wave is cut into groups of N lanes, and each lane of a group holds one row of A and one
    column of B. Runs along K are dealt to the groups in turn, and so are runs of C's rows.

    Attributes:
        shape: M, N and K.
        wave: Lanes in a wave.
        c_run: Rows in a run of C.
        block: Elements per scale.

    Examples:
        >>> from mxjax.isa import gfx950
        >>> op = gfx950.mfma_scale_f32_32x32x64_f8f6f4
        >>> op.shape, op.layouts(a_format="e2m1").a.register_shape
        ((32, 32, 64), (64, 4))
    """

    shape: tuple[int, int, int]
    wave: int
    c_run: int
    block: int = 32

    def layouts(
        self,
        a_format: str | int | None = None,
        b_format: str | int | None = None,
        a_sel: int = 0,
        b_sel: int = 0,
    ) -> Layouts:
        """Returns where each operand sits, under these formats and selectors.

        Raises:
            TypeError: If a selector is traced.
            ValueError: If a format or a selector is not one that the instruction takes.
        """
        a, b = self._element("a_format", a_format), self._element("b_format", b_format)
        a_sel = selector(self, "a_sel", a_sel, self._selectors(self.shape[0]))
        b_sel = selector(self, "b_sel", b_sel, self._selectors(self.shape[1]))
        return _layouts(self, a, b, a_sel, b_sel)

    def _selectors(self, rows: int) -> range:
        """On gfx950 a selector picks a byte; on gfx1250, the lanes that hold the rows' scales."""
        return range(4 if self.target == "gfx950" else self.wave // rows)

    def _element(self, what: str, value: str | int | None) -> str:
        fp4_only = self.name.endswith("_f4")
        if value is None:
            return "e2m1" if fp4_only else "e4m3"
        name = named(self, what, value, AMD_ELEMENTS)
        if fp4_only and name != "e2m1":
            raise ValueError(f"{self}: {what} must be 'e2m1' (4); got {value!r}.")
        return name

    def _run(
        self,
        registers: tuple[ArrayLike | None, ...],
        elements: tuple[Any, Any],
        sels: tuple[int, int] = (0, 0),
        scales: tuple[Any, Any] = (0, 0),
        c_mod: int = 0,
        fp16_ovfl: bool = False,
    ) -> Array:
        layouts = self.layouts(*elements, *sels)
        a, b = (
            Format(
                self._element(f"{side}_format", element),
                self.block,
                named(self, f"{side}_scale_format", scale, SCALE_FORMATS),
            )
            for side, element, scale in zip("ab", elements, scales, strict=True)
        )
        model = _model(self.target, mode(self, "fp16_ovfl", fp16_ovfl))
        model.path(a, b)
        operands = {
            layout: None if x is None and "scale" in layout.name else as_registers(self, layout, x)  # type: ignore[arg-type]
            for layout, x in zip(layouts, registers, strict=True)
        }
        waves = {
            k.name: x.shape[: -len(k.register_shape)] for k, x in operands.items() if x is not None
        }
        common_shape(self, **waves)
        params = {"model": model, "layouts": layouts, "formats": (a, b)}
        return _multiply_p(
            *operands.values(), c_mod=selector(self, "c_mod", c_mod, range(4)), **params
        )[0]


@functools.cache
def _model(target: str, fp16_ovfl: int) -> Model:
    return MODELS[target].replace(fp16_ovfl=True) if fp16_ovfl else MODELS[target]


@functools.cache
def _layouts(op: MatrixInstruction, a: str, b: str, a_sel: int, b_sel: int) -> Layouts:
    (m, n, k), wave = op.shape, op.wave
    groups, blocks = wave // n, k // op.block
    a_bits, b_bits = ELEMENTS[a].bits, ELEMENTS[b].bits
    a_run, b_run = (16 if bits == 8 else 32 for bits in (a_bits, b_bits))
    label = f"{op.target} {op.name}"
    layout = functools.partial(Layout, wave=wave, lanes=range(wave), instruction=label)

    def scales(name: str, rows: int, sel: int) -> Layout:
        # gfx950 spreads a row's scales over lanes; gfx1250 keeps them in one.
        spread, by_rows = op.target == "gfx950", name == "scale_a"
        shape = (rows, blocks) if by_rows else (blocks, rows)
        tiling = Tiling((), (), (1, 0) if spread == by_rows else (0, 1))
        if spread:
            return layout(name, shape, 8, tiling, first_slot=sel)
        return layout(name, shape, 8, tiling, lanes=range(rows * sel, rows * (sel + 1)))

    # Each order reads: group and lane within it, then the slots of a lane.
    return Layouts(
        layout("a", (m, k), a_bits, Tiling((n,), (groups, a_run), (3, 1, 0, 2, 4)), format=a),
        layout("b", (k, n), b_bits, Tiling((groups, b_run), (), (1, 3, 0, 2)), format=b),
        layout("c", (m, n), 32, Tiling((groups, op.c_run), (), (1, 3, 0, 2)), format="float32"),
        scales("scale_a", m, a_sel),
        scales("scale_b", n, b_sel),
    )


def _multiply(
    a: Array,
    b: Array,
    c: Array,
    scale_a: Array | None,
    scale_b: Array | None,
    model: Model,
    layouts: Layouts,
    formats: tuple[Format, Format],
    c_mod: int,
) -> Array:
    def read(layout: Layout, registers: Array | None, format: Format) -> Array:
        if registers is not None:
            return layout.from_registers(registers)
        assert format.scale is not None
        return jnp.full(layout.shape, SCALE_OF_ONE[format.scale.name], np.uint8)

    sides = formats[0], formats[1], formats[0], formats[0], formats[1]
    matrices = list(map(read, layouts, (a, b, c, scale_a, scale_b), sides, strict=True))
    waves = jnp.broadcast_shapes(*(x.shape[:-2] for x in matrices))
    x, w, start, x_scales, w_scales = (jnp.broadcast_to(m, waves + m.shape[-2:]) for m in matrices)
    # The modifier takes the absolute value (2), then negates (1), on the sign bit alone.
    kept, flipped = MAGNITUDE if c_mod & 2 else -1, SIGN if c_mod & 1 else 0
    start = from_bits((to_bits(start) & kept) ^ flipped)
    left = MXArray.from_codes(x, x_scales, formats[0], axis=-1)
    right = MXArray.from_codes(w, w_scales, formats[1], axis=-2)
    d = scaled_matmul(left, right, start, hardware=model)
    return layouts.c.to_registers(d).view(c.dtype)


_multiply_p = Primitive("mx_matrix_instruction", _multiply)


class ScaledMFMA(MatrixInstruction):
    """gfx950's block-scaled matrix instruction.

    Examples:
        >>> import numpy as np
        >>> from mxjax.isa import gfx950
        >>> ones = np.full((64, 8), 0x38383838, np.uint32)  # E4M3
        >>> c, twos = np.zeros((64, 4), np.float32), np.full(64, 128, np.uint32)
        >>> gfx950.mfma_scale_f32_16x16x128_f8f6f4(ones, ones, c, twos, twos)[0, 0].item()
        512.0
    """

    def __call__(
        self,
        a: ArrayLike,
        b: ArrayLike,
        c: ArrayLike,
        scale_a: ArrayLike,
        scale_b: ArrayLike,
        *,
        a_format: str | int = "e4m3",
        b_format: str | int = "e4m3",
        a_sel: int = 0,
        b_sel: int = 0,
        fp16_ovfl: bool = False,
    ) -> Array:
        """Returns D, with the type and layout of `c`.

        Args:
            a: uint32 `[..., 64, registers]`, laid out as `layouts` says.
            b: Likewise.
            c: uint32 or float32 `[..., 64, registers]`.
            scale_a: uint32 `[..., 64]`. Zero is 2^-127; for no scales, use the unscaled form.
            scale_b: Likewise.
            a_format: A name such as `"e2m1"` or `"fp4"`, or the code that goes in `cbsz`.
            b_format: Likewise, for `blgp`.
            a_sel: The byte of `scale_a` to read.
            b_sel: The byte of `scale_b` to read.
            fp16_ovfl: The mode bit. After each step, NaN becomes +0 and infinities saturate.

        Raises:
            TypeError: If an operand has another type, or a selector or a mode is traced.
            ValueError: If a shape, a selector or a format is not one that the instruction takes.
        """
        registers = a, b, c, scale_a, scale_b
        return self._run(registers, (a_format, b_format), (a_sel, b_sel), fp16_ovfl=fp16_ovfl)


class MFMA(MatrixInstruction):
    """gfx950's matrix instruction without scales.

    Examples:
        >>> import numpy as np
        >>> from mxjax.isa import gfx950
        >>> ones, c = np.full((64, 8), 0x38383838, np.uint32), np.zeros((64, 4), np.float32)
        >>> gfx950.mfma_f32_16x16x128_f8f6f4(ones, ones, c)[0, 0].item()
        128.0
    """

    def __call__(
        self,
        a: ArrayLike,
        b: ArrayLike,
        c: ArrayLike,
        *,
        a_format: str | int = "e4m3",
        b_format: str | int = "e4m3",
        fp16_ovfl: bool = False,
    ) -> Array:
        """Returns D, as the scaled form does when every scale is 1.

        Raises:
            TypeError: If an operand has another type, or a selector or a mode is traced.
            ValueError: If a shape, a selector or a format is not one that the instruction takes.
        """
        return self._run((a, b, c, None, None), (a_format, b_format), fp16_ovfl=fp16_ovfl)


class ScaledWMMA(MatrixInstruction):
    """gfx1250's block-scaled matrix instruction.

    Examples:
        >>> import numpy as np
        >>> from mxjax.isa import gfx1250
        >>> ones, c = np.full((32, 16), 0x38383838, np.uint32), np.zeros((32, 8), np.float32)
        >>> gfx1250.wmma_scale_f32_16x16x128_f8f6f4(ones, ones, c, None, None)[0, 0].item()
        128.0
    """

    def __call__(
        self,
        a: ArrayLike,
        b: ArrayLike,
        c: ArrayLike,
        scale_a: ArrayLike | None,
        scale_b: ArrayLike | None,
        *,
        a_format: str | int | None = None,
        b_format: str | int | None = None,
        a_sel: int = 0,
        b_sel: int = 0,
        a_scale_format: str | int = "e8m0",
        b_scale_format: str | int = "e8m0",
        c_mod: int = 0,
        reuse_a: bool = False,
        reuse_b: bool = False,
        fp16_ovfl: bool = False,
    ) -> Array:
        """Returns D, with the type and layout of `c`.

        Args:
            a: uint32 `[..., 32, registers]`, laid out as `layouts` says.
            b: Likewise.
            c: uint32 or float32 `[..., 32, registers]`.
            scale_a: uint32 `[..., 32]`, or `[..., 32, 2]` for scale16. `None` stands for the inline
                constant 0, which means a scale of 1.
            scale_b: Likewise.
            a_format: A name such as `"e2m1"` or `"fp4"`, or the ISA's code. By default `"e4m3"`,
                or `"e2m1"` in the FP4 instruction.
            b_format: Likewise.
            a_sel: The half of the wave that holds A's scales. A 32-row A takes both, and 0.
            b_sel: The half that holds B's.
            a_scale_format: `"e8m0"`, `"e5m3"` or `"e4m3"`, or the ISA's code: 0, 1 or 2.
            b_scale_format: Likewise.
            c_mod: 0 for C, 1 for -C, 2 for abs(C), 3 for -abs(C).
            reuse_a: A cache hint, without effect on the result.
            reuse_b: Likewise.
            fp16_ovfl: The mode bit, taken to act as on gfx950.

        Raises:
            TypeError: If an operand has another type, or a selector or a mode is traced.
            ValueError: If a shape, a selector or a format is not one that the instruction takes.
        """
        del reuse_a, reuse_b
        registers, scales = (a, b, c, scale_a, scale_b), (a_scale_format, b_scale_format)
        return self._run(registers, (a_format, b_format), (a_sel, b_sel), scales, c_mod, fp16_ovfl)
