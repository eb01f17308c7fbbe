"""What transformers and vLLM make of a checkpoint, and the settings that tell them how to read it.

The rules are those of transformers 5.27 with compressed-tensors 0.21, and of vLLM 0.36.
"""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mxjax._src.choices import check_choice, name_of
from mxjax._src.families import READERS, Family, ends_with, fused_groups
from mxjax._src.formats import FORMATS, Format, as_format
from mxjax.checkpoint.configs import compressed_arguments
from mxjax.checkpoint.layouts import COMPRESSED_NAMES

Target = str | Iterable[str] | None
Activations = bool | Format | str

# The activations that vLLM multiplies each format of weights by, besides 16-bit ones.
VLLM_ACTIVATIONS = {
    "nvfp4": ("nvfp4",),
    "mxfp4": ("mxfp4", "mxfp8_e4m3"),
    "mxfp6_e2m3": ("mxfp8_e4m3",),
    "mxfp8_e4m3": ("mxfp8_e4m3",),
}
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.\w+")


def as_readers(target: Target) -> tuple[str, ...] | None:
    """The programs that `target` names; none for `"mxjax"`."""
    if target is None:
        return None
    names = tuple(dict.fromkeys([target] if isinstance(target, str) else target))
    for name in names:
        check_choice("target", name, (*READERS, "mxjax"))
    return tuple(name for name in names if name != "mxjax")


class Obstacle(NamedTuple):
    """Why some readers would refuse or misread a checkpoint, and how to change it."""

    readers: tuple[str, ...]
    cause: str
    repair: str


