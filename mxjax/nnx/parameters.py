"""Packs the parameters that modules multiply by in their own code, each in its own shape."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxjax._src.quantize.array import MXArray
from mxjax._src.rewriting.products import floats
from mxjax._src.training import dot
from mxjax._src.training.hadamard import Hadamard
from mxjax.nnx.placement import Repacking, padded, placed, sharding_of
from mxjax.nnx.reaching import Included, stored


def packed(parameter: Included) -> MXArray | None:
    """It, as its matmuls quantise it. `None` if no packed array would serve all of its uses."""
    if not parameter.uses:
        raise ValueError(
            f"No call has shown yet how {parameter.path!r} is multiplied. Call the model once, or "
            "under nnx.eval_shape, and then freeze it; or exclude that parameter."
        )
    (use, *others), forward = parameter.uses, parameter.recipe.forward
    if others or use is None or use.contracted not in ((-1,), (-2,)) or {-1, -2} & {*use.batch}:
        return None
    w, leading = parameter.variable[...].astype(use.dtype), use.rank - 2
    format = getattr(forward.rhs, "format", None)
    if leading > len(use.batch) + use.grouped and (format is None or format.tiled):
        return None
    transform = forward.transform
    if transform and (
        type(transform) is not Hadamard or w.shape[use.contracted[0]] % transform.size
    ):
        return None
    batch = () if use.grouped else tuple(range(leading))
    summed = (len(batch) + 2 + use.contracted[0],)
    pack: Any = functools.partial(dot.freeze, contracted=summed, batch=batch, forward=forward)
    for _ in range(w.ndim - len(batch) - 2):  # Each layer and each group has its own tensor scale.
        pack = jax.vmap(pack)
    return pack(w) if use.contracted == (-2,) else pack(w).mT


def install(parameter: Included, weights: MXArray, cls: Any) -> None:
    """Puts a variable `cls` of packed `weights` in a parameter's place."""
    variable = parameter.variable
    repacking = Repacking(variable, weights, functools.partial(padded, rank=weights.ndim))
    metadata = repacking.metadata() | {"float_dtype": variable.get_value().dtype.name}
    _replace(parameter, cls.from_metadata(placed(weights, repacking.sharding()), metadata))


def unpack(parameter: Included) -> None:
    """Undoes `install`, with the decoded weights."""
    variable = parameter.variable
    metadata = {k: v for k, v in variable.get_metadata().items() if k != "float_dtype"}
    decoded: Array = jnp.nan_to_num(floats(stored(variable, parameter.recipe)), nan=jnp.nan)
    _replace(parameter, nnx.Param.from_metadata(placed(decoded, sharding_of(variable)), metadata))


def _replace(parameter: Included, new: Any) -> None:
    def swapped(x: Any) -> Any:
        return new if x is parameter.variable else x

    def is_node(x: Any) -> bool:
        return isinstance(x, nnx.Variable | nnx.Pytree)

    for name, held in list(vars(parameter.holder).items()):
        if any(x is parameter.variable for x in jax.tree.leaves(held, is_leaf=is_node)):
            setattr(parameter.holder, name, nnx.data(jax.tree.map(swapped, held, is_leaf=is_node)))
