"""What to quantise in the three matmuls of a linear layer."""

import dataclasses
from typing import Literal, get_args

from mxjax._src.choices import check_choice
from mxjax._src.quantize.quantizer import Quantizer, QuantizerLike, as_quantizer
from mxjax._src.training.hadamard import Hadamard
from mxjax._src.units.accumulate import checked_path
from mxjax._src.units.devices import Arithmetic, HardwareLike, as_arithmetic
from mxjax._src.units.model import Model

Source = Literal["original", "forward"]


@dataclasses.dataclass(frozen=True, init=False)
class Matmul:
    """How one matmul quantises its operands, each along the axis that it contracts.

    Attributes:
        lhs: A `Quantizer`, a `Format` or a format's name; `None` leaves the operand unquantised.
        rhs: Likewise.
        hardware: How products are added, as in `scaled_matmul`. It needs both operands quantised.
        transform: A `Hadamard` for both operands, along that axis, before they are quantised.
    """

    lhs: Quantizer | None
    rhs: Quantizer | None
    hardware: Arithmetic
    transform: Hadamard | None

    def __init__(
        self,
        lhs: QuantizerLike | None = None,
        rhs: QuantizerLike | None = None,
        hardware: HardwareLike = None,
        transform: Hadamard | None = None,
    ) -> None:
        if not isinstance(transform, Hadamard | None):
            raise TypeError(f"transform must be such as Hadamard(32), or None; got {transform!r}.")
        object.__setattr__(self, "transform", transform)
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

    @property
    def stochastic(self) -> bool:
        """Whether the matmul needs a random key."""
        return any(part and part.stochastic for part in (self.lhs, self.rhs, self.transform))

    def __str__(self) -> str:
        text = " x ".join(str(operand or "float") for operand in (self.lhs, self.rhs))
        if self.transform is not None:
            text += f", {'random ' * self.transform.stochastic}H{self.transform.size}"
        return text if self.hardware is None else f"{text} on {self.hardware}"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The three matmuls of `y = x @ w`, whose output has the gradient `dy`.

    Attributes:
        forward: `x @ w`, blocked along the input features.
        dgrad: `dy @ w.T`, blocked along the output features.
        wgrad: `x.T @ dy`, blocked along the tokens, with all of their axes flattened into one.
        backward_from: Whether the backward matmuls start from the `"original"` `x` and `w`, or
            from their values as quantised for the `"forward"` one. Either way they work in the
            basis of the forward transform, if there is one, which is then undone on their results.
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
            if hardware is not None and (matmul.lhs or matmul.rhs):
                matmul = Matmul(matmul.lhs, matmul.rhs, hardware, matmul.transform)
                object.__setattr__(self, name, matmul)
        if hardware is not None and self.forward == self.dgrad == self.wgrad == Matmul():
            raise ValueError("hardware cannot apply to a recipe that quantises nothing.")

    @property
    def stochastic(self) -> bool:
        """Whether the recipe needs a random key."""
        return any(matmul.stochastic for matmul in (self.forward, self.dgrad, self.wgrad))

    def per_token(self) -> "Recipe":
        """This recipe with no forward scale shared between tokens, as a causal model needs.

        Only tensor scales and tiles on the activations are shared, so MX recipes stay as they are.
        """
        forward = dataclasses.replace(self.forward, lhs=per_vector(self.forward.lhs))
        return dataclasses.replace(self, forward=forward)


def per_vector(quantizer: Quantizer | None) -> Quantizer | None:
    """`quantizer`, changed so that no two vectors along the blocked axis share a scale."""
    if quantizer is None:
        return None
    format = dataclasses.replace(quantizer.format, block=quantizer.format.block_size)
    per_row = format.tensor_scale and quantizer.scale_rule != "unit"
    return dataclasses.replace(quantizer, format=format, per_row=per_row)


def checked_recipe(recipe: Recipe) -> Recipe:
    """`recipe`, if it is one."""
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"recipe must be a Recipe, such as mxjax.recipes.mxfp8() or "
            f"mxjax.recipes.ocp('mxfp4'); got {recipe!r}."
        )
    return recipe
