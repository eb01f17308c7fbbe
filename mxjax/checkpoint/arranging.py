"""The tensors of a converted model, and where each comes from."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mxjax._src.families import READERS
from mxjax._src.quantize.quantizer import Quantizer
from mxjax._src.training.patterns import matches
from mxjax.checkpoint.reading import Checkpoint
from mxjax.checkpoint.selecting import Selection
from mxjax.checkpoint.serving import Obstacle, refuse


class Item(NamedTuple):
    """A tensor of the result.

    Attributes:
        shape: Its own.
        axis: Along which it is quantised, unless that is `None`.
        source: The name of the source's tensor that holds it.
        cut: Takes it from that tensor, be that quantised or not.
    """

    shape: tuple[int, ...]
    axis: int | None
    source: str
    cut: Callable[[Any], Any] = lambda x: x


def arranged(
    model: Checkpoint,
    selection: Selection,
    kept: dict[str, str],
    quantizer: Quantizer,
    readers: tuple[str, ...] | None,
) -> dict[str, Item]:
    """The result's tensors, with experts as the readers take them. This may add to `kept`."""
    items = {
        name: Item(shape, None if name in kept else selection.inputs_axis(name), name)
        for name, shape in model.shapes.items()
    }
    if (family := selection.family) is None or readers == ():
        return items
    stacks = {n: s for n, x in items.items() if len(x.shape) == 3 and (s := family.stack(n))}
    how = family.experts_in_transformers
    for name, stack in stacks.items():
        if how == "gpt-oss" and name not in kept and quantizer.stored_format.name == "mxfp4":
            items[name] = _outputs_first(items[name], stack.inputs)
        elif stack.parts and (name not in kept or how == "apart"):
            items |= _unstacked(name, _outputs_first(items.pop(name), stack.inputs), stack.parts)
        elif name not in kept:
            repair = (
                "use mxfp4, or exclude 'experts'" if how else f"exclude {stack.name!r} and its like"
            )
            obstacle = Obstacle(READERS, f"has no {quantizer} layout for {name!r}", repair)
            refuse([obstacle], readers or READERS)
    if how == "gpt-oss" and stacks.keys() - kept.keys():
        for name in items.keys() - stacks.keys() - kept.keys():
            if not any(matches(pattern, name) for pattern in selection.include):
                kept[name] = "gpt-oss's layout quantises only the experts"
                items[name] = items[name]._replace(axis=None)
    return items


def _outputs_first(stack: Item, inputs: int) -> Item:
    """Stacked experts as `(experts, out, in)`."""
    if inputs == -1:
        return stack
    count, width, height = stack.shape
    return Item((count, height, width), stack.axis and -1, stack.source, lambda x: x.mT)


def _unstacked(name: str, stack: Item, parts: Sequence[str]) -> dict[str, Item]:
    """Each expert's matrices, under the names that they have in a list of modules."""
    count, height, width = stack.shape
    rows = height // len(parts)

    def matrix(expert: int, part: int, x: Any) -> Any:
        return stack.cut(x)[expert, part * rows : (part + 1) * rows]

    return {
        f"{name.rpartition('.')[0]}.{expert}.{part}.weight": Item(
            (rows, width), stack.axis, stack.source, functools.partial(matrix, expert, i)
        )
        for expert in range(count)
        for i, part in enumerate(parts)
    }
