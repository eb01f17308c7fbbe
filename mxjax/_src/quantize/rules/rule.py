"""What a scale rule is, and what it sees."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import Format
from mxjax._src.formats.floats import INF, MAGNITUDE, to_bits
from mxjax._src.formats.scales import Scales
from mxjax._src.quantize.blocks import Blocks
from mxjax._src.quantize.roundings import NEAREST, Elements, OwnRounding, Rounding
from mxjax._src.xla.primitive import wide_types


class Site(NamedTuple):
    """A tensor whose block scales are to be chosen, in the split view.

    Attributes:
        bits: Its float32 patterns.
        largest: The largest magnitude in each block.
        scales: Its tensor scale, with no block scales yet.
        target: The value that a block's largest is aimed at, for scales other than E8M0.
        rounding: How its elements will be rounded.
        key: If the rule is stochastic.
        dtype: The type that it had.
        own_tensor_scale: Another library's number for its tensor scale, if that computed it.
    """

    blocks: Blocks
    bits: Array
    largest: Array
    scales: Scales
    target: float
    rounding: Rounding | OwnRounding = NEAREST
    key: Array | None = None
    dtype: Any = jnp.float32
    own_tensor_scale: Array | None = None

    @property
    def format(self) -> Format:
        return self.scales.format


@dataclasses.dataclass(frozen=True)
class ScaleRule:
    """A built-in rule. It is called as a user's is, but a quantiser takes its faster `codes`.

    Attributes:
        stochastic: Whether it needs a key.
        adaptive: Whether it looks at the values, and so needs a tensor scale computed from them.
        refines: Whether `refined` changes the scales once the elements are rounded.
        overshoot: How many binades an E8M0 scale can stand above the OCP rule's. `None` means any
            number, above or below.
        spare: Whether it may enlarge a scale, so that the largest must start at a power of two.
        headroom: Its own share of the largest element to aim at.
    """

    stochastic: ClassVar[bool] = False
    adaptive: ClassVar[bool] = True
    refines: ClassVar[bool] = False
    overshoot: ClassVar[int | None] = 1
    spare: ClassVar[bool] = False
    headroom: ClassVar[float] = 1.0

    def __call__(self, blocks: Array, format: Format) -> Array:
        """The scale of each block of finite float32 `[..., values]`, before any refinement."""
        plain = Format(format.element, blocks.shape[-1], format.scale)
        if not self.suits(plain):
            raise ValueError(f"{self} cannot choose the scales of {format.name}.")
        with wide_types():
            cut = Blocks(blocks.shape, plain, -1)
            bits, scales = cut.split(to_bits(blocks)), Scales(plain, None)
            largest = cut.maximum(bits & MAGNITUDE)
            code = self.codes(Site(cut, bits, largest, scales, format.element.max * self.headroom))
            values = scales.with_codes(code).block_value()
            return jnp.where(largest < INF, values, jnp.nan)[..., 0, 0]

    def suits(self, format: Format) -> bool:
        """Whether it can choose this format's scales."""
        return format.scale is not None

    def check(self, format: Format, rounding: Any) -> None:
        """Raises if its settings do not fit the quantiser's."""

    @property
    def without_transform(self) -> ScaleRule:
        """What stands in for it where no transform may mix the values, as in attention."""
        return self

    def codes(self, site: Site) -> Array:
        """The scale code of each finite block."""
        raise NotImplementedError

    def values(self, site: Site) -> Array | None:
        """The same scales as float32 patterns, if those are quicker to find than the codes."""
        return None

    def refined(self, site: Site, scales: Scales, scaled: Array, elements: Elements) -> Array:
        """New codes, for the elements that the magnitudes over `scales` were rounded to."""
        raise NotImplementedError
