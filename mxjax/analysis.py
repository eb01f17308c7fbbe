"""What quantising does to a tensor, to each layer of a model, and to its gradient.

The functions that take a model want one that `mxjax.nnx.convert` has converted and that is not
frozen. They call `model(*inputs)` on a copy, and `loss` maps that output to a scalar.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mxjax._src.matmul.operand import Operand
from mxjax._src.measures.operands import Meter, sums
from mxjax._src.measures.tensors import (
    QuantizationError,
    energy,
    format_errors,
    known,
    quantization_error,
    ratio,
    rounding_noise,
)
from mxjax._src.measures.units import dot_stages, hardware_errors
from mxjax._src.table import Table, column
from mxjax._src.training.observer import Product
from mxjax.nnx.hooks import PerLayer
from mxjax.nnx.reaching import converted, stack_of
from mxjax.nnx.surgery import revert, unfrozen
from mxjax.nnx.watching import watching

__all__ = [
    "Monitor",
    "QuantizationError",
    "Table",
    "dot_stages",
    "format_errors",
    "gradient_errors",
    "hardware_errors",
    "layer_errors",
    "quantization_error",
    "rounding_noise",
    "sensitivity",
]

Loss = Callable[[Any], Array]


@dataclasses.dataclass(frozen=True)
class LayerError:
    """What quantising does to a layer's `"inputs"`, `"weights"`, `"outputs"` or `"gradient"`."""

    layer: str = column("layer")
    tensor: str = column("tensor")
    sqnr_db: float = column("SQNR (dB)", ".2f")
    clipped: float | None = column("clipped", ".2%")
    flushed: float | None = column("flushed to 0", ".2%")


@dataclasses.dataclass(frozen=True)
class GradientError:
    """How a parameter's gradient under a recipe relates to the unquantised one, `g`.

    Attributes:
        parameter: Its path, or `"all"`.
        bias: The distance from the mean gradient to `g`, over `|g|`, less what the variance
            of a finite number of draws explains.
        variance: The mean squared distance of a draw from the mean, over `|g|^2`.
        cosine: The mean cosine between a draw and `g`.
    """

    parameter: str = column("parameter")
    bias: float = column("bias", ".4f")
    variance: float = column("variance", ".4f")
    cosine: float = column("cosine", ".4f")


@dataclasses.dataclass(frozen=True)
class LayerSensitivity:
    """The relative RMS error of the model's output, and its loss, with only `layer` quantised."""

    layer: str = column("layer")
    output_error: float = column("output error", ".2%")
    loss_increase: float | None = column("loss increase", "+.2e")


@dataclasses.dataclass(frozen=True)
class OperandError:
    """What quantising does to one operand of a layer's `"forward"`, `"dgrad"` or `"wgrad"` matmul.

    Attributes:
        layer: Its path, and its index if it is in a stack.
        matmul: Which of the three.
        operand: `"inputs"`, `"weights"` or `"gradient"`. Attention's keys and values are weights.
    """

    layer: str = column("layer")
    matmul: str = column("matmul")
    operand: str = column("operand")
    sqnr_db: float = column("SQNR (dB)", ".2f")
    clipped: float | None = column("clipped", ".2%")
    flushed: float = column("flushed to 0", ".2%")


class Monitor(Meter):
    """Measures every operand that is quantised, from inside a training step.

    It works under `jit`, `scan` and `remat`, and changes no result. A step is compiled once for
    each monitor, so make one and keep it. For a function, pass it to `mxjax.transform`.

    Args:
        sample: Of an operand with more values, about this many are measured: whole vectors along
            the contracted axis, evenly spread. `None` measures all, which can double a step's time.

    Raises:
        ValueError: If `sample` is neither a positive whole number nor `None`.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import analysis, nnx as mxnn
        >>> model = mxnn.Linear(32, 32, recipe=mx.recipes.qat("mxfp4"), rngs=nnx.Rngs(0))
        >>> with analysis.Monitor().watching(model) as monitor:
        ...     y = model(jnp.ones((4, 32)))
        >>> [(row.matmul, row.operand) for row in monitor.table()]
        [('forward', 'weights')]
    """

    def __init__(self, sample: int | None = 2**15) -> None:
        super().__init__(sample)

    @contextlib.contextmanager
    def watching(self, model: nnx.Module) -> Iterator[Monitor]:
        """Starts afresh, and measures a converted model. Split the model inside the block.

        Yields:
            The monitor.

        Raises:
            ValueError: If no layer has a recipe.
        """
        self.clear()
        with watching(model, self):
            yield self

    def table(self) -> Table[OperandError]:
        """Returns a row for each operand, with all calls since `clear` or `watching` pooled.

        Raises:
            ValueError: If nothing has been measured.
        """
        rows = [
            OperandError(path + str(list(index) or ""), matmul, name, *_figures(error))
            for (path, index, matmul, name), error in self.errors().items()
        ]
        if not rows:
            raise ValueError(
                "Nothing was measured. Call the model, or split it, within `with monitor.watching("
                "model):`. A function that was compiled around the model before does not see it."
            )
        return Table(rows)


