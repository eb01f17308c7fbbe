import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import mxjax as mx
from tests.nnx.test_streams import RECIPE, X, assert_independent
from tests.support import MATMUL, assert_same_bits, count_matmuls, normal, quick_if
from tests.training.test_dot import FP4, dot_with, three_products

pytestmark = pytest.mark.usefixtures("standard_promotion")

KEY = jax.random.key(0)
WEIGHTS_ONLY = mx.recipes.qat("mxfp4")
SIZES = {"b": 2, "t": 3, "d": 40, "f": 5, "h": 2, "x": 1}


def operands(subscripts):
    terms = subscripts.split("->")[0].replace("...", "b").split(",")
    return [normal(*(SIZES[n] for n in term), seed=i) for i, term in enumerate(terms)]


@pytest.mark.parametrize(
    ("subscripts", "axis"),
    [
        ("btd,df->btf", 0),
        ("btd,fd->fbt", 1),
        ("btd,bdf->tbf", 1),
        ("...td,...fd->...ft", 2),
        ("td,df", 0),
        ("bthd,dx->tx", 0),
        ("ttd,d->t", 0),
    ],
)
def test_einsum_and_transform_take_the_second_operand_for_the_weights(subscripts, axis):
    x, w = operands(subscripts)
    expected = np.einsum(subscripts, x, mx.fake_quantize(w, "mxfp4", axis))
    transformed = mx.transform(functools.partial(jnp.einsum, subscripts), WEIGHTS_ONLY)
    for y in (mx.einsum(subscripts, x, w, recipe=WEIGHTS_ONLY), transformed(x, w)):
        np.testing.assert_allclose(y, expected, atol=2e-5, strict=True)


def test_einsum_broadcasts_chains_and_takes_packed_weights():
    x, w, v = normal(2, 3, 40), normal(1, 40, 32), normal(32, 4)
    first = mx.einsum("btd,bdf->btf", x, w, recipe=FP4)
    assert_same_bits(first, mx.einsum("btd,df->btf", x, mx.quantize(w[0], "mxfp4", 0), recipe=FP4))
    chain = mx.einsum("btd,df,fg->btg", x, w[0], v, recipe=FP4)
    assert_same_bits(chain, mx.einsum("btf,fg->btg", first, v, recipe=FP4))
    with pytest.raises(ValueError, match="two operands"):
        mx.einsum("ii", v, recipe=FP4)
    with pytest.raises(ValueError, match="needs 2 axes"):
        mx.einsum("td,df", x, v, recipe=FP4)


def sharded(dot, kind=AxisType.Auto):
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
    return jax.shard_map(dot, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))


def scan(dot, x, w):
    carry, ys = lax.scan(lambda c, s: (dot(c, w) / s, c), x, jnp.float32([4, 8]), reverse=True)
    return carry + ys[0]


