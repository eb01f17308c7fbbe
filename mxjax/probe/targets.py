"""What is probed on each kind of GPU. The forms with the widest range come first."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mxjax import isa
from mxjax._hardware.devices import MODELS
from mxjax._hardware.model import Input
from mxjax.formats import ELEMENTS, SCALES
from mxjax.isa.matrix import MatrixInstruction
from mxjax.isa.narrow import Conversion
from mxjax.isa.widen import CrossLaneWiden
from mxjax.probe.conversions import Convert
from mxjax.probe.jobs import Dot, TileDot, WaveDot
from mxjax.probe.rows import Form

Job = Dot | Convert

FP8 = ("e5m2", "e4m3")
ALL = (*FP8, "e3m2", "e2m3", "e2m1")


def _forms(
    names: tuple[str, ...], k: int, block: int | None = None, scale: str = "e8m0"
) -> list[Form]:
    inputs = [Input(ELEMENTS[name], block, SCALES[scale] if block else None) for name in names]
    return [Form(a, b, k) for a, b in itertools.product(inputs, inputs)]


def _types(form: Form) -> str:
    return f"{form.a.element.name}.{form.b.element.name}"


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
            types = ("fp8" if x.element.exponent_bits == 4 else "bf8" for x in (form.b, form.a))
            yield TileDot(f"v_mfma_f32_{size}x{size}x{k}_{'_'.join(types)}", form, size, 1)


def _amd(target: str) -> Iterator[Job]:
    ops = [op for op in isa.INSTRUCTIONS if op.target == target and "scale" in op.name]
    matrices = [op for op in ops if isinstance(op, MatrixInstruction)]
    for op in matrices:
        elements = ("e2m1",) if op.name.endswith("_f4") else ALL
        inputs = [Input(ELEMENTS[e], op.block, s) for s in SCALES.values() for e in elements]
        for a, b in itertools.product(inputs, inputs):
            if (a, b) in MODELS[target].inputs:
                yield WaveDot(f"v_{op.name}", Form(a, b, op.shape[2]), op)
    for op in matrices:
        if op.block == 32:
            for form in _forms(("e2m1",) if op.name.endswith("_f4") else ALL, op.shape[2]):
                yield WaveDot(f"v_{op.name.replace('_scale', '')}", form, op)
    for conversion in ops:
        if isinstance(conversion, CrossLaneWiden):
            every = 12 if conversion.element.bits == 8 else 16
            count = every if conversion.dtype.itemsize == 4 else 1
            yield from (Convert(conversion, scale_sel) for scale_sel in range(count))
        elif isinstance(conversion, Conversion):
            yield Convert(conversion)


class Target(NamedTuple):
    """A kind of GPU: Triton's names for its architectures, and its jobs."""

    architectures: tuple[str, ...]
    jobs: Callable[[], Iterator[Job]]


TARGETS = {
    "gfx950": Target(("gfx950",), lambda: _amd("gfx950")),
    "gfx1250": Target(("gfx1250",), lambda: _amd("gfx1250")),
    "gfx942": Target(("gfx942",), _gfx942),
    "hopper": Target(("90",), _hopper),
    "ada": Target(("89",), _ada),
    "blackwell": Target(("100", "103"), _blackwell),
}
