"""Runs a jaxpr anew, with quantised matmuls in the places that have jobs."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core, source_info_util
from jax.sharding import PartitionSpec

from mxjax._src.rewriting.graph import (
    CALLS,
    Position,
    bodies,
    name_of,
    opened,
    params_of,
    scan_counts,
)
from mxjax._src.rewriting.products import Job, Stored, floats, multiply
from mxjax._src.training.observer import Watch
from mxjax._src.xla.keys import fold_in

Jobs = dict[Position, Job]
Body = Callable[..., list[Any]]  # Takes a `Turn`, and then a jaxpr's arguments.


class Turn(NamedTuple):
    """What differs between one matmul or iteration and the next.

    Attributes:
        key: A random key, if any recipe needs one.
        watch: The observer of the whole function, if it has one.
        counts: The iteration of each scan around.
    """

    key: Array | None = None
    watch: Watch | None = None
    counts: tuple[Array, ...] = ()

    def fold(self, index: Any) -> Turn:
        return self if self.key is None else self._replace(key=fold_in(self.key, index))


def run(closed: Any, jobs: Jobs, turn: Turn, *args: Any) -> list[Any]:
    """The results of a jaxpr. An argument may be `Stored`."""
    jaxpr, consts = opened(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    last_use = {id(var): i for i, eqn in enumerate(jaxpr.eqns) for var in eqn.invars}
    masks = {
        position[0]: jaxpr.eqns[job.mask[0]].invars[job.mask[1]]
        for position, job in jobs.items()
        if job.mask and len(position) == 1
    }
    last_use |= {id(var): len(jaxpr.eqns) for var in [*jaxpr.outvars, *masks.values()]}
    turns = map(turn.fold, itertools.count())  # Other equations do not change a matmul's noise.

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values[var]

    for i, eqn in enumerate(jaxpr.eqns):
        operands, inner = list(map(read, eqn.invars)), _within(jobs, i)
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        context = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
        with context, eqn.ctx.manager:
            if not inner:
                results = _bind(eqn, *operands)
            elif () in inner:
                operands += [read(masks[i])] if i in masks else []
                results = [multiply(eqn, inner[()], *next(turns), *operands)]
            elif name_of(eqn) in CALLS:
                results = _rebuilt(eqn, inner, next(turns), operands)
            else:
                results = _control(eqn, inner, next(turns), list(map(floats, operands)))
        values.update(zip(eqn.outvars, results, strict=True))
        for var in eqn.invars:  # An eager call should not hold every intermediate array.
            if last_use[id(var)] == i and not isinstance(var, core.Literal):
                values.pop(var, None)
    return list(map(read, jaxpr.outvars))


def _within(jobs: Jobs, index: int) -> Jobs:
    return {position[1:]: job for position, job in jobs.items() if position[0] == index}


def _bind(eqn: Any, *args: Any) -> list[Any]:
    if args and isinstance(args[0], Stored) and (kept := args[0].after(eqn)):
        return [kept]
    result = eqn.primitive.bind(*map(floats, args), **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def _rebuilt(eqn: Any, jobs: Jobs, turn: Turn, args: list[Any]) -> list[Any]:
    runs = [functools.partial(run, body, _within(jobs, j)) for j, body in enumerate(bodies(eqn))]
    return _REBUILD[name_of(eqn)](eqn, runs, turn, args)


def _control(eqn: Any, jobs: Jobs, turn: Turn, args: list[Any]) -> list[Any]:
    """JAX knows an eager loop by its body, which each trace makes anew. This knows its content."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((turn, args))):
        return _rebuilt(eqn, jobs, turn, args)
    constants: list[Any] = []
    content = _content(eqn, {}, constants), tuple(jobs.items())
    if any(isinstance(x, jax.core.Tracer) for x in constants):
        return _rebuilt(eqn, jobs, turn, args)
    return _compiled(_Known(content, eqn, jobs))(turn, args)


@dataclasses.dataclass(frozen=True)
class _Known:
    content: Hashable
    eqn: Any = dataclasses.field(compare=False)
    jobs: Jobs = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=64)
def _compiled(known: _Known) -> Callable[..., list[Any]]:
    return jax.jit(functools.partial(_rebuilt, known.eqn, known.jobs))


