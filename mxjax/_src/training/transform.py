"""Quantises the matmuls of any function, by tracing it and running its jaxpr anew."""

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core, source_info_util
from jax.sharding import PartitionSpec

from mxjax._src.quantize.noise import checked_key
from mxjax._src.training import attention as attention_products
from mxjax._src.training.conv import conv_through
from mxjax._src.training.dot import contract, dot_general
from mxjax._src.training.linear import linear
from mxjax._src.training.patterns import Patterns, Recipes, assign
from mxjax._src.training.recipe import Recipe, checked_recipe
from mxjax._src.training.sites import Position, Site, bodies, find_sites

PRODUCTS: dict[str, Any] = {
    "linear": linear,
    "scores": attention_products.scores,
    "mix": attention_products.mix,
}

Plan = dict[Position, tuple[Site, Recipe]]
Body = Callable[..., list[Any]]  # Takes a key or None, and then a jaxpr's arguments.


def transform(
    function: Callable[..., Any], recipe: Recipes, *, exclude: Patterns = (), attention: bool = True
) -> Callable[..., Any]:
    """`function`, with its matmuls and convolutions computed by `recipe`.

    The left operand of each counts as the activations, and the right one as the weights. Transform
    first, and differentiate afterwards. Each call traces `function` on its array arguments.

    Args:
        function: A pure function. For an NNX model, use `mxjax.nnx.convert`.
        recipe: A `Recipe`, or one for each pattern of `jax.named_scope` and Linen module names.
        exclude: Patterns to leave unquantised.
        attention: Whether to quantise the matmuls on either side of a softmax too. If there are
            any, no forward scale in the function is shared between tokens.

    Returns:
        A function of the same arguments and, for a stochastic recipe, `rounding_key=`.

    Examples:
        >>> from mxjax import recipes
        >>> quantised = transform(lambda x, w: x @ w + 1, recipes.ocp("mxfp4"))
        >>> print(quantised(jnp.full(32, 2.4), jnp.ones(32)))
        65.0
    """
    if not hasattr(recipe, "items"):
        checked_recipe(recipe)  # type: ignore[arg-type]
    exclude = exclude if isinstance(exclude, str) else tuple(exclude)

    def quantised(*args: Any, rounding_key: Array | None = None, **kwargs: Any) -> Any:
        # Arrays are traced, NumPy's too, or NumPy would multiply them. The rest stays static.
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Array | np.ndarray)}

        def call(arrays: dict[int, Any]) -> Any:
            args, kwargs = jax.tree.unflatten(
                tree, [arrays.get(i, x) for i, x in enumerate(leaves)]
            )
            return function(*args, **kwargs)

        jaxpr, shapes = jax.make_jaxpr(call, return_shape=True)(arrays)
        plan = _plan(list(find_sites(jaxpr)), recipe, exclude, attention)
        stochastic = any(chosen.stochastic for _, chosen in plan.values())
        if stochastic and rounding_key is None:
            raise ValueError(
                "This recipe needs a key. Call the transformed function with rounding_key=, and a "
                "new key at each step."
            )
        key = checked_key(rounding_key, stochastic, ())
        results = _run(jaxpr, plan, key, *map(jnp.asarray, arrays.values()))
        return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, results))

    return functools.update_wrapper(quantised, function, updated=())


def attend(
    function: Callable[..., Array], recipe: Recipe, key: Array | None, *args: Any, **kwargs: Any
) -> Array:
    """Calls a Flax `attention_fn` under `recipe`. What it sows is sown once the trace has ended."""
    module, sown = kwargs.get("module"), []
    if module is not None:
        kwargs["module"] = types.SimpleNamespace(sow=lambda *entry: sown.append(entry))

    def traced(*args: Any) -> tuple[Array, list[Array]]:
        return function(*args, **kwargs), [entry[-1] for entry in sown]

    result, values = transform(traced, recipe)(*args, rounding_key=key)
    for entry, value in zip(sown, values, strict=True):
        module.sow(*entry[:-1], value)  # type: ignore[union-attr]
    return result


def _plan(sites: list[Site], recipes: Recipes, exclude: Patterns, attention: bool) -> Plan:
    wanted = [site for site in sites if attention or site.role == "linear"]
    if not wanted:
        raise ValueError("The function has no unquantised matmul of floats. Call it as it is.")
    chosen = assign(recipes, exclude, [s.path for s in wanted], [s.path for s in sites])
    plan = {s.position: (s, r) for s in wanted if (r := chosen[s.path]) and r != Recipe()}
    if blocked := [site for site, _ in plan.values() if site.obstacle]:
        places = ", ".join(dict.fromkeys(f"{s.path!r} ({s.obstacle})" for s in blocked))
        warnings.warn(
            f"Matmuls stay unquantised in {places}, which cannot be rebuilt. Use mxjax.dot_general "
            "there, or exclude a jax.named_scope around them.",
            stacklevel=3,
        )
    causal = any(site.role != "linear" for site, _ in plan.values())
    return {
        position: (site, recipe.per_token() if causal else recipe)
        for position, (site, recipe) in plan.items()
        if not site.obstacle
    }


def _fold(key: Array | None, index: Any) -> Array | None:
    return None if key is None else jax.random.fold_in(key, index)


