"""Tells a callback which module holds a layer, in every copy that Flax or JAX makes of it.

A layer cannot refer to its parent or its siblings: Flax would take the reference for state, and a
static one would outlive the trace that it belongs to. A parent's class, though, goes with every
copy. So the parent gets a subclass whose descriptors see its attributes being set and read.
"""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import jax

Callback = Callable[[Any], None]


@dataclasses.dataclass(frozen=True)
class _Attribute:
    """An ordinary attribute, but for its callback."""

    name: str
    callback: Callback

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        if self.name not in vars(module):
            raise AttributeError(f"{type(module).__name__!r} has no attribute {self.name!r}")
        self.callback(module)
        return vars(module)[self.name]

    def __set__(self, module: Any, value: Any) -> None:
        vars(module)[self.name] = value
        self.callback(module)

    def __delete__(self, module: Any) -> None:
        del vars(module)[self.name]


@functools.cache
def _subclass(base: Any, names: tuple[str, ...], callback: Callback, pytree: bool) -> type:
    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        return _empty, (base, names, callback, pytree), module.__getstate__()

    def restore(module: Any, state: Any) -> None:
        base.__setstate__(module, state)
        callback(module)

    members = {name: _Attribute(name, callback) for name in names} | {
        **{name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")},
        "__reduce_ex__": reduce,
        "__setstate__": restore,
        "_mxjax_unwatched": base,
    }
    return types.new_class(base.__name__, (base,), {"pytree": pytree}, lambda n: n.update(members))


def _empty(*key: Any) -> Any:
    return object.__new__(_subclass(*key))


def watch(module: Any, names: tuple[str, ...], callback: Callback) -> None:
    """From now on, calls `callback` with the module or its copy when these attributes are used.

    With no names, the module has its own class again. The callback must be hashable.
    """
    cls = base = vars(type(module)).get("_mxjax_unwatched", type(module))
    if names:
        cls = _subclass(base, names, callback, not jax.tree_util.all_leaves([module]))
    if cls is not type(module):
        object.__setattr__(module, "__class__", cls)
    if names:
        callback(module)
