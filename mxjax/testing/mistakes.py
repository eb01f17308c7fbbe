"""The usual mistakes in a kernel, each as the operands that the kernel would then really use."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mxjax._src.quantize.shuffles import SCALE_TILINGS, Shuffle
from mxjax._src.quantize.tiling import tiles
from mxjax.testing.problem import Decoded, Problem

PLAIN = "row-major"  # Its rows may be padded to 4 or 8 blocks, as the shuffles' are.
ORDERS = [*((PLAIN, tiles(1, n)) for n in (1, 4, 8)), *SCALE_TILINGS.items()]
K_TILES = (16, 32, 64, 128, 256, 512)

# The runs of 16 that a unit takes in turn, if each lane is given consecutive 8-bit elements.
LANE_RUNS = {
    "gfx950's 16x16x128": (0, 2, 4, 6, 1, 3, 5, 7),
    "gfx950's 32x32x64": (0, 2, 1, 3),
    "gfx1250's WMMA": (0, 4, 1, 5, 2, 6, 3, 7),
}


class Mistake[T](NamedTuple):
    """A cause, a sentence that says more, and what the kernel then works with."""

    cause: str
    detail: str
    outcome: T


def in_matmul(problem: Problem) -> Iterator[Mistake[Problem]]:
    """Every mistake that can apply, in either operand, in both, or in neither."""
    a, b = problem.a, problem.b
    for left, right in itertools.zip_longest(_slots(a), _slots(b)):
        if left:
            yield Mistake(f"{left.cause} in a", left.detail, problem.replace(a=left.outcome))
        if right:
            yield Mistake(f"{right.cause} in b", right.detail, problem.replace(b=right.outcome))
        if left and right:
            both = problem.replace(a=left.outcome, b=right.outcome)
            yield Mistake(f"{left.cause} in a and b", left.detail, both)

    length = a.elements.shape[-1]
    ends = {end for tile in K_TILES for end in (length // tile * tile, length - tile)}
    for end in sorted((end for end in ends if 0 < end < length), reverse=True):
        x, y = (side.replace(elements=side.elements[..., :end]) for side in (a, b))
        detail = f"Only the first {end} of {length} products are added."
        yield Mistake("a dropped tail of K", detail, problem.replace(a=x, b=y))
    if problem.c.any():
        without = problem.replace(c=np.zeros_like(problem.c))
        yield Mistake("a missing c", "The sum starts from zero.", without)
    if problem.dtype.itemsize == 2:
        detail = f"It is cut towards zero to {problem.dtype}, and not rounded to nearest."
        yield Mistake("a truncated result", detail, problem.replace(truncates=True))


def in_operand(side: Decoded) -> Iterator[Mistake[Decoded]]:
    """Every mistake that can apply to one operand."""
    return filter(None, _slots(side))


def _slots(side: Decoded) -> Iterator[Mistake[Decoded] | None]:
    """The same mistakes in the same order for any operand, with `None` where one cannot apply."""
    yield from _of_elements(side)
    if (scale := side.tensor_scale) is None:
        yield from (None, None)
    else:
        missing, inverted = (side.replace(tensor_scale=x) for x in (np.ones_like(scale), 1 / scale))
        yield Mistake("a missing tensor scale", "It is never applied.", missing)
        yield Mistake("an inverted tensor scale", "It divides where it should multiply.", inverted)
    if (scales := side.scales) is not None and scales.size:
        for cause, detail, changed in itertools.chain(_of_indices(scales), _of_orders(scales)):
            yield Mistake(cause, detail, side.replace(scales=changed))


def _of_elements(side: Decoded) -> Iterator[Mistake[Decoded] | None]:
    elements, element = side.elements, side.format.element
    length, per_byte = elements.shape[-1], 2 if element.bits == 4 else 1

    def runs(size: int, order: tuple[int, ...]) -> Decoded:
        """With the runs of `size` elements in another order, over and over along K."""
        split = elements.reshape(*elements.shape[:-1], -1, len(order), size)
        return side.replace(elements=split[..., order, :].reshape(elements.shape))

    pairs = element.bits == 4 and length % 2 == 0
    detail = "Each byte's first element belongs in its low nibble."
    yield Mistake("swapped nibbles", detail, runs(1, (1, 0))) if pairs else None

    normal = abs(elements) >= 2.0**element.emin
    flushed = side.replace(elements=np.where(normal | np.isnan(elements), elements, 0))
    yield Mistake("flushed subnormals", "Subnormal elements count as zero.", flushed)

    for flip in (_as_column_major, _as_row_major):
        if element.bits == 6 or length % per_byte:
            yield from (None, None)
            continue
        moved = side.replace(elements=flip(elements, per_byte))
        yield Mistake("transposed elements", "The strides of their bytes are swapped.", moved)
        both = moved if side.scales is None else moved.replace(scales=flip(side.scales, 1))
        yield Mistake("transposed elements and scales", "Their strides are swapped.", both)

    for instruction, order in LANE_RUNS.items():
        detail = (
            f"Each lane holds consecutive k, but {instruction} deals 8-bit elements out in runs of "
            "16. See mxjax layout."
        )
        fits = element.bits == 8 and length % (16 * len(order)) == 0
        yield Mistake("elements in the wrong lanes", detail, runs(16, order)) if fits else None


def _as_column_major(x: np.ndarray, unit: int) -> np.ndarray:
    """A row-major matrix of runs of `unit` entries, read as a column-major one."""
    *stack, rows, columns = x.shape
    return x.reshape(*stack, columns // unit, rows, unit).swapaxes(-3, -2).reshape(x.shape)


def _as_row_major(x: np.ndarray, unit: int) -> np.ndarray:
    """The other way round."""
    *stack, rows, columns = x.shape
    return x.reshape(*stack, rows, columns // unit, unit).swapaxes(-3, -2).reshape(x.shape)


Changed = Iterator[tuple[str, str, np.ndarray]]  # A cause, its detail, and the scales then used.


def _read(memory: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Zero stands for whatever lies beyond the memory."""
    inside = (offsets >= 0) & (offsets < memory.shape[-1])
    return np.where(inside, memory.take(offsets, -1, mode="clip"), 0)


