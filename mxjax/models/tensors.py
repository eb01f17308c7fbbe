"""Where each of a decoder's variables lies in a checkpoint."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mxjax._src.families import ends_with
from mxjax._src.quantize.array import MXArray
from mxjax.checkpoint import Checkpoint
from mxjax.models.architecture import Architecture

# Buffers that older releases of transformers saved, and scales that are looked up as needed.
SPARE = (
    *("inv_freq", "attn.bias", "attention.bias", "masked_bias"),
    *("input_scale", "input_global_scale", "k_scale", "v_scale"),
)


class Location(NamedTuple):
    """A tensor that holds a variable, or one expert's share of it.

    Attributes:
        name: The checkpoint's.
        inputs_first: Whether its matrices are `(in, out)`.
        part: If the variable is one of several equal runs of its outputs, which, and of how many.
    """

    name: str
    inputs_first: bool = False
    part: tuple[int, int] | None = None

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")


class Tensors:
    """A checkpoint under a `Decoder`'s names, in the order of axes of `mxjax.nnx.weights`."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        self.checkpoint, self.architecture = checkpoint, architecture
        family, wiring = architecture.family, architecture.wiring
        self.family = family.oriented(checkpoint.config, checkpoint.shapes)
        embedding, layers, norm, head = wiring.ends
        # A model that was saved without its head has no prefix.
        prefix = "" if f"{embedding}.weight" in checkpoint else f"{family.prefix}."
        self.roots = {
            "embed_tokens": prefix + embedding,
            "embed_positions": prefix + wiring.positions,
            "layers": prefix + layers,
            "norm": prefix + norm,
            "lm_head": head,
        }

    def where(self, name: str) -> list[Location]:
        """The tensors of a variable such as `layers.0.mlp.up_proj.weight`, which may be absent."""
        root, _, rest = name.partition(".")
        stored = f"{self.roots[root]}.{rest}"
        if root != "layers":
            return [Location(stored)]
        index, _, within = rest.partition(".")
        path, _, leaf = within.rpartition(".")
        groups = self.architecture.groups[int(index)]
        if (group := next((g for g in groups if path in g.paths), None)) is None:
            return [Location(stored)]
        if not group.routed:
            return [Location(stored, self.family.inputs_first and leaf == "weight")]
        parent, _, last = stored.removesuffix(f".{leaf}").rpartition(".")
        for stack in self.family.stacks:
            own = stack.name.rpartition(".")[2]
            parts = stack.parts or (own,)
            if last in parts and (whole := f"{parent}.{own}") in self.checkpoint:
                if leaf != "weight":
                    return [Location(f"{whole}_{leaf}")]
                # OpenAI's layout turns the experts as it packs them.
                turned = not stack.parts and self._is_openai(whole)
                part = (parts.index(last), len(parts)) if len(parts) > 1 else None
                return [Location(whole, stack.inputs == -2 and not turned, part)]
        return [Location(f"{parent}.{i}.{last}.{leaf}") for i in range(self.architecture.experts)]

    def _is_openai(self, name: str) -> bool:
        settings = self.checkpoint.config.get("quantization_config") or {}
        return name in self.checkpoint.quantised and settings.get("quant_method") == "mxfp4"

    def check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Raises unless the checkpoint holds variables of these shapes, and nothing unknown."""
        folder, left = repr(str(self.checkpoint.path)), dict(self.checkpoint.shapes)
        usable = self.checkpoint.floating | self.checkpoint.quantised
        for name, shape in shapes.items():
            for stored in self.where(name):
                if stored.name not in self.checkpoint:
                    raise ValueError(
                        f"{folder} lacks {stored.name!r}, which its configuration asks for. Give "
                        "the whole checkpoint of a causal language model."
                    )
                if stored.name not in usable:
                    raise ValueError(
                        f"In {folder}, {stored.name!r} holds no floats, and has no scales that "
                        "mxjax knows. Use the original model."
                    )
                found, wanted = self.checkpoint.shapes[stored.name], self._shape(stored, shape)
                if found != wanted:
                    raise ValueError(
                        f"In {folder}, {stored.name!r} has the shape {found}, but the "
                        f"configuration gives {wanted}. Use the config.json of these weights."
                    )
                left.pop(stored.name, None)
        spare = [*SPARE, f"{self.roots['lm_head']}.weight"]
        spare += [f"{stack.name}_input_scale" for stack in self.family.stacks]
        if unknown := [name for name in left if not ends_with(name, spare)]:
            raise ValueError(
                f"{folder} has {len(unknown)} tensors that its configuration does not explain, "
                f"such as {unknown[0]!r}. mxjax cannot run it without them. Check its config.json."
            )

    def _shape(self, stored: Location, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self._is_one_expert(stored):
            shape = shape[1:]
        if stored.part:
            shape = (shape[0], shape[1] * stored.part[1], shape[2])
        return (*shape[:-2], shape[-1], shape[-2]) if stored.inputs_first else shape

    @staticmethod
    def _is_one_expert(stored: Location) -> bool:
        return stored.name.partition(".experts.")[2][:1].isdigit()

    def read(self, names: Sequence[str]) -> dict[str, Any]:
        """These variables. Quantised ones stay packed."""
        whole = functools.lru_cache(1)(self.checkpoint.__getitem__)

        def one(stored: Location) -> Any:
            x: Any = whole(stored.name)
            x = x.mT if stored.inputs_first else x
            if stored.part is None:
                return x
            index, size = stored.part[0], x.shape[1] // stored.part[1]
            return x[:, index * size : (index + 1) * size]

        def variable(places: list[Location]) -> Any:
            if self._is_one_expert(places[0]):
                return _stacked(places[0].name, list(map(one, places)))
            return one(places[0])

        return {name: variable(self.where(name)) for name in names}


def _stacked(first: str, experts: list[Any]) -> Any:
    if len(set(map(jax.tree.structure, experts))) > 1:
        raise ValueError(
            f"{first!r} and the other experts of its layer are stored in several formats, which no "
            "server multiplies by at once. Quantise all of them alike."
        )
    stack = jax.tree.map(lambda *parts: np.stack(parts), *experts)
    return jax.tree.map(jnp.asarray, stack) if isinstance(stack, MXArray) else stack
