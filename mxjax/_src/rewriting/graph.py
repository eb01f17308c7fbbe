"""A jaxpr and all that it calls, as one list of steps between numbered values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

# What can be rebuilt around new matmuls, with the parameters that hold the bodies.
BODIES = {
    "jit": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "remat": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "shard_map": ("jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}
CALLS = ("jit", "closed_call", "remat")  # Their bodies take their operands as they are.
MATMULS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
QUANTISED = ("mx_scaled_matmul", "mx_grouped_matmul")

Position = tuple[int, ...]


def name_of(eqn: Any) -> str:
    """An equation's primitive. JAX has two for `checkpoint`."""
    name = type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else eqn.primitive.name
    return "remat" if name in ("remat2", "RematTraced") else name


def params_of(eqn: Any) -> dict[str, Any]:
    """Its parameters, which a high-level primitive holds itself."""
    return eqn.params["_prim"].params if "_prim" in eqn.params else eqn.params


def bodies(eqn: Any) -> list[Any]:
    """The jaxprs in an equation."""
    params = params_of(eqn)
    if (names := BODIES.get(name_of(eqn))) is None:
        return list(core.jaxprs_in_params(params))
    return list(params["branches"]) if names == ("branches",) else [params[n] for n in names]


def opened(closed: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, and the values of its constants."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def scopes_of(eqn: Any) -> tuple[str, ...]:
    """The named scopes around an equation, within its jaxpr."""
    return tuple(e.name for e in eqn.source_info.name_stack.stack if type(e).__name__ == "Scope")


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many operands of a scan are not scanned over, and how many of those are carried."""
    body = eqn.params["jaxpr"]  # Only what is scanned has an axis more outside it than inside.
    fixed = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.invars, body.in_avals, strict=True))
    carried = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.outvars, body.out_avals, strict=True))
    return fixed, carried


def dimensions(eqn: Any) -> tuple[tuple[Sequence[int], ...], tuple[Sequence[int], ...]]:
    """Each operand's contracted axes, and its batch axes, in any of `MATMULS`."""
    if eqn.primitive.name == "conv_general_dilated":
        inputs, kernel, _ = eqn.params["dimension_numbers"]
        return (inputs[1:], kernel[1:]), ((), ())
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    return ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]


def triviality(eqn: Any) -> str | None:
    """Why one of `MATMULS` has nothing to quantise, whatever its operands come from."""
    if not all(jnp.issubdtype(v.aval.dtype, jnp.floating) for v in eqn.invars[:2]):
        return "is not of floats"
    terms = math.prod(eqn.invars[1].aval.shape[axis] for axis in dimensions(eqn)[0][1])
    return "sums one term" if terms < 2 else None


class Place(NamedTuple):
    """Where an equation is.

    Attributes:
        position: The index of an equation, then of a body in it, of an equation in that, and so on.
        scopes: Its name scopes, and the names of the jitted functions around it.
        within: The primitives around it, from the outermost.
    """

    position: Position = ()
    scopes: tuple[str, ...] = ()
    within: tuple[str, ...] = ()


class Step(NamedTuple):
    """An equation, or else a `"link"` that takes values into or out of a body."""

    name: str
    ins: Sequence[int]
    outs: Sequence[int]
    eqn: Any
    place: Place

    @property
    def multiplies(self) -> bool:
        """Whether it is a matmul that is quantised, or could be."""
        return self.name in QUANTISED or self.name in MATMULS and not triviality(self.eqn)


class Graph:
    """The steps of a jaxpr in order. Only a loop's links lead back.

    Attributes:
        shapes: Those of the values.
        arguments: The values that the jaxpr takes.
        results: Those that it gives.
        constants: The arrays that it closes over, by value.
    """

    def __init__(self, closed: Any) -> None:
        self.shapes: list[tuple[int, ...]] = []
        self.steps: list[Step] = []
        self.constants: dict[int, Any] = {}
        self.arguments = self._values(opened(closed)[0].invars)
        self.results = self._visit(closed, self.arguments, Place())

    def _values(self, variables: Sequence[Any]) -> list[int]:
        self.shapes += [getattr(var.aval, "shape", ()) for var in variables]
        return list(range(len(self.shapes) - len(variables), len(self.shapes)))

    def _link(self, sources: Sequence[int], targets: Sequence[int], place: Place) -> None:
        pairs = zip(sources, targets, strict=True)
        self.steps += [Step("link", [source], [target], None, place) for source, target in pairs]

    def _visit(self, closed: Any, arguments: Sequence[int], outer: Place) -> list[int]:
        jaxpr, consts = opened(closed)
        fixed = self._values(jaxpr.constvars)
        self.constants.update(zip(fixed, consts, strict=False))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*fixed, *arguments], strict=True))

        def read(var: Any) -> int:
            return self._values([var])[0] if isinstance(var, core.Literal) else values[var]

        for i, eqn in enumerate(jaxpr.eqns):
            place = Place((*outer.position, i), outer.scopes + scopes_of(eqn), outer.within)
            results = self._equation(eqn, list(map(read, eqn.invars)), place)
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: Any, ins: list[int], place: Place) -> list[int]:
        name, inner = name_of(eqn), bodies(eqn)
        scopes = (*place.scopes, eqn.params["name"]) if name == "jit" else place.scopes
        places = [
            Place((*place.position, j), scopes, (*place.within, name)) for j in range(len(inner))
        ]
        if name in CALLS:
            return self._visit(inner[0], ins, places[0])
        outs, entries = self._values(eqn.outvars), []
        if name not in BODIES:
            self.steps.append(Step(name, ins, outs, eqn, place))
        for j, (body, inside) in enumerate(zip(inner, places, strict=True)):
            entries.append(taken := self._values(opened(body)[0].invars))
            if name not in BODIES:  # Any operand may reach any argument.
                self.steps.append(Step("unknown", ins, taken, None, inside))
                self._visit(body, taken, inside)
                continue
            self._link(_passed(eqn, j, ins), taken, inside)
            given = self._visit(body, taken, inside)
            if (name, j) != ("while", 0):
                self._link(given, outs, place)
            if name == "scan":
                fixed, carried = scan_counts(eqn)
                self._link(given[:carried], taken[fixed - carried : fixed], place)
            for entry in entries if (name, j) == ("while", 1) else ():
                self._link(given, entry[len(entry) - len(given) :], place)
        return outs

    def holders(self, value: int) -> dict[int, tuple[int, ...]]:
        """`value` and its casts and transposes, each with the axes of `value` that it has."""
        found = {value: tuple(range(len(self.shapes[value])))}
        for step in self.steps:
            if step.name in ("transpose", "convert_element_type") and step.ins[0] in found:
                axes = found[step.ins[0]]
                order = step.eqn.params.get("permutation", range(len(axes)))
                found[step.outs[0]] = tuple(axes[i] for i in order)
        return found


def _passed(eqn: Any, body: int, ins: list[int]) -> list[int]:
    if eqn.primitive.name != "while":
        return ins[1:] if eqn.primitive.name == "cond" else ins
    first = eqn.params["cond_nconsts"]
    return ins[first:] if body else ins[:first] + ins[first + eqn.params["body_nconsts"] :]
