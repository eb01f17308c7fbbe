"""`hardware=` with every shape, transformation and layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import mxjax as mx
from mxjax import nnx as mxnn
from tests.hardware import reference
from tests.hardware.cases import random_case, scaled
from tests.support import MATMUL, assert_same_bits, normal

DEVICES = ["gfx950", "ideal"]


def product(x, w, device, format="mxfp8"):
    return mx.scaled_matmul(mx.quantize(x, format), mx.quantize(w, format, -2), hardware=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(1100, 33, 1050), (2500, 5, 3), (1, 1, 1), (2, 9000, 140)])
@pytest.mark.exhaustive
def test_tiles_cover_any_shape(shape, device):
    rng = np.random.default_rng(0)
    case = random_case(rng, scaled("e4m3"), scaled("e3m2"), "near", shape)
    found = np.asarray(mx.scaled_matmul(*case.arguments(), hardware=device))
    count = 1 if shape[1] > 1000 else 6
    rows, columns = (np.append(rng.integers(n, size=count), n - 1) for n in found.shape)
    sample = case._replace(
        a=[x[rows] for x in case.a], b=[x[columns] for x in case.b], c=case.c[rows][:, columns]
    )
    assert_same_bits(found[rows][:, columns], sample.expected(reference.UNITS.get(device)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.exhaustive
def test_batches_and_vmap(device):
    x, w = normal(3, 4, 70), normal(3, 70, 5)
    x[1, 0, 0] = np.nan
    expected = np.stack([product(x[i], w[i], device) for i in range(3)])
    assert_same_bits(product(x, w, device), expected)
    assert_same_bits(jax.jit(jax.vmap(lambda x, w: product(x, w, device)))(x, w), expected)
    assert_same_bits(product(x, w[2], device)[2], expected[2])


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", DEVICES)
def test_sharding_and_export(device):
    def f(x, w):
        return product(x, w, device)

    x, w = normal(8, 128), normal(128, 8)
    expected, cpus = f(x, w), jax.devices("cpu")
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("m", "k"), axis_types=(kind, kind), devices=cpus)
        with jax.set_mesh(mesh):
            shardings = NamedSharding(mesh, P("m", "k")), NamedSharding(mesh, P("k"))
            assert_same_bits(jax.jit(f)(*jax.device_put((x, w), shardings)), expected)
    mesh = jax.make_mesh((4,), ("m",), axis_types=(AxisType.Auto,), devices=cpus)
    mapped = jax.shard_map(f, mesh=mesh, in_specs=(P("m"), P()), out_specs=P("m"))
    assert_same_bits(jax.jit(mapped)(x, w), expected)
    exported = jax.export.export(jax.jit(f), platforms=["cpu", "cuda", "rocm"])(x, w)
    assert_same_bits(exported.call(x, w), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_empty(device):
    a, b = mx.quantize(normal(1, 0), "mxfp8"), mx.quantize(normal(0, 3), "mxfp8", axis=0)
    c = np.float32([[-0.0, 1e-40, 0.1]])
    assert_same_bits(mx.scaled_matmul(a, b, c, hardware=device), c)
    assert product(normal(0, 5), normal(5, 3), device).shape == (0, 3)


@pytest.mark.exhaustive
def test_tiles_are_blocks_that_share_a_scale():
    tiles = mx.quantize(normal(40, 50), mx.Format("e4m3", (32, 32)))
    rows = mx.MXArray.from_codes(tiles.codes, np.repeat(tiles.scales, 32, 0)[:40], "mxfp8")
    b = mx.quantize(normal(50, 3), "mxfp8", axis=0)
    found, expected = (mx.scaled_matmul(a, b, hardware="gfx950") for a in (tiles, rows))
    assert_same_bits(found, expected)


@pytest.mark.parametrize("size", [1, 1e-21])
def test_tensor_scales_multiply_the_finished_accumulator(size):
    a = mx.quantize(normal(4, 64) * np.float32(size), "nvfp4")
    b = mx.quantize(normal(64, 3) * np.float32(size), mx.Quantizer("nvfp4", per_row=True), 0)
    bare = [mx.MXArray.from_codes(q.codes, q.scales, "nvfp4", q.axis) for q in (a, b)]
    total = np.asarray(mx.scaled_matmul(*bare, hardware="blackwell"), float)
    significand, exponent = np.frexp(float(a.tensor_scale) * np.asarray(b.tensor_scale, float))
    alpha = np.ldexp(significand.astype(np.float32).astype(float), exponent)
    assert_same_bits(mx.scaled_matmul(a, b, hardware="blackwell"), (total * alpha).astype("f4"))


@pytest.mark.parametrize(
    ("recipe", "device"),
    [
        (mx.recipes.mxfp8(hardware="gfx950"), "gfx950"),
        (mx.recipes.ocp("fp8_e5m2", hardware="ada"), "ada"),
    ],
    ids=["mxfp8", "ocp"],
)
def test_a_layer_runs_all_three_matmuls_on_the_device(recipe, device):
    x, dy, format = normal(40, 40), normal(40, 40, seed=1), recipe.forward.lhs
    layer = mxnn.Linear(40, 40, recipe=recipe, use_bias=False, rngs=nnx.Rngs(0))
    gradient = nnx.jit(nnx.grad(lambda layer, x: (layer(x) * dy).sum(), argnums=(0, 1)))
    (dw, dx), w = gradient(layer, x), layer.kernel[...]
    for found, pair in [(layer(x), (x, w)), (dx, (dy, w.T)), (dw["kernel"][...], (x.T, dy))]:
        assert_same_bits(found, product(*pair, device, format))
        assert (found != product(*pair, None, format)).any()


def test_qat_runs_only_its_quantised_matmul_on_the_device():
    recipe = mx.recipes.qat("mxfp8", "mxfp8", hardware="gfx950")
    x, w = normal(40, 40), normal(40, 40, seed=1)
    y, _ = jax.vjp(lambda x: mx.dot_general(x, w, MATMUL, recipe=recipe), x)
    assert_same_bits(y, product(x, w, "gfx950"))
    assert recipe.dgrad == recipe.wgrad == mx.Matmul()
    with pytest.raises(ValueError, match="quantises nothing"):
        mx.Recipe(hardware="gfx950")


def test_transposed_bfloat16_subnormals_keep_their_values():
    x = (normal(40, 7) * np.float32(2**-130)).astype(jnp.bfloat16)
    w, recipe = normal(40, 3) * np.float32(2**100), mx.recipes.ocp("mxfp8", hardware="ideal")
    found = mx.dot_general(x, w, (((0,), (0,)), ((), ())), recipe=recipe)
    assert_same_bits(found, product(x.T.astype(np.float32), w, "ideal"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", DEVICES)
def test_memory_does_not_grow_with_all_three_sizes(device):
    x = jax.ShapeDtypeStruct((4096, 4096), np.float32)
    compiled = jax.jit(lambda x, w: product(x, w, device)).lower(x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30