def _content(eqn: Any, numbers: dict[Any, int], constants: list[Any]) -> Hashable:
    """All that decides an equation's values. Nothing is differentiated, so rules do not count."""

    def variable(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, np.asarray(var.val).tobytes()
        return var.aval, numbers.setdefault(var, len(numbers))

    def parameter(x: Any) -> Hashable:
        if isinstance(x, tuple | list):
            return tuple(map(parameter, x))
        if not isinstance(x, core.Jaxpr | core.ClosedJaxpr):
            return x if isinstance(x, Hashable) else id(x)
        jaxpr, consts = opened(x)
        constants.extend(consts)
        taken = tuple(map(variable, [*jaxpr.constvars, *jaxpr.invars]))
        steps = tuple(_content(inner, numbers, constants) for inner in jaxpr.eqns)
        return tuple(map(id, consts)), taken, steps, tuple(map(variable, jaxpr.outvars))

    params = bodies(eqn) if name_of(eqn) in _DERIVATIVES else list(params_of(eqn).items())
    return name_of(eqn), parameter(params), tuple(map(variable, [*eqn.invars, *eqn.outvars]))


def _call(eqn: Any, runs: Sequence[Body], turn: Turn, args: list[Any]) -> list[Any]:
    def constrained(values: list[Any], name: str) -> list[Any]:
        return [
            lax.with_sharding_constraint(floats(x), s)
            if isinstance(s, jax.sharding.Sharding)
            else x
            for x, s in zip(values, eqn.params.get(name, [None] * len(values)), strict=True)
        ]

    return constrained(runs[0](turn, *constrained(args, "in_shardings")), "out_shardings")


def _remat(eqn: Any, runs: Sequence[Body], turn: Turn, args: list[Any]) -> list[Any]:
    params = params_of(eqn)
    options = {"policy": params["policy"], "prevent_cse": bool(params.get("prevent_cse", True))}
    return jax.checkpoint(runs[0], **options)(turn, *args)


def _scan(eqn: Any, runs: Sequence[Body], turn: Turn, args: list[Any]) -> list[Any]:
    (fixed, carried), length = scan_counts(eqn), eqn.params["length"]

    def step(carry: list[Any], scanned: Any) -> tuple[list[Any], list[Any]]:
        own = turn.fold(scanned[0])._replace(counts=(*turn.counts, scanned[0]))
        results = runs[0](own, *args[: fixed - carried], *carry, *scanned[1])
        return results[:carried], results[carried:]

    options = {name: eqn.params[name] for name in ("reverse", "unroll")}
    scanned = (jnp.arange(length), args[fixed:])
    carry, stacked = lax.scan(step, args[fixed - carried : fixed], scanned, length, **options)
    return carry + stacked


def _while(eqn: Any, runs: Sequence[Body], turn: Turn, args: list[Any]) -> list[Any]:
    m = eqn.params["cond_nconsts"]
    n = m + eqn.params["body_nconsts"]

    def state(count: Array, carry: list[Any]) -> tuple[Any, ...]:
        return count, carry, runs[0](turn.fold(2 * count), *args[:m], *carry)[0]

    def step(before: tuple[Any, ...]) -> tuple[Any, ...]:
        count, old, going = before
        new = runs[1](turn.fold(2 * count + 1), *args[m:n], *old)
        if going.ndim:  # Under vmap each example has a condition, and those that are done wait.
            axes = tuple(range(going.ndim))
            masks = (lax.broadcast_in_dim(going, jnp.shape(x), axes) for x in new)
            new = list(map(lax.select, masks, new, old, strict=True))
        return state(count + 1, new)

    return lax.while_loop(lambda now: now[2].any(), step, state(jnp.int32(0), args[n:]))[1]


def _cond(eqn: Any, runs: Sequence[Body], turn: Turn, args: list[Any]) -> list[Any]:
    return lax.switch(args[0], runs, turn, *args[1:])


def _shard_map(eqn: Any, runs: Sequence[Body], turn: Turn, args: list[Any]) -> list[Any]:
    params = eqn.params
    return jax.shard_map(
        runs[0],
        mesh=params["mesh"],
        in_specs=(PartitionSpec(), *params["in_specs"]),
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(turn, *args)


def _custom(eqn: Any, runs: Sequence[Body], turn: Turn, args: list[Any]) -> list[Any]:
    return _differentiated_as(runs[0](turn, *lax.stop_gradient(args)), _bind(eqn, *args))


@jax.custom_jvp
def _differentiated_as(values: list[Any], originals: list[Any]) -> list[Any]:
    return values


_differentiated_as.defjvp(lambda primals, tangents: (_differentiated_as(*primals), tangents[1]))

_DERIVATIVES = dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), _custom)
_REBUILD = _DERIVATIVES | {
    "jit": _call,
    "closed_call": _call,
    "remat": _remat,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}
