"""Quantises a model's linear weights, from one checkpoint into another."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxjax._src.families import Family, family_of, fused_groups
from mxjax._src.files import PathLike
from mxjax._src.formats import as_format
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.ops import FLOATS, dequantize, quantize, shared_tensor_scale
from mxjax._src.quantize.quantizer import Quantizer, QuantizerLike, scale_rules
from mxjax._src.quantize.roundings import ROUNDINGS
from mxjax._src.quantize.rules import SCALE_RULES
from mxjax._src.sources import locate
from mxjax._src.table import by_reason
from mxjax._src.training.patterns import Patterns, as_patterns, matches
from mxjax._src.xla.primitive import CPU_OPTIONS
from mxjax.checkpoint import folders
from mxjax.checkpoint.arranging import Item, arranged
from mxjax.checkpoint.layouts import Layout, is_moderate
from mxjax.checkpoint.planning import Outline, Plan, layout_for, plan
from mxjax.checkpoint.reading import Checkpoint, load
from mxjax.checkpoint.selecting import Selection
from mxjax.checkpoint.serving import Activations, Target, as_readers
from mxjax.checkpoint.writing import write

Progress = Callable[[Sequence[Any]], Iterable[Any]]  # Such as `tqdm`.

CHUNK = 1 << 17
BEST_RULES = ("even", "search")  # A format gets the first that applies to it.

# For many small calls, this is quicker than checking and copying the arguments each time.
_quantize = jax.jit(quantize, static_argnums=1, compiler_options=CPU_OPTIONS)


@dataclasses.dataclass(frozen=True, repr=False)
class Converted:
    """What `convert` did.

    Attributes:
        format: The quantiser.
        converted: The quantised weights.
        kept: Why each other tensor of two axes or more was left as it is.
        layout: Whose layout the quantised weights have.
        readers: The programs that are known to load the folder and give its values.
        left: Why each file of the source that was not carried over was left.
        notes: What else a user should know.
    """

    format: str
    converted: list[str]
    kept: dict[str, str]
    layout: str
    readers: tuple[str, ...]
    left: dict[str, str]
    notes: tuple[str, ...]

    @property
    def portable(self) -> bool:
        """Whether another program is known to load the folder."""
        return bool(self.readers)

    def __repr__(self) -> str:
        where = f"the {self.layout} layout, for {' and '.join(self.readers)}"
        if self.layout == "mxjax":
            where = "a layout that only mxjax reads"
        elif not self.readers:
            where = f"the {self.layout} layout"
        lines = [f"Quantised {len(self.converted)} weights to {self.format}, in {where}."]
        left = [f"Did not carry over {name!r}: {why}." for name, why in self.left.items()]
        return "\n".join([*lines, *self.notes, *by_reason("Kept", self.kept), *left])


def convert(
    source: PathLike,
    destination: PathLike,
    quantizer: QuantizerLike,
    *,
    exclude: Patterns = (),
    include: Patterns = (),
    activations: Activations = False,
    target: Target = None,
    revision: str | None = None,
    overwrite: bool = False,
    progress: Progress = iter,
) -> Converted:
    """Quantises a model's linear layers and experts, and saves them with all else that it has.

    Embeddings, output heads, routers and vision towers are kept as they are. Layers that a server
    fuses share one tensor scale.

    Args:
        source: As for `load`.
        destination: As for `save`.
        quantizer: A `Quantizer`. A `Format` or a format's name gets the scale rule that measured
            best for weights: `"even"` for E8M0 scales, and `"search"` for others.
        exclude: Patterns for more layers to keep, such as `"layers.0"`.
        include: Patterns for layers to quantise although they are kept by default.
        activations: An MX format in which servers are to quantise those layers' inputs.
        target: Who must be able to read it: `"transformers"`, `"vllm"`, a list of them, or
            `"mxjax"` for its own layout. The default is both programs.
        revision: As for `load`.
        overwrite: Whether to replace a checkpoint at `destination`.
        progress: Wraps the list of tensor names, as `tqdm` does.

    Returns:
        A report that prints in a few lines. Its `converted` lists the quantised weights, `kept` has
        the reason for each other matrix, and `readers` are the programs that are known to load the
        folder.

    Raises:
        ValueError: If a target would refuse or misread the result. Nothing is written then.
        FileExistsError: As for `save`.

    Examples:
        >>> import tempfile, numpy as np
        >>> from mxjax import checkpoint
        >>> with tempfile.TemporaryDirectory() as top:
        ...     checkpoint.save(f"{top}/plain", {"proj.weight": np.ones((32, 32), np.float32)})
        ...     print(checkpoint.convert(f"{top}/plain", f"{top}/packed", "mxfp4").converted)
        ['proj.weight']
    """
    quantizer = best_quantizer(quantizer)
    job = Conversion(source, [quantizer], exclude, include, activations, target, revision)
    chosen = job.plan(lambda name: quantizer)
    if chosen.calibrated:
        raise ValueError(
            "NVFP4 activations need a calibrated scale for each layer. Give a text with "
            "--calibrate (mxjax.ptq.convert in Python), or leave activations out."
        )
    tensors = _converted(job, quantizer, progress)
    return job.write(destination, tensors, chosen, str(quantizer), overwrite)


def best_quantizer(quantizer: QuantizerLike) -> Quantizer:
    """A format with the scale rule that measured best for weights; a `Quantizer` as it is."""
    if isinstance(quantizer, Quantizer):
        return quantizer
    format = as_format(quantizer)
    return Quantizer(format, next((r for r in BEST_RULES if r in scale_rules(format)), None))


class Conversion:
    """What is to become of a model's tensors, whichever way they are rounded.

    Its arguments are those of `convert`, with every quantiser that some weight may get.

    Attributes:
        family: The model's, if it is known.
        kept: Why each of the source's tensors that is not quantised is kept.
        items: The tensors of the result.
    """

    def __init__(
        self,
        source: PathLike,
        quantizers: Sequence[Quantizer],
        exclude: Patterns,
        include: Patterns,
        activations: Activations,
        target: Target,
        revision: str | None,
    ) -> None:
        readers = as_readers(target)
        for quantizer in quantizers:
            if quantizer.stochastic or quantizer.per_row or quantizer.format.tiled:
                raise ValueError(
                    f"convert takes no key, tiles or scales per row; got {quantizer!r}. Use "
                    "quantize and checkpoint.save."
                )
        model = load(locate(source, revision=revision, side_files=True))
        family = family_of(model.config, model)
        family = family and family.oriented(model.config, model.shapes)
        multiple = math.lcm(*map(_multiple, quantizers))
        selection = Selection(family, as_patterns(exclude), as_patterns(include), multiple)
        servable = all(_layout("a.weight", q, (1, multiple), -1, None) for q in quantizers)
        if readers is None and (not servable or family and not family.readers):
            readers = ()
        self.family, self.kept = family, _kept(model, selection)
        # Only MXFP4 has a layout for every family's experts, so any other format decides.
        hardest = max(quantizers, key=lambda q: q.stored_format.name != "mxfp4")
        self.items = arranged(model, selection, self.kept, hardest, readers)
        self._model, self._readers, self._activations = model, readers, activations
        self._base = model.path if model.path.is_dir() else None
        self._read = functools.lru_cache(1)(model.__getitem__)

    def read(self, name: str) -> np.ndarray:
        """One of the `items`, not quantised."""
        return self.items[name].cut(self._read(self.items[name].source))

    def plan(self, quantizer_of: Callable[[str], Quantizer]) -> Plan:
        """Raises if a reader would fail on the source's tensors, quantised so."""

        def outline(name: str, item: Item) -> Outline:
            if item.axis is None:
                return Outline(len(item.shape))
            layout = _layout(name, quantizer_of(item.source), item.shape, item.axis, self.family)
            return Outline(len(item.shape), True, layout)

        outlines = {name: outline(name, item) for name, item in self.items.items()}
        config = self._model.config if self._base else {}
        return plan(config, self.family, outlines, self._activations, self._readers)

    def write(
        self,
        destination: PathLike,
        tensors: Iterable[tuple[str, Any]],
        chosen: Plan,
        format: str,
        overwrite: bool,
    ) -> Converted:
        """Saves the `tensors`, which are made only once the destination is known to be free."""
        model, base, family = self._model, self._base, self.family
        needed = folders.every_file(base) if base else model.files
        left = write(destination, tensors, chosen, base, needed, overwrite)
        layout = next((layout.maker for layout in chosen.layouts.values()), "mxjax")
        notes = chosen.notes
        if not chosen.readers and (chosen.layouts or not family):
            why = "the table of model families does not have all that was quantised"
            if not family:
                why = (
                    "the model's family is not known, so its layers' roles were guessed from names"
                )
            elif not base:
                why = "a single file brings no configuration"
            notes = (f"Unverified: {why}.", *notes)
        kept = {name: why for name, why in self.kept.items() if len(model.shapes[name]) > 1}
        return Converted(format, [*chosen.quantised], kept, layout, chosen.readers, left, notes)


