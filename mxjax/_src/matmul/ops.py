"""The scaled matmul primitive."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from mxjax._src.formats import floats
from mxjax._src.matmul import backend, units
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.blocks import align_leading
from mxjax._src.quantize.ops import (
    FLOATS,
    dequantize,
    dequantize_tangent,
    fake_quantize,
    gradient_mask,
    masked,
)
from mxjax._src.quantize.parts import Parts, encode, unpack
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.units.devices import Arithmetic, HardwareLike, as_arithmetic, as_model
from mxjax._src.units.matmul import certain_outputs, multiply
from mxjax._src.units.model import Model
from mxjax._src.xla.primitive import Primitive


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Floats:
    """An operand that the matmul quantises on its way in, if at all, and never packs."""

    x: Array
    key: Array | None
    quantizer: Quantizer | None = dataclasses.field(metadata={"static": True})
    axis: int = dataclasses.field(metadata={"static": True})
    tensor_scale: Array | None = None  # In place of the one that `x` would get.


Operand = MXArray | Floats


def scaled_matmul(
    a: MXArray, b: MXArray, c: ArrayLike | None = None, *, hardware: HardwareLike = None
) -> Array:
    """`c + a @ b` in float32, for quantised matrices.

    Args:
        a: Shape `[..., M, K]`, blocked along axis -1.
        b: Shape `[..., K, N]`, blocked along axis -2. Leading axes broadcast.
        c: The accumulator's starting value, which broadcasts to `[..., M, N]`. Tensor scales
            multiply the finished accumulator, so operands that have them take no `c`.
        hardware: How products are added: `None` for the backend's own float32 matmul, `"ideal"` for
            the exact sum rounded once, or a `mxjax.hardware.Model` or its name.

    Examples:
        >>> from mxjax import quantize
        >>> a = quantize(jnp.ones((1, 64)), "mxfp8")
        >>> b = quantize(jnp.ones((64, 2)), "mxfp4", axis=0)
        >>> print(scaled_matmul(a, b))
        [[64. 64.]]
    """
    return matmul(*checked_operands(a, b, c), hardware=as_arithmetic(hardware))


def certain(a: MXArray, b: MXArray, c: ArrayLike | None = None, *, hardware: Model | str) -> Array:
    """For each output of `scaled_matmul`, whether the unit reaches it without ever rounding.

    Such an output is the exact sum. It holds for any grouping, order and rounding modes, given
    adders as wide as the model's, so it can be trusted even where the model is only inferred. The
    test is sufficient but not necessary, and speaks of the accumulator, before any tensor scale.

    Examples:
        >>> from mxjax import quantize
        >>> a = quantize(jnp.array([[1.0, 1.0], [1.0, 2**-14]]), "mxfp8")
        >>> print(certain(a, quantize(jnp.ones((2, 1)), "mxfp8", axis=0), hardware="gfx950").T)
        [[ True False]]
    """
    return _certain_p(*checked_operands(a, b, c), model=as_model(hardware, "certain"))[0]


def matmul(a: Operand, b: Operand, c: Array | None = None, *, hardware: Arithmetic) -> Array:
    """Contracts each operand's blocked axis, which may be either of its last two."""
    return scaled_matmul_p(a, b, c, hardware=hardware)[0]


