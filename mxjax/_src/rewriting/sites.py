"""The matmuls of a graph, and the part that each plays."""

import collections
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from opt_einsum.parser import find_output_str

from mxjax._src.rewriting import axes
from mxjax._src.rewriting.axes import FEATURES, PRESUMED_FEATURES, PRESUMED_TOKENS, TOKENS, Labels
from mxjax._src.rewriting.flow import Source, members, sources, union
from mxjax._src.rewriting.graph import (
    BODIES,
    MATMULS,
    QUANTISED,
    Graph,
    Step,
    dimensions,
    scopes_of,
    triviality,
)
from mxjax._src.rewriting.inference import Pair, bundles_of, infer_weights
from mxjax._src.rewriting.leaves import Leaf

Role = Literal["linear", "scores", "mix"]
NAMED = ("argument", "model", "closure")


class Site(NamedTuple):
    """One matmul.

    Attributes:
        step: Its equation and its place.
        name: What reports call it.
        paths: What patterns match: its scopes, and the paths of its weights.
        operands: What each is, in words.
        role: Whether it is a layer, makes attention's `"scores"`, or uses them to `"mix"` values.
        idle: Why it has no role.
        obstacle: What keeps it from being replaced, if anything.
        swapped: Whether the equation has the weights, the keys or the values on the left.
        weights: The leaves that its weights come from; for attention, those of its layers.
        gathered: Whether they are matrices that the inputs chose.
        layers: The depths of the scans that run over its layers.
        mask: For a convolution, the equation that masks its kernel, and the mask's side in it.
    """

    step: Step
    name: str
    paths: tuple[str, ...]
    operands: str
    role: Role | None = None
    idle: str | None = None
    obstacle: str | None = None
    swapped: bool = False
    weights: tuple[Leaf, ...] = ()
    gathered: bool = False
    layers: tuple[int, ...] = ()
    mask: tuple[int, int] | None = None


def find_sites(
    graph: Graph, at: dict[int, Leaf], named: Collection[str] | None, attention: bool
) -> list[Site]:
    """Every matmul, however deep. The `named` arguments hold the weights; `None` infers them."""
    numbers = {leaf: i for i, leaf in enumerate(dict.fromkeys(at.values()))}
    leaves, flow = list(numbers), sources(graph, {v: numbers[leaf] for v, leaf in at.items()})
    seeds = {value: axes.presumed(len(leaf.shape), leaf.floats) for value, leaf in at.items()}
    pairs = [] if named is not None else _pairs(graph, flow, seeds)

    def reading(origins: Sequence[str], split: bool = False) -> _Reading:
        bundles = bundles_of(leaves, origins, split=split)
        weights = infer_weights(pairs, bundles, attention) if named is None else 0
        for i, leaf in enumerate(leaves):
            stated = leaf.origin == "argument" and leaf.root in (named or ())
            weights |= (stated or leaf.origin == "model") << i
        inputs = union(bundle.bits for bundle in bundles) & ~weights
        return _Reading(graph, flow, leaves, weights, inputs)

    # Closed-over arrays are constants, unless the function would then have no layer.
    first = reading(NAMED if named is None else NAMED[:2])
    for split in (False, True):
        if not first.has_layer and (other := reading((*NAMED, "constant"), split)).has_layer:
            return other.sites(seeds)
    return first.sites(seeds)


def _pairs(graph: Graph, flow: list[Source], seeds: dict[int, Labels]) -> list[Pair]:
    labels = axes.labels(graph, seeds, lambda *_: (None, None))
    return [
        Pair(
            index,
            (flow[step.ins[0]], flow[step.ins[1]]),
            _summed(step, [labels[value] for value in step.ins]),
            _second(graph, index),
            step.name == "dot_general",
            bool(dimensions(step.eqn)[1][0]),
            graph.shapes[step.outs[0]],
        )
        for index, step in enumerate(graph.steps)
        if step.name in MATMULS and step.multiplies and {*step.place.within} <= {*BODIES}
    ]


def _summed(step: Step, operands: list[Labels]) -> tuple[int, int]:
    left, right = dimensions(step.eqn)[0]
    return union(operands[0][i] for i in left), union(operands[1][i] for i in right)


