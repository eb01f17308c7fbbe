"""Rotary positions, and the ways of stretching them over a longer context."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxjax.models.fields import Fields

ORIGINAL = "original_max_position_embeddings"


class Rope(NamedTuple):
    """Each pair of features turns by its frequency, in radians per position, and gets a `gain`."""

    frequencies: tuple[float, ...]
    gain: float

    def __call__(self, x: Array) -> Array:
        """Rotates `[batch, length, heads, features]`. Features beyond the pairs pass through."""
        # In float32, as the models were trained: far along, exact angles differ visibly.
        positions = np.arange(x.shape[1], dtype=np.float32)[None, :, None, None]
        angles = positions * np.array(self.frequencies, np.float32)
        cos, sin = ((self.gain * wave(angles)).astype(x.dtype) for wave in (np.cos, np.sin))
        pairs = len(self.frequencies)
        first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def rope_of(settings: Fields, head_size: int) -> Rope:
    """That of a configuration, whose rotary settings have been gathered at one level."""
    width = int(head_size * settings.number("partial_rotary_factor", 1))
    if width % 2 or not 0 < width <= head_size:
        raise ValueError(
            f"mxjax cannot rotate {width} of a head's {head_size} features. Check the model's "
            "head_dim and partial_rotary_factor."
        )
    if (theta := settings.number("rope_theta")) <= 1:
        settings.refuse("rope_theta", "a number above 1")
    plain = theta ** -(np.arange(0, width, 2) / width)
    kind = settings.choice("rope_type", ["default", *_SCALINGS], "default")
    if kind == "default":
        return Rope(tuple(plain.tolist()), 1.0)
    slowed, gain = _SCALINGS[kind](settings, plain)
    frequencies = plain * (1 - slowed + slowed / settings.number("factor"))
    return Rope(tuple(frequencies.tolist()), gain)


# Each scaling gives how far each frequency goes towards being divided by the factor, and the gain.


def _linear(settings: Fields, plain: np.ndarray) -> tuple[np.ndarray, float]:
    return np.ones_like(plain), 1.0


def _llama3(settings: Fields, plain: np.ndarray) -> tuple[np.ndarray, float]:
    turns = settings.count(ORIGINAL) * plain / (2 * math.pi)
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    return 1 - _ramp(turns, low, high), 1.0


def _yarn(settings: Fields, plain: np.ndarray) -> tuple[np.ndarray, float]:
    """Peng et al., "YaRN: Efficient Context Window Extension", arXiv:2309.00071."""
    pairs, theta = len(plain), settings.number("rope_theta")

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(settings.count(ORIGINAL) / (2 * math.pi * times), theta)

    low = pair_that_turns(settings.number("beta_fast", 32))
    high = pair_that_turns(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * max(math.log(settings.number("factor")), 0)

    usual = gain(1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        usual = gain(settings.number("mscale")) / gain(settings.number("mscale_all_dim"))
    slowed = _ramp(np.arange(pairs), max(low, 0), min(high, 2 * pairs - 1))
    return slowed, settings.number("attention_factor", usual)


def _ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((x - low) / (high - low or 1e-3), 0, 1)


_SCALINGS: dict[str, Callable[[Fields, np.ndarray], tuple[np.ndarray, float]]] = {
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
