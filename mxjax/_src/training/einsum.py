"""`einsum` as a chain of `dot_general`s that keeps the operands in the order given."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from opt_einsum.parser import parse_einsum_input

from mxjax._src.quantize.array import MXArray
from mxjax._src.quantize.torch_tensors import from_torch
from mxjax._src.training.dot import Dot, dot_general
from mxjax._src.training.recipe import Recipe
from mxjax._src.xla.keys import fold_in


def einsum(
    subscripts: str,
    *operands: ArrayLike | MXArray,
    recipe: Recipe,
    key: Array | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.numpy.einsum`, with the product and its gradients computed by `recipe`.

    The first operand is the activations and the second the weights. Any further ones are weights
    too, applied from left to right. Several contracted axes are flattened in the weights' order.
    The other arguments are those of `dot_general`.

    Returns:
        The array that the subscripts name.

    Raises:
        TypeError: As `dot_general` does.
        ValueError: Likewise; or if there is only one operand, or one does not fit its subscripts.

    Examples:
        >>> import jax.numpy as jnp, mxjax as mx
        >>> x, w = jnp.full((1, 1, 32), 2.4), jnp.ones((32, 2))
        >>> print(mx.einsum("btd,df->btf", x, w, recipe=mx.recipes.ocp("mxfp4")))
        [[[64. 64.]]]
    """
    steps = itertools.count()

    def dot(*args: Any, **kwargs: Any) -> Array:
        step = next(steps)
        own = key if key is None or not step else fold_in(key, step)
        return dot_general(*args, **kwargs, recipe=recipe, key=own)

    options = {"preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    return einsum_through(dot, subscripts, *operands, precision=precision, **options)


def einsum_through(
    dot: Dot, subscripts: str, *operands: Any, out_sharding: Any = None, **options: Any
) -> Array:
    """`einsum`, with `dot` for each matmul."""
    if not isinstance(subscripts, str) or len(operands) < 2:
        raise ValueError(
            "einsum takes a string and two operands or more, such as einsum('td,df->tf', x, w). "
            "With one operand there is no matmul to quantise: use jax.numpy.einsum."
        )
    operands = tuple(
        x if hasattr(x, "shape") else jnp.asarray(x) for x in map(from_torch, operands)
    )
    inputs, output, _ = parse_einsum_input((subscripts, *operands))
    x, names = operands[0], inputs.split(",")
    for i, (name, operand) in enumerate(zip(names, operands, strict=True)):
        if len(name) != operand.ndim:
            raise ValueError(f"Operand {i} of {subscripts!r} needs {len(name)} axes. Reshape it.")
    left = names[0]
    for i, w in enumerate(operands[1:], 1):
        kept = output + "".join(names[i + 1 :])
        x, left = _simplified(x, left, dict(zip(names[i], w.shape, strict=True)), kept)
        w, right = _simplified(w, names[i], dict(zip(left, x.shape, strict=True)), kept)
        shared = shared_names(left, right, kept)
        dimensions = [[tuple(map(n.index, group)) for n in (left, right)] for group in shared]
        x = dot(x, w, dimensions, **options)
        left = shared[1] + "".join(n for n in left + right if n not in "".join(shared))
    y = x.transpose([left.index(n) for n in output])
    return y if out_sharding is None else jax.reshard(y, out_sharding)


def shared_names(left: str, right: str, kept: str) -> tuple[str, str]:
    """The contracted axes and the batch axes of a product, in the right operand's order."""
    shared = [n for n in right if n in left]
    return "".join(n for n in shared if n not in kept), "".join(n for n in shared if n in kept)


def _simplified(x: Any, names: str, other: dict[str, int], kept: str) -> tuple[Any, str]:
    """`x` without repeated axes, axes that only it sums over, and axes that only broadcast."""
    wanted = "".join(
        n
        for n, size in dict(zip(names, x.shape, strict=True)).items()
        if (n in kept or n in other) and not (size == 1 and other.get(n, 1) != 1)
    )
    return (x if wanted == names else jnp.einsum(f"{names}->{wanted}", x)), wanted
