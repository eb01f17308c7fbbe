"""Swaps a converted model's weights for packed ones, and back."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.ops import dequantize
from mxjax._src.training import dot
from mxjax._src.training.custom import invert_transform
from mxjax._src.training.patterns import Patterns, assign
from mxjax._src.training.recipe import Matmul, Recipe
from mxjax.nnx import parameters
from mxjax.nnx.hooks import hook_of, hooked, is_frozen, is_packed, kind_of, modules, stack_shape
from mxjax.nnx.paths import joined
from mxjax.nnx.placement import (
    HOOKS,
    Repacking,
    Spec,
    on_explicit_mesh,
    padded,
    part_specs,
    placed,
    respecified,
    shard_count,
    sharding_of,
)
from mxjax.nnx.reaching import converted, included


class Packed(nnx.Variable[MXArray]):
    """A frozen layer's `kernel`: an `MXArray` `[..., in, out]`. It is not a `Param`."""

    def __getitem__(self, index: Any) -> Any:
        return self.get_value() if index is ... else super().__getitem__(index)

    @property
    def sharding(self) -> Any:
        """Each part's sharding. Without one, `nnx.eval_shape` would take this for an array."""
        return jax.tree.map(lambda part: getattr(part, "sharding", None), self.get_value())

    def replace(self, *args: Any, **kwargs: Any) -> Any:
        """Returns a copy, in which a spec of `nnx.get_partition_spec` is fitted to each part."""
        matrices = self.get_value()
        if args and isinstance(args[0], PartitionSpec) and isinstance(matrices, MXArray):
            args = (part_specs(matrices, args[0]), *args[1:])
        return super().replace(*args, **kwargs)


def freeze(model: nnx.Module, *, exclude: Patterns = ()) -> list[str]:
    """Stores each converted layer's weights as its recipe quantises them, in place.

    The outputs keep their bits. Gradients still reach the inputs and every other parameter.
    Layers that shared a tensor scale keep it, and kernels keep their metadata and their sharding.

    Returns:
        The paths of the layers and included parameters that were frozen: those whose recipe
        quantises the weights. A parameter that is also used otherwise, as an embedding is, stays.

    Raises:
        ValueError: If there are none, or if one's outputs cannot come from packed weights.

    Examples:
        >>> import mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import nnx as mxnn
        >>> layer = mxnn.Linear(32, 32, recipe=mx.recipes.qat("mxfp4"), rngs=nnx.Rngs(0))
        >>> _ = mxnn.freeze(layer)
        >>> layer.kernel[...]
        MXArray(mxfp4[32,32], axis=-2, 544 bytes)
    """
    found = converted(model)
    own = {p.path: p for p in included(model) if p.recipe.forward.rhs and not is_packed(p.variable)}
    layers = {
        path: (layer, hook.recipe.forward)
        for path, layer, hook in hooked(model)
        if kind_of(layer) and hook.recipe.forward.rhs and not is_frozen(layer)
    }
    if not layers and not own:
        raise ValueError(
            "No layer is left whose recipe quantises its weights in the forward pass. Convert the "
            "model with one that does, such as recipes.qat('mxfp4')."
        )
    wanted = assign(Recipe(), exclude, [*layers, *own], [path for path, _, _ in found])
    for path, module in modules(model):
        inner = joined(path, "layer_instance")
        if isinstance(module, nnx.WeightNorm | nnx.SpectralNorm) and (
            held := [p for p in layers if wanted[p] and f"{p}.".startswith(f"{inner}.")]
        ):
            raise ValueError(
                f"{type(module).__name__} rewrites the weights of {held[0]!r} at each call, so "
                "they cannot be packed. Exclude that layer, or take it out of its wrapper."
            )
    packed = {path: pack(path, *layers[path]) for path in layers if wanted[path]}
    for path in filter(wanted.get, own):
        _check_constant(path, own[path].recipe.forward, own[path].partly)
        if (matrices := parameters.packed(own[path])) is not None:
            packed[path] = matrices
    for path, matrices in packed.items():
        if path in own:
            parameters.install(own[path], matrices, Packed)
        else:
            install(layers[path][0], matrices)
    return list(packed)


