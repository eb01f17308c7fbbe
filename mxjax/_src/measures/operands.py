"""What quantising does to the operands of matmuls, summed where they are computed."""

import collections
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxjax._src.matmul.operand import Operand
from mxjax._src.measures.tensors import QuantizationError, clips
from mxjax._src.quantize.array import MXArray
from mxjax._src.training.observer import Observer, Product
from mxjax._src.xla.primitive import Primitive

OPERANDS = {
    "forward": ("inputs", "weights"),
    "dgrad": ("gradient", "weights"),
    "wgrad": ("inputs", "gradient"),
}


Key = tuple[str, tuple[int, ...], str, str]  # A path, a place in a stack, a matmul and an operand.


def sums(x: Array, used: Operand, count: Any = None) -> Array:
    """For floats and what a matmul makes of them: their number, and what `Meter` pools."""
    count = jnp.asarray(x.size if count is None else count).astype(jnp.float32)
    return jnp.append(count, _sums_p(lax.stop_gradient(x), lax.stop_gradient(used))[0])


def _sums(x: Array, used: Operand) -> Array:
    """The norms of the values and of their errors, and how many are clipped and flushed."""
    if used.quantizer is None:
        decoded, clipped = used.values(), jnp.float64(jnp.nan)
    else:
        scaled, decoded = used.scaled()
        clipped = clips(scaled, used.quantizer.format).sum()
    exact = x.astype(jnp.float64)  # No square of a small gradient is flushed.
    norms = (jnp.sqrt(jnp.square(t).sum()) for t in (exact, decoded - exact))
    return jnp.stack([*norms, clipped, ((decoded == 0) & (x != 0)).sum()], dtype=jnp.float32)


_sums_p = Primitive("mx_sums", _sums)


class Meter(Observer):
    """Pools the errors of every quantised operand that it sees."""

    def __init__(self) -> None:
        self._lock, self._paths = threading.Lock(), dict[str, int]()
        self._errors: dict[Key, QuantizationError] = collections.defaultdict(QuantizationError)

    def measure(self, path: str, product: Product) -> Any:
        self._paths.setdefault(path, len(self._paths))
        quantizers, found = (product.config.lhs, product.config.rhs), {}
        for side, name in enumerate(OPERANDS[product.name]):
            x, count = product.given[side], None
            if product.groups is not None and name != "weights":  # Its padding does not count.
                count = product.groups.sizes.sum().astype(jnp.float32) * x.shape[-1]
            if quantizers[side] is not None and not isinstance(x, MXArray):
                found[name] = sums(x, product.used[side], count)
        return found or None

    def receive(self, path: str, index: tuple[int, ...], seen: dict[str, Any]) -> None:
        with self._lock:
            for matmul, operands in seen.items():
                for name, figures in operands.items():
                    count, size, error, clipped, flushed = np.asarray(figures, float).tolist()
                    new = QuantizationError(count, 0, size**2, error**2, clipped, flushed)
                    self._errors[path, index, matmul, name] += new

    def clear(self) -> None:
        """Forgets what has been measured."""
        jax.effects_barrier()
        self._errors.clear()

    def errors(self) -> dict[Key, QuantizationError]:
        """All that has been measured, in the order in which the layers were traced."""
        jax.effects_barrier()

        def order(key: Key) -> tuple[Any, ...]:
            path, index, matmul, name = key
            names = (*OPERANDS[matmul], name)
            return self._paths[path], index, list(OPERANDS).index(matmul), names.index(name)

        return {key: self._errors[key] for key in sorted(self._errors, key=order)}
