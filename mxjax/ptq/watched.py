"""Calibrates any NNX model, by watching its layers while it runs."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mxjax._src.families import fused_groups
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.training.dot import as_matrices
from mxjax._src.training.linear import FORWARD, transformed
from mxjax._src.training.observer import Observer, Product
from mxjax._src.training.recipe import Matmul
from mxjax.checkpoint.converting import Progress, tensor_scale_for
from mxjax.nnx import InputScale
from mxjax.nnx.freezing import install, pack
from mxjax.nnx.hooks import hook_of, kind_of, modules, stack_shape
from mxjax.nnx.watching import watching
from mxjax.ptq.fitting import Fitted, Settings, fit
from mxjax.ptq.moments import Moments, accumulate_rows, largest_finite

Forward = Callable[[Any, Any], Any]
Index = tuple[int, ...]


class Slot(NamedTuple):
    """A layer, and its place in a stack."""

    path: str
    place: Index


class _Seen(NamedTuple):
    """One call's inputs `[..., tokens, in]`; and for experts, the owner of each token."""

    inputs: Any
    owners: Any


class _Inputs(Observer):
    """Keeps the inputs of the `wanted` slots. Which those are can change without compiling."""

    def __init__(self, *, exact: bool) -> None:
        self.exact = exact
        self.order: dict[str, None] = {}
        self.wanted: Callable[[Slot], bool] = lambda slot: True
        self.seen: dict[Slot, list[_Seen]] = collections.defaultdict(list)

    def measure(self, path: str, product: Product) -> Any:
        if product.name != "forward":
            return None
        self.order[path] = None
        x = product.given[0].astype(jnp.float32) if self.exact else product.used[0].values()
        return _Seen(x, product.groups and product.groups.owners)

    def receive(self, path: str, index: Index, seen: dict[str, Any]) -> None:
        if self.wanted(slot := Slot(path, index)):
            self.seen[slot].append(seen["forward"])


@dataclasses.dataclass
class _Runner:
    """Runs a copy of a model, so that its own state, such as batch statistics, stays as it is."""

    model: nnx.Module
    forward: Forward
    observer: _Inputs

    def __post_init__(self) -> None:
        def run(graph: Any, state: Any, batch: Any) -> None:
            self.forward(nnx.merge(graph, state, copy=True), batch)

        self._run = jax.jit(run, static_argnums=0)

    def __call__(self, batch: Any) -> dict[Slot, list[_Seen]]:
        self.observer.seen = collections.defaultdict(list)
        with watching(self.model, self.observer):
            self._run(*nnx.split(self.model), batch)
        return self.observer.seen


def calibrate_in_place(
    model: nnx.Module,
    paths: Sequence[str],
    batches: Sequence[Any],
    forward: Forward,
    settings: Settings,
    progress: Progress,
) -> dict[str, list[Fitted]]:
    """Freezes these converted layers and sets their inputs' scales. Returns how each went."""
    original = _Runner(nnx.clone(model), forward, _Inputs(exact=True))
    ours, layers = _Runner(model, forward, _Inputs(exact=False)), dict(modules(model))
    largest: dict[Slot, float] = collections.defaultdict(float)
    for batch in batches:
        for slot, calls in original(batch).items():
            largest[slot] = max(largest[slot], *(float(largest_finite(c.inputs)) for c in calls))
    slots = [slot for slot in largest if slot.path in paths]
    for path in paths:
        _set_input_scale(layers[path], {s.place: largest[s] for s in slots if s.path == path})
    configs = {path: hook.recipe.forward for path in paths if (hook := hook_of(layers[path]))}
    packed = {path: pack(path, layers[path], c) for path, c in configs.items() if c.rhs}
    floats = {path: _float_matrices(layers[path], configs[path]) for path in packed}
    for path, matrices in packed.items():
        install(layers[path], matrices)
    results: dict[str, list[Fitted]] = {path: [] for path in packed}
    slots = [slot for slot in slots if slot.path in packed and floats[slot.path] is not None]
    for together in progress(_rounds(slots, list(original.observer.order))):
        original.observer.wanted = ours.observer.wanted = together.__contains__
        totals: dict[Slot, Moments] = {}
        for batch in batches:
            wanted = original(batch) if settings.correction else {}
            for slot, calls in ours(batch).items():
                shape = packed[slot.path].shape[len(slot.place) :]
                for at, rows in _rows(shape, calls, wanted.get(slot, [])):
                    key = Slot(slot.path, slot.place + at)
                    total = totals.get(key) or Moments.zeros(shape[-2], shape[-2])
                    totals[key] = accumulate_rows(total, *rows)
        for (path, at), moments in sorted(totals.items()):
            weights, quantizer = floats[path], configs[path].rhs
            assert weights is not None and isinstance(quantizer, Quantizer)
            scale = packed[path][at].tensor_scale
            fitted = fit(repr(path), weights[at], moments, quantizer, settings, tensor_scale=scale)
            results[path].append(fitted)
            packed[path] = _with(packed[path], at, fitted.weights)
            layers[path].kernel.set_value(packed[path])
    return results


