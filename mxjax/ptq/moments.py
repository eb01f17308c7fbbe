"""What calibration needs to know of a layer's inputs."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax._src.formats import codes
from mxjax._src.formats.floats import INF, MAGNITUDE, from_bits
from mxjax._src.xla.fusion import transposed
from mxjax._src.xla.primitive import CPU_OPTIONS

STRIP = 512  # A Hessian is symmetric, so it is computed in strips of about this many rows.
ROWS = 256  # Where the number of tokens varies, they are summed this many at a time.

outermost_jit = functools.partial(jax.jit, compiler_options=CPU_OPTIONS)


class Moments(NamedTuple):
    """Sums over the tokens `X` that a layer gets in the model as quantised so far.

    Attributes:
        strips: Of `X^T X`, each from the diagonal on.
        cross: `X^T Y`, where `Y` holds the inputs that it should have got, or the outputs that it
            should give. `None` without the correction.
        tokens: How many were summed.
        dropped: How many were left out, because they were not finite.
    """

    strips: tuple[Array, ...]
    cross: Array | None
    tokens: Array
    dropped: Array

    @classmethod
    def zeros(cls, inputs: int, wanted: int | None = None) -> Moments:
        """The sums over no token, if `Y` has `wanted` columns."""
        edges = np.linspace(0, inputs, -(-inputs // STRIP) + 1, dtype=int)
        strips = (np.zeros((b - a, inputs - a), np.float32) for a, b in itertools.pairwise(edges))
        cross = None if wanted is None else np.zeros((inputs, wanted), np.float32)
        return jax.device_put(cls(tuple(strips), cross, np.int32(0), np.int32(0)))  # type: ignore[arg-type]

    @property
    def hessian(self) -> Array:
        """`X^T X`."""
        inputs = self.strips[0].shape[1]
        upper = jnp.concatenate(
            [jnp.pad(s, ((0, 0), (inputs - s.shape[1], 0))) for s in self.strips]
        )
        return jnp.triu(upper) + jnp.triu(upper, 1).T


@functools.partial(outermost_jit, donate_argnums=0)
def accumulate(total: Moments, x: Array, y: Array | None = None) -> Moments:
    """Adds tokens `[..., inputs]`. Rows of zeros are padding. The `total` is used up.

    The products are of bfloat16, whose rounding averages out far below the damping.
    """
    # A CPU is slow on bfloat16 outside a matmul, so all else is done on the patterns.
    rows = [v.reshape(-1, v.shape[-1]) for v in (x, y) if v is not None]
    patterns = [v.astype(jnp.bfloat16).view(jnp.uint16) for v in rows]
    largest = [(v & 0x7FFF).max(1, initial=0) for v in patterns]
    sound = functools.reduce(jnp.maximum, largest) < 0x7F80
    patterns = [jnp.where(sound[:, None], v, 0) for v in patterns]
    columns = transposed(patterns[0])  # XLA's fast CPU kernels read the left operand by rows only.

    def dot(a: Array, b: Array) -> Array:
        return jnp.dot(a.view(jnp.bfloat16), b.view(jnp.bfloat16), preferred_element_type="float32")

    strips = []
    for strip in total.strips:
        start = len(columns) - strip.shape[1]
        strips.append(strip + dot(columns[start : start + len(strip)], patterns[0][:, start:]))
    cross = None if total.cross is None else total.cross + dot(columns, patterns[1])
    tokens, dropped = (v.sum(dtype=jnp.int32) for v in (sound & (largest[0] > 0), ~sound))
    return Moments(tuple(strips), cross, total.tokens + tokens, total.dropped + dropped)


def accumulate_rows(total: Moments, *matrices: np.ndarray) -> Moments:
    """`accumulate`, compiled once for any number of rows."""
    padded = [np.pad(x, ((0, -len(x) % ROWS), (0, 0))) for x in matrices]
    for start in range(0, len(padded[0]), ROWS):
        total = accumulate(total, *(x[start : start + ROWS] for x in padded))
    return total


@jax.jit
def largest_finite(x: Any) -> Array:
    """The largest finite magnitude, as float32."""
    magnitudes = codes.widen(x) & MAGNITUDE
    return from_bits(jnp.where(magnitudes < INF, magnitudes, 0).max(initial=0))
