"""Quantises the matmuls that a module writes itself, by tracing its methods at each call."""

import collections
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from flax import nnx

from mxjax._src.rewriting.graph import dimensions
from mxjax._src.rewriting.products import Stored
from mxjax._src.rewriting.program import Program
from mxjax._src.rewriting.rebuild import Turn
from mxjax._src.rewriting.sites import Site
from mxjax._src.rewriting.transform import reached, refuse_obstacles
from mxjax._src.training.recipe import Recipe
from mxjax.nnx.hooks import Controls, hooked, is_packed, kind_of, modules, stack_shape
from mxjax.nnx.paths import joined, walk
from mxjax.nnx.subclassing import own_class

ATTRIBUTE = "own_matmuls"
_SCOPE = "mxjax"  # Marks what a wrapped method computes, which the modules around it then leave.


class Reach(Controls):
    """A module's recipes for the matmuls in its own code.

    Attributes:
        weights: The path from the module of each parameter that is included, with its recipe.
        attention: That for activations times activations.
        stack: The leading axes of the layers that it is stacked with.
    """

    def __init__(
        self,
        weights: tuple[tuple[str, Recipe], ...],
        attention: Recipe | None,
        stack: tuple[int, ...],
        rounding: nnx.RngStream | None,
    ) -> None:
        super().__init__(rounding)
        self.weights, self.attention, self.stack = weights, attention, stack

    @property
    def recipes(self) -> list[Recipe]:
        return [recipe for _, recipe in self.weights] + [self.attention or Recipe()]

    def recipe_of(self, site: Site) -> Recipe | None:
        if site.role != "linear":
            return self.attention if site.role and _SCOPE not in site.step.place.scopes else None
        names = {leaf.name for leaf in site.weights}
        return next((recipe for name, recipe in self.weights if name in names), None)


def reach_of(module: Any) -> Reach | None:
    """The recipes for a module's own code, if it has any."""
    return vars(module).get(ATTRIBUTE)


def converted(model: nnx.Module) -> list[tuple[str, Any, Controls]]:
    """The path, the module and the controls of all that has a recipe. There must be some."""
    own = [(path, m, reach) for path, m in modules(model) if (reach := reach_of(m)) is not None]
    if not (found := [*hooked(model), *own]):
        raise ValueError("No layer of this model has a recipe. Call mxjax.nnx.convert first.")
    return found


def stack_of(module: Any, controls: Controls) -> tuple[int, ...]:
    """The leading axes of a converted module that is stacked."""
    return controls.stack if isinstance(controls, Reach) else stack_shape(module)


class Use(NamedTuple):
    """How a matmul takes a parameter of `rank` axes. Axes count from the end."""

    rank: int
    contracted: tuple[int, ...]
    batch: tuple[int, ...]
    grouped: bool
    dtype: Any


# By class and path, since a traced module is a copy, and modules that are alike are traced once.
_USES = weakref.WeakKeyDictionary[type, dict[str, set[Use | None]]]()


class Included(NamedTuple):
    """A parameter that modules multiply by in their own code.

    Attributes:
        path: Its path in the model.
        holder: The module that holds it.
        variable: It.
        recipe: Its recipe.
        uses: All that calls have done with it so far. `None` is anything but a matmul.
        partly: Whether some layers of its stack stay unquantised.
    """

    path: str
    holder: Any
    variable: Any
    recipe: Recipe
    uses: set[Use | None]
    partly: bool


def included(model: nnx.Module) -> list[Included]:
    """Those of a model, but for the kernels of layers that have hooks."""
    found: dict[int, Included] = {}
    for path, module in modules(model):
        if (reach := reach_of(module)) is None:
            continue
        held = {".".join(keys): pair for keys, *pair in walk(module)}
        for name, recipe in reach.weights:
            holder, variable = held[name]
            if not (kind_of(holder) and holder.kernel is variable):
                full, partly = joined(path, name), reach.enabled is not None
                new = Included(full, holder, variable, recipe, set(), partly)
                found.setdefault(id(variable), new).uses.update(_known(module)[name])
    return list(found.values())


