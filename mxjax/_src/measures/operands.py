"""What quantising does to the operands of matmuls, summed where they are computed."""

import collections
import dataclasses
import math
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
from mxjax._src.xla.fusion import materialize
from mxjax._src.xla.primitive import Primitive

OPERANDS = {
    "forward": ("inputs", "weights"),
    "dgrad": ("gradient", "weights"),
    "wgrad": ("inputs", "gradient"),
}


Key = tuple[str, tuple[int, ...], str, str]  # A path, a place in a stack, a matmul and an operand.


def sums(x: Array, used: Operand, count: Any, sample: int | None = None) -> Array:
    """For `count` floats and any padding, and what a matmul makes of them, what `Meter` pools.

    That is how many values were measured, their norm and that of their errors, and how many of
    them are clipped and flushed. Of more than `sample` values, some vectors are taken.
    """
    return _sums_p(*lax.stop_gradient((x, used)), jnp.float32(count), sample=sample)[0]


def _sums(x: Array, used: Operand, count: Array, sample: int | None) -> Array:
    size = x.size
    if sample is not None and size > sample:
        x, used = _sampled(x, used, sample / size)
    if used.quantizer is None:
        decoded, clipped = used.values(), jnp.full(x.shape, jnp.nan)
    else:
        scaled, decoded = used.scaled()
        clipped = clips(scaled, used.quantizer.format)
    decoded, clipped = materialize((decoded, clipped))  # In a reduction they would be scalar code.
    exact = x.astype(jnp.float64)  # No square of a small gradient is flushed.
    terms = exact**2, (decoded - exact) ** 2, clipped, (decoded == 0) & (x != 0)
    signal, noise, *counts = lax.reduce(  # One pass, where four sums would each store their terms.
        tuple(term.astype(jnp.float64) for term in terms),
        (np.float64(0),) * len(terms),
        lambda first, second: tuple(map(jnp.add, first, second, strict=True)),
        range(x.ndim),
    )
    measured = count * np.float64(x.size / max(size, 1))
    return jnp.stack([measured, jnp.sqrt(signal), jnp.sqrt(noise), *counts]).astype(jnp.float32)


def _sampled(x: Array, used: Operand, share: float) -> tuple[Array, Operand]:
    """Whole vectors along the contracted axis, and whole tiles, under the scales that they had."""
    free, quantizer = -3 - used.axis, used.quantizer
    height = 1
    if quantizer is not None and quantizer.format.tiled:
        height = quantizer.format.along(free).block_size or 1
    if not (count := x.shape[free] // height):
        return x, used
    # Multiples of the golden ratio are spread evenly, and keep step with no sequence or head.
    spread = np.arange(1, math.ceil(count * share) + 1) * (5**0.5 - 1) / 2 % 1
    chosen = (np.unique((spread * count).astype(int))[:, None] * height + np.arange(height)).ravel()

    def take(array: Array) -> Array:
        varies = array.ndim == x.ndim and array.shape[free] > 1
        return jnp.take(array, chosen, free, mode="clip") if varies else array

    if quantizer is None:
        return take(x), Operand(take(used.values()))
    scale = used.tensor_scale if quantizer.per_row else used.multiplier()
    part = materialize(take(x))
    return part, dataclasses.replace(
        used, x=part, tensor_scale=None if scale is None else take(scale)
    )


_sums_p = Primitive("mx_sums", _sums, once=True)


class Meter(Observer):
    """Pools the errors of every quantised operand that it sees, up to `sample` values each."""

    def __init__(self, sample: int | None = None) -> None:
        if sample is not None and (not isinstance(sample, int) or sample < 1):
            raise ValueError(f"sample must be a number of values, or None for all; got {sample!r}.")
        self._sample = sample
        self._lock, self._paths = threading.Lock(), dict[str, int]()
        self._errors: dict[Key, QuantizationError] = collections.defaultdict(QuantizationError)

    def measure(self, path: str, product: Product) -> Any:
        self._paths.setdefault(path, len(self._paths))
        quantizers, found = (product.config.lhs, product.config.rhs), {}
        for side, name in enumerate(OPERANDS[product.name]):
            x = product.given[side]
            count: Any = math.prod(x.shape)
            if product.groups is not None and name != "weights":  # Its padding does not count.
                count = product.groups.sizes.sum().astype(jnp.float32) * x.shape[-1]
            if quantizers[side] is not None and not isinstance(x, MXArray):
                found[name] = sums(x, product.used[side], count, self._sample)
        return found or None

    def receive(self, path: str, index: tuple[int, ...], seen: dict[str, Any]) -> None:
        with self._lock:
            for matmul, operands in seen.items():
                for name, figures in operands.items():
                    count, size, error, clipped, flushed = np.asarray(figures).tolist()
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
