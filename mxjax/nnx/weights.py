"""A model's state as the tensors of a checkpoint, and back."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.ops import dequantize
from mxjax._src.training.patterns import Patterns, as_patterns, matches
from mxjax.nnx import parameters
from mxjax.nnx.freezing import Packed, install, pack
from mxjax.nnx.names import BASIS, Place, places, same_name
from mxjax.nnx.placement import placed, sharding_of
from mxjax.nnx.sharing import outgrown


def weights(model: nnx.Module, prefix: str = "") -> dict[str, Array | MXArray]:
    """Returns every variable but the random streams, once, for `mxjax.checkpoint.save`.

    The kernel of a `Linear`, an embedding and a norm's scale are named `weight`, and the kernel is
    `(out, in)`, as in PyTorch. If a module has several of those, only the first is renamed. A
    shared variable has the name of its first path. A frozen weight is an `MXArray`, and its name
    states any transform.

    Raises:
        ValueError: If two variables would get one name.

    Examples:
        >>> from flax import nnx
        >>> from mxjax import nnx as mxnn
        >>> layer = nnx.Linear(32, 4, rngs=nnx.Rngs(0))
        >>> {name: x.shape for name, x in mxnn.weights(layer, "fc.").items()}
        {'fc.bias': (4,), 'fc.weight': (4, 32)}
    """
    tensors: dict[str, Any] = {}
    for place, *_ in places(model, prefix):
        for name, x in _leaves(place):
            name = place.packed_names()[0] if place.forward and isinstance(x, MXArray) else name
            if name in tensors:
                raise same_name(name)
            x = _as_tensor(x)
            tensors[name] = x.mT if place.transposed else x
    return tensors


def load_weights(
    model: nnx.Module, tensors: Mapping[str, Any], prefix: str = "", *, ignore: Patterns = ()
) -> None:
    """Undoes `weights`, in place. If any tensor does not fit, nothing is changed.

    An `MXArray` freezes a layer whose recipe quantises its weights, and keeps its codes; it must be
    in the basis of that recipe's transform. For any other layer it is decoded. A shared variable
    may come under any of its names. Variables keep their metadata and their sharding. The model
    may come from `nnx.eval_shape`.

    Args:
        model: What to fill.
        tensors: Such as a `mxjax.checkpoint.load`.
        prefix: What the tensors' names start with, such as `"model."`.
        ignore: Patterns for tensors that the model has no place for. Any others are an error.

    Raises:
        ValueError: If a variable has no tensor, a tensor has no variable, or one does not fit.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import nnx as mxnn
        >>> layer = mxnn.Linear(32, 32, recipe=mx.recipes.qat("mxfp4"), rngs=nnx.Rngs(0))
        >>> packed = mx.quantize(jnp.ones((32, 32)), "mxfp4")
        >>> mxnn.load_weights(layer, {"weight": packed, "bias": jnp.zeros(32)})
        >>> layer.kernel[...]
        MXArray(mxfp4[32,32], axis=-2, 544 bytes)
    """
    names, patterns = set(tensors), as_patterns(ignore)
    variables = places(model, prefix, names)
    unwanted = {name for name in names if any(matches(p, name) for p in patterns)}
    rotated = {BASIS.sub("", name) for name in names if BASIS.search(name)}
    plans = [(group, _sources(group, names, rotated, unwanted)) for group in variables]
    used = {name for _, sources in plans for _, given in sources for name in given}
    missing = [group[0].name for group, sources in plans if not sources]
    extra = [name for name in tensors if name not in used and name not in unwanted]
    by_name = {place.name: place for group in variables for place in group}
    for name in sorted(names - used):
        place = by_name.get(BASIS.sub("", name))
        if place and name != place.name and (place.name in missing or name not in unwanted):
            raise _other_basis(name, place)
    if missing or extra:
        raise ValueError(
            f"{len(missing)} of the model's variables have no tensor ({missing[:3]}), and "
            f"{len(extra)} tensors have no variable ({extra[:3]}). Check prefix and the recipes, "
            "or ignore the tensors that are not needed."
        )
    for change in [c for group, sources in plans for c in _changes(group, sources, tensors)]:
        change()
    if clipped := outgrown(model):
        warnings.warn(
            f"The weights of {clipped[:3]} saturate under the tensor scale of a frozen sibling. If "
            "they were trained with scales of their own, convert with share_scales=False.",
            stacklevel=2,
        )


Sources = list[tuple[Place, list[str]]]


def _is_mxarray(x: Any) -> bool:
    return isinstance(x, MXArray)


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _as_tensor(x: Any) -> Any:
    """Random keys and Python's numbers as arrays that a file can hold."""
    if _is_key(x):
        return jax.random.key_data(x)
    return x if hasattr(x, "shape") else np.asarray(x)


def _leaves(place: Place) -> Iterator[tuple[str, Any]]:
    """A variable's value by name: one array, unless it holds a tuple or a dict of them."""
    for keys, x in jax.tree.leaves_with_path(place.variable.get_value(), is_leaf=_is_mxarray):
        yield ".".join([place.name, *(jax.tree_util.keystr((k,), simple=True) for k in keys)]), x


