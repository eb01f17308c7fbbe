"""Where each Flax layer lets its matmul be replaced, and what replaces it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from mxjax._src.matmul.operand import Operand
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.ops import checked_floats
from mxjax._src.rewriting.rebuild import Turn
from mxjax._src.rewriting.transform import attend
from mxjax._src.training.conv import Mask, conv_through, grouped
from mxjax._src.training.dot import Axes, Dot, layer_dot
from mxjax._src.training.einsum import einsum_through, shared_names
from mxjax._src.training.observer import Observer, Watch
from mxjax._src.training.recipe import Recipe
from mxjax.nnx.code import methods
from mxjax.nnx.streams import draw
from mxjax.nnx.subclassing import own_class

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
    return _kind(own_class(layer))


@functools.lru_cache(maxsize=1024)
def _kind(cls: type) -> Kind | None:
    """A subclass's own `__call__` has no hook, unless the subclass hands on to one."""
    for base, kind in KINDS.items():
        if issubclass(cls, base):
            own = methods(None, cls, (base,))
            ways = {"super", base.__name__, f"self.{kind.attribute}", hook_of.__name__}
            hands_on = any(ways & reading.names for reading in own.values())
            return kind if hands_on or "__call__" not in own else None
    return None


def hook_name(layer: Any) -> str | None:
    """The attribute that holds a layer's hook, if it has one."""
    if isinstance(layer, nnx.MultiHeadAttention):
        return "attention_fn"
    return (kind := kind_of(layer)) and kind.attribute


def is_packed(x: Any) -> bool:
    """Whether `x` is a variable of packed weights."""
    return isinstance(x, nnx.Variable) and isinstance(x.get_raw_value(), MXArray)


def is_frozen(layer: Any) -> bool:
    """Whether a layer's weights are packed."""
    return is_packed(getattr(layer, "kernel", None))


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
    """The static tensor scale of a layer's activations. It is not a `Param`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from mxjax import nnx as mxnn
        >>> state = nnx.State({"w": nnx.Param(jnp.ones(2)), "s": mxnn.InputScale(jnp.ones(()))})
        >>> list(nnx.filter_state(state, mxnn.InputScale))
        ['s']
    """


class PerLayer(nnx.Variable[Array]):
    """What each layer of a stack must know of its place. Scan or map over it with the layers.

    Examples:
        >>> from flax import nnx
        >>> from mxjax import nnx as mxnn
        >>> axes = nnx.StateAxes({(nnx.Param, nnx.RngState, mxnn.PerLayer): 0, ...: None})
    """


class Controls(nnx.Module):
    """What any converted module has.

    Attributes:
        rounding: A stochastic recipe's random stream.
        enabled: Whether to quantise, if that is decided as the model runs.
        watcher: An observer, and the path by which it knows the module.
        index: Its place in a stack, while it is watched.
    """

    def __init__(self, rounding: nnx.RngStream | None) -> None:
        self.rounding = rounding
        self.enabled: PerLayer | None = nnx.data(None)
        self.watcher: tuple[Observer, str] | None = nnx.static(None)
        self.index: PerLayer | None = nnx.data(None)

    @property
    def recipes(self) -> list[Recipe]:
        raise NotImplementedError

    def key(self, recipes: Iterable[Recipe], args: Iterable[Any]) -> Array | None:
        """The key for a call on `args`, if any of its recipes needs one."""
        if self.rounding is None or not (noisy := [r for r in recipes if r.stochastic]):
            return None
        operands = [x for x in args if isinstance(x, Array)]
        return draw(self.rounding, operands, forward=any(r.forward.stochastic for r in noisy))

    def watch(self) -> Watch | None:
        """What the matmuls report to."""
        index = () if self.index is None else tuple(_own(self.index, 1))
        return None if self.watcher is None else Watch(index, *self.watcher)

    def either(self, quantised: Callable[[], Any], plain: Callable[[], Any]) -> Any:
        """The result of the first, unless the module is not `enabled`."""
        if self.enabled is None:
            return quantised()
        return lax.cond(_own(self.enabled, 0), quantised, plain)


def _own(variable: PerLayer, rank: int) -> Array:
    if variable.ndim > rank:
        raise ValueError(
            "A stacked layer was called without its place in the stack. Scan or map over all of "
            "the layers' state, or add mxjax.nnx.PerLayer: 0 to the nnx.StateAxes."
        )
    return variable[...]


class Hook(Controls):
    """Stands in for a layer's `plain` function.

    Attributes:
        share: If its weights share a tensor scale, gives that scale from the hook and the weights.
        input_scale: In place of the tensor scale that the activations would get.
        mask: A convolution's, as it was when the layer was converted.
    """

    def __init__(
        self,
        plain: Any,
        through: Any,
        recipe: Recipe,
        rounding: nnx.RngStream | None,
        mask: Mask | None = None,
    ) -> None:
        super().__init__(rounding)
        self.plain, self.through, self.recipe = plain, through, recipe
        self.share: Callable[..., Array] | None = None
        self.input_scale: InputScale | None = nnx.data(None)
        self.mask = nnx.data(mask)

    @property
    def recipes(self) -> list[Recipe]:
        return [self.recipe]

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        def plain() -> Array:
            return (lax.dot_general if self.plain is None else self.plain)(*args, **kwargs)

        if self.recipe == Recipe() and self.watcher is None:
            return plain()
        key, watch = self.key(self.recipes, args), self.watch()

        def dot(x: Any, w: Any, *rest: Any, **options: Any) -> Array:
            if self.input_scale is not None:
                x = Operand(checked_floats(x), self.input_scale[...].astype(jnp.float32))
            return layer_dot(self.recipe, key, watch)(x, self.scaled(w), *rest, **options)

        def quantised() -> Array:
            if self.through is None:
                return attend(self.plain, self.recipe, Turn(key, watch), *args, **kwargs)
            mask = {} if self.mask is None else {"mask": self.mask}
            return self.through(dot, *args, **kwargs, **mask)

        return self.either(quantised, plain)

    def scaled(self, weights: Any) -> Any:
        """The weights, with the tensor scale of their group if they have one and are floats."""
        if self.share is None or not isinstance(weights, Array | np.ndarray):
            return weights
        return Operand(jnp.asarray(weights), self.share(self, weights))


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
