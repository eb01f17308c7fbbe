"""Gives the layers of an existing model their recipes, and takes them away again."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import Array

from mxjax._src.table import markdown
from mxjax._src.training.patterns import Patterns, Recipes, assign
from mxjax._src.training.recipe import Recipe
from mxjax.nnx.hooks import (
    Hook,
    converted,
    hook_name,
    hook_of,
    is_frozen,
    kind_of,
    modules,
    stack_shape,
)
from mxjax.nnx.sharing import link, succeed
from mxjax.nnx.streams import new_stream, source_key

_MATMULS = ("forward", "dgrad", "wgrad")


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `convert` did. It prints as a table.

    Attributes:
        converted: The recipe of each layer that got one, by path.
        skipped: The reason for each other module that may hold a matmul.
    """

    converted: dict[str, Recipe]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        blank = dict.fromkeys((*_MATMULS, "skipped"))
        rows = [
            blank | {"layer": path} | {name: getattr(recipe, name) for name in _MATMULS}
            for path, recipe in self.converted.items()
        ]
        rows += [blank | {"layer": path, "skipped": why} for path, why in self.skipped.items()]
        names = ["layer", *_MATMULS, *["skipped"] * bool(self.skipped)]
        return markdown(rows, {name: (name, "") for name in names})


def convert(
    model: nnx.Module,
    recipe: Recipes,
    *,
    exclude: Patterns = (),
    attention: bool = False,
    share_scales: bool = True,
    rngs: nnx.Rngs | None = None,
) -> Report:
    """Makes a model's `Linear`, `LinearGeneral`, `Einsum` and `Conv` layers follow a recipe.

    It works in place, and leaves the parameters alone. Call it again to switch recipes.

    Args:
        model: Any NNX module, or a stack of them.
        recipe: A `Recipe`, or a mapping from patterns to recipes or `None`; the first match wins. A
            pattern is a glob for a run of whole names in a layer's path, such as `"mlp"`,
            `"layers.0"` or `"*_proj"`.
        exclude: Patterns of layers to leave as they are.
        attention: Whether to quantise the two matmuls within each `MultiHeadAttention` too. No
            forward scale in any converted layer is then shared between tokens.
        share_scales: Whether sibling layers that a server fuses, such as `q_proj`, `k_proj` and
            `v_proj`, quantise their weights under one tensor scale. It applies to every layer
            that has a recipe, so `convert(model, {})` only links layers that were built with one.
        rngs: Seeds the streams that a stochastic recipe needs, from `rngs.rounding` if it exists.

    Examples:
        >>> import mxjax as mx
        >>> model = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.relu)
        >>> convert(model, mx.recipes.qat("mxfp4", "mxfp8"))
        | layer    | forward            | dgrad         | wgrad         |
        |----------|--------------------|---------------|---------------|
        | layers.0 | mxfp8_e4m3 x mxfp4 | float x float | float x float |
    """
    return install(model, recipe, exclude, attention, rngs, initialising=False, share=share_scales)


def install(
    model: nnx.Module,
    recipes: Recipes,
    exclude: Patterns,
    attention: bool,
    rngs: nnx.Rngs | None,
    *,
    initialising: bool,
    share: bool,
) -> Report:
    """`convert`. It changes nothing unless it can change everything."""
    everything = dict(modules(model))
    skipped = {path: why for path, m in everything.items() if (why := _obstacle(m, attention))}
    layers = {path: m for path, m in everything.items() if hook_name(m) and path not in skipped}
    if not layers:
        reasons = "".join(f" {path or 'The model'}: {why}." for path, why in skipped.items())
        raise ValueError(f"This model has no layer to convert.{reasons} Use mxjax.transform.")
    if attention and all(map(kind_of, layers.values())):
        raise ValueError(
            "attention=True needs an nnx.MultiHeadAttention. Elsewhere, call mxjax.transform("
            "jax.nn.dot_product_attention, recipe), and convert with recipe.per_token()."
        )
    attending = (m for m in everything.values() if isinstance(m, nnx.MultiHeadAttention))
    causal, chosen = attention or any(hook_of(m) is not None for m in attending), {}
    for path, recipe in assign(recipes, exclude, list(layers), list(everything)).items():
        if recipe is None:
            skipped[path] = "left with its recipe" if hook_of(layers[path]) else "left out"
        else:
            chosen[path] = recipe.per_token() if causal else recipe

    @functools.cache
    def key() -> Array:
        if rngs is None:
            raise ValueError("A stochastic recipe needs a seed. Pass rngs=nnx.Rngs(seed).")
        return source_key(rngs, initialising=initialising)

    hooks = [
        _hook(path, layers[path], recipe, lambda i=i: jax.random.fold_in(key(), i))  # type: ignore[misc]
        for i, (path, recipe) in enumerate(chosen.items())
    ]
    for path, hook in zip(chosen, hooks, strict=True):
        old = hook_of(layer := layers[path])
        setattr(layer, hook_name(layer) or "", nnx.data(hook))
        if old is not None:
            succeed(layer, old)
    link(model, share=share)
    return Report(chosen, skipped)


def unfrozen(model: nnx.Module) -> list[tuple[str, Any, Hook]]:
    """The converted layers, if none of them is frozen."""
    layers = converted(model)
    for path, layer, _ in layers:
        if is_frozen(layer):
            raise _frozen(path)
    return layers


def revert(model: nnx.Module) -> None:
    """Undoes `convert`, in place."""
    for _, layer, hook in unfrozen(model):
        static = not isinstance(hook.plain, nnx.Module)
        setattr(layer, hook_name(layer) or "", nnx.static(hook.plain) if static else hook.plain)
    link(model, share=False)


def _obstacle(module: Any, attention: bool) -> str | None:
    """Why a module that may multiply matrices cannot be converted."""
    if isinstance(module, nnx.MultiHeadAttention):
        if attention:
            return None
        return "left with its recipe" if hook_of(module) else "its own matmuls need attention=True"
    if (kind := kind_of(module)) is None:
        values = (v.get_value() for v in vars(module).values() if isinstance(v, nnx.Param))
        normalises = type(module).__name__.endswith("Norm")
        matrices = not normalises and any(getattr(value, "ndim", 0) > 1 for value in values)
        return f"{type(module).__name__} has no hook" if matrices else None
    current = getattr(module, kind.attribute)
    foreign = not (current is None or current is kind.plain or isinstance(current, Hook))
    if foreign or getattr(module, "dot_general_cls", None):
        return f"has its own {kind.attribute}"
    return None


def _hook(path: str, layer: Any, recipe: Recipe, key: Callable[[], Array]) -> Hook:
    old, kind = hook_of(layer), kind_of(layer)
    plain = getattr(layer, hook_name(layer) or "") if old is None else old.plain
    stream = None if old is None else old.rounding
    if old is not None and is_frozen(layer):
        before, after = old.recipe.forward, recipe.forward
        if (before.rhs, before.transform) != (after.rhs, after.transform):
            raise _frozen(path)
    if recipe.stochastic and stream is None:
        stream = new_stream(key(), stack_shape(layer))
    hook = Hook(plain, kind and kind.through, recipe, stream)
    if old is not None and _activations(old.recipe) == _activations(recipe):
        hook.input_scale = old.input_scale
    return hook


def _activations(recipe: Recipe) -> tuple[Any, Any]:
    return recipe.per_token().forward.lhs, recipe.forward.transform


def _frozen(path: str) -> ValueError:
    return ValueError(
        f"The layer {path!r} is frozen, so it has packed weights only. Call mxjax.nnx.thaw first, "
        "or exclude the layer."
    )
