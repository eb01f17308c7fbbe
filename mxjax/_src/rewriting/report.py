"""What became of each matmul of a model."""

import dataclasses

from mxjax._src.table import markdown
from mxjax._src.training.recipe import Recipe

_MATMULS = ("forward", "dgrad", "wgrad")


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `convert` did, or what `transform` does. It prints as a table.

    Attributes:
        converted: The recipe of each layer that got one, by path.
        skipped: The reason for each other matmul, or module that holds one.
        operands: From `transform`, what each matmul multiplies, such as `"activations x weights"`.
    """

    converted: dict[str, Recipe]
    skipped: dict[str, str]
    operands: dict[str, str] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        rows = [
            {"layer": path or "(model)"}
            | {"operands": self.operands.get(path), "skipped": self.skipped.get(path)}
            | {name: getattr(self.converted.get(path), name, None) for name in _MATMULS}
            for path in self.operands | self.converted | self.skipped
        ]
        names = ["layer", *["operands"] * bool(self.operands), *_MATMULS]
        return markdown(rows, {n: (n, "") for n in names + ["skipped"] * bool(self.skipped)})
