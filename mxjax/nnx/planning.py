"""What `convert` is to change in a model, and what it leaves."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from mxjax._src.rewriting.report import Report
from mxjax._src.training.patterns import Patterns, Recipes, assign, matches
from mxjax._src.training.recipe import Recipe
from mxjax.nnx.hooks import Hook, hook_name, hook_of, kind_of
from mxjax.nnx.including import Survey
from mxjax.nnx.paths import joined
from mxjax.nnx.reaching import Reach, reach_of


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of `convert`."""

    include: Patterns = ()
    exclude: Patterns = ()
    attention: bool = False
    keep_last: int = 0
    share_scales: bool = True


class Plan:
    """What is to change.

    Attributes:
        layers: The paths of the layers whose hooks can be set.
        parameters: Those of the parameters that are included.
        attending: Those of the modules whose own code may hold attention, if that is wanted.
        recipes: For those of all three that change, the new recipe, or `None` for floats.
    """

    def __init__(self, survey: Survey, recipes: Recipes, options: Options) -> None:
        self.survey, self.options, modules = survey, options, survey.modules
        self.skipped = {p: why for p, m in modules.items() if (why := _obstacle(m, options))}
        self.layers = {p for p, m in modules.items() if hook_name(m) and p not in self.skipped}
        self.parameters = survey.chosen(options.include, self.layers)
        holders = {survey.matrices[path] for path in self.parameters}
        unreached = set(survey.matrices.values()) - holders
        self.attending = [
            path
            for path, module in modules.items()
            if options.attention and survey.multiplies(path)
            if not hook_name(module) and path not in unreached
        ]
        paths = [p for p in modules if p in self.layers or p in self.attending] + self.parameters
        if not paths:
            left = "".join(f" {p or 'The model'}: {why}." for p, why in self._left().items())
            raise ValueError(f"This model has no layer to convert.{left} Use include= for those.")
        if options.attention and all(kind_of(modules[p]) for p in paths if p in modules):
            raise ValueError(
                "attention=True needs an nnx.MultiHeadAttention, or a module that multiplies in "
                "its own code. If such a module has matrices of its own, include it."
            )
        self._paths, self.recipes = paths, self._assigned(recipes, paths)

    def _assigned(self, recipes: Recipes, paths: list[str]) -> dict[str, Recipe | None]:
        exclude, modules = self.options.exclude, self.survey.modules
        causal = self.options.attention or any(map(_has_attention, modules.values()))
        patterns = list(recipes) if isinstance(recipes, Mapping) else []
        return {
            path: recipe and (recipe.per_token() if causal else recipe)
            for path, recipe in assign(recipes, exclude, paths, list(modules)).items()
            if recipe
            or any(matches(pattern, path) for pattern in patterns)
            and not any(matches(pattern, path) for pattern in exclude)
        }

    def reaches(self, stream: Callable[..., Any]) -> dict[str, Reach | None]:
        """What each module is to have for its own code. One that stays as it is keeps its own."""
        changes: dict[str, dict[str, Recipe | None]] = collections.defaultdict(dict)
        for parameter in filter(self.recipes.__contains__, self.parameters):
            for path in self.survey.users(parameter):
                changes[path][parameter.removeprefix(path).lstrip(".")] = self.recipes[parameter]
        found = {}
        for path, module in self.survey.modules.items():
            found[path] = old = reach_of(module)
            attends = path in self.attending and path in self.recipes
            if path in changes or attends:
                merged = dict(old.weights if old else ()) | changes[path]
                weights = tuple((name, r) for name, r in merged.items() if r is not None)
                attention = self.recipes[path] if attends else getattr(old, "attention", None)
                stack, wanted = self.survey.stack(path), [*dict(weights).values(), attention]
                rounding = stream(old, list(filter(None, wanted)), stack)
                found[path] = Reach(weights, attention, stack, rounding) if any(wanted) else None
        return found

    def methods(self, path: str, reach: Reach | None) -> set[str]:
        """Those of a module that are traced, or marked so that the modules around leave them."""
        survey = self.survey
        found = {
            method
            for name, _ in (reach.weights if reach else ())
            for method in survey.users(joined(path, name)).get(path, ())
        }
        around = survey.lineage(path)
        if any(p in self.attending or _has_own_attention(survey.modules[p]) for p in around):
            found |= {name for name, reading in survey.code[path].items() if reading.multiplies}
            if isinstance(survey.modules[path], nnx.MultiHeadAttention):
                found.add("__call__")
        return found

    def _left(self) -> dict[str, str]:
        """The modules whose own code has matmuls that are not reached."""
        survey, found = self.survey, dict(self.skipped)
        others = [path for path in survey.matrices if path not in self.parameters]
        lacking = {survey.matrices[path] for path in others}
        shared = {user for path in others for user in survey.users(path)}
        reaching = {user for path in self.parameters for user in survey.users(path)}
        for path, module in survey.modules.items():
            name = type(module).__name__
            if path in lacking and not kind_of(module) and not name.endswith("Norm"):
                found[path] = f"{name} has no hook"
            elif survey.multiplies(path) and path in shared:
                found[path] = "multiplies in its own code, which needs include="
            elif survey.multiplies(path) and path not in reaching and path not in self.attending:
                why = "its own matmuls need attention=True"
                found[path] = "left with its recipe" if _has_attention(module) else why
        return found

    def report(self) -> Report:
        """Once the plan has been carried out."""
        survey, skipped = self.survey, self._left()
        for path in self._paths:
            if self.recipes.get(path) is None:
                module = survey.modules[survey.matrices.get(path, path)]
                kept = path not in self.recipes and (hook_of(module) or reach_of(module))
                skipped[path] = "left with its recipe" if kept else "left out"
        chosen = {path: recipe for path, recipe in self.recipes.items() if recipe is not None}
        return Report(chosen, skipped)


def _has_attention(module: Any) -> bool:
    hooked = isinstance(module, nnx.MultiHeadAttention) and hook_of(module) is not None
    return hooked or _has_own_attention(module)


def _has_own_attention(module: Any) -> bool:
    return getattr(reach_of(module), "attention", None) is not None


def _obstacle(module: Any, options: Options) -> str | None:
    """Why a layer's hook cannot be set."""
    if isinstance(module, nnx.MultiHeadAttention):
        if options.attention:
            return None
        return "left with its recipe" if hook_of(module) else "its own matmuls need attention=True"
    if (kind := kind_of(module)) is None:
        return None
    current = getattr(module, kind.attribute)
    foreign = not (current is None or current is kind.plain or isinstance(current, Hook))
    if foreign or getattr(module, "dot_general_cls", None):
        return f"has its own {kind.attribute}"
    return None
