"""What is probed on each kind of GPU. The forms with the widest range come first."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mxjax import isa
from mxjax._src.formats import ELEMENTS, NARROW_SCALES
from mxjax._src.units.builtin import MODELS
from mxjax._src.units.model import Input
from mxjax.isa.matrix import MatrixInstruction
from mxjax.isa.narrow import Conversion
from mxjax.isa.widen import CrossLaneWiden
from mxjax.probe.conversions import Convert
from mxjax.probe.jobs import DenseWaveDot, Dot, TileDot, WaveDot
from mxjax.probe.rows import Form

Job = Dot | Convert

FP8 = ("e5m2", "e4m3")
ALL = (*FP8, "e3m2", "e2m3", "e2m1")


def _forms(
    names: tuple[str, ...], k: int, block: int | None = None, scale: str = "e8m0"
) -> list[Form]:
    inputs = [
        Input(ELEMENTS[name], block, NARROW_SCALES[scale] if block else None) for name in names
    ]
    return [Form(a, b, k) for a, b in itertools.product(inputs, inputs)]


def _types(form: Form) -> str:
    return f"{form.a.element.name}.{form.b.element.name}"


def _amd_types(*sides: Input) -> str:
    return "_".join("fp8" if side.element.exponent_bits == 4 else "bf8" for side in sides)


def _ada() -> Iterator[Job]:
    for form in _forms(FP8, 32):
        name = f"mma.sync.aligned.m16n8k32.row.col.f32.{_types(form)}.f32"
        yield TileDot(name, form, size=16, warps=1, repeats=2)


def _hopper() -> Iterator[Job]:
    for form in _forms(FP8, 32):
        yield TileDot(f"wgmma.mma_async.sync.aligned.m64n64k32.f32.{_types(form)}", form, 64, 4)


def _blackwell() -> Iterator[Job]:
    kinds = {
        "mxf8f6f4.block_scale.block32": _forms((*FP8, "e2m1"), 32, 32)[:-1],
        "f8f6f4": _forms(FP8, 32),
        "mxf4.block_scale.block32": _forms(("e2m1",), 64, 32),
        "mxf4nvf4.block_scale.block16": [
            form for scale in ("e8m0", "e4m3") for form in _forms(("e2m1",), 64, 16, scale)
        ],
    }
    for kind, forms in kinds.items():
        yield from (TileDot(f"tcgen05.mma.cta_group::1.kind::{kind}", f, 128, 4) for f in forms)


def _gfx942() -> Iterator[Job]:
    for size, k in ((16, 32), (32, 16)):
        for form in _forms(("e5m2fnuz", "e4m3fnuz"), k):
            # Triton computes the transposed tile, so b is the instruction's first operand.
            name = f"v_mfma_f32_{size}x{size}x{k}_{_amd_types(form.b, form.a)}"
            yield TileDot(name, form, size, 1)


def _instructions(target: str) -> list[Any]:
    return [op for op in isa.INSTRUCTIONS if op.target == target and "scale" in op.name]


def _scaled(op: MatrixInstruction) -> list[WaveDot]:
    legal = {pair for unit in MODELS[op.target].units for pair in unit.inputs}
    inputs = [
        Input(ELEMENTS[e], op.block, s) for s in NARROW_SCALES.values() for e in _elements(op)
    ]
    pairs = (pair for pair in itertools.product(inputs, inputs) if pair in legal)
    return [WaveDot(f"v_{op.name}", Form(a, b, op.shape[2]), op) for a, b in pairs]


def _elements(op: MatrixInstruction) -> tuple[str, ...]:
    return ("e2m1",) if op.name.endswith("_f4") else ALL


def _dense() -> Iterator[Dot]:
    """The instructions that have recordings with FP16 accumulators, here with FP32 ones."""
    op = isa.gfx1250.wmma_scale_f32_16x16x128_f8f6f4
    for k in (128, 64):
        for form in _forms(FP8, k):
            name = f"v_wmma_f32_16x16x{k}_{_amd_types(form.a, form.b)}"
            job = DenseWaveDot(name, form, op)
            yield job
            if k == 128 and form.a == form.b == Input(ELEMENTS["e5m2"]):
                yield dataclasses.replace(job, fp16_ovfl=True)


def _matrices(target: str) -> Iterator[Dot]:
    ops = [op for op in _instructions(target) if isinstance(op, MatrixInstruction)]
    for op in ops:
        yield from _scaled(op)
    for op in ops:
        if op.block == 32:
            for form in _forms(_elements(op), op.shape[2]):
                yield WaveDot(f"v_{op.name.replace('_scale', '')}", form, op)
    if target == "gfx1250":
        yield from _dense()
    # Selectors and modes have jobs of their own, so that a surprise there costs no pair of formats.
    for op in ops:
        job = _scaled(op)[0]
        a_sels, b_sels = (op._selectors(rows) for rows in op.shape[:2])
        for sels in itertools.product(a_sels, b_sels):
            if any(sels):
                yield dataclasses.replace(job, sels=sels)
        yield dataclasses.replace(job, fp16_ovfl=True)


def _conversions(target: str) -> Iterator[Convert]:
    for op in _instructions(target):
        if isinstance(op, CrossLaneWiden):
            every = 12 if op.element.bits == 8 else 16
            yield from (Convert(op, sel) for sel in range(every if op.dtype.itemsize == 4 else 1))
        elif isinstance(op, Conversion):
            yield Convert(op)


def _amd(target: str) -> Iterator[Job]:
    yield from _matrices(target)
    yield from _conversions(target)
    for job in _conversions(target):
        if job.can_saturate:
            yield dataclasses.replace(job, fp16_ovfl=True)


class Target(NamedTuple):
    """A kind of GPU: Triton's names for its architectures, and its jobs."""

    architectures: tuple[str, ...]
    jobs: Callable[[], Iterator[Job]]


TARGETS = {
    "gfx950": Target(("gfx950",), lambda: _amd("gfx950")),
    "gfx1250": Target(("gfx1250", "gfx1250-strict"), lambda: _amd("gfx1250")),
    "gfx942": Target(("gfx942",), _gfx942),
    "hopper": Target(("90",), _hopper),
    "ada": Target(("89",), _ada),
    "blackwell": Target(("100", "103"), _blackwell),
}
