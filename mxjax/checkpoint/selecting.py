"""Which tensors of a model are quantised, and why the others are not."""

import dataclasses
import re

from mxjax._src.families import Family, ends_with
from mxjax._src.training.patterns import matches
from mxjax.checkpoint.serving import is_embedding

# Guesses, for a model of no known family. They err towards keeping a layer.
HEADS = ("output", "proj_out", "head", "classifier", "score", "qa_outputs", "embed_out")
ROUTER = re.compile(r"router|(^|\.)(gate|gating|wg|\w+_gate|gating_\w+)(\.|$)")


@dataclasses.dataclass(frozen=True)
class Selection:
    """The rules of one conversion.

    Attributes:
        family: The model's, if it is known.
        exclude: Patterns for more layers to keep.
        include: Patterns for layers to quantise although they are kept by default.
        multiple: What a layer's inputs must be a multiple of.
    """

    family: Family | None
    exclude: list[str]
    include: list[str]
    multiple: int

    def inputs_axis(self, name: str) -> int:
        """The axis that a matmul contracts."""
        if self.family and (stack := self.family.stack(name)):
            return stack.inputs
        linear = self.family and ends_with(name.removesuffix(".weight"), self.family.linear)
        return -2 if self.family and self.family.inputs_first and linear else -1

    def reason_to_keep(self, name: str, shape: tuple[int, ...], floating: bool) -> str | None:
        """`None` for a tensor to quantise."""
        stacked = len(shape) == 3 and self.family and self.family.stack(name)
        if len(shape) == 3 and not stacked and "experts" in name.split("."):
            return "stacked experts whose order of axes is not known"
        if not floating or not (stacked or len(shape) == 2 and name.endswith(".weight")):
            return "not a floating-point matrix named *.weight"
        if any(matches(pattern, name) for pattern in self.exclude):
            return "excluded"
        role = self._role(name.removesuffix(".weight"), bool(stacked))
        if role and not any(matches(pattern, name) for pattern in self.include):
            return role
        if 0 in shape or shape[self.inputs_axis(name)] % self.multiple:
            return f"its inputs are no multiple of {self.multiple}"
        return None

    def _role(self, module: str, stacked: bool) -> str | None:
        """What a module is, unless it is a layer to quantise."""
        usual = "an embedding, output head or router"
        if (family := self.family) is None:
            head = module in HEADS or ends_with(module, ["lm_head"])
            return usual if head or is_embedding(module) or ROUTER.search(module) else None
        if family.in_tower(module):
            return "outside the main stack of layers"
        if ends_with(module, (*family.heads, *family.routers)) or is_embedding(module):
            return usual
        known = stacked or ends_with(module, family.linear)
        return None if known else "not among this family's linear layers"