def _second(graph: Graph, index: int) -> int:
    """`jnp.einsum` puts its second operand first, if the other order would need a transpose."""
    step = graph.steps[index]
    scopes = scopes_of(step.eqn)
    inputs, arrow, output = (
        "".join(scopes[-1:]).replace("...", ".").replace(" ", "").partition("->")
    )
    if inputs.count(",") != 1 or step.name != "dot_general":
        return 1
    for after in graph.steps[index + 1 : index + 2]:
        if after.name == "transpose" and scopes_of(after.eqn) == scopes:
            return int(after.ins[0] != step.outs[0])
    first, second = inputs.split(",")
    free = [
        n for n in (output if arrow else find_output_str(inputs)) if (n in first) != (n in second)
    ]
    return int(not (any(n in first for n in free) and free[0] in second))


class _Reading:
    """What each matmul's operands are, if these leaves are the weights and those the inputs."""

    def __init__(
        self, graph: Graph, flow: list[Source], leaves: list[Leaf], weights: int, inputs: int
    ) -> None:
        self.graph, self.flow, self.leaves, self.weights = graph, flow, leaves, weights
        self.kinds: dict[int, tuple[str, str]] = {}
        minor = union(1 << i for i, x in enumerate(leaves) if x.minor and x.origin == "argument")
        active = 0  # The matmuls whose results are activations.

        def kind(own: Source, other: Source) -> str:
            if own.leaves & inputs or own.rows & minor & ~weights or own.matmuls & active:
                return "activations"
            if own.leaves & weights:
                return "weights"
            # What comes from a key or a time step is a layer's input, but no partner in attention.
            fed = own.leaves & minor and other.leaves & weights and not other.leaves & inputs
            return "activations" if fed else "constant"

        for index, step in enumerate(graph.steps):
            if step.name in MATMULS:
                left, right = (flow[value] for value in step.ins[:2])
                self.kinds[index] = kind(left, right), kind(right, left)
            if step.name in QUANTISED or "activations" in self.kinds.get(index, ()):
                active |= 1 << index

    @property
    def has_layer(self) -> bool:
        return any(
            {*kinds} == {"activations", "weights"} and self.graph.steps[index].multiplies
            for index, kinds in self.kinds.items()
        )

    def sites(self, seeds: dict[int, Labels]) -> list[Site]:
        roles: dict[int, tuple[Role, int]] = {}  # With the side of the weights, keys or values.

        def free(index: int, operands: list[Labels]) -> tuple[int | None, int | None]:
            kinds = self.kinds.get(index, ("", ""))
            if kinds == ("activations", "activations"):
                return self._attention(index, operands, roles)
            if {*kinds} != {"activations", "weights"}:
                return None, None
            roles[index] = "linear", kinds.index("weights")
            return (TOKENS, FEATURES) if roles[index][1] else (FEATURES, TOKENS)

        axes.labels(self.graph, seeds, free)
        found: dict[int, Site] = {}
        for index, step in enumerate(self.graph.steps):
            if step.name in MATMULS + QUANTISED:
                found[index] = self._site(index, step, roles.get(index), found)
        return list(_told_apart(found.values()))

    def _attention(
        self, index: int, operands: list[Labels], roles: dict[int, tuple[Role, int]]
    ) -> tuple[int | None, int | None]:
        """A sum over features makes scores, and a sum over tokens mixes values."""
        step = self.graph.steps[index]
        summed, second = union(_summed(step, operands)), _second(self.graph, index)
        contracted, batch = dimensions(step.eqn)
        rest = [
            union(x for i, x in enumerate(own) if i not in (*contracted[side], *batch[side]))
            for side, own in enumerate(operands[:2])
        ]
        features = summed & (TOKENS | FEATURES) == FEATURES or summed == PRESUMED_FEATURES
        unclear = not summed & TOKENS and summed != PRESUMED_TOKENS
        if features or unclear and self._feeds(index):
            roles[index] = "scores", second
            left, right = (None if x & (TOKENS | FEATURES) == FEATURES else TOKENS for x in rest)
            return left, right
        valued = [  # The values are the side whose other axes are features.
            (not x & TOKENS, x & FEATURES, x & PRESUMED_FEATURES, side == second)
            for side, x in enumerate(rest)
        ]
        roles[index] = "mix", valued.index(max(valued))
        other = FEATURES if rest[1 - roles[index][1]] == PRESUMED_FEATURES else None
        return (other, FEATURES) if roles[index][1] else (FEATURES, other)

    def _feeds(self, index: int) -> bool:
        """Whether a matmul's result is the operand of another between activations."""
        return any(
            self.flow[value].matmuls >> index & 1
            for later, kinds in self.kinds.items()
            for value in self.graph.steps[later].ins[:2]
            if kinds == ("activations", "activations") and later != index
        )

    def _site(
        self, index: int, step: Step, chosen: tuple[Role, int] | None, earlier: dict[int, Site]
    ) -> Site:
        scope, kinds = "/".join(step.place.scopes), self.kinds.get(index, ())
        named = [name for name in step.place.scopes if "," not in name]  # No einsum's subscripts.
        site = Site(step, "/".join(named) or "matmul", (scope,), " x ".join(kinds))
        if not kinds:
            return site._replace(idle="is quantised already")
        opaque = next((name for name in step.place.within if name not in BODIES), None)
        if idle := triviality(step.eqn):
            return site._replace(idle=idle)
        if opaque and "activations" in kinds:  # What its operands are is not known either.
            return site._replace(operands="", role="linear", obstacle=opaque)
        if chosen is None:
            return site._replace(idle="has a constant" if "constant" in kinds else "has no inputs")
        site = site._replace(role=chosen[0], swapped=not chosen[1])
        if site.role == "linear":
            return self._layer(site, self.flow[step.ins[chosen[1]]], bool(named))
        if step.name != "dot_general":
            return site._replace(role=None, idle="has no weights")
        before = members(union(self.flow[value].matmuls for value in step.ins))
        return _named_after(site, [earlier[i] for i in before if i in earlier], named)

    def _layer(self, site: Site, source: Source, scoped: bool) -> Site:
        step, weights = site.step, [self.leaves[i] for i in members(source.leaves & self.weights)]
        main = max(weights, key=lambda leaf: math.prod(leaf.shape))
        telling = main.path and not main.name[0].isdigit()
        return site._replace(
            name=main.name if telling or not scoped else site.name,
            paths=(*site.paths, *(".".join((leaf.root, *leaf.path)) for leaf in weights)),
            obstacle=_unsupported(step.eqn, site.swapped),
            weights=tuple(weights),
            mask=self._mask(step) if step.name == "conv_general_dilated" else None,
            gathered=bool(source.matrices & ~self.weights),
            layers=tuple(i for i in members(source.scans) if i < step.place.within.count("scan")),
        )

    def _mask(self, conv: Step) -> tuple[int, int] | None:
        kernel, body = conv.ins[1], conv.place.position[:-1]
        for step in reversed(self.graph.steps):
            if kernel in step.outs and step.place.position[:-1] == body:
                if step.name == "convert_element_type":
                    kernel = step.ins[0]
                for side, value in enumerate(step.ins if step.name == "mul" else ()):
                    if self.graph.shapes[value] and not self.flow[value].leaves & self.weights:
                        return step.place.position[-1], side
        return None


