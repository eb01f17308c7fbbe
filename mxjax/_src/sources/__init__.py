"""Tensors from files, model folders and the Hugging Face Hub, read one at a time."""

from mxjax._src.sources.errors import SourceError, read_json, reading
from mxjax._src.sources.folders import INDEX, folder_of, is_weights, open_tensors, weight_files
from mxjax._src.sources.hub import locate
from mxjax._src.sources.tensors import FLOAT8, Entry

__all__ = [
    "FLOAT8",
    "INDEX",
    "Entry",
    "SourceError",
    "folder_of",
    "is_weights",
    "locate",
    "open_tensors",
    "read_json",
    "reading",
    "weight_files",
]
