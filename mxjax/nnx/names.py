"""The names that checkpoints give to a model's variables."""

import collections
import hashlib
import re
from collections.abc import Container
from typing import Any, NamedTuple

from flax import nnx

from mxjax._src.training.hadamard import Hadamard
from mxjax._src.training.recipe import Matmul
from mxjax.nnx.hooks import hook_of, modules
from mxjax.nnx.paths import walk

BASIS = re.compile(r"_hadamard\d+(_unsigned|_signs[0-9a-f]+)?$")
# What PyTorch calls `weight`. If a module has several of these, the first gets that name.
_WEIGHTS = ("weight", "kernel", "embedding", "scale")


class Place(NamedTuple):
    """A variable at one of its paths. `forward` is the matmul of a recipe that quantises it."""

    name: str
    variable: Any
    layer: Any
    transposed: bool
    forward: Matmul | None

    @property
    def transform(self) -> Hadamard | None:
        """The basis of its packed form."""
        return None if self.forward is None else self.forward.transform

    def packed_names(self) -> list[str]:
        """The name of its packed form, which states any basis; then that name without the signs."""
        if (transform := self.transform) is None:
            return [self.name]
        short, signs = f"{self.name}_hadamard{transform.size}", transform.signs
        if signs is None or set(signs) == {1}:
            return [f"{short}_unsigned", short]
        digest = hashlib.sha256(bytes(sign == -1 for sign in signs)).hexdigest()
        return [f"{short}_signs{digest[:16]}", short]


def places(
    model: nnx.Module, prefix: str, stored: Container[str] | None = None
) -> list[list[Place]]:
    """For each variable that holds anything and is no random stream, all of its places.

    Checkpoints of mxjax 0.1 give `weight` to a module's own variable rather than to one that it
    shares. The names that are `stored` tell whether to read them so.
    """
    modules(model)  # Refuses anything but a module.
    found = [
        (path, holder, x)
        for path, holder, x in walk(model)
        if isinstance(x, nnx.Variable)
        and not isinstance(x, nnx.RngState)
        and x.get_value() is not None
    ]

    def is_kernel(path: tuple[str, ...], holder: Any, x: Any) -> bool:
        return path[-1] == "kernel" and vars(holder).get("kernel") is x

    def is_weight(path: tuple[str, ...], holder: Any, x: Any) -> bool:
        if path[-1] == "kernel":
            return is_kernel(path, holder, x) and isinstance(holder, nnx.Linear)
        return path[-1] == "weight" or path[-1] in _WEIGHTS and isinstance(x, nnx.Param)

    first = {id(x): path for path, _, x in reversed(found)}
    claims: dict[tuple[str, ...], dict[str, bool]] = collections.defaultdict(dict)
    for path, holder, x in found:
        if is_weight(path, holder, x):
            claims[path[:-1]][path[-1]] = first[id(x)] == path
    winners = {parent: min(keys, key=_WEIGHTS.index) for parent, keys in claims.items()}
    for parent, keys in claims.items():
        own = [key for key, is_first in keys.items() if is_first]
        displaced = len(own) == 1 and own[0] != winners[parent]
        if displaced and stored and prefix + ".".join((*parent, *own)) not in stored:
            found = [entry for entry in found if entry[0] != (*parent, winners[parent])]
            winners[parent] = own[0]
    by_variable, names = collections.defaultdict(list), set()
    for path, holder, x in found:
        renamed = path[-1] == winners.get(path[:-1])
        name = prefix + ".".join((*path[:-1], "weight" if renamed else path[-1]))
        if name in names:
            raise same_name(name)
        names.add(name)
        kernel = is_kernel(path, holder, x)
        hook = hook_of(holder) if kernel else None
        forward = hook.recipe.forward if hook and hook.recipe.forward.rhs else None
        by_variable[id(x)].append(Place(name, x, holder, kernel and renamed, forward))
    return list(by_variable.values())


def same_name(name: str) -> ValueError:
    """The error for two tensors that would get one name."""
    return ValueError(f"Two variables would both be named {name!r}. Rename one in the model.")
