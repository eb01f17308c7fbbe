"""`mxjax instructions`: what `mxjax.isa` has, how it is called, and how far to trust it."""

import collections
import fnmatch
import inspect
import re
import shutil
import textwrap
from typing import Annotated

import typer

from mxjax.cli.output import fail
from mxjax.isa import INSTRUCTIONS, Instruction

# A line break within a docstring's paragraph, or within one of its arguments.
CONTINUATION = re.compile(r"(?<=\S)\n(?=\S)|\n {8}")


def instructions(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            help="Show only those whose chip, name or evidence has each of these words or globs, "
            "such as: gfx950 fp4 sr"
        ),
    ] = None,
) -> None:
    """List instructions, with their signatures and evidence.

    With words, it says what the evidence is and what is still unknown. If all that match are
    called alike, it explains their arguments too.
    """
    families = collections.defaultdict(list)
    for op in INSTRUCTIONS:
        if all(_matches(op, word) for word in words or []):
            families[op.target, op.basis, type(op)].append(op)
    if not families:
        fail(f"No instruction matches {' '.join(words or [])!r}. Give fewer words, or none.")
    sections = [_describe(family, explained=bool(words)) for family in families.values()]
    if not words:
        sections.append("For the evidence and the arguments, add words, such as: gfx950 sr fp4")
    elif len(calls := {kind.__call__ for _, _, kind in families}) == 1:
        sections.append(CONTINUATION.sub(" ", inspect.getdoc(*calls) or ""))
    print("\n\n".join(map(_wrapped, sections)))


def _matches(op: Instruction, word: str) -> bool:
    """The name may be spelt as in assembly, in capitals or after `v_`."""
    names = f"{op.target}.{op.name}", f"v_{op.name}", op.evidence
    return any(fnmatch.fnmatchcase(name, f"*{word.lower()}*") for name in names)


def _describe(family: list[Instruction], explained: bool) -> str:
    op, *others = family
    parameters = inspect.signature(op.__call__).parameters.values()  # type: ignore[operator]
    signature = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
    lines = [f"{op.target} ({op.evidence}): {op.name}{signature}"]
    if others:
        lines.append(f"  Likewise: {', '.join(other.name for other in others)}")
    if explained:
        lines += [f"  Evidence: {op.basis.source}", f"  Unknown: {op.basis.unknown}"]
    return "\n".join(lines)


def _wrapped(text: str) -> str:
    """Each line broken to fit the terminal, and continued under an indent."""
    width = min(shutil.get_terminal_size().columns, 100)

    def wrap(line: str) -> str:
        indent = " " * (len(line) - len(line.lstrip()) + 4)
        return textwrap.fill(line, width, subsequent_indent=indent, break_long_words=False)

    return "\n".join(map(wrap, text.splitlines()))
