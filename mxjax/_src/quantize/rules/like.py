"""The scale rule that carries out a row of another library's arithmetic."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from mxjax._src.choices import check_choice
from mxjax._src.formats import Format
from mxjax._src.formats.floats import INF, MAGNITUDE, MAX_FINITE, from_bits, to_bits
from mxjax._src.formats.scales import Scales, nan_code, nearest_code
from mxjax._src.quantize.libraries import LIBRARIES, ROWS, Row
from mxjax._src.quantize.rules.rule import ScaleRule, Site
from mxjax._src.quantize.single import Single
from mxjax._src.xla.fusion import materialize


@dataclasses.dataclass(frozen=True, repr=False)
class Like(ScaleRule):
    """A library's scales, and its way to divide by them. `Quantizer.like` makes one.

    Examples:
        >>> import mxjax as mx
        >>> mx.Quantizer.like("torchao", "nvfp4").scale_rule
        Like('torchao')
    """

    library: str
    rule: str | None = None
    global_scale: float | None = None

    overshoot = None

    def __repr__(self) -> str:
        options = {"rule": self.rule, "global_scale": self.global_scale}
        given = "".join(f", {name}={value!r}" for name, value in options.items() if value)
        return f"Like({self.library!r}{given})"

    def row(self, format: Format) -> Row:
        """Returns the library's arithmetic for a format.

        Raises:
            ValueError: If that is not known. The message lists what is.
        """
        check_choice("library", self.library, LIBRARIES)
        own = [row for row in ROWS if row.library == self.library]
        if not (rows := [row for row in own if row.suits(format)]):
            known = (f"{row.elements.replace(' ', ', ')} under {row.scale} scales" for row in own)
            raise ValueError(
                f"mxjax does not know how {self.library} quantises {format.name}. It knows: "
                f"{'; '.join(dict.fromkeys(known))}."
            )
        if self.rule is None:
            return rows[0]
        if not (named := {row.rule: row for row in rows if row.rule}):
            raise ValueError(
                f"{self.library} has one rule for {format.name}. Leave scale_rule out."
            )
        check_choice(f"scale_rule of {self.library}:", self.rule, named)
        return named[self.rule]

    def suits(self, format: Format) -> bool:
        """Returns whether the library has any tensor scale that the format needs."""
        return self.row(format).tensor is not None or not format.tensor_scale

    def tensor_scales(self, top: Array, format: Format, dtype: Any) -> tuple[Array, Array]:
        """Returns our tensor scale and the library's own number, for a largest magnitude."""
        row = self.row(format)
        assert row.tensor is not None
        own = row.tensor(Single.from_bits(top, dtype))
        return from_bits((1 / own if row.inverse else own).bits), from_bits(own.bits)

    def codes(self, site: Site) -> Array:
        """Returns the library's scale code for each block.

        Raises:
            TypeError: If it would compute in float16.
        """
        row, scale = self.row(site.format), site.format.scale
        assert scale is not None
        if row.in_source_type and site.dtype == jnp.float16:
            raise TypeError(
                f"{self.library} computes in its input's type, which mxjax follows for float32 and "
                "bfloat16 only. Convert float16 to one of those, in both libraries."
            )
        largest = Single.from_bits(site.largest, site.dtype)
        wanted = row.block(largest, self._own_number(site), site.format.element).bits & MAGNITUDE
        code = nearest_code(jnp.minimum(wanted, MAX_FINITE), scale)
        return jnp.where(wanted > INF, nan_code(scale), code)

    def scaled(self, site: Site, scales: Scales) -> Array:
        """Returns the float32 patterns of the values over their scales."""
        row, x = self.row(site.format), Single.from_bits(site.bits, site.dtype)
        x = x.where(abs(x.value) < 2.0**-126, x * 0) if row.flushes else x
        stored = Single.from_bits(to_bits(scales.block_value()), site.dtype)
        each = Single(
            materialize((row.factor or row.divisor)(stored, self._own_number(site)).value)
        )
        return row.finish(x * each if row.factor else x / each, site.format.element).bits

    def _own_number(self, site: Site) -> Single:
        if site.own_tensor_scale is not None:
            return Single.from_bits(to_bits(site.own_tensor_scale), site.dtype)
        ours = Single(site.scales.wide_tensor(), site.dtype)
        if not self.row(site.format).inverse:
            return ours
        if self.global_scale is None:
            return 1 / ours
        # Two reciprocals need not give a number back.
        given = Single(jnp.float64(self.global_scale))
        return (1 / ours).where(ours.value == (1 / given).value, given)
