"""A model's state under the names that checkpoints use."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxjax.nnx.freezing import install, pack
from mxjax.nnx.hooks import hook_of, modules
from mxjax.ops.array import MXArray
from mxjax.ops.quantize import dequantize
from mxjax.training.patterns import Patterns, as_patterns, matches
from mxjax.training.recipe import Matmul


class _Entry(NamedTuple):
    """A variable. For a kernel that a recipe quantises, `forward` is that recipe's matmul."""

    name: str
    variable: Any
    layer: Any
    transposed: bool
    forward: Matmul | None

    def name_for(self, packed: bool) -> str:
        """Transformed weights are of no use to another program, so they are named apart."""
        transform = packed and self.forward and self.forward.transform
        return f"{self.name}_hadamard{transform.size}" if transform else self.name


def _entries(model: nnx.Module, prefix: str) -> Iterator[_Entry]:
    layers = dict(modules(model))
    for path, variable in nnx.iter_graph(model):
        if not isinstance(variable, nnx.Variable) or isinstance(variable, nnx.RngState):
            continue
        *parents, key = path
        layer = layers.get(".".join(map(str, parents)))
        hook = hook_of(layer) if key == "kernel" else None
        transposed = key == "kernel" and isinstance(layer, nnx.Linear)
        usual = transposed or key in ("embedding", "scale") and isinstance(variable, nnx.Param)
        name = prefix + ".".join(map(str, [*parents, "weight" if usual else key]))
        forward = hook.recipe.forward if hook and hook.recipe.forward.rhs else None
        yield _Entry(name, variable, layer, transposed, forward)


def weights(model: nnx.Module, prefix: str = "") -> dict[str, Array | MXArray]:
    """Every variable but the random streams, for `mxjax.checkpoint.save`.

    The kernel of a `Linear`, an embedding and a norm's scale are named `weight`, and the kernel is
    `(out, in)`, as in PyTorch. A frozen weight is an `MXArray`.

    Examples:
        >>> layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> {name: x.shape for name, x in weights(layer, "fc.").items()}
        {'fc.bias': (2,), 'fc.weight': (2, 4)}
    """
    values = ((entry, entry.variable.get_value()) for entry in _entries(model, prefix))
    return {
        entry.name_for(isinstance(x, MXArray)): x.mT if entry.transposed else x
        for entry, x in values
        if x is not None
    }


def load_weights(
    model: nnx.Module, tensors: Mapping[str, Any], prefix: str = "", *, ignore: Patterns = ()
) -> None:
    """Undoes `weights`, in place. If any tensor does not fit, nothing is changed.

    An `MXArray` freezes a layer whose recipe quantises its weights, and keeps its codes. For any
    other layer it is decoded. The model may come from `nnx.eval_shape`.

    Args:
        model: What to fill.
        tensors: Such as a `mxjax.checkpoint.load`.
        prefix: What the tensors' names start with, such as `"model."`.
        ignore: Patterns for tensors that the model has no place for. Any others are an error.
    """
    entries = [e for e in _entries(model, prefix) if e.variable.get_value() is not None]
    named = {e.name_for(e.name_for(True) in tensors): e for e in entries}
    ignored = as_patterns(ignore)
    missing = [name for name in named if name not in tensors]
    extra = [n for n in tensors if n not in named and not any(matches(p, n) for p in ignored)]
    if missing or extra:
        raise ValueError(
            f"{len(missing)} of the model's variables have no tensor ({missing[:3]}), and "
            f"{len(extra)} tensors have no variable ({extra[:3]}). Check prefix and the recipes, "
            "or ignore the tensors that are not needed."
        )
    values = [_fitted(entry, tensors[name]) for name, entry in named.items()]
    for entry, value in zip(named.values(), values, strict=True):
        if isinstance(value, MXArray):
            install(entry.layer, value)
        else:
            entry.variable.set_value(value)


def _fitted(entry: _Entry, x: Any) -> Array | MXArray:
    def check(found: object, wanted: object) -> None:
        if found != wanted:
            raise ValueError(
                f"{entry.name!r} gives {found} where the model takes {wanted}. Build and convert "
                "the model as the one that was saved."
            )

    def kind(x: Any) -> str:
        packed = isinstance(x, MXArray)
        return f"{x.format.name} {x.shape} along axis {x.axis}" if packed else f"floats {x.shape}"

    old = entry.variable.get_value()
    x = x.mT if entry.transposed and x.ndim >= 2 else x
    if isinstance(old, MXArray):
        check(kind(x), kind(old))
    elif isinstance(x, MXArray) and entry.forward:
        packer = functools.partial(pack, entry.name, forward=entry.forward)
        check(kind(x), kind(nnx.eval_shape(packer, entry.layer)))
    else:
        check(x.shape, old.shape)
        x = jnp.asarray(dequantize(x) if isinstance(x, MXArray) else x, old.dtype)
    return x
