"""Where each Flax layer lets its matmul be replaced, and what replaces it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from mxjax._src.matmul.operand import Operand
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.ops import checked_floats
from mxjax._src.training.conv import conv_through, grouped
from mxjax._src.training.dot import Axes, Dot, layer_dot
from mxjax._src.training.einsum import einsum_through, shared_names
from mxjax._src.training.observer import Observer, Watch
from mxjax._src.training.recipe import Recipe
from mxjax._src.training.transform import attend
from mxjax.nnx.streams import draw

Arranged = tuple[Any, Axes, Axes]


class Kind(NamedTuple):
    """A kind of layer.

    Attributes:
        attribute: Where it keeps its hook.
        plain: What Flax puts there.
        through: The same, given a `dot_general` to use as its first argument.
        shape: The shape of a layer's kernel, unless layers are stacked.
        arrange: For a layer and its kernel, what that dot gets, with its contracted and batch axes.
    """

    attribute: str
    plain: Callable[..., Array]
    through: Callable[..., Array]
    shape: Callable[[Any], tuple[int, ...]]
    arrange: Callable[[Any, Any], Arranged]


def _directly(dot: Dot, *args: Any, **kwargs: Any) -> Array:
    return dot(*args, **kwargs)


def _arrange_general(layer: nnx.LinearGeneral, kernel: Any) -> Arranged:
    count = len(layer.batch_axis)
    return kernel, tuple(range(count, count + len(layer.in_features))), tuple(range(count))


def _arrange_einsum(layer: nnx.Einsum, kernel: Any) -> Arranged:
    inputs, output = layer.einsum_str.split("->")
    left, right = inputs.split(",")
    if "." in right or len(set(right) & set(left + output)) != len(right):
        raise ValueError(
            f"The weights of {layer.einsum_str!r} are not multiplied as they stand. Name each of "
            "their axes once, and use it in the inputs or the result."
        )
    contracted, batch = (tuple(map(right.index, n)) for n in shared_names(left, right, output))
    return kernel, contracted, batch


KINDS: dict[type, Kind] = {
    nnx.Linear: Kind(
        "dot_general",
        lax.dot_general,
        _directly,
        lambda layer: (layer.in_features, layer.out_features),
        lambda layer, kernel: (kernel, (0,), ()),
    ),
    nnx.LinearGeneral: Kind(
        "dot_general",
        lax.dot_general,
        _directly,
        lambda layer: (*layer.batch_axis.values(), *layer.in_features, *layer.out_features),
        _arrange_general,
    ),
    nnx.Einsum: Kind(
        "einsum_op",
        jnp.einsum,
        einsum_through,
        lambda layer: tuple(layer.kernel_shape),
        _arrange_einsum,
    ),
    nnx.Conv: Kind(
        "conv_general_dilated",
        lax.conv_general_dilated,
        conv_through,
        lambda layer: layer.kernel_shape,
        lambda layer, kernel: grouped(kernel, layer.feature_group_count),
    ),
}


def kind_of(layer: Any) -> Kind | None:
    """`None` for attention, and for whatever has no hook."""
    return next((kind for cls, kind in KINDS.items() if isinstance(layer, cls)), None)


def hook_name(layer: Any) -> str | None:
    """The attribute that holds a layer's hook, if it has one."""
    if isinstance(layer, nnx.MultiHeadAttention):
        return "attention_fn"
    return (kind := kind_of(layer)) and kind.attribute


def is_frozen(layer: Any) -> bool:
    """Whether a layer's weights are packed."""
    kernel = getattr(layer, "kernel", None)
    return isinstance(kernel, nnx.Variable) and isinstance(kernel.get_value(), MXArray)


def stack_shape(layer: Any) -> tuple[int, ...]:
    """The leading axes of layers that `nnx.vmap` has stacked."""
    if (kind := kind_of(layer)) is None:
        return stack_shape(layer.query)
    kernel = layer.kernel.get_value()
    if isinstance(kernel, MXArray):
        return kernel.shape[: -2 - len(layer.promote_dtype.axes[1])]
    shape = kernel.shape
    return shape[: len(shape) - len(kind.shape(layer))]


class InputScale(nnx.Variable[Array]):
    """The static tensor scale of a layer's activations. It is not a `Param`."""


