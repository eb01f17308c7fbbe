"""The scaled matmul primitive."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from mxjax._src.formats import floats
from mxjax._src.matmul import backend, native, units
from mxjax._src.matmul.operand import Operand, product_shape
from mxjax._src.quantize.array import MXArray, load
from mxjax._src.quantize.blocks import align_leading
from mxjax._src.quantize.ops import FLOATS, checked_floats, dequantize_tangent, weighted
from mxjax._src.quantize.torch_tensors import from_torch
from mxjax._src.units.devices import (
    ON_BACKEND,
    Arithmetic,
    Device,
    HardwareLike,
    as_arithmetic,
    as_device,
)
from mxjax._src.units.matmul import CPU_TILES, LARGE_TILES, certain_outputs, multiply
from mxjax._src.xla.primitive import Primitive
from mxjax._src.xla.sharding import product_spec, sharded, spec_of


def scaled_matmul(
    a: MXArray | ArrayLike,
    b: MXArray | ArrayLike,
    c: ArrayLike | None = None,
    *,
    hardware: HardwareLike = None,
) -> Array:
    """`c + a @ b` in float32, for quantised or 16-bit matrices.

    Args:
        a: Shape `[..., M, K]`: an `MXArray` blocked along axis -1, or bfloat16 or float16.
        b: Shape `[..., K, N]`, likewise along axis -2. Leading axes broadcast. Where only one
            operand has a 16-bit type or TF32, a device gets the other decoded to that.
        c: The accumulator's starting value, which broadcasts to `[..., M, N]`. Tensor scales
            multiply the finished accumulator, so operands that have them take no `c`.
        hardware: How products are added: `None` for the backend's own float32 matmul, `"native"`
            for a GPU's block-scaled one where that fits, `"ideal"` for the exact sum rounded once,
            a `mxjax.hardware.Model` or its name, or a `Kernel`.

    Returns:
        float32 `[..., M, N]`.

    Raises:
        TypeError: If an operand is float32, or no float at all.
        ValueError: If the shapes do not fit, or the device cannot multiply these formats.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> a = mx.quantize(jnp.ones((1, 64)), "mxfp8")
        >>> b = mx.quantize(jnp.ones((64, 2)), "mxfp4", axis=0)
        >>> print(mx.scaled_matmul(a, b))
        [[64. 64.]]
    """
    return matmul(*checked_operands(a, b, c), hardware=as_arithmetic(hardware))


def certain(
    a: MXArray | ArrayLike,
    b: MXArray | ArrayLike,
    c: ArrayLike | None = None,
    *,
    hardware: Device | str,
) -> Array:
    """For each output of `scaled_matmul`, whether the unit reaches it without ever rounding.

    Such an output is the exact sum. It holds for any grouping, order and rounding modes, given
    adders as wide as the model's, so it can be trusted even where the model is only inferred. The
    test is sufficient but not necessary, and speaks of the accumulator, before any tensor scale.

    Returns:
        Booleans `[..., M, N]`.

    Raises:
        TypeError: As `scaled_matmul` does.
        ValueError: Likewise; or if `hardware` is no device, or applies the scales outside its unit.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> a = mx.quantize(jnp.array([[1.0, 1.0], [1.0, 2**-14]]), "mxfp8")
        >>> b = mx.quantize(jnp.ones((2, 1)), "mxfp8", axis=0)
        >>> print(mx.hardware.certain(a, b, hardware="gfx950").T)
        [[ True False]]
    """
    return _certain_p(*checked_operands(a, b, c), device=as_device(hardware, "certain"))[0]


def matmul(
    a: Operand,
    b: Operand,
    c: Array | None = None,
    *,
    hardware: Arithmetic,
    length: Array | None = None,
) -> Array:
    """Contracts each operand's blocked axis, which may be either of its last two.

    Where that axis is really a traced `length` and then zeros, a kernel splits only that much.
    """
    return scaled_matmul_p(a, b, c, length, hardware=hardware)[0]


def checked_operands(
    a: MXArray | ArrayLike, b: MXArray | ArrayLike, c: ArrayLike | None
) -> tuple[Operand, Operand, Array | None]:
    """The arguments of `scaled_matmul`, once they are known to fit together."""
    x, y = operands = _checked_operand("a", a, -1), _checked_operand("b", b, -2)
    if x.shape[-1] != y.shape[-2]:
        raise ValueError(
            f"Shapes must be [..., M, K] and [..., K, N]; got {x.shape} and {y.shape}."
        )
    shape = product_shape(x, y)
    if c is None:
        return *operands, None
    if x.multiplier() is not None or y.multiplier() is not None:
        raise ValueError(
            "Tensor scales multiply the finished accumulator, so they would scale c too. "
            "Add c to the result instead."
        )
    c = jnp.asarray(from_torch(c), jnp.float32 if isinstance(c, int | float) else None)
    if c.dtype not in FLOATS:
        raise TypeError(f"c must be float32, or a narrower float; got {c.dtype}. Convert it.")
    fits = all(n in (1, m) for n, m in zip(c.shape[::-1], shape[::-1], strict=False))
    if c.ndim > len(shape) or not fits:
        raise ValueError(f"c must broadcast to the result's shape {shape}; got {c.shape}.")
    return *operands, c


def _checked_operand(name: str, x: MXArray | ArrayLike, axis: int) -> Operand:
    if isinstance(x, MXArray):
        x.check()
    elif (x := checked_floats(x)).dtype == jnp.float32:
        raise TypeError(
            f"{name} must be an MXArray, bfloat16 or float16; got float32. Call quantize({name}, "
            f"format, axis={axis}), where the format may be 'tf32', or use dot_general with a "
            "recipe."
        )
    if x.ndim < 2:
        raise ValueError(
            f"{name} must have two axes or more; got shape {x.shape}. Reshape it first."
        )
    return Operand(along(x, axis) if isinstance(x, MXArray) else x, axis=axis)


def along(x: MXArray, axis: int) -> MXArray:
    """`x` blocked along `axis`. Only scales that favour no axis allow a change."""
    if x.axis == axis:
        return x
    per_row = x.tensor_scale is not None and x.tensor_scale.ndim > x.ndim + min(x.axis, axis)
    if not per_row and x.format.block is None and x.format.element.bits == 8:
        return dataclasses.replace(x, axis=axis, length=x.shape[axis])
    if not per_row and (x.format.block is None or x.format.tiled and axis >= -2):
        return MXArray.from_codes(load(x, x.length), x.scales, x.format, axis, x.tensor_scale)
    raise ValueError(
        f"{x} is scaled along axis {x.axis}, but this matmul contracts its axis {axis}. "
        f"Quantise it with axis={axis}, or pass its .mT if it is stored transposed."
    )


def _product(
    a: Operand, b: Operand, c: Array | None, length: Array | None, hardware: Arithmetic, cpu: bool
) -> Array:
    def product(a: Operand, b: Operand) -> Array:
        return rescaled(accumulated(a, b, c, hardware, cpu, length), a, b, hardware)

    return backend.on_cpu(product, a, b) if cpu and hardware in ON_BACKEND else product(a, b)


def accumulated(
    a: Operand,
    b: Operand,
    c: Array | None,
    hardware: Arithmetic,
    cpu: bool,
    length: Array | None = None,
) -> Array:
    """The finished accumulator, for the inside of a primitive. Zeros follow any `length` of K."""
    if hardware == "native" and not cpu:
        return native.matmul(a, b, c, functools.partial(accumulated, hardware=None, cpu=cpu))
    if hardware in ON_BACKEND:
        return backend.matmul(a, b, c, cpu=cpu)
    route = units.route_for(hardware, a, b) if isinstance(hardware, Device) else None
    tiles = CPU_TILES if cpu else LARGE_TILES
    steps = functools.partial(multiply, route=route, tiles=tiles, length=length)
    return floats.from_bits(units.run(steps, a, b, c, route))


def rescaled(total: Array, a: Operand, b: Operand, hardware: Arithmetic) -> Array:
    """An accumulator times its operands' tensor scales."""
    scales = []
    for x, transposed in ((a, a.axis == -2), (b, b.axis == -1)):
        if (scale := x.multiplier()) is not None:
            scale = align_leading(scale, len(x.shape))
            scales.append(scale.mT if transposed else scale)
    if not scales:
        return total
    if hardware in ON_BACKEND:
        return backend.rescaled(total, scales)
    # A kernel's alpha is the float32 product of the scales. This one cannot underflow or overflow.
    alpha = jax.lax.reduce_precision(math.prod(map(floats.signed_float64, scales)), 11, 23)
    scaled = floats.signed_float64(total) * alpha
    nan = jnp.where(jnp.isnan(total), total, jnp.nan)
    return jnp.where(jnp.isnan(scaled), nan, floats.from_bits(floats.signed_bits(scaled)))


