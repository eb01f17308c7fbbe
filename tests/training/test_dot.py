import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import mxjax as mx
from tests import reference
from tests.support import MATMUL, assert_same_bits, normal

FP4 = mx.recipes.ocp("mxfp4")
DIMENSIONS = [
    ((2, 3, 40), (40, 5), (((2,), (0,)), ((), ()))),
    ((40, 3), (5, 40), (((0,), (1,)), ((), ()))),
    ((3, 2, 40), (40, 5, 2), (((2,), (0,)), ((1,), (2,)))),
    ((3, 4, 32), (4, 32, 2, 5), (((1, 2), (0, 1)), ((), ()))),
    ((40,), (40,), (((0,), (0,)), ((), ()))),
    ((3,), (4,), (((), ()), ((), ()))),
]


def three_products(dot, x, w, dy):
    y, pull = jax.vjp(dot, x, w)
    return y, *pull(dy)


def dot_with(recipe, dimensions=MATMUL, **kwargs):
    return lambda x, w: mx.dot_general(x, w, dimensions, recipe=recipe, **kwargs)


def rounded(x, quantizer, axis):
    if quantizer is None:
        return np.asarray(x, float)
    name = quantizer.format.name
    codes = reference.quantize(x, name, axis, quantizer.scale_rule, per_row=quantizer.per_row)
    return reference.dequantize(*codes, name, axis).astype(float)


def assert_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5, strict=False)


ROWS = mx.Quantizer("nvfp4", per_row=True)
MIXED = (
    mx.Matmul("mxfp8", "mxfp4"),
    mx.Matmul("mxfp8_e5m2", "mxint8"),
    mx.Matmul(ROWS, "mxfp6_e2m3"),
)


@pytest.mark.parametrize(
    "recipe",
    [
        mx.Recipe(),
        FP4,
        mx.recipes.ocp("nvfp4"),
        mx.recipes.ocp(ROWS),
        mx.recipes.mxfp8(),
        mx.recipes.qat("mxfp4"),
        mx.recipes.qat("nvfp4", "mxfp8"),
        mx.Recipe(*MIXED),
        mx.Recipe(*MIXED, backward_from="forward"),
    ],
)
@pytest.mark.exhaustive
def test_each_operand_is_blocked_along_its_own_contraction(recipe):
    x, w, dy = normal(37, 70), normal(70, 16), normal(37, 16)
    found = three_products(dot_with(recipe), x, w, dy)
    xq, wq = rounded(x, recipe.forward.lhs, 1), rounded(w, recipe.forward.rhs, 0)
    if recipe.backward_from == "forward":
        x, w = xq, wq
    dx = rounded(dy, recipe.dgrad.lhs, 1) @ rounded(w, recipe.dgrad.rhs, 1).T
    dw = rounded(x, recipe.wgrad.lhs, 0).T @ rounded(dy, recipe.wgrad.rhs, 0)
    assert_close(found, (xq @ wq, dx, dw))


def test_published_recipes():
    rceil = mx.Matmul(*[mx.Quantizer("mxfp8_e4m3", "rceil")] * 2)
    assert mx.recipes.mxfp8() == mx.Recipe(rceil, rceil, rceil)
    assert mx.recipes.qat("mxfp4", "mxfp8").forward == mx.Matmul("mxfp8", "mxfp4")
    assert hash(mx.recipes.ocp("mxfp4")) == hash(FP4)


@pytest.mark.parametrize(("left", "right", "dimensions"), DIMENSIONS)
@pytest.mark.exhaustive
def test_any_dimension_numbers(left, right, dimensions):
    # MXFP4 holds these values exactly, however they are blocked.
    x, w = np.sign(normal(*left)), np.sign(normal(*right, seed=1)) * 3
    plain = functools.partial(jax.lax.dot_general, dimension_numbers=dimensions)
    dy = np.sign(normal(*plain(x, w).shape))
    expected = three_products(plain, x, w, dy)
    assert_close(three_products(dot_with(FP4, dimensions), x, w, dy), expected)
    if contracted := dimensions[0][1]:
        frozen = mx.quantize(w, "mxfp4", contracted[-1])
        y, pull = jax.vjp(lambda x: dot_with(FP4, dimensions)(x, frozen), x)
        assert_close((y, *pull(dy)), expected[:2])


def test_batch_and_sequence_are_flattened_for_wgrad():
    x, w, dy = normal(3, 20, 32), normal(32, 8), normal(3, 20, 8)
    dw = three_products(dot_with(FP4, DIMENSIONS[0][2]), x, w, dy)[2]
    assert_same_bits(dw, three_products(dot_with(FP4), x.reshape(60, 32), w, dy.reshape(60, 8))[2])


def test_ragged_axes_equal_explicit_padding():
    x, w, dy = normal(5, 64), normal(64, 16), normal(5, 16)
    padded = [np.pad(t, [(0, -n % 32) for n in t.shape]) for t in (x, w, dy)]
    y, dx, dw = three_products(dot_with(FP4), *padded)
    assert_same_bits(three_products(dot_with(FP4), x, w, dy), (y[:5, :16], dx[:5], dw[:, :16]))


