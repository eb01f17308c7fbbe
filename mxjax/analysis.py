"""What quantising does to a tensor, to each layer of a model, and to its gradient.

The functions that take a model want one that `mxjax.nnx.convert` has converted and that is not
frozen. They call `model(*inputs)` on a copy, and `loss` maps that output to a scalar.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from mxjax._src.matmul.operand import Operand
from mxjax._src.measures.tensors import (
    QuantizationError,
    format_errors,
    known,
    quantization_error,
    ratio,
    rounding_noise,
    value_error,
)
from mxjax._src.measures.units import dot_stages, hardware_errors
from mxjax._src.table import Table, column
from mxjax._src.training.dot import as_matrices
from mxjax._src.training.linear import DGRAD, FORWARD, Call, linear, transformed
from mxjax._src.training.recipe import Recipe
from mxjax.nnx.hooks import Hook, converted, hook_name
from mxjax.nnx.sharing import succeed
from mxjax.nnx.surgery import unfrozen

__all__ = [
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
class Sensitivity:
    """The relative RMS error of the model's output, and its loss, with only `layer` quantised."""

    layer: str = column("layer")
    output_error: float = column("output error", ".2%")
    loss_increase: float | None = column("loss increase", "+.2e")


class _Replaced(Hook):
    """A hook that calls what `replacement` makes of it. It keeps its place among its siblings."""

    def __init__(self, hook: Hook, replacement: Callable[[Hook], Any]) -> None:
        super().__init__(hook.plain, hook.through, hook.recipe, None)
        self.share, self.replacement = hook.share, replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        return self.replacement(self)(*args, **kwargs)


def _rehooked(model: nnx.Module, replacement: Callable[[int, str, Hook], Any]) -> Any:
    """A copy with a plain function in place of each hook."""
    copy: Any = nnx.clone(model)
    for index, (path, layer, hook) in enumerate(unfrozen(copy)):
        replaced = _Replaced(hook, functools.partial(replacement, index, path))
        setattr(layer, hook_name(layer) or "", replaced)
        succeed(layer, hook)
    return copy


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(record: Callable[[Any], None], y: Array) -> Array:
    """`y`, whose cotangent is recorded."""
    return y


_tap.defvjp(lambda _, y: (y, None), lambda record, _, dy: (jax.debug.callback(record, dy) or dy,))


def layer_errors(
    model: nnx.Module, *inputs: Any, loss: Loss | None = None, seed: int = 0
) -> Table[LayerError]:
    """Error, clipping and underflow of each layer's tensors, as an unquantised pass gives them.

    With a `loss`, the gradient of each layer's outputs is measured too, as dgrad quantises it. A
    layer that is called several times, or a stack of layers, is pooled. Layers that share a tensor
    scale are measured under it. What a whole quantiser of a user's clips is not known.
    """
    calls: dict[str, list[Any]] = collections.defaultdict(list)
    gradients: dict[str, list[Any]] = collections.defaultdict(list)

    def recorder(_: int, path: str, hook: Hook) -> Any:
        def dot(x: Array, w: Array, dimensions: Any, **options: Any) -> Array:
            (left, right), (x_batch, w_batch) = ([*map(tuple, pair)] for pair in dimensions)
            a, b = (
                as_matrices(x, left, x_batch, -1),
                as_matrices(hook.scaled(w), right, w_batch, -2),
            )
            jax.debug.callback(calls[path].append, (a, b))
            y = lax.dot_general(x, w, dimensions, **options)
            matrices = y.reshape(*a.shape[:-1], b.shape[-1])
            return _tap(gradients[path].append, matrices).reshape(y.shape)

        return hook.unquantised if hook.through is None else functools.partial(hook.through, dot)

    copy = _rehooked(model, recorder)
    if loss is None:
        jax.block_until_ready(copy(*inputs))
    else:
        jax.block_until_ready(nnx.grad(lambda copy: loss(copy(*inputs)))(copy))
    jax.effects_barrier()
    rows = []
    for path, _, hook in converted(model):
        for name, error in _measure(hook.recipe, calls[path], gradients[path], seed).items():
            shares = (None, None) if name == "outputs" else (known(error.clipped), error.flushed)
            rows.append(LayerError(path, name, error.sqnr_db, *shares))
    return Table(rows)


