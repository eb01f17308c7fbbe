"""Causal attention, with shared heads, a sliding window and sinks."""

import functools

import jax.numpy as jnp
from jax import Array, lax

BLOCK, MOST_BLOCKS = 128, 4  # More blocks skip more of the masked half, and take longer to compile.

_einsum = functools.partial(jnp.einsum, precision="highest")


def causal_attention(
    q: Array, k: Array, v: Array, window: int | None, sinks: Array | None
) -> Array:
    """Takes `[batch, length, heads, size]`, and gives `[batch, length, heads * size]`.

    Args:
        q: The queries. Consecutive heads share a key and a value.
        k: The keys.
        v: The values.
        window: How many tokens a query sees, its own among them.
        sinks: For each head, one more logit, whose value is zero.
    """
    batch, length, heads, size = q.shape
    shared = k.shape[2]
    q = (q * size**-0.5).reshape(batch, length, shared, -1, size).transpose(0, 2, 3, 1, 4)
    k, v = k.transpose(0, 2, 1, 3), v.transpose(0, 2, 1, 3)
    sink = None if sinks is None else sinks.astype(jnp.float32).reshape(1, shared, -1, 1, 1)

    def block(start: int, end: int) -> Array:
        first = 0 if window is None else max(start - window + 1, 0)
        behind = jnp.arange(start, end)[:, None] - jnp.arange(first, end)[None, :]
        seen = (behind >= 0) & (behind < (window or length))
        queries, keys, values = q[..., start:end, :], k[:, :, first:end], v[:, :, first:end]
        logits = _einsum("bhgqd,bhkd->bhgqk", queries, keys, preferred_element_type=jnp.float32)
        logits = jnp.where(seen[None, None, None], logits, -jnp.inf)
        top = logits.max(-1, keepdims=True)
        top = lax.stop_gradient(top if sink is None else jnp.maximum(top, sink))
        weights = jnp.exp(logits - top)
        total = weights.sum(-1, keepdims=True) + (0 if sink is None else jnp.exp(sink - top))
        mixed = _einsum("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), values)
        return mixed / total.astype(v.dtype)

    step = max(BLOCK, -(-length // MOST_BLOCKS))
    blocks = [block(start, min(start + step, length)) for start in range(0, length, step)]
    return jnp.concatenate(blocks, 3).transpose(0, 3, 1, 2, 4).reshape(batch, length, heads * size)
