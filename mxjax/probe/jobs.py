"""One instruction's work for the runner: how rows reach it, and how results come back."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mxjax._src.formats import packing
from mxjax._src.formats.scales import storage
from mxjax._src.quantize.tiling import Tiling
from mxjax._src.units.dither import AMD_ELEMENTS
from mxjax._src.units.model import Input, ResultFormat
from mxjax.isa.layout import Layout
from mxjax.isa.matrix import MatrixInstruction
from mxjax.probe.rows import Form, Rows

Buffers = dict[str, np.ndarray]

TRITON_TYPES = {
    "e4m3": "float8e4nv",
    "e5m2": "float8e5",
    "e4m3fnuz": "float8e4b8",
    "e5m2fnuz": "float8e5b16",
    "e2m1": "uint8",
    "e8m0": "uint8",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "tf32": "float32",
}
LANES = {"gfx950": 64, "gfx1250": 32}
# The compiler cannot see hazards inside assembly. These waits are longer than any that it inserts.
WAITS = {"gfx950": ["s_nop 15"] * 4, "gfx1250": ["v_nop"] * 32}
# On gfx1250, Triton turns off the interlock that makes a store wait for the ALU's result.
BEFORE_STORE = {"gfx950": [], "gfx1250": ["s_wait_alu depctr_va_vdst(0)"]}
SET_FP16_OVFL = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1"

_pack = jax.jit(packing.pack, static_argnums=1)
_unpack = jax.jit(packing.unpack, static_argnums=(1, 2))


def wave_launch(
    target: str, template: str, widths: Sequence[int], lanes: int, fp16_ovfl: bool
) -> dict[str, Any]:
    """How to run one line of assembly, whose `{0}`, `{1}`, ... are operands of so many registers.

    The first operand is read as well as written. Each starts at a multiple of four registers.
    """
    starts = np.cumsum([0, *(-(-width // 4) * 4 for width in widths)]).tolist()
    spans = [range(start, start + width) for start, width in zip(starts, widths, strict=False)]
    line = template.format(*(f"v[{r[0]}:{r[-1]}]" if len(r) > 1 else f"v{r[0]}" for r in spans))
    constraints = [f"={{v{i}}}" for i in spans[0]] + [f"{{v{i}}}" for span in spans for i in span]
    lines = [*[SET_FP16_OVFL] * fp16_ovfl, *WAITS[target], line, *WAITS[target]]
    return {
        "kernel": "registers",
        "instruction": line.split()[0],
        "repeats": 1,
        "programs": lanes // LANES[target],
        "result_bytes": 4 * lanes * widths[0],
        "arguments": {
            "ASSEMBLY": "\n".join(lines + BEFORE_STORE[target]),
            "CONSTRAINTS": ",".join(constraints),
            "INPUTS": sum(widths),
            "OUTPUTS": widths[0],
            "LANES": LANES[target],
            "num_warps": 1,
        },
    }


def operands(data: np.ndarray, widths: Sequence[int]) -> list[np.ndarray]:
    """The uint32 `[lanes, registers]` of each operand, from the bytes that a wave loads."""
    return np.split(data.view("<u4").reshape(-1, sum(widths)), np.cumsum(widths)[:-1], axis=1)


@dataclasses.dataclass(frozen=True)
class Dot:
    """A matrix instruction in one form. Each row is one result in a tile.

    Attributes:
        sels: The scale selectors of A and B.
        fp16_ovfl: Whether that mode is set.
    """

    instruction: str
    form: Form
    sels: tuple[int, int] = dataclasses.field(default=(0, 0), kw_only=True)
    fp16_ovfl: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def name(self) -> str:
        """What captures call it. Stored captures rely on each name keeping its meaning."""

        def side(input: Input) -> str:
            scale = f"/{input.block}/{input.scale.name}" if input.scale else ""
            return input.element.name + scale

        sels = " a_sel:{} b_sel:{}".format(*self.sels) if any(self.sels) else ""
        mode = " fp16_ovfl" * self.fp16_ovfl
        return f"{self.instruction} {side(self.form.a)} {side(self.form.b)}{sels}{mode}"

    @property
    def plain(self) -> Dot:
        """The same job with selectors of 0, in the default mode."""
        return dataclasses.replace(self, sels=(0, 0), fp16_ovfl=False)

    @property
    def family(self) -> object:
        """What it shares with the jobs that are likely to use the same adder."""
        a, b, _ = self.form
        return a if a.wide or a.scale and a.element.bits == b.element.bits == 4 else None

    @property
    def order_in_doubt(self) -> bool:
        """Whether the unit might add its products as `Rows.renumbered` orders them."""
        return False

    def pack(self, rows: Rows, rng: np.random.Generator) -> tuple[dict[str, Any], Buffers]:
        """What to launch, and on what. The count of rows is a multiple of 128."""
        raise NotImplementedError

    def unpack(self, buffers: Buffers, version: int) -> Rows:
        """The rows and their results, from the bytes in a capture of this version."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class TileDot(Dot):
    """One that Triton's `dot` or `dot_scaled` selects for a square tile of `size`."""

    size: int
    warps: int
    repeats: int = 1
    result: ResultFormat = "float32"

    def pack(self, rows: Rows, rng: np.random.Generator) -> tuple[dict[str, Any], Buffers]:
        a, b, k = self.form
        arguments: dict[str, Any] = {
            "ROWS": self.size,
            "BLOCKS": rows.scale_a.shape[1],
            "SCALE_TYPE": TRITON_TYPES[a.scale.name if a.scale else "e8m0"],
            "C_TYPE": self.result,
            "PRECISION": "tf32" if a.element.name == "tf32" else None,
            "num_warps": self.warps,
        }
        if self.instruction.startswith("v_mfma"):
            arguments["matrix_instr_nonkdim"] = self.size
        c = rows.c.astype(self.result)
        buffers = {"c": c, "scale_a": rows.scale_a, "scale_b": rows.scale_b}
        for side, element, codes in (("A", a.element, rows.a), ("B", b.element, rows.b)):
            buffers[side.lower()] = np.asarray(_pack(codes, element.bits))
            arguments[f"{side}_LENGTH"] = k * element.bits // (8 * codes.itemsize)
            arguments[f"{side}_NAME"] = element.name
            arguments[f"{side}_TYPE"] = TRITON_TYPES[element.name]
        return {
            "kernel": "tile",
            "instruction": self.instruction,
            "repeats": self.repeats,
            "programs": len(rows) // self.size,
            "result_bytes": c.nbytes,
            "arguments": arguments,
        }, buffers

    def unpack(self, buffers: Buffers, version: int) -> Rows:
        c, d = (buffers[name].view(self.result).astype(np.float32) for name in ("c", "result"))
        k = self.form.k
        codes, scales = [], []
        for name, side in (("a", self.form.a), ("b", self.form.b)):
            words = buffers[name].view("<u4").reshape(len(c), k * side.element.bits // 32)
            codes.append(np.asarray(_unpack(words, side.element.bits, k), storage(side.element)))
            scales.append(buffers[f"scale_{name}"].reshape(len(c), self.form.blocks(side)))
        bits = d.view(np.uint32).reshape(c.shape)
        return Rows(self.form, codes[0], codes[1], c, scales[0], scales[1], bits)


@dataclasses.dataclass(frozen=True)
class WaveDot(Dot):
    """One that is written in assembly, on registers laid out as for `op`. Triton has no FP6."""

    op: MatrixInstruction

    @property
    def order_in_doubt(self) -> bool:
        # AMD's manual deals k to gfx1250's half waves by 8 in one instruction and by 16 in another.
        return self.op.target == "gfx1250" and self.form.a.block != 16

    @property
    def _layouts(self) -> list[Layout]:
        elements = self.form.a.element.name, self.form.b.element.name
        a, b, c, *scales = self.op.layouts(*elements, *self.sels)
        return [c, a, b, *(scales if self.form.a.scale else [])]

    @property
    def _template(self) -> str:
        sides, scaled = {"a": self.form.a, "b": self.form.b}, self.form.a.scale is not None
        codes = {s: list(AMD_ELEMENTS.values()).index(x.element.name) for s, x in sides.items()}
        text = f"{self.instruction} {{0}}, {{1}}, {{2}}, {{0}}{', {3}, {4}' * scaled}"
        if self.op.target == "gfx950":
            (a_high, a_low), (b_high, b_low) = (divmod(sel, 2) for sel in self.sels)
            text += f" op_sel:[{a_low},{b_low},0] op_sel_hi:[{a_high},{b_high},0]" * scaled
            return f"{text} cbsz:{codes['a']} blgp:{codes['b']}"
        if not self.instruction.endswith("_f4"):
            for side, code in codes.items():
                text += f" matrix_{side}_fmt:MATRIX_FMT_{list(AMD_ELEMENTS)[code].upper()}"
        for side, sel in zip(sides, self.sels, strict=True):
            text += f" matrix_{side}_scale:MATRIX_SCALE_ROW1" * sel
        for side, x in sides.items():
            if x.scale and x.scale.mantissa_bits:
                text += f" matrix_{side}_scale_fmt:MATRIX_SCALE_FMT_{x.scale.name.upper()}"
        return text

    def _cells(self, waves: int, stride: int = 1) -> tuple[np.ndarray, ...]:
        """For each row, its wave and its place in D. Each wave's diagonal lies `stride` lower."""
        m, n, _ = self.op.shape
        wave, column = np.divmod(np.arange(waves * n), n)
        return wave, (column + wave * stride) % m, column

    def pack(self, rows: Rows, rng: np.random.Generator) -> tuple[dict[str, Any], Buffers]:
        waves = len(rows) // self.op.shape[1]
        cells, images = self._cells(waves), []
        for layout in self._layouts:
            entries = getattr(rows, layout.name)
            matrix = np.zeros((waves, *layout.shape), entries.dtype)
            matrix[_places(layout.name, *cells)] = entries
            image = np.asarray(layout.to_registers(matrix))
            if layout.name.startswith("scale"):  # A unit that reads other bytes must show it.
                unused = ~np.asarray(layout.to_registers(np.full_like(matrix, 0xFF)))
                image = image | rng.integers(1 << 32, size=image.shape, dtype=np.uint32) & unused
            images.append(image.reshape(waves * layout.wave, -1))
        widths = [layout.registers for layout in self._layouts]
        launch = wave_launch(self.op.target, self._template, widths, len(images[0]), self.fp16_ovfl)
        return launch, {"words": np.hstack(images)}

    def unpack(self, buffers: Buffers, version: int) -> Rows:
        images = operands(buffers["words"], [layout.registers for layout in self._layouts])
        # Version 1 used the main diagonal only, in each half of a tall tile by turns.
        stride = self.op.shape[1] if version == 1 else 1
        cells = self._cells(len(images[0]) // self.op.wave, stride)

        def read(layout: Layout, image: np.ndarray) -> np.ndarray:
            matrix = layout.from_registers(image.reshape(-1, *layout.register_shape))
            return np.asarray(matrix)[_places(layout.name, *cells)]

        c, a, b, *scales = map(read, self._layouts, images, strict=True)
        d = read(self._layouts[0], buffers["result"].view("<u4").reshape(images[0].shape))
        scale_a, scale_b = scales or (a[:, :0], b[:, :0])
        return Rows(self.form, a, b, c, scale_a, scale_b, d.view(np.uint32))


@dataclasses.dataclass(frozen=True)
class DenseWaveDot(WaveDot):
    """gfx1250's WMMA for FP8 alone. Its C is `op`'s, but half waves alternate every 8 along K."""

    @property
    def family(self) -> object:
        return "dense"

    @property
    def _layouts(self) -> list[Layout]:
        a, b, c, *_ = self.op.layouts()
        (m, n, _), k = self.op.shape, self.form.k
        return [
            c,
            dataclasses.replace(a, shape=(m, k), tiling=Tiling((n,), (2, 8), (3, 1, 0, 2, 4))),
            dataclasses.replace(b, shape=(k, n), tiling=Tiling((2, 8), (), (1, 3, 0, 2))),
        ]

    @property
    def _template(self) -> str:
        return f"{self.instruction} {{0}}, {{1}}, {{2}}, {{0}}"


def _places(operand: str, wave: np.ndarray, row: np.ndarray, column: np.ndarray) -> Any:
    if operand == "c":
        return wave, row, column
    return (wave, row) if operand.endswith("a") else (wave, slice(None), column)
