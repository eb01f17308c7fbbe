"""Finds the modules that multiply in their own code, and the parameters that they may multiply."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from flax import nnx

from mxjax._src.training.patterns import Patterns, as_patterns, matches
from mxjax.nnx.code import Reading, methods
from mxjax.nnx.hooks import KINDS, Controls, is_packed, kind_of, modules, stack_shape
from mxjax.nnx.paths import children, joined
from mxjax.nnx.reaching import reach_of
from mxjax.nnx.subclassing import own_class


class Survey:
    """What a model's modules do beside their hooks.

    Attributes:
        modules: Each by its path.
        code: For each, what its own methods do.
        matrices: The path of the holder of each parameter that has two axes or more.
    """

    def __init__(self, model: nnx.Module) -> None:
        everything = dict(modules(model))
        self.modules = {p: m for p, m in everything.items() if not isinstance(m, Controls)}
        self.code = {path: _methods(module) for path, module in self.modules.items()}
        self.matrices = {
            joined(path, *keys): path
            for path, module in self.modules.items()
            for stack in [self.stack(path)]
            for keys, x in children(module).items()
            if isinstance(x, nnx.Param) or is_packed(x)
            if getattr(x.get_raw_value(), "ndim", 0) > 1 + len(stack)
        }

    def multiplies(self, path: str) -> bool:
        """Whether a module has a matmul in its own code."""
        return any(reading.multiplies for reading in self.code[path].values())

    def lineage(self, path: str) -> list[str]:
        """A module and those that hold it, from the innermost."""
        names = path.split(".")
        paths = (".".join(names[:i]) for i in range(len(names), -1, -1))
        return [path for path in dict.fromkeys(paths) if path in self.modules]

    def users(self, parameter: str) -> dict[str, list[str]]:
        """The methods of each module that may multiply by a parameter."""
        holder = self.matrices[parameter]
        name = next(n for n in reversed(parameter.split(".")) if not n.isdecimal())
        found = {
            path: [
                method
                for method, reading in self.code[path].items()
                if reading.multiplies or method == "__call__"
                if name in reading.names or path == holder and not kind_of(self.modules[path])
            ]
            for path in self.lineage(holder)
        }
        return {path: names for path, names in found.items() if names}

    def chosen(self, include: Patterns, hooks: Collection[str]) -> list[str]:
        """The parameters that patterns ask for, or that were included before."""
        usable = [
            path
            for path, holder in self.matrices.items()
            if (users := self.users(path))
            and (holder not in hooks or any(map(self.multiplies, users)))
        ]
        found = {
            joined(path, name)
            for path, module in self.modules.items()
            for name, _ in getattr(reach_of(module), "weights", ())
        }
        for pattern in as_patterns(include):
            covered = [path for path in usable if matches(pattern, path)]
            if not covered and not any(matches(pattern, path) for path in hooks):
                raise ValueError(
                    f"include={pattern!r} matches no matrix that a module's code uses. Those of "
                    f"this model look like: {', '.join(map(repr, usable[:8])) or 'it has none'}."
                )
            found.update(covered)
        return [path for path in self.matrices if path in found]

    def stack(self, path: str) -> tuple[int, ...]:
        """The leading axes that a module shares with all layers of the nearest part with any."""
        stack = next((self._stacks[p] for p in self.lineage(path) if p in self._stacks), ())
        if stack and path not in self._stacks or path == "":
            for _, variable in nnx.to_flat_state(nnx.state(self.modules[path], nnx.Param)):
                stack = _common(stack, getattr(variable.get_raw_value(), "shape", ())[:-1])
        return stack

    @functools.cached_property
    def _stacks(self) -> Mapping[str, tuple[int, ...]]:
        found: dict[str, tuple[int, ...]] = {}
        for path, module in self.modules.items():
            if kind_of(module):
                outers = self.lineage(path)
                for outer in outers[:1] if self._is_multiplied_whole(outers) else outers:
                    found[outer] = _common(own := stack_shape(module), found.get(outer, own))
        return found

    def _is_multiplied_whole(self, lineage: list[str]) -> bool:
        """Whether a module around a layer takes its kernel, as one does that of stacked experts."""
        names = {"kernel", lineage[0].rpartition(".")[2]}
        readings = (reading for outer in lineage[1:] for reading in self.code[outer].values())
        return any(reading.multiplies and names <= reading.names for reading in readings)


def _common(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    return first[: next((i for i, n in enumerate(first) if second[i : i + 1] != (n,)), None)]


def _methods(module: Any) -> dict[str, Reading]:
    known = tuple(cls for cls in (*KINDS, nnx.MultiHeadAttention) if isinstance(module, cls))
    return methods(module, own_class(module), known or (nnx.Module,))