def _check_constant(path: str, forward: Matmul, partly: bool) -> None:
    if any(part and part.stochastic for part in (forward.rhs, forward.transform)):
        raise ValueError(
            f"The recipe of {path!r} quantises the weights differently at each call, so no packed "
            "weights give its outputs. Convert to a recipe that rounds them to nearest."
        )
    if partly:
        raise ValueError(
            f"The last layers of the stack {path!r} are unquantised, and one array cannot hold "
            "both kinds. Convert it without keep_last, or exclude it."
        )


def thaw(model: nnx.Module, *, exclude: Patterns = ()) -> list[str]:
    """Undoes `freeze`, in place: each packed kernel becomes a `Param` of its decoded weights.

    It has the shape, type, metadata and sharding that the kernel had, and any forward transform is
    inverted. The layers keep their recipes, so they can be trained, converted or reverted.

    Returns:
        The paths of the layers that were thawed.

    Raises:
        ValueError: If nothing is frozen, or a pattern matches nothing.

    Examples:
        >>> import mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import nnx as mxnn
        >>> layer = mxnn.Linear(32, 32, recipe=mx.recipes.qat("mxfp4"), rngs=nnx.Rngs(0))
        >>> _ = mxnn.freeze(layer), mxnn.thaw(layer)
        >>> type(layer.kernel).__name__, layer.kernel.shape
        ('Param', (32, 32))
    """
    everything = dict(modules(model))
    layers = {path: m for path, m in everything.items() if kind_of(m) and is_frozen(m)}
    own = [parameter for parameter in included(model) if is_packed(parameter.variable)]
    if not layers and not own:
        raise ValueError("No layer of this model is frozen, so there is nothing to thaw.")
    wanted = assign(Recipe(), exclude, [*layers, *(p.path for p in own)], list(everything))
    paths = [path for path in layers if wanted[path]]
    unpacked = list(map(_unpack, paths, map(layers.get, paths), strict=True))
    for path, (kernel, mask) in zip(paths, unpacked, strict=True):
        layer = layers[path]
        layer.kernel, layer.promote_dtype = kernel, layer.promote_dtype.plain
        if mask is not None:
            layer.mask = nnx.data(mask)
    for parameter in own:
        if wanted[parameter.path]:
            parameters.unpack(parameter)
    return list(filter(wanted.get, wanted))


def install(layer: Any, matrices: MXArray) -> None:
    """Makes `matrices` the weights of a layer that is not frozen yet."""
    repacking, arrangement = _repacking(layer, matrices), arrangement_of(layer)
    dtype, origin = layer.kernel.get_value().dtype, _Origin.of(layer, repacking)
    packed = Packed.from_metadata(placed(matrices, repacking.sharding()), repacking.metadata())
    layer.promote_dtype = _Promote(
        layer.promote_dtype, arrangement.shape, dtype, arrangement.axes, origin
    )
    layer.kernel = packed
    if getattr(layer, "mask", None) is not None:
        layer.mask = None


class Arrangement(NamedTuple):
    """A kernel's `shape`; that shape as the matmul gets it; and its contracted and batch `axes`."""

    shape: tuple[int, ...]
    arranged: tuple[int, ...]
    axes: tuple[dot.Axes, dot.Axes]

    @property
    def groups(self) -> list[dot.Axes]:
        """For each axis of the matrices, the arranged axes that it merges."""
        contracted, batch = self.axes
        free = tuple(i for i in range(len(self.arranged)) if i not in contracted + batch)
        return [*((i,) for i in batch), contracted, free]

    @property
    def matrices(self) -> tuple[int, ...]:
        """Their shape, before any transform."""
        return tuple(math.prod(self.arranged[i] for i in axes) for axes in self.groups)

    def kernel(self, matrices: Array) -> Array:
        """Floats of that shape as a kernel."""
        order = [i for axes in self.groups for i in axes]
        apart = matrices.reshape([self.arranged[i] for i in order])
        return apart.transpose(np.argsort(order).tolist()).reshape(self.shape)

    def merged(self, stack: int, spec: Spec) -> Spec:
        """A kernel's spec for its matrices. Merged axes are sharded as the first one that was."""
        spec = padded(spec, stack + len(self.shape))
        own = (*padded(spec[stack:-1], len(self.arranged) - 1), spec[-1])  # Groups are new.
        return (*spec[:stack], *(next((own[i] for i in g if own[i]), None) for g in self.groups))

    def split(self, spec: Spec, sharding: NamedSharding) -> Spec:
        """A spec of matrices for the kernel. Each entry goes to the first axis that it divides."""
        own = [None] * len(self.arranged)
        for entry, axes in zip(spec, self.groups, strict=True):
            for i in [i for i in axes if self.arranged[i] % shard_count(sharding, entry) == 0][:1]:
                own[i] = entry
        last = len(self.shape) - 1
        return (*own[:last], next(filter(None, own[last:]), None))


