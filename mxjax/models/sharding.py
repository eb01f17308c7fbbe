"""Where a model's weights go on a mesh, and compiled steps that run on any."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mxjax.nnx.placement import on_explicit_mesh

# On a CPU, more tokens leave the cache. Elsewhere, fewer take less time than the call itself.
CPU_BATCH, DEVICE_BATCH = 1024, 8192


def batch_tokens() -> int:
    """How many tokens are to pass through a layer at once, unless a window is longer."""
    return CPU_BATCH if jax.default_backend() == "cpu" else DEVICE_BATCH


def shard(outline: nnx.Module, mesh: Mesh) -> None:
    """Gives abstract variables their shardings: outputs over the last axis, if it divides them.

    No sum is then split between devices, and no block.
    """
    name = mesh.axis_names[-1]
    for path, variable in nnx.to_flat_state(nnx.state(outline)):
        value = variable.get_value()
        axis = {"kernel": value.ndim - 1, "embedding": 0}.get(str(path[-1]))
        spec = (
            name if i == axis and n % mesh.shape[name] == 0 else None
            for i, n in enumerate(value.shape)
        )
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        variable.set_value(jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding))


def compiled(step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A function of modules and a batch, compiled once for modules of each structure.

    Unlike `nnx.jit`, it hands back only the variables that changed, so no weight is copied. On an
    explicit mesh the result is sharded as the batch, and the compiler shards what lies between.
    """

    def pure(graph: Any, state: Any, x: Any) -> tuple[Any, Any]:
        modules = nnx.merge(graph, state, copy=True)
        y, given = step(modules, x), set(map(id, jax.tree.leaves(state)))
        return y, nnx.state(modules, lambda _, v: not given >= set(map(id, jax.tree.leaves(v))))

    @functools.partial(jax.jit, static_argnums=0)
    def jitted(graph: Any, state: Any, x: Any) -> tuple[Any, Any]:
        function = functools.partial(pure, graph)
        if not on_explicit_mesh(leaf := jax.tree.leaves(state)[0]):
            return function(state, x)
        whole = jax.typeof(leaf).sharding.update(spec=PartitionSpec())
        rows = jax.typeof(jax.tree.leaves(x)[0]).sharding.spec[:1]
        shardings = whole.update(spec=PartitionSpec(*rows)), whole
        with jax.sharding.use_abstract_mesh(whole.mesh):
            return jax.sharding.auto_axes(function, out_sharding=shardings)(state, x)

    def run(modules: Any, x: Any) -> Any:
        y, changed = jitted(*nnx.split(modules), x)
        nnx.update(modules, changed)
        return y

    return run
