"""Which arrays of a call are the weights, when the caller does not say."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from mxjax._src.rewriting.axes import PRESUMED_FEATURES, PRESUMED_TOKENS
from mxjax._src.rewriting.flow import Source, union
from mxjax._src.rewriting.leaves import Leaf


class Pair(NamedTuple):
    """A matmul's operands.

    Attributes:
        step: Its index in the graph.
        sources: What each is computed from.
        summed: The labels of each one's contracted axes.
        second: The side that the user wrote second.
        free: Whether either side may be the weights. A convolution's kernel is on the right.
        batched: Whether it has batch axes.
        shape: The result's.
    """

    step: int
    sources: tuple[Source, Source]
    summed: tuple[int, int]
    second: int
    free: bool
    batched: bool
    shape: tuple[int, ...]


class Unit(NamedTuple):
    """Leaves that are all weights or all inputs, as the bits of an integer."""

    bits: int
    leaves: list[Leaf]

    @property
    def container(self) -> bool:
        return bool(self.leaves[0].path)


def units_of(leaves: Sequence[Leaf], origins: Sequence[str], *, split: bool) -> list[Unit]:
    """One for each argument or structure. If `split`, a lone one is taken apart."""
    wanted = [i for i, leaf in enumerate(leaves) if leaf.origin in origins and not leaf.minor]
    groups = collections.defaultdict[tuple[str, ...], list[int]](list)
    for depth in range(1 + split * max((len(leaves[i].path) for i in wanted), default=0)):
        groups.clear()
        for i in wanted:
            groups[leaves[i].origin, leaves[i].root, *leaves[i].path[:depth]].append(i)
        if len(groups) > 1:
            break
    return [
        Unit(
            union(1 << i for i in group),
            [leaves[i]._replace(path=leaves[i].path[depth:]) for i in group],
        )
        for group in groups.values()
    ]


def infer_weights(pairs: list[Pair], units: list[Unit], attention: bool) -> int:
    """The leaves that are weights: by the flow, then by the structure, and last by the order."""

    def whole(leaves: int) -> int:
        return union(unit.bits for unit in units if unit.bits & leaves)

    weights = union(unit.bits for unit in units if unit.leaves[0].origin == "model")
    data = union(unit.bits for unit in units if _is_data(unit, pairs)) & ~weights
    containers = union(unit.bits for unit in units if unit.container) & ~data
    given = _keys_and_values(pairs, attention)
    first = union(s.leaves for p in pairs for s in p.sources if not _follows_a_matmul(p))

    def is_active(source: Source) -> bool:
        return bool(source.nonlinear or source.rows & ~weights or source.leaves & data)

    # What is multiplied as it was given, by something that has been through a layer, is weights.
    votes = [
        (whole(own.leaves), side == pair.second)
        for pair in pairs
        for side, (own, other) in enumerate((pair.sources, pair.sources[::-1]))
        if whole(own.leaves) and not (own.matmuls or is_active(own) or pair.step in given)
        if is_active(other) and not own.leaves & other.leaves & first
    ]
    firm = [vote for vote in votes if vote[0] & containers]
    second = 2 * sum(last for _, last in firm or votes) >= len(firm or votes)
    weights |= union(
        bits for bits, last in votes if not firm or bits & containers or last == second
    )
    inputs = (data | union(bits for bits, _ in votes)) & ~weights
    for pair in pairs:
        held = [whole(source.leaves) for source in pair.sources]
        unknown = [
            0 if source.matmuls else bits & ~(weights | inputs)
            for source, bits in zip(pair.sources, held, strict=True)
        ]
        if not any(unknown):
            continue
        lone = not weights and (unknown[0] | unknown[1]) & containers
        alike = unknown[0] == unknown[1] and not any(map(is_active, pair.sources))
        if alike or pair.step in given and not (lone and given[pair.step]):
            inputs |= unknown[0] | unknown[1]
            continue
        written = pair.second if second else 1 - pair.second
        evidence = [
            (
                side == 1 or pair.free,
                not is_active(source),
                bool(bits) and not bits & ~weights,
                bool(source.matmuls or not bits & inputs),
                bool(bits) and not bits & ~held[1 - side],
                not votes and bool(bits) and not bits & ~containers,
                side == written,
            )
            for side, (source, bits) in enumerate(zip(pair.sources, held, strict=True))
        ]
        side = evidence.index(max(evidence))
        weights |= held[side] & ~data
        inputs = (inputs | unknown[1 - side] * (not is_active(pair.sources[1 - side]))) & ~weights
    return weights


def _follows_a_matmul(pair: Pair) -> bool:
    return any(source.matmuls for source in pair.sources)


def _is_data(unit: Unit, pairs: list[Pair]) -> bool:
    """Whether it holds no floats, or is a plain batch: one with labels, or with targets."""
    if not any(leaf.floats for leaf in unit.leaves):
        return True
    if not unit.container or not unit.leaves[0].plain:
        return False
    direct = union(s.leaves for pair in pairs for s in pair.sources if not s.matmuls)
    results = {pair.shape for pair in pairs if math.prod(pair.shape) > max(pair.shape, default=1)}
    bits = (1 << i for i in range(unit.bits.bit_length()) if unit.bits >> i & 1)
    aside = [leaf for leaf, bit in zip(unit.leaves, bits, strict=True) if not bit & direct]
    multiplied = len(unit.leaves) - len(aside)
    return multiplied == 1 and any(not leaf.floats or leaf.shape in results for leaf in aside)


def _keys_and_values(pairs: list[Pair], attention: bool) -> dict[int, bool]:
    """Both matmuls of attention to keys and values that are multiplied as they were given.

    Two layers look the same, but for their axes: keys and values have their features last, so one
    of the matmuls sums over those and the other does not. Each step maps to whether the two could
    be layers all the same.
    """
    found, by_bit = {}, {1 << pair.step: pair for pair in pairs}
    for later in pairs:
        for side, own in enumerate(later.sources):
            earlier = by_bit.get(later.sources[1 - side].matmuls)
            if own.matmuls or earlier is None or not (earlier.free and later.free):
                continue
            raw = [i for i, source in enumerate(earlier.sources) if not source.matmuls]
            sums = {earlier.summed[i] for i in raw}
            opposite = [*sums, later.summed[side]] in (
                [PRESUMED_FEATURES, PRESUMED_TOKENS],
                [PRESUMED_TOKENS, PRESUMED_FEATURES],
            )
            tied = sum(source.leaves == own.leaves for source in earlier.sources) == 1
            asked = attention and raw and earlier.batched and later.batched
            if opposite and (len(raw) == 2 or PRESUMED_FEATURES in sums) and not tied or asked:
                found[earlier.step] = found[later.step] = not (earlier.batched and len(raw) == 2)
    return found
