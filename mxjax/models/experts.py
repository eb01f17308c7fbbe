"""A mixture of experts: tokens are sorted by expert, and each run of rows gets its own matrix."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from mxjax._src.matmul.operand import Operand
from mxjax._src.quantize.array import MXArray
from mxjax._src.rewriting.program import REWRITING
from mxjax._src.training.observer import Watch
from mxjax._src.training.ragged import ragged
from mxjax._src.training.recipe import Recipe
from mxjax.nnx.hooks import Hook, hook_of
from mxjax.nnx.streams import draw


class Routing(NamedTuple):
    """Where the rows that experts multiply come from. They are sorted by expert.

    Attributes:
        sizes: How many rows each expert has.
        tokens: For each row, its token's index among those of the whole batch.
        weights: For each row, its share in that token's result.
    """

    sizes: Array
    tokens: Array
    weights: Array

    @classmethod
    def of(cls, logits: Array, chosen: int, renormalise: bool) -> Routing:
        """Each token goes to the `chosen` experts with the largest `logits`."""
        count = logits.shape[-1]
        weights, experts = lax.top_k(jax.nn.softmax(logits.astype(jnp.float32)), chosen)
        weights = weights / weights.sum(-1, keepdims=True) if renormalise else weights
        order = jnp.argsort(experts.ravel())
        sizes = jnp.bincount(experts.ravel(), length=count)
        return cls(sizes, order // chosen, weights.ravel()[order].astype(logits.dtype))

    def rows(self, x: Array) -> Array:
        """The experts' inputs, from `[batch, length, width]`."""
        return x.reshape(-1, x.shape[-1])[self.tokens]

    def combined(self, rows: Array, shape: tuple[int, ...]) -> Array:
        """Each token's weighted sum of the experts' outputs. A gather keeps the order fixed."""
        by_token = (rows * self.weights[:, None])[jnp.argsort(self.tokens)]
        return by_token.reshape(*shape[:-1], -1, shape[-1]).sum(-2)


class Experts(nnx.Linear):
    """A stack of linear layers, with the `kernel` `[count, inputs, outputs]`.

    `mxjax.nnx.convert` and `freeze` take it as any stack, so each expert has its own tensor scale.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from mxjax import models
        >>> experts = models.Experts(3, 32, 8, rngs=nnx.Rngs(0))
        >>> experts(jnp.ones((5, 32)), jnp.array([1, 0, 4])).shape
        (5, 8)
    """

    def __init__(
        self,
        count: int,
        inputs: int,
        outputs: int,
        *,
        use_bias: bool = False,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        options: Any = {"kernel_init": nnx.initializers.zeros, "param_dtype": param_dtype}
        super().__init__(inputs, outputs, use_bias=False, **options, rngs=rngs)
        initializer = nnx.initializers.lecun_normal(batch_axis=0)
        self.kernel = nnx.Param(initializer(rngs.params(), (count, inputs, outputs), param_dtype))
        if use_bias:
            self.use_bias = True
            self.bias = nnx.data(nnx.Param(jnp.zeros((count, outputs), param_dtype)))

    def __call__(self, rows: Array, sizes: Array) -> Array:  # type: ignore[override]
        """Returns consecutive runs of `rows`, of these `sizes`, times one expert each.

        Raises:
            ValueError: If the shapes or the sizes do not fit, as for `mxjax.ragged_dot`.
        """
        kernel, hook = self.kernel[...], hook_of(self)
        y = _plain(rows, kernel, sizes) if hook is None else _hooked(hook, rows, kernel, sizes)
        if self.bias is None:
            return y
        return y + jnp.repeat(self.bias[...], sizes, axis=0, total_repeat_length=len(rows))


def _plain(rows: Array, kernel: Array, sizes: Array) -> Array:
    """JAX's own is what `transform` replaces, but on a CPU it multiplies by every expert."""
    if REWRITING.value:
        return lax.ragged_dot(rows, kernel.astype(rows.dtype), sizes, "highest")
    return ragged(rows, kernel, sizes, None, rows.dtype, Recipe(), None)


def _hooked(hook: Hook, rows: Array, kernel: Any, sizes: Array) -> Array:
    """What a hook does for one layer of a stack, for all of them at once."""
    recipe, key, inputs, weights = hook.recipe, None, rows, kernel
    if hook.rounding is not None and recipe.stochastic:
        forward = recipe.forward.stochastic
        key = nnx.vmap(lambda stream: draw(stream, [rows], forward=forward))(hook.rounding)[0]
    if hook.input_scale is not None:  # One kernel multiplies all rows, under the widest range.
        inputs = Operand(rows, hook.input_scale[...].max())  # type: ignore[assignment]
    if hook.share is not None and not isinstance(kernel, MXArray):
        weights = Operand(kernel, hook.share(hook, kernel, 1))
    watch = hook.watcher and Watch((), *hook.watcher)
    product = functools.partial(
        ragged, inputs, weights, sizes, None, rows.dtype, recipe, key, watch
    )
    if hook.enabled is None:
        return product()
    return lax.cond(hook.enabled[...].all(), product, lambda: _plain(rows, kernel, sizes))
