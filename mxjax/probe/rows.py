"""Rows of dot products, and what a model makes of them."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mxjax._src.formats import Element
from mxjax._src.formats.element import TF32
from mxjax._src.units.accumulate import accumulate_on_host, plan
from mxjax._src.units.matrices import LONGEST_PIECE, Matrices, Piece
from mxjax._src.units.model import Input, Model

HEAD, PART = 512, 2048
BARE_TF32 = Element(8, 10, specials="ieee")  # Without the ignored bits, so its codes can be listed.


class Form(NamedTuple):
    """What an instruction multiplies: two formats, `k` deep."""

    a: Input
    b: Input
    k: int

    def blocks(self, side: Input) -> int:
        """How many scales a row of `a` or of `b` has."""
        return self.k // side.block if side.block else 0


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Dot products `d = c + a . b`.

    Attributes:
        form: Their formats.
        a: Unsigned codes `[rows, k]`, as is `b`.
        c: float32 `[rows]`.
        scale_a: uint8 codes `[rows, blocks]`, with no blocks if there are no scales; so `scale_b`.
        d: The results' uint32 patterns, once there are any.
    """

    form: Form
    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    scale_a: np.ndarray
    scale_b: np.ndarray
    d: np.ndarray

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.a, self.b, self.c, self.scale_a, self.scale_b, self.d

    def __len__(self) -> int:
        return len(self.c)

    def __getitem__(self, which: np.ndarray | slice) -> Rows:
        return Rows(self.form, *(x[which] for x in self._arrays))

    @staticmethod
    def join(parts: Sequence[Rows]) -> Rows:
        """All the rows of several sets of one form."""
        columns = zip(*(part._arrays for part in parts), strict=True)
        return Rows(parts[0].form, *map(np.concatenate, columns))

    @functools.cached_property
    def parts(self) -> list[Rows]:
        """The first few rows, and then the others in runs that fit a cache."""
        starts = [0, *range(HEAD, len(self), PART), len(self)]
        return [self[start:stop] for start, stop in itertools.pairwise(starts)]

    @functools.cached_property
    def _decoded(self) -> dict[tuple[bool, int], list[Piece]]:
        return {}

    def predict(self, model: Model) -> np.ndarray:
        """The patterns that `model` gives. Raises a `ValueError` if its sums would overflow."""
        if len(self) > PART:
            return np.concatenate([part.predict(model) for part in self.parts])
        a, b, k = self.form
        steps, length = plan(model, a, b), k + -k % model.products_per_step
        if (key := (model.signed_scales, length)) not in self._decoded:
            sides = (self.a, self.scale_a, a), (self.b, self.scale_b, b)
            self._decoded[key] = [_decode(*side, *key) for side in sides]
        x, y = self._decoded[key]
        return accumulate_on_host(x, y, self.c[:, None, None], model, steps)[:, 0, 0]

    def wrong(self, model: Model) -> np.ndarray:
        """Where `model` gives other bits than `d`."""
        return self.predict(model) != self.d

    def wrong_numbers(self, model: Model) -> np.ndarray:
        """The same, but with every NaN taken for any other."""
        bits = self.predict(model)
        return (bits != self.d) & ~(is_nan(bits) & is_nan(self.d))

    def renumbered(self) -> Rows:
        """With the second and third 8 of every 32 products exchanged, and the scales left alone."""
        order = np.arange(self.form.k).reshape(-1, 2, 2, 8).swapaxes(1, 2).ravel()
        return dataclasses.replace(self, a=self.a[:, order], b=self.b[:, order])

    def smallest_disagreements(self, model: Model, count: int = 3) -> list[str]:
        """The wrong rows with the fewest terms, written out."""
        if not len(self) or not len(wrong := self[self.wrong(model)]):
            return []
        sides = (wrong.a, wrong.scale_a, self.form.a), (wrong.b, wrong.scale_b, self.form.b)
        x, y = (_decode(*side, model.signed_scales, self.form.k) for side in sides)
        with np.errstate(all="ignore"):
            left, right = (
                np.ldexp(np.float64(p.values), np.asarray(p.exponents))[..., 0] for p in (x, y)
            )
            present = left * right != 0
        found, expected = wrong.d, wrong.predict(model)

        def line(i: int) -> str:
            terms = [
                f"[{k}] {_hex(left[i, k])} * {_hex(right[i, k])}" for k in present[i].nonzero()[0]
            ]
            shown = [f"c = {_hex(wrong.c[i])}", *terms[:8], *["..."] * (len(terms) > 8)]
            return (
                f"{', '.join(shown)} gave {_bits(found[i])}; the model gives {_bits(expected[i])}"
            )

        order = np.argsort(present.sum(1) + (wrong.c != 0), kind="stable")
        return [line(i) for i in order[:count]]


def is_nan(bits: np.ndarray) -> np.ndarray:
    """Which float32 patterns are NaNs."""
    return (bits & 0x7FFFFFFF) > 0x7F800000


def _hex(x: np.floating) -> str:
    significand, _, exponent = float(x).hex().partition("p")
    return f"{significand.rstrip('0').rstrip('.')}p{exponent}" if x and exponent else str(float(x))


def _bits(pattern: np.uint32) -> str:
    return f"{_hex(pattern.view(np.float32))} ({pattern:08X})"


@functools.cache
def _table(input: Input, signed: bool) -> Piece:
    """Every code of a format under every scale code, decoded, as `[code, scale]`."""
    shape = (256, 256) if input.element.bits <= 8 else (1 << input.element.bits, 1)
    grid: Any = np.indices(shape, np.int32)
    codes, scales = grid.reshape(2, 1, 1, -1)
    operand = Matrices(codes, scales if input.scale else None, input, signed, 1)
    piece = jax.jit(Matrices.whole, compiler_options={"xla_backend_optimization_level": 0})(operand)
    return Piece(*(np.asarray(x).reshape(shape) for x in piece))  # type: ignore[arg-type]


@functools.cache
@np.errstate(invalid="ignore")
def values(element: Element) -> np.ndarray:
    """What each code of an element is worth."""
    table = Piece(*(x[: 1 << element.bits, 0] for x in _table(Input(element), True)))
    return np.asarray(table.exact())


def _decode(codes: np.ndarray, scales: np.ndarray, input: Input, signed: bool, k: int) -> Piece:
    """`[rows, k, 1]`, with the rows adjacent in memory, so that NumPy's inner loops are long."""
    if input.element == TF32:
        codes, input = codes >> TF32.ignored_bits, Input(BARE_TF32)
    table = _table(input._replace(block=input.block and LONGEST_PIECE), signed)
    index = np.zeros((k, len(codes)), np.intp)
    index[: codes.shape[1]] = codes.T.astype(np.intp) * table.values.shape[1]
    if input.block:
        index[: codes.shape[1]] |= scales.T.repeat(input.block, 0)
    return Piece(*(x.ravel()[index].T[..., None] for x in table))
