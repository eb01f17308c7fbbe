"""Which arrays of a call are the weights, when the caller does not say."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from mxjax._src.rewriting.axes import PRESUMED_FEATURES, PRESUMED_TOKENS
from mxjax._src.rewriting.flow import Source, members, union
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


class Bundle(NamedTuple):
    """Leaves that are all weights or all inputs, as the bits of an integer."""

    bits: int
    leaves: list[Leaf]

    @property
    def container(self) -> bool:
        return bool(self.leaves[0].path)


def bundles_of(leaves: Sequence[Leaf], origins: Sequence[str], *, split: bool) -> list[Bundle]:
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
        Bundle(
            union(1 << i for i in group),
            [leaves[i]._replace(path=leaves[i].path[depth:]) for i in group],
        )
        for group in groups.values()
    ]


def infer_weights(pairs: list[Pair], bundles: list[Bundle], attention: bool) -> int:
    """The leaves that are weights: by the flow, then by the structure, and last by the order."""
    inference = _Inference(pairs, bundles, attention)
    inference.follow_the_flow()
    for pair in pairs:
        inference.settle(pair)
    return inference.weights


class _Inference:
    """What is known so far, as sets of leaves.

    Attributes:
        data: The inputs that are known by their structure.
        guessed: Those that are inputs only by the order of some operands.
        votes: What the flow shows to be weights, and whether the user wrote it second.
    """

    def __init__(self, pairs: list[Pair], bundles: list[Bundle], attention: bool) -> None:
        self.pairs, self.bundles = pairs, bundles
        self.attending = _keys_and_values(pairs, attention)
        self.weights = union(b.bits for b in bundles if b.leaves[0].origin == "model")
        self.data = union(b.bits for b in bundles if _is_data(b, pairs)) & ~self.weights
        self.containers = union(b.bits for b in bundles if b.container) & ~self.data
        self.inputs, self.guessed, self.second = self.data, 0, True
        self.votes: list[tuple[int, bool]] = []

    def whole(self, source: Source) -> int:
        return union(bundle.bits for bundle in self.bundles if bundle.bits & source.leaves)

    def is_active(self, source: Source) -> bool:
        """Whether it is surely activations."""
        return bool(source.nonlinear or source.rows & ~self.weights or source.leaves & self.data)

    def follow_the_flow(self) -> None:
        """What is multiplied as it was given, by what are surely activations, is weights."""
        first = union(s.leaves for p in self.pairs for s in p.sources if not _follows_a_matmul(p))
        self.votes = [
            (self.whole(own), side == pair.second)
            for pair in self.pairs
            for side, (own, other) in enumerate((pair.sources, pair.sources[::-1]))
            if self.whole(own) and not (own.matmuls or self.is_active(own))
            if self.is_active(other) and pair.step not in self.attending
            if not own.leaves & other.leaves & first
        ]
        firm = [vote for vote in self.votes if vote[0] & self.containers]
        self.second = 2 * sum(second for _, second in firm or self.votes) >= len(firm or self.votes)
        for bits, second in self.votes:  # A bare array on the other side is a graph, or the like.
            if not firm or bits & self.containers or second == self.second:
                self.weights |= bits
        self.inputs = (self.data | union(bits for bits, _ in self.votes)) & ~self.weights

    def settle(self, pair: Pair) -> None:
        """Decides whatever this matmul takes as it was given, if that is still open."""
        held, known = list(map(self.whole, pair.sources)), self.weights | self.inputs
        unknown = [0 if s.matmuls else held[side] & ~known for side, s in enumerate(pair.sources)]
        if not (both := union(unknown)):
            return
        square = unknown[0] == unknown[1] and not any(map(self.is_active, pair.sources))
        layers = self.attending.get(pair.step) and not self.weights and both & self.containers
        if square or pair.step in self.attending and not layers:
            self.inputs |= both
            return
        evidence = [self._evidence(pair, side, held) for side in (0, 1)]
        side = evidence.index(max(evidence))
        if not (pair.sources[side].matmuls and held[side] & self.inputs & ~self.guessed):
            self.weights |= held[side] & ~self.data
        if not self.is_active(pair.sources[1 - side]):
            self.inputs |= unknown[1 - side]
            self.guessed |= unknown[1 - side] * (evidence[0][:-1] == evidence[1][:-1])
        self.inputs &= ~self.weights

    def _evidence(self, pair: Pair, side: int, held: list[int]) -> tuple[bool, ...]:
        """That this side is the weights, from the strongest."""

        def within(bits: int) -> bool:
            return bool(held[side]) and not held[side] & ~bits

        source = pair.sources[side]
        return (
            side == 1 or pair.free,
            not self.is_active(source),
            within(self.weights),
            bool(source.matmuls or not held[side] & self.inputs),
            within(held[1 - side]),  # The other side has been through a norm of the same structure.
            not self.votes and within(self.containers),
            (side == pair.second) == self.second,
        )


def _follows_a_matmul(pair: Pair) -> bool:
    return any(source.matmuls for source in pair.sources)


def _is_data(bundle: Bundle, pairs: list[Pair]) -> bool:
    """Whether it holds no floats, or is a plain batch: one with labels, or with targets."""
    if not any(leaf.floats for leaf in bundle.leaves):
        return True
    if not bundle.container or not bundle.leaves[0].plain:
        return False
    direct = union(s.leaves for pair in pairs for s in pair.sources if not s.matmuls)
    results = {pair.shape for pair in pairs if math.prod(pair.shape) > max(pair.shape, default=1)}
    numbered = zip(members(bundle.bits), bundle.leaves, strict=True)
    aside = [leaf for number, leaf in numbered if not direct & (1 << number)]
    multiplied = len(bundle.leaves) - len(aside)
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
