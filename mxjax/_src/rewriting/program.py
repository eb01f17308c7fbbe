"""One traced call of a function."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mxjax._src.quantize.torch_tensors import from_torch
from mxjax._src.rewriting.graph import Graph
from mxjax._src.rewriting.leaves import (
    Weights,
    argument_names,
    chosen_arguments,
    find_leaves,
    is_array,
)
from mxjax._src.rewriting.products import Job, Stored, floats
from mxjax._src.rewriting.rebuild import Turn, run
from mxjax._src.rewriting.sites import find_sites
from mxjax._src.training.recipe import Recipe

# Whether a function is being traced to be rewritten. JAX's caches tell such traces from others.
REWRITING = jax.make_user_context(False)


def _is_stored(x: Any) -> bool:
    return isinstance(x, Stored)


class Program:
    """A function, traced on the arrays among its arguments. The rest stays static.

    Attributes:
        graph: Its steps.
        leaves: The array at each value of the graph that is one.
        sites: Its matmuls.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        weights: Weights,
        attention: bool,
    ) -> None:
        names, kwargs = argument_names(function, len(args)), dict(sorted(kwargs.items()))
        named = None if weights is None else chosen_arguments(weights, names, list(kwargs))
        tree: Any
        self._tree: Any = None
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=_is_stored)
        leaves = list(map(from_torch, leaves))
        self._arrays = {i: x for i, x in enumerate(leaves) if is_array(x) or _is_stored(x)}
        self._static: dict[int, Any] = {}

        def call(arrays: dict[int, Any]) -> dict[int, Any]:
            args, kwargs = tree.unflatten(arrays.get(i, x) for i, x in enumerate(leaves))
            results, self._tree = jax.tree.flatten(function(*args, **kwargs))
            self._static = {i: x for i, x in enumerate(results) if not is_array(x)}
            return {i: x for i, x in enumerate(results) if is_array(x)}

        shapes = {
            i: jax.eval_shape(floats, x) if _is_stored(x) else x for i, x in self._arrays.items()
        }
        with REWRITING(True):
            self._jaxpr = jax.make_jaxpr(call)(shapes)
        args, kwargs = tree.unflatten(shapes.get(i, x) for i, x in enumerate(leaves))
        self.graph = Graph(self._jaxpr)
        self.leaves = find_leaves(
            self.graph, function, dict(zip(names, args, strict=True)) | kwargs
        )
        self.sites = find_sites(self.graph, self.leaves, named, attention)

    def run(self, recipes: Mapping[str, Recipe], turn: Turn) -> Any:
        """The function's result, with these recipes for the sites of these names."""
        jobs = {
            s.step.place.position: Job(recipe, *(getattr(s, name) for name in Job._fields[1:]))
            for s in self.sites
            if s.role and (recipe := recipes.get(s.name, Recipe())) != Recipe()
        }
        arrays = (x if _is_stored(x) else jnp.asarray(x) for x in self._arrays.values())
        results = (jnp.asarray(floats(x)) for x in run(self._jaxpr, jobs, turn, *arrays))
        return self._tree.unflatten(
            self._static[i] if i in self._static else next(results)
            for i in range(self._tree.num_leaves)
        )
