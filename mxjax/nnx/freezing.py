"""Swaps a converted model's weights for packed ones."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxjax.nnx.hooks import converted, kind_of, stack_shape
from mxjax.ops.array import MXArray
from mxjax.training import dot
from mxjax.training.patterns import Patterns, assign
from mxjax.training.recipe import Matmul, Recipe


class Packed(nnx.Variable[MXArray]):
    """A frozen layer's `kernel`: an `MXArray` `[..., in, out]`. It is not a `Param`."""

    def __getitem__(self, index: Any) -> Any:
        return self.get_value() if index is ... else super().__getitem__(index)


def is_frozen(layer: Any) -> bool:
    return isinstance(getattr(layer, "kernel", None), Packed)


def freeze(model: nnx.Module, *, exclude: Patterns = ()) -> list[str]:
    """Stores each converted layer's weights as its recipe quantises them, in place.

    The outputs keep their bits. Gradients still reach the inputs and every other parameter.

    Returns:
        The paths of the layers that were frozen: those whose recipe quantises the weights.

    Examples:
        >>> from mxjax import recipes
        >>> from mxjax.nnx import Linear
        >>> layer = Linear(64, 8, recipe=recipes.qat("mxfp4"), rngs=nnx.Rngs(0))
        >>> _ = freeze(layer)
        >>> layer.kernel[...]
        MXArray(mxfp4[64,8], axis=-2, 272 bytes)
    """
    found = converted(model)
    layers = {
        path: (layer, hook.recipe.forward)
        for path, layer, hook in found
        if kind_of(layer) and hook.recipe.forward.rhs and not is_frozen(layer)
    }
    if not layers:
        raise ValueError(
            "No layer is left whose recipe quantises its weights in the forward pass. Convert the "
            "model with one that does, such as recipes.qat('mxfp4')."
        )
    wanted = assign(Recipe(), exclude, list(layers), [path for path, _, _ in found])
    packed = {path: pack(path, *layers[path]) for path in layers if wanted[path]}
    for path, matrices in packed.items():
        install(layers[path][0], matrices)
    return list(packed)


def install(layer: Any, matrices: MXArray) -> None:
    """Makes `matrices` a layer's weights."""
    if not is_frozen(layer):
        kind, kernel = kind_of(layer), layer.kernel.get_value()
        assert kind is not None
        shape = kernel.shape[len(stack_shape(layer)) :]
        _, *axes = kind.arrange(layer, dot.Frozen(None, shape, None, None))  # type: ignore[arg-type]
        layer.promote_dtype = _Promote(layer.promote_dtype, shape, kernel.dtype, tuple(axes))
    layer.kernel = Packed(matrices)
    if getattr(layer, "mask", None) is not None:
        layer.mask = None


def pack(path: str, layer: Any, forward: Matmul) -> MXArray:
    """A layer's weights as `forward` quantises them."""
    kind, kernel = kind_of(layer), layer.kernel[...]
    assert kind is not None
    if any(part and part.stochastic for part in (forward.rhs, forward.transform)):
        raise ValueError(
            f"The recipe of {path!r} quantises the weights differently at each call, so no packed "
            "weights give its outputs. Convert to a recipe that rounds them to nearest."
        )

    def one(kernel: Array, mask: Array | None) -> MXArray:
        kernel = kernel if mask is None else kernel * mask
        return dot.freeze(*kind.arrange(layer, kernel.astype(layer.dtype or kernel.dtype)), forward)

    function: Callable[..., MXArray] = one
    for _ in stack_shape(layer):
        function = jax.vmap(function)
    mask = getattr(layer, "mask", None)
    return function(kernel, None if mask is None else jnp.broadcast_to(mask, kernel.shape))


@dataclasses.dataclass(frozen=True)
class _Promote:
    """A frozen layer's `promote_dtype` hook. It hands the packed weights on to the matmul."""

    plain: Callable[..., Any]
    shape: tuple[int, ...]
    dtype: Any
    axes: Any

    def __call__(self, arrays: tuple[Any, MXArray, Any], **options: Any) -> tuple[Any, ...]:
        inputs, matrices, bias = arrays
        inputs, kernel, bias = self.plain((inputs, jnp.zeros(0, self.dtype), bias), **options)
        return inputs, dot.Frozen(matrices, self.shape, kernel.dtype, self.axes), bias
