"""Which recipe goes to which layer."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence

from mxjax._src.training.recipe import Recipe, checked_recipe

Recipes = Recipe | Mapping[str, Recipe | None]
Patterns = str | Iterable[str]


def as_patterns(patterns: Patterns) -> list[str]:
    """One pattern or several, as a list."""
    return [patterns] if isinstance(patterns, str) else list(patterns)


def matches(pattern: str, path: str) -> bool:
    """Whether a glob covers a run of whole names in a path. Dots and slashes separate them."""
    return fnmatch.fnmatchcase(f".{path}.".replace("/", "."), f"*.{pattern}.*".replace("/", "."))


def assign(
    recipes: Recipes,
    exclude: Patterns,
    paths: Sequence[str],
    fixed: Sequence[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, Recipe | None]:
    """For each path, the recipe of the first pattern that matches; `None` if it is to be left.

    Args:
        recipes: One for every path, or one per pattern.
        exclude: Patterns that come first, and give no recipe.
        paths: What can take a recipe.
        fixed: What cannot, but may be excluded all the same.
        aliases: Other paths by which each may be matched.
    """

    def covers(pattern: str, path: str) -> bool:
        others = aliases[path] if aliases else ()
        return any(matches(pattern, name) for name in (path, *others))

    given = recipes if isinstance(recipes, Mapping) else {"*": checked_recipe(recipes)}
    rules: list[tuple[str, Recipe | None]] = [
        *((pattern, None) for pattern in as_patterns(exclude)),
        *((pattern, recipe and checked_recipe(recipe)) for pattern, recipe in given.items()),
    ]
    winners = {
        path: next((i for i, rule in enumerate(rules) if covers(rule[0], path)), None)
        for path in paths
    }
    for i, (pattern, recipe) in enumerate(rules):
        if not any(covers(pattern, path) for path in [*paths, *(() if recipe else fixed)]):
            known = ", ".join(map(repr, list(dict.fromkeys(paths))[:8]))
            raise ValueError(f"The pattern {pattern!r} matches no layer. Paths look like: {known}.")
        if recipe and i not in winners.values():
            raise ValueError(
                f"Every layer that {pattern!r} matches is excluded, or taken by an earlier "
                "pattern. Put the narrower pattern first."
            )
    return {path: None if i is None else rules[i][1] for path, i in winners.items()}
