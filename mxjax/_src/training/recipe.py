"""What to quantise in the three matmuls of a linear layer."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, get_args

from mxjax._src.choices import check_choice
from mxjax._src.quantize import plugins
from mxjax._src.quantize.quantizer import Quantizer, QuantizerLike, as_quantizer
from mxjax._src.training.custom import OwnQuantizer, checked_transform
from mxjax._src.training.hadamard import Hadamard
from mxjax._src.units.devices import Arithmetic, Device, HardwareLike, as_arithmetic, route, spelled
from mxjax._src.units.model import Input

Source = Literal["original", "forward"]
Side = Quantizer | OwnQuantizer | None
SideLike = QuantizerLike | Callable[..., Any] | None


def as_side(side: SideLike) -> Side:
    """A quantiser in any of its spellings, as a `Matmul` holds it."""
    if side is None or isinstance(side, OwnQuantizer):
        return side
    if callable(side):
        return OwnQuantizer(plugins.checked_callable("A quantiser", side))
    return as_quantizer(side)


@dataclasses.dataclass(frozen=True, init=False)
class Matmul:
    """How one matmul quantises its operands, each along the axis that it contracts.

    Attributes:
        lhs: A `Quantizer`, a `Format` or a format's name; a function `(x, axis, key)` that gives an
            `MXArray` or floats; or `None`, which leaves the operand unquantised.
        rhs: Likewise.
        hardware: How products are added, as in `scaled_matmul`. On a device, an operand that is
            not quantised must be bfloat16 or float16, and the other is decoded to its type.
        transform: A `Hadamard` for both operands, along that axis, before they are quantised. Any
            hashable object with its `__call__`, `inverse` and `stochastic` will do.

    Raises:
        TypeError: If a quantiser or the transform is none of these.
        ValueError: If a name is not known, or the device cannot multiply these formats.

    Examples:
        >>> import mxjax as mx
        >>> print(mx.Matmul("mxfp8", "mxfp4", transform=mx.Hadamard(32)))
        mxfp8_e4m3 x mxfp4, H32
    """

    lhs: Side
    rhs: Side
    hardware: Arithmetic
    transform: Any

    def __init__(
        self,
        lhs: SideLike = None,
        rhs: SideLike = None,
        hardware: HardwareLike = None,
        transform: Any = None,
    ) -> None:
        transform = None if transform is None else checked_transform(transform)
        vars(self).update(
            lhs=as_side(lhs),
            rhs=as_side(rhs),
            hardware=as_arithmetic(hardware),
            transform=transform,
        )
        # The types and blocks of the others are known only once they are used.
        formats = [x.format for x in (self.lhs, self.rhs) if isinstance(x, Quantizer)]
        known = len(formats) == 2 and all(format == format.mT for format in formats)
        if known and isinstance(self.hardware, Device):
            route(self.hardware, *map(Input.of, formats))

    @property
    def stochastic(self) -> bool:
        """Whether the matmul needs a random key."""
        return any(part and part.stochastic for part in (self.lhs, self.rhs, self.transform))

    def __repr__(self) -> str:
        parts = [repr(self.lhs), repr(self.rhs)]
        parts += [f"hardware={spelled(self.hardware)}"] * (self.hardware is not None)
        parts += [f"transform={self.transform!r}"] * (self.transform is not None)
        return f"Matmul({', '.join(parts)})"

    def __str__(self) -> str:
        text = " x ".join(str(operand or "float") for operand in (self.lhs, self.rhs))
        if type(self.transform) is Hadamard:
            text += f", {'random ' * self.transform.stochastic}H{self.transform.size}"
        elif self.transform is not None:
            text += f", {plugins.label(self.transform)}"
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

    Raises:
        TypeError: If one of the three is not a `Matmul`.
        ValueError: If `backward_from` is not known, or `hardware` cannot run the matmuls.

    Examples:
        >>> import mxjax as mx
        >>> recipe = mx.Recipe(mx.Matmul("mxfp8", "mxfp4"), dgrad=mx.Matmul("mxfp8_e5m2", "mxfp4"))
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
            raise ValueError(
                "hardware cannot apply to a recipe that quantises nothing. For a 16-bit baseline, "
                "use recipes.ocp('bfloat16', hardware=...)."
            )

    @property
    def stochastic(self) -> bool:
        """Whether the recipe needs a random key."""
        return any(matmul.stochastic for matmul in (self.forward, self.dgrad, self.wgrad))

    def per_token(self) -> Recipe:
        """Returns this recipe with no forward scale shared between tokens, for a causal model.

        Only tensor scales and tiles on the activations are shared, so MX recipes stay as they are.
        """
        forward = dataclasses.replace(self.forward, lhs=per_vector(self.forward.lhs, -1))
        return dataclasses.replace(self, forward=forward)


def per_vector(quantizer: Side, axis: int) -> Side:
    """`quantizer`, changed so that no two vectors along `axis` share a scale."""
    if not isinstance(quantizer, Quantizer):
        return quantizer and dataclasses.replace(quantizer, per_vector=True)
    format = quantizer.format.along(axis)
    return dataclasses.replace(quantizer, format=format, per_row=quantizer.measures_tensor)


def checked_recipe(recipe: Recipe) -> Recipe:
    """`recipe`, if it is one."""
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"recipe must be a Recipe, such as mxjax.recipes.mxfp8() or "
            f"mxjax.recipes.ocp('mxfp4'); got {recipe!r}."
        )
    return recipe
