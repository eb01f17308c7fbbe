"""Computes one equation of a jaxpr by a recipe."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.ops import dequantize
from mxjax._src.rewriting.graph import dimensions
from mxjax._src.training import attention
from mxjax._src.training.conv import Mask, conv_through
from mxjax._src.training.dot import as_matrices, contract, layer_dot
from mxjax._src.training.linear import Call, linear
from mxjax._src.training.observer import Watch
from mxjax._src.training.ragged import ragged
from mxjax._src.training.recipe import Recipe

_STATIC = {"static": True}


class Job(NamedTuple):
    """A matmul's `recipe`, and the fields of its `Site` that decide how it is computed."""

    recipe: Recipe
    name: str
    role: str
    swapped: bool
    gathered: bool
    layers: tuple[int, ...]
    mask: tuple[int, int] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stored:
    """Weights, packed after any `transform`, that stand for floats with their `axes` in order."""

    packed: MXArray
    axes: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    dtype: Any = dataclasses.field(metadata=_STATIC)
    transform: Any = dataclasses.field(metadata=_STATIC)

    def after(self, eqn: Any) -> Stored | None:
        """The result of a transpose or a cast."""
        if eqn.primitive.name == "transpose":
            axes = tuple(self.axes[i] for i in eqn.params["permutation"])
            return dataclasses.replace(self, axes=axes)
        cast = eqn.primitive.name == "convert_element_type"
        return dataclasses.replace(self, dtype=eqn.params["new_dtype"]) if cast else None


def floats(x: Any) -> Any:
    """`x`, decoded if it is `Stored`."""
    if not isinstance(x, Stored):
        return x
    w = dequantize(x.packed)
    if x.transform is not None:
        w = x.transform.inverse(w, x.packed.axis, key=None)
    return w.astype(x.dtype).transpose(x.axes)


def _each_matrix(x: Array, w: Array, call: Call, recipe: Recipe) -> Array:
    """Matrices that tokens have chosen must not share a tensor scale."""
    product = functools.partial(linear, call=call, recipe=recipe)
    for _ in range(w.ndim - 2):
        product = jax.vmap(product)  # type: ignore[assignment]
    return product(x, w)


_PRODUCTS: dict[str, Any] = {"linear": linear, "scores": attention.scores, "mix": attention.mix}


def multiply(
    eqn: Any, job: Job, key: Array | None, watch: Watch | None, counts: Any, *args: Any
) -> Array:
    """The result of a matmul, or of a convolution, whose last argument may be its mask."""
    if watch is not None:
        index = (*watch.index, *(counts[depth] for depth in job.layers))
        path = f"{watch.path}.{job.name}".lstrip(".")
        watch = Watch(index, watch.observer, path, attention=job.role != "linear")
    aval = eqn.outvars[0].aval
    if eqn.primitive.name == "conv_general_dilated":
        params = {k: v for k, v in eqn.params.items() if k != "batch_group_count"}
        x, w, *mask = map(floats, args)
        if mask:
            outputs, inputs, *window = params["dimension_numbers"].rhs_spec
            order = (*window, inputs, outputs)
            params["mask"] = Mask.of(mask[0].transpose(order), len(order))
        y = conv_through(layer_dot(job.recipe, key, watch), x, w, **params)
    else:
        compute = _dot if eqn.primitive.name == "dot_general" else _ragged
        y = compute(eqn, job, key, watch, *args)
    return jax.reshard(y, aval.sharding) if aval.sharding.mesh.explicit_axes else y


def _as_stored(w: Any, *groups: Any) -> tuple[Any, ...]:
    """Weights as the matmul takes them, and where these groups of their axes are in that."""
    if not isinstance(w, Stored):
        return w, *map(tuple, groups)
    return w.packed, *(tuple(w.axes[i] for i in axes) for axes in groups)


def _dot(eqn: Any, job: Job, key: Array | None, watch: Watch | None, *args: Any) -> Array:
    order = slice(None, None, -1 if job.swapped else 1)
    (x, w), (summed, batch) = args[order], (pair[order] for pair in dimensions(eqn))
    right, left = zip(*sorted(zip(summed[1], summed[0], strict=True)), strict=True)
    x, (w, right, shared) = floats(x), _as_stored(w, right, batch[1])
    product = _each_matrix if job.gathered else _PRODUCTS[job.role]
    numbers, dtype = ((left, right), (batch[0], shared)), eqn.outvars[0].aval.dtype
    y = contract(product, x, w, numbers, dtype, job.recipe, key, watch)
    start, end = len(shared), x.ndim - len(left)
    return (
        y.transpose([*range(start), *range(end, y.ndim), *range(start, end)]) if job.swapped else y
    )


def _ragged(eqn: Any, job: Job, key: Array | None, watch: Watch | None, *args: Any) -> Array:
    (x, w, sizes), (summed, batch) = args, dimensions(eqn)
    groups = eqn.params["ragged_dot_dimension_numbers"].rhs_group_dimensions
    w, right, stack = _as_stored(w, summed[1], (*batch[1], *groups))
    x, w = (
        as_matrices(floats(x), tuple(summed[0]), tuple(batch[0]), -1),
        as_matrices(w, right, stack, -2),
    )
    offset, dtype = eqn.params["group_offset"], eqn.outvars[0].aval.dtype

    def product(x: Array, w: Any, sizes: Array) -> Array:
        return ragged(x, w, sizes, offset, dtype, job.recipe, key, watch)

    for _ in batch[0]:
        product = jax.vmap(product)
    return product(x, w, jnp.broadcast_to(sizes, (*x.shape[:-2], np.shape(sizes)[-1])))
