"""Finds the matmuls in a jaxpr, and the part that each plays."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax.extend import core
from opt_einsum.parser import find_output_str

# What `transform` can rebuild around new matmuls, with the parameters that hold the bodies.
BODIES = {
    "jit": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "shard_map": ("jaxpr",),
}

Role = Literal["linear", "scores", "mix"]
Position = tuple[int, ...]


class Site(NamedTuple):
    """One matmul.

    Attributes:
        position: The index of an equation, then of a body in it, of an equation in that, and so on.
        path: Its name scopes and the names of the jitted functions around it.
        role: Whether it makes attention's `"scores"`, uses them to `"mix"` values, or neither.
        swapped: Whether the equation has the activations on the right.
        obstacle: What keeps it from being replaced, if anything.
    """

    position: Position
    path: str
    role: Role
    swapped: bool
    obstacle: str | None


def bodies(eqn: Any) -> list[Any]:
    """The jaxprs in an equation."""
    if (names := BODIES.get(eqn.primitive.name)) is None:
        return list(core.jaxprs_in_params(eqn.params))
    found = [eqn.params[name] for name in names]
    return list(found[0]) if names == ("branches",) else found


def equations(jaxpr: Any) -> list[Any]:
    return getattr(jaxpr, "jaxpr", jaxpr).eqns


def find_sites(
    jaxpr: Any, position: Position = (), scopes: tuple[str, ...] = (), obstacle: str | None = None
) -> Iterator[Site]:
    """Every matmul of floats, however deep."""
    eqns = equations(jaxpr)
    roles = _attention(eqns)
    for i, eqn in enumerate(eqns):
        name, path = eqn.primitive.name, scopes + _scopes(eqn)
        if _is_matmul(eqn):
            role, swapped = roles.get(i, ("linear", None))
            swapped = _swapped_by_einsum(eqns, i) if swapped is None else swapped
            own = "batch groups" if eqn.params.get("batch_group_count", 1) > 1 else None
            yield Site((*position, i), "/".join(path), role, swapped, obstacle or own)
        for j, body in enumerate(bodies(eqn)):
            inner = (*path, eqn.params["name"]) if name == "jit" else path
            blocked = obstacle or (None if name in BODIES else name)
            yield from find_sites(body, (*position, i, j), inner, blocked)


def _scopes(eqn: Any) -> tuple[str, ...]:
    return tuple(e.name for e in eqn.source_info.name_stack.stack if type(e).__name__ == "Scope")


def _is_matmul(eqn: Any) -> bool:
    """An outer product, as of positions and frequencies, sums nothing and is not one."""
    name = eqn.primitive.name
    if name != "conv_general_dilated" and not (
        name == "dot_general" and eqn.params["dimension_numbers"][0][0]
    ):
        return False
    return all(jnp.issubdtype(v.aval.dtype, jnp.floating) for v in eqn.invars)


def _swapped_by_einsum(eqns: list[Any], i: int) -> bool:
    """Whether `jnp.einsum` put its second operand first, as it does if the first brings no gain."""
    scopes = _scopes(eqns[i])
    inputs, arrow, output = (
        "".join(scopes[-1:]).replace("...", ".").replace(" ", "").partition("->")
    )
    if inputs.count(",") != 1:
        return False
    after = eqns[i + 1 : i + 2]
    if any(e.primitive.name == "transpose" and _scopes(e) == scopes for e in after):
        return after[0].invars[0] is eqns[i].outvars[0]
    first, second = inputs.split(",")
    free = [
        n for n in (output if arrow else find_output_str(inputs)) if (n in first) != (n in second)
    ]
    return any(n in first for n in free) and free[0] in second


def _softmaxes(eqns: list[Any]) -> set[int]:
    """The equations that are, or hold, an exponential which is then summed."""
    summed = {id(e.invars[0]) for e in eqns if e.primitive.name == "reduce_sum"}
    for eqn in reversed(eqns):
        if eqn.primitive.name == "convert_element_type" and id(eqn.outvars[0]) in summed:
            summed.add(id(eqn.invars[0]))
    return {
        i
        for i, eqn in enumerate(eqns)
        if (eqn.primitive.name in ("exp", "exp2") and id(eqn.outvars[0]) in summed)
        or any(_softmaxes(equations(body)) for body in bodies(eqn))
    }


def _holds_matmul(eqn: Any) -> bool:
    inner = (e for body in bodies(eqn) for e in equations(body))
    return _is_matmul(eqn) or any(map(_holds_matmul, inner))


def _attention(eqns: list[Any]) -> dict[int, tuple[Role, bool | None]]:
    """The matmuls that a softmax feeds, and that feed it, through steps that keep its size."""
    softmaxes, roles = _softmaxes(eqns), dict[int, tuple[Role, bool | None]]()
    origins: dict[int, set[int]] = {}  # For each variable, the matmuls that lead to it.
    normalised: set[int] = set()
    for i, eqn in enumerate(eqns):
        if _holds_matmul(eqn):
            if eqn.primitive.name == "dot_general":
                origins[id(eqn.outvars[0])] = {i}
                for side, var in enumerate(eqn.invars):
                    if id(var) in normalised:
                        roles = dict.fromkeys(origins[id(var)], ("scores", None)) | roles
                        roles[i] = ("mix", side == 1)
            continue
        for out in eqn.outvars:
            size = getattr(out.aval, "size", None)
            alike = [id(v) for v in eqn.invars if getattr(v.aval, "size", None) == size]
            weights = [v for v in alike if v in normalised]
            origins[id(out)] = set().union(*(origins.get(v, ()) for v in weights or alike))
            if weights or i in softmaxes:
                normalised.add(id(out))
    return roles
