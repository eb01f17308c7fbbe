"""The files beside the weights: which are carried over, and which may be replaced."""

import contextlib
import dataclasses
import fnmatch
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from mxjax._src import sources
from mxjax._src.files import route
from mxjax.checkpoint.layouts import METADATA

# Settings of the source's own quantisation, which would contradict the new ones.
STALE = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
TOOLS = (".git", ".cache", "__pycache__")
# Saving a model with transformers writes these, so they are part of any checkpoint.
STANDARD = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "chat_template.j*",
    "hf_quant_config.json",
    sources.INDEX,
)


@dataclasses.dataclass
class SideFiles:
    """What a model's folder holds besides its weights and configuration, by relative path.

    Attributes:
        carried: Each file to copy.
        left: Why each other one is not copied.
    """

    carried: dict[str, Path] = dataclasses.field(default_factory=dict)
    left: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, base: Path, target: Path) -> SideFiles:
        """Those of `base`, less the folder that is being written."""
        found, own = cls(), _weight_files(base) | {"config.json", sources.INDEX}
        for path in _walk(base, skipped=target):
            name = path.relative_to(base).as_posix()
            if name in own:
                continue
            if path.name in TOOLS:
                found.left[name] = "a tool's own folder"
            elif not path.is_file():
                found.left[name] = "no regular file, or a link that leads nowhere or in a circle"
            elif sources.is_weights(Path(name)):
                found.left[name] = "another copy of the weights"
            elif name in STALE:
                found.left[name] = "the settings of another quantisation"
            else:
                found.carried[name] = path
        return found

    def copy(self, folder: Path) -> dict[str, str]:
        """Copies them, and returns their digests."""
        for name, path in self.carried.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
        return {name: _digest(folder / name) for name in self.carried}


def check_replaceable(folder: Path, incoming: SideFiles, needed: Iterable[Path]) -> None:
    """Raises unless `folder` is only a checkpoint, and none of the `needed` files depends on it."""
    if not folder.exists() or folder.is_dir() and not any(folder.iterdir()):
        return
    for path in needed:
        if path.exists() and any(place.is_relative_to(folder) for place in route(path)):
            raise ValueError(
                f"The destination would replace the source's {str(path)!r}, which lies in it or "
                "links into it. Choose another folder."
            )
    if not folder.is_dir() or not (weights := _weight_files(folder)):
        raise FileExistsError(
            f"{str(folder)!r} is no checkpoint, so it is not replaced. Choose another folder."
        )
    carried = _carried_into(folder)
    for path in _walk(folder, follow=False):
        name = path.relative_to(folder).as_posix()
        if name in weights or any(
            fnmatch.fnmatchcase(name, p) for p in STANDARD * ("/" not in name)
        ):
            continue
        copies = [carried.get(name), name in incoming.carried and _digest(incoming.carried[name])]
        if path.name != "__pycache__" and not (path.is_file() and _digest(path) in copies):
            raise FileExistsError(
                f"Replacing {str(folder)!r} would delete {name!r}, which is no part of a "
                "checkpoint. Move it away, or choose another folder."
            )


def every_file(folder: Path) -> list[Path]:
    """All that a model's folder holds."""
    return list(_walk(folder))


def _walk(
    folder: Path, skipped: Path | None = None, follow: bool = True, above: Collection[Path] = ()
) -> Iterator[Path]:
    """All that is not a folder, and the folders that are not entered."""
    above = [*above, folder.resolve()]
    for path in sorted(folder.iterdir()):
        real = Path(os.path.realpath(path))
        circular = any(seen.is_relative_to(real) for seen in above)
        closed = circular or path.name in TOOLS or (path.is_symlink() and not follow)
        if closed or not os.path.isdir(path):
            yield path
        elif real != skipped:
            yield from _walk(path, skipped, follow, above)


def _weight_files(folder: Path) -> set[str]:
    """The names of the files that hold a folder's weights, even if they are damaged."""
    return {path.name for path in sources.weight_files(folder)}


def _carried_into(folder: Path) -> dict[str, str]:
    """The digests of the files that `save` once copied into a folder."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return dict(json.loads(sources.open_tensors(folder).metadata[0][METADATA])["files"])
    return {}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
