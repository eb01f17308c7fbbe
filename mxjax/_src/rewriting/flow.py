"""What each value of a graph is computed from."""

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from mxjax._src.rewriting.graph import Graph, Step

NONLINEAR = {"abs", "erf", "erfc", "exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh"}
NONLINEAR |= {"cos", "sin", "integer_pow", "pow", "rsqrt", "sqrt", "square"}
NONLINEAR |= {"clamp", "max", "min", "select_n"}


class Source(NamedTuple):
    """Sets of numbers, each as the bits of an integer.

    Attributes:
        leaves: The arrays that the value depends on. Choosing among whole matrices does not count.
        rows: Those that chose rows of a table on the way.
        matrices: Those that chose several whole matrices at once.
        matmuls: The steps of the last matmuls on the way.
        nonlinear: 1 if it has passed a matmul, and then a nonlinear function.
        scans: The depths of the scans that gave it a slice of their inputs.
    """

    leaves: int = 0
    rows: int = 0
    matrices: int = 0
    matmuls: int = 0
    nonlinear: int = 0
    scans: int = 0


def union(sets: Iterable[int]) -> int:
    """Of sets that are the bits of integers."""
    return functools.reduce(operator.or_, sets, 0)


def members(bits: int) -> Iterator[int]:
    """The numbers in such a set, from the least."""
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def sources(graph: Graph, leaves: Mapping[int, int]) -> list[Source]:
    """The source of each value, given the number of each value that is a leaf."""
    found = [Source()] * len(graph.shapes)
    for value, leaf in leaves.items():
        found[value] = Source(1 << leaf)
    loops, before = any({"scan", "while"} & {*step.place.within} for step in graph.steps), None
    while before is None or loops and found != before:
        before = list(found)
        for index, step in enumerate(graph.steps):
            source = _through(graph, index, step, [found[value] for value in step.ins])
            for value in step.outs:
                found[value] = _joined([found[value], source])
    return found


def _joined(given: list[Source]) -> Source:
    given = list(filter(any, given))
    return given[0] if len(given) == 1 else Source(*map(union, zip(*given, strict=True)))


def _through(graph: Graph, index: int, step: Step, given: list[Source]) -> Source:
    source = _joined(given)
    if step.multiplies:
        return source._replace(matmuls=1 << index)
    if step.name in NONLINEAR and source.matmuls:
        return source._replace(nonlinear=1)
    if step.name in ("gather", "dynamic_slice"):
        chooser, table = _joined(given[1:]).leaves, given[0]
        sizes = zip(step.eqn.params["slice_sizes"], graph.shapes[step.ins[0]], strict=True)
        if sum(size == length > 1 for size, length in sizes) < 2:
            return source._replace(rows=source.rows | chooser)
        return table._replace(matrices=table.matrices | chooser * (step.name == "gather"))
    if step.name == "link" and len(graph.shapes[step.ins[0]]) > len(graph.shapes[step.outs[0]]):
        depth = step.place.within.count("scan") - 1
        return source._replace(scans=source.scans | (1 << depth))
    return source
