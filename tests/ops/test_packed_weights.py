"""Few rows times packed weights, which are never decoded whole."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import mxjax as mx
from mxjax._src.matmul import packed
from tests import reference
from tests.support import MATMUL, as_format, normal, quick_if

NAMES = "mxfp4", "nvfp4", "mxfp6_e2m3", "mxfp8_e4m3", "mxfp8_e5m2", "mxint8", "fp8_e4m3"
SPECS = {name: name for name in NAMES} | {
    "tiles": ("e2m1", (16, 48), "e4m3", True),
    "odd blocks": ("e2m2", 12, "e8m0", False),
}
K, N = 70, 200  # Neither whole blocks, nor whole pieces.
dot = functools.partial(mx.dot_general, dimension_numbers=MATMUL, recipe=mx.Recipe())


@pytest.fixture
def small_pieces(monkeypatch):
    """Only these tests use the shape K by N, so no other finds it compiled like this."""
    monkeypatch.setattr(packed, "SMALLEST", K * N)
    monkeypatch.setattr(packed, "PIECE", 64)


def weights(spec, seed=0):
    """Any codes, NaN in some columns' blocks, and the extreme scales. Then their float64 values."""
    rng, format = np.random.default_rng(seed), mx.Quantizer(as_format(spec)).format
    codes = rng.integers(0, 1 << format.element.bits, (K, N), np.uint8)
    element = reference.FORMATS.get(spec, spec)[0]
    codes[:, 8:] *= np.isfinite(reference.values_of(codes[:, 8:], element))
    scales, g = None, np.float32(0.3) if format.tensor_scale else None
    if format.scale is not None:
        shape = reference.block_slices((K, N), format.block, 0)[0]
        scales = rng.integers(100, 120, shape, np.uint8)
        scales[-1, 1] = 255 if format.power_of_two else 127
    if format.power_of_two:
        scales[:, -1], scales[:, -2] = 0, 254 - format.element.emax - 8
    exact = reference.exact_values(codes, scales, spec, 0) * (g or 1.0)
    return mx.MXArray.from_codes(codes, scales, format, 0, g), exact


def assert_product(found, x, w):
    """Within float32's rounding of each sum. The backend may flush subnormal weights and sums."""
    x, tiny = np.asarray(x, float), 2.0**-126
    with np.errstate(invalid="ignore"):
        exact, size = (x[..., None] * w).sum(-2), abs(x) @ abs(w)
        slack = 1e-6 * size + abs(x) @ np.where(abs(w) < tiny, abs(w), 0) + 2 * K * tiny
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(np.asarray(found)[~finite], exact[~finite])
    assert finite.mean() > 0.5 and np.all(abs(found - exact)[finite] <= slack[finite])


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", [quick_if(name == "mxfp4", name) for name in SPECS])
def test_either_layout_gives_the_product(small_pieces, name, rows):
    (w, exact), x = weights(SPECS[name]), normal(rows, K)
    x[0] *= 1 + 2**-20  # So TF32 or bfloat16 would show.
    short = x.astype(jnp.bfloat16)
    right, left = jax.jit(lambda w, wt: (dot(x, w), mx.scaled_matmul(wt, short.T)))(w, w.mT)
    assert_product(right, x, exact)
    assert_product(left.T, short, exact)


@pytest.mark.parametrize("rows", [quick_if(rows == 1, rows) for rows in (1, 3)])
def test_the_least_scale_keeps_its_value(small_pieces, rows):
    w = mx.MXArray.from_codes(np.full((K, N), 7), np.zeros((3, N), int), "mxfp4", 0)
    assert np.all(dot(np.full((rows, K), 2.0**100, np.float32), w) == 6 * K * 2.0**-27)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rows", [1, 3])
