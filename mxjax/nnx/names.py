"""The names that checkpoints give to a model's variables."""

import collections
import functools
import hashlib
import itertools
import math
import re
from collections.abc import Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mxjax._src.training.custom import apply_transform
from mxjax._src.training.hadamard import Hadamard
from mxjax._src.training.recipe import Matmul
from mxjax.nnx.freezing import arrangement_of
from mxjax.nnx.hooks import PerLayer, hook_of, modules
from mxjax.nnx.paths import walk
from mxjax.nnx.reaching import Included, included

BASIS = re.compile(r"(_hadamard\d+(_unsigned|_signs[0-9a-f]+)?|_basis[0-9a-f]{16})$")
# What PyTorch calls `weight`. If a module has several of these, the first gets that name.
_WEIGHTS = ("weight", "kernel", "embedding", "scale")


class Place(NamedTuple):
    """A variable at one of its paths.

    Attributes:
        forward: The matmul of a recipe that quantises it.
        own: If that matmul is in a module's own code.
    """

    name: str
    variable: Any
    layer: Any
    transposed: bool
    forward: Matmul | None
    own: Included | None

    @property
    def transform(self) -> Any:
        """The basis of its packed form."""
        return None if self.forward is None else self.forward.transform

    def packed_names(self) -> list[str]:
        """The name of its packed form, which states any basis; then others that it loads from."""
        if (transform := self.transform) is None:
            return [self.name]
        if type(transform) is not Hadamard:
            digests = _digests(transform, arrangement_of(self.layer).matrices[:-1])
            return [f"{self.name}_basis{digest}" for digest in digests]
        short, signs = f"{self.name}_hadamard{transform.size}", transform.signs
        if signs is None or set(signs) == {1}:
            return [f"{short}_unsigned", short]
        digest = hashlib.sha256(bytes(sign == -1 for sign in signs)).hexdigest()
        return [f"{short}_signs{digest[:16]}", short]


@functools.lru_cache(maxsize=256)
def _digests(transform: Any, shape: tuple[int, ...]) -> tuple[str, ...]:
    """What a user's transform does to fixed columns of `shape`, as four rounded numbers.

    They are the result's size and three projections of it. Another machine's arithmetic may tip a
    rounding the other way, so after the nearest digest come all of those around it.
    """

    def fixed(label: bytes, *shape: int) -> np.ndarray:
        stream = hashlib.shake_128(label).digest(math.prod(shape))
        return (np.frombuffer(stream, np.uint8).reshape(shape) - 127.5) / 64

    with jax.ensure_compile_time_eval(), jax.default_matmul_precision("highest"):
        probe = jnp.asarray(fixed(b"probe", *shape, 4), jnp.float32)
        key = jax.random.key(0) if transform.stochastic else None
        result = np.asarray(apply_transform(transform, probe, -2, key), float).ravel()
    if not 0 < (size := np.linalg.norm(result)) < np.inf:
        raise ValueError(f"The transform {transform!r} must give finite values, not all zero.")
    numbers = 1024 * np.array([np.log2(size), *fixed(b"views", 3, result.size) @ result / size])
    around = itertools.product(*((math.floor(n), math.floor(n) + 1) for n in numbers))
    nearest = sorted(around, key=lambda rounded: np.abs(numbers - rounded).sum())
    return tuple("".join(f"{n % 2**16:04x}" for n in rounded) for rounded in nearest)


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
        and not isinstance(x, nnx.RngState | PerLayer)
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
        firsts = [key for key, is_first in keys.items() if is_first]
        displaced = len(firsts) == 1 and firsts[0] != winners[parent]
        if displaced and stored and prefix + ".".join((*parent, *firsts)) not in stored:
            found = [entry for entry in found if entry[0] != (*parent, winners[parent])]
            winners[parent] = firsts[0]
    by_variable, names = collections.defaultdict(list), set()
    parameters = {id(parameter.variable): parameter for parameter in included(model)}
    for path, holder, x in found:
        renamed = path[-1] == winners.get(path[:-1])
        name = prefix + ".".join((*path[:-1], "weight" if renamed else path[-1]))
        if name in names:
            raise same_name(name)
        names.add(name)
        kernel = is_kernel(path, holder, x)
        hook = hook_of(holder) if kernel else None
        own = None if hook else parameters.get(id(x))
        source = hook or own
        forward = source.recipe.forward if source and source.recipe.forward.rhs else None
        if own and forward and type(forward.transform) not in (Hadamard, type(None)):
            forward = None
        by_variable[id(x)].append(Place(name, x, holder, kernel and renamed, forward, own))
    return list(by_variable.values())


def same_name(name: str) -> ValueError:
    """The error for two tensors that would get one name."""
    return ValueError(f"Two variables would both be named {name!r}. Rename one in the model.")