def _certain(a: Operand, b: Operand, c: Array | None, device: Device, cpu: bool) -> Array:
    if any((route := units.route_for(device, a, b)).late):
        raise ValueError(
            f"certain speaks of a unit's sums, but {device} applies these scales outside the unit. "
            "Use formats that the unit takes."
        )
    tiles = CPU_TILES if cpu else LARGE_TILES
    test = functools.partial(certain_outputs, model=route.unit, tiles=tiles)
    return units.run(test, a, b, c, route)


def _result_spec(a: Operand, b: Operand) -> PartitionSpec | None:
    rank = max(len(a.shape), len(b.shape))
    specs = [(None,) * (rank - len(x.shape)) + spec_of(x) for x in (a, b)]
    return product_spec(
        (a.x, b.x), specs, [[rank + a.axis], [rank + b.axis]], [range(rank - 2)] * 2
    )


def _primitive(name: str, function: Callable[..., Array], **options: Any) -> Primitive:
    """With a reference that suits accelerators, and a lowering that is tuned for CPUs."""

    def lowering(a: Operand, b: Operand, *rest: Array | None, **params: Any) -> Array:
        return sharded(functools.partial(function, **params), _result_spec(a, b))(a, b, *rest)

    reference, on_cpu = (functools.partial(lowering, cpu=cpu) for cpu in (False, True))
    return Primitive(name, reference, cpu=on_cpu, **options)


