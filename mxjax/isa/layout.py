"""Where a matrix instruction's operands sit in a wave's registers."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mxjax._src.choices import check_choice
from mxjax._src.formats import packing
from mxjax._src.quantize.given import checked_codes
from mxjax._src.quantize.tiling import Tiling
from mxjax.isa.instruction import floats, with_tail, words


class Location(NamedTuple):
    """The place of one entry. A lane's registers, lowest first, are cut into *slots* of `bits`.

    `register` and `bit` are those of the entry's lowest bit. `scale` is the place of its scale.
    """

    lane: int
    slot: int
    register: int
    bit: int
    bits: int
    scale: Location | None = None

    def __str__(self) -> str:
        top = self.bit + self.bits - 1
        text = f"lane {self.lane}, register {self.register}, bits {min(top, 31)}:{self.bit}"
        if top > 31:
            text += f" and register {self.register + 1}, bits {top - 32}:0"
        return f"{text}; scaled by {self.scale}" if self.scale else text


@dataclasses.dataclass(frozen=True)
class Layout:
    """One operand of a matrix instruction.

    Attributes:
        name: `"a"`, `"b"`, `"c"`, `"scale_a"` or `"scale_b"`.
        shape: The matrix's: `[M, K]`, `[K, N]`, `[M, N]`, `[M, blocks]` or `[blocks, N]`.
        bits: Width of an entry.
        tiling: The order of the entries, lane by lane and slot by slot.
        wave: How many lanes a wave has.
        lanes: Those that hold entries.
        first_slot: The first slot in a lane that does.
        instruction: The chip and the name of its instruction. Like `format`, it is only a label:
            layouts that differ in nothing else are equal.
        format: The entries' format; empty for scales, whose format does not change the layout.

    Examples:
        >>> from mxjax.isa import gfx950
        >>> layout = gfx950.mfma_scale_f32_16x16x128_f8f6f4.layouts().a
        >>> layout.instruction, layout.format
        ('gfx950 mfma_scale_f32_16x16x128_f8f6f4', 'e4m3')
        >>> layout.runs(lane=37)
        [(range(5, 6), range(32, 48)), (range(5, 6), range(96, 112))]
    """

    name: str
    shape: tuple[int, int]
    bits: int
    tiling: Tiling = dataclasses.field(repr=False)
    wave: int
    lanes: range
    first_slot: int = 0
    instruction: str = dataclasses.field(default="", compare=False)
    format: str = dataclasses.field(default="", compare=False)

    @property
    def slots(self) -> int:
        """How many entries each of its lanes holds."""
        return math.prod(self.shape) // len(self.lanes)

    @property
    def registers(self) -> int:
        """How many registers the operand takes."""
        return packing.word_count(self.slots, self.bits)

    @property
    def register_shape(self) -> tuple[int, ...]:
        """A wave's operand is `[lanes, registers]`, or `[lanes]` if it is one scale register."""
        return (self.wave,) if self.registers == 1 else (self.wave, self.registers)

    @functools.cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The lane and the slot of every entry."""
        lane, slot = np.divmod(self.tiling.offsets(self.shape), self.slots)
        return lane + self.lanes.start, slot + self.first_slot

    def locate(self, row: int, column: int) -> Location:
        """Returns where an entry is.

        Raises:
            ValueError: If the matrix has no such entry.
        """
        if row not in range(self.shape[0]) or column not in range(self.shape[1]):
            raise ValueError(f"{self.name} has shape {self.shape}, and no entry [{row}, {column}].")
        lane, slot = (int(x[row, column]) for x in self.places)
        return Location(lane, slot, *divmod(slot * self.bits, 32), self.bits)

    def runs(self, lane: int) -> list[tuple[range, range]]:
        """Returns the rows and columns that a lane holds, as straight runs in its slots' order."""
        entries = np.argwhere(self.places[0] == lane)
        entries = entries[np.argsort(self.places[1][self.places[0] == lane])]
        breaks = np.flatnonzero(np.abs(np.diff(entries, axis=0)).sum(1) != 1) + 1
        return [
            (range(run[0, 0], run[-1, 0] + 1), range(run[0, 1], run[-1, 1] + 1))
            for run in np.split(entries, breaks)
            if len(run)
        ]

    def to_registers(self, matrix: ArrayLike) -> Array:
        """Returns codes, or float32 values for C, as uint32 registers. Unused bits are zero.

        Raises:
            TypeError: If the entries have another type.
            ValueError: If the last two axes are not `shape`, or a code is too wide.
        """
        if self.bits == 32:
            entries = floats(self.name, "the matrix", matrix, "f4")
        else:
            entries = checked_codes(f"The entries of {self.name}", matrix, self.bits)
        return _to_registers(self, with_tail(self.name, "the matrix", entries, self.shape))

    def from_registers(self, registers: ArrayLike) -> Array:
        """Returns the matrix that `to_registers` would lay out so.

        Raises:
            TypeError: If the registers are not uint32 or, for C, float32.
            ValueError: If their last axes are not `register_shape`.
        """
        return _from_registers(self, as_registers("from_registers", self, registers))


