"""Where a model's weights go on a mesh, and compiled steps that run on any."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mxjax.nnx.placement import on_explicit_mesh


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


def compiled(step: Callable[[Any, Any], Array]) -> Callable[[Any, Any], Array]:
    """`nnx.jit` for a function of modules and a batch, whose result is sharded as that batch.

    On an explicit mesh too, the compiler shards what lies between.
    """

    def pure(graph: Any, state: Any, x: Array) -> tuple[Array, Any]:
        modules = nnx.merge(graph, state, copy=True)
        return step(modules, x), nnx.state(modules, nnx.RngState)

    def run(modules: Any, x: Array) -> Array:
        graph, state = nnx.split(modules)
        if not on_explicit_mesh(leaf := jax.tree.leaves(state)[0]):
            return step(modules, x)
        whole = jax.typeof(leaf).sharding.update(spec=PartitionSpec())
        batch = whole.update(spec=PartitionSpec(*jax.typeof(x).sharding.spec[:1]))
        with jax.sharding.use_abstract_mesh(whole.mesh):
            automatic = jax.sharding.auto_axes(
                lambda state, x: pure(graph, state, x), out_sharding=(batch, whole)
            )
            y, streams = automatic(state, x)
        nnx.update(modules, streams)
        return y

    return nnx.jit(run)