def _sources(group: list[Place], names: set[str], rotated: set[str], unwanted: set[str]) -> Sources:
    """The places of a variable that have tensors, with those tensors' names."""
    found = []
    for place in group:
        packed = place.packed_names() if place.name in rotated else [place.name]
        options = [[name] for name in packed] + [[n for n, _ in _leaves(place)]]
        if (given := next((o for o in options if names.issuperset(o)), None)) is not None:
            found.append((place, given))
    return [source for source in found if unwanted.isdisjoint(source[1])] or found


def _changes(
    group: list[Place], sources: Sources, tensors: Mapping[str, Any]
) -> Iterator[Callable[[], None]]:
    """What loads a variable. A layer that is frozen leaves it to the others that share it."""
    variable = group[0].variable
    structure: Any = jax.tree.structure(variable.get_value(), is_leaf=_is_mxarray)
    values: dict[int | None, tuple[Place, Any]] = {}
    for place, names in sources:
        olds = (old for _, old in _leaves(place))
        value = structure.unflatten(
            _fitted(place, name, tensors[name], old) for name, old in zip(names, olds, strict=True)
        )
        freezes = _is_mxarray(value) and not _is_mxarray(variable.get_value())
        first, same = values.setdefault(id(place.layer) if freezes else None, (place, value))
        if first is not place and _bytes(same) != _bytes(value):
            raise ValueError(
                f"{first.name!r} and {place.name!r} are one variable in the model, but their "
                "tensors differ. Ignore one of them, or build the model without sharing it."
            )
    left = [place.name for place in group if id(place.layer) not in values]
    if left and None not in values:
        raise ValueError(
            f"{left[0]!r} has no tensor. It shares its variable with {sources[0][0].name!r}, whose "
            "packed weights serve that layer only. Build and freeze the model as the one that was "
            "saved, or dequantize that tensor."
        )
    for layer, (place, value) in values.items():
        if layer is not None and place.own:
            yield functools.partial(parameters.install, place.own, value, Packed)
        elif layer is not None:
            yield functools.partial(install, place.layer, value)
        else:
            single = jax.tree_util.treedef_is_leaf(structure) and structure.num_leaves
            value = placed(value, sharding_of(variable)) if single else value
            yield functools.partial(variable.set_value, value)


def _bytes(value: Any) -> list[bytes]:
    return [np.asarray(_as_tensor(x)).tobytes() for x in jax.tree.leaves(value)]


def _fitted(place: Place, name: str, x: Any, old: Any) -> Any:
    """The tensor `x` as it will replace `old`."""

    def check(found: object, wanted: object) -> None:
        if found != wanted:
            raise ValueError(
                f"{name!r} gives {found} where the model takes {wanted}. Build and convert "
                "the model as the one that was saved."
            )

    def kind(x: Any) -> str:
        packed = isinstance(x, MXArray)
        return f"{x.format.name} {x.shape} along axis {x.axis}" if packed else f"floats {x.shape}"

    x = _as_tensor(x)
    if place.transform is not None:
        _check_basis(place, name, x)
    x = x.mT if place.transposed and x.ndim >= 2 else x
    if isinstance(old, MXArray):
        check(kind(x), kind(old))
        return x
    if isinstance(x, MXArray) and place.forward and place.own:
        if (format := getattr(place.forward.rhs, "stored_format", None)) is not None:
            check(x.format.along(x.axis).name, format.along(-2).name)
        check(x.shape, old.shape)
        return x
    if isinstance(x, MXArray) and place.forward:
        packer = functools.partial(pack, place.name, forward=place.forward, alone=True)
        check(kind(x), kind(nnx.eval_shape(packer, place.layer)))
        return x
    if _is_key(old):
        check(x.shape, jax.eval_shape(jax.random.key_data, old).shape)
        return jax.random.wrap_key_data(jnp.asarray(x), dtype=old.dtype)
    check(x.shape, getattr(old, "shape", ()))
    x = dequantize(x) if isinstance(x, MXArray) else x
    if not hasattr(old, "dtype"):
        return np.asarray(x).item()
    return np.array(x, old.dtype) if isinstance(old, np.ndarray) else jnp.asarray(x, old.dtype)


def _check_basis(place: Place, name: str, x: Any) -> None:
    """A layer with a transform takes plain floats, or packed weights in its own basis."""
    if isinstance(x, MXArray) == (name == place.name):
        raise _other_basis(name, place)
    unstated = re.fullmatch(r"_hadamard\d+", name.removeprefix(place.name))
    if unstated and not place.packed_names()[0].endswith("_unsigned"):
        warnings.warn(
            f"{name!r} does not state the signs of its transform, so they are taken to be the "
            "layer's. If they are, save the model again to record them.",
            stacklevel=2,
        )


def _other_basis(name: str, place: Place) -> ValueError:
    stored = "were packed with no transform"
    if basis := BASIS.search(name):
        stored = "are in a Hadamard basis" if "hadamard" in basis[0] else "are in a user's basis"
    wanted = "has no transform"
    if place.transform is not None:
        wanted = (
            f"transforms by {place.transform}, and takes weights that it packed itself "
            f"({place.packed_names()[0]!r}) or plain floats ({place.name!r})"
        )
    return ValueError(
        f"The weights {name!r} {stored}, but their layer {wanted}. Convert the model with the "
        "recipe that they were frozen under, or load floats that were never transformed."
    )
