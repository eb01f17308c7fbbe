"""`python -m experiments.benchmark [PART]...`, with the `peers` extra."""

import itertools
import math
import os
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import jax
import typer

import mxjax as mx
from experiments.benchmark import cards, depth, survey, tokens, watching, waves
from experiments.benchmark.contestants import Case
from experiments.benchmark.timing import PLAIN, Arena, Timing, label, rate
from experiments.recipes import RECIPES
from mxjax.cli.output import print_table, progress

TENSORS = [(256, 256), (1024, 1024), (2048, 2048), (1000, 1100)]
MATMULS = [(256, 256, 256), (1024, 1024, 1024), (32, 4096, 4096)]
UNITS = [
    ("blackwell", "mxfp8"),
    ("gfx950", "mxfp8"),
    ("gfx1250", "mxfp8"),
    ("gfx942", "fp8_e4m3fnuz"),
    ("hopper", "fp8_e4m3"),
    (mx.hardware.Kernel("hopper", promote_every=128), "fp8_e4m3"),
    ("ada", "fp8_e4m3"),
    ("ideal", "mxfp8"),
]
WIDE_UNITS = [
    *itertools.product(["hopper", "ampere", "gfx942"], ["bfloat16", "float16", "tf32"]),
    ("volta", "float16"),
]
INSTRUCTIONS = [
    ("cvt_scalef32_pk_fp8_f32", "quantize"),
    ("cvt_scalef32_pk_fp4_f32", "quantize"),
    ("cvt_scalef32_sr_fp8_f32", "quantize"),
    ("cvt_scalef32_sr_pk_fp4_f32", "quantize"),
    ("cvt_scalef32_2xpk16_fp6_f32", "quantize"),
    ("cvt_scalef32_sr_pk32_fp6_bf16", "quantize"),
    ("cvt_scalef32_pk8_fp8_f32", "quantize"),
    ("cvt_scalef32_sr_pk8_fp4_f32", "quantize"),
    ("cvt_scalef32_pk_f32_fp4", "quantize"),
    ("cvt_scalef32_pk32_f32_fp6", "quantize"),
    ("cvt_scale_pk8_f32_fp8", "quantize"),
    ("mfma_scale_f32_16x16x128_f8f6f4", "matmul"),
    ("mfma_scale_f32_32x32x64_f8f6f4", "matmul"),
    ("wmma_scale_f32_16x16x128_f8f6f4", "matmul"),
    ("wmma_scale16_f32_32x16x128_f4", "matmul"),
]


def show(title: str, rows: list[dict[str, Any]]) -> None:
    print(title)
    print_table(rows, {key: (key, "") for key in rows[0]})


def quantize() -> None:
    arena, rows = Arena(), []
    peers = ("qwix", "torchao", *["torchao_compiled"] * (jax.default_backend() != "cpu"))
    formats = ["mxfp8", "mxfp4", "mxfp6_e2m3", "nvfp4"]
    works = ["fake_quantize", "quantize", "dequantize", "stochastic"]
    for work, format, axis in progress(list(itertools.product(works, formats, [-1, 0])), "Timing"):
        rivals = ("nearest",) if work == "stochastic" else peers
        row: dict[str, Any] = {"work": work, "format": format, "axis": axis}
        for shape in TENSORS:
            times = arena.race(Case(work, format, shape, axis), "mxjax", "eager", *rivals)
            ours = times["mxjax"].warm
            row[label(shape)] = f"{ours:.2f} / {times['eager'].warm:.2f}"
            if others := [(times[name].warm, name) for name in rivals if name in times]:
                best, name = min(others)
                ratio = f"{ours / best:.2f}" if name == "nearest" else f"{best / ours:.1f}x {name}"
                row[label(shape)] += f" ({ratio})"
        rows.append(row | {"first call": f"{times['mxjax'].first:.0f}"})
    show(
        "Milliseconds, jitted / eager. In brackets: jitted speed over the fastest peer's or, for "
        "stochastic rounding, time over nearest's.",
        rows,
    )
    floor = {label(s): arena.race(Case("copy", "", s), "float32")["float32"].warm for s in TENSORS}
    show("Milliseconds to negate a tensor.", [{key: f"{ms:.2f}" for key, ms in floor.items()}])


def layer() -> None:
    rows, large = [], (1024, 768, 3072)
    cases = [Case("layer", format, large) for format in ("mxfp8", "mxfp4", "nvfp4")]
    cases += [Case("layer", "mxfp8", shape) for shape in [(256, 256, 256), (1000, 700, 3000)]]
    for case in progress([*cases, Case("layer without bfloat16", "mxfp8", large)], "Timing"):
        times = Arena().race(case, "mxjax", "eager", *PLAIN, "qwix")
        ours, plain = times["mxjax"], min(times[name] for name in PLAIN)
        rows.append(
            {
                "work": case.work,
                "format": case.format,
                "shape": label(case.shape),
                "jitted / eager": f"{ours.warm:.1f} / {times['eager'].warm:.1f}",
                "time over float32's": f"{ours.warm / plain.warm:.2f}",
                "speed over Qwix's": f"{times['qwix'].warm / ours.warm:.2f}"
                if "qwix" in times
                else "",
                "first call": f"{ours.first:.0f}",
            }
        )
    show("A dense layer, forward and backward, in milliseconds.", rows)


