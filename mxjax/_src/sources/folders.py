"""Which files of a model's folder hold its weights, and the tensors that they hold together."""

import fnmatch
import re
from pathlib import Path, PurePath

from mxjax._src.sources.errors import SourceError, exists, read_json, reading
from mxjax._src.sources.tensors import PICKLES, Opened, open_file

INDEX = "model.safetensors.index.json"
_STEMS = ("model", "consolidated", "diffusion_pytorch_model")
# Without an index, the weights are the files that match the first of these that any file matches.
CANDIDATES = (
    *(f"{stem}{shard}.safetensors" for stem in _STEMS for shard in ("", "-*-of-*")),
    "*.safetensors",
)

_SUFFIXES = (".safetensors", *PICKLES, ".h5", ".keras", ".msgpack", ".npz", ".ot", ".pdparams")
# In these patterns, as in the Hub's, * also matches a slash.
WEIGHTS = (
    *(
        f"{stem}{variant}{suffix}{index}"
        for stem in (*_STEMS, "pytorch_model", "tf_model", "flax_model", "rust_model")
        for variant in ("", "[.-]*")
        for suffix in _SUFFIXES
        for index in ("", ".index*.json")
    ),
    *(
        f"{folder}/*{suffix}{index}"
        for folder in ("original", "metal", "onnx", "openvino", "coreml", "checkpoint-[0-9]*")
        for suffix in _SUFFIXES
        for index in ("", ".index*.json")
    ),
    *(f"{name}{end}" for name in ("onnx/*", "*model*") for end in (".onnx", ".onnx[._]data*")),
    *(f"*openvino_*model*{suffix}" for suffix in (".bin", ".xml")),
    "model.ckpt[.-]*",
    *(f"*{end}" for end in (".gguf", ".tflite", ".mlmodel", ".mlpackage/*", ".mlmodelc/*")),
)


def is_weights(relative: PurePath) -> bool:
    """Whether a file in a model's folder is its main weights, a copy of them, or an index of them.

    Copies are known by the names that frameworks give them: `pytorch_model.bin`,
    `original/consolidated.00.pth`, `onnx/model.onnx`, `*.gguf`. Other tensors are no copy:
    `2_Dense/model.safetensors`, `adapter_model.safetensors`, `training_args.bin`, `voices/a.pt`.
    Main weights may also have names of their own, which only `Checkpoint.files` can tell.
    """
    return any(fnmatch.fnmatchcase(relative.as_posix(), pattern) for pattern in WEIGHTS)


def folder_of(path: Path) -> Path:
    """Where the files that go with a source's weights are."""
    return path if path.is_dir() else path.parent


def open_tensors(path: Path) -> Opened:
    """Opens a `.npy`, `.npz` or `.safetensors` file, or a folder of the last."""
    with reading(path):
        return _open_folder(path) if path.is_dir() else open_file(path)


def read_index(folder: Path) -> dict[str, str]:
    """The name of each tensor's shard. Without an index, there are none."""
    if not exists(path := folder / INDEX):
        return {}
    listed = read_json(path).get("weight_map")
    if not isinstance(listed, dict) or not all(
        isinstance(shard, str) and PurePath(shard).name == shard and shard.endswith(".safetensors")
        for shard in listed.values()
    ):
        raise SourceError(
            f"{str(path)!r} needs a weight_map from tensor names to .safetensors files in the "
            "same folder."
        )
    return listed


def matching(folder: Path, pattern: str) -> list[Path]:
    """Files by name, less the hidden twins that macOS leaves on other file systems."""
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    return [f for f in files if fnmatch.fnmatchcase(f.name.lower(), pattern) and f.name[0] != "."]


def weight_files(folder: Path) -> list[Path]:
    """The files that a folder's tensors are read from."""
    listed = sorted({folder / name for name in read_index(folder).values()})
    return listed or next(filter(None, (matching(folder, p) for p in CANDIDATES)), [])


def _open_folder(folder: Path) -> Opened:
    listed, shards = read_index(folder), weight_files(folder)
    if not shards:
        raise SourceError(
            f"{str(folder)!r} has no .safetensors files. Pickled weights, such as .bin and .pt, "
            "are never loaded: convert them to safetensors."
        )
    whole = Opened([], {}, [])
    for shard in shards:
        # Without an index, the names still say how many shards there were.
        numbered = re.search(r"-of-(\d+)\.safetensors$", shard.name)
        found = sum(other.name.endswith(numbered[0]) for other in shards) if numbered else 0
        if not shard.exists() or numbered and found < int(numbered[1]):
            absent = f"a shard beside {shard.name!r}" if shard.exists() else repr(shard.name)
            raise SourceError(f"{str(folder)!r} lacks {absent}. Copy or download it again.")
        part = open_file(shard)
        if repeated := whole.tensors.keys() & part.tensors.keys():
            raise SourceError(
                f"Two files in {str(folder)!r} hold {min(repeated)!r}. Name the file that you mean."
            )
        whole.files.extend(part.files)
        whole.tensors.update(part.tensors)
        whole.metadata.extend(part.metadata)
    if missing := listed.keys() - whole.tensors.keys():
        raise SourceError(f"No shard in {str(folder)!r} holds {min(missing)!r}. Download it again.")
    return whole
