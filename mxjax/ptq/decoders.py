"""Calibrates a language model one layer at a time, in one pass over the text.

Two streams go through it: the original model's, and that of the model as quantised so far. Each
group of linear layers is fitted to what the second gives it, toward what the first gets from it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.ops import dequantize, fake_quantize
from mxjax._src.quantize.quantizer import Quantizer
from mxjax.checkpoint.converting import Progress, tensor_scale_for
from mxjax.models import Layer
from mxjax.models.architecture import Group
from mxjax.models.layer import State
from mxjax.models.sharding import batch_tokens
from mxjax.nnx import revert
from mxjax.nnx.hooks import hooked
from mxjax.ptq.fitting import Fitted, Settings, fit
from mxjax.ptq.moments import Moments, accumulate, accumulate_rows, largest_finite, outermost_jit


class Choice(NamedTuple):
    """How a linear layer's weights and inputs are quantised."""

    weights: Quantizer
    inputs: Quantizer | None = None


class Calibrated(NamedTuple):
    """One linear layer, or one stack of experts.

    Attributes:
        layer: The decoder layer's index.
        path: Within that layer.
        fitted: Its weights `[in, out]`, or those of each expert.
        input_scale: The static tensor scale of its inputs, if they take one.
    """

    layer: int
    path: str
    fitted: list[Fitted]
    input_scale: Array | None


Choose = Callable[[int, str], Choice | None]


def in_batches(tokens: np.ndarray) -> list[np.ndarray]:
    """Windows `[count, length]` in batches of one size."""
    count, length = tokens.shape
    size = next(n for n in range(max(batch_tokens() // length, 1), 0, -1) if count % n == 0)
    return np.split(tokens, count // size)


def calibrated(
    model: Any, batches: Sequence[Any], choose: Choose, settings: Settings, progress: Progress
) -> Iterator[Calibrated]:
    """Each chosen linear layer of a loaded or streamed model, which is left as it is."""
    ours = [model.embed(tokens).astype(jnp.float32) for tokens in batches]
    originals = ours if settings.correction else []
    for index in progress(range(len(model.layers))):
        source = in_float32(model.layers[index])
        original = _working_copy(source)
        layer = jax.tree.map(lambda x: x, original)
        ours, originals = ([_enter(layer, x) for x in stream] for stream in (ours, originals))
        for step, group in enumerate(layer.groups):
            choices = {path: c for path in group.paths if (c := choose(index, path))}
            ours, scale = _as_served(ours, next((c.inputs for c in choices.values()), None))
            goals = [state.inputs for state in originals if not group.adds]
            originals = [_advance(original, state, step) for state in originals]
            if group.adds and not group.routed:  # It can repair the residual stream's errors too.
                gap = functools.partial(_gap, source.linear(group.paths[0]).bias)
                goals = list(map(gap, originals, ours, strict=True))
            for quantizer in dict.fromkeys(choice.weights for choice in choices.values()):
                paths = [path for path, choice in choices.items() if choice.weights == quantizer]
                kernels = [source.linear(path).kernel[...] for path in paths]
                name = " and ".join(repr(f"layers.{index}.{path}") for path in paths)
                results = _fit_group(name, kernels, group, ours, goals, quantizer, settings)
                for path, fitted in zip(paths, results, strict=True):
                    values = [dequantize(one.weights, jnp.bfloat16) for one in fitted]
                    kernel = jnp.stack(values) if group.routed else values[0]
                    layer.linear(path).kernel.set_value(kernel)
                    yield Calibrated(index, path, fitted, scale)
            ours = [_advance(layer, state, step) for state in ours]
        ours, originals = ([state.residual for state in stream] for stream in (ours, originals))


def in_float32(layer: Layer) -> Layer:
    """A copy of a layer, without any recipe."""
    copy = nnx.clone(layer)
    if hooked(copy):
        revert(copy)
    return jax.tree.map(lambda x: x.astype(jnp.float32), copy)


def _working_copy(layer: Layer) -> Layer:
    """A layer whose linear layers multiply bfloat16, as a server's do, and add in float32."""
    copy = jax.tree.map(lambda x: x, layer)
    for group in copy.groups:
        for linear in map(copy.linear, group.paths):
            linear.kernel.set_value(linear.kernel[...].astype(jnp.bfloat16))
            linear.promote_dtype, linear.preferred_element_type = _as_they_are, jnp.float32
    return copy


def _as_they_are(arrays: Any, **_: Any) -> Any:
    return arrays


@outermost_jit
def _enter(layer: Layer, x: Array) -> State:
    state = layer.enter(x)
    return state._replace(inputs=state.inputs.astype(jnp.bfloat16))


@functools.partial(outermost_jit, static_argnums=2)
def _advance(layer: Layer, state: State, step: int) -> State:
    state = layer.advance(state, step)
    return state._replace(inputs=state.inputs if step == 3 else state.inputs.astype(jnp.bfloat16))


@outermost_jit
def _gap(bias: Any, wanted: State, ours: State) -> Array:
    """The product that would bring our residual stream to the original's."""
    gap = wanted.residual - ours.residual
    return (gap if bias is None else gap - bias[...][None, None]).astype(jnp.bfloat16)


def _as_served(states: list[State], quantizer: Quantizer | None) -> tuple[list[State], Any]:
    """With inputs as a server multiplies them; and any static tensor scale of those."""
    if quantizer is None:
        return states, None
    scale = tensor_scale_for(np.max([largest_finite(state.inputs) for state in states]), quantizer)
    quantizer = dataclasses.replace(quantizer, per_row=False)
    inputs = (fake_quantize(state.inputs, quantizer, tensor_scale=scale) for state in states)
    return [state._replace(inputs=x) for state, x in zip(states, inputs, strict=True)], scale


def _fit_group(
    name: str,
    kernels: list[Array],
    group: Group,
    states: list[State],
    goals: list[Array],
    quantizer: Quantizer,
    settings: Settings,
) -> list[list[Fitted]]:
    """For each kernel, its matrices. They are fitted side by side, so they share a tensor scale."""
    weights = jnp.concatenate(kernels, -1)
    if group.routed:
        pairs = zip(weights, _moments_of_experts(states), strict=True)
        results = [fit(name, matrix, moments, quantizer, settings) for matrix, moments in pairs]
    else:
        moments = Moments.zeros(len(weights), goals[0].shape[-1] if goals else None)
        for state, goal in itertools.zip_longest(states, goals):
            moments = accumulate(moments, state.inputs, goal)
        results = [fit(name, weights, moments, quantizer, settings, of_outputs=group.adds)]
    edges = itertools.pairwise(itertools.accumulate((k.shape[-1] for k in kernels), initial=0))
    return [[r._replace(weights=_columns(r.weights, *ends)) for r in results] for ends in edges]


@functools.partial(outermost_jit, static_argnums=(1, 2))
def _columns(weights: MXArray, start: int, end: int) -> MXArray:
    return weights[:, start:end]


def _moments_of_experts(states: list[State]) -> Iterator[Moments]:
    """Those of the tokens that reach each expert, weighted by its share in their results.

    The two streams may route a token differently, so experts repair no earlier errors.
    """
    batches = [
        np.split(x * routing.weights[:, None].astype(x.dtype), np.cumsum(routing.sizes)[:-1])
        for x, routing in jax.device_get([(state.inputs, state.routing) for state in states])
    ]
    for parts in zip(*batches, strict=True):
        rows = np.concatenate(parts)
        yield accumulate_rows(Moments.zeros(rows.shape[1]), rows)
