"""Which axes of activations run over tokens, and which over features."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from mxjax._src.rewriting.flow import union
from mxjax._src.rewriting.graph import MATMULS, QUANTISED, Graph, Step, dimensions

# A matmul shows what its result's axes are. For an argument, the last is presumed to be features.
TOKENS, FEATURES, PRESUMED_TOKENS, PRESUMED_FEATURES = 1, 2, 4, 8

Labels = tuple[int, ...]  # For each axis, any of those bits.


def presumed(rank: int, floats: bool) -> Labels:
    """The labels of an argument."""
    last = PRESUMED_FEATURES if floats else PRESUMED_TOKENS
    return (*[PRESUMED_TOKENS] * rank, last)[1:]


def labels(
    graph: Graph,
    given: Mapping[int, Labels],
    free: Callable[[int, list[Labels]], tuple[int | None, int | None]],
) -> list[Labels]:
    """The labels of each value.

    Args:
        graph: The steps.
        given: Those of the leaves.
        free: For a matmul's step and its operands' labels, the label of the result's axes that come
            from either operand; `None` keeps that of each axis.
    """
    found = [given.get(value, (0,) * len(shape)) for value, shape in enumerate(graph.shapes)]
    for index, step in enumerate(graph.steps):
        operands = [found[value] for value in step.ins]
        for value in step.outs:
            if step.name in MATMULS + QUANTISED:
                sides = free(index, operands) if step.multiplies else (None, None)
                new = _of_product(step, operands, sides, len(graph.shapes[value]))
            else:
                shapes = [graph.shapes[operand] for operand in step.ins]
                new = _carried(step, operands, shapes, graph.shapes[value])
            found[value] = tuple(map(operator.or_, found[value], new, strict=True))
    return found


def _of_product(
    step: Step, operands: list[Labels], sides: Sequence[int | None], rank: int
) -> Sequence[int]:
    if step.name != "dot_general":
        conv = step.name == "conv_general_dilated"
        channels = step.eqn.params["dimension_numbers"][2][1] if conv else rank - 1
        return [FEATURES if axis == channels else TOKENS for axis in range(rank)]
    contracted, batch = dimensions(step.eqn)
    result = [operands[0][i] | operands[1][j] for i, j in zip(*batch, strict=True)]
    for side, (own, label) in enumerate(zip(operands, sides, strict=True)):
        taken = (*contracted[side], *batch[side])
        result += [label or kept for axis, kept in enumerate(own) if axis not in taken]
    return result


def _carried(
    step: Step, operands: list[Labels], shapes: list[tuple[int, ...]], shape: tuple[int, ...]
) -> Sequence[int]:
    params, rank = step.eqn.params if step.eqn else {}, len(shape)
    first = operands[0] if operands else ()
    match step.name:
        case "transpose":
            return [first[axis] for axis in params["permutation"]]
        case "broadcast_in_dim":
            origins = dict(zip(params["broadcast_dimensions"], first, strict=True))
            return [origins.get(axis, 0) for axis in range(rank)]
        case "reshape" | "squeeze":
            old = _spans(shapes[0])
            return [
                union(x for x, (c, d) in zip(first, old, strict=True) if max(a, c) < min(b, d))
                for a, b in _spans(shape)
            ]
        case "gather" if len(first) != rank or params["dimension_numbers"].offset_dims:
            numbers = params["dimension_numbers"]
            gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            kept = (label for axis, label in enumerate(first) if axis not in gone)
            return [next(kept) if i in numbers.offset_dims else TOKENS for i in range(rank)]
        case "link":  # A scan takes off a leading axis, and puts one on.
            return (0, *first)[len(first) + 1 - rank :]
        case "stack":
            inner = list(map(union, zip(*operands, strict=True)))
            return [*inner[: params["axis"]], 0, *inner[params["axis"] :]]
    gone = params.get("axes", [params.get("axis")])
    if len(first) > rank and len(left := [x for i, x in enumerate(first) if i not in gone]) == rank:
        return left
    alike = [pair for pair in zip(operands, shapes, strict=True) if len(pair[1]) == rank]
    return [union(own[i] for own, size in alike if size[i] > 1) for i in range(rank)]


def _spans(shape: Sequence[int]) -> list[tuple[int, int]]:
    """For each axis, the products of the lengths before it and up to it."""
    return list(itertools.pairwise(math.prod(shape[:i]) for i in range(len(shape) + 1)))
