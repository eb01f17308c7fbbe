"""Every path through a model. Flax's own iterators give a shared node only one."""

from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx


def joined(*names: str) -> str:
    """A dotted path. The model's own is empty."""
    return ".".join(filter(None, names))


def children(node: nnx.Pytree, *attributes: str) -> dict[tuple[str, ...], Any]:
    """The modules and variables in some attributes, or in all, through plain lists and dicts."""

    def wanted(x: Any) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    found, held = {}, vars(node)
    for name in attributes or sorted(held, key=lambda n: (0, int(n)) if n.isdecimal() else (1, n)):
        for keys, x in jax.tree.leaves_with_path(held.get(name), is_leaf=wanted):
            if wanted(x):
                path = (name, *(jax.tree_util.keystr((key,), simple=True) for key in keys))
                if path in found:
                    raise ValueError(f"Two keys are both written {'.'.join(path)!r}. Rename one.")
                found[path] = x
    return found


def walk(node: nnx.Pytree, *above: Any) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """The path of each module and variable below `node`, the module that holds it, and itself."""
    above = (*above, node)
    for path, child in children(node).items():
        if not any(child is ancestor for ancestor in above):
            yield path, node, child
            if isinstance(child, nnx.Pytree):
                yield from (((*path, *rest), *pair) for rest, *pair in walk(child, *above))  # type: ignore[misc]
