"""`mxjax layout`: where a wave holds an instruction's operands."""

from typing import Annotated

import typer

from mxjax._src.choices import check_choice
from mxjax.cli.output import print_table, reporting_errors
from mxjax.isa import INSTRUCTIONS, Instruction, Layout
from mxjax.isa.matrix import MatrixInstruction
from mxjax.isa.widen import CrossLaneWiden, scale_selectors, scale_sources

WAVE_WIDE = {
    op.name: op for op in INSTRUCTIONS if isinstance(op, MatrixInstruction | CrossLaneWiden)
}


def layout(
    instruction: Annotated[str, typer.Argument(help="Such as mfma_scale_f32_16x16x128_f8f6f4.")],
    a_format: Annotated[str | None, typer.Option(help="Such as e2m1, fp4 or 4.")] = None,
    b_format: Annotated[str | None, typer.Option(help="Likewise for B.")] = None,
    a_sel: Annotated[int, typer.Option(help="The byte or half-wave with A's scales.")] = 0,
    b_sel: Annotated[int, typer.Option(help="Likewise for B.")] = 0,
    find: Annotated[
        tuple[str, int, int] | None, typer.Option(help="Locate one entry only, such as: a 5 70.")
    ] = None,
    scale_sel: Annotated[
        int | None, typer.Option(help="For cvt_scale_pk*: show every lane under this selector.")
    ] = None,
) -> None:
    """Show which lane holds each entry or scale."""
    name = instruction.lower().removeprefix("v_")
    a, b = (int(text) if text and text.isdecimal() else text for text in (a_format, b_format))
    with reporting_errors():
        check_choice("instruction that works across lanes:", name, WAVE_WIDE)
        if isinstance(op := WAVE_WIDE[name], CrossLaneWiden):
            if a_format or b_format or a_sel or b_sel or find:
                raise ValueError(f"{name} is a conversion. Its only option is --scale-sel.")
            return _show_scales(op, scale_sel)
        if scale_sel is not None:
            raise ValueError(f"{name} has no scale_sel. Use --a-sel and --b-sel.")
        layouts = op.layouts(a, b, a_sel, b_sel)
        location = find and layouts.locate(find[0].lower(), *find[1:])
    _introduce(op)
    if find:
        print(f"{find[0]}[{find[1]}, {find[2]}]: {location}")
        return
    shown = [operand for operand in layouts if "scale" in name or "scale" not in operand.name]
    print("A lane's entries are listed from the lowest bits of its first register up.")
    rows = [{"lane": i} | {x.name: _entries(x, i) for x in shown} for i in range(op.wave)]
    print_table(rows, {"lane": ("lane", "d")} | {x.name: (_heading(x), "") for x in shown})


def _introduce(op: Instruction) -> None:
    print(f"{op.target} {op.name} ({op.evidence}). {op.basis.source}")


def _show_scales(op: CrossLaneWiden, scale_sel: int | None) -> None:
    """Where each lane finds its scale under one selector, or each half of a wave under all."""
    rows: list[dict[str, object]] = []
    for sel in scale_selectors(op.element.bits) if scale_sel is None else [scale_sel]:
        lanes, bytes_ = scale_sources(op.element.bits, sel, op)
        if scale_sel is None:
            halves = {"byte for lanes 0-15": bytes_[0], "byte for lanes 16-31": bytes_[16]}
            rows.append({"scale_sel": sel, "from lanes": f"{lanes[0]}-{lanes[15]}"} | halves)
        else:
            rows += [
                {"lane": i, "scale from lane": lane, "byte": bytes_[i]}
                for i, lane in enumerate(lanes)
            ]
    _introduce(op)
    print(f"A lane's {op.count} elements share one scale. Lanes L and L + 16 read the same lane.")
    print_table(rows, {name: (name, "") for name in rows[0]})
    print(f"Unknown: {op.basis.unknown}")


def _heading(operand: Layout) -> str:
    start = f", from byte {operand.first_slot}" if operand.first_slot else ""
    return f"{operand.name}: {operand.slots} x {operand.bits} bits{start}"


def _entries(operand: Layout, lane: int) -> str:
    def index(run: range) -> str:
        return f"{run.start}:{run.stop}" if len(run) > 1 else f"{run.start}"

    return " ".join(f"[{index(rows)}, {index(columns)}]" for rows, columns in operand.runs(lane))