def as_registers(owner: object, layout: Layout, registers: ArrayLike) -> Array:
    """Registers of the right type and shape for this operand. C's may be float32 too."""
    if layout.bits == 32 and getattr(registers, "dtype", None) == jnp.float32:
        return floats(owner, layout.name, registers, "f4", *layout.register_shape)
    return words(owner, layout.name, registers, *layout.register_shape)


@functools.partial(jax.jit, static_argnums=0)
def _to_registers(layout: Layout, matrix: Array) -> Array:
    batch, lanes = matrix.shape[:-2], layout.lanes
    slots = layout.tiling.shuffle(matrix).reshape(*batch, len(lanes), layout.slots)
    before = [(0, 0)] * len(batch)
    slots = jnp.pad(
        slots, [*before, (lanes.start, layout.wave - lanes.stop), (layout.first_slot, 0)]
    )
    packed = slots.view(jnp.uint32) if layout.bits == 32 else packing.pack(slots, layout.bits)
    return packed.reshape(*batch, *layout.register_shape)


@functools.partial(jax.jit, static_argnums=0)
def _from_registers(layout: Layout, registers: Array) -> Array:
    batch = registers.shape[: -len(layout.register_shape)]
    used = registers.reshape(*batch, layout.wave, layout.registers)
    used = used[..., layout.lanes.start : layout.lanes.stop, :]
    if layout.bits == 32:
        slots = used.view(jnp.float32)
    else:
        slots = packing.unpack(used, layout.bits, layout.first_slot + layout.slots)
        slots = slots[..., layout.first_slot :].astype(jnp.uint8)
    return layout.tiling.unshuffle(slots, (*batch, *layout.shape))


class Layouts(NamedTuple):
    """The layouts of all the operands of a matrix instruction. D is laid out as C.

    Examples:
        >>> from mxjax.isa import gfx950
        >>> print(gfx950.mfma_scale_f32_16x16x128_f8f6f4.layouts().locate("a", 5, 70))
        lane 5, register 5, bits 23:16; scaled by lane 37, register 0, bits 7:0
    """

    a: Layout
    b: Layout
    c: Layout
    scale_a: Layout
    scale_b: Layout

    def locate(self, operand: str, row: int, column: int) -> Location:
        """Returns where an entry of an operand is and, for `"a"` and `"b"`, where its scale is.

        Raises:
            ValueError: If there is no such operand or entry.
        """
        check_choice("operand", operand, self._fields)
        location = getattr(self, operand).locate(row, column)
        block = self.a.shape[1] // self.scale_a.shape[1]
        if operand == "a":
            return location._replace(scale=self.scale_a.locate(row, column // block))
        if operand == "b":
            return location._replace(scale=self.scale_b.locate(row // block, column))
        return location


def pack_scales(n: int, i: int) -> tuple[int, int] | None:
    """How MLIR's canonicaliser reaches scale `i` of `n` through a register of four.

    Returns:
        The offset of the four and the byte selector, or `None` if there are fewer than four. The
        last window slides back over the one before it; nothing is padded.

    Raises:
        ValueError: If `i` is not from 0 to `n - 1`.

    Examples:
        >>> from mxjax import isa
        >>> isa.pack_scales(3, 2), isa.pack_scales(4, 2), isa.pack_scales(6, 5)
        (None, (0, 2), (2, 3))
    """
    if i not in range(n):
        raise ValueError(f"i must be from 0 to n - 1; got i={i} and n={n}.")
    if n < 4:
        return None
    offset = min(i // 4 * 4, n - 4)
    return offset, i - offset