def arrangement_of(layer: Any) -> Arrangement:
    """That of a layer's kernel, frozen or not."""
    kind, shape = kind_of(layer), layer.kernel.get_value().shape[len(stack_shape(layer)) :]
    shape = layer.promote_dtype.shape if is_frozen(layer) else shape
    assert kind is not None
    arranged, contracted, batch = kind.arrange(layer, dot.Frozen(None, shape, None, None))  # type: ignore[arg-type]
    return Arrangement(shape, arranged.shape, (contracted, batch))


def _repacking(layer: Any, matrices: MXArray) -> Repacking:
    merge = functools.partial(arrangement_of(layer).merged, len(stack_shape(layer)))
    return Repacking(layer.kernel, matrices, merge)


def pack(path: str, layer: Any, forward: Matmul, *, alone: bool = False) -> MXArray:
    """A layer's weights as `forward` quantises them, under its group's scale unless `alone`."""
    kind, kernel, hook = kind_of(layer), layer.kernel[...], hook_of(layer)
    assert kind is not None and hook is not None
    _check_constant(path, forward, hook.enabled is not None)

    def one(kernel: Array, mask: Array | None, scale: Array | None) -> MXArray:
        kernel = kernel if mask is None else kernel * mask
        arranged = kind.arrange(layer, kernel.astype(layer.dtype or kernel.dtype))
        return dot.freeze(*arranged, forward, scale)

    mask = getattr(layer, "mask", None)
    scale = hook.share(hook, kernel, len(stack_shape(layer))) if hook.share and not alone else None
    mask = None if mask is None else jnp.broadcast_to(mask, kernel.shape)
    matrices = _over_stack(one, layer)(kernel, mask, scale)
    return placed(matrices, _repacking(layer, matrices).sharding())


def _over_stack(function: Callable[..., Any], layer: Any) -> Callable[..., Any]:
    """A function of one layer's weights, for however many are stacked and however sharded."""
    for _ in stack_shape(layer):
        function = jax.vmap(function)
    if on_explicit_mesh(jax.tree.leaves(layer.kernel[...])[0]):  # Blocks may straddle shards.
        return jax.sharding.auto_axes(function, out_sharding=PartitionSpec())
    return function


def _unpack(path: str, layer: Any) -> tuple[nnx.Variable[Array], Array | None]:
    """A frozen layer's kernel as floats, and its mask."""
    arrangement, stack, hook = arrangement_of(layer), stack_shape(layer), hook_of(layer)
    origin, dtype = layer.promote_dtype.origin, layer.promote_dtype.dtype
    assert hook is not None

    def one(matrices: MXArray, mask: Array | None) -> Array:
        w = dequantize(matrices)
        if (transform := hook.recipe.forward.transform) is not None:
            w = invert_transform(transform, w, arrangement.matrices)
        w = arrangement.kernel(w)
        if mask is not None:  # The packed weights hold it already, and the layer applies it again.
            w = jnp.where(mask == 0, 0, w / mask.astype(w.dtype))
        if dtype.itemsize < w.dtype.itemsize:
            w = jnp.clip(w, -float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).max))
        return w.astype(dtype)

    mask = None
    if origin.mask == ():
        warnings.warn(
            f"The mask of {path!r} had no values when the layer was frozen, so it is lost. Set the "
            "layer's mask again before you train it.",
            stacklevel=3,
        )
    elif origin.mask is not None:
        mask = jnp.broadcast_to(np.ndarray(*origin.mask), (*stack, *arrangement.shape))
    kernel = _over_stack(one, layer)(layer.kernel[...], mask)
    return origin.variable(kernel, layer.kernel, arrangement), mask


