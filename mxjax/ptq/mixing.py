"""Mixed precision: what each format costs in each place, and the best choice for a budget.

To second order, a change `dy` in a layer's outputs adds `E[(g . dy)^2] / 2` to the KL divergence,
where `g` is their gradient of the loss on tokens drawn from the model's own predictions. So one
backward pass prices every format for every layer.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import optimize, sparse  # type: ignore[import-untyped]

from mxjax._src.quantize.ops import fake_quantize
from mxjax._src.quantize.quantizer import Quantizer, QuantizerLike
from mxjax._src.table import markdown
from mxjax.checkpoint.converting import Progress, best_quantizer
from mxjax.models import Decoder, Layer, Streamed
from mxjax.models.decoder import checked_tokens, predict
from mxjax.ptq.decoders import Choice, Choose, in_batches, in_float32
from mxjax.ptq.fitting import check_fittable
from mxjax.ptq.moments import outermost_jit

PREDICTED = 256  # The tokens whose logits are held at once.


@dataclasses.dataclass(frozen=True, repr=False)
class Sensitivity:
    """What `sensitivity` measured. It prints as a table.

    Attributes:
        quantizers: The choices.
        groups: The paths of the linear layers that a server needs in one format.
        sizes: The number of weights in each group.
        kl: `[groups, quantizers]`: the divergence that each choice alone adds, in nats per token.
    """

    quantizers: tuple[Quantizer, ...]
    groups: list[tuple[str, ...]]
    sizes: np.ndarray
    kl: np.ndarray

    def choose(self, bits: float) -> dict[str, Quantizer]:
        """Returns each layer's quantiser, for the least summed divergence within mean `bits`.

        Raises:
            ValueError: If even the narrowest format takes more.
        """
        widths = check_budget(self.quantizers, bits)
        count, options = self.kl.shape
        # Whole numbers of a common size keep the solver's tolerance from overdrawing the budget.
        shares = self.sizes // np.gcd.reduce(self.sizes)
        one_each = sparse.kron(sparse.eye(count), np.ones((1, options)))
        result = optimize.milp(
            (self.kl / (self.kl.mean() or 1)).ravel(),
            integrality=1,
            bounds=(0, 1),
            constraints=[
                (one_each, 1, 1),
                (np.outer(shares, widths).reshape(1, -1), 0, bits * shares.sum()),
            ],
            options={"mip_rel_gap": 1e-6},
        )
        picks = zip(self.groups, result.x.reshape(count, options).argmax(1), strict=True)
        return {path: self.quantizers[pick] for paths, pick in picks for path in paths}

    def __repr__(self) -> str:
        names = list(map(str, self.quantizers))
        rows = [
            {"layer": paths[0], "weights": size, **dict(zip(names, kl, strict=True))}
            for paths, size, kl in zip(self.groups, self.sizes, self.kl, strict=True)
        ]
        columns = {"layer": ("group of", ""), "weights": ("weights", ",")}
        return markdown(rows, columns | {name: (name, ".1e") for name in names})


def check_budget(quantizers: Sequence[Quantizer], bits: float) -> list[float]:
    """Each quantiser's bits per weight, if one of them fits the budget."""
    widths = [quantizer.format.bits_per_value for quantizer in quantizers]
    if not min(widths) <= bits < np.inf:
        raise ValueError(
            f"bits must be at least {min(widths):g}, which the narrowest of these formats takes "
            f"with its scales; got {bits}."
        )
    return widths


def sensitivity(
    model: Decoder | Streamed,
    formats: Sequence[QuantizerLike],
    tokens: ArrayLike,
    *,
    progress: Progress = iter,
) -> Sensitivity:
    """Measures what rounding each group of a language model's weights to each format would cost.

    Args:
        model: An unquantised one, from `mxjax.models.load` or `stream`.
        formats: The choices. A format gets the scale rule that `checkpoint.convert` gives it.
        tokens: Integers `[windows, length]`. A few thousand are enough.
        progress: Wraps the sequence of layers, as `tqdm` does.

    Returns:
        The divergence that each format would add in each group. Its `choose` fills a budget.

    Raises:
        ValueError: If the tokens do not suit the model, or its predictions are not finite.

    Examples:
        >>> from flax import nnx
        >>> from mxjax import models, ptq
        >>> config = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64}
        >>> config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
        >>> model = models.Decoder(config, rngs=nnx.Rngs(0))
        >>> found = ptq.sensitivity(model, ["mxfp4", "mxfp8"], [[1, 2]])
        >>> found.kl.shape, found.choose(bits=4.25)["layers.0.mlp.up_proj"].format.name
        ((4, 2), 'mxfp4')
    """
    choices = [Choice(best_quantizer(format)) for format in formats]
    return measured(model, choices, tokens, lambda index, path: choices[0], progress)


