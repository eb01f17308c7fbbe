"""Tensors from files, model folders and the Hugging Face Hub, read one at a time."""

from mxjax._sources.errors import LARGEST_JSON, SourceError, read_json, reading
from mxjax._sources.folders import INDEX, is_weights, open_tensors, weight_files
from mxjax._sources.hub import locate
from mxjax._sources.tensors import FLOAT8, PICKLES, Source, Stored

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