def test_leading_axes_vmap_and_gradients(small_pieces, rows):
    (first, a), (second, b) = weights("nvfp4"), weights("nvfp4", 1)
    stack, x = jax.tree.map(lambda *w: jnp.stack(w), first, second), normal(2, rows, K)
    short = x.astype(jnp.bfloat16)

    @jax.jit
    def products(w, stack):
        over_weights = jax.vmap(dot, (None, 0))
        nested = jax.vmap(over_weights, (0, None))(x, stack)
        return jax.vmap(dot, (0, None))(x, w), nested, mx.scaled_matmul(short, stack)

    shared, nested, batched = products(first, stack)
    assert_product(shared, x, a)
    for i, exact in enumerate([a, b]):
        assert_product(nested[:, i], x, exact)
        assert_product(batched[i], short[i], exact)
    w = mx.quantize(normal(K, N), "nvfp4", 0)
    dx = jax.jit(jax.grad(lambda x: dot(x, w).sum()))(x[0])
    np.testing.assert_allclose(dx[0], mx.dequantize(w).sum(1), atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_sharded_weights_stay_where_they_are(small_pieces, monkeypatch, kind, rows):
    monkeypatch.setattr(packed, "SMALLEST", K * N // 2)
    types = (getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto")),)
    mesh = jax.make_mesh((2,), ("x",), axis_types=types, devices=jax.devices("cpu")[:2])
    (w, exact), x, columns = weights("mxfp4"), normal(rows, K), P(None, "x")
    manual = jax.shard_map(dot, mesh=mesh, in_specs=(P(), columns), out_specs=columns)
    with jax.set_mesh(mesh):
        w = jax.device_put(w, NamedSharding(mesh, columns))
        compiled = jax.jit(manual if kind == "Manual" else dot).lower(x, w).compile()
        assert_product(np.asarray(compiled(x, w)), x, exact)
    assert "all-gather" not in compiled.as_text()


def large(format, axis=0):
    weights = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    return jax.eval_shape(lambda w: mx.quantize(w, format, axis), weights)


@pytest.mark.parametrize(
    ("function", "x", "axis"),
    [
        quick_if(True, dot, (1, 4096), 0),
        quick_if(True, jax.vmap(dot, (0, None)), (16, 1, 4096), 0),
        quick_if(False, dot, (64, 4096), 0),
        quick_if(False, lambda x, w: mx.scaled_matmul(w, x.astype(jnp.float16)), (4096, 6), 1),
    ],
    ids=["one row", "mapped rows", "many rows", "on the left"],
)
def test_large_weights_are_never_stored_decoded(function, x, axis):
    x = jax.ShapeDtypeStruct(x, jnp.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(function).lower(x, large("mxfp4", axis)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 4096 // 2


@pytest.mark.parametrize(
    ("rows", "platform", "dots"),
    [(1, "cpu", False), (1, "cuda", False), (6, "cuda", True)],
)
def test_one_row_needs_no_matmul_and_a_gpu_no_loop(rows, platform, dots):
    traced = jax.jit(dot).trace(normal(rows, 4096), large("nvfp4"))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.dot_general" in text) == dots and "dynamic_update_slice" not in text


@pytest.mark.parametrize("rows", [1, quick_if(False, 6)])
def test_a_loop_over_tokens_does_not_decode_the_weights_before_it_starts(rows):
    def generate(x, w):
        return jax.lax.scan(lambda x, _: (dot(x, w), None), x, length=4)[0]

    compiled = jax.jit(generate).lower(normal(rows, 4096), large("mxfp4")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 4096 // 2
    assert re.search(r" call\(.*mx_(decoding_sum|operand)", compiled.as_text())


@pytest.mark.exhaustive
def test_layers_are_decoded_one_at_a_time():
    weights = [mx.quantize(normal(256, 256), "mxfp4", 0)] * 4
    model = jax.jit(lambda x, weights: functools.reduce(dot, weights, x))
    compiled = model.lower(normal(6, 256), weights).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 256 * 256 * 4