def step() -> None:
    rows = []
    for width in (256, 768):
        arena = Arena()
        for name in progress(list(RECIPES), "Timing"):
            rivals = ["qwix"] if name == "mxfp8" else []
            times = arena.race(Case("step", name, (width,)), *PLAIN, "mxjax", *rivals, rounds=5)
            ours, plain, fastest = times["mxjax"], times["float32"], min(times[n] for n in PLAIN)
            rows.append(
                {
                    "width": width,
                    "recipe": name,
                    "ms": f"{ours.warm:.0f}",
                    "time": f"{ours.warm / fastest.warm:.2f}",
                    "compile time": f"{ours.first / plain.first:.1f} ({ours.first / 1000:.0f} s)",
                    "memory": f"{ours.peak / plain.peak:.2f}",
                    "speed over Qwix's": f"{times['qwix'].warm / ours.warm:.2f}" if rivals else "",
                }
            )
    show("A transformer's training step. Time, compile time and memory are over float32's.", rows)


def deep() -> None:
    show("The first call of a deep transformer's gradient.", list(depth.first_calls()))


def generate() -> None:
    show(
        "Few tokens times packed weights: time over float32's, jitted / eager. In brackets: "
        "float32's milliseconds.",
        list(tokens.tokens()),
    )


def experts() -> None:
    show("ragged_dot over a dense layer, forward and backward.", list(watching.experts()))


def monitor() -> None:
    show("A training step with a monitor, over one without.", list(watching.monitor()))


def simulated(arena: Arena, case: Case) -> float:
    """MMA-Sim's milliseconds, once its bits are known to be ours."""
    milliseconds, expected = arena.once(case, "mmasim")
    if Arena().once(case, "mxjax")[1].tobytes() != expected.tobytes():
        raise SystemExit(f"mxjax and MMA-Sim disagree on {case}.")
    return milliseconds


def matmul() -> None:
    arena = Arena()
    cases = [Case("matmul", "mxfp8", shape, hardware="blackwell") for shape in MATMULS]
    simulator = {case.shape: simulated(arena, case) for case in progress(cases, "Running MMA-Sim")}

    def race(hardware: Any, format: str) -> dict[tuple[int, ...], list[Timing]]:
        races = (case._replace(hardware=hardware, format=format) for case in cases)
        return {c.shape: [*arena.race(c, "mxjax", "eager", "float32").values()] for c in races}

    rates = {label(shape): f"{rate(shape, ms):.3f}" for shape, ms in simulator.items()}
    rows: list[dict[str, Any]] = [
        {"hardware": "MMA-Sim", "format": "mxfp8", **rates, "first call": ""}
    ]
    for hardware, format in progress(UNITS, "Timing"):
        row = {"hardware": getattr(hardware, "name", hardware), "format": format}
        results = race(hardware, format)
        for shape, (jitted, eager, _) in results.items():
            row[label(shape)] = (
                f"{rate(shape, jitted.warm):.1f} / {rate(shape, eager.warm):.1f} "
                f"({simulator[shape] / jitted.warm:.0f}x)"
            )
        firsts = ", ".join(f"{times[0].first / 1000:.1f}" for times in results.values())
        rows.append(row | {"first call": firsts})
    certain = [
        {"hardware": "gfx950", "format": format}
        | {
            label(shape): f"{jitted.warm / plain.warm:.1f} / {eager.warm / plain.warm:.1f}"
            for shape, (jitted, eager, plain) in race("gfx950", format).items()
        }
        for format in ("mxfp4", "mxfp6_e2m3")
    ]
    show(
        "Billions of multiply-adds a second, jitted / eager. In brackets: jitted speed over "
        "MMA-Sim's on Blackwell. First calls are in seconds, one for each shape.",
        rows,
    )
    show("Time over a float32 matmul's where every output is certain, jitted / eager.", certain)
    peaks = {}
    for hardware in ("gfx950", "ideal"):
        case = Case("matmul", "mxfp8", (4096,) * 3, hardware=hardware)
        timing = Arena().race(case, "mxjax", rounds=1)["mxjax"]
        peaks[hardware] = f"{timing.peak:.0f} MiB, {timing.warm / 1000:.1f} s"
    show("The whole process's peak memory, and the time, for MXFP8 at 4096x4096x4096.", [peaks])


