"""Builds a chip's conversions from their names, which spell out all that they do."""

import dataclasses

import jax.numpy as jnp

from mxjax._src.formats import ELEMENTS
from mxjax._src.units.dither import AMD_ELEMENTS, Target
from mxjax.isa.instruction import Basis
from mxjax.isa.narrow import Conversion

FLOATS = {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16}
COUNTS = {"pk": 2, "pk8": 8, "pk16": 16, "2xpk16": 32, "pk32": 32}


@dataclasses.dataclass(frozen=True)
class Family[C: Conversion]:
    """Conversions that share a signature and their evidence."""

    kind: type[C]
    target: Target
    basis: Basis

    def __call__(self, name: str) -> C:
        """The member of this name, such as `cvt_scalef32_pk_fp4_f32`."""
        parts = name.split("_")
        [element] = (ELEMENTS[AMD_ELEMENTS[part]] for part in parts if part in AMD_ELEMENTS)
        [dtype] = (jnp.dtype(FLOATS[part]) for part in parts if part in FLOATS)
        count = next((COUNTS[part] for part in parts if part in COUNTS), 1)
        return self.kind(name, self.target, self.basis, element, dtype, count)