@dataclasses.dataclass(frozen=True)
class _Origin:
    """What packing takes from a kernel besides its values. Specs leave out any stack's axes.

    Attributes:
        cls: The variable's type.
        metadata: The entries that only floats can have.
        declared: The spec of its `out_sharding`.
        specs: That of the devices which held it, and that of its matrices then.
        mask: The shape, type and bytes of any mask; `()` for one that was abstract.
    """

    cls: Any
    metadata: tuple[tuple[str, Any], ...]
    declared: Spec | None
    specs: tuple[Spec, Spec] | None
    mask: tuple[Any, ...] | None

    @classmethod
    def of(cls, layer: Any, repacking: Repacking) -> _Origin:
        stack, rank = len(stack_shape(layer)), layer.kernel.get_value().ndim
        metadata, sharding = layer.kernel.get_metadata(), sharding_of(layer.kernel)
        # The packed weights have been through whatever reading does, which must not apply twice.
        plain = type(layer.kernel).get_value is nnx.Param.get_value
        variable = type(layer.kernel) if plain else nnx.Param
        kept = tuple((k, metadata[k]) for k in ("ref", *HOOKS[1:]) if k in metadata)

        def own(sharding: Any) -> Spec:
            return padded(getattr(sharding, "spec", sharding), rank)[stack:]

        declared, mask = metadata.get("out_sharding"), getattr(layer, "mask", None)
        specs = None if sharding is None else (own(sharding), repacking.spec(sharding.spec)[stack:])
        mask = mask.get_value() if isinstance(mask, nnx.Variable) else mask
        if isinstance(mask, jax.core.Tracer | jax.ShapeDtypeStruct):
            mask = ()
        elif mask is not None:
            mask = (mask := np.asarray(mask)).shape, mask.dtype, mask.tobytes()
        return cls(variable, kept, own(declared) if declared else None, specs, mask)

    def variable(
        self, kernel: Array, packed: Packed, arrangement: Arrangement
    ) -> nnx.Variable[Array]:
        """The variable of a `kernel` that takes the place of `packed`, on its devices."""
        stack, rank = kernel.ndim - len(arrangement.shape), packed.get_value().ndim
        sharding, metadata = sharding_of(packed), packed.get_metadata() | dict(self.metadata)
        if sharding is not None:
            now = padded(sharding.spec, rank)
            unmoved = self.specs and self.specs[1] == now[stack:]
            known = unmoved and set(jax.tree.leaves(self.specs)) <= set(sharding.mesh.shape)
            own = (
                self.specs[0] if self.specs and known else arrangement.split(now[stack:], sharding)
            )
            kernel = placed(kernel, sharding.update(spec=PartitionSpec(*now[:stack], *own)))
        if (declared := self.declared) is not None:
            metadata["out_sharding"] = respecified(
                metadata.get("out_sharding"), lambda spec: (*spec[:stack], *declared)
            )
        value = jax.new_ref(kernel) if metadata.get("ref") else kernel
        return self.cls.from_metadata(value, metadata)


@dataclasses.dataclass(frozen=True)
class _Promote:
    """A frozen layer's `promote_dtype` hook. It hands the packed weights on to the matmul."""

    plain: Callable[..., Any]
    shape: tuple[int, ...]
    dtype: Any
    axes: Any
    origin: _Origin

    def __call__(self, arrays: tuple[Any, MXArray, Any], **options: Any) -> tuple[Any, ...]:
        inputs, matrices, bias = arrays
        inputs, kernel, bias = self.plain((inputs, jnp.zeros(0, self.dtype), bias), **options)
        return inputs, dot.Frozen(matrices, self.shape, kernel.dtype, self.axes), bias
