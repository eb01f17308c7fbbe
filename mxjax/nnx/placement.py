"""How a kernel's sharding carries over to the parts of its packed matrices."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mxjax._src.quantize.array import MXArray

Spec = tuple[Any, ...]
HOOKS = ("on_get_value", "on_set_value", "on_create_value")


def part_specs(matrices: MXArray, spec: Any) -> Any:
    """An `MXArray` of each part's `PartitionSpec`, from that of the matrices."""

    def fitted(part: Any) -> PartitionSpec:
        # A tensor scale lacks the last axes, or has the length 1 along the blocked one.
        return PartitionSpec(
            *(e if n > 1 else None for e, n in zip(spec, part.shape, strict=False))
        )

    return jax.tree.map(fitted, matrices)


def on_explicit_mesh(x: Any) -> bool:
    """Whether an array's sharding is part of its type."""
    return bool(jax.typeof(x).sharding.mesh.explicit_axes)


def sharding_of(variable: Any) -> NamedSharding | None:
    """Where a variable's values are, or where its metadata puts them if they are abstract."""
    value, metadata = jax.tree.leaves(variable.get_value())[0], variable.get_metadata()
    traced = isinstance(value, jax.core.Tracer)
    if traced and on_explicit_mesh(value):
        return jax.typeof(value).sharding
    found = None if traced else getattr(value, "sharding", None)
    for sharding in (found, metadata.get("out_sharding")):
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
            return sharding
    if not metadata.get("out_sharding"):
        return None
    mesh = metadata.get("mesh") or jax.sharding.get_abstract_mesh()
    if not traced and not isinstance(mesh, Mesh):
        mesh = jax.sharding.get_mesh()
    spec = jax.tree.leaves(nnx.get_partition_spec(variable))[0]
    known = all(name in mesh.shape for name in jax.tree.leaves(tuple(spec)))  # Rules may be unset.
    return NamedSharding(mesh, spec) if known and not mesh.empty else None


def placed(x: Any, sharding: NamedSharding | None) -> Any:
    """An array or packed matrices on the devices of `sharding`."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))
    if sharding is None or traced and not sharding.mesh.explicit_axes:  # The compiler chooses.
        return x
    specs = part_specs(x, sharding.spec) if isinstance(x, MXArray) else sharding.spec
    shardings = jax.tree.map(lambda spec: sharding.update(spec=spec), specs)
    return jax.reshard(x, shardings) if traced else jax.device_put(x, shardings)


def padded(spec: Any, rank: int) -> Spec:
    """A spec with an entry for each axis."""
    return (*spec, *[None] * (rank - len(spec)))


def shard_count(sharding: NamedSharding, entry: Any) -> int:
    """Into how many parts an entry of a spec cuts its axis."""
    return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(entry))


def respecified(old: Any, change: Callable[[Any], Spec]) -> Any:
    """A variable's `out_sharding` with another spec, spelled as it was."""
    if isinstance(old, NamedSharding):
        return old.update(spec=PartitionSpec(*change(old.spec)))
    return PartitionSpec(*change(old)) if isinstance(old, PartitionSpec) else old and change(old)


@dataclasses.dataclass(frozen=True)
class Repacking:
    """From a kernel to its `matrices`. `merge` maps its spec to theirs."""

    kernel: Any
    matrices: MXArray
    merge: Callable[[Spec], Spec]

    def spec(self, spec: Any) -> Spec:
        """The matrices' spec. An axis whose shards would split a block or a word is replicated."""
        merged = self.merge(tuple(spec))
        if (sharding := sharding_of(self.kernel)) is None:
            return merged
        parts = jax.tree.leaves((self.matrices.data, self.matrices.scales))

        def whole(axis: int, entry: Any) -> bool:
            return all(part.shape[axis] % shard_count(sharding, entry) == 0 for part in parts)

        actual = self.merge(tuple(sharding.spec))
        return tuple(entry if whole(i, actual[i]) else None for i, entry in enumerate(merged))

    def sharding(self) -> NamedSharding | None:
        """Where the matrices go."""
        return respecified(sharding_of(self.kernel), self.spec)

    def metadata(self) -> dict[str, Any]:
        """The kernel's metadata, less the hooks that act on floats."""
        kept = {k: v for k, v in self.kernel.get_metadata().items() if k not in HOOKS}
        if "out_sharding" in kept:
            kept["out_sharding"] = respecified(kept["out_sharding"], self.spec)
        return kept | {"ref": False}