@dataclasses.dataclass(frozen=True)
class Contents:
    """A checkpoint as other programs will see it.

    Attributes:
        config: The model's configuration, if it has one.
        family: Its family, if that is known.
        formats: The format of each module in the compressed-tensors layout.
        kept: The other modules that have a matrix.
        stacks: The tensors of stacked experts that are not quantised.
        activations: As for `save`.
    """

    config: Mapping[str, Any]
    family: Family | None
    formats: Mapping[str, str]
    kept: tuple[str, ...]
    stacks: tuple[str, ...]
    activations: Activations

    def inputs(self, weights: str) -> str | None:
        """The format of the activations that meet weights of this format."""
        if isinstance(self.activations, bool):
            return weights if self.activations else None
        name = name_of(as_format(self.activations), {n: FORMATS[n] for n in COMPRESSED_NAMES})
        check_choice("format for activations", name or self.activations, COMPRESSED_NAMES)
        return name

    @property
    def strangers(self) -> list[str]:
        """The quantised modules that the table does not have as linear layers."""
        family = self.family
        return [
            module
            for module in self.formats
            if not family or family.in_tower(module) or not ends_with(module, family.linear)
        ]

    @property
    def _unpackable(self) -> str | None:
        """Why transformers cannot keep the weights packed in the model's modules, if it cannot."""
        if self.family and not self.family.in_place:
            return "this family's modules read their weights themselves"
        if self.family and self.strangers:
            return f"{self.strangers[0]!r} is no plain linear layer"
        return None

    @property
    def _decodable(self) -> bool:
        """Decoding as it loads, transformers takes one format, and leaves activations alone."""
        return not self.activations and len(set(self.formats.values())) == 1

    @property
    def _other_type(self) -> bool:
        """Packed modules compute in bfloat16, which fails among layers of another type."""
        dtype = self.config.get("dtype") or self.config.get("torch_dtype")
        return bool(self.config) and dtype != "bfloat16"

    def obstacles(self) -> Iterator[Obstacle]:
        """All that is known to keep a reader from giving the stored values."""
        yield from self._groups()
        yield from self._experts()
        used = sorted(set(self.formats.values()))
        for weights in used:
            if (inputs := self.inputs(weights)) not in (None, *VLLM_ACTIVATIONS[weights]):
                choices = " or ".join(VLLM_ACTIVATIONS[weights])
                cause = f"has no kernel for {weights} weights with {inputs} activations"
                yield Obstacle(("vllm",), cause, f"choose {choices} activations")
        for module in filter(is_embedding, self.formats):
            yield Obstacle(
                ("vllm",), f"takes no quantised embedding, such as {module!r}", "keep it"
            )
        if self._unpackable and not self._decodable:
            cause = f"must decode this model as it loads, because {self._unpackable}"
            repair = "use one format for the weights and none for the activations"
            yield Obstacle(("transformers",), cause, repair)

    def _groups(self) -> Iterator[Obstacle]:
        for group in fused_groups([*self.formats, *self.kept], self.family):
            if len({self.formats.get(module) for module in group}) > 1:
                cause = f"multiplies by {', '.join(group)} at once, so they need one format"
                yield Obstacle(("vllm",), cause, "quantise or exclude all of them")

    def _experts(self) -> Iterator[Obstacle]:
        layers = collections.defaultdict(set)
        for module in [*self.formats, *self.kept]:
            if found := _EXPERT.fullmatch(module):
                layers[found[1]].add(self.formats.get(module))
        how = self.family.experts_in_transformers if self.family else "stacks"
        for layer, formats in layers.items():
            if len(formats) > 1:
                cause = f"needs one format for all matrices of {layer}"
                readers = ("vllm",) if how == "apart" else READERS
                yield Obstacle(readers, cause, "quantise or exclude all of them")
        used = set().union(*layers.values())
        mistakes = {
            "nvfp4": ("drops the tensor scales of NVFP4 experts", "use mxfp4"),
            "mxfp8_e4m3": ("cannot load MXFP8 experts", "use mxfp4 or mxfp6_e2m3"),
            None: ("cannot load plain experts beside quantised layers", "quantise all experts"),
        }
        if how == "apart" and self.stacks:
            cause = "takes this family's experts one by one once anything is quantised"
            yield Obstacle(("transformers",), cause, "use checkpoint.convert")
        elif how is None and used - {None}:
            cause = "takes no quantised experts in this family"
            yield Obstacle(("transformers",), cause, "exclude 'experts'")
        elif how == "stacks":
            yield from (Obstacle(("transformers",), *mistakes[x]) for x in mistakes if x in used)
            if used - {None} and len(set(self.formats.values())) > 1:
                cause = "decodes experts in the format of the first layers that it finds"
                yield Obstacle(("transformers",), cause, "use one format")

    def configuration(self, readers: tuple[str, ...]) -> tuple[dict[str, Any], list[str]]:
        """The folder's `config.json`, and what these readers do that a user might not expect."""
        config, notes = {**self.config, "quantization_config": (settings := self._settings())}, []
        if self._decodable and (self._unpackable or self._other_type):
            settings["dequantize"] = True
            why = self._unpackable or "the configuration's type is not bfloat16"
            notes += [f"transformers decodes the weights as it loads, because {why}."]
        elif self._other_type and "transformers" in readers:
            config |= dict.fromkeys({"dtype"} | ({"torch_dtype"} & config.keys()), "bfloat16")
            notes += ["The configuration now asks for bfloat16, as transformers needs."]
        both = {"mxfp4", "mxfp8_e4m3"} & set(self.formats.values())
        if "vllm" in readers and both and not self.activations:
            notes += ["On Blackwell and gfx950, vLLM quantises the activations in this format too."]
        return config, notes

    def _settings(self) -> dict[str, Any]:
        used = sorted(set(self.formats.values()))
        # Servers expect the class as the target; only names can tell formats or embeddings apart.
        by_class = len(used) == 1 and not any(map(is_embedding, self.formats))

        def group(name: str) -> dict[str, Any]:
            inputs = self.inputs(name)
            dynamic = {"dynamic": "local" if inputs and FORMATS[inputs].tensor_scale else True}
            modules = (module for module, format in self.formats.items() if format == name)
            return {
                "targets": ["Linear"] if by_class else sorted(self._spellings(modules)),
                "format": COMPRESSED_NAMES[name],
                "weights": compressed_arguments(name),
                "input_activations": inputs and compressed_arguments(inputs) | dynamic,
                "output_activations": None,
            }

        heads = self.family.heads if self.family else ["lm_head"]
        ignored = self._spellings([*self.kept, *heads]) - self._spellings(self.formats)
        # vLLM asks for stacked experts by the names that they would have one by one.
        layers = dict.fromkeys(_layer_of(name) for name in self.stacks)
        experts = [f"re:.*{re.escape(layer)}\\.experts\\..*" for layer in layers]
        return {
            "quant_method": "compressed-tensors",
            "format": COMPRESSED_NAMES[used[0]] if len(used) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{i}": group(name) for i, name in enumerate(used)},
            "ignore": sorted(ignored) + experts,
            "kv_cache_scheme": None,
        }

    def _spellings(self, modules: Iterable[str]) -> set[str]:
        family = self.family
        return set().union(*(family.spellings(m) if family else {m} for m in modules))


def _layer_of(stack: str) -> str:
    """The end of the path of the block that holds a tensor of stacked experts."""
    found = re.search(r"(\.\d+)?\.[^.]+(?=\.[^.]+\.[^.]+$)", f".{stack}")
    return found[0] if found else ""


def refuse(obstacles: Iterable[Obstacle], readers: tuple[str, ...]) -> None:
    """Raises for the first obstacle to any of the readers, with every way out."""
    found = [obstacle for obstacle in obstacles if set(obstacle.readers) & set(readers)]
    if not found:
        return
    blocked, cause, repair = found[0]
    names = " and ".join(reader for reader in blocked if reader in readers)
    subject = "each" if " and " in names else "it"
    free = [reader for reader in readers if not any(reader in o.readers for o in found)]
    others = " or ".join(f"--for {name}" for name in [*free, "mxjax"])
    raise ValueError(
        f"For {names}, this checkpoint would not do: {subject} {cause}. Either {repair}, or "
        f"choose another reader, with {others} (target= in Python)."
    )


def is_embedding(module: str) -> bool:
    """Whether a module's name is one that embedding tables usually have."""
    last = module.rpartition(".")[2]
    tables = ("wte", "wpe", "shared", "relative_attention_bias", "token_emb", "pos_emb")
    return "embed" in last or last in tables