def measured(
    model: Any, choices: Sequence[Choice], tokens: Any, wanted: Choose, progress: Progress
) -> Sensitivity:
    """`sensitivity`, with any quantised inputs, for the linear layers that are `wanted`."""
    if not choices:
        raise ValueError(
            "There is no format to choose from. Give a list, such as ['nvfp4', 'mxfp8']."
        )
    for choice in choices:
        check_fittable(choice.weights)
    paths = [
        [[path for path in group.paths if wanted(index, path)] for group in groups]
        for index, groups in enumerate(model.architecture.groups)
    ]
    tokens = np.asarray(checked_tokens(tokens, model.architecture))
    by_token, by_window, sizes = _squares(model, choices, tokens, paths, progress)
    if not np.isfinite(by_token).all():
        raise ValueError("This model's predictions are not finite on these tokens. Repair it.")
    # The tokens of a window act together, through attention. Windows are few, so the factor by
    # which that matters is measured for all layers at once.
    together = by_window.sum(0) / np.maximum(by_token.sum(0), np.finfo(float).tiny)
    kl = by_token * together / (2 * tokens.size)
    found = []
    for index, groups in enumerate(model.architecture.groups):
        # A server takes all matrices of a layer's experts in one format.
        for steps in [[0], [1], [2, 3]] if groups[2].routed else [[0], [1], [2], [3]]:
            if names := tuple(f"layers.{index}.{p}" for step in steps for p in paths[index][step]):
                found.append((names, sizes[index, steps].sum(), kl[index, steps].sum(0)))
    members, counts, costs = zip(*found, strict=True)
    quantizers = tuple(choice.weights for choice in choices)
    return Sensitivity(quantizers, list(members), np.array(counts), np.array(costs))


def _squares(
    model: Any, choices: Sequence[Choice], tokens: np.ndarray, paths: Any, progress: Progress
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`_backward`'s two sums, `[layers, groups, choices]`, and each group's number of weights."""
    depth, inputs = len(model.layers), tuple(choice.inputs for choice in choices)
    entering = [[model.embed(batch).astype(jnp.float32) for batch in in_batches(tokens)]]
    for index in progress(range(depth)):
        layer = in_float32(model.layers[index])
        entering.append([_forward(layer, x) for x in entering[-1]])
    head = jax.tree.map(lambda x: x.astype(jnp.float32), model.head)
    gradients = [_gradient(head, x, seed) for seed, x in enumerate(entering.pop())]
    squares, sizes = np.zeros((2, depth, 4, len(choices))), np.zeros((depth, 4), int)
    for index in progress(range(depth)[::-1]):
        layer = in_float32(model.layers[index])
        sizes[index] = [sum(layer.linear(p).kernel.size for p in group) for group in paths[index]]
        variants = [_rounded(layer, paths[index], choice.weights) for choice in choices]
        for batch, x in enumerate(entering.pop()):
            gradients[batch], sums = _backward(inputs, layer, variants, x, gradients[batch])
            squares[:, index] += np.asarray(sums)
    return squares[0], squares[1], sizes


_forward = outermost_jit(Layer.__call__)


@outermost_jit
def _gradient(head: Any, residual: Array, seed: int) -> Array:
    """That of the loss on tokens that are drawn from the model's predictions."""

    def loss(x: Array, key: Array) -> Array:
        logits = predict(nnx.clone(head), x)  # Flax lets no inner trace touch the original.
        token = jax.random.choice(key, len(logits), p=jax.nn.softmax(lax.stop_gradient(logits)))
        return -jax.nn.log_softmax(logits)[token]

    rows = residual.reshape(-1, residual.shape[-1])
    keys = jax.random.split(jax.random.key(seed), len(rows))
    found = lax.map(lambda pair: jax.grad(loss)(*pair), (rows, keys), batch_size=PREDICTED)
    return found.reshape(residual.shape)


def _rounded(layer: Layer, paths: list[list[str]], quantizer: Quantizer) -> Layer:
    copy = jax.tree.map(lambda x: x, layer)
    for kernel in (copy.linear(path).kernel for group in paths for path in group):
        kernel.set_value(fake_quantize(kernel[...], quantizer, -2))
    return copy


@functools.partial(outermost_jit, static_argnums=0)
def _backward(
    inputs: tuple[Quantizer | None, ...], layer: Layer, variants: list[Layer], x: Array, dy: Array
) -> tuple[Array, Array]:
    """The gradient of a layer's input; and `(g . dy)^2`, summed by token and by window."""

    def run(x: Array, dials: list[Array]) -> Array:
        """A dial lets a variant's change into one token's outputs: its gradient is `g . dy`."""
        state = layer.enter(x)
        for step, dial in enumerate(dials):
            outputs = exact = layer.project(state, step)
            for quantizer, variant, own in zip(inputs, variants, dial, strict=True):
                rows = fake_quantize(state.inputs, quantizer) if quantizer else state.inputs
                changed = variant.project(state._replace(inputs=rows), step)
                outputs = [
                    y + own.reshape(*y.shape[:-1], 1) * lax.stop_gradient(new - old)
                    for y, new, old in zip(outputs, changed, exact, strict=True)
                ]
            state = layer.proceed(state, step, outputs)
        return state.residual

    tokens, chosen = x.shape[0] * x.shape[1], layer.architecture.chosen
    rows = [tokens * chosen if group.routed else tokens for group in layer.groups]
    dx, slopes = jax.vjp(run, x, [jnp.zeros((len(variants), count)) for count in rows])[1](dy)
    windows = [slope.reshape(len(variants), len(x), -1).sum(2) for slope in slopes]
    return dx, jnp.array([[(part**2).sum(1) for part in parts] for parts in (slopes, windows)])