def _set_input_scale(layer: Any, largest: dict[Index, float]) -> None:
    """A place in a stack that was never called takes the largest scale of the others."""
    hook = hook_of(layer)
    if hook is None or not isinstance(quantizer := hook.recipe.forward.lhs, Quantizer):
        return
    if largest and (widest := tensor_scale_for(max(largest.values()), quantizer)):
        scales = np.full(stack_shape(layer), widest)
        for index, found in largest.items():
            scales[index] = tensor_scale_for(found, quantizer)
        hook.input_scale = InputScale(jnp.asarray(scales))


def _rounds(slots: list[Slot], traced: list[str]) -> list[set[Slot]]:
    """The slots in the order of their calls. The members of a fused group go together."""
    leaders = {member: group[0] for group in fused_groups(traced) for member in group}
    ranks = {slot.path: len(slot.place) for slot in slots}
    rounds: dict[Slot, set[Slot]] = collections.defaultdict(set)
    # Stacked layers that are traced one after the other are called in turns, as by one scan.
    for _, run in itertools.groupby((path for path in traced if path in ranks), ranks.get):
        places = {path: i for i, path in enumerate(run)}
        members = [slot for slot in slots if slot.path in places]
        for slot in sorted(members, key=lambda slot: (slot.place, places[slot.path])):
            rounds[Slot(leaders.get(slot.path, slot.path), slot.place)].add(slot)
    return list(rounds.values())


def _rows(
    shape: tuple[int, ...], calls: list[_Seen], originals: list[_Seen]
) -> Iterator[tuple[Index, list[np.ndarray]]]:
    """For each of a layer's matrices, its inputs and those that it should have got.

    Where the rows of the two runs need not be the same tokens, the first stand for both.
    """
    paired = len(calls) == len(originals) == 1 and calls[0].owners is None
    for call, at in itertools.product(calls, np.ndindex(shape[:-2])):
        pair = call.inputs, originals[0].inputs if paired else call.inputs
        chosen = at if call.owners is None else call.owners == at[0]
        yield at, [x[chosen].reshape(-1, shape[-2]) for x in pair]


def _with(matrices: MXArray, at: Index, one: MXArray) -> MXArray:
    """With one matrix replaced, under the tensor scale that it had."""

    def put(old: Any, new: Any) -> Any:
        if old is None:
            return None
        whole = np.array(old)
        whole[at] = new
        return jax.device_put(whole, old.sharding)

    data, scales = put(matrices.data, one.data), put(matrices.scales, one.scales)
    return dataclasses.replace(matrices, data=data, scales=scales)


def _float_matrices(layer: Any, forward: Matmul) -> np.ndarray | None:
    """A layer's weights as its matmul quantises them, unless a mask fixes some of them."""
    kind, stack = kind_of(layer), stack_shape(layer)
    if kind is None or getattr(layer, "mask", None) is not None:
        return None

    def one(kernel: Any) -> Array:
        matrices = as_matrices(*kind.arrange(layer, kernel), -2)
        return transformed(forward, (None, matrices), FORWARD, None)[1]

    kernels = np.asarray(layer.kernel[...], np.float32)
    found = jax.vmap(one)(kernels.reshape(-1, *kernels.shape[len(stack) :]))
    return np.asarray(found).reshape(stack + found.shape[1:])