def _layout(
    name: str, quantizer: Quantizer, shape: tuple[int, ...], axis: int, family: Family | None
) -> Layout | None:
    if not is_moderate(quantizer.tensor_scale or 1):
        return None
    return layout_for(name, quantizer.stored_format, shape, axis, family)


def _kept(model: Checkpoint, selection: Selection) -> dict[str, str]:
    """Why each tensor that is not to be quantised is kept."""
    for pattern in selection.exclude + selection.include:
        if not any(matches(pattern, name) for name in model):
            known = ", ".join(map(repr, list(model)[:4]))
            raise ValueError(f"The pattern {pattern!r} matches no layer. Names look like: {known}.")
    if name := min(model.quantised, default=None):
        x: Any = model[name]
        raise ValueError(f"{name!r} is {x.format.name} already. Convert the original model.")
    kept = {}
    for name, shape in model.shapes.items():
        if reason := selection.reason_to_keep(name, shape, name in model.floating):
            kept[name] = reason
    if len(kept) == len(model):
        reasons = dict.fromkeys(why for name, why in kept.items() if len(model.shapes[name]) > 1)
        raise ValueError(
            f"No weight can be quantised: {'; '.join(reasons) or 'there is no matrix'}."
        )
    return kept


def _converted(
    job: Conversion, quantizer: Quantizer, progress: Progress
) -> Iterator[tuple[str, Any]]:
    """Reads each tensor once. The members of a fused group are read together."""
    items, family = job.items, job.family
    chosen = [name.removesuffix(".weight") for name, x in items.items() if x.axis is not None]
    groups = fused_groups(chosen, family) if quantizer.measures_tensor else []
    mates = {
        f"{m}.weight": [f"{other}.weight" for other in group] for group in groups for m in group
    }
    done = set[str]()
    for name in progress(list(items)):
        if items[name].axis is None:
            yield name, job.read(name)
        elif name not in done:
            group = {member: job.read(member) for member in mates.get(name, [name])}
            top = max(_largest(member, x) for member, x in group.items())
            done |= group.keys()
            for member, x in group.items():
                turned = items[member].axis == -2
                q = _quantized(member, x.mT if turned else x, quantizer, top)
                yield member, q.mT if turned else q


