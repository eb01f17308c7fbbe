"""Stand-ins for a GPU, which run a job from what the runner is given and from nothing else."""

import re

import numpy as np

import mxjax as mx
from mxjax import isa
from mxjax.isa.widen import CrossLaneWiden, WidenToHalf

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
        args, c = job["arguments"], np.frombuffer(buffers["c"], np.float32)[:, None, None]
        operands = []
        for side, axis in (("a", -1), ("b", -2)):
            name = args[f"{side.upper()}_NAME"]
            codes = np.frombuffer(buffers[side], np.uint8).reshape(len(c), -1)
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
        return np.asarray(mx.scaled_matmul(*operands, c, hardware=choose(job))).tobytes()

    return execute


def waves(chip, **quirks):
    """Reads a job's assembly, and runs it with `mxjax.isa`."""

    def execute(job, buffers):
        args = job["arguments"]
        places = re.findall(r"(=?)\{v(\d+)\}", args["CONSTRAINTS"])
        words = np.frombuffer(buffers["words"], np.uint32).reshape(-1, args["INPUTS"])
        file = np.zeros((len(words), 256), np.uint32)
        file[:, [int(n) for out, n in places if not out]] = words
        [line] = (line for line in args["ASSEMBLY"].splitlines() if "nop" not in line)
        spans = re.findall(r"\bv\[?(\d+)(?::(\d+)\])?", line)
        spans = [slice(int(first), int(last or first) + 1) for first, last in spans]
        modifiers = dict(re.findall(r" (\w+):(\w+)", line))
        run = multiply if "mma" in line or "mfma" in line else convert
        result = run(chip, line.split()[0][2:], [file[:, s] for s in spans], modifiers, quirks)
        file[:, spans[0]] = np.asarray(result).view(np.uint32).reshape(len(file), -1)
        return file[:, [int(n) for out, n in places if out]].tobytes()

    return execute


def multiply(chip, name, operands, modifiers, quirks):
    lanes = 64 if chip is isa.gfx950 else 32
    _, a, b, c, *scales = (x.reshape(-1, lanes, x.shape[1]) for x in operands)
    scales = [s[..., 0] if s.shape[-1] == 1 else s for s in scales]
    if chip is isa.gfx950:
        formats = {"a_format": int(modifiers["cbsz"]), "b_format": int(modifiers["blgp"])}
        return getattr(chip, name)(a, b, c, *scales, **formats)
    formats = {
        key.removeprefix("matrix_").replace("fmt", "format"): value.split("_")[-1].lower()
        for key, value in modifiers.items()
    }
    name = name if scales else name.replace("wmma", "wmma_scale")
    return getattr(chip, name)(a, b, c, *(scales or [None, None]), **formats)


def convert(chip, name, operands, modifiers, quirks):
    op, (old, *sources, scale) = getattr(chip, name), operands
    if isinstance(op, CrossLaneWiden):
        selector = int(modifiers.get("scale_sel", 0))
        selector = quirks.get("selectors", {}).get(selector, selector)
        return op(sources[0].reshape(-1, 32, op.registers), scale.reshape(-1, 32), selector)
    scale = scale[:, 0].view(np.float32)
    if name[-3:] in ("fp8", "bf8", "fp6", "bf6", "fp4"):
        return op(sources[0], scale, **({"old": old[:, 0]} if isinstance(op, WidenToHalf) else {}))
    options = {"old": old[:, 0]} if op.bits < 32 else {}
    if "_sr_" in name:
        options |= {"seed": sources.pop()[:, 0], "seed_reading": quirks.get("seed_reading")}
    return op(np.hstack(sources).view(op.dtype)[:, : op.count], scale, **options)
