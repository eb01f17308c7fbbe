"""Stand-ins for a GPU, which run a job from what the runner is given and from nothing else."""

import re

import numpy as np

import mxjax as mx
from mxjax._src.formats import ELEMENTS
from mxjax._src.units.model import Input
from mxjax.isa.widen import CrossLaneWiden, WidenToHalf
from mxjax.probe.rows import Form, Rows
from tests.hardware.cases import width
from tests.probe import wave
from tests.support import as_format

SOFTWARE = {"python": "3", "torch": "2", "triton": "3", "runtime": "7"}


def device(architecture, simulated=False):
    return {
        "name": "Stand-in [bold]",
        "architecture": architecture,
        "simulated": simulated,
        "software": SOFTWARE,
    }


def tiles(choose):
    """Runs the tile kernel's jobs in the arithmetic that `choose(job)` names."""
    elements = {"float8e4nv": "e4m3", "uint8": "e8m0"}

    def execute(job, buffers):
        args = job["arguments"]
        c = np.frombuffer(buffers["c"], args["C_TYPE"])[:, None, None]
        operands = []
        for side, axis in (("a", -1), ("b", -2)):
            name = args[f"{side.upper()}_NAME"]
            codes = np.frombuffer(buffers[side], f"u{max(width(name) // 8, 1)}").reshape(len(c), -1)
            if name == "e2m1":
                codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(c), -1)
            format, scales = mx.Format(name, None) if not args["BLOCKS"] else None, None
            if args["BLOCKS"]:
                block = codes.shape[1] // args["BLOCKS"]
                format = mx.Format(name, block, elements[args["SCALE_TYPE"]])
                scales = np.frombuffer(buffers[f"scale_{side}"], np.uint8).reshape(len(c), -1)
                scales = np.expand_dims(scales, -3 - axis)
            codes = np.expand_dims(codes, -3 - axis)
            operands.append(mx.MXArray.from_codes(codes, scales, format, axis))
        return np.asarray(mx.scaled_matmul(*operands, c, hardware=choose(job)), c.dtype).tobytes()

    return execute


def on_host(choose):
    """An adder for `wave.multiply`: the model `choose(line)`, in the search's own arithmetic."""

    def add(line, a, b, c, ovfl):
        def side(x):
            return Input(ELEMENTS[x.spec[0]]) if not x.spec[1] else Input.of(as_format(x.spec))

        form = Form(side(a), side(b), a.codes.shape[1])
        rows = Rows(form, a.codes, b.codes, c, a.scales, b.scales, c)
        return rows.predict(choose(line).replace(fp16_ovfl=ovfl))

    return add


def waves(chip, add=None, **quirks):
    """Reads a job's assembly. Conversions run with `mxjax.isa`, and matrices with `wave`."""

    def execute(job, buffers):
        line, operands, ovfl = wave.load(job, buffers)
        ovfl = ovfl and not quirks.get("ignores_ovfl")
        if "v_cvt" not in line:
            return wave.multiply(line, operands, ovfl, add, quirks).tobytes()
        modifiers = dict(re.findall(r" (\w+):(\w+)", line))
        return np.asarray(
            convert(chip, line.split()[0][2:], operands, modifiers, ovfl, quirks)
        ).tobytes()

    return execute


def convert(chip, name, operands, modifiers, ovfl, quirks):
    op, (old, *sources, scale) = getattr(chip, name), operands
    options = {"fp16_ovfl": ovfl}
    if isinstance(op, CrossLaneWiden):
        selector = int(modifiers.get("scale_sel", 0))
        selector = quirks.get("selectors", {}).get(selector, selector)
        source = sources[0].reshape(-1, 32, op.registers)
        return op(source, scale.reshape(-1, 32), selector, **options)
    scale = scale[:, 0].view(np.float32)
    if name[-3:] in ("fp8", "bf8", "fp6", "bf6", "fp4"):
        options |= {"old": old[:, 0]} if isinstance(op, WidenToHalf) else {}
        return op(sources[0], scale, **options)
    options |= {"old": old[:, 0]} if op.bits < 32 else {}
    if "_sr_" in name:
        options |= {"seed": sources.pop()[:, 0], "seed_reading": quirks.get("seed_reading")}
    return op(np.hstack(sources).view(op.dtype)[:, : op.count], scale, **options)