WRAPPERS = {
    "jit": lambda dot, x, w: jax.jit(dot)(jax.nn.relu(x), w),
    "scan": scan,
    "cond": lambda dot, x, w: lax.cond(x[0, 0] < 9, dot, lambda x, w: x, x, w),
    "remat": lambda dot, x, w: jax.checkpoint(dot)(x, w),
    "shard_map": lambda dot, x, w: sharded(dot)(x, w),
    "nested": lambda dot, x, w: sharded(functools.partial(scan, jax.checkpoint(jax.jit(dot))))(
        x, w
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_through_control_flow_with_gradients(name):
    args = normal(128, 32), normal(32, 32), normal(128, 32, seed=1)
    found = mx.transform(functools.partial(WRAPPERS[name], jnp.matmul), FP4)
    expected = functools.partial(WRAPPERS[name], dot_with(FP4))
    assert_same_bits(
        *(jax.jit(functools.partial(three_products, f))(*args) for f in (found, expected))
    )


def test_numpy_arguments_are_quantised_and_python_ones_stay_static():
    def function(x, *, w, mode):
        return x @ w if mode == "multiply" else x

    x, w = normal(4, 32), normal(32, 32)
    assert_same_bits(mx.transform(function, FP4)(x, w=w, mode="multiply"), dot_with(FP4)(x, w))


def test_through_while_and_nothing_stays_patched():
    def loop(dot, x, w):
        return lax.while_loop(lambda y: jnp.abs(dot(y, w)).max() < 500, lambda y: dot(y, w), x)

    x, w, helper = normal(4, 32), normal(32, 32), jax.jit(jnp.matmul)
    before = helper(x, w)
    assert_same_bits(mx.transform(loop, FP4)(helper, x, w), loop(dot_with(FP4), x, w))
    assert_same_bits(helper(x, w), before)


def test_noise_is_fresh_per_matmul_iteration_shard_and_key():
    def function(x, w):
        filled = lax.while_loop(
            lambda s: s[0] < 2,
            lambda s: (s[0] + 1, s[1].at[s[0]].set(x @ w)),
            (0, jnp.stack([x, x])),
        )[1]
        scanned = lax.scan(lambda *_: (None, x @ w), None, length=2)[1]
        shards = sharded(jnp.matmul)(jnp.tile(x, (4, 1)), w).reshape(4, *x.shape)
        return jnp.concatenate([jnp.stack([x @ w, x @ w]), filled, scanned, shards])

    run = jax.jit(lambda key: mx.transform(function, RECIPE)(X, jnp.eye(32), rounding_key=key))
    assert_independent([run(key) for key in jax.random.split(KEY)])
    with pytest.raises(ValueError, match="rounding_key="):
        mx.transform(jnp.matmul, RECIPE)(X, X.T)


def test_linen_modules_are_chosen_by_name():
    model, x = nn.Sequential([nn.Conv(32, 3), nn.Dense(32), nn.Dense(8)]), normal(2, 5, 32)
    variables = jax.jit(model.init)(KEY, x)

    def count(recipe, **options):
        return count_matmuls(mx.transform(model.apply, recipe, **options), variables, x)

    assert count(FP4) == (3, 0)
    assert count(FP4, exclude="layers_2") == (2, 1)
    assert count({"layers_1": FP4}) == (1, 2)
    with pytest.raises(ValueError, match="matches no layer"):
        count(FP4, exclude=["lm_head"])


def test_a_convolution_in_any_layout():
    x, w = np.sign(normal(2, 3, 6, 5)), np.sign(normal(4, 3, 2, 3))
    convolve = functools.partial(lax.conv, window_strides=(2, 1), padding="SAME")
    np.testing.assert_array_equal(mx.transform(convolve, FP4)(x, w), convolve(x, w))


@pytest.mark.parametrize("kind", ["vjp", "jvp"])
def test_a_custom_derivative_is_kept_around_a_quantised_value(kind):
    special = getattr(jax, f"custom_{kind}")(jnp.matmul)
    if kind == "vjp":
        special.defvjp(lambda x, w: (x @ w, w), lambda w, dy: (7 * dy, 0 * w))
    else:
        special.defjvp(lambda primals, tangents: (jnp.matmul(*primals), 7 * tangents[0]))
    quantised, x, w = mx.transform(special, FP4), normal(32, 32), normal(32, 32, seed=1)
    y, dx, _ = jax.jit(functools.partial(three_products, quantised))(x, w, x)
    assert_same_bits((y, dx), (dot_with(FP4)(x, w), 7 * x))
    assert list(quantised.report(x, w).converted.values()) == [mx.Recipe(FP4.forward)]


def test_what_cannot_be_rebuilt_is_an_error_unless_it_is_excluded():
    def function(x, w):
        with jax.named_scope("solver"):
            y = lax.custom_linear_solve(lambda v: w @ v, x[0], lambda _, b: b / 2)
        return (x + y) @ w

    x = normal(32, 32)
    with pytest.raises(ValueError, match=r"'solver' \(custom_linear_solve\)"):
        mx.transform(function, FP4)(x, x)
    assert "cannot be rebuilt" in mx.transform(function, FP4).report(x, x).skipped["solver"]
    y = mx.transform(function, FP4, exclude="solver")(x, x)
    assert_same_bits(y, dot_with(FP4)(x + x[0] / 2, x))


def test_a_function_with_nothing_to_quantise_says_so():
    x = normal(4, 4)
    with pytest.raises(ValueError, match="no unquantised matmul"):
        mx.transform(lambda x: mx.dot_general(x, x, MATMUL, recipe=FP4), FP4)(x)
    with pytest.warns(UserWarning, match="Nothing is quantised"):
        mx.transform(lambda x: (jnp.outer(x[0], x[1]), x.astype(int) @ x.astype(int)), FP4)(x)


def test_the_next_checkpoint_primitive():
    x, w = normal(4, 32), normal(32, 32)
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        y = mx.transform(jax.checkpoint(lambda x, w: x @ w), FP4)(x, w)
    finally:
        jax.config.update("jax_remat3", before)
    assert_same_bits(y, dot_with(FP4)(x, w))


def test_a_while_loop_with_a_condition_for_each_example():
    def loops(dot, x, w):
        def loop(y):
            return lax.while_loop(lambda y: jnp.abs(y).max() < 100, lambda y: dot(y, w), y)

        return jax.vmap(loop)(x)

    x, w = normal(3, 2, 32) * np.float32([1e-3, 1, 1e3])[:, None, None], normal(32, 32)
    assert_same_bits(mx.transform(loops, FP4)(jnp.matmul, x, w), loops(dot_with(FP4), x, w))


def test_an_eager_scan_compiles_once_and_still_sees_what_has_changed(caplog):
    held = {"w": jnp.asarray(normal(2, 32, 32)), "gain": 1.0}

    def layers(dot, x):
        def layer(x, w):
            return jax.nn.relu(dot(x, w)) * held["gain"], None

        return lax.scan(layer, x, held["w"])[0]

    quantised, x = mx.transform(layers, FP4), normal(4, 32)
    quantised(jnp.matmul, x)
    held["w"] = held["w"] * 3
    with jax.log_compiles():
        y = quantised(jnp.matmul, x)
    assert "Compiling" not in caplog.text
    assert_same_bits(y, layers(dot_with(FP4), x))
    held["gain"] = 2.0
    assert_same_bits(quantised(jnp.matmul, x), 4 * y)


def by_hand(q, k, v):
    logits = jnp.where(np.tri(32, dtype=bool), q[0, :, 0] @ k[0, :, 0].T, -jnp.inf)
    return (v[0, :, 0].T @ jax.jit(jax.nn.softmax)(logits).T).T[None, :, None]


@pytest.mark.parametrize(
    "attend", [functools.partial(jax.nn.dot_product_attention, is_causal=True), by_hand]
)
def test_a_huge_later_value_changes_no_earlier_output(attend):
    """Blocks along the sequence would flush the ones to zero."""
    q, v = normal(1, 32, 1, 32), np.ones((1, 32, 1, 32), np.float32)
    later = v.copy()
    later[0, 31] = 2**20
    run = jax.jit(mx.transform(attend, mx.recipes.mxfp8(), attention=True))
    assert_same_bits(run(q, q, later)[0, :31], run(q, q, v)[0, :31])
    np.testing.assert_allclose(run(q, q, later)[0, :31], 1, atol=0.07)


@pytest.mark.parametrize(
    ("recipe", "limit"),
    [quick_if(True, mx.recipes.mxfp8(), 0.1), quick_if(False, mx.recipes.nvfp4(), 0.35)],
)
def test_attention_and_its_gradients_are_near_the_exact_ones(recipe, limit):
    q, k, v = (normal(2, 40, 2, 32, seed=seed) for seed in range(3))
    v[:, 5] = 0  # Such a token must neither set a scale nor lose its gradient.
    quantised = mx.transform(jax.nn.dot_product_attention, recipe, attention=True)

    def results(attend):
        y, pull = jax.vjp(attend, q, k, v)
        dq, dk, dv = pull(normal(*y.shape, seed=3))
        return y, dq, dk, dv, dv[:, 5]

    found = jax.jit(lambda: results(functools.partial(quantised, rounding_key=KEY)))()
    for a, b in zip(found, results(jax.nn.dot_product_attention), strict=True):
        assert 0.01 < np.linalg.norm(a - b) / np.linalg.norm(b) < limit


def test_attention_can_be_left_and_a_router_is_not_attention():
    def function(x, w):
        gates = jax.nn.softmax(x @ w[:, :4])
        return by_hand(*[((x * gates[:, :1]) @ w)[None, :, None]] * 3)

    assert count_matmuls(mx.transform(function, FP4), *[normal(32, 32)] * 2) == (
        2,
        2,
    )
