"""How the operands of a layer's matmuls are seen from outside a compiled function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from mxjax._src.matmul.grouped import Groups
from mxjax._src.matmul.operand import Operand
from mxjax._src.training.recipe import Matmul


class Product(NamedTuple):
    """One matmul of a layer, while it is traced.

    Attributes:
        name: `"forward"`, `"dgrad"` or `"wgrad"`.
        config: That part of the layer's recipe.
        given: Both operands as matrices, after any transform: floats, or frozen `MXArray` values.
            The forward ones are `[..., tokens, in]` and `[..., in, out]`.
        used: The same, as the matmul takes them.
        result: What the matmul gives.
        exact: A function that gives it without quantising.
        groups: For experts, the groups of the tokens. For wgrad, those are in its tiles.
        attention: Whether both forward operands are activations.
    """

    name: str
    config: Matmul
    given: tuple[Any, Any]
    used: tuple[Operand, Operand]
    result: Array
    exact: Callable[[], Array]
    groups: Groups | None
    attention: bool


class Observer:
    """What watches layers. Compiled functions are kept for each observer, so reuse one.

    Attributes:
        exact: Whether the layers go on with unquantised results, so that errors do not compound.
    """

    exact = False

    def measure(self, path: str, product: Product) -> Any:
        """Arrays to send to `receive`, or `None`. It is traced."""
        raise NotImplementedError

    def receive(self, path: str, index: tuple[int, ...], seen: dict[str, Any]) -> None:
        """Takes one call's measures by the matmuls' names. `index` is the place in a stack."""
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Watch:
    """An observer's place at one layer. Under a scan, `index` is traced."""

    index: tuple[Array, ...]
    observer: Observer = dataclasses.field(metadata={"static": True})
    path: str = dataclasses.field(metadata={"static": True})
    attention: bool = dataclasses.field(default=False, metadata={"static": True})

    def measure(self, product: Product) -> tuple[Array, dict[str, Any]]:
        """The result to go on with, and the measure under the matmul's name."""
        seen = self.observer.measure(self.path, product)
        result = product.exact() if self.observer.exact else product.result
        return result, {} if seen is None else {product.name: seen}

    def send(self, seen: dict[str, Any]) -> None:
        """Has the observer receive measures when they have been computed."""
        if seen:
            deliver = functools.partial(_deliver, self.observer, self.path)
            jax.debug.callback(deliver, self.index, seen)


def _deliver(observer: Observer, path: str, index: Any, seen: dict[str, Any]) -> None:
    observer.receive(path, tuple(map(int, index)), jax.tree.map(np.array, seen))
