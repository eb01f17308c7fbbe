"""Random settings, shapes and stacks of transformations, under each of JAX's checking modes."""

import contextlib
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxjax as mx
from mxjax._src.quantize.quantizer import scale_rules
from tests.support import (
    DTYPES,
    MATMUL,
    NAMED,
    RECIPES,
    ROUNDINGS,
    assert_same_bits,
    awkward,
    quick_if,
)

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")

MODES = {
    "plain": contextlib.nullcontext,
    "x64": functools.partial(jax.enable_x64, True),
    "leaks": jax.checking_leaks,
    "nans": functools.partial(jax.debug_nans, True),
}


def first_of_a_batch(mapping):
    def wrap(f):
        def batched(*args):
            twice = jax.tree.map(lambda x: jnp.stack([x, x]), args)
            return jax.tree.map(lambda y: y[0], mapping(lambda args: f(*args), twice))

        return batched

    return wrap


WRAPPERS = [
    jax.jit,
    jax.checkpoint,
    first_of_a_batch(lambda f, args: jax.vmap(f)(args)),
    first_of_a_batch(jax.lax.map),
    lambda f: lambda *args: jax.lax.cond(True, f, f, *args),
]


def pick(rng, values):
    return values[rng.integers(len(values))]


def stacked(rng, f):
    for _ in range(rng.integers(1, 4)):
        f = pick(rng, WRAPPERS)(f)
    return f


@contextlib.contextmanager
def checked(seed):
    """Every fifth case has all the modes at once."""
    with contextlib.ExitStack() as stack:
        for i, mode in enumerate(MODES.values()):
            if seed % 5 in (i, 4):
                stack.enter_context(mode())
        yield


@pytest.mark.parametrize("seed", [quick_if(seed in (4, 9), seed) for seed in range(40)])
def test_tensors_keep_their_bits(seed):
    rng = np.random.default_rng(seed)
    format = mx.Quantizer(pick(rng, [*NAMED, "nvfp4", "mxfp4"])).format
    rule = pick(rng, scale_rules(format))
    rounding = pick(rng, [*ROUNDINGS, *["stochastic"] * 2 * (rule != "ms_eden")])
    quantizer = mx.Quantizer(format, rule, rounding, pick(rng, ["identity", "clip"]))
    shape = tuple(pick(rng, [1, 3, 16, 32, 45]) for _ in range(rng.integers(1, 4)))
    x, axis = awkward(rng, shape, pick(rng, DTYPES)), int(rng.integers(-len(shape), len(shape)))
    x = np.where(np.isfinite(x.astype(np.float32)), x, np.zeros_like(x))

    def f(x, key):
        options = {"axis": axis, "key": key if quantizer.stochastic else None}
        q = mx.quantize(x, quantizer, **options)
        y, pull = jax.vjp(lambda x: mx.fake_quantize(x, quantizer, **options), x)
        return q, mx.dequantize(q, x.dtype), y, pull(jnp.ones_like(y))

    expected = f(x, key := jax.random.key(seed))
    assert_same_bits(expected[1], expected[2])
    assert np.isfinite(np.asarray(expected[2], np.float32)).all()
    with checked(seed):
        assert_same_bits(stacked(rng, f)(x, key), expected)


@pytest.mark.parametrize(
    ("seed", "name"),
    [quick_if(name == "mxfp8", 4 + i % 2 * i, name) for i, name in enumerate(RECIPES)],
)
def test_recipes_keep_their_results(seed, name):
    rng, recipe = np.random.default_rng([seed, len(name)]), RECIPES[name]()
    m, k, n = (pick(rng, [1, 5, 32, 40]) for _ in range(3))
    x, w, dy = (rng.standard_normal(s).astype(np.float32) for s in ((m, k), (k, n), (m, n)))
    x[0] = 0

    def f(x, w, dy, key):
        dot = functools.partial(mx.dot_general, dimension_numbers=MATMUL, recipe=recipe, key=key)
        y, pull = jax.vjp(dot, x, w)
        return y, *pull(dy)

    args = x, w, dy, jax.random.key(seed)
    expected = jax.jit(f)(*args)
    with checked(seed):
        found = stacked(rng, f)(*args)
    for a, b in zip(found, expected, strict=True):
        assert a.dtype == np.float32
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4)  # Only the backend's sums may differ.


@pytest.mark.parametrize(
    "hardware", [quick_if(False, name) for name in ("ideal", "gfx950", "blackwell")]
)
def test_matrix_units_keep_their_bits(hardware):
    rng = np.random.default_rng(len(hardware))

    def f(x, w):
        return mx.scaled_matmul(
            mx.quantize(x, "mxfp8"), mx.quantize(w, "mxfp4", 0), hardware=hardware
        )

    args = rng.standard_normal((3, 70), np.float32), rng.standard_normal((70, 5), np.float32)
    expected = f(*args)
    with checked(4):
        assert_same_bits(stacked(rng, f)(*args), expected)


@pytest.mark.exhaustive
def test_importing_is_quiet_and_light():
    code = """
import sys, jax
before = dict(jax.config.values)
import mxjax
mxjax.checkpoint.load, mxjax.isa.gfx950, mxjax.probe.identify
assert not {"flax", "matplotlib", "torch", "triton"} & sys.modules.keys()
assert before.items() <= jax.config.values.items()
jax.config.update("jax_num_cpu_devices", 2)  # Raises once a backend has started.
"""
    result = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
