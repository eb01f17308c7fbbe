"""A convolution as one `dot_general` of patches and weights."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.training.dot import Axes, Dot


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
    **options: Any,
) -> Array:
    """`jax.lax.conv_general_dilated`. Blocks run over a window's positions, channels innermost."""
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
    y = dot(x, w, ((patch, contracted), ((x.ndim - 2,), groups)), **options)
    y = lax.collapse(jnp.moveaxis(y, 0, -2), y.ndim - 2)
    y = y.transpose(np.argsort([out[0], *out[2:], out[1]]).tolist())
    return y if out_sharding is None else jax.reshard(y, out_sharding)


def grouped(kernel: Any, groups: int) -> tuple[Any, Axes, Axes]:
    """A kernel `[*window, in, out]` with its groups apart, and its contracted and batch axes."""
    *leading, outputs = kernel.shape
    contracted = tuple(range(len(leading)))
    return kernel.reshape(*leading, groups, outputs // groups), contracted, (len(leading),)
