"""Models as JSON files."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any, get_args

from mxjax._src.choices import check_choice, name_of
from mxjax._src.files import PathLike, new_file_or_folder
from mxjax._src.formats import ELEMENTS, NARROW_SCALES, WIDE, Element
from mxjax._src.formats.format import MAX_BLOCK
from mxjax._src.units.model import Evidence, Input, Model, attested

KIND, VERSION = "mxjax model", 1
LARGEST_FILE = 1 << 22
_ELEMENTS = ELEMENTS | WIDE


def save(
    model: Model,
    path: PathLike,
    *,
    notes: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a model as JSON, with any `notes` on where it came from.

    Raises:
        TypeError: If `model` is no `Model`, or JSON cannot hold the notes.
        FileExistsError: If the path is taken, unless `overwrite` is set.
        OSError: If the file cannot be written.
        ValueError: If the path starts with the home of a user who does not exist.

    Examples:
        >>> import tempfile
        >>> from mxjax import hardware
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     hardware.save(hardware.hopper.replace(sum_bits=14), f"{folder}/wider.json")
    """
    if not isinstance(model, Model):
        raise TypeError(f"save takes a Model and then a path; got {model!r}.")
    fields = _to_json(model)
    record = {"format": KIND, "version": VERSION, "notes": dict(notes or {}), "model": fields}
    with new_file_or_folder(path, overwrite) as new:
        new.write_text(json.dumps(record | {"sha256": _digest(fields)}, indent=1) + "\n")


def load(path: PathLike) -> Model:
    """Returns the model that `save` or `mxjax probe fit` wrote. An edited one is `"inferred"`.

    Raises:
        OSError: If the file cannot be read.
        ValueError: If it is not a whole model file, or needs a newer mxjax.

    Examples:
        >>> import tempfile
        >>> from mxjax import hardware
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     hardware.save(hardware.ada, f"{folder}/ada.json")
        ...     print(hardware.load(f"{folder}/ada.json"))
        ada (silicon)
    """
    with open(os.path.expanduser(path), "rb") as file:
        text = file.read(LARGEST_FILE)
    try:
        record = json.loads(text)
        check_version(record, KIND, VERSION)
        return _from_json(record["model"], record.get("sha256") == _digest(record["model"]))
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        reason = " ".join(reason.splitlines()).rstrip(".")
        raise ValueError(
            f"{str(path)!r} is not a whole model file: {reason}. Make one with mxjax probe fit."
        ) from error


def check_version(record: Any, kind: str, version: int) -> None:
    """Raises unless a JSON value says that it is this version of this kind of file."""
    found = record.get("format") if isinstance(record, dict) else None
    if found != kind:
        raise ValueError(f"its format is {found!r}, not {kind!r}")
    if record.get("version") != version:
        raise ValueError(f"it has version {record.get('version')!r}, which needs a newer mxjax")


def _digest(fields: Any) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _to_json(model: Model) -> dict[str, Any]:
    def side(input: Input) -> dict[str, Any]:
        element = name_of(input.element, _ELEMENTS) or dataclasses.asdict(input.element)
        return {"element": element, "block": input.block, "scale": input.scale and input.scale.name}

    return {
        "name": model.name,
        "evidence": model.evidence,
        **model.parameters,
        "paths": list(map(_to_json, model.paths)),
        "inputs": sorted(([side(a), side(b)] for a, b in model.inputs), key=str),
    }


def _from_json(fields: dict[str, Any], intact: bool) -> Model:
    def side(element: Any, block: int | None, scale: str | None) -> Input:
        element = _ELEMENTS[element] if isinstance(element, str) else Element(**element)
        if block is not None and not (type(block) is int and 1 <= block <= MAX_BLOCK):
            raise ValueError(f"an input has block={block!r}")
        return Input(element, block, NARROW_SCALES[scale] if scale else None)

    for name, value in fields.items():
        kinds = {"name": str, "inputs": list, "paths": list}.get(name, int | str | None)
        if not isinstance(value, kinds):
            raise ValueError(f"{name} cannot be {value!r}")
    fields = fields | {
        "inputs": frozenset((side(**a), side(**b)) for a, b in fields["inputs"]),
        "paths": tuple(_from_json(path, intact) for path in fields["paths"]),
    }
    check_choice("evidence", evidence := fields.pop("evidence"), get_args(Evidence))
    return attested(evidence if intact else "inferred", Model(**fields))
