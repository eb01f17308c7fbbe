"""Number formats as data, and the bit-level arithmetic that everything else is built from."""

from mxjax._src.formats.element import ELEMENTS, NARROW_SCALES, SCALES, WIDE, Element
from mxjax._src.formats.format import FORMATS, Format, as_format

__all__ = [
    "ELEMENTS",
    "FORMATS",
    "NARROW_SCALES",
    "SCALES",
    "WIDE",
    "Element",
    "Format",
    "as_format",
]
