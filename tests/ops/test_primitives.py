"""The primitives under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import mxjax as mx
from tests.support import assert_same_bits, normal

SR = mx.Quantizer("nvfp4", rounding="stochastic")
CLIP = mx.Quantizer("mxfp4", gradient="clip")


def everything(x):
    """All four primitives, row by row. The sums of FP4 products are exact."""
    q = mx.quantize(x, "mxfp4")
    w = mx.quantize(jnp.asarray(normal(64, 8)), "mxfp4", axis=0)
    return q, mx.dequantize(q), mx.fake_quantize(x, CLIP), mx.scaled_matmul(q, w)


def mesh_of(kind):
    return jax.make_mesh((4,), ("x",), axis_types=(kind,), devices=jax.devices("cpu"))


def test_each_is_one_equation():
    x, key = normal(32, 32), jax.random.key(0)
    a, b = mx.quantize(x, "mxfp4"), mx.quantize(x, "mxfp8", 0)
    jaxprs = {
        "mx_quantize": jax.make_jaxpr(lambda x, key: mx.quantize(x, SR, key=key))(x, key),
        "mx_fake_quantize": jax.make_jaxpr(lambda x: mx.fake_quantize(x, CLIP))(x),
        "mx_dequantize": jax.make_jaxpr(mx.dequantize)(a),
        "mx_scaled_matmul": jax.make_jaxpr(mx.scaled_matmul)(a, b, x),
    }
    for name, jaxpr in jaxprs.items():
        assert [eqn.primitive.name for eqn in jaxpr.eqns] == [name]


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: jax.jit(jax.checkpoint(f))])
def test_same_bits_under(wrap):
    x = normal(8, 64)
    assert_same_bits(wrap(everything)(x), everything(x))


def test_same_bits_under_vmap_and_scan():
    x = normal(2, 3, 8, 64)
    expected = everything(x)
    assert_same_bits(jax.vmap(jax.vmap(everything))(x), expected)
    assert_same_bits(jax.vmap(jax.vmap(everything), in_axes=3)(np.moveaxis(x, 0, 3)), expected)
    assert_same_bits(jax.lax.map(jax.vmap(everything), x), expected)


@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0), (0, None)])
def test_vmap_is_a_loop_over_keys_and_tensor_scales(in_axes):
    def f(x, key):
        return mx.fake_quantize(x, SR, axis=0, key=key)

    x, keys = normal(3, 20, 5), jax.random.split(jax.random.key(0), 3)
    args = [arg if axis == 0 else arg[0] for arg, axis in zip((x, keys), in_axes, strict=True)]
    loop = [f(x[i * (in_axes[0] == 0)], keys[i * (in_axes[1] == 0)]) for i in range(3)]
    assert_same_bits(jax.vmap(f, in_axes)(*args), np.stack(loop))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_shard_map(wrap):
    x, mesh = normal(8, 64), mesh_of(AxisType.Auto)
    mapped = jax.shard_map(everything, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    assert_same_bits(wrap(mapped)(x), everything(x))
    gradient = wrap(jax.grad(lambda x: mapped(x)[2].sum()))(x)
    assert_same_bits(gradient, jax.grad(lambda x: everything(x)[2].sum())(x))
    with pytest.raises(ValueError, match="out_specs"):
        wrap(jax.shard_map(everything, mesh=mesh, in_specs=P("x"), out_specs=P()))(x)


def test_shards_of_a_shard_map_get_their_own_noise():
    def f(x, key):
        return mx.fake_quantize(x, SR, key=key)

    mapped = jax.shard_map(f, mesh=mesh_of(AxisType.Auto), in_specs=(P("x"), P()), out_specs=P("x"))
    y = jax.jit(mapped)(np.tile(normal(1, 256), (4, 1)), jax.random.key(0))
    assert len(np.unique(y, axis=0)) == 4


@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=str)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.exhaustive
def test_same_bits_on_any_sharding(kind, spec):
    def f(x, key):
        a, b = mx.quantize(x, "mxfp4"), mx.quantize(x.T, "mxfp4", axis=0)
        others = mx.quantize(x, SR, key=key), mx.quantize(x, mx.Quantizer("mxfp6_e2m3", "search"))
        return others, [mx.dequantize(q) for q in others], mx.scaled_matmul(a, b)

    x, key, mesh = normal(8, 128), jax.random.key(0), mesh_of(kind)
    expected = f(x, key)
    with jax.set_mesh(mesh):
        assert_same_bits(jax.jit(f)(jax.device_put(x, NamedSharding(mesh, spec)), key), expected)


def test_export_with_symbolic_shapes():
    def f(x):
        noisy = mx.fake_quantize(x, SR, key=jax.random.key(0))
        q = mx.quantize(x, "mxfp4")
        return q.codes, mx.dequantize(q), noisy, mx.scaled_matmul(q, mx.quantize(x.T, "mxfp4", 0))

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 32*k"), np.float32)
    exported = jax.export.export(jax.jit(f), platforms=["cpu", "cuda", "rocm"])(shape)
    x = normal(3, 64)
    assert_same_bits(jax.export.deserialize(exported.serialize()).call(x), f(x))


def test_an_export_can_return_an_mxarray():
    x = normal(8, 64)
    exported = jax.export.export(jax.jit(everything))(x)
    assert_same_bits(jax.export.deserialize(exported.serialize()).call(x), everything(x))


def test_identity_gradient_is_exact():
    x, dot = np.float32([0.3, 1e9, np.inf, -7]), np.float32([1, 2, 3, 1e-30])
    assert_same_bits(jax.jvp(lambda x: mx.fake_quantize(x, "mxfp4"), [x], [dot])[1], dot)
    assert_same_bits(jax.vjp(lambda x: mx.fake_quantize(x, "mxfp4"), x)[1](dot)[0], dot)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_clip_gradient(wrap):
    x = normal(3, 4, 32)
    scale = 2.0 ** (np.floor(np.log2(np.abs(x).max(-1, keepdims=True))) - 2)
    inside = (np.abs(x) / scale < 6).astype(np.float32)
    assert 0 < inside.mean() < 1
    f = wrap(lambda x: mx.fake_quantize(x, CLIP))
    assert_same_bits(jax.vmap(jax.grad(lambda x: f(x).sum()))(x), inside)
    assert_same_bits(jax.grad(lambda x: jax.vmap(f, in_axes=1)(x).sum())(x), inside)
    second = jax.grad(lambda x: jax.grad(lambda x: (f(x) ** 2).sum())(x).sum())(x)
    assert_same_bits(second, 2 * inside)


def test_clip_gradient_under_a_given_tensor_scale():
    def loss(x, g):
        return mx.fake_quantize(x, mx.Quantizer("nvfp4", gradient="clip"), tensor_scale=g).sum()

    dx, dg = jax.grad(loss, (0, 1))(np.float32([3000, -2000]), 1.0)
    assert (dx.tolist(), dg) == ([0, 1], 0)


def test_packed_arrays_are_constants():
    x = normal(4, 32)
    gradient = jax.grad(lambda x: (x * mx.dequantize(mx.quantize(x, "nvfp4"))).sum())(x)
    assert_same_bits(gradient, mx.fake_quantize(x, "nvfp4"))


def test_gradients_of_the_tensor_scale_and_of_c():
    q, w = mx.quantize(normal(4, 32), "nvfp4"), mx.quantize(normal(32, 3), "mxfp4", axis=0)
    for f in (mx.dequantize, lambda q: mx.scaled_matmul(q, w)):
        gradient = jax.grad(lambda q, f=f: f(q).sum(), allow_int=True)(q).tensor_scale
        np.testing.assert_allclose(gradient, f(q).sum() / q.tensor_scale, rtol=1e-5)
    a = mx.quantize(normal(4, 32), "mxfp4")
    assert jax.grad(lambda c: mx.scaled_matmul(a, w, c).sum())(normal(3)).tolist() == [4, 4, 4]
