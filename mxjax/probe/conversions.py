"""The scaled conversions: operands for the runner, and a comparison of its results with `isa`."""

import dataclasses
from typing import Any

import ml_dtypes
import numpy as np

from mxjax._src.table import column
from mxjax.isa.narrow import Conversion, Narrow, StochasticNarrow
from mxjax.isa.widen import CrossLaneWiden, WidenToHalf
from mxjax.probe.jobs import Buffers, operands, wave_launch

LANES = 1024
PLAIN_SEEDS = (0, 0xFFFFFFFF, 0x0000FFFF, 0xFFFF0000, 0x80000000, 0x00008000)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How a captured conversion differs from `mxjax.isa`'s.

    Attributes:
        name: The instruction, with its `scale_sel` and its mode if they are not the default.
        wrong: How many lanes have other bits.
        rival: Another seed reading, scale selector or mode that fits better, if there is one.
        example: The registers of the first such lane.
    """

    name: str = column("conversion")
    wrong: int = column(f"wrong of {LANES} lanes", "d")
    rival: str = column("fits better")
    example: str = column("first wrong lane")


@dataclasses.dataclass(frozen=True)
class Convert:
    """A conversion under one scale selector, with FP16_OVFL clear or set."""

    op: Conversion
    scale_sel: int | None = None
    fp16_ovfl: bool = False

    @property
    def _modifier(self) -> str:
        return f" scale_sel:{self.scale_sel}" if self.scale_sel else ""

    @property
    def name(self) -> str:
        """What captures call it. Stored captures rely on each name keeping its meaning."""
        return f"v_{self.op.name}{self._modifier}{' fp16_ovfl' * self.fp16_ovfl}"

    @property
    def can_saturate(self) -> bool:
        """Whether FP16_OVFL bears on its results."""
        return self.op.element.bits == 8 if self._narrows else self.op.dtype == np.float16

    @property
    def _narrows(self) -> bool:
        return isinstance(self.op, Narrow | StochasticNarrow)

    @property
    def _widths(self) -> list[int]:
        """Registers in the destination, each source, any seed, and the scale."""
        op, wide = self.op, -(-self.op.count * self.op.dtype.itemsize // 4)
        if not self._narrows:
            return [wide, op.registers, 1]
        if isinstance(op, StochasticNarrow):
            return [op.registers, wide, 1, 1]
        two_sources = "2xpk16" in op.name or wide == op.count == 2
        return [op.registers, *([wide // 2] * 2 if two_sources else [wide]), 1]

    def pack(self, rng: np.random.Generator) -> tuple[dict[str, Any], Buffers]:
        """What to launch, and on what. The last eighth of the lanes has extreme operands."""
        op, widths, edge = self.op, self._widths, LANES * 7 // 8
        words = rng.integers(1 << 32, size=(LANES, sum(widths)), dtype=np.uint32)
        exponents = rng.integers(121, 134, (LANES, 4))
        exponents[edge:] = rng.choice([0, 1, 100, 127, 127, 127, 150, 254, 255], (LANES - edge, 4))
        if isinstance(op, CrossLaneWiden):
            words[:, -1:] = exponents.astype(np.uint8).view("<u4")
        else:
            words[:, -1] = words[:, -1] & 0x807FFFFF | exponents[:, 0] << 23
        if isinstance(op, StochasticNarrow):
            words[:192, -2] = np.tile(PLAIN_SEEDS, 32)
        if self._narrows:
            floats = words[:, widths[0] :].view(op.dtype)[:, : op.count]
            floats[:] = _floats(op, exponents[:, :1], edge, rng)
        slots = ", ".join(f"{{{i}}}" for i in range(len(widths)))
        template = f"v_{op.name} {slots}{self._modifier}"
        return wave_launch(op.target, template, widths, LANES, self.fp16_ovfl), {"words": words}

    def predict(self, words: np.ndarray, **options: Any) -> np.ndarray:
        """The destination registers, according to `mxjax.isa`."""
        op: Any = self.op
        old, *sources, scale = operands(words, self._widths)
        options = {"fp16_ovfl": self.fp16_ovfl} | options
        if isinstance(op, CrossLaneWiden):
            options.setdefault("scale_sel", self.scale_sel or 0)
            result = op(sources[0].reshape(-1, 32, op.registers), scale.reshape(-1, 32), **options)
            return np.asarray(result).view("<u4").reshape(old.shape)
        if isinstance(op, StochasticNarrow):
            options["seed"] = sources.pop()[:, 0]
        if isinstance(op, WidenToHalf) or self._narrows and op.bits < 32:
            options["old"] = old[:, 0]
        x = np.hstack(sources).view(op.dtype)[:, : op.count] if self._narrows else sources[0]
        return np.asarray(op(x, scale[:, 0].view("<f4"), **options)).view("<u4")

    def compare(self, buffers: Buffers) -> Comparison:
        """Sets a capture's results beside `predict`'s, and beside those of rival readings."""
        words = buffers["words"]
        found = buffers["result"].view("<u4").reshape(LANES, self._widths[0])

        def wrong(**options: Any) -> np.ndarray:
            return np.flatnonzero((self.predict(words, **options) != found).any(1))

        if not len(lanes := wrong()):
            return Comparison(self.name, 0, "", "")
        rivals: list[tuple[str, Any]] = []
        if isinstance(self.op, CrossLaneWiden) and len(lanes) > LANES // 4:
            rivals = [("scale_sel", i) for i in range(12 if self.op.element.bits == 8 else 8)]
        elif isinstance(self.op, StochasticNarrow) and self.op.target == "gfx1250":
            rivals = [("seed_reading", "words")]
        rivals += [("fp16_ovfl", False)] * self.fp16_ovfl
        scores = {f"{key}={value!r}": len(wrong(**{key: value})) for key, value in rivals}
        best = min(scores, key=scores.__getitem__, default="")
        rival = f"{best}: {scores[best]} wrong" if best and scores[best] < len(lanes) else ""
        given, expected = (x[lanes[0]] for x in (found, self.predict(words)))
        i = np.flatnonzero(given != expected)[0]
        example = f"{lanes[0]}: register {i} is {given[i]:08X}, not {expected[i]:08X}"
        return Comparison(self.name, len(lanes), rival, example)


def _floats(op: Conversion, exponents: np.ndarray, edge: int, rng: np.random.Generator) -> Any:
    """Values across the element's range and beyond, a quarter of them on or between its codes."""
    element, shape, info = op.element, (LANES, op.count), ml_dtypes.finfo(op.dtype)
    steps = 2 << element.mantissa_bits
    significand = 1 + np.where(
        rng.random(shape) < 0.25, rng.integers(steps, size=shape) / steps, rng.random(shape)
    )
    binade = rng.integers(element.emin - element.mantissa_bits - 2, element.emax + 2, shape)
    x = np.ldexp(significand, binade + exponents - 127)
    odd = rng.choice([0, np.inf, np.nan, float(info.max), float(info.smallest_subnormal)], shape)
    x[edge:] = np.where(rng.random(shape) < 0.3, odd, x)[edge:]
    with np.errstate(all="ignore"):
        return np.copysign(x, rng.standard_normal(shape)).astype(op.dtype)
