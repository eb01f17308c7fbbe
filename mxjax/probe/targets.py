"""What is probed on each kind of GPU. The forms with the widest range come first."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from mxjax import isa
from mxjax._src.formats import ELEMENTS, NARROW_SCALES, WIDE
from mxjax._src.units.builtin import MODELS
from mxjax._src.units.model import Input, ResultFormat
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


def _wide_forms(bits: int, names: Iterable[str] = ("bfloat16", "tf32", "float16")) -> list[Form]:
    """For an instruction that takes so many bits of each row."""
    return [Form(Input(WIDE[name]), Input(WIDE[name]), bits // WIDE[name].bits) for name in names]


def _type(side: Input) -> str:
    return side.element.name.replace("float", "f")


def _types(form: Form) -> str:
    return f"{_type(form.a)}.{_type(form.b)}"


def _amd_types(*sides: Input) -> str:
    return "_".join("fp8" if side.element.exponent_bits == 4 else "bf8" for side in sides)


def _mma(forms: list[Form], result: ResultFormat = "float32") -> Iterator[Job]:
    d = result.replace("float", "f")
    for form in forms:
        name = f"mma.sync.aligned.m16n8k{form.k}.row.col.{d}.{_types(form)}.{d}"
        yield TileDot(name, form, size=16, warps=1, repeats=2, result=result)


def _wgmma(forms: list[Form], result: ResultFormat = "float32") -> Iterator[Job]:
    d = result.replace("float", "f")
    for form in forms:
        name = f"wgmma.mma_async.sync.aligned.m64n64k{form.k}.{d}.{_types(form)}"
        yield TileDot(name, form, size=64, warps=4, result=result)


def _tcgen05(kind: str, forms: list[Form], result: ResultFormat = "float32") -> Iterator[Job]:
    for form in forms:
        yield TileDot(f"tcgen05.mma.cta_group::1.kind::{kind}", form, 128, 4, result=result)


def _blackwell() -> Iterator[Job]:
    kinds = {
        "mxf8f6f4.block_scale.block32": _forms((*FP8, "e2m1"), 32, 32)[:-1],
        "f8f6f4": _forms(FP8, 32),
        "mxf4.block_scale.block32": _forms(("e2m1",), 64, 32),
        "mxf4nvf4.block_scale.block16": [
            form for scale in ("e8m0", "e4m3") for form in _forms(("e2m1",), 64, 16, scale)
        ],
        "f16": _wide_forms(256, ("bfloat16", "float16")),
        "tf32": _wide_forms(256, ("tf32",)),
    }
    for kind, forms in kinds.items():
        yield from _tcgen05(kind, forms)


def _wide_mfma(bits: int, names: Iterable[str]) -> Iterator[Job]:
    """Both shapes, of which the smaller takes so many bits of each row."""
    for size in (16, 32):
        for form in _wide_forms(bits * 16 // size, names):
            name = f"v_mfma_f32_{size}x{size}x{form.k}_{_type(form.a).replace('tf', 'xf')}"
            yield TileDot(name, form, size, 1)


def _gfx942() -> Iterator[Job]:
    for size, k in ((16, 32), (32, 16)):
        for form in _forms(("e5m2fnuz", "e4m3fnuz"), k):
            # Triton computes the transposed tile, so b is the instruction's first operand.
            name = f"v_mfma_f32_{size}x{size}x{k}_{_amd_types(form.b, form.a)}"
            yield TileDot(name, form, size, 1)
    yield from _wide_mfma(256, ("bfloat16", "tf32", "float16"))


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


def _gfx950() -> Iterator[Job]:
    yield from _amd("gfx950")
    yield from _wide_mfma(512, ("bfloat16", "float16"))


class Target(NamedTuple):
    """A kind of GPU: Triton's names for its architectures, and its jobs."""

    architectures: tuple[str, ...]
    jobs: Callable[[], Iterator[Job]]


_HALF = _wide_forms(256, ("float16",))

TARGETS = {
    "gfx950": Target(("gfx950",), _gfx950),
    "gfx1250": Target(("gfx1250", "gfx1250-strict"), lambda: _amd("gfx1250")),
    "gfx942": Target(("gfx942",), _gfx942),
    "hopper": Target(("90",), lambda: _wgmma(_forms(FP8, 32) + _wide_forms(256))),
    "ada": Target(("89",), lambda: _mma(_forms(FP8, 32) + _wide_forms(256))),
    "ampere": Target(("80", "86"), lambda: _mma(_wide_forms(256))),
    "blackwell": Target(("100", "103"), _blackwell),
    "hopper_f16": Target(("90",), lambda: _wgmma(_HALF, "float16")),
    "ada_f16": Target(("89",), lambda: _mma(_HALF, "float16")),
    "ampere_f16": Target(("80", "86"), lambda: _mma(_HALF, "float16")),
    "blackwell_f16": Target(("100", "103"), lambda: _tcgen05("f16", _HALF, "float16")),
}
