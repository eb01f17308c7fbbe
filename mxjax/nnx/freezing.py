"""Swaps a converted model's weights for packed ones."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec

from mxjax._src.quantize.array import MXArray
from mxjax._src.training import dot
from mxjax._src.training.patterns import Patterns, assign
from mxjax._src.training.recipe import Matmul, Recipe
from mxjax.nnx.hooks import converted, hook_of, is_frozen, kind_of, stack_shape
from mxjax.nnx.placement import Repacking, Spec, on_explicit_mesh, part_specs, placed


class Packed(nnx.Variable[MXArray]):
    """A frozen layer's `kernel`: an `MXArray` `[..., in, out]`. It is not a `Param`."""

    def __getitem__(self, index: Any) -> Any:
        return self.get_value() if index is ... else super().__getitem__(index)

    @property
    def sharding(self) -> Any:
        """Each part's sharding. Without one, `nnx.eval_shape` would take this for an array."""
        return jax.tree.map(lambda part: getattr(part, "sharding", None), self.get_value())

    def replace(self, *args: Any, **kwargs: Any) -> Any:
        """As for any variable, but the spec of `nnx.get_partition_spec` is fitted to each part."""
        matrices = self.get_value()
        if args and isinstance(args[0], PartitionSpec) and isinstance(matrices, MXArray):
            args = (part_specs(matrices, args[0]), *args[1:])
        return super().replace(*args, **kwargs)


def freeze(model: nnx.Module, *, exclude: Patterns = ()) -> list[str]:
    """Stores each converted layer's weights as its recipe quantises them, in place.

    The outputs keep their bits. Gradients still reach the inputs and every other parameter.
    Layers that shared a tensor scale keep it, and kernels keep their metadata and their sharding.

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
    """Makes `matrices` the weights of a layer that is not frozen yet."""
    repacking, (shape, _, axes) = _repacking(layer, matrices), _arrangement(layer)
    dtype = layer.kernel.get_value().dtype
    packed = Packed.from_metadata(placed(matrices, repacking.sharding()), repacking.metadata())
    layer.promote_dtype = _Promote(layer.promote_dtype, shape, dtype, axes)
    layer.kernel = packed
    if getattr(layer, "mask", None) is not None:
        layer.mask = None


def _arrangement(layer: Any) -> tuple[tuple[int, ...], int, tuple[dot.Axes, dot.Axes]]:
    """One kernel's shape; its rank as the matmul gets it; and its contracted and batch axes."""
    kind, shape = kind_of(layer), layer.kernel.get_value().shape[len(stack_shape(layer)) :]
    assert kind is not None
    arranged, contracted, batch = kind.arrange(layer, dot.Frozen(None, shape, None, None))  # type: ignore[arg-type]
    return shape, arranged.ndim, (contracted, batch)


def _repacking(layer: Any, matrices: MXArray) -> Repacking:
    shape, arranged, axes = _arrangement(layer)
    merge = functools.partial(_merged, len(stack_shape(layer)), len(shape), arranged, *axes)
    return Repacking(layer.kernel, matrices, merge)


def _merged(
    stack: int, rank: int, arranged: int, contracted: dot.Axes, batch: dot.Axes, spec: Spec
) -> Spec:
    """A kernel's spec for its matrices. Merged axes are sharded as the first of them that was."""
    spec = (*spec, *[None] * (stack + rank - len(spec)))
    own = (*spec[stack:-1], *[None] * (arranged - rank), spec[-1])  # A convolution gains groups.
    free = [i for i in range(arranged) if i not in contracted + batch]
    groups = [*([i] for i in batch), contracted, free]
    return (*spec[:stack], *(next((own[i] for i in axes if own[i]), None) for axes in groups))


def pack(path: str, layer: Any, forward: Matmul, *, alone: bool = False) -> MXArray:
    """A layer's weights as `forward` quantises them, under its group's scale unless `alone`."""
    kind, kernel, hook = kind_of(layer), layer.kernel[...], hook_of(layer)
    assert kind is not None and hook is not None
    if any(part and part.stochastic for part in (forward.rhs, forward.transform)):
        raise ValueError(
            f"The recipe of {path!r} quantises the weights differently at each call, so no packed "
            "weights give its outputs. Convert to a recipe that rounds them to nearest."
        )

    def one(kernel: Array, mask: Array | None, scale: Array | None) -> MXArray:
        kernel = kernel if mask is None else kernel * mask
        arranged = kind.arrange(layer, kernel.astype(layer.dtype or kernel.dtype))
        return dot.freeze(*arranged, forward, scale)

    function: Callable[..., MXArray] = one
    for _ in stack_shape(layer):
        function = jax.vmap(function)
    if on_explicit_mesh(kernel):  # Blocks may straddle shards.
        function = jax.sharding.auto_axes(function, out_sharding=PartitionSpec())
    mask = getattr(layer, "mask", None)
    scale = hook.share(hook, kernel, len(stack_shape(layer))) if hook.share and not alone else None
    mask = None if mask is None else jnp.broadcast_to(mask, kernel.shape)
    matrices = function(kernel, mask, scale)
    return placed(matrices, _repacking(layer, matrices).sharding())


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
