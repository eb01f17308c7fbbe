"""Writes the reference, `docs/api/*.md`, from the docstrings: `python docs/write_api.py`.

Annotations are copied from the source, so that the pages do not depend on the version of JAX.
"""

import ast
import collections
import functools
import importlib
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import flax

from mxjax import hardware, isa
from mxjax._src.quantize.rules.rule import ScaleRule

FOLDER = Path(__file__).with_name("api")
TOPICS = "recipes stages hardware nnx linen checkpoint models ptq analysis plot testing probe isa"
ISA_PARTS = "narrow widen matrix gfx1250 seeds shuffles"
# The modules on each page.
PAGES = {"mxjax": ["mxjax"]} | {name: [f"mxjax.{name}"] for name in TOPICS.split()}
PAGES["isa"] += [f"mxjax.isa.{name}" for name in ISA_PARTS.split()]

FLAX_NOTE = f"The layers' inherited arguments are those of Flax {flax.__version__}."
SECTION = re.compile(r"^([A-Z][a-z]+):\n((?:    .*\n|\n)*)", re.M)
PROPERTY = property | functools.cached_property
WIDTH = 100


def public(module: ModuleType) -> dict[str, Any]:
    """What `__all__` lists, or else the module's own functions, in alphabetical order."""
    functions = {name: x for name, x in vars(module).items() if is_function(x) and name[0] != "_"}
    own = [name for name, x in functions.items() if inspect.getmodule(x) is module]
    names = getattr(module, "__all__", own)
    found = {name: getattr(module, name) for name in sorted(names, key=str.lower)}
    return {name: x for name, x in found.items() if not inspect.ismodule(x)}


def is_function(x: Any) -> bool:
    return not inspect.isclass(x) and inspect.isfunction(inspect.unwrap(x))


def members(cls: Any) -> dict[str, Any]:
    """The public methods and properties that a class's own source defines."""
    if issubclass(cls, ScaleRule):  # Only the library calls a rule's steps.
        return {}
    names = [node.name for node in source(cls).body if isinstance(node, ast.FunctionDef)]
    shown = (name for name in names if not name.startswith(("_", "tree_")) or name == "__call__")
    return {name: getattr(vars(cls)[name], "__func__", vars(cls)[name]) for name in shown}


@functools.cache
def source(x: Any) -> Any:
    """The syntax tree of a function or a class."""
    x = inspect.unwrap(x)
    node = _parsed(inspect.getmodule(x))
    for name in x.__qualname__.split("."):
        node = [part for part in node.body if getattr(part, "name", None) == name][-1]
    return node


@functools.cache
def _parsed(module: ModuleType) -> Any:
    return ast.parse(inspect.getsource(module))


def _annotations(x: Any) -> dict[str, str]:
    """Those of a function's arguments, or of a class's fields and its `__init__`, as written."""
    if inspect.isclass(x):
        ours = [source(base) for base in x.__mro__[::-1] if base.__module__.startswith("mxjax")]
        parts = [part for node in ours for part in node.body]
    else:
        parts = [source(x)]
    found = {}
    for part in parts:
        if isinstance(part, ast.AnnAssign):
            found[ast.unparse(part.target)] = part.annotation
        elif isinstance(part, ast.FunctionDef) and (part.name == "__init__" or is_function(x)):
            arguments = [node for node in ast.walk(part.args) if isinstance(node, ast.arg)]
            found |= {node.arg: node.annotation for node in arguments if node.annotation}
            found |= {"return": part.returns} if part.returns and is_function(x) else {}
    return {name: _annotation(node) for name, node in found.items()}


def _annotation(node: ast.expr) -> str:
    text = str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)
    return re.sub(r".*InitVar\[(.*)\]", r"\1", text)


def _default(value: Any) -> str:
    if inspect.isclass(value):
        return value.__name__
    return "..." if len(text := repr(value)) > 30 or "<" in text else text