def _figures(error: QuantizationError) -> tuple[float, float | None, float]:
    return error.sqnr_db, known(error.clipped), error.flushed


class _Unquantised(Meter):
    """Measures layers that go on with exact results, and how far their own would be from those."""

    exact = True

    def measure(self, path: str, product: Product) -> Any:
        if product.attention or product.name == "wgrad":
            return None
        found = super().measure(path, product) or {}
        if product.name == "dgrad":
            found.pop("weights", None)
        elif product.config.lhs or product.config.rhs:
            found["outputs"] = sums(product.exact(), Operand(product.result), product.result.size)
        return found


def _copy(model: nnx.Module, key: Array) -> Any:
    """A copy whose rounding noise comes from `key`."""
    unfrozen(copy := nnx.clone(model))
    nnx.reseed(copy, policy="match_shape", rounding=key)
    return copy


def _switched(model: nnx.Module, key: Array, chosen: Any) -> Any:
    """A copy in which only the layer with the index `chosen` is quantised."""
    for index, (_, module, controls) in enumerate(converted(copy := _copy(model, key))):
        enabled = jnp.full(stack_of(module, controls), chosen == index)
        controls.enabled = PerLayer(
            enabled & (True if controls.enabled is None else controls.enabled[...])
        )
    return copy


def layer_errors(
    model: nnx.Module, *inputs: Any, loss: Loss | None = None, seed: int = 0
) -> Table[LayerError]:
    """Error, clipping and underflow of each layer's tensors, as an unquantised pass gives them.

    With a `loss`, the gradient of each layer's outputs is measured too, as dgrad quantises it. A
    layer that is called several times, or a stack of layers, is pooled. Layers that share a tensor
    scale are measured under it. What a whole quantiser of a user's clips is not known.

    Returns:
        A row for each layer and tensor, with its `sqnr_db` and the shares `clipped` and `flushed`.

    Raises:
        ValueError: If no layer has a recipe, or one is frozen.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import analysis, nnx as mxnn
        >>> model = mxnn.Linear(32, 32, recipe=mx.recipes.qat("mxfp4"), rngs=nnx.Rngs(0))
        >>> [row.tensor for row in analysis.layer_errors(model, jnp.ones((4, 32)))]
        ['weights', 'outputs']
    """
    copy, meter = _copy(model, jax.random.key(seed)), _Unquantised()
    with watching(copy, meter):
        run = copy if loss is None else functools.partial(nnx.grad(lambda m, *x: loss(m(*x))), copy)
        jax.block_until_ready(run(*inputs))
    pooled: dict[tuple[str, str], QuantizationError] = collections.defaultdict(QuantizationError)
    for (path, _, _, name), error in meter.errors().items():
        pooled[path, name] += error
    rows = [LayerError(*names, *_figures(error)) for names, error in pooled.items()]
    order = {path: i for i, (path, _, _) in enumerate(converted(model))}
    return Table(
        dataclasses.replace(row, flushed=None) if row.tensor == "outputs" else row
        for row in sorted(rows, key=lambda row: order.get(row.layer, len(order)))
    )


def _energy(tree: Any) -> float:
    return sum(energy(np.asarray(x, float)) for x in jax.tree.leaves(tree))