def _of_indices(scales: np.ndarray) -> Changed:
    *stack, rows, blocks = scales.shape
    row, block = np.ogrid[:rows, :blocks]
    flat = scales.reshape(*stack, -1)

    yield "missing scales", "Every block scale counts as 1.", np.ones_like(scales)
    for flip in (_as_column_major, _as_row_major):
        yield "transposed scales", "Their strides are swapped.", flip(scales, 1)

    cause = "scales off by one"
    for step, neighbour, size in (1, "next", "twice"), (-1, "previous", "half"):
        moved, detail = block + step, f"Each block takes the {neighbour} block's scale."
        # At a row's end, the index runs on, wraps, is clamped, or is masked.
        for end in moved, moved % blocks, moved.clip(0, blocks - 1):
            yield cause, detail, _read(flat, row * blocks + end)
        masked = np.where(moved % blocks == moved, row * blocks + moved, -1)
        yield cause, detail, _read(flat, masked)
        detail = f"Each row takes the {neighbour} row's scales."
        yield cause, detail, _read(flat, (row + step) * blocks + block)
        detail = f"Each is {size} its value, as under an exponent bias that is off by one."
        yield cause, detail, scales * np.float32(2.0**step)

    for detail, source in [
        ("Rows take the scales of the row 16 lanes away.", row ^ 16),
        ("Rows take the scales of the row 32 lanes away.", row ^ 32),
        ("The second 16 rows of each 32 take the scales of the first.", row & ~16),
        ("The first 16 rows of each 32 take the scales of the second.", row | 16),
    ]:
        yield "scales from the wrong lane", detail, _read(flat, source * blocks + block)


def _of_orders(scales: np.ndarray) -> Changed:
    *stack, rows, blocks = scales.shape
    orders = []
    for name, tiling in ORDERS:
        shape = Shuffle(tiling).padded((rows, blocks))
        at = tiling.offsets((shape[0], shape[1]))[:rows, :blocks]
        memory = np.zeros((*stack, shape[0] * shape[1]), scales.dtype)
        memory[..., at] = scales
        orders.append((name, at, memory))

    for (written, _, memory), (taken, at, _) in itertools.permutations(orders, 2):
        if written != taken:
            kind = "un" if written == PLAIN else "" if taken == PLAIN else "mis"
            detail = f"They lie in the order {written}, and are read in the order {taken}."
            yield f"{kind}shuffled scales", detail, _read(memory, at)

    cause = "scales from the wrong byte"
    for name, at, memory in orders:
        word = f"of each word of four, in the order {name}"
        for byte in range(4):
            detail = f"The selector always picks byte {byte} {word}."
            yield cause, detail, _read(memory, (at & ~3) | byte)
        for mask, change in (3, "reversed"), (2, "swapped by halves"), (1, "swapped in pairs"):
            yield cause, f"The bytes {word}, are {change}.", _read(memory, at ^ mask)
