"""What a user might write. Most are rewrites of a built-in, whose bits they must give."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import mxjax as mx


def floor_rule(blocks, format):
    return jnp.ldexp(1.0, jnp.frexp(abs(blocks).max(-1))[1] - 1 - format.element.emax)


def truncate(scaled, element):
    grid = jnp.asarray(element.grid)
    return jnp.sign(scaled) * jnp.where(
        grid[None] <= abs(scaled).reshape(-1, 1), grid[None], 0
    ).max(-1).reshape(scaled.shape)


def coin(scaled, element, key):
    """Either neighbour, as likely as the other."""
    low, high = element.neighbours(scaled)
    return jnp.where(jax.random.bernoulli(key, shape=scaled.shape), low, high)


def inside(scaled, element):
    return abs(scaled) < element.max


def packed(x, axis, key):
    return mx.quantize(x, "mxfp4", axis)


def floats(x, axis, key):
    return mx.fake_quantize(x, "mxfp4", axis)


NOISY = mx.Quantizer("mxfp4", rounding="stochastic")


def noisy_packed(x, axis, key):
    return mx.quantize(x, NOISY, axis, key=key)


def noisy_floats(x, axis, key):
    return mx.fake_quantize(x, NOISY, axis, key=key)


@dataclasses.dataclass(frozen=True)
class Wrapped:
    """A Hadamard that the library cannot recognise."""

    inner: mx.Hadamard

    @property
    def stochastic(self):
        return self.inner.stochastic

    def __call__(self, x, axis, key=None):
        return self.inner(x, axis, key=key)

    def inverse(self, x, axis, key=None):
        return self.inner.inverse(x, axis, key=key)


@dataclasses.dataclass(frozen=True)
class Roll:
    """Appends `pad` zeros, rotates the axis, and multiplies by `gain`."""

    shift: int = 3
    pad: int = 0
    gain: float = 1.0
    stochastic = False

    def __call__(self, x, axis, key=None):
        widths = np.zeros((x.ndim, 2), int)
        widths[axis, 1] = self.pad
        return jnp.roll(jnp.pad(x, widths), self.shift, axis) * self.gain

    def inverse(self, x, axis, key=None):
        return jnp.roll(x, -self.shift, axis) / self.gain


def everywhere(quantizer, transform=None, **options):
    """A recipe with one quantiser in all six operands."""
    return mx.Recipe(*[mx.Matmul(quantizer, quantizer, transform=transform)] * 3, **options)


def _stage(**stage):
    return {"quantizer": mx.Quantizer("mxfp4", **stage)}


_SIGNED, _RANDOM = mx.Hadamard(32, (1, -1, -1, 1) * 8), mx.Hadamard(32, "random")

# The arguments of `everywhere` for a user's rewrite, and for the built-in.
REWRITES = {
    "rule": (_stage(scale_rule=floor_rule), _stage()),
    "rounding": (_stage(rounding=truncate), _stage(rounding="truncate")),
    "gradient": (_stage(gradient=inside), _stage(gradient="clip")),
    "packed": ({"quantizer": packed}, _stage()),
    "floats": ({"quantizer": floats}, _stage()),
    "noisy packed": ({"quantizer": noisy_packed}, {"quantizer": NOISY}),
    "noisy floats": ({"quantizer": noisy_floats}, {"quantizer": NOISY}),
    "transform": (_stage() | {"transform": Wrapped(_SIGNED)}, _stage() | {"transform": _SIGNED}),
    "random transform": (
        _stage() | {"transform": Wrapped(_RANDOM)},
        _stage() | {"transform": _RANDOM},
    ),
}

QUANTIZERS = {
    "float32 scales": mx.Quantizer(mx.Format("e4m3", 16, "float32")),
    "bfloat16 scales": mx.Quantizer(mx.Format("e2m1", 16, "bfloat16")),
    "e5m2 scales": mx.Quantizer(mx.Format("e2m1", 16, "e5m2", tensor_scale=True)),
    "oblong tiles": mx.Quantizer(mx.Format("e2m1", (8, 16))),
    "nf4": mx.Quantizer("nf4"),
    "no zero": mx.Quantizer(mx.Format(mx.Element.codebook([-1, -0.3, 0.2, 0.6]), 16, "float32")),
    "static": mx.Quantizer("nvfp4", tensor_scale=0.003),
}
