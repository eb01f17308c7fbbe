"""What `hardware=` names: a model alone, or a kernel that is built around one."""

import dataclasses
import itertools
import math
from typing import Literal, NamedTuple

from mxjax._src.choices import check_choice
from mxjax._src.formats import Format
from mxjax._src.units.accumulate import plan
from mxjax._src.units.builtin import MODELS
from mxjax._src.units.model import Evidence, Input, Model, find_unit, refusal, seen_by_unit

LARGEST_COUNT = 1 << 20


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Kernel:
    """A matrix unit under a kernel that splits K, or that promotes partial sums to float32.

    K is cut into tiles of `promote_every` products, or else of one step of the unit. Each slice
    sums `ceil(tiles / split_k)` consecutive tiles: the first from `c`, the others from zero. These
    sums are added in float32, in rising order. With neither option, this is the model itself.

    Attributes:
        model: A `Model` or its name.
        promote_every: How many products the unit adds before their sum joins a float32 one, and its
            accumulator starts again from zero. Block scales that the unit cannot take, such as
            float32 ones, multiply that sum in the same fused multiply-add.
        split_k: How many slices K is cut into.

    Raises:
        ValueError: If there is no such model, or a count is not a positive whole number.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> a = mx.quantize(jnp.ones((1, 65536)), mx.Format("e4m3", None))
        >>> for hardware in ("hopper", mx.hardware.Kernel("hopper", promote_every=128)):
        ...     print(mx.scaled_matmul(a, a.mT, hardware=hardware).item())
        16384.0
        65536.0
    """

    model: Model
    promote_every: int | None
    split_k: int

    def __init__(
        self, model: Model | str, *, promote_every: int | None = None, split_k: int = 1
    ) -> None:
        vars(self).update(
            model=as_model(model, "Kernel"),
            promote_every=None if promote_every is None else _count("promote_every", promote_every),
            split_k=_count("split_k", split_k),
        )

    @property
    def name(self) -> str:
        """What tables call it."""
        options = self._options()
        return f"{self.model.name}[{', '.join(options)}]" if options else self.model.name

    @property
    def evidence(self) -> Evidence:
        """That of the model. The rest is IEEE arithmetic, in the order described above."""
        return self.model.evidence

    def can_multiply(self, a: Format, b: Format) -> bool:
        """Returns whether it multiplies these formats."""
        try:
            route(self, Input.of(a), Input.of(b))
        except ValueError:
            return False
        return True

    def _options(self) -> list[str]:
        defaults = {"promote_every": None, "split_k": 1}
        return [f"{k}={getattr(self, k)}" for k, v in defaults.items() if getattr(self, k) != v]

    def __str__(self) -> str:
        return f"{self.name} ({self.evidence})"

    def __repr__(self) -> str:
        return f"Kernel({', '.join([spelled(self.model), *self._options()])})"


def spelled(hardware: object) -> str:
    """Its `repr`, but only the name of a built-in model."""
    return repr(next((name for name, model in MODELS.items() if model == hardware), hardware))


def _count(name: str, value: int) -> int:
    whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not (whole and 1 <= value <= LARGEST_COUNT):
        raise ValueError(f"{name} must be a whole number from 1 to {LARGEST_COUNT}; got {value!r}.")
    return int(value)


Device = Model | Kernel
Arithmetic = Device | Literal["ideal", "native"] | None
ON_BACKEND = (None, "native")  # Whose sums are not modelled.
HardwareLike = Device | str | None


def as_arithmetic(hardware: HardwareLike) -> Arithmetic:
    """Looks up what a `hardware=` argument names."""
    if hardware is None or isinstance(hardware, Device):
        return hardware
    check_choice("hardware", hardware, ["ideal", "native", *MODELS])
    return MODELS.get(hardware, "native" if hardware == "native" else "ideal")


def as_device(hardware: HardwareLike, user: str) -> Device:
    """`as_arithmetic`, for a function that needs a device."""
    if not isinstance(device := as_arithmetic(hardware), Device):
        raise ValueError(f"{user} needs a device, such as 'gfx950'; got {hardware!r}.")
    return device


def as_model(hardware: HardwareLike, user: str) -> Model:
    """`as_device`, for a function that needs the unit alone."""
    if isinstance(device := as_device(hardware, user), Kernel):
        raise ValueError(f"{user} takes a model, not {device!r}. Pass its .model instead.")
    return device


def resumes(hardware: Arithmetic, k: int) -> bool:
    """Whether a sum that stops after `k` products, in whole steps, can go on from its result."""
    if isinstance(hardware, Kernel):
        return hardware.split_k == 1 and k % (hardware.promote_every or 1) == 0
    return hardware != "ideal"


class Route(NamedTuple):
    """How a device multiplies two formats.

    Attributes:
        unit: The model's path for them.
        inputs: What that sees of each operand.
        late: Whether each operand's block scales are applied at promotion, and not by the unit.
    """

    unit: Model
    inputs: tuple[Input, Input]
    late: tuple[bool, bool]
    promote_every: int | None
    split_k: int

    @property
    def mirrored(self) -> Route:
        """For the same operands in the other order."""
        return self._replace(inputs=self.inputs[::-1], late=self.late[::-1])


def route(device: Device, a: Input, b: Input) -> Route:
    """The way in which a device multiplies these inputs. Raises if there is none that works."""
    kernel = device if isinstance(device, Kernel) else Kernel(device)
    model, every, (a, b) = kernel.model, kernel.promote_every, seen_by_unit(a, b)
    for late in itertools.product((False, True), repeat=2):
        left, right = (Input(x.element) if own else x for x, own in zip((a, b), late, strict=True))
        if unit := find_unit(model, left, right):
            break
    else:
        raise ValueError(refusal(model, a, b))
    blocks = [x.block for x, own in zip((a, b), late, strict=True) if own and x.block]
    if any(not every or block % every for block in blocks):
        raise ValueError(
            f"{refusal(model, a, b)} A kernel can apply other block scales as it promotes, if "
            f"promote_every divides each block: use Kernel({model.name!r}, "
            f"promote_every={math.gcd(*blocks)})."
        )
    if every and every % unit.products_per_step:
        raise ValueError(
            f"{model} adds {a} times {b} in steps of {unit.products_per_step} products, so "
            f"promote_every must be a multiple of that; got {every}."
        )
    plan(unit, left, right)
    return Route(unit, (left, right), (late[0], late[1]), every, kernel.split_k)