def _tangent(primals: Any, dots: Any, **params: Any) -> Array:
    """The product rule on the decoded operands, straight through every rounding."""

    def change(x: Operand, dot: Operand) -> Array | None:
        if not jax.tree.leaves(dot.x):
            return None
        if x.packed:
            return dequantize_tangent([x.x], [dot.x], jnp.float32)
        return weighted(dot.x.astype(jnp.float32), x.derivative())

    def times(x: Array, y: Array) -> Array:
        x, y = (x if a.axis == -1 else x.mT), (y if b.axis == -2 else y.mT)
        with jax.numpy_rank_promotion("allow"):
            return jnp.matmul(x, y, precision="highest", out_sharding=_result_spec(a, b))

    a, b, c, _ = primals
    terms = []
    if (dot := change(a, dots[0])) is not None:
        terms.append(times(dot, b.values()))
    if (dot := change(b, dots[1])) is not None:
        terms.append(times(a.values(), dot))
    if dots[2] is not None:
        result = jax.eval_shape(functools.partial(matmul, **params), a, b, c)
        terms.append(jnp.broadcast_to(dots[2].astype(jnp.float32), result.shape))
    return functools.reduce(jnp.add, terms)


scaled_matmul_p = _primitive(
    "mx_scaled_matmul",
    _product,
    tangent=_tangent,
    # The backend's product is short, and its operands are calls of their own.
    once=lambda hardware: hardware not in ON_BACKEND,
)
_certain_p = _primitive("mx_certain", _certain)
