"""A convolution as one `dot_general` of patches and weights."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.training.dot import Axes, Dot

FEW = 8  # Sets of inputs. Each costs a matmul.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """Which inputs a masked kernel `[..., *window, in, out]` can see.

    Attributes:
        traced: Its values, if they are not known.
        known: Otherwise its shape, and a byte for each value.
    """

    traced: Array | None
    known: tuple[tuple[int, ...], bytes] | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, mask: Any, rank: int) -> Mask:
        """From a mask for kernels of `rank` axes, or for a stack of them."""
        if isinstance(mask, jax.core.Tracer):
            return cls(mask != 0, None)
        seen = np.asarray(mask) != 0
        seen = seen.any(tuple(range(seen.ndim - rank)))
        return cls(None, (seen.shape, seen.tobytes()))

    def apart(self, kernel: Any, product: Callable[[Array], Array]) -> Array:
        """Each output of `product`, when it is given the inputs `[*window, in]` that that sees."""
        seen: Any = np.ndarray(self.known[0], bool, self.known[1]) if self.known else self.traced
        seen = seen.__array_namespace__().broadcast_to(seen, kernel.shape)
        owners = _owners(seen.reshape(-1, outputs := kernel.shape[-1]))
        if isinstance(kernel, Array):  # The layer may have been given another mask since.
            seen = seen | (kernel != 0)

        def seeing(index: Any) -> Array:
            return product((seen & jnp.broadcast_to(owners == index, seen.shape)).any(-1))

        def add(y: Array, index: Any) -> Array:
            return jnp.where(jnp.broadcast_to(owners == index, y.shape), seeing(index), y)

        def loop(count: int, y: Array) -> Array:
            step = jax.checkpoint(lambda y, index: (add(y, index), None))
            return lax.scan(step, y, np.arange(1, count, dtype=np.int32))[0]

        first, count = seeing(0), owners.max() + 1
        if not self.known:
            loops = [functools.partial(loop, min(most, outputs)) for most in (FEW, outputs)]
            return lax.switch((count > jnp.int32([1, FEW])).sum(), [lambda y: y, *loops], first)
        return loop(count, first) if count > FEW else functools.reduce(add, range(1, count), first)


def _owners(seen: Any) -> Any:
    """For `[inputs, outputs]`, a number for each output's set of inputs.

    Causal masks have nested sets. Many sets that are not nested only prune, and count as one.
    """
    xp, ones = seen.__array_namespace__(), seen.astype(np.float32)
    within = ones.T @ (1 - ones) == 0
    first = (within & within.T).argmax(1)
    numbers = xp.cumsum(first == xp.arange(len(first)), dtype=np.int32) - 1
    return xp.where((numbers[-1] < FEW) | (within | within.T).all(), numbers[first], 0)


def conv_through(
    dot: Dot,
    lhs: Array,
    rhs: Any,
    window_strides: Sequence[int],
    padding: Any,
    *,
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    out_sharding: Any = None,
    mask: Mask | None = None,
    **options: Any,
) -> Array:
    """`jax.lax.conv_general_dilated`. Blocks run over a window's positions, channels innermost.

    What a `mask` hides is zeroed first, so that it cannot set the scale of what is seen.
    """
    check = functools.partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
    )
    shape = jax.eval_shape(check, *(jax.ShapeDtypeStruct(t.shape, "f4") for t in (lhs, rhs))).shape
    (batch, channels, *space), (outputs, inputs, *window), out = dimension_numbers
    x = lhs.transpose(batch, *space, channels)
    if (order := [*window, inputs, outputs]) != sorted(order):
        rhs = rhs.transpose(order)
    sizes, counts = rhs.shape[:-2], [shape[i] for i in out[2:]]
    if isinstance(padding, str):
        spans = [(size - 1) * step + 1 for size, step in zip(sizes, rhs_dilation, strict=True)]
        padding = lax.padtype_to_pads(x.shape[1:-1], spans, window_strides, padding)
    edges = [(low, high, n - 1) for (low, high), n in zip(padding, lhs_dilation, strict=True)]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    # Slices copy bits. Patches taken by a convolution would spread an infinity, or pass TF32.
    for axis, (size, count, stride, step) in enumerate(
        zip(sizes, counts, window_strides, rhs_dilation, strict=True), 1
    ):
        starts = range(0, size * step, step)
        before = (slice(None),) * axis
        x = jnp.stack([x[*before, slice(i, i + count * stride, stride)] for i in starts], -2)
    x = x.reshape(*x.shape[:-1], feature_group_count, rhs.shape[-2])
    w, contracted, groups = grouped(rhs, feature_group_count)
    patch = (*range(len(sizes) + 1, x.ndim - 2), x.ndim - 1)

    def product(patches: Array) -> Array:
        y = dot(patches, w, ((patch, contracted), ((x.ndim - 2,), groups)), **options)
        return lax.collapse(jnp.moveaxis(y, 0, -2), y.ndim - 2)

    def seeing(pattern: Array) -> Array:
        return product(jnp.where(jnp.broadcast_to(pattern[..., None, :], x.shape), x, 0))

    y = product(x) if mask is None else mask.apart(rhs, seeing)
    y = y.transpose(np.argsort([out[0], *out[2:], out[1]]).tolist())
    return y if out_sharding is None else jax.reshard(y, out_sharding)


def grouped(kernel: Any, groups: int) -> tuple[Any, Axes, Axes]:
    """A kernel `[*window, in, out]` with its groups apart, and its contracted and batch axes."""
    *leading, outputs = kernel.shape
    contracted = tuple(range(len(leading)))
    return kernel.reshape(*leading, groups, outputs // groups), contracted, (len(leading),)
