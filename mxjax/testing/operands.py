"""Operands whose product every right kernel must give exactly."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax._src.formats import Format, as_format
from mxjax._src.formats.element import Codebook
from mxjax._src.formats.scales import nearest_code, storage
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.blocks import Blocks
from mxjax._src.quantize.ops import quantize
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.units.devices import HardwareLike
from mxjax.testing.bounds import is_certain
from mxjax.testing.problem import Problem


class _Variety(NamedTuple):
    """How much the operands vary.

    Attributes:
        subnormal: Whether elements are multiples of the least positive one, or else of 1/2.
        multiples: The largest such multiple.
        scales: How many different block scales there are.
        density: The share of the elements that are drawn, and not left zero.
    """

    subnormal: bool
    multiples: int
    scales: int
    density: float


def certain_operands(
    m: int,
    k: int,
    n: int,
    a_format: Format | str,
    b_format: Format | str | None = None,
    *,
    hardware: HardwareLike = None,
    seed: int = 0,
) -> tuple[MXArray, MXArray]:
    """Returns random `a` and `b` that the unit multiplies exactly, in any order and any split.

    Their `bound` is zero, so a right kernel gives the true product, rounded once to its output
    type. They vary as much as the unit's adders allow, so that mistakes show: scales differ along
    K and between rows, some elements are subnormal, and no tensor scale is 1.

    Args:
        m: `a` is `[m, k]`, blocked along axis -1, and `b` is `[k, n]`, blocked along axis -2.
        a_format: A `Format` or its name, such as `"bfloat16"`.
        b_format: Likewise; that of `a` if left out.
        hardware: As for `bound`.
        seed: Seeds the operands.

    Raises:
        ValueError: If the device does not multiply these formats, or they cannot be made certain.

    Examples:
        >>> from mxjax import testing
        >>> a, b = testing.certain_operands(32, 128, 32, "mxfp4", hardware="gfx950")
        >>> print(a, testing.bound(a, b, hardware="gfx950").max())
        MXArray(mxfp4[32,128], axis=-1, 2176 bytes) 0.0
    """
    formats = as_format(a_format), as_format(b_format or a_format)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in (m, k, n)):
        raise ValueError(f"m, k and n must be whole numbers, not negative; got {m}, {k} and {n}.")
    if any(isinstance(format.element, Codebook) for format in formats):
        raise ValueError("A codebook's values have no common step, so their sums are not certain.")
    for variety in _VARIETIES:
        rng = np.random.default_rng(seed)
        a = _operand(rng, (m, k), formats[0], -1, variety)
        b = _operand(rng, (k, n), formats[1], -2, variety)
        if is_certain(Problem.of(a, b, None, hardware, np.dtype(np.float32))):
            return a, b
    raise ValueError(f"{hardware} has too few bits for a certain sum of {k} products. Use fewer.")


# From the most varied to the least. Subnormals are given up before most of the density is.
_VARIETIES = [
    *(_Variety(True, *sizes, 1) for sizes in [(32, 4), (12, 4), (12, 3)]),
    *(_Variety(True, 8, 2, density) for density in (1, 1 / 2, 1 / 4)),
    *(_Variety(False, *sizes, 1) for sizes in [(12, 4), (4, 3)]),
    *(_Variety(False, 2, 2, 2**-halvings) for halvings in range(6)),
]


def _operand(
    rng: np.random.Generator, shape: tuple[int, int], format: Format, axis: int, variety: _Variety
) -> MXArray:
    element, scale = format.element, format.scale
    unit = element.value(1) if variety.subnormal and not format.wide else max(0.5, element.value(1))
    multiples = unit * np.arange(-variety.multiples, variety.multiples + 1)
    choices = np.intersect1d(multiples, element.grid).astype(np.float32)
    values = rng.choice(choices, shape) * (rng.random(shape, np.float32) < variety.density)
    elements = quantize(
        values, Quantizer(dataclasses.replace(format, tensor_scale=False), "unit"), axis
    )

    # One of the scales takes the elements' step to about 1/8, so that float16 holds the result.
    lift = 2.0**-3 / unit
    tensor_scale = (
        jnp.float32(lift if scale is None else 2.0**axis) if format.tensor_scale else None
    )
    if scale is None:
        return MXArray(elements.data, None, tensor_scale, format, axis, shape[axis])
    steps = [1, 2, 4, 8] if scale.mantissa_bits == 0 else [1, 2, 1.5, 3]
    wanted = lift * rng.choice(steps[: variety.scales], Blocks(shape, format, axis).scales_shape)
    return MXArray(elements.data, _codes(wanted, format), tensor_scale, format, axis, shape[axis])


def _codes(scales: np.ndarray, format: Format) -> Array:
    assert format.scale is not None
    bits = jnp.asarray(scales.astype(np.float32).view(np.int32))
    return _nearest_code(bits, format.scale).astype(storage(format.scale))


_nearest_code = jax.jit(nearest_code, static_argnums=1)
