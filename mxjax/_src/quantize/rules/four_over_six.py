"""Four Over Six, arXiv:2512.02010."""

from jax import Array

from mxjax._src.formats import Format
from mxjax._src.quantize.rules.least_squares import least_squares
from mxjax._src.quantize.rules.nearest import nearest_codes
from mxjax._src.quantize.rules.rule import ScaleRule, Site


class FourOverSix(ScaleRule):
    """Aims each block's largest value at 4 in place of 6, where that has the smaller error."""

    spare = True

    def suits(self, format: Format) -> bool:
        return (
            format.element.name == "e2m1" and format.scale is not None and not format.power_of_two
        )

    def codes(self, site: Site) -> Array:
        return least_squares(site, [nearest_codes(site, factor) for factor in (1.0, 1.5)])
