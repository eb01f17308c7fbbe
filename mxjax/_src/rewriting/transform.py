"""Quantises the matmuls of any function, by tracing it and running its jaxpr anew."""

import dataclasses
import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from mxjax._src.quantize.noise import checked_key
from mxjax._src.rewriting.leaves import Weights
from mxjax._src.rewriting.program import Program
from mxjax._src.rewriting.rebuild import Turn
from mxjax._src.rewriting.report import Report
from mxjax._src.rewriting.sites import Site
from mxjax._src.training.observer import Observer, Watch
from mxjax._src.training.patterns import Patterns, Recipes, as_patterns, assign
from mxjax._src.training.recipe import Matmul, Recipe, checked_recipe


def transform(
    function: Callable[..., Any],
    recipe: Recipes,
    *,
    weights: Weights = None,
    exclude: Patterns = (),
    attention: bool = False,
    monitor: Observer | None = None,
) -> Transformed:
    """`function`, with its matmuls and convolutions computed by `recipe`.

    Weights times activations is a linear layer, whichever side the weights are on, and activations
    times activations is attention. Transform first, and differentiate afterwards. Each call traces
    `function` on its array arguments.

    Args:
        function: A pure function, or a model that is one. For NNX, see also `mxjax.nnx.convert`.
        recipe: A `Recipe`, or one for each pattern. A pattern matches the paths of weights in their
            pytree, `jax.named_scope` and Linen module names.
        weights: The positions or names of the arguments that hold the weights. By default they are
            inferred; where nothing decides, the right operand, or an einsum's second, is taken.
        exclude: Patterns to leave unquantised.
        attention: Whether to quantise attention too. If there is any, no forward scale in the
            function is then shared between tokens.
        monitor: A `mxjax.analysis.Monitor`, to measure the operands of every call.

    Returns:
        A function of the same arguments and, for a stochastic recipe, `rounding_key=`. Its method
        `report` takes those arguments too, and lists every matmul.

    Raises:
        ValueError: When it is called, if a pattern matches nothing, or if a matmul that is not
            excluded lies in something that cannot be rebuilt.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> quantised = mx.transform(lambda x, w: x @ w + 1, mx.recipes.ocp("mxfp4"))
        >>> print(quantised(jnp.full(32, 2.4), jnp.ones(32)))
        65.0
    """
    if not hasattr(recipe, "items"):
        checked_recipe(recipe)  # type: ignore[arg-type]
    return Transformed(function, recipe, weights, as_patterns(exclude), attention, monitor)


@dataclasses.dataclass(eq=False)
class Transformed:
    """The function that `transform` gives."""

    _function: Callable[..., Any]
    _recipes: Recipes
    _weights: Weights
    _exclude: list[str]
    _attention: bool
    _monitor: Observer | None

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self._function, updated=())

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, rounding_key: Array | None = None, **kwargs: Any) -> Any:
        program = Program(self._function, args, kwargs, self._weights, self._attention)
        if all(site.idle == "is quantised already" for site in program.sites):
            raise ValueError("The function has no unquantised matmul of floats. Call it as it is.")
        report = self._report(program.sites)
        refuse_obstacles(program.sites, report.converted)
        if not any(
            site.role == "linear" or site.role and self._attention for site in program.sites
        ):
            warnings.warn(
                "Nothing is quantised, as no matmul multiplies weights by activations. Pass "
                "attention=True or weights=; the function's report(*args) lists its matmuls.",
                stacklevel=2,
            )
        stochastic = any(recipe.stochastic for recipe in report.converted.values())
        if stochastic and rounding_key is None:
            raise ValueError(
                "This recipe needs a key. Call the transformed function with rounding_key=, and a "
                "new key at each step."
            )
        watch = None if self._monitor is None else Watch((), self._monitor, "")
        return program.run(report.converted, Turn(checked_key(rounding_key, stochastic, ()), watch))

    def report(self, *args: Any, rounding_key: Array | None = None, **kwargs: Any) -> Report:
        """Every matmul of a call with these arguments, and its recipe or why it has none.

        Nothing is computed, so `jax.ShapeDtypeStruct` will do for an array.
        """
        sites = Program(self._function, args, kwargs, self._weights, self._attention).sites
        report = self._report(sites)
        for site in sites:
            if site.obstacle and report.converted.pop(site.name, None):
                report.skipped[site.name] = f"cannot be rebuilt ({site.obstacle}): an error"
        return report

    def _report(self, sites: list[Site]) -> Report:
        wanted = [s for s in sites if s.role == "linear" or s.role and self._attention]
        paths = {site.name: site.paths for site in sites}
        chosen = {}
        if wanted or self._exclude or not isinstance(self._recipes, Recipe):
            recipes = self._recipes if wanted or not isinstance(self._recipes, Recipe) else {}
            chosen = assign(recipes, self._exclude, [s.name for s in wanted], list(paths), paths)
        causal = any(chosen[s.name] not in (None, Recipe()) for s in wanted if s.role != "linear")
        report = Report({}, {}, {site.name: site.operands for site in sites})
        for site in sites:
            if (recipe := chosen.get(site.name)) is not None:
                report.converted[site.name] = reached(
                    site, recipe.per_token() if causal else recipe
                )
            else:
                excluded = "left out" if site.name in chosen else "needs attention=True"
                report.skipped[site.name] = site.idle or excluded
        return report


def reached(site: Site, recipe: Recipe) -> Recipe:
    """The part of `recipe` that applies. A user's own derivative stays as it is."""
    own = {"custom_jvp_call", "custom_vjp_call"} & {*site.step.place.within}
    return dataclasses.replace(recipe, dgrad=Matmul(), wgrad=Matmul()) if own else recipe


def refuse_obstacles(sites: Sequence[Site], recipes: dict[str, Recipe]) -> None:
    """Raises if a site has a recipe and cannot take one."""
    blocked = [s for s in sites if s.obstacle and recipes.get(s.name, Recipe()) != Recipe()]
    if blocked:
        places = ", ".join(f"{site.name!r} ({site.obstacle})" for site in blocked[:4])
        raise ValueError(
            f"The matmuls {places} cannot be rebuilt. Use mxjax.dot_general there, or exclude them "
            "by these names, or by a jax.named_scope around them."
        )


def attend(
    function: Callable[..., Array], recipe: Recipe, turn: Turn, *args: Any, **kwargs: Any
) -> Array:
    """Calls a Flax `attention_fn` under `recipe`. What it sows is sown once the trace has ended."""
    module, sown = kwargs.get("module"), []
    if module is not None:
        kwargs["module"] = types.SimpleNamespace(sow=lambda *entry: sown.append(entry))

    def traced(*args: Any) -> tuple[Array, list[Array]]:
        return function(*args, **kwargs), [entry[-1] for entry in sown]

    program = Program(traced, args, {}, (), attention=True)
    recipes = {site.name: reached(site, recipe.per_token()) for site in program.sites if site.role}
    if not recipes:
        raise ValueError(f"{function!r} has no matmul to quantise. Leave attention=True out.")
    refuse_obstacles(program.sites, recipes)
    result, values = program.run(recipes, turn)
    for entry, value in zip(sown, values, strict=True):
        module.sow(*entry[:-1], value)  # type: ignore[union-attr]
    return result
