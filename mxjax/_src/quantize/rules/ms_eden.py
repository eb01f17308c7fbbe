"""MS-EDEN, arXiv:2601.22813."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from mxjax._src.formats import Format
from mxjax._src.formats.floats import from_bits, to_bits
from mxjax._src.formats.format import MAX_BLOCK
from mxjax._src.formats.packing import join_axes, split_axis
from mxjax._src.formats.rounding import round_to_grid
from mxjax._src.formats.scales import Scales
from mxjax._src.quantize.noise import random_bits
from mxjax._src.quantize.roundings import Elements
from mxjax._src.quantize.rules.four_over_six import FourOverSix
from mxjax._src.quantize.rules.nearest import Nearest
from mxjax._src.quantize.rules.rule import Site
from mxjax._src.xla.reductions import wide_sum


@dataclasses.dataclass(frozen=True)
class MsEden(Nearest):
    """Stretches each `run` of rounded elements until its error is orthogonal to it.

    The new scales are rounded stochastically, so it needs a key.

    Examples:
        >>> import mxjax as mx
        >>> from mxjax import stages
        >>> mx.Quantizer("nvfp4", stages.MsEden(run=64))
        Quantizer('nvfp4', scale_rule=MsEden(run=64))
    """

    run: int = 128

    stochastic = True
    refines = True
    spare = True
    headroom = 1 / (0.93 * 17 / 16)

    def suits(self, format: Format) -> bool:
        """Returns whether the format has E2M1 elements, small float scales and no tiles."""
        return FourOverSix().suits(format) and format.narrow and not format.tiled

    def check(self, format: Format, rounding: Any) -> None:
        """Checks a quantiser's settings.

        Raises:
            ValueError: If elements are rounded stochastically, or `run` is not whole blocks.
        """
        if rounding.stochastic:
            raise ValueError("MS-EDEN rounds the scales stochastically. Round elements to nearest.")
        size, run = format.block_size or 1, self.run
        if not isinstance(run, int) or not 0 < run <= MAX_BLOCK or run % size:
            raise ValueError(
                f"run must be a multiple of the block, {size}, up to {MAX_BLOCK}; got {run!r}."
            )

    def refined(self, site: Site, scales: Scales, scaled: Array, elements: Elements) -> Array:
        """Returns the stretched scales' codes."""
        scale, axis, count = site.format.scale, site.blocks.axis - 1, self.run // site.blocks.size
        assert scale is not None and scales.block is not None and site.key is not None
        u, q = (from_bits(t).astype(jnp.float64) for t in (scaled, elements.magnitude))
        above, below = (
            wide_sum(split_axis(t, axis, count), (axis, axis + 1)) for t in (u * u, u * q)
        )
        stretch = jnp.repeat(jnp.where(below > 0, above / below, 1), count, axis)
        wanted = join_axes(stretch, axis, scales.block.shape[axis]) * scales.wide_block()
        limited = to_bits(jnp.minimum(wanted, scale.max).astype(jnp.float32))
        noise = random_bits(site.key, limited.shape)
        return round_to_grid(limited, scale, "stochastic", noise).code
