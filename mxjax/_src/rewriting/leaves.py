"""The arrays that a traced call takes or closes over, with their names and their structure."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax._src.quantize import plugins
from mxjax._src.rewriting.graph import Graph

Origin = Literal["argument", "model", "closure", "constant"]
Weights = int | str | Sequence[int | str] | None


class Leaf(NamedTuple):
    """One array.

    Attributes:
        origin: Whether it is in an argument, in the `"model"` that is called, in a structure that
            the function closes over, or a bare `"constant"`.
        root: The name of that argument or structure.
        path: Where it is in it.
        plain: Whether only tuples, lists and dicts lie between them.
    """

    origin: Origin
    root: str
    path: tuple[str, ...]
    plain: bool
    shape: tuple[int, ...]
    dtype: Any

    @property
    def floats(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def minor(self) -> bool:
        """Whether it is a number, a mask or a key, which may act on weights or on inputs."""
        numbers = self.floats or jnp.issubdtype(self.dtype, jnp.integer)
        return not (numbers and self.shape) or (self.shape, self.dtype) == ((2,), np.uint32)

    @property
    def name(self) -> str:
        return ".".join(self.path) or self.root


def is_array(x: Any) -> bool:
    """NumPy's arrays are traced too, or NumPy would multiply them."""
    return isinstance(x, Array | np.ndarray | jax.ShapeDtypeStruct)


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first positional arguments, or their indices if they have none."""
    parameters = plugins.parameters(function).values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [named[i] if i < len(named) else str(i) for i in range(count)]


def chosen_arguments(weights: Weights, positional: list[str], keywords: list[str]) -> set[str]:
    """The names of the arguments that `weights` stands for."""
    given: Any = [weights] if isinstance(weights, int | str) else weights
    known: dict[Any, str] = {name: name for name in positional + keywords}
    known |= dict(enumerate(positional)) | dict(enumerate(positional, -len(positional)))
    if unknown := [x for x in given if isinstance(x, bool) or x not in known]:
        raise ValueError(
            f"weights={unknown[0]!r} is no argument of this call. Give the positions or the names "
            f"of some of {positional + keywords}."
        )
    return {known[x] for x in given}


def find_leaves(
    graph: Graph, function: Callable[..., Any], arguments: dict[str, Any]
) -> dict[int, Leaf]:
    """The leaf at each value that is one. The graph takes the arrays of `arguments` in order."""
    given = (leaf for name, x in arguments.items() for _, leaf in _within("argument", name, x))
    found = dict(zip(graph.arguments, given, strict=True))
    if not graph.constants:
        return found
    held = {id(x): leaf for x, leaf in reversed(list(_held(function)))}
    numbers: dict[int, int] = {}
    for value, x in graph.constants.items():
        source = x if id(x) in held else getattr(x, "base", x)  # JAX takes a view of NumPy's.
        name = f"constant_{numbers.setdefault(id(source), len(numbers))}"
        found[value] = held.get(id(source), Leaf("constant", name, (), True, np.shape(x), x.dtype))
    return found


def _within(origin: Origin, root: str, tree: Any) -> Iterator[tuple[Any, Leaf]]:
    plain = type(tree) in (tuple, list, dict)
    for keys, x in jax.tree.leaves_with_path(tree):
        path = tuple(jax.tree_util.keystr(keys, simple=True, separator=".").split(".")) * bool(keys)
        if keys[-1:] == (jax.tree_util.GetAttrKey("value"),):  # That of a Flax variable.
            path = path[:-1]
        if is_array(x):
            own = "constant" if origin == "closure" and not keys else origin
            yield x, Leaf(own, root, path, plain, x.shape, x.dtype)
        elif (
            origin != "argument"
            and (keras := sys.modules.get("keras"))
            and isinstance(x, keras.Layer)
        ):
            for variable in x.variables:
                value, names = variable.value, (*path, *variable.path.split("/"))
                yield value, Leaf(origin, root, names, False, value.shape, value.dtype)


def _held(function: Any, origin: Origin = "model", depth: int = 3) -> Iterator[tuple[Any, Leaf]]:
    """The arrays in a callable, and in what it or the functions that it names close over."""
    named: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        names = argument_names(function.func, len(function.args))
        named = dict(zip(names, function.args, strict=True)) | function.keywords
        yield from _held(function.func, origin, depth)
    elif not inspect.isfunction(function):
        yield from _within(origin, "model", getattr(function, "__self__", function))
    elif not function.__globals__.get("__name__", "").startswith("jax."):
        variables = inspect.getclosurevars(function)
        named = {**variables.globals, **variables.nonlocals}
    if not isinstance(function, type) and hasattr(function, "__wrapped__"):
        yield from _held(function.__wrapped__, origin, depth)
    for name, x in named.items():
        if isinstance(x, types.FunctionType | functools.partial | jax.stages.Wrapped):
            yield from _held(x, "closure", depth - 1) if depth else ()
        else:
            with contextlib.suppress(ValueError):  # A dict whose keys have no order is no pytree.
                yield from _within("closure", name, x.__self__ if inspect.ismethod(x) else x)
