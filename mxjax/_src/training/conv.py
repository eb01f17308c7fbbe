"""A convolution as one `dot_general` of patches and weights."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.training.dot import Axes, Dot

MOST_PATTERNS = 8  # Each costs a matmul.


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
    def of(cls, mask: Any, rank: int) -> "Mask":
        """From a mask for kernels of `rank` axes, or for a stack of them."""
        if isinstance(mask, jax.core.Tracer):
            return cls(mask != 0, None)
        seen = np.asarray(mask) != 0
        seen = seen.any(tuple(range(seen.ndim - rank)))
        return cls(None, (seen.shape, seen.tobytes()))

    def patterns(self, kernel: Any) -> tuple[Array, np.ndarray]:
        """The distinct sets `[count, *window, in]` that outputs see, and each output's."""
        seen: Any = np.ndarray(self.known[0], bool, self.known[1]) if self.known else self.traced
        owners = np.zeros(kernel.shape[-1], int)
        if self.known:
            columns = np.broadcast_to(seen, kernel.shape).reshape(-1, len(owners))
            sets, found = np.unique(columns, axis=1, return_inverse=True)
            if sets.shape[1] <= MOST_PATTERNS:
                owners = found.ravel()
            elif (sets[:, :-1] <= sets[:, 1:]).all():  # Each holds the last, as in a causal model.
                warnings.warn(
                    f"This convolution's mask gives its outputs {sets.shape[1]} nested sets of "
                    f"inputs. With more than {MOST_PATTERNS}, an input that is hidden from one "
                    "output can still change it, through a shared scale. If the layer must be "
                    "causal, exclude it.",
                    stacklevel=2,
                )
        seen = jnp.broadcast_to(seen, kernel.shape)
        if isinstance(kernel, Array):  # The layer may have been given another mask since.
            seen |= kernel != 0
        return jnp.stack([seen[..., owners == i].any(-1) for i in np.unique(owners)]), owners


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

    if mask is None:
        y = product(x)
    else:
        patterns, owners = mask.patterns(rhs)
        each = jnp.moveaxis(jax.vmap(seeing)(patterns), 0, -2)
        y = each[..., owners, np.arange(len(owners))]
    y = y.transpose(np.argsort([out[0], *out[2:], out[1]]).tolist())
    return y if out_sharding is None else jax.reshard(y, out_sharding)


def grouped(kernel: Any, groups: int) -> tuple[Any, Axes, Axes]:
    """A kernel `[*window, in, out]` with its groups apart, and its contracted and batch axes."""
    *leading, outputs = kernel.shape
    contracted = tuple(range(len(leading)))
    return kernel.reshape(*leading, groups, outputs // groups), contracted, (len(leading),)
