"""How a model's linear layers are stored and multiplied, counted as they go by."""

import collections
import math

from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.training.recipe import Matmul
from mxjax.models.layer import Layer
from mxjax.nnx.hooks import hook_of

FLOAT = "float"


class Census:
    """The weights that have each setting, and the bits that all of them take."""

    def __init__(self) -> None:
        self._bits, self._weights = 0.0, 0
        self._found = {
            key: collections.Counter[str]() for key in ("weights", "activations", "hardware")
        }

    def add(self, layer: Layer) -> None:
        for linear in (layer.linear(path) for group in layer.groups for path in group.paths):
            size, hook = linear.kernel.get_value().size, hook_of(linear)
            forward = Matmul() if hook is None else hook.recipe.forward
            static = hook is not None and hook.input_scale is not None
            names = forward.rhs or FLOAT, _activations(forward, static), forward.hardware or ""
            for found, name in zip(self._found.values(), names, strict=True):
                found[str(name)] += size
            self._bits += size * _width(forward, layer.architecture.float_bits)
            self._weights += size

    @property
    def bits_per_weight(self) -> float:
        """With the block scales. It is NaN if a user's function quantises any of them."""
        return self._bits / self._weights

    def settings(self) -> dict[str, str | None]:
        """In words; where layers differ, the commonest first."""
        return {
            key: " + ".join(name for name, _ in found.most_common() if name) or None
            for key, found in self._found.items()
        }


def _width(forward: Matmul, float_bits: int) -> float:
    if isinstance(forward.rhs, Quantizer):
        return forward.rhs.format.bits_per_value
    return math.nan if forward.rhs else float_bits


def _activations(forward: Matmul, static: bool) -> str:
    return str(forward.lhs or FLOAT).replace("per_row", "static" if static else "per token")
