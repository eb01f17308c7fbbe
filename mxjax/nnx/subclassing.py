"""Changes how a module behaves, in every copy that Flax or JAX makes of it.

A layer cannot refer to its parent or its siblings: Flax would take the reference for state, and a
static one would outlive the trace that it belongs to. A class, though, goes with every copy. So a
module gets a subclass, whose descriptors see attributes being used and whose methods wrap its own.
"""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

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


class _Changes(NamedTuple):
    base: Any
    attributes: tuple[str, ...] = ()
    callback: Any = None
    methods: tuple[str, ...] = ()
    wrapper: Any = None


@functools.cache
def _subclass(changes: _Changes, pytree: bool) -> type:
    base = changes.base

    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        return _empty, (changes, pytree), module.__getstate__()

    def restore(module: Any, state: Any) -> None:
        base.__setstate__(module, state)
        if changes.attributes:
            changes.callback(module)

    def wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(method)(lambda *a, **k: changes.wrapper(method, *a, **k))

    members = {
        **{name: _Attribute(name, changes.callback) for name in changes.attributes},
        **{name: wrapped(getattr(base, name)) for name in changes.methods},
        **{name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")},
        "__reduce_ex__": reduce,
        "__setstate__": restore,
        "_mxjax_changes": changes,
    }
    return types.new_class(base.__name__, (base,), {"pytree": pytree}, lambda n: n.update(members))


def _empty(*key: Any) -> Any:
    return object.__new__(_subclass(*key))


def _changes(module: Any) -> _Changes:
    return vars(type(module)).get("_mxjax_changes") or _Changes(type(module))


def own_class(module: Any) -> type:
    """The class that a module was built as."""
    return _changes(module).base


def _change(module: Any, **fields: Any) -> None:
    changes = _changes(module)._replace(**fields)
    cls = changes.base
    if changes.attributes or changes.methods:
        cls = _subclass(changes, not jax.tree_util.all_leaves([module]))
    if cls is not type(module):
        object.__setattr__(module, "__class__", cls)


def watch(module: Any, names: tuple[str, ...], callback: Callback) -> None:
    """From now on, calls a hashable `callback` with the module when these attributes are used."""
    _change(module, attributes=names, callback=callback if names else None)
    if names:
        callback(module)


def wrap(module: Any, names: tuple[str, ...], wrapper: Callable[..., Any]) -> None:
    """From now on, these methods call `wrapper(method, module, *args, **kwargs)`."""
    _change(module, methods=names, wrapper=wrapper if names else None)
