"""A matmul's operands, decoded into NumPy, where mistakes can be tried without compiling."""

import dataclasses
import functools

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mxjax._src.formats import Element, Format, as_format, codes, floats
from mxjax._src.formats.element import TF32
from mxjax._src.matmul.ops import checked_operands
from mxjax._src.matmul.units import route_for
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.blocks import align_leading
from mxjax._src.quantize.packed import ml_dtype
from mxjax._src.units.devices import Device, HardwareLike, Route, as_arithmetic


@dataclasses.dataclass(frozen=True)
class Decoded:
    """One operand, with the contracted axis last.

    Attributes:
        elements: float32 `[..., rows, K]`.
        scales: float32 `[..., rows / height, blocks]`, or `None`.
        tensor_scale: float64, which broadcasts to `[..., rows, 1]`; or `None`.
        format: With any tiles as `(height, block)`.
        rounded_to: The wide element in which a unit takes the elements times their scales, if any.
    """

    elements: np.ndarray
    scales: np.ndarray | None
    tensor_scale: np.ndarray | None
    format: Format
    rounded_to: Element | None = None

    @classmethod
    def of(cls, x: MXArray | Array, axis: int) -> Decoded:
        """From an array that is blocked along `axis`, or from plain 16-bit floats."""
        if not isinstance(x, MXArray):
            values = np.moveaxis(np.asarray(x, np.float32), axis, -1)
            return cls(values, None, None, as_format(x.dtype.name))
        elements, scales, tensor_scale = (
            None if part is None else np.atleast_2d(np.moveaxis(np.asarray(part), axis, -1))
            for part in _decoded(x)
        )
        assert elements is not None
        wide = None if tensor_scale is None else tensor_scale.astype(np.float64)
        return cls(elements, scales, wide, x.format.mT if axis == -2 else x.format)

    replace = dataclasses.replace

    @property
    def height(self) -> int:
        """How many rows share a scale."""
        return self.format.block[0] if isinstance(self.format.block, tuple) else 1

    def spread(self, scales: np.ndarray) -> np.ndarray:
        """One of `scales` for each element, as float64."""
        rows, length = self.elements.shape[-2:]
        each_row = scales[..., np.arange(rows) // self.height, :].astype(np.float64)
        return each_row.repeat(self.format.block_size or 1, -1)[..., :length]

    @functools.cached_property
    def values(self) -> np.ndarray:
        """Elements times block scales, in float64, which holds them exactly."""
        if self.scales is None:
            values = self.elements.astype(np.float64)
        else:
            values = self.elements * self.spread(self.scales)
        if (wide := self.rounded_to) is None or self.format.wide:
            return values
        single = values.astype(np.float32)
        if wide == TF32:
            return (
                (single.view(np.int32) & (-1 << TF32.ignored_bits)).view(np.float32).astype(float)
            )
        single = np.where(np.isfinite(single), single.clip(-wide.max, wide.max), single)
        return single.astype(ml_dtype(wide)).astype(np.float64)

    def take(self, rows: np.ndarray) -> Decoded:
        """Only these rows."""
        scales, each = self.scales, self.tensor_scale
        return Decoded(
            self.elements[..., rows, :],
            None if scales is None else scales[..., rows // self.height, :],
            each if each is None or each.shape[-2] == 1 else each[..., rows, :],
            self.format.along(-1),
            self.rounded_to,
        )


@jax.jit
def _decoded(x: MXArray) -> tuple[Array, Array | None, Array | None]:
    sign, magnitude = codes.decode(x.codes, x.format.element)
    tensor_scale = None if x.tensor_scale is None else align_leading(x.tensor_scale, x.ndim)
    return floats.from_bits(sign | magnitude), x.scale_values, tensor_scale


@dataclasses.dataclass(frozen=True)
class Problem:
    """`c + a @ b`, on a device's route; without one, in float32 or else ideally.

    Attributes:
        dtype: The type of the result.
        truncates: Whether the result is cut to that type, and not rounded to nearest.
    """

    a: Decoded
    b: Decoded
    c: np.ndarray
    dtype: np.dtype
    route: Route | None
    ideal: bool
    truncates: bool = False

    @classmethod
    def of(
        cls,
        a: MXArray | ArrayLike,
        b: MXArray | ArrayLike,
        c: ArrayLike | None,
        hardware: HardwareLike,
        dtype: np.dtype,
    ) -> Problem:
        """From the arguments of `scaled_matmul`, which it checks alike."""
        if dtype.name not in ("float32", "bfloat16", "float16"):
            raise TypeError(
                f"A result must be float32, bfloat16 or float16; got {dtype}. Pass it as the "
                "kernel wrote it, since its type sets the bound."
            )
        *operands, start = checked_operands(a, b, c)
        device = as_arithmetic(hardware)
        route = route_for(device, *operands) if isinstance(device, Device) else None
        sides = [Decoded.of(x.x, x.axis) for x in operands]
        if route and route.inputs[0].wide:
            sides = [side.replace(rounded_to=route.inputs[0].element) for side in sides]
        elif route and not route.unit.signed_scales:
            sides = [x if x.scales is None else x.replace(scales=abs(x.scales)) for x in sides]
        left, right = (side.elements.shape for side in sides)
        shape = (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-2])
        initial = np.broadcast_to(np.asarray(0 if start is None else start, np.float64), shape)
        return cls(sides[0], sides[1], initial, dtype, route, device == "ideal")

    replace = dataclasses.replace

    @functools.cached_property
    def sum(self) -> np.ndarray:
        """The accumulator's true value, as near as float64 comes."""
        return self.a.values @ self.b.values.mT + self.c

    @property
    def alpha(self) -> np.ndarray:
        """The product of the tensor scales."""
        left, right = self.a.tensor_scale, self.b.tensor_scale
        return np.asarray((1.0 if left is None else left) * (1.0 if right is None else right.mT))

    def stored(self, x: np.ndarray) -> np.ndarray:
        """Values as the kernel would write them, back in float64."""
        single = x.astype(np.float32)
        result = single.astype(self.dtype)
        if self.truncates:
            beyond = abs(result.astype(np.float32)) > abs(single)
            result = (result.view(f"u{self.dtype.itemsize}") - beyond).view(self.dtype)
        return result.astype(np.float64)

    def take(self, rows: np.ndarray, columns: np.ndarray) -> Problem:
        """Only these rows and columns of the result."""
        c = self.c[..., rows[:, None], columns]
        return self.replace(a=self.a.take(rows), b=self.b.take(columns), c=c)
