"""What every instruction has: a name, its evidence, and checks of its operands."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from mxjax._src.formats import ELEMENTS, Element
from mxjax._src.quantize.torch_tensors import from_torch
from mxjax._src.units.dither import AMD_ELEMENTS, Target
from mxjax._src.units.model import Evidence


class Basis(NamedTuple):
    """How far an instruction's results can be trusted, and why."""

    evidence: Evidence
    source: str
    unknown: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Instruction:
    """A function of registers, under the ISA's name in lower case and without `v_`.

    Attributes:
        name: Such as `"cvt_scalef32_pk_fp4_f32"`.
        target: `"gfx950"` or `"gfx1250"`.
        basis: Its `evidence`, the `source` of that, and what is still `unknown`.

    Examples:
        >>> from mxjax import isa
        >>> isa.gfx950.cvt_scalef32_pk_fp4_f32
        <gfx950.cvt_scalef32_pk_fp4_f32 (silicon)>
    """

    name: str
    target: Target
    basis: Basis

    def __post_init__(self) -> None:
        evidence, source, unknown = self.basis
        summary = f"V_{self.name.upper()} on {self.target}."
        text = f"{summary}\n\nEvidence: {evidence}. {source} Unknown: {unknown}\n\n"
        vars(self).update(__name__=self.name, __doc__=text + (self.__call__.__doc__ or ""))  # type: ignore[operator]

    @property
    def evidence(self) -> Evidence:
        """`"silicon"`, `"published"` or `"inferred"`, as for a `mxjax.hardware.Model`."""
        return self.basis.evidence

    def __repr__(self) -> str:
        return f"<{self.target}.{self.name} ({self.evidence})>"


def selector(owner: object, name: str, value: Any, legal: Collection[int]) -> int:
    """An immediate operand, if it is one of the `legal` ones."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{owner}: {name} is an immediate. Make it a static argument of jit.")
    if not isinstance(value, int | np.integer | np.bool_) or int(value) not in legal:
        raise ValueError(f"{owner}: {name} must be one of {list(legal)}; got {value!r}.")
    return int(value)


def mode(owner: object, name: str, value: Any) -> int:
    """A mode bit, as 0 or 1."""
    return selector(owner, name, value, (0, 1))


def named(owner: object, what: str, value: str | int, table: dict[str, str]) -> str:
    """The entry of `table` meant by AMD's name, by ours, or by its position: the ISA's code."""
    for code, (theirs, ours) in enumerate(table.items()):
        if isinstance(value, str | int | np.integer) and value in (code, theirs, ours):
            return ours
    choices = ", ".join(f"{name!r} ({code})" for code, name in enumerate(table.values()))
    raise ValueError(f"{owner}: {what} must be one of {choices}; got {value!r}.")


def element_named(owner: object, what: str, value: str | int) -> Element:
    """An element format, by name or by ISA code."""
    return ELEMENTS[named(owner, what, value, AMD_ELEMENTS)]


def words(owner: object, name: str, x: ArrayLike, *tail: int) -> Array:
    """Registers as uint32, whose last axes must be `tail`. Python integers are accepted too."""
    given = x if isinstance(x, Array) else np.asarray(from_torch(x))
    if given.dtype in (np.int64, np.uint64) and isinstance(given, np.ndarray):
        given = given if (given >> 32).any() else given.astype(np.uint32)
    if given.dtype not in (np.uint32, np.int32):
        raise TypeError(
            f"{owner}: {name} must be uint32 registers; got {given.dtype}. Pack codes with a "
            "layout's to_registers, or reinterpret bits with .view('uint32')."
        )
    given = given if given.dtype == np.uint32 else given.view(np.uint32)
    return with_tail(owner, name, given if isinstance(given, Array) else jnp.asarray(given), tail)


def floats(owner: object, name: str, x: ArrayLike, dtype: DTypeLike, *tail: int) -> Array:
    """Floats of exactly this type, whose last axes must be `tail`. Python numbers are float32."""
    x = np.asarray(x, np.float32) if isinstance(x, int | float | list | tuple) else from_torch(x)
    x = jnp.asarray(x)
    if x.dtype != dtype:
        raise TypeError(
            f"{owner}: {name} must be {jnp.dtype(dtype)}; got {x.dtype}. Convert values with "
            ".astype, or reinterpret bits with .view."
        )
    return with_tail(owner, name, x, tail)


def with_tail(owner: object, name: str, x: Array, tail: tuple[int, ...]) -> Array:
    """`x`, if its last axes are `tail`."""
    if x.shape[x.ndim - len(tail) :] != tail:
        expected = ", ".join(["...", *map(str, tail)])
        raise ValueError(f"{owner}: {name} must have shape [{expected}]; got {x.shape}.")
    return x


def common_shape(owner: object, **leading: tuple[int, ...]) -> tuple[int, ...]:
    """The lanes or waves that the operands' leading axes broadcast to."""
    try:
        return jnp.broadcast_shapes(*leading.values())
    except ValueError:
        raise ValueError(f"{owner}: the leading axes must broadcast; got {leading}.") from None