def checked_operands(
    a: MXArray, b: MXArray, c: ArrayLike | None
) -> tuple[MXArray, MXArray, Array | None]:
    """The arguments of `scaled_matmul`, once they are known to fit together."""
    for name, x, axis in (("a", a, -1), ("b", b, -2)):
        if not isinstance(x, MXArray):
            raise TypeError(
                f"{name} must be an MXArray; got {type(x).__name__}. Call "
                f"quantize({name}, format, axis={axis}), or use dot_general with a recipe."
            )
        x.check()
        if x.ndim < 2:
            raise ValueError(f"{name} must have two axes or more; got {x}. Reshape it first.")
    a, b = along(a, -1), along(b, -2)
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"Shapes must be [..., M, K] and [..., K, N]; got {a.shape} and {b.shape}."
        )
    shape = (*jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if c is None:
        return a, b, None
    if a.tensor_scale is not None or b.tensor_scale is not None:
        raise ValueError(
            "Tensor scales multiply the finished accumulator, so they would scale c too. "
            "Add c to the result instead."
        )
    c = jnp.asarray(c, jnp.float32 if isinstance(c, int | float) else None)
    if c.dtype not in FLOATS:
        raise TypeError(f"c must be float32, or a narrower float; got {c.dtype}. Convert it.")
    fits = all(n in (1, m) for n, m in zip(c.shape[::-1], shape[::-1], strict=False))
    if c.ndim > len(shape) or not fits:
        raise ValueError(f"c must broadcast to the result's shape {shape}; got {c.shape}.")
    return a, b, c


def along(x: MXArray, axis: int) -> MXArray:
    """`x` blocked along `axis`. Only scales that favour no axis allow a change."""
    if x.axis == axis:
        return x
    per_row = x.tensor_scale is not None and x.tensor_scale.ndim > x.ndim + min(x.axis, axis)
    if not per_row and x.format.block is None and x.format.element.bits == 8:
        return dataclasses.replace(x, axis=axis, length=x.shape[axis])
    if not per_row and (x.format.block is None or x.format.tiled and axis >= -2):
        return MXArray.from_codes(x.codes, x.scales, x.format, axis, x.tensor_scale)
    raise ValueError(
        f"{x} is scaled along axis {x.axis}, but this matmul contracts its axis {axis}. "
        f"Quantise it with axis={axis}."
    )


def _parts(operand: Operand, platform: str | None) -> Parts | Array:
    if isinstance(operand, MXArray):
        return unpack(operand)
    if operand.quantizer is None:
        return operand.x
    x, given = operand.x, operand.tensor_scale
    return encode(x, operand.key, given, operand.quantizer, operand.axis, platform)


def _product(
    a: Operand, b: Operand, c: Array | None, hardware: Arithmetic, platform: str | None
) -> Array:
    left, right = _parts(a, platform), _parts(b, platform)
    if hardware is None:
        total = backend.matmul(left, a.axis, right, b.axis, c, platform)
    else:
        assert isinstance(left, Parts) and isinstance(right, Parts)
        model = hardware if isinstance(hardware, Model) else None
        total = floats.from_bits(units.run(multiply, left, right, c, model, platform))

    scales = []
    for parts, transposed in ((left, a.axis == -2), (right, b.axis == -1)):
        if isinstance(parts, Parts) and parts.tensor_scale is not None:
            scale = align_leading(parts.tensor_scale, len(parts.blocks.shape))
            scales.append(floats.signed_float64(scale.mT if transposed else scale))
    if not scales:
        return total
    # A kernel's alpha is the float32 product of the scales. This one cannot underflow or overflow.
    alpha = jax.lax.reduce_precision(functools.reduce(jnp.multiply, scales), 11, 23)
    if hardware is None:
        return (total.astype(jnp.float64) * alpha).astype(jnp.float32)
    scaled = floats.signed_float64(total) * alpha
    nan = jnp.where(jnp.isnan(total), total, jnp.nan)
    return jnp.where(jnp.isnan(scaled), nan, floats.from_bits(floats.signed_bits(scaled)))


def _certain(a: MXArray, b: MXArray, c: Array | None, model: Model, platform: str | None) -> Array:
    return units.run(certain_outputs, unpack(a), unpack(b), c, model, platform)


def _result_spec(a: Operand, b: Operand) -> PartitionSpec | None:
    """How an explicit mesh shards the result: as the operands' other axes, each mesh axis once."""
    left, right = (jax.typeof(x.data if isinstance(x, MXArray) else x.x).sharding for x in (a, b))
    if not (left.mesh.explicit_axes or right.mesh.explicit_axes):
        return None
    rank = max(len(left.spec), len(right.spec))
    p, q = ((None,) * (rank - len(s.spec)) + tuple(s.spec) for s in (left, right))
    batch = (i or j for i, j in zip(p[:-2], q[:-2], strict=True))
    return each_axis_once([*batch, p[-3 - a.axis], q[-3 - b.axis]])


def each_axis_once(wanted: list[Any]) -> PartitionSpec:
    """Shards each array axis as wanted, unless an earlier one has taken its mesh axis."""
    spec: list[Any] = []
    used: set[Any] = set()
    for entry in wanted:
        names = set(entry if isinstance(entry, tuple) else [entry]) - {None}
        spec.append(None if names & used else entry)
        used |= names
    return PartitionSpec(*spec)


def _sharded(function: Callable[..., Array]) -> Callable[..., Array]:
    """On an explicit mesh, fixes how the result is sharded and leaves the rest to the compiler."""

    def wrapper(a: Operand, b: Operand, c: Array | None, **params: Any) -> Array:
        product = functools.partial(function, **params)
        if (spec := _result_spec(a, b)) is not None:
            product = jax.sharding.auto_axes(product, out_sharding=spec)
        return product(a, b, c)

    return wrapper


def _tangent(primals: Any, dots: Any, **params: Any) -> Array:
    """The product rule on the decoded operands, straight through every rounding."""

    def value(x: Operand) -> Array:
        if isinstance(x, MXArray):
            return dequantize(x)
        if x.quantizer is None:
            return x.x.astype(jnp.float32)
        # A chip's random bits depend on the source type; a tensor scale needs float32 to be exact.
        source = x.x if x.quantizer.only_shifts else x.x.astype(jnp.float32)
        rounded = fake_quantize(source, x.quantizer, x.axis, key=x.key, tensor_scale=x.tensor_scale)
        return rounded.astype(jnp.float32)

    def change(x: Operand, dot: Any) -> Array | None:
        if not jax.tree.leaves(dot):
            return None
        if isinstance(x, MXArray):
            return dequantize_tangent([x], [dot], jnp.float32)
        mask = gradient_mask(x.x, x.quantizer, x.axis, x.tensor_scale)
        return masked(dot.x, mask).astype(jnp.float32)

    def times(x: Array, y: Array) -> Array:
        x, y = (x if a.axis == -1 else x.mT), (y if b.axis == -2 else y.mT)
        with jax.numpy_rank_promotion("allow"):
            return jnp.matmul(x, y, precision="highest", out_sharding=_result_spec(a, b))

    a, b, c = primals
    terms = []
    if (dot := change(a, dots[0])) is not None:
        terms.append(times(dot, value(b)))
    if (dot := change(b, dots[1])) is not None:
        terms.append(times(value(a), dot))
    if dots[2] is not None:
        result = jax.eval_shape(functools.partial(matmul, **params), a, b, c)
        terms.append(jnp.broadcast_to(dots[2].astype(jnp.float32), result.shape))
    return functools.reduce(jnp.add, terms)


scaled_matmul_p = Primitive("mx_scaled_matmul", _sharded(_product), _tangent)
_certain_p = Primitive("mx_certain", _sharded(_certain))
