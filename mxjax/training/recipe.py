"""What to quantise in the three matmuls of a linear layer."""

import dataclasses
from typing import Literal, get_args

from mxjax._choices import check_choice
from mxjax._hardware.accumulate import checked_path
from mxjax._hardware.devices import Arithmetic, HardwareLike, as_arithmetic
from mxjax._hardware.model import Model
from mxjax.ops.quantizer import Quantizer, QuantizerLike, as_quantizer

Source = Literal["original", "forward"]


@dataclasses.dataclass(frozen=True, init=False)
class Matmul:
    """How one matmul quantises its operands, each along the axis that it contracts.

    Attributes:
        lhs: A `Quantizer`, a `Format` or a format's name; `None` leaves the operand unquantised.
        rhs: Likewise.
        hardware: How products are added, as in `scaled_matmul`. It needs both operands quantised.
    """

    lhs: Quantizer | None
    rhs: Quantizer | None
    hardware: Arithmetic

    def __init__(
        self,
        lhs: QuantizerLike | None = None,
        rhs: QuantizerLike | None = None,
        hardware: HardwareLike = None,
    ) -> None:
        object.__setattr__(self, "lhs", None if lhs is None else as_quantizer(lhs))
        object.__setattr__(self, "rhs", None if rhs is None else as_quantizer(rhs))
        object.__setattr__(self, "hardware", as_arithmetic(hardware))
        if self.hardware is None:
            return
        if self.lhs is None or self.rhs is None:
            raise ValueError(
                f"hardware='{self.hardware}' multiplies quantised operands only. Give both "
                "operands a format, or leave hardware out."
            )
        if isinstance(self.hardware, Model):
            checked_path(self.hardware, self.lhs.format, self.rhs.format)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The three matmuls of `y = x @ w`, whose output has the gradient `dy`.

    Attributes:
        forward: `x @ w`, blocked along the input features.
        dgrad: `dy @ w.T`, blocked along the output features.
        wgrad: `x.T @ dy`, blocked along the tokens, with all of their axes flattened into one.
        backward_from: Whether the backward matmuls start from the `"original"` `x` and `w`, or
            from their values as quantised for the `"forward"` one.
        hardware: A shorthand that sets the hardware of each matmul that quantises anything.

    Examples:
        >>> recipe = Recipe(forward=Matmul("mxfp8", "mxfp4"), dgrad=Matmul("mxfp8_e5m2", "mxfp4"))
        >>> recipe.forward.rhs, recipe.wgrad.lhs
        (Quantizer('mxfp4'), None)
    """

    forward: Matmul = Matmul()
    dgrad: Matmul = Matmul()
    wgrad: Matmul = Matmul()
    backward_from: Source = "original"
    hardware: dataclasses.InitVar[HardwareLike] = None

    def __post_init__(self, hardware: HardwareLike) -> None:
        check_choice("backward_from", self.backward_from, get_args(Source))
        for name in ("forward", "dgrad", "wgrad"):
            if not isinstance(matmul := getattr(self, name), Matmul):
                raise TypeError(f"{name} must be a Matmul(lhs, rhs); got {matmul!r}.")
            if hardware is not None and matmul != Matmul():
                object.__setattr__(self, name, Matmul(matmul.lhs, matmul.rhs, hardware))
        if hardware is not None and self.forward == self.dgrad == self.wgrad == Matmul():
            raise ValueError("hardware cannot apply to a recipe that quantises nothing.")

    @property
    def stochastic(self) -> bool:
        """Whether the recipe needs a random key."""
        matmuls = (self.forward, self.dgrad, self.wgrad)
        return any(q and q.rounding == "stochastic" for m in matmuls for q in (m.lhs, m.rhs))


def checked_recipe(recipe: Recipe) -> Recipe:
    """`recipe`, if it is one."""
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"recipe must be a Recipe, such as mxjax.recipes.mxfp8() or "
            f"mxjax.recipes.ocp('mxfp4'); got {recipe!r}."
        )
    return recipe
