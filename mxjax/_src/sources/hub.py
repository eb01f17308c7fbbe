"""Finds a source on this machine, or fetches what is needed of it from the Hugging Face Hub."""

import glob
import os
import re
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mxjax._src.files import PathLike
from mxjax._src.sources.errors import SourceError, exists, read_json
from mxjax._src.sources.folders import CANDIDATES, INDEX, WEIGHTS, matching, read_index
from mxjax._src.sources.tensors import OPENERS, PICKLES


def locate(
    source: PathLike,
    *,
    revision: str | None = None,
    weights: bool = True,
    side_files: bool = False,
    names: Sequence[str] = (),
) -> Path:
    """A file or folder; for a model on the Hub, its folder in the cache, with its configuration.

    Args:
        source: A path, or `owner/name`.
        revision: A branch, tag or commit on the Hub.
        weights: Whether to download one copy of the weights.
        side_files: Whether to download every file that is not a copy of the weights. If the Hub
            cannot supply some, a warning names them, and the folder holds what is cached.
        names: More files to download.
    """
    source = os.fspath(source)
    if revision is not None and not (isinstance(revision, str) and revision):
        raise SourceError(f"revision must name a branch, a tag or a commit; got {revision!r}.")
    path = Path(os.path.expanduser(source))  # Unlike Path's, it leaves an unknown user as it is.
    if source and exists(path):
        if revision is not None:
            raise SourceError(
                f"revision applies to a model on the Hub, and {source!r} is a path here. Leave "
                "revision out, or run from another folder."
            )
        return path
    # A mistyped path should not be sent to the Hub.
    is_file = path.suffix.lower() in (*OPENERS, *PICKLES)
    if is_file or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) or path.parent.exists():
        raise SourceError(
            f"{source!r} does not exist. Give a file, a model folder, or a Hub model as owner/name."
        )
    return _download(source, revision, weights, side_files, names)


def _download(
    name: str, revision: str | None, weights: bool, side_files: bool, names: Sequence[str]
) -> Path:
    """Asks only for what is needed at each step, which a partial cache can answer offline."""
    needed = ["config.json", *names]

    def fetch(*patterns: str) -> Path:
        needed.extend(patterns)
        return _snapshot(name, revision, allow_patterns=list(needed), ignore_patterns=["*/*"])

    folder = fetch(INDEX) if weights else fetch()
    shards = [glob.escape(shard) for shard in sorted(set(read_index(folder).values()))]
    if weights:
        # Older ModelOpt checkpoints have their settings only in a file of their own.
        if "quantization_config" not in read_json(folder / "config.json"):
            needed.append("hf_quant_config.json")
        for patterns in [shards] if shards else [[pattern] for pattern in CANDIDATES]:
            folder = fetch(*patterns)
            if matching(folder, patterns[0]):
                break
    if side_files:
        try:
            _snapshot(name, revision, ignore_patterns=[*WEIGHTS, *shards])
        except SourceError as error:
            message = f"Only the cached files beside the weights are at hand. {error}"
            warnings.warn(message, stacklevel=3)
    return folder


def _snapshot(name: str, revision: str | None, **options: Any) -> Path:
    from huggingface_hub import snapshot_download, utils  # Slow to import, and seldom needed.

    class Bar(utils.tqdm):
        """It shows only on a terminal, and not for files that the cache supplies at once."""

        def __init__(self, *args: Any, **given: Any) -> None:
            super().__init__(*args, **given | {"disable": given.get("disable") or None, "delay": 2})

    try:
        return Path(snapshot_download(name, revision=revision, tqdm_class=Bar, **options))
    except Exception as error:  # The Hub's errors and its HTTP client's share no narrower base.
        at = f" at revision {revision!r}" if revision else ""
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
        raise SourceError(
            f"{name!r} is not a path here, and the Hugging Face Hub did not supply it{at} "
            f"({cause}). Check the name, the connection and, if gated, your login."
        ) from error
