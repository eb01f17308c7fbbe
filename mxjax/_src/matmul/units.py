"""Hands quantised tensors of any layout to the matrix units."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import codes
from mxjax._src.formats.packing import resize
from mxjax._src.quantize.parts import Parts
from mxjax._src.units.accumulate import checked_path
from mxjax._src.units.model import Input, Model
from mxjax._src.units.operand import Operand
from mxjax._src.xla.fusion import materialize, transposed


def run(
    function: Callable[[Operand, Operand, Array, Any, str | None], Array],
    a: Parts,
    b: Parts,
    c: Array | None,
    model: Model | None,
    platform: str | None,
) -> Array:
    """Applies a function of `[batch, K, rows]` operands to tensors whose leading axes broadcast."""
    if model is not None:
        model = checked_path(model, a.blocks.format, b.blocks.format)
    left, right = _matrices(a), _matrices(b)
    batch = jnp.broadcast_shapes(left[0].shape[:-2], right[0].shape[:-2])
    m, n = left[0].shape[-1], right[0].shape[-1]
    start = jnp.zeros_like(left[0], jnp.int32, ()) if c is None else codes.widen(c)
    start = jnp.broadcast_to(start, (*batch, m, n))
    count = math.prod(batch)
    shared = right[0].ndim == 2  # Then the batch is only more rows for the same b.

    def stack(x: Array, is_left: bool) -> Array:
        if not shared:
            return jnp.broadcast_to(x, batch + x.shape[-2:]).reshape(count, *x.shape[-2:])
        return jnp.moveaxis(x, -2, 0).reshape(1, x.shape[-2], count * m) if is_left else x[None]

    def operand(parts: Parts, elements: Array, scales: Array | None, is_left: bool) -> Operand:
        return Operand.of(
            stack(elements, is_left),
            None if scales is None else stack(scales, is_left),
            Input.of(parts.blocks.format),
            signed=model is None or model.signed_scales,
        )

    flat = start.reshape((1, count * m, n) if shared else (count, m, n))
    result = function(operand(a, *left, True), operand(b, *right, False), flat, model, platform)
    return result.reshape(start.shape)


def _matrices(parts: Parts) -> tuple[Array, Array | None]:
    """Codes `[..., K, rows]`, and scale codes with one for each row even under tiles."""
    blocks, scales = parts.blocks, parts.scales.block

    def k_first(x: Array) -> Array:
        return x if blocks.axis == -2 else transposed(x)

    elements = k_first(materialize(blocks.join(parts.code.astype(jnp.uint8))))
    if scales is not None:
        scales = k_first(scales.squeeze(blocks.within).astype(jnp.uint8))
        if blocks.format.tiled:
            scales = resize(jnp.repeat(scales, blocks.size, -1), -1, elements.shape[-1])
    return elements, scales