def _measure(
    recipe: Recipe, calls: list[Any], gradients: list[Any], seed: int
) -> dict[str, QuantizationError]:
    errors: dict[str, QuantizationError] = collections.defaultdict(QuantizationError)
    key, forward = jax.random.key(seed), recipe.forward
    for x, weights in calls:
        w, shared = (
            (weights.x, weights.tensor_scale) if isinstance(weights, Operand) else (weights, None)
        )
        rotated = transformed(forward, (x, w), FORWARD, key)
        named = zip(("inputs", "weights"), (forward.lhs, forward.rhs), (-1, -2), strict=True)
        for tensor, (name, quantizer, axis) in zip(rotated, named, strict=True):
            if quantizer is not None:
                scale = shared if name == "weights" else None
                errors[name] += value_error(tensor, quantizer, axis, key, scale)
        exact = np.asarray(x, float) @ np.asarray(w, float)
        if forward.lhs or forward.rhs:
            y = linear(jnp.asarray(x), jax.tree.map(jnp.asarray, weights), Call(key), recipe)
            noise = np.asarray(y, float) - exact
            errors["outputs"] += QuantizationError(signal=_energy(exact), noise=_energy(noise))
    for dy in gradients:
        if recipe.dgrad.lhs is not None:
            [dy] = transformed(recipe.dgrad, (dy,), DGRAD, key)
            errors["gradient"] += value_error(dy, recipe.dgrad.lhs, -1, key)
    return errors


def _energy(tree: Any) -> float:
    return sum(float(np.square(np.asarray(x, float)).sum()) for x in jax.tree.leaves(tree))


def gradient_errors(
    model: nnx.Module, *inputs: Any, loss: Loss, draws: int = 16, seed: int = 0
) -> Table[GradientError]:
    """Bias, variance and cosine of the gradient under the model's recipes; `"all"` comes first.

    Only the rounding noise differs between the draws. Dropout keeps its masks.
    """
    if draws < 2:
        raise ValueError(f"A variance needs draws=2 or more; got {draws}.")
    if not any(hook.recipe.stochastic for _, _, hook in converted(model)):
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

    exact = gradient_of(_rehooked(model, lambda _, __, hook: hook.unquantised))(0)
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
        cosine = np.mean(list(map(ratio, dots, np.sqrt(energies * size))))
        bias = math.sqrt(ratio(max(offset, 0), size))
        return GradientError(label, bias, float(ratio(variance, size)), float(cosine))

    return Table([row("all", list(exact)), *(row(name, [name]) for name in exact)])


def sensitivity(
    model: nnx.Module, *inputs: Any, loss: Loss | None = None, seed: int = 0
) -> Table[Sensitivity]:
    """The layers, worst first, by what quantising each alone does to the loss, or the output."""
    graph, state = nnx.split(model)

    @jax.jit
    def run(state: Any, inputs: Any, chosen: int) -> tuple[Any, Any]:
        def switched(index: int, _: str, hook: Hook) -> Any:
            return lambda *args, **kwargs: lax.cond(
                chosen == index,
                lambda: hook.apply(jax.random.key(seed), *args, **kwargs),
                lambda: hook.unquantised(*args, **kwargs),
            )

        output = _rehooked(nnx.merge(graph, state), switched)(*inputs)
        return output, loss and loss(output)

    exact, base = run(state, inputs, -1)
    rows, size = [], _energy(exact)
    for index, (path, _, _) in enumerate(converted(model)):
        output, value = run(state, inputs, index)
        noise = _energy(jax.tree.map(functools.partial(np.subtract, dtype=float), output, exact))
        increase = None if loss is None else float(value) - float(base)
        rows.append(Sensitivity(path, math.sqrt(ratio(noise, size)), increase))
    return Table(sorted(rows, key=lambda r: -(r.loss_increase or 0 if loss else r.output_error)))