class StackIndex(nnx.Variable[Array]):
    """Each layer's place in a stack, which a scan or a vmap hands to that layer."""


def stack_indices(stack: tuple[int, ...]) -> StackIndex | None:
    """`[*stack, len(stack)]`, if there is a stack."""
    return StackIndex(jnp.moveaxis(jnp.indices(stack), 0, -1)) if stack else None


class Hook(nnx.Module):
    """Stands in for a layer's `plain` function. It owns a stochastic recipe's random stream.

    Attributes:
        share: If its weights share a tensor scale, gives that scale from the hook and the weights.
        input_scale: In place of the tensor scale that the activations would get.
        watcher: An observer, and the path by which it knows the layer.
        index: If the layer must know its place in a stack.
    """

    def __init__(
        self, plain: Any, through: Any, recipe: Recipe, rounding: nnx.RngStream | None
    ) -> None:
        self.plain, self.through, self.recipe, self.rounding = plain, through, recipe, rounding
        self.share: Callable[..., Array] | None = None
        self.input_scale: InputScale | None = nnx.data(None)
        self.watcher: tuple[Observer, str] | None = nnx.static(None)
        self.index: StackIndex | None = nnx.data(None)

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        key = None
        if self.rounding is not None and self.recipe.stochastic:
            operands = [x for x in args if isinstance(x, Array)]
            key = draw(self.rounding, operands, forward=self.recipe.forward.stochastic)
        return self.apply(key, *args, **kwargs)

    def apply(self, rounding_key: Array | None, /, *args: Any, **kwargs: Any) -> Array:
        """The call, with a given key."""
        if self.recipe == Recipe() and self.watcher is None:
            return self.unquantised(*args, **kwargs)
        if self.through is None:
            return attend(self.plain, self.recipe, rounding_key, *args, **kwargs)

        def dot(x: Any, w: Any, *rest: Any, **options: Any) -> Array:
            if self.input_scale is not None:
                x = Operand(checked_floats(x), self.input_scale[...])
            multiply = layer_dot(self.recipe, rounding_key, self.watch())
            return multiply(x, self.scaled(w), *rest, **options)

        return self.through(dot, *args, **kwargs)

    def place(self) -> tuple[Array, ...]:
        """The layer's place in its stack, if it has an `index`."""
        if self.index is not None and self.index.ndim > 1:
            raise ValueError(
                "A stacked layer was called without its own place in the stack. Scan or map over "
                "all of the layers' state: nnx.StateAxes({..., mxjax.nnx.StackIndex: 0})."
            )
        return () if self.index is None else tuple(self.index[...])

    def watch(self) -> Watch | None:
        """What a matmul reports to."""
        return None if self.watcher is None else Watch(self.place(), *self.watcher)

    def scaled(self, weights: Any) -> Any:
        """The weights, with the tensor scale of their group if they have one and are floats."""
        if self.share is None or not isinstance(weights, Array | np.ndarray):
            return weights
        return Operand(jnp.asarray(weights), self.share(self, weights))

    def unquantised(self, *args: Any, **kwargs: Any) -> Array:
        """The call as Flax makes it."""
        return (lax.dot_general if self.plain is None else self.plain)(*args, **kwargs)


def modules(model: Any) -> Iterator[tuple[str, Any]]:
    """Every module of a model, with its dotted path."""
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an nnx.Module; got {type(model).__name__}. For a function or a Linen "
            "model, use mxjax.transform."
        )
    return ((".".join(map(str, path)), module) for path, module in nnx.iter_modules(model))


def hook_of(layer: Any) -> Hook | None:
    """A converted layer's hook."""
    hook = getattr(layer, hook_name(layer) or "", None)
    return hook if isinstance(hook, Hook) else None


def hooked(model: nnx.Module) -> list[tuple[str, Any, Hook]]:
    """The path, the layer and the hook of each converted layer."""
    return [(path, m, hook) for path, m in modules(model) if (hook := hook_of(m)) is not None]


def converted(model: nnx.Module) -> list[tuple[str, Any, Hook]]:
    """`hooked`, for a model that must have such a layer."""
    if not (found := hooked(model)):
        raise ValueError("No layer of this model has a recipe. Call mxjax.nnx.convert first.")
    return found
