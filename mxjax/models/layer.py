"""One decoder layer, as four groups of linear layers with the arithmetic between them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from mxjax.models.architecture import ACTIVATIONS, Architecture
from mxjax.models.attention import causal_attention
from mxjax.models.experts import Experts, Routing
from mxjax.models.sharding import compiled

# By default, a GPU would round float32 operands to TF32.
plain_linear = functools.partial(nnx.Linear, precision="highest")


class State(NamedTuple):
    """A batch on its way through a layer, just before a group.

    Attributes:
        residual: The residual stream `[batch, length, width]`.
        inputs: What that group multiplies; after the last one, `None`.
        routing: If it is a group of experts, what its rows are.
    """

    residual: Array
    inputs: Any
    routing: Routing | None = None


def norm_of(architecture: Architecture, size: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Module:
    """The model's kind of norm, over `size` features."""
    centred = functools.partial(nnx.LayerNorm, use_fast_variance=False)
    kind: Any = centred if architecture.layer_norm else nnx.RMSNorm
    return kind(size, epsilon=architecture.epsilon, param_dtype=dtype, rngs=rngs)


class Parts(nnx.Module):
    """Holds modules under the names that they have in checkpoints."""


class Layer(nnx.Module):
    """Attention and an MLP, whose parts have the paths that the family's checkpoints give them.

    A call is `enter`, then `advance` past each of the four `groups`: the queries, keys and values;
    the attention's output; the MLP's first matrices; and its last. Between two steps you can read
    a group's inputs and change its weights, as calibration does.

    Examples:
        >>> from flax import nnx
        >>> from mxjax import models
        >>> config = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64}
        >>> config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
        >>> model = models.Decoder(config, rngs=nnx.Rngs(0))
        >>> layer = model.layers[0]
        >>> state = layer.enter(model.embed([[1, 2]]))
        >>> layer.groups[0].paths, state.inputs.shape
        (('self_attn.q_proj', 'self_attn.k_proj', 'self_attn.v_proj'), (1, 2, 64))
    """

    def __init__(
        self,
        architecture: Architecture,
        index: int,
        *,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        # The index is not kept, so that layers of one kind share their compiled code.
        self.architecture = a = architecture
        self.groups, self.window = a.groups[index], a.windows[index]
        norms, sizes = iter(a.wiring.norms), self._sizes()
        for group, bias, (inputs, outputs) in zip(self.groups, a.biases, sizes, strict=True):
            if not group.adds:
                self._put(next(norms), norm_of(a, a.width, dtype, rngs))
            kind: Any = functools.partial(Experts, a.experts) if group.routed else plain_linear
            for path, size in zip(group.paths, outputs, strict=True):
                self._put(path, kind(inputs, size, use_bias=bias, param_dtype=dtype, rngs=rngs))
        if a.routed[index]:
            options: Any = {"use_bias": a.biases[2], "param_dtype": dtype, "rngs": rngs}
            self._put(a.wiring.router, plain_linear(a.width, a.experts, **options))
        for name in ("q_norm", "k_norm") if a.head_norms else ():
            setattr(self._attention, name, norm_of(a, a.head_size, dtype, rngs))
        if a.sinks:
            self._attention.sinks = nnx.Param(jnp.zeros(a.heads, dtype))

    def _sizes(self) -> list[tuple[int, list[int]]]:
        """For each group, its inputs and each member's outputs."""
        a, (qkv, _, up, _) = self.architecture, self.groups
        q, kv = a.heads * a.head_size, a.shared_heads * a.head_size
        hidden = a.expert_hidden if up.routed else a.hidden
        return [
            (a.width, [q, kv, kv] if len(qkv.paths) == 3 else [q + 2 * kv]),
            (q, [a.width]),
            (a.width, [2 * hidden] if a.swiglu else [hidden] * len(up.paths)),
            (hidden, [a.width]),
        ]

    def _put(self, path: str, module: nnx.Module) -> None:
        *parents, last = path.split(".")
        holder: nnx.Module = self
        for name in parents:
            if not hasattr(holder, name):
                setattr(holder, name, Parts())
            holder = getattr(holder, name)
        setattr(holder, last, module)

    def linear(self, path: str) -> Any:
        """Returns the module at a path within the layer, such as one of a group's."""
        return functools.reduce(getattr, path.split("."), self)

    @property
    def _attention(self) -> Any:
        return self.linear(self.groups[1].paths[0].rpartition(".")[0])

    def __call__(self, x: Array) -> Array:
        """Returns the residual stream `[batch, length, width]` after this layer."""
        state = self.enter(x)
        for index in range(len(self.groups)):
            state = self.advance(state, index)
        return state.residual

    def enter(self, x: Array) -> State:
        """Returns the state before the first group."""
        return State(x, self.linear(self.architecture.wiring.norms[0])(x))

    def advance(self, state: State, index: int, routing: Routing | None = None) -> State:
        """Returns the state after a group. A `routing` takes the place of the router's choice."""
        return self.proceed(state, index, self.project(state, index), routing)

    def project(self, state: State, index: int) -> list[Array]:
        """The first half of `advance`. Returns the outputs of a group's linear layers."""
        sizes = () if state.routing is None else (state.routing.sizes,)
        return [self.linear(path)(state.inputs, *sizes) for path in self.groups[index].paths]

    def proceed(
        self, state: State, index: int, outputs: Sequence[Array], routing: Routing | None = None
    ) -> State:
        """The second half of `advance`. Returns the state that those outputs lead to."""
        a, x = self.architecture, state.residual
        if index == 0:
            return State(x, self._attend(outputs))
        if index == 2:
            return state._replace(inputs=self._activate(outputs))
        [y] = outputs
        residual = x + (y if state.routing is None else state.routing.combined(y, x.shape))
        if index == 3:
            return State(residual, None)
        inputs = self.linear(a.wiring.norms[1])(x if a.parallel else residual)
        if not self.groups[2].routed:
            return State(residual, inputs)
        if routing is None:
            routing = Routing.of(self.linear(a.wiring.router)(inputs), a.chosen, a.renormalise)
        return State(residual, routing.rows(inputs), routing)

    def _attend(self, outputs: Sequence[Array]) -> Array:
        a, parts, rows = self.architecture, self._attention, outputs[0].shape[:2]
        if len(outputs) == 1:
            fused = outputs[0].reshape(*rows, a.heads if a.fused_by_head else 1, 3, -1)
            outputs = jnp.unstack(fused, axis=3)
        q, k, v = (y.reshape(*rows, -1, a.head_size) for y in outputs)
        if a.head_norms:
            q, k = parts.q_norm(q), parts.k_norm(k)
        if a.rope:
            q, k = a.rope(q), a.rope(k)
        return causal_attention(q, k, v, self.window, parts.sinks[...] if a.sinks else None)

    def _activate(self, outputs: Sequence[Array]) -> Array:
        first, *gated = outputs
        if self.architecture.swiglu is None:
            y = ACTIVATIONS[self.architecture.activation](first)
            return y * gated[0] if gated else y
        slope, limit = self.architecture.swiglu
        gate, up = jnp.minimum(first[:, ::2], limit), jnp.clip(first[:, 1::2], -limit, limit)
        return gate * jax.nn.sigmoid(slope * gate) * (up + 1)


@compiled
def run(layer: Layer, x: Array) -> Array:
    """`layer(x)`, compiled once for all layers of a kind."""
    return layer(x)
