"""Calibrates a language model from one checkpoint into another, a layer at a time."""

import collections
import contextlib
import dataclasses
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from mxjax import models
from mxjax._src import files
from mxjax._src.files import PathLike
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.quantizer import Quantizer, QuantizerLike, as_quantizer
from mxjax._src.sources import locate
from mxjax._src.table import by_reason
from mxjax._src.training.patterns import Patterns
from mxjax.checkpoint import folders
from mxjax.checkpoint.converting import Conversion, Converted, Progress, best_quantizer
from mxjax.checkpoint.planning import Plan
from mxjax.checkpoint.reading import reciprocal
from mxjax.checkpoint.serving import Activations, Target
from mxjax.models.decoder import checked_tokens
from mxjax.models.served import as_served
from mxjax.ptq import mixing
from mxjax.ptq.decoders import Calibrated, Choice, calibrated, in_batches
from mxjax.ptq.fitting import Settings, check_fittable
from mxjax.ptq.rotating import write_rotated

SENSED_TOKENS = 4096  # How many of the tokens measure the sensitivity.

LinearAt = tuple[int, str]  # A decoder layer, and the path of a linear layer within it.


def convert(
    source: PathLike,
    destination: PathLike,
    quantizer: QuantizerLike | Sequence[QuantizerLike],
    tokens: ArrayLike,
    *,
    bits: float | None = None,
    activations: Activations = False,
    rotate: bool = False,
    settings: Settings | None = None,
    exclude: Patterns = (),
    include: Patterns = (),
    target: Target = None,
    revision: str | None = None,
    overwrite: bool = False,
    progress: Progress = iter,
) -> Converted:
    """`mxjax.checkpoint.convert` with calibration, for the families that `mxjax.models` runs.

    It holds one decoder layer in memory, with the tokens' activations at that layer.

    Args:
        source: A model's folder, or `owner/name` on the Hugging Face Hub.
        destination: A new or empty folder.
        quantizer: For the weights: a `Quantizer`, a `Format` or a format's name. With `bits`, a
            list of them to choose from.
        tokens: Integers `[windows, length]`, such as `mxjax.models.read_tokens` gives.
        bits: The most bits that the quantised weights may take on average, with their scales.
        activations: The format in which servers are to quantise those layers' inputs, or `True`
            for that of each layer's weights. NVFP4 gets its static scales from the tokens.
        rotate: Whether to fold random rotations into the weights first. It helps MXFP4, and gives a
            model whose output layer is tied to its embedding one of its own.
        settings: In place of the defaults.
        exclude: Patterns for more layers to keep, such as `"layers.0"`.
        include: Patterns for linear layers to quantise although they are kept by default.
        target: Who must be able to read it, as for `mxjax.checkpoint.convert`.
        revision: A branch, tag or commit of a model on the Hub.
        overwrite: Whether to replace a checkpoint at `destination`.
        progress: Wraps each sequence of layers, as `tqdm` does.

    Returns:
        A report, whose `notes` name each layer that could not be calibrated as usual.

    Raises:
        ValueError: If the model cannot be run, or a target would refuse or misread the result.
            Nothing is written then.

    Examples:
        >>> from mxjax import models, ptq
        >>> name = "HuggingFaceTB/SmolLM2-135M"
        >>> tokens = models.read_tokens(name, "text.txt")  # doctest: +SKIP
        >>> report = ptq.convert(name, "smol-nvfp4", "nvfp4", tokens)  # doctest: +SKIP
    """
    given: list[Any] = list(quantizer) if isinstance(quantizer, list | tuple) else [quantizer]
    options = _options(given, bits, activations)
    model = models.stream(source, revision=revision)
    tokens = np.asarray(checked_tokens(tokens, model.architecture))
    if rotate:
        with _rotated(source, revision, destination, overwrite) as (folder, left):
            report = convert(
                folder, destination, quantizer, tokens, bits=bits, activations=activations,
                settings=settings, exclude=exclude, include=include, target=target,
                overwrite=overwrite, progress=progress,
            )  # fmt: skip
        untied = ["Rotating gave the output layer weights of its own."] * model.architecture.tied
        return dataclasses.replace(report, left=left, notes=(*report.notes, *untied))
    quantizers = [option.weights for option in options]
    job = Conversion(source, quantizers, exclude, include, activations, target, revision)
    places = _places(model, job)
    choices = dict.fromkeys(itertools.chain(*places.values()), options[0])

    def planned() -> Plan:
        return job.plan(lambda name: choices[places[name][0]].weights)

    chosen = planned()
    if bits is not None:
        files.check_free(files.destination(destination), overwrite)  # Before the work, not after.
        # Rounding to nearest stands in for the sweep, so it should search for its scales too.
        rounded = [
            o._replace(weights=best_quantizer(q)) for o, q in zip(options, given, strict=True)
        ]
        some = tokens[: max(SENSED_TOKENS // tokens.shape[1], 1)]
        found = mixing.measured(model, rounded, some, lambda *at: choices.get(at), progress)
        picks = found.choose(bits)
        for index, path in choices:
            choices[index, path] = options[found.quantizers.index(picks[f"layers.{index}.{path}"])]
        chosen = planned()
    results = calibrated(
        model, in_batches(tokens), lambda *at: choices.get(at), settings or Settings(), progress
    )
    remarks: dict[str, str] = {}
    tensors = _tensors(job, chosen, _by_tensor(model, results, remarks))
    name = _described({name: choices[at[0]].weights for name, at in places.items()}, model)
    report = job.write(destination, tensors, chosen, name, overwrite)
    notes = [f"Calibrated on {tokens.size:,} tokens.", *by_reason("Check", remarks), *report.notes]
    return dataclasses.replace(report, notes=tuple(notes))


@contextlib.contextmanager
def _rotated(
    source: PathLike, revision: str | None, destination: PathLike, overwrite: bool
) -> Iterator[tuple[Path, dict[str, str]]]:
    """A temporary folder with the rotated model, and the source's files that it lacks."""
    base = locate(source, revision=revision, side_files=True)
    target = files.destination(destination)
    files.check_free(target, overwrite)
    if overwrite and base.is_dir():  # What writes the result will not know the real source.
        folders.check_replaceable(
            target, folders.SideFiles.of(base, target), folders.every_file(base)
        )
    with tempfile.TemporaryDirectory(prefix="mxjax-") as scratch:
        folder = Path(scratch, "rotated")
        yield folder, write_rotated(models.stream(base), folder)


def _options(given: list[Any], bits: float | None, activations: Activations) -> list[Choice]:
    """What a layer can be given."""
    quantizers = list(map(as_quantizer, given))
    if not quantizers or (len(quantizers) > 1) != (bits is not None):
        raise ValueError(
            "Give one format, or several together with a budget of bits, such as --format nvfp4 "
            "--format mxfp8 --bits 5."
        )
    if bits is not None:
        mixing.check_budget(quantizers, bits)
    for quantizer in quantizers:
        check_fittable(quantizer)
    if activations is False:
        return list(map(Choice, quantizers))
    return [
        Choice(q, as_served(q.format if activations is True else activations)) for q in quantizers
    ]


def _places(model: models.Streamed, job: Conversion) -> dict[str, list[LinearAt]]:
    """The linear layers that each tensor to be quantised holds."""
    found = collections.defaultdict(list)
    for index, groups in enumerate(model.architecture.groups):
        for path in (path for group in groups for path in group.paths):
            names = [stored.name for stored in model.stored(index, path)]
            if 0 < len(kept := job.kept.keys() & names) < len(names):
                raise ValueError(
                    f"{min(kept)!r} is kept, but other experts of its layer are not. Exclude all "
                    "of them, or none."
                )
            for name in () if kept else names:
                found[name].append((index, path))
    for item in job.items.values():
        if item.axis is not None and item.source not in found:
            raise ValueError(
                f"Calibration covers the decoder layers' linear weights, and {item.source!r} is "
                "none of them. Do not include it, or convert without calibrating."
            )
    return found


def _by_tensor(
    model: models.Streamed, results: Iterable[Calibrated], remarks: dict[str, str]
) -> Iterator[tuple[str, MXArray, Any]]:
    """The source's tensors, quantised, with their inputs' scales. This adds to `remarks`."""
    parts: list[MXArray] = []
    for result in results:
        places = model.stored(result.layer, result.path)
        matrices = [fitted.weights for fitted in result.fitted]
        stacked = len(model.checkpoint.shapes[places[0].name]) == 3
        for i, fitted in enumerate(result.fitted):
            if fitted.note:
                remarks[f"{places[0].name}[{i}]" if stacked else places[i].name] = fitted.note
        if stacked:
            parts.append(jax.tree.map(lambda *x: np.stack(x), *matrices))
            if places[0].part and len(parts) < places[0].part[1]:
                continue
            # Parts lie side by side, under the tensor scales that they share.
            join = lambda *x: x[0] if x[0].ndim == 1 else np.concatenate(x, -1)  # noqa: E731
            matrices, parts = [jax.tree.map(join, *parts)], []
        for stored, matrix in zip(places, jax.device_get(matrices), strict=True):
            yield stored.name, matrix if stored.inputs_first else matrix.mT, result.input_scale


def _tensors(
    job: Conversion, chosen: Plan, quantised: Iterable[tuple[str, MXArray, Any]]
) -> Iterator[tuple[str, Any]]:
    """All that the new checkpoint holds."""
    made_from, scaled = collections.defaultdict(list), set(chosen.calibrated)
    for name, item in job.items.items():
        if item.axis is None:
            yield name, job.read(name)
        else:
            made_from[item.source].append(name)
    for source, x, scale in quantised:
        for name in made_from[source]:
            yield name, job.items[name].cut(x)
            if (module := name.removesuffix(".weight")) in scaled:
                yield f"{module}.input_global_scale", reciprocal(scale).reshape(1)


def _described(quantizers: Mapping[str, Quantizer], model: models.Streamed) -> str:
    """The quantiser, or each one's share of the weights and their mean width."""
    sizes = collections.Counter[Quantizer]()
    for name, quantizer in quantizers.items():
        sizes[quantizer] += int(np.prod(model.checkpoint.shapes[name]))
    if len(sizes) == 1:
        return str(*sizes)
    shares = {quantizer: size / sizes.total() for quantizer, size in sizes.most_common()}
    bits = sum(quantizer.format.bits_per_value * share for quantizer, share in shares.items())
    return " and ".join(f"{q} ({share:.0%})" for q, share in shares.items()) + f", {bits:.2f} bits"