def _signature(name: str, x: Any) -> str:
    annotations, arguments = _annotations(x), list[str]()
    for key, p in inspect.signature(x.__init__ if inspect.isclass(x) else x).parameters.items():
        if p.kind is p.KEYWORD_ONLY and not any(text.startswith("*") for text in arguments):
            arguments.append("*")
        text = "*" * (p.kind is p.VAR_POSITIONAL) + "**" * (p.kind is p.VAR_KEYWORD) + key
        if key in annotations:
            text += f": {annotations[key]}"
        if p.default is not p.empty:
            text += (" = " if key in annotations else "=") + _default(p.default)
        if key not in ("self", "cls"):
            arguments.append(text)
    result = f" -> {annotations['return']}" if "return" in annotations else ""
    if len(text := f"{name}({', '.join(arguments)}){result}") > WIDTH:
        text = "\n".join([f"{name}(", *(f"    {x}," for x in arguments), f"){result}"])
    return f"```text\n{text}\n```"


def markdown(docstring: str) -> str:
    """A docstring in Google's style as Markdown."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Examples":
            return f"```pycon\n{body}\n```\n\n"
        if title in ("Returns", "Yields"):
            return f"**{title}:** {body}\n\n"
        items = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.M)
        return f"**{title}:**\n\n{items}\n\n"

    return SECTION.sub(section, inspect.cleandoc(docstring) + "\n").strip()


def _entry(name: str, x: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if is_function(x) or is_function(x.__init__) and not issubclass(x, isa.Instruction):
        yield _signature(name, x)
    yield markdown(x.__doc__ or "")
    if inspect.isclass(x):
        parts = members(x)
        if properties := [key for key, part in parts.items() if isinstance(part, PROPERTY)]:
            yield "**Properties:**"
            yield "\n".join(f"- `{key}`: {_line(parts.pop(key).__doc__)}" for key in properties)
        for key, method in parts.items():
            yield from _entry(f"{name}.{key}", method, level + 1)


def _line(docstring: str | None) -> str:
    return " ".join((docstring or "").split())


def _values(module: ModuleType, values: Mapping[str, Any]) -> str:
    """A table of what is neither a function nor a class, with any string that follows it."""
    notes = {
        ast.unparse(node.targets[0]): _line(ast.literal_eval(note.value))
        for node, note in itertools.pairwise(_parsed(module).body)
        if isinstance(node, ast.Assign) and isinstance(note, ast.Expr)
    }
    for name, x in values.items():
        if isinstance(x, hardware.Model):
            notes[name] = f"A `Model`. Evidence: {x.evidence}"
        elif isinstance(x, Mapping):
            notes[name] = "By name: " + ", ".join(f"`{key}`" for key in x)
    return "\n".join(
        ["| Name | Value |", "|---|---|", *(f"| `{k}` | {notes[k]} |" for k in values)]
    )


def _instructions() -> Iterator[str]:
    families = collections.defaultdict(list)
    for op in isa.INSTRUCTIONS:
        families[op.target, type(op).__name__, op.basis].append(f"`{op.name}`")
    rows = [
        f"| {target} | {', '.join(names)} | [`{kind}`](#{kind.lower()}) | "
        f"**{basis.evidence}**. {basis.source} | {basis.unknown} |"
        for (target, kind, basis), names in families.items()
    ]
    yield "## Every instruction"
    yield "These are in `mxjax.isa.gfx950` and `mxjax.isa.gfx1250`."
    heading = "| Chip | Instructions | Called as | Evidence | Unknown |\n|---|---|---|---|---|"
    yield "\n".join([heading, *rows])


def _module(module: ModuleType, level: int) -> Iterator[str]:
    found = public(module)
    entries = {name: x for name, x in found.items() if inspect.isclass(x) or is_function(x)}
    yield f"{'#' * level} `{module.__name__}`"
    yield markdown(module.__doc__ or "")
    if level == 1:
        yield " · ".join(f"[`{name}`](#{name.lower()})" for name in entries)
    if values := {name: x for name, x in found.items() if name not in entries}:
        yield _values(module, values)
    for name, x in entries.items():
        yield from _entry(name, x, level + 1)


def page(name: str) -> str:
    """The text of one of `PAGES`."""
    first, *others = map(importlib.import_module, PAGES[name])
    parts = ["<!-- Written by docs/write_api.py. Edit the docstrings, and run that. -->"]
    parts += [*_module(first, 1), *(part for module in others for part in _module(module, 2))]
    parts += {"isa": _instructions(), "linen": [FLAX_NOTE]}.get(name, [])
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in PAGES:
        (FOLDER / f"{name}.md").write_text(page(name), encoding="utf-8")
