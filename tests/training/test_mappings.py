"""Eager calls on ever new shapes, against Linux's limit on memory mappings."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import mxjax as mx
from mxjax import nnx as mxnn
from mxjax._src.xla import mappings
from tests.support import MATMUL, quick_if

pytestmark = pytest.mark.skipif(not mappings.LIMIT.exists(), reason="Only Linux has this limit")

W = np.ones((32, 8), np.float32)
RECIPE = mx.recipes.ocp("mxfp4")


def gradient(product, x):
    y, pull = jax.vjp(product, x)
    return pull(np.ones(y.shape, np.float32))


ENTRIES = {
    "quantize": lambda x: mx.quantize(x, "mxfp4"),
    "device": lambda x: mx.scaled_matmul(
        mx.quantize(x, "mxfp8"), mx.quantize(W, "mxfp8", 0), hardware="blackwell"
    ),
    "gradient": functools.partial(gradient, lambda x: mx.dot_general(x, W, MATMUL, recipe=RECIPE)),
    "experts": lambda x: mx.ragged_dot(x, W[None], [1], recipe=RECIPE),
    "layer": lambda x: mxnn.Linear(32, 8, use_bias=False, recipe=RECIPE, rngs=nnx.Rngs(0))(x),
}


@pytest.mark.parametrize("name", [quick_if(name == "quantize", name) for name in ENTRIES])
def test_our_programs_are_dropped_and_the_callers_are_kept(name):
    def call(rows):
        with jax.default_device(jax.devices("cpu")[0]):
            jax.block_until_ready(ENTRIES[name](np.ones((rows, 32), np.float32)))
        return mappings.count()

    traces = []
    own = jax.jit(lambda x: traces.append(1) or -x)
    own(W)
    before, grown = call(3), call(5)
    mappings._release(enough=grown)
    assert mappings.count() <= before < grown
    own(W)
    assert len(traces) == 1


@pytest.mark.exhaustive
def test_the_callers_programs_are_dropped_if_ours_are_not_enough(monkeypatch, tmp_path):
    own = jax.jit(lambda x: mx.fake_quantize(x, "bfloat16"))
    with jax.default_device(jax.devices("cpu")[0]):
        own(W)
        before = mappings.count()
        (tmp_path / "limit").write_text(str(before))
        monkeypatch.setattr(mappings, "LIMIT", tmp_path / "limit")
        monkeypatch.setattr(mappings, "BUDGET", mappings.Budget())
        own.lower(W[1:])
    assert mappings.count() < before


LOOP = """
import pathlib, sys, jax, numpy as np, mxjax as mx
from mxjax._src.xla import mappings

row = mx.quantize(np.ones((1, 2), np.float32), "bfloat16")
limit = mappings.count() + 3000
mappings.LIMIT = pathlib.Path(sys.argv[1])
mappings.LIMIT.write_text(str(limit))
for n in range(1, 2001):
    rows = jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf), n, 0), row)
    assert np.asarray(mx.dequantize(rows)).sum() == 2 * n
    assert n % 50 or mappings.count() < limit
"""


@pytest.mark.exhaustive
def test_two_thousand_shapes(tmp_path):
    """The cheapest program needs 3 mappings, so the limit is lowered to 1,000 of them."""
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
        "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1",
    }
    subprocess.run([sys.executable, "-c", LOOP, tmp_path / "limit"], env=environment, check=True)
