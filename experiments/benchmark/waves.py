"""Random operands for any instruction."""

from typing import Any

import numpy as np

from mxjax import isa
from mxjax.isa.matrix import MatrixInstruction
from mxjax.isa.narrow import Conversion, Narrow, StochasticNarrow


def instruction(name: str) -> Any:
    return next(op for op in isa.INSTRUCTIONS if op.name == name)


def operands(op: Conversion | MatrixInstruction, waves: int) -> list[Any]:
    """Positional arguments for that many waves, with matrices in the default format."""
    rng = np.random.default_rng(0)
    if isinstance(op, MatrixInstruction):
        a, b, c, *scales = op.layouts()
        codes: list[np.ndarray] = [
            rng.integers(0, 256, (waves, *x.shape), np.uint8) for x in (a, b)
        ]
        codes = [x & 0xBF if a.bits == 8 else x & 0xF for x in codes]
        codes += [rng.standard_normal((waves, *c.shape), np.float32)]
        codes += [rng.integers(120, 130, (waves, *x.shape), np.uint8) for x in scales]
        return [x.to_registers(m) for x, m in zip(op.layouts(), codes, strict=True)]
    lanes = (waves, 64 if op.target == "gfx950" else 32)
    scale, seed = np.ones(lanes, np.float32), rng.integers(0, 2**32, lanes, np.uint32)
    if isinstance(op, Narrow | StochasticNarrow):
        x = rng.standard_normal((*lanes, op.count)).astype(op.dtype)
        return [x, scale, seed] if isinstance(op, StochasticNarrow) else [x, scale]
    src = rng.integers(0, 2**32, (*lanes, op.registers), np.uint32)
    return [src, scale if op.target == "gfx950" else seed]
