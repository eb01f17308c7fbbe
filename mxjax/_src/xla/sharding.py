"""How the result of a product is sharded on an explicit mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec

Axes = Sequence[Sequence[int]]  # Those of the left operand, and those of the right one.


def spec_of(x: Any) -> tuple[Any, ...]:
    """The mesh axes of each axis of an array, or of a pytree's first."""
    return tuple(jax.typeof(jax.tree.leaves(x)[0]).sharding.spec)


def product_spec(operands: Any, specs: Any, contracted: Axes, batch: Axes) -> PartitionSpec | None:
    """Each axis is sharded as in its operand, unless an earlier one has taken its mesh axis.

    It is `None` unless the operands, which have these `specs`, are on an explicit mesh.
    """
    if not any(jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves(operands)):
        return None
    wanted = [specs[0][i] or specs[1][j] for i, j in zip(*batch, strict=True)]
    for spec, summed, shared in zip(specs, contracted, batch, strict=True):
        wanted += [entry for i, entry in enumerate(spec) if i not in (*summed, *shared)]
    result, used = [], set[Any]()
    for entry in wanted:
        names = set(entry if isinstance(entry, tuple) else [entry]) - {None}
        result.append(None if names & used else entry)
        used |= names
    return PartitionSpec(*result)


def sharded(function: Callable[..., Array], spec: PartitionSpec | None) -> Callable[..., Array]:
    """Fixes how the result is sharded, and leaves blocks that straddle shards to the compiler."""
    return function if spec is None else jax.sharding.auto_axes(function, out_sharding=spec)