def _known(module: Any) -> dict[str, set[Use | None]]:
    return _USES.setdefault(own_class(module), collections.defaultdict(set))


def call(method: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What a wrapped method does."""
    with jax.named_scope(_SCOPE):
        if (reach := reach_of(module)) is None:
            return method(module, *args, **kwargs)
        return _traced(reach, method, module, args, kwargs)


def _traced(reach: Reach, method: Any, module: Any, args: Any, kwargs: Any) -> Any:
    # Modules and streams among the arguments are state too. Flax lets a trace change only copies.
    graph, state = nnx.split((module, args, kwargs))
    flat, wanted = dict(nnx.to_flat_state(state)), dict(reach.weights)
    names = {keys: ".".join(map(str, keys[1:] if keys[0] == 0 else keys)) for keys in flat}
    weights = {
        names[keys]: _operand(x, wanted.get(names[keys]))
        for keys, x in flat.items()
        if isinstance(x, nnx.Param) or is_packed(x)
    }

    def pure(weights: dict[str, Any], rest: dict[str, Any]) -> tuple[Any, Any]:
        given = {
            keys: x.replace(weights[names[keys]]) if names[keys] in weights else rest[str(keys)]
            for keys, x in flat.items()
        }
        before = {keys: jax.tree.leaves(x) for keys, x in given.items()}
        copies = module, args, kwargs = nnx.merge(graph, nnx.from_flat_state(given.items()))
        delattr(module, ATTRIBUTE)  # Its other methods are part of this trace.
        result = method(module, *args, **kwargs)
        changed = [
            (keys, x)
            for keys, x in nnx.to_flat_state(nnx.state(copies))
            if list(map(id, jax.tree.leaves(x))) != list(map(id, before.get(keys, [None])))
        ]
        return result, nnx.from_flat_state(changed)

    rest = {str(keys): x for keys, x in flat.items() if names[keys] not in weights}
    program = Program(pure, (weights, rest), {}, 0, attention=reach.attention is not None)
    recipes = {s.name: reached(s, recipe) for s in program.sites if (recipe := reach.recipe_of(s))}
    refuse_obstacles(program.sites, recipes)
    for value, leaf in program.leaves.items():
        if leaf.root == "weights" and leaf.name in wanted:
            _known(module)[leaf.name].update(_uses(program, value))
    arrays = jax.tree.leaves((weights, args, kwargs))
    turn = Turn(reach.key(recipes.values(), arrays), reach.watch())
    result, changed = reach.either(
        lambda: program.run(recipes, turn), lambda: program.run({}, Turn())
    )
    nnx.update((module, args, kwargs), changed)
    return result


def stored(variable: Any, recipe: Recipe) -> Stored:
    """What a frozen parameter stands for."""
    packed = variable.get_raw_value()
    dtype = variable.get_metadata().get("float_dtype", "float32")
    return Stored(
        packed, tuple(range(packed.ndim)), jax.numpy.dtype(dtype), recipe.forward.transform
    )


def _operand(variable: Any, recipe: Recipe | None) -> Any:
    return stored(variable, recipe) if recipe and is_packed(variable) else variable.get_raw_value()


def _uses(program: Program, value: int) -> Iterator[Use | None]:
    holders = program.graph.holders(value)
    sites = {site.step.place.position: site for site in program.sites if site.role == "linear"}
    for step in program.graph.steps:
        if holders.keys().isdisjoint(step.ins) or step.outs and step.outs[0] in holders:
            continue
        site = sites.get(step.place.position) if step.eqn else None
        side = int(not (site and site.swapped))
        if site is None or step.ins[side] not in holders or step.name == "conv_general_dilated":
            yield None
            continue
        axes, (contracted, batch) = holders[step.ins[side]], dimensions(step.eqn)
        free = [axis for i, axis in enumerate(axes) if i not in (*contracted[side], *batch[side])]
        summed, shared = (tuple(axes[i] - len(axes) for i in g[side]) for g in (contracted, batch))
        grouped, dtype = step.name == "ragged_dot_general", step.eqn.invars[side].aval.dtype
        yield Use(len(axes), summed, shared, grouped, dtype) if free == sorted(free) else None
