"""A GPU's own block-scaled matmul, which takes codes and scales in place of decoded floats."""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import FORMATS
from mxjax._src.formats.packing import pack, resize
from mxjax._src.matmul.operand import Operand, product_shape
from mxjax._src.quantize.packed import ml_dtype
from mxjax._src.units.model import Input

Product = Callable[[Array, Array, Array, Array], Array]


def _scaled_dot(a: Array, b: Array, a_scales: Array, b_scales: Array) -> Array:
    return lax.scaled_dot(
        a,
        b,
        lhs_scale=a_scales,
        rhs_scale=b_scales,
        dimension_numbers=(((2,), (2,)), ((0,), (0,))),
        preferred_element_type=jnp.float32,
    )


def _block_scaled_dot(a: Array, b: Array, a_scales: Array, b_scales: Array) -> Array:
    """The call that `jax.nn.scaled_matmul` makes. JAX cannot lower that inside a primitive."""
    axes = {"lhs_batch_dimensions": [0], "rhs_batch_dimensions": [0], "dequantize_type": "F32"}
    return jax.ffi.ffi_call(
        "__op$block_scaled_dot",
        jax.ShapeDtypeStruct((*a.shape[:2], b.shape[1]), jnp.float32),
        vmap_method="sequential",
        custom_call_api_version=2,
        legacy_backend_config=json.dumps({"scaled_dot_backend_config": axes}),
    )(a, b, a_scales, b_scales)


class Path(NamedTuple):
    """Operands that a product takes without rounding them, on a platform."""

    platform: str
    formats: tuple[str, ...]
    product: Product

    def takes(self, x: Operand) -> bool:
        if x.format is None or 0 in x.shape:
            return False
        return Input.of(x.format.along(x.axis)) in (Input.of(FORMATS[n]) for n in self.formats)


FP8 = ("mxfp8_e4m3", "mxfp8_e5m2")
PATHS = [
    Path("cuda", (*FP8, "mxfp4"), _scaled_dot),
    Path("cuda", ("nvfp4",), _block_scaled_dot),
    Path("rocm", FP8, _scaled_dot),
    Path("rocm", ("mxfp4",), _scaled_dot),
]


def matmul(a: Operand, b: Operand, c: Array | None, otherwise: Callable[..., Array]) -> Array:
    """Leaves tensor scales out. Where no path takes the operands, it is `otherwise(a, b, c)`."""
    paths = {
        path.platform: functools.partial(multiply, path.product)
        for path in PATHS
        if path.takes(a) and path.takes(b)
    }
    return lax.platform_dependent(a, b, c, default=otherwise, **paths)


def multiply(product: Product, a: Operand, b: Operand, c: Array | None) -> Array:
    """Gives `product` one batch axis, and both operands by rows."""
    (x, x_scales), (w, w_scales) = _by_rows(a), _by_rows(b)
    shape = product_shape(a, b)

    def stacked(y: Array) -> Array:
        if w.ndim == 2:
            return y.reshape(1, -1, y.shape[-1])
        return lax.collapse(jnp.broadcast_to(y, shape[:-2] + y.shape[-2:]), 0, -2)

    total = product(*map(stacked, (x, w, x_scales, w_scales))).reshape(shape)
    return total if c is None else total + c.astype(jnp.float32)


def _by_rows(x: Operand) -> tuple[Array, Array]:
    """Elements and scales in JAX's narrow types, with whole blocks along the last axis."""
    (elements, scales), format = x.codes(), x.format
    assert format and format.scale and format.block and scales is not None
    elements, scales = (y if x.axis == -1 else y.mT for y in (elements, x.untiled(scales)))
    elements = resize(elements, -1, scales.shape[-1] * (format.along(x.axis).block_size or 1))
    # Without the barrier XLA moves a transpose into the product, which then takes a slower form.
    words = lax.optimization_barrier(pack(elements, format.element.bits))
    element_type, scale_type = (jnp.dtype(ml_dtype(y)) for y in (format.element, format.scale))
    elements = lax.bitcast_convert_type(words, element_type).reshape(elements.shape)
    return elements, scales.astype(jnp.uint8).view(scale_type)