def matmul16() -> None:
    arena, rows = Arena(), []
    for hardware, format in progress(WIDE_UNITS, "Timing"):
        cases = [Case("matmul", format, shape, hardware=hardware) for shape in MATMULS]
        theirs = rate(
            cases[0].shape, min(simulated(arena, cases[0]), arena.once(cases[0], "mmasim")[0])
        )
        row, firsts = {"hardware": hardware, "format": format, "MMA-Sim": f"{theirs:.3f}"}, []
        for case in cases:
            times = arena.race(case, "mxjax", "eager")
            jitted, eager = (rate(case.shape, timing.warm) for timing in times.values())
            row[label(case.shape)] = f"{jitted:.1f} / {eager:.1f} ({jitted / theirs:.0f}x)"
            firsts.append(f"{times['mxjax'].first / 1000:.1f}")
        rows.append(row | {"first call": ", ".join(firsts)})
    show(
        "Billions of multiply-adds a second, jitted / eager. In brackets: jitted speed over "
        "MMA-Sim's for the same unit. First calls are in seconds, one for each shape.",
        rows,
    )


def isa() -> None:
    arena, rows = Arena(), []
    for name, work in progress(INSTRUCTIONS, "Timing"):
        op = waves.instruction(name)
        if work == "matmul":
            tensor = Case(work, "mxfp8", (512, 512, 512), hardware=op.target)
            count = math.prod(tensor.shape) // math.prod(op.shape)
        else:
            tensor = Case(work, mx.Format(op.element).name, (1024, 1024))
            count = math.prod(tensor.shape) // op.count // (64 if op.target == "gfx950" else 32)
        theirs = arena.race(tensor, "mxjax")["mxjax"].warm
        many = arena.race(Case("instruction", name, (count,)), "mxjax", "eager")
        one = arena.race(Case("instruction", name, (1,)), "eager")["eager"]
        rows.append(
            {
                "instruction": name,
                "against": work,
                "time over that": " / ".join(f"{t.warm / theirs:.1f}" for t in many.values()),
                "one wave": f"{one.warm:.2f}",
                "first call": f"{one.first:.0f}",
            }
        )
    show(
        "Many waves against the tensor function on as many elements or multiply-adds, jitted / "
        "eager; and milliseconds for an eager call on one wave.",
        rows,
    )


def convert() -> None:
    rows = []
    for format in progress(["nvfp4", "mxfp4", "mxfp8"], "Timing"):
        times = Arena().race(Case("convert", format, ()), "mxjax", "compressed_tensors", rounds=5)
        ours, theirs = times["mxjax"], times["compressed_tensors"]
        rows.append(
            {
                "format": format,
                "mxjax": f"{ours.warm / 1000:.2f}",
                "compressed-tensors": f"{theirs.warm / 1000:.2f}",
                "speed": f"{theirs.warm / ours.warm:.1f}x",
                "peak MiB": f"{ours.peak:.0f} / {theirs.peak:.0f}",
            }
        )
    show("Seconds to convert SmolLM2-135M, compiling anew each time.", rows)


def wide() -> None:
    show(
        "Jitted time over that of negating as many float32 values. Then eager time over jitted; "
        "time and memory for ten times the rows; and milliseconds for one block and a first call.",
        survey.tensors(),
    )
    show("Forward and backward in MXFP8 over float32, jitted / eager.", survey.layers())
    show("Commands and diagnostics.", survey.commands())
    show("mxjax compare, in a process of its own.", survey.comparisons())


def bandwidth() -> None:
    show(
        f"Milliseconds for {label(cards.TENSOR)} values. Bandwidth counts the input and the output "
        "once, and is over that of negating the tensor.",
        list(cards.quantisers()),
    )


def card() -> None:
    show("A dense layer on bfloat16, forward and backward.", list(cards.layers()))
    show("Billions of multiply-adds a second, jitted.", list(cards.units(UNITS)))


def main(parts: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Time the named parts, or all that suit this machine.

    For a CPU: quantize layer step deep matmul matmul16 isa convert wide generate experts monitor.
    For a GPU: bandwidth card generate.
    """
    every: tuple[Callable[[], None], ...] = (
        quantize,
        layer,
        step,
        deep,
        matmul,
        matmul16,
        isa,
        convert,
        wide,
    )
    every += (generate, experts, monitor)  # Last, since later processes inherit their peak memory.
    known = {part.__name__: part for part in (*every, bandwidth, card)}
    if unknown := set(parts or []) - set(known):
        raise typer.BadParameter(f"{min(unknown)!r} is not one of: {', '.join(known)}.")
    # On a GPU, several processes must share its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    libraries = ("jax", "qwix", "torchao", "mmasim", "compressed-tensors")
    print(
        jax.devices()[0].device_kind, *(f"{name} {version(name)}" for name in libraries), sep=", "
    )
    default = every if jax.default_backend() == "cpu" else (bandwidth, card, generate)
    for part in [known[name] for name in parts] if parts else default:
        part()


if __name__ == "__main__":
    typer.run(main)
