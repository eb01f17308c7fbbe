"""Gives the layers of an existing model their recipes, and takes them away again."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxjax._src.rewriting.report import Report
from mxjax._src.training.conv import Mask
from mxjax._src.training.patterns import Patterns, Recipes, as_patterns
from mxjax._src.training.recipe import Recipe
from mxjax.nnx import reaching
from mxjax.nnx.hooks import (
    Controls,
    Hook,
    PerLayer,
    hook_name,
    hook_of,
    is_frozen,
    is_packed,
    kind_of,
    stack_shape,
)
from mxjax.nnx.including import Survey
from mxjax.nnx.planning import Options, Plan
from mxjax.nnx.reaching import Reach, converted, included, reach_of, stack_of
from mxjax.nnx.sharing import link, succeed
from mxjax.nnx.streams import new_stream, source_key
from mxjax.nnx.subclassing import wrap


def convert(
    model: nnx.Module,
    recipe: Recipes,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    attention: bool = False,
    keep_last: int = 0,
    share_scales: bool = True,
    rngs: nnx.Rngs | None = None,
) -> Report:
    """Makes a model's `Linear`, `LinearGeneral`, `Einsum` and `Conv` layers follow a recipe.

    It works in place, and leaves the parameters alone. Call it again to switch recipes.

    Args:
        model: Any NNX module, or a stack of them.
        recipe: A `Recipe`, or a mapping from patterns to recipes, or to `None` for floats; the
            first match wins. A pattern is a glob for a run of whole names in a layer's path, such
            as `"mlp"`, `"layers.0"` or `"*_proj"`.
        include: Patterns of modules or parameters that are multiplied in a module's own code, such
            as experts and a tied embedding. That code is then traced at each call.
        exclude: Patterns of layers to leave as they are.
        attention: Whether to quantise activations times activations too, in `MultiHeadAttention`
            and in modules' own code. No forward scale in any converted layer is then shared
            between tokens.
        keep_last: How many layers at the end of each stack stay unquantised.
        share_scales: Whether sibling layers that a server fuses, such as `q_proj`, `k_proj` and
            `v_proj`, quantise their weights under one tensor scale. It applies to every layer
            that has a recipe, so `convert(model, {})` only links layers that were built with one.
        rngs: Seeds the streams that a stochastic recipe needs, from `rngs.rounding` if it exists.

    Returns:
        What got a recipe, and why each other module that multiplies got none.

    Raises:
        ValueError: If a pattern matches nothing, or an option cannot apply. Nothing is changed.

    Examples:
        >>> import mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import nnx as mxnn
        >>> model = nnx.Sequential(nnx.Linear(32, 32, rngs=nnx.Rngs(0)), nnx.relu)
        >>> mxnn.convert(model, mx.recipes.qat("mxfp4", "mxfp8"))
        | layer    | forward            | dgrad         | wgrad         |
        |----------|--------------------|---------------|---------------|
        | layers.0 | mxfp8_e4m3 x mxfp4 | float x float | float x float |
    """
    options = Options(
        as_patterns(include), as_patterns(exclude), attention, keep_last, share_scales
    )
    return set_recipes(model, recipe, options, rngs, initialising=False)


def set_recipes(
    model: nnx.Module,
    recipes: Recipes,
    options: Options,
    rngs: nnx.Rngs | None,
    *,
    initialising: bool,
) -> Report:
    """`convert`. It changes nothing unless it can change everything."""
    plan, numbers = Plan(Survey(model), recipes, options), itertools.count()

    @functools.cache
    def key() -> Array:
        if rngs is None:
            raise ValueError("A stochastic recipe needs a seed. Pass rngs=nnx.Rngs(seed).")
        return source_key(rngs, initialising=initialising)

    def stream(old: Controls | None, wanted: list[Recipe], stack: tuple[int, ...]) -> Any:
        number, kept = next(numbers), old and old.rounding
        if kept is None and any(recipe.stochastic for recipe in wanted):
            return new_stream(jax.random.fold_in(key(), number), stack)
        return kept

    modules = plan.survey.modules
    hooks = {
        p: _hook(p, modules[p], r, stream) for p, r in plan.recipes.items() if p in plan.layers
    }
    reaches = plan.reaches(stream)
    for parameter in included(model):
        if is_packed(parameter.variable) and parameter.path in plan.recipes:
            _check_frozen(parameter.path, parameter.recipe, plan.recipes[parameter.path])
    new = [(modules[p], c) for p, c in [*hooks.items(), *reaches.items()] if c is not None]
    _keep_last([(m, c) for m, c in new if c is not reach_of(m)], options.keep_last)
    for path, hook in hooks.items():
        _set_hook(modules[path], hook)
    for path, reach in reaches.items():
        _set_reach(modules[path], reach, plan.methods(path, reach))
    link(model, share=options.share_scales)
    return plan.report()


def _keep_last(modules: list[tuple[Any, Controls]], count: int) -> None:
    if not count:
        return
    stacked = [(m, controls, stack) for m, controls in modules if (stack := stack_of(m, controls))]
    if not isinstance(count, int) or not 0 < count < min((s[0] for *_, s in stacked), default=0):
        raise ValueError(
            f"keep_last={count} needs stacks of more layers than that, as nnx.vmap builds them. "
            "For layers in a list, use exclude."
        )
    for module, controls, stack in stacked:
        if is_frozen(module):
            raise _frozen("of a stack")
        controls.enabled = PerLayer(jnp.indices(stack)[0] < stack[0] - count)


def unfrozen(model: nnx.Module) -> list[tuple[str, Any, Controls]]:
    """All that is converted, if none of it is frozen."""
    found = converted(model)
    frozen = [path for path, layer, _ in found if is_frozen(layer)]
    for path in frozen + [p.path for p in included(model) if is_packed(p.variable)]:
        raise _frozen(path)
    return found


def revert(model: nnx.Module) -> None:
    """Undoes `convert`, in place.

    Raises:
        ValueError: If nothing is converted, or anything is frozen.

    Examples:
        >>> import mxjax as mx
        >>> from flax import nnx
        >>> from mxjax import nnx as mxnn
        >>> layer = mxnn.Linear(32, 32, recipe=mx.recipes.qat("mxfp4"), rngs=nnx.Rngs(0))
        >>> mxnn.revert(layer)
        >>> layer.dot_general.__name__
        'dot_general'
    """
    for _, module, controls in unfrozen(model):
        if isinstance(controls, Hook):
            _set_hook(module, None)
    for module in Survey(model).modules.values():
        _set_reach(module, None, set())
    link(model, share=False)


def _set_hook(layer: Any, hook: Hook | None) -> None:
    name, old = hook_name(layer) or "", hook_of(layer)
    if hook is not None:
        setattr(layer, name, nnx.data(hook))
        if old is not None:
            succeed(layer, old)
    elif old is not None:
        setattr(
            layer, name, old.plain if isinstance(old.plain, nnx.Module) else nnx.static(old.plain)
        )


def _set_reach(module: Any, reach: Reach | None, methods: set[str]) -> None:
    if reach is not None:
        setattr(module, reaching.ATTRIBUTE, nnx.data(reach))
    elif reach_of(module) is not None:
        delattr(module, reaching.ATTRIBUTE)
    wrap(module, tuple(sorted(methods)), reaching.call)


def _hook(path: str, layer: Any, recipe: Recipe | None, stream: Callable[..., Any]) -> Hook | None:
    old, kind = hook_of(layer), kind_of(layer)
    if old is not None and is_frozen(layer):
        _check_frozen(path, old.recipe, recipe)
    if recipe is None:
        return None
    plain = getattr(layer, hook_name(layer) or "") if old is None else old.plain
    rounding = stream(old, [recipe], stack_shape(layer))
    mask = old.mask if old is not None and is_frozen(layer) else _mask(layer)
    hook = Hook(plain, kind and kind.through, recipe, rounding, mask)
    if old is not None and _activations(old.recipe) == _activations(recipe):
        hook.input_scale = old.input_scale
    return hook


def _mask(layer: Any) -> Mask | None:
    mask = layer.mask if isinstance(layer, nnx.Conv) else None
    mask = mask.get_value() if isinstance(mask, nnx.Variable) else mask
    if mask is None or isinstance(mask, jax.ShapeDtypeStruct):
        return None
    return Mask.of(mask, len(layer.kernel_shape))


def _activations(recipe: Recipe) -> tuple[Any, Any]:
    return recipe.per_token().forward.lhs, recipe.forward.transform


def _check_frozen(path: str, old: Recipe, new: Recipe | None) -> None:
    before, after = old.forward, (new or Recipe()).forward
    if (before.rhs, before.transform) != (after.rhs, after.transform):
        raise _frozen(path)


def _frozen(path: str) -> ValueError:
    return ValueError(
        f"The layer {path!r} is frozen, so it has packed weights only. Call mxjax.nnx.thaw first, "
        "or exclude the layer."
    )
