"""One tensor scale for the weights of sibling layers that a server fuses."""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxjax._src.families import fused_groups
from mxjax._src.formats import Format
from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.ops import shared_tensor_scale
from mxjax._src.quantize.quantizer import Quantizer
from mxjax.nnx.hooks import Hook, hook_of, hooked, is_frozen, kind_of, stack_shape
from mxjax.nnx.paths import children
from mxjax.nnx.subclassing import watch

Path = tuple[str, ...]


class _Member(NamedTuple):
    """What a group needs of a layer. The layer itself would make a cycle, and keep arrays alive."""

    kernel: Any
    dtype: Any
    quantizer: Quantizer


class _Seat(NamedTuple):
    """A hook's place among the `members` of its group."""

    relink: _Linker
    parent: weakref.ref[Any]
    members: list[_Member]
    place: int


_SEATS: weakref.WeakKeyDictionary[Hook, _Seat] = weakref.WeakKeyDictionary()


def _format(layer: Any) -> Format | None:
    """The format, less any tiles, of weights that compute one tensor scale and can be served."""
    if (hook := hook_of(layer)) is None or not kind_of(layer) or isinstance(layer, nnx.Conv):
        return None
    forward = hook.recipe.forward
    if not isinstance(rhs := forward.rhs, Quantizer) or forward.transform or rhs.per_row:
        return None
    return _untiled(rhs.format) if rhs.measures_tensor else None


@functools.cache
def _untiled(format: Format) -> Format:
    return format.along(-2)


def _alike(layers: Iterable[Any]) -> list[list[Any]]:
    """Those layers that could share a scale, by format, each once."""
    found = collections.defaultdict(list)
    for layer in {id(layer): layer for layer in layers}.values():
        if format := _format(layer):
            found[format].append(layer)
    return list(found.values())


def _hook(layer: Any) -> Hook:
    hook = hook_of(layer)
    assert hook is not None
    return hook


@dataclasses.dataclass(frozen=True)
class _Linker:
    """Seats the hooks of a parent's `groups`. It reads no value: the parent may be half built."""

    groups: tuple[tuple[Path, ...], ...]

    def __call__(self, parent: Any) -> None:
        for paths in self.groups:
            held = children(parent, *{path[0] for path in paths})
            for alike in _alike(held.get(path) for path in paths):
                layers = [(layer, hook) for layer in alike if (hook := _hook(layer)).share]
                members = [_Member(m.kernel, m.dtype, h.recipe.forward.rhs) for m, h in layers]  # type: ignore[arg-type]
                for place, (_, hook) in enumerate(layers):
                    _SEATS[hook] = _Seat(self, weakref.ref(parent), members, place)


def link(model: nnx.Module, *, share: bool) -> None:
    """Makes the converted layers of each fused group `share` a tensor scale, or stop."""
    parents = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Pytree)]
    found = [list(_candidates(parent)) for parent in parents]
    seats = collections.Counter(id(m) for groups in found for _, layers in groups for m in layers)
    sharing: set[int] = set()
    watched = []
    for parent, groups in zip(parents, found, strict=True):
        linked = set()
        for paths, layers in groups:
            # A layer that several parents hold cannot have the scale of each one's group.
            able = [layer for layer in layers if share and seats[id(layer)] == 1]
            if any(map(is_frozen, able)):  # That scale is fixed, and may not suit a newcomer.
                able = [layer for layer in able if _hook(layer).share]
            if len(able) > 1 and len(set(map(stack_shape, able))) == 1:
                sharing.update(map(id, able))
                linked.add(paths)
        watched.append((parent, tuple(sorted(linked))))
    for _, layer, hook in hooked(model):
        if layer is not model or not share:  # The model's own parent is out of sight.
            hook.share = group_scale if id(layer) in sharing else None
    for parent, members in watched:
        names = {path[0] for paths in members for path in paths}
        watch(parent, tuple(sorted(names)), _Linker(members))


def _candidates(parent: nnx.Pytree) -> Iterable[tuple[tuple[Path, ...], list[Any]]]:
    held = children(parent)
    paths = {".".join(path): path for path, child in held.items() if kind_of(child)}
    for names in fused_groups(paths):
        group = tuple(paths[name] for name in names)
        yield from ((group, layers) for layers in _alike(held[path] for path in group))


def succeed(layer: Any, old: Hook) -> None:
    """Gives a layer's new hook the place of its `old` one, if the layer still has its parent."""
    seat = _SEATS.get(old)
    if old.share and seat and seat.parent() is not None and _format(layer):
        _hook(layer).share = old.share
        _SEATS[_hook(layer)] = seat


def _current_seat(hook: Hook) -> _Seat:
    seat = _SEATS.get(hook)
    if seat and (parent := seat.parent()) is not None:
        seat.relink(parent)
        seat = None if _SEATS[hook] is seat else _SEATS[hook]
    if seat is None:
        raise ValueError(
            "This layer shares its weights' tensor scale with the siblings that a server fuses it "
            "with, but is apart from them. Copy or transform the module that holds them all, or "
            "give each its own scale: convert(model, {}, share_scales=False). If the layer was "
            "moved or wrapped, call convert(model, {}) to find the groups anew."
        )
    return seat


def outgrown(model: nnx.Module) -> list[str]:
    """The layers whose weights reach beyond twice the range that a frozen sibling leaves them."""
    found = []
    for path, layer, hook in hooked(model):
        seat = _SEATS.get(hook) if hook.share and not is_frozen(layer) else None
        if seat and any(map(is_frozen, (seat := _current_seat(hook)).members)):
            kernel, stack = layer.kernel[...], len(stack_shape(layer))
            own = _scale_of([kernel], [seat.members[seat.place]], stack)
            beyond = jnp.any((own > 2 * group_scale(hook, kernel, stack)) & kernel.any())
            found += [path] if not isinstance(beyond, jax.core.Tracer) and beyond else []
    return found


def group_scale(hook: Hook, weights: Array, stack: int = 0) -> Array:
    """The tensor scale for a hook's `weights`, or one for each layer along `stack` leading axes.

    It is the one that the group's concatenated weights would get, unless a member is frozen: then
    it is that member's.
    """
    seat = _current_seat(hook)
    kernels = [weights if i == seat.place else m.kernel[...] for i, m in enumerate(seat.members)]
    fixed: list[Any] = [kernel.tensor_scale for kernel in kernels if isinstance(kernel, MXArray)]
    if fixed:
        return jax.lax.stop_gradient(functools.reduce(jnp.maximum, fixed))
    return _scale_of(kernels, seat.members, stack)


def _scale_of(kernels: list[Array], members: list[_Member], stack: int) -> Array:
    tensors = [k.astype(m.dtype or k.dtype) for k, m in zip(kernels, members, strict=True)]
    quantizers = tuple(dict.fromkeys(member.quantizer for member in members))
    scale: Callable[..., Array] = functools.partial(shared_tensor_scale, quantizers=quantizers)
    for _ in range(stack):
        scale = jax.vmap(scale)
    return scale(tensors)
