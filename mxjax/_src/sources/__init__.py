"""Tensors from files, model folders and the Hugging Face Hub, read one at a time."""

from mxjax._src.sources.errors import LARGEST_JSON, SourceError, read_json, reading
from mxjax._src.sources.folders import INDEX, is_weights, open_tensors, weight_files
from mxjax._src.sources.hub import locate
from mxjax._src.sources.tensors import FLOAT8, PICKLES, Source, Stored

__all__ = [
    "FLOAT8",
    "INDEX",
    "LARGEST_JSON",
    "PICKLES",
    "Source",
    "SourceError",
    "Stored",
    "is_weights",
    "locate",
    "open_tensors",
    "read_json",
    "reading",
    "weight_files",
]
