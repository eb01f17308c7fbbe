"""Number formats as data, and the bit-level arithmetic that everything else is built from."""

from mxjax.formats.element import ELEMENTS, SCALES, Element
from mxjax.formats.format import FORMATS, Format, as_format

__all__ = ["ELEMENTS", "FORMATS", "SCALES", "Element", "Format", "as_format"]