def test_an_expert_without_tokens_gets_a_zero_gradient():
    _, dx, dw = three_products(dot_with(FP4), normal(0, 64), normal(64, 16), normal(0, 16))
    assert dx.shape == (0, 64)
    assert_same_bits(dw, np.zeros((64, 16), np.float32))


@pytest.mark.parametrize("gradient", ["identity", "clip"])
def test_qat_is_fake_quantize_and_a_matmul(gradient):
    q = mx.Quantizer("mxfp4", gradient=gradient)
    args = normal(20, 64), normal(64, 16), normal(20, 16)

    def plain(x, w):
        return jnp.dot(mx.fake_quantize(x, q), mx.fake_quantize(w, q, 0), precision="highest")

    assert_close(
        three_products(dot_with(mx.recipes.qat(q, q)), *args), three_products(plain, *args)
    )


@pytest.mark.parametrize("quantizer", ["mxfp4", "nvfp4", ROWS], ids=str)
def test_a_frozen_weight_stays_packed(quantizer):
    x, w, dy = normal(4, 64), normal(64, 48), normal(4, 48)
    dot, frozen = dot_with(mx.recipes.qat(quantizer, "mxfp8")), mx.quantize(w, quantizer, axis=0)
    y, pull = jax.vjp(lambda x: dot(x, frozen), x)
    assert_same_bits(y, dot(x, w))
    assert_close(pull(dy), [dy @ np.asarray(mx.dequantize(frozen), float).T])
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pull)) <= frozen.nbytes + x.nbytes
    flipped = dot_with(mx.Recipe(), (((0,), (1,)), ((), ())))(frozen, x)
    assert_close([flipped], [np.asarray(mx.dequantize(frozen), float).T @ x.T])


def test_types():
    x, w = normal(4, 32).astype(jnp.bfloat16), normal(32, 8)
    found = three_products(dot_with(FP4), x, w, normal(4, 8))
    assert [t.dtype for t in found] == [np.float32, jnp.bfloat16, np.float32]
    assert dot_with(FP4)(x, w.astype(x.dtype)).dtype == jnp.bfloat16
    assert dot_with(FP4, preferred_element_type=np.float16)(x, w).dtype == np.float16


def test_transformations():
    x, w, dy = normal(3, 32, 64), normal(64, 16), normal(3, 32, 16)
    step = functools.partial(three_products, dot_with(FP4))
    expected = jax.tree.map(lambda *t: np.stack(t), *[step(x[i], w, dy[i]) for i in range(3)])
    assert_same_bits(jax.jit(jax.vmap(step, (0, None, 0)))(x, w, dy), expected)
    remat = functools.partial(three_products, jax.checkpoint(dot_with(FP4)))
    assert_same_bits(jax.lax.map(lambda t: remat(t[0], w, t[1]), (x, dy)), expected)
    jax.export.export(jax.jit(step), platforms=["cpu", "cuda", "rocm"])(x[0], w, dy[0])


def test_second_derivatives_go_straight_through():
    x, w = normal(4, 32), normal(32, 8)
    inner = jax.grad(lambda x, w: dot_with(FP4)(x, w).sum())
    assert (jax.grad(lambda w: inner(x, w).sum())(w) == 4).all()
    packed = jax.grad(lambda x, w: dot_with(mx.recipes.qat("mxfp4"))(x, w).sum())
    with pytest.raises(TypeError, match="no second derivative"):
        jax.grad(lambda w: packed(x, w).sum())(w)


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("recipe", [FP4, mx.recipes.qat("mxfp4", "mxfp4")])
@pytest.mark.exhaustive
def test_data_parallel(how, recipe):
    x, w, dy = normal(128, 64), normal(64, 16), np.sign(normal(128, 16))
    expected = three_products(dot_with(recipe), x, w, dy)
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("x",), axis_types=(kind,), devices=jax.devices("cpu"))
    dot = dot_with(recipe)
    if how == "shard_map":
        dot = jax.shard_map(dot, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    with jax.set_mesh(mesh):
        x, dy = jax.device_put((x, dy), NamedSharding(mesh, P("x")))
        assert_same_bits(jax.jit(functools.partial(three_products, dot))(x, w, dy), expected)


def test_mistakes():
    x, sr = normal(32, 32), mx.Quantizer("mxfp4", rounding="stochastic")
    with pytest.raises(ValueError, match="needs a key"):
        dot_with(mx.Recipe(wgrad=mx.Matmul(None, sr)))(x, x)
    with pytest.raises(TypeError, match=r"recipes.ocp\('mxfp4'\)"):
        dot_with("mxfp4")(x, x)
    with pytest.raises(TypeError, match="Matmul"):
        mx.Recipe(forward="mxfp4")
    with pytest.raises(ValueError, match="axis=-2"):
        dot_with(FP4)(x, mx.quantize(x, "mxfp4"))
    with pytest.raises(TypeError, match="contracting dimensions"):
        dot_with(FP4)(x, x[:5])
    with pytest.raises(ValueError, match="Merge those axes"):
        dot_with(FP4, DIMENSIONS[3][2])(normal(3, 4, 8), mx.quantize(normal(4, 8, 5), "mxfp4", 1))