def _within(plan: Plan, index: int) -> Plan:
    return {position[1:]: entry for position, entry in plan.items() if position[0] == index}


def _run(closed: Any, plan: Plan, key: Array | None, *args: Any) -> list[Any]:
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    last_use = {id(var): i for i, eqn in enumerate(jaxpr.eqns) for var in eqn.invars}
    last_use |= {id(var): len(jaxpr.eqns) for var in jaxpr.outvars}

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values[var]

    for i, eqn in enumerate(jaxpr.eqns):
        operands, inner = list(map(read, eqn.invars)), _within(plan, i)
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        context = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
        with context, eqn.ctx.manager:
            if () in inner:
                results = [_multiply(eqn, *inner[()], _fold(key, i), *operands)]
            elif inner:
                runs = [
                    functools.partial(_run, body, _within(inner, j))
                    for j, body in enumerate(bodies(eqn))
                ]
                results = _REBUILD[eqn.primitive.name](eqn, runs, _fold(key, i), operands)
            else:
                result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
                results = result if eqn.primitive.multiple_results else [result]
        values.update(zip(eqn.outvars, results, strict=True))
        for var in eqn.invars:  # An eager call should not hold every intermediate array.
            if last_use[id(var)] == i and not isinstance(var, core.Literal):
                values.pop(var, None)
    return list(map(read, jaxpr.outvars))


def _multiply(eqn: Any, site: Site, recipe: Recipe, key: Array | None, x: Array, w: Array) -> Array:
    aval = eqn.outvars[0].aval
    if eqn.primitive.name == "conv_general_dilated":
        dot = functools.partial(dot_general, recipe=recipe, key=key)
        params = {k: v for k, v in eqn.params.items() if k != "batch_group_count"}
        y = conv_through(dot, x, w, **params)
    else:
        contracted, batch = eqn.params["dimension_numbers"]
        if site.swapped:
            x, w, contracted, batch = w, x, contracted[::-1], batch[::-1]
        contracted = tuple(
            zip(*sorted(zip(*contracted, strict=True), key=lambda p: p[1]), strict=True)
        )
        y = contract(PRODUCTS[site.role], x, w, (contracted, batch), aval.dtype, recipe, key)
        if site.swapped:
            start, end = len(batch[0]), x.ndim - len(contracted[0])
            y = y.transpose([*range(start), *range(end, y.ndim), *range(start, end)])
    return jax.reshard(y, aval.sharding) if aval.sharding.mesh.explicit_axes else y


def _call(eqn: Any, runs: Sequence[Body], key: Array | None, args: list[Any]) -> list[Any]:
    def constrained(values: list[Any], name: str) -> list[Any]:
        return [
            lax.with_sharding_constraint(x, s) if isinstance(s, jax.sharding.Sharding) else x
            for x, s in zip(values, eqn.params.get(name, [None] * len(values)), strict=True)
        ]

    return constrained(runs[0](key, *constrained(args, "in_shardings")), "out_shardings")


def _remat(eqn: Any, runs: Sequence[Body], key: Array | None, args: list[Any]) -> list[Any]:
    options = {"policy": eqn.params["policy"], "prevent_cse": bool(eqn.params["prevent_cse"])}
    return jax.checkpoint(runs[0], **options)(key, *args)


def _scan(eqn: Any, runs: Sequence[Body], key: Array | None, args: list[Any]) -> list[Any]:
    # Only what is scanned has an axis more outside the body than inside it.
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    fixed = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.invars, body.in_avals, strict=True))
    carried = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.outvars, body.out_avals, strict=True))

    def step(carry: list[Any], scanned: Any) -> tuple[list[Any], list[Any]]:
        results = runs[0](_fold(key, scanned[0]), *args[: fixed - carried], *carry, *scanned[1])
        return results[:carried], results[carried:]

    options = {name: eqn.params[name] for name in ("reverse", "unroll")}
    scanned = (jnp.arange(length), args[fixed:])
    carry, stacked = lax.scan(step, args[fixed - carried : fixed], scanned, length, **options)
    return carry + stacked


def _while(eqn: Any, runs: Sequence[Body], key: Array | None, args: list[Any]) -> list[Any]:
    m = eqn.params["cond_nconsts"]
    n = m + eqn.params["body_nconsts"]
    return lax.while_loop(
        lambda s: runs[0](_fold(key, 2 * s[0]), *args[:m], *s[1])[0],
        lambda s: (s[0] + 1, runs[1](_fold(key, 2 * s[0] + 1), *args[m:n], *s[1])),
        (jnp.int32(0), args[n:]),
    )[1]


def _cond(eqn: Any, runs: Sequence[Body], key: Array | None, args: list[Any]) -> list[Any]:
    return lax.switch(args[0], runs, key, *args[1:])


def _shard_map(eqn: Any, runs: Sequence[Body], key: Array | None, args: list[Any]) -> list[Any]:
    params = eqn.params
    return jax.shard_map(
        runs[0],
        mesh=params["mesh"],
        in_specs=(PartitionSpec(), *params["in_specs"]),
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(key, *args)


_REBUILD = {
    "jit": _call,
    "closed_call": _call,
    "remat2": _remat,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}
