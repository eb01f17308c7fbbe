"""Picks, of a few scales for each block, the one with the least squared error."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from mxjax._src.formats import floats
from mxjax._src.formats.element import Codebook
from mxjax._src.formats.floats import INF, MAGNITUDE, SIGN, bits_of, from_bits, to_bits
from mxjax._src.formats.rounding import round_to_grid
from mxjax._src.quantize.roundings import NEAREST, OwnRounding, Rounding, limit
from mxjax._src.quantize.rules.rule import Site
from mxjax._src.xla.fusion import largest, materialize


def least_squares(site: Site, candidates: Sequence[Array] | Array) -> Array:
    """For each block, the first of some scale codes near the plain one with the least error."""
    if site.rounding.stochastic:  # A choice that saw the noise would be biased.
        site = site._replace(rounding=NEAREST)
    if len(candidates) <= 3:
        best, *rivals = candidates
        for rival in rivals:
            best = _better(site, best, rival)
        return best

    stacked = jnp.asarray(candidates)
    number = lax.broadcasted_iota(jnp.int32, stacked.shape, 0)

    def first(running: Array) -> Array:
        """The first candidate whose bit is set, or else 0."""
        return jnp.where(running & -running == 1 << number, stacked, 0).sum(0, dtype=jnp.int32)

    def duel(state: tuple[Array, Array]) -> tuple[Array, Array]:
        best, running = state
        rival = materialize(jnp.where(running > 0, first(running), best))
        # Tied to the loop's state, or XLA stores each step on the values that it can take first.
        bits, rival = lax.optimization_barrier((site.bits, rival))
        return _better(site._replace(bits=bits), best, rival), running & (running - 1)

    running = materialize((_may_win(site, stacked) << number).sum(0, dtype=jnp.int32))
    start = first(running), running & (running - 1)
    return lax.while_loop(lambda state: largest(state[1]) > 0, duel, start)[0]


def _better(site: Site, best: Array, rival: Array) -> Array:
    """The code with the smaller error, compared exactly. `best` wins a tie."""
    magnitudes, own = site.bits & MAGNITUDE, isinstance(site.rounding, OwnRounding)

    def decoded(code: Array) -> Array:
        """Along the sign of the value that it stands for."""
        trial = site.scales.with_codes(code)
        scaled = trial.divide(magnitudes, near=True, precise=own)
        top = limit(trial, 1, scaled)
        found = site.rounding.elements(site.bits, scaled, top, site.format.element, None)
        symmetric = site.format.narrow and not own
        element = found.magnitude | (0 if symmetric else (found.sign ^ site.bits) & SIGN)
        return from_bits(element).astype(jnp.float64) * trial.wide_block()

    # (x - g v)^2 - (x - g w)^2 = 2 g (w - v) (x - g (v + w) / 2). Without the leading 2 g these
    # terms are exact in float64, so a tie is a true tie and no compiler can move it.
    v, w = decoded(best), decoded(rival)
    gain = (w - v) * (floats.to_float64(magnitudes) - site.scales.wide_tensor() / 2 * (v + w))
    return jnp.where(_sum(site, gain) > 0, rival, best)


def _may_win(site: Site, stacked: Array) -> Array:
    """1 for each candidate whose error, estimated in float32, is too near the least to rule out."""
    element, count = site.format.element, site.blocks.count
    nearest = isinstance(site.rounding, Rounding) and site.rounding.mode != "truncate"
    if not nearest or isinstance(element, Codebook) or count > 1024:
        return jnp.ones_like(stacked)
    # Over the binade of its block's largest, every value is below 2, and so is its error.
    exponent = (floats.normalize(site.largest) >> 23) - 127
    x = from_bits(floats.scale_down(site.bits & MAGNITUDE, exponent))
    unit = site.scales.wide_tensor() * floats.power_of_two(-exponent.astype(jnp.int64))

    def estimate(code: Array) -> Array:
        step = site.scales.with_codes(code).wide_block() * unit
        step = materialize(jnp.clip(step, 2.0**-100, 2.0**100).astype(jnp.float32))
        scaled = jnp.minimum(to_bits(x * (1 / step)), bits_of(element.max))
        error = x - from_bits(round_to_grid(scaled, element).magnitude) * step
        return _sum(site, (error * error * (2.0**28 / count)).astype(jnp.int32))

    errors = lax.map(estimate, stacked)
    # The distance to the nearest element is continuous, so each is right to 2^-19 even beside a
    # boundary. That moves a sum by under a sixteenth of its root, and each term loses under 1.
    least = errors.min(0)
    near = errors <= least + jnp.sqrt(least.astype(jnp.float32)).astype(jnp.int32) // 4 + 2 * count
    # Zeros tie under every scale, and a block that is not finite takes none.
    settled = (site.largest == 0) | (site.largest >= INF)
    first = lax.broadcasted_iota(jnp.int32, stacked.shape, 0) == 0
    new = (stacked != stacked[0]) & (stacked != jnp.roll(stacked, 1, 0))
    return jnp.where(first, near | settled, near & new & ~settled).astype(jnp.int32)


def _sum(site: Site, terms: Array) -> Array:
    """A CPU vectorises so long a sum only along the last axis, unless it stores the terms."""
    return site.blocks.sum(terms if -1 in site.blocks.within else materialize(terms))