def gradient_errors(
    model: nnx.Module, *inputs: Any, loss: Loss, draws: int = 16, seed: int = 0
) -> Table[GradientError]:
    """How the gradient under the model's recipes relates to the unquantised one.

    Only the rounding noise differs between the draws. Dropout keeps its masks.

    Returns:
        A row for `"all"` and then for each `parameter`, with its `bias`, `variance` and `cosine`.

    Raises:
        ValueError: If no layer has a recipe, one is frozen, or `draws` is less than 2.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import analysis, nnx as mxnn
        >>> model = mxnn.Linear(32, 32, recipe=mx.recipes.qat("mxfp4"), rngs=nnx.Rngs(0))
        >>> table = analysis.gradient_errors(model, jnp.ones((4, 32)), loss=jnp.sum)
        >>> [row.parameter for row in table]
        ['all', 'bias', 'kernel']
    """
    if draws < 2:
        raise ValueError(f"A variance needs draws=2 or more; got {draws}.")
    if not any(r.stochastic for *_, controls in converted(model) for r in controls.recipes):
        draws = 1

    def gradient_of(model: nnx.Module) -> Callable[[int], dict[str, np.ndarray]]:
        graph, parameters, *rest = nnx.split(model, nnx.Param, ...)

        def objective(parameters: Any, rest: Any, inputs: Any, key: Array) -> Array:
            copy: Any = nnx.merge(graph, parameters, *rest, copy=True)
            nnx.reseed(copy, policy="match_shape", rounding=key)
            return loss(copy(*inputs))

        compiled = jax.jit(jax.grad(objective))

        def draw(index: int) -> dict[str, np.ndarray]:
            key = jax.random.fold_in(jax.random.key(seed), index)
            flat = nnx.to_flat_state(compiled(parameters, rest, inputs, key))
            return {".".join(map(str, path)): np.asarray(g[...], float) for path, g in flat}

        return draw

    revert(plain := nnx.clone(model))
    exact = gradient_of(plain)(0)
    mean = {name: np.zeros_like(g) for name, g in exact.items()}
    products: dict[str, list[Any]] = {name: [] for name in exact}
    for sample in map(gradient_of(model), range(draws)):
        for name, g in sample.items():
            mean[name] += g / draws
            products[name].append((_energy(g), np.vdot(g, exact[name])))

    def row(label: str, names: list[str]) -> GradientError:
        size = _energy([exact[name] for name in names])
        energies, dots = sum(np.array(products[name]) for name in names).T  # type: ignore[union-attr]
        spread = max(energies.mean() - _energy([mean[name] for name in names]), 0)
        variance = ratio(spread * draws, draws - 1)
        offset = _energy([mean[name] - exact[name] for name in names]) - variance / draws
        cosine = np.mean(list(map(ratio, dots, np.sqrt(energies * size), strict=True)))
        bias = math.sqrt(ratio(max(offset, 0), size))
        return GradientError(label, bias, float(ratio(variance, size)), float(cosine))

    return Table([row("all", list(exact)), *(row(name, [name]) for name in exact)])


def sensitivity(
    model: nnx.Module, *inputs: Any, loss: Loss | None = None, seed: int = 0
) -> Table[LayerSensitivity]:
    """What quantising each layer alone does to the output, and to any loss.

    Returns:
        A row for each `layer`, with its `output_error` and `loss_increase`. The worst comes first:
        by the loss if there is one.

    Raises:
        ValueError: If no layer has a recipe, or one is frozen.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import analysis, nnx as mxnn
        >>> model = mxnn.Linear(32, 32, recipe=mx.recipes.qat("mxfp4"), rngs=nnx.Rngs(0))
        >>> [row] = analysis.sensitivity(model, jnp.ones((4, 32)))
        >>> 0 < row.output_error < 0.3
        True
    """
    graph, state = nnx.split(model)

    @jax.jit
    def run(state: Any, inputs: Any, chosen: int) -> tuple[Any, Any]:
        output = _switched(nnx.merge(graph, state), jax.random.key(seed), chosen)(*inputs)
        return output, loss and loss(output)

    exact, base = run(state, inputs, -1)
    rows, size = [], _energy(exact)
    for index, (path, _, _) in enumerate(converted(model)):
        output, value = run(state, inputs, index)
        noise = _energy(jax.tree.map(functools.partial(np.subtract, dtype=float), output, exact))
        increase = None if loss is None else float(value) - float(base)
        rows.append(LayerSensitivity(path, math.sqrt(ratio(noise, size)), increase))
    return Table(sorted(rows, key=lambda r: -(r.loss_increase or 0 if loss else r.output_error)))