def _multiple(quantizer: Quantizer) -> int:
    """Rows of a multiple of this hold whole blocks and whole words."""
    format = quantizer.format
    return int(np.lcm(format.block_size or 1, 32 // np.gcd(32, format.element.bits)))


def _largest(name: str, x: np.ndarray) -> float:
    if x.dtype not in FLOATS:
        raise ValueError(f"{name!r} is {x.dtype}. Save it as float32, bfloat16 or float16.")
    # Magnitudes are ordered as their patterns are, and NumPy is slow on 16-bit floats.
    patterns = x.view(f"i{x.itemsize}")
    negative = patterns.view(f"u{x.itemsize}").max() & np.iinfo(patterns.dtype).max
    top = float(np.array(max(int(patterns.max()), int(negative)), patterns.dtype).view(x.dtype))
    if not np.isfinite(top):
        raise ValueError(f"{name!r} holds NaN or infinity. Repair the model, or exclude the layer.")
    return top


def tensor_scale_for(largest: Any, quantizer: Quantizer) -> jax.Array | None:
    """That of any tensor with this `largest` magnitude, if the quantiser computes one."""
    if not quantizer.measures_tensor:
        return None
    return shared_tensor_scale([jnp.asarray(np.array([largest], np.float32))], (quantizer,))


def _quantized(name: str, x: np.ndarray, quantizer: Quantizer, largest: float) -> MXArray:
    """`quantize`, under the tensor scale of `largest` unless the quantiser has its own."""
    scale = tensor_scale_for(largest, quantizer)
    if quantizer.rule in SCALE_RULES.values() and quantizer.rounder in ROUNDINGS.values():
        return _in_chunks(x, quantizer, scale)
    # Any other stage may look at a block's place or at its neighbours, and may give NaN.
    q = quantize(x, quantizer, tensor_scale=scale)
    if np.isnan(np.asarray(dequantize(q))).any():
        raise ValueError(
            f"{quantizer} turns {name!r} into NaN. Make its scale rule return positive, finite "
            "scales, and its rounding finite values."
        )
    return q


def _in_chunks(x: np.ndarray, quantizer: Quantizer, scale: jax.Array | None) -> MXArray:
    """`quantize` in chunks of whole blocks and words, so that one shape is compiled."""
    size, flat = max(CHUNK // _multiple(quantizer), 1) * _multiple(quantizer), x.reshape(-1)
    chunks = [flat[start : start + size] for start in range(0, flat.size, size)]
    chunks[-1] = np.pad(chunks[-1], (0, size - chunks[-1].size))
    pieces = [_quantize(chunk, quantizer, tensor_scale=scale) for chunk in chunks]

    def joined(*parts: jax.Array) -> Any:
        if parts[0].ndim == 0:
            return parts[0]
        whole = np.concatenate(parts)
        return whole[: flat.size * parts[0].size // size].reshape(*x.shape[:-1], -1)

    return dataclasses.replace(jax.tree.map(joined, *pieces), length=x.shape[-1])
