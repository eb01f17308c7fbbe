"""Training steps on four devices, and in two processes."""

import functools
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import mxjax as mx
from mxjax import nnx as mxnn
from tests.nnx.models import UNOPTIMISED, unoptimised
from tests.support import RECIPES, assert_same_bits, normal, quick_if

pytestmark = pytest.mark.usefixtures("standard_promotion")

# How the tokens, the first kernel and the second are sharded.
STRATEGIES = {
    "data": (P("x"), P(), P()),
    "fsdp": (P("x"), P("x"), P(None, "x")),
    "tensor": (P(), P(None, "x"), P("x")),
}


def build(recipe):
    rngs = nnx.Rngs(0)
    layers = (
        mxnn.Linear(*n, use_bias=False, recipe=recipe, rngs=rngs) for n in [(128, 512), (512, 128)]
    )
    return nnx.Sequential(*layers)


def step(model, x):
    """One step of gradient descent. Returns the loss and the gradients."""
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - x) ** 2).mean())(model)
    nnx.update(model, jax.tree.map(lambda w, g: w - g, nnx.state(model, nnx.Param), gradients))
    return loss, jax.tree.leaves(gradients)


def codes(model, x, forward):
    kernels = [layer.kernel[...] for layer in model.layers]
    return mx.quantize(x, forward.lhs), [mx.quantize(w, forward.rhs, 0) for w in kernels]


@functools.cache
def on_one_device(name):
    model, x = build(recipe := RECIPES[name]()), normal(512, 128)
    return codes(model, x, recipe.forward), unoptimised(step)(model, x)


def mesh_of(kind):
    return jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))


QUICK = [("mxfp8", "fsdp", AxisType.Auto), ("mxfp8", "tensor", AxisType.Explicit)]


@pytest.mark.parametrize(
    ("name", "strategy", "kind"),
    [
        quick_if((name, strategy, kind) in QUICK, name, strategy, kind)
        for name in ("mxfp8", "nvfp4", "quartet", "quartet2")
        for strategy in STRATEGIES
        for kind in (AxisType.Auto, AxisType.Explicit)
    ],
)
def test_a_sharded_step_is_one_devices(name, strategy, kind):
    expected_codes, (expected_loss, expected_gradients) = on_one_device(name)
    model, (tokens, *kernels) = build(recipe := RECIPES[name]()), STRATEGIES[strategy]
    with jax.set_mesh(mesh_of(kind)):
        nnx.update(model, jax.device_put(nnx.state(model), P()))
        for layer, spec in zip(model.layers, kernels, strict=True):
            layer.kernel.set_value(jax.device_put(layer.kernel[...], spec))
        x = jax.device_put(normal(512, 128), tokens)
        assert_same_bits(codes(model, x, recipe.forward), expected_codes)
        loss, gradients = unoptimised(step)(model, x)
    assert loss == pytest.approx(float(expected_loss), rel=1e-5)
    for a, b in zip(gradients, expected_gradients, strict=True):
        # Another order of summation can move a rare value across a rounding boundary.
        assert np.mean(np.abs(np.asarray(a) - np.asarray(b)) > 1e-7) < 0.02


def collectives(function, *args):
    """The kind and the number of elements of each collective in the compiled function."""
    text = jax.jit(function).lower(*args).compile(UNOPTIMISED).as_text()
    found = re.findall(r"= (.*?) (all-\w+(?:-all)?|collective-permute|reduce-scatter)\(", text)
    shapes = [(kind, s) for types, kind in found for s in re.findall(r"\[([\d,]*)\]", types)]
    return sorted((kind, int(np.prod([int(n) for n in s.split(",") if n]))) for kind, s in shapes)


@pytest.mark.parametrize(
    ("name", "spec", "kind"),
    [
        quick_if(name == "mxfp4_amd" and i == 0 and kind == AxisType.Auto, name, spec, kind)
        for name in RECIPES
        for i, spec in enumerate([(P("x"), P(), P("x")), (P(), P(None, "x"), P(None, "x"))])
        for kind in (AxisType.Auto, AxisType.Explicit)
    ],
)
def test_quantising_adds_no_collective_but_a_maximum(name, spec, kind):
    def products(recipe, x, w, dy, key):
        dot = functools.partial(mx.einsum, "td,df->tf", recipe=recipe, key=key)
        y, pull = jax.vjp(dot, x, w)
        return y, pull(dy)

    with jax.set_mesh(mesh := mesh_of(kind)):
        shapes = [(512, 64), (64, 512), (512, 512)]
        args = [
            jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, s))
            for shape, s in zip(shapes, spec, strict=True)
        ]
        found = collectives(functools.partial(products, RECIPES[name]()), *args, jax.random.key(0))
    maxima = found.count(("all-reduce", 1))
    assert found[maxima:] == [("all-reduce", 512 * 64)]
    assert 0 < maxima <= 6 if name in ("nvfp4", "quartet2") else maxima == 0


WORKER = """
import sys, jax
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
from tests.nnx.test_sharding import *
mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
def spread(x, spec):
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)
run = jax.jit(
    lambda x: (step(model := build(mx.recipes.nvfp4()), x), nnx.state(model)),
    compiler_options=UNOPTIMISED,
)
(loss, gradients), _ = run(spread(normal(512, 128), P("x")))
print(float(loss), float(np.abs(gradients[0].addressable_data(0)).sum()))
"""


@pytest.mark.exhaustive
def test_two_processes(request):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = {"cwd": request.config.rootpath, "stdout": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, i], **options) for i in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    loss, gradients = on_one_device("nvfp4")[1]
    for output in outputs:
        found = [float(n) for n in output.splitlines()[-1].split()]
        assert found == pytest.approx([float(loss), float(np.abs(gradients[0]).sum())], rel=1e-5)


@pytest.mark.parametrize("tokens", [quick_if(True, P(None, "x")), quick_if(False, P("x"))], ids=str)
def test_an_explicit_mesh_whose_shards_split_blocks(tokens):
    x, recipe = normal(4, 20, 2, 24), mx.recipes.quartet()

    @unoptimised
    def run(x):
        def function(x):
            return jnp.einsum("bthd,hdf->btf", x, normal(2, 24, 8)) ** 2

        y, pull = jax.vjp(functools.partial(mx.transform(function, recipe), rounding_key=key), x)
        return y, pull(y)[0]

    key = jax.random.key(0)
    expected = run(x)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        found = run(jax.device_put(x, tokens))
    for a, b in zip(found, expected, strict=True):
        assert jax.typeof(a).sharding.spec[:2] == (*tokens, None)[:2]
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-2)
