"""Which of a module's methods multiply matrices, read from their bytecode without calling them."""

import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_PRODUCTS = {
    jnp: "dot einsum inner matmul matvec tensordot vdot vecdot vecmat",
    jnp.linalg: "matmul multi_dot tensordot vecdot",
    jax.nn: "dot_product_attention",
    lax: "batch_matmul dot dot_general ragged_dot ragged_dot_general conv conv_general_dilated "
    "conv_transpose conv_with_general_padding",
}
_FUNCTIONS = {id(getattr(m, name)) for m, names in _PRODUCTS.items() for name in names.split()}
_METHODS = ("dot", "einsum", "matmul", "tensordot", "ragged_dot")  # Of an array, or a local import.
_LIBRARIES = ("jax.", "numpy.", "mxjax._src.", "flax.nnx.graph", "flax.nnx.transforms.")
_DEPTH = 4
_SELF, _UNKNOWN = object(), object()


class Reading(NamedTuple):
    """What a function does, with the functions that it names.

    Attributes:
        multiplies: Whether it uses `@` or one of JAX's matmuls.
        names: The attributes and globals that it reads; those of `self` start with `"self."` too.
    """

    multiplies: bool
    names: frozenset[str]


@functools.lru_cache(maxsize=4096)
def read(function: types.FunctionType, depth: int = _DEPTH) -> Reading:
    """It does not see a function that comes as an argument."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    known = function.__globals__ | {name: c.cell_contents for name, c in cells if _is_filled(c)}
    multiplies, names = False, set[str]()
    for instruction, x, owner in _loads(function.__code__, known):
        if instruction.opname == "BINARY_OP":
            multiplies |= instruction.argrepr in ("@", "@=")
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"):
            names |= {instruction.argval, *[f"self.{instruction.argval}"] * (owner is _SELF)}
            multiplies |= owner is _UNKNOWN and instruction.argval in _METHODS
        inner = _of_callable(x, depth - 1)
        multiplies, names = multiplies or inner.multiplies, names | inner.names
    return Reading(multiplies, frozenset(names))


def _is_filled(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not _UNKNOWN
    except ValueError:
        return False


def _loads(code: types.CodeType, known: dict[str, Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Each instruction, what it loads if that is known, and what it takes that from."""
    x: Any = None
    for instruction in dis.get_instructions(code):
        operation, name, owner = instruction.opname, instruction.argval, None
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            owner = x
            x = vars(x).get(name) if isinstance(x, types.ModuleType) else None
        elif operation.startswith(("LOAD_FAST", "STORE_FAST_LOAD", "LOAD_DEREF", "LOAD_GLOBAL")):
            name = name[-1] if isinstance(name, tuple) else name
            x = _UNKNOWN if "FAST" in operation else known.get(name, _UNKNOWN)
            x = _SELF if name == "self" else x
        elif isinstance(name, types.CodeType):
            yield from _loads(name, known)
        elif operation != "EXTENDED_ARG":
            x = _UNKNOWN
        yield instruction, x, owner


def _of_callable(x: Any, depth: int = _DEPTH) -> Reading:
    while isinstance(x, functools.partial):
        x = x.func
    if id(x) in _FUNCTIONS:
        return Reading(True, frozenset())
    if callable(x) and not isinstance(x, type):
        x = inspect.unwrap(x)
    if depth and inspect.isfunction(x) and not f"{x.__module__}.".startswith(_LIBRARIES):
        return read(x, depth)
    return Reading(False, frozenset())


def methods(module: Any, cls: type, known: tuple[type, ...]) -> dict[str, Reading]:
    """The methods of `module`, a `cls`, but for those that the `known` classes have."""
    found: dict[str, Reading] = {}
    for base in reversed(cls.__mro__):
        if not any(issubclass(other, base) for other in known):
            for name, x in vars(base).items():
                if inspect.isfunction(x) and (name == "__call__" or not name.startswith("__")):
                    own = _of_callable(x)
                    extends = name in found and "super" in own.names
                    found[name] = _both(found[name], own) if extends else own
    for name, reading in found.items():  # It may call a function that the module holds.
        held = (
            x
            for key, x in getattr(module, "__dict__", {}).items()
            if f"self.{key}" in reading.names
        )
        found[name] = functools.reduce(_both, map(_of_callable, held), reading)
    return found


def _both(first: Reading, second: Reading) -> Reading:
    return Reading(first.multiplies or second.multiplies, first.names | second.names)