def _named_after(site: Site, before: list[Site], scopes: list[str]) -> Site:
    """Attention belongs to whatever holds the weights of the layers `before` it."""
    weights = tuple(leaf for other in before for leaf in other.weights)
    columns = zip(*(leaf.path[:-1] for leaf in weights), strict=False)
    owner = [names[0] for names in itertools.takewhile(lambda names: len({*names}) == 1, columns)]
    name = ".".join((*(owner or scopes), str(site.role)))
    depths = range(site.step.place.within.count("scan"))
    layers = tuple(depth for depth in depths if any(depth in other.layers for other in before))
    return site._replace(name=name, paths=(*site.paths, name), weights=weights, layers=layers)


def _unsupported(eqn: Any, swapped: bool) -> str | None:
    if eqn.primitive.name != "dot_general" and swapped:
        return "weights on the left"
    if eqn.params.get("batch_group_count", 1) > 1:
        return "batch groups"
    if numbers := eqn.params.get("ragged_dot_dimension_numbers"):
        (contracted, _), (batch, _) = numbers.dot_dimension_numbers
        ranks = [var.aval.ndim - len(batch) for var in eqn.invars[:2]]
        if ranks != [2, 3] or len(contracted) != 1 or not numbers.rhs_group_dimensions:
            return "groups that are not rows"
    return None


def _told_apart(sites: Collection[Site]) -> Iterator[Site]:
    seen = collections.Counter[str]()
    for site in sites:
        seen[site.name] += 1
        yield site._replace(name=site.name + f" ({seen[site.name]})" * (seen[site.name] > 1))
