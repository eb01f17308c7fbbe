"""A user's stages, quantisers and transforms, and the open formats, in recipes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import mxjax as mx
from tests.support import MATMUL, assert_same_bits, normal, quick_if
from tests.training import extensions as own
from tests.training.extensions import QUANTIZERS, REWRITES, everywhere

X, W, DY, KEY = normal(40, 48), normal(48, 24), normal(40, 24), jax.random.key(0)


def products(recipe, x=X, w=W, dy=DY, key=KEY, wrap=lambda f: f):
    y, back = jax.vjp(wrap(lambda x, w: mx.dot_general(x, w, MATMUL, recipe=recipe, key=key)), x, w)
    return y, *back(dy)


def jitted(recipe, *args):
    return jax.jit(functools.partial(products, recipe))(*args)


def scanned(f):
    return lambda x, w: jax.lax.scan(lambda _, x: (None, f(x, w)), None, x[None])[1][0]


def mesh_of(kind):
    return jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))


def mapped(f):
    return jax.shard_map(f, mesh=mesh_of(AxisType.Auto), in_specs=(P("x"), P()), out_specs=P("x"))


def on_explicit_mesh(recipe):
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        return jitted(recipe, *jax.device_put((X, W, DY), NamedSharding(mesh, P("x"))))


def through(wrap):
    return lambda recipe: jax.jit(lambda x, w: products(recipe, x, w, wrap=wrap))(X, W)


def rewritten(recipe):
    quantised = functools.partial(mx.transform(jnp.matmul, recipe), rounding_key=KEY)
    return through(lambda _: quantised)(recipe)


def in_einsum(recipe):
    einsum = functools.partial(mx.einsum, "td,df->tf", recipe=recipe, key=KEY)
    return through(lambda _: einsum)(recipe)


SETTINGS = {
    "eager": products,
    "jit": through(lambda f: f),
    "vmap": through(lambda f: lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, 2 * x]), w)[1]),
    "scan": through(scanned),
    "remat": through(jax.checkpoint),
    "shard_map": through(mapped),
    "explicit": on_explicit_mesh,
    "transform": rewritten,
    "einsum": in_einsum,
    "requantised": lambda r: jitted(dataclasses.replace(r, backward_from="forward"), X, W),
}


def all_at_once(rewrite):
    """Each kind of extension somewhere, or else the built-ins that they stand for."""
    rule, whole, noisy, random = (
        REWRITES[name][not rewrite]
        for name in ("rule", "floats", "noisy packed", "random transform")
    )
    stages = (own.floor_rule, own.truncate, own.inside) if rewrite else (None, "truncate", "clip")
    return mx.Recipe(
        mx.Matmul(mx.Quantizer("mxfp4", *stages), whole["quantizer"]),
        mx.Matmul(noisy["quantizer"], None),
        mx.Matmul(None, rule["quantizer"], transform=random["transform"]),
    )


@pytest.mark.parametrize("setting", [quick_if(s == "jit", s) for s in SETTINGS])
def test_a_mixture_of_rewrites_gives_the_built_ins_bits(setting):
    assert_same_bits(*(SETTINGS[setting](all_at_once(rewrite)) for rewrite in (True, False)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_in_all_six_operands_gives_the_built_ins_bits(name):
    assert_same_bits(*(jitted(everywhere(**options), X, W) for options in REWRITES[name]))


@pytest.mark.exhaustive
def test_rewrites_give_the_built_ins_bits_on_a_device():
    def forward(lhs, rhs, transform):
        recipe = mx.Recipe(mx.Matmul(lhs, rhs, "blackwell", transform))
        return mx.dot_general(X, W, MATMUL, recipe=recipe, key=KEY)

    assert_same_bits(
        forward(
            mx.Quantizer("mxfp4", own.floor_rule, own.truncate),
            own.noisy_packed,
            own.Wrapped(mx.Hadamard(32)),
        ),
        forward(mx.Quantizer("mxfp4", rounding="truncate"), own.NOISY, mx.Hadamard(32)),
    )


def test_a_device_refuses_floats():
    with pytest.raises(ValueError, match="Return an MXArray"):
        products(everywhere(own.floats, hardware="blackwell"))


@pytest.mark.exhaustive
def test_a_rounding_gets_new_noise_from_each_key_and_for_each_operand():
    coin = mx.Quantizer(mx.Format("e2m1"), "unit", own.coin)
    recipe, between = everywhere(coin), np.full((32, 32), 2.5, np.float32)
    run = jax.jit(functools.partial(products, recipe))
    first, again, second = (run(between, between, between, jax.random.key(i)) for i in (0, 0, 1))
    assert_same_bits(first, again)
    assert len({np.asarray(t).tobytes() for t in (*first, *second)}) == 6
    np.testing.assert_allclose(np.mean(first), 32 * 2.5**2, rtol=0.02)
    with pytest.raises(ValueError, match="needs a key"):
        products(recipe, key=None)


def assert_product(found, a, b):
    a, b = np.asarray(a, float), np.asarray(b, float)
    assert np.all(abs(found - a @ b) <= 2**-21 * (abs(a) @ abs(b)))


@pytest.mark.parametrize("name", [quick_if(n == "oblong tiles", n) for n in QUANTIZERS])
def test_open_formats_multiply_their_decoded_operands(name):
    def decoded(x, axis):
        return mx.dequantize(mx.quantize(x, QUANTIZERS[name], axis))

    y, dx, dw = jitted(everywhere(QUANTIZERS[name]), X, W)
    assert_product(y, decoded(X, 1), decoded(W, 0))
    assert_product(dx, decoded(DY, 1), decoded(W, 1).T)
    assert_product(dw, decoded(X, 0).T, decoded(DY, 0))


def halves(x, axis=None, key=None):
    return jnp.round(2 * x) / 2


def test_plain_functions_of_a_users_match_numpy():
    def slope(scaled, element):
        return jnp.full_like(scaled, 0.25)

    x, w, dy = (np.round(2 * t) / 2 for t in (X, W, DY))
    recipe = everywhere(halves, own.Roll(pad=2))
    for found, expected in zip(jitted(recipe, X, W), (x @ w, dy @ w.T, x.T @ dy), strict=True):
        np.testing.assert_array_equal(found, expected)
    sloped = mx.Recipe(mx.Matmul(None, mx.Quantizer("mxfp4", gradient=slope)))
    np.testing.assert_array_equal(jitted(sloped, x, w, dy)[2], x.T @ dy / 4)


@pytest.mark.exhaustive
def test_ideal_arithmetic_takes_an_unquantised_operand():
    y = mx.dot_general(X, W, MATMUL, recipe=mx.Recipe(mx.Matmul(None, "mxfp4", hardware="ideal")))
    exact = X.astype(float) @ np.asarray(mx.fake_quantize(W, "mxfp4", 0), float)
    assert_same_bits(y, exact.astype(np.float32))


def test_annotations_may_name_what_is_not_imported():
    def rule(blocks: Absent, format):  # noqa: F821
        return abs(blocks).max(-1) / 4

    def layer(x: Absent, w: Absent):  # noqa: F821
        return x @ w

    quantised = mx.transform(layer, mx.recipes.ocp(mx.Quantizer("mxfp4", rule)), weights=["w"])
    assert quantised(jnp.full(32, 1.0), jnp.full(32, 2.0)) == 64


def test_the_same_function_is_not_traced_again():
    calls = []

    def counted(function):
        return lambda *args: calls.append(function) or function(*args)

    rule, whole = counted(own.floor_rule), counted(lambda x, axis, key: x)

    def run():
        recipe = mx.Recipe(mx.Matmul(mx.Quantizer("mxfp4", rule), whole))
        mx.dot_general(X, W, MATMUL, recipe=recipe)
        return len(calls)

    assert run() == run() > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("setting", ["shard_map", "explicit"])
def test_functions_that_know_nothing_of_sharding_run_sharded(setting):
    def sorted_halves(x, axis, key):
        return halves(jnp.take_along_axis(jnp.sort(x, axis), x.argsort(axis).argsort(axis), axis))

    x, w, dy = map(np.asarray, map(halves, (X, W, DY)))
    found = SETTINGS[setting](everywhere(sorted_halves, own.Roll(pad=2)))
    for a, b in zip(found, (x @ w, dy @ w.T, x.T @ dy), strict=True):
        np.testing.assert_array_equal(a, b)


@dataclasses.dataclass(frozen=True)
class Truncating(own.Roll):
    def __call__(self, x, axis, key=None):
        return x[1:]


def scalar(*args):
    return jnp.float32(1)


def integers(x, *args):
    return x.astype(jnp.int32)


def across(x, axis, key):
    return mx.quantize(x, "mxfp4", -3 - axis)


def halved(x, axis, key):
    return mx.quantize(x[::2], "mxfp4", axis)


@pytest.mark.parametrize("matmul", ["forward", "dgrad", "wgrad"])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lhs": scalar}, ValueError, "quantiser scalar must return shape"),
        ({"rhs": integers}, TypeError, "quantiser integers must return an array of floats"),
        ({"lhs": across}, ValueError, "quantiser across returned .* Quantise it with axis"),
        ({"rhs": halved}, ValueError, "quantiser halved returned .* It has shape"),
        ({"lhs": mx.Quantizer("mxfp4", scalar)}, ValueError, "scale rule scalar must return"),
        ({"rhs": mx.Quantizer("mxfp4", rounding=integers)}, TypeError, "rounding integers must"),
        ({"transform": Truncating()}, ValueError, r"transform Truncating\(.*\) must return shape"),
    ],
)
def test_a_wrong_result_names_its_function(matmul, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: products(mx.Recipe(**{matmul: mx.Matmul(**options)})))


def test_a_quantiser_of_one_shape_is_told_to_say_that_it_needs_a_key():
    def fussy(x, axis, key):
        return x + jax.random.normal(key, X.shape)

    def trace():
        return jax.eval_shape(lambda: products(mx.Recipe(mx.Matmul(fussy))))

    with pytest.raises(TypeError, match="give it the attribute stochastic=True"):
        trace()
    fussy.stochastic = True
    assert trace()[0].shape == DY.shape


def test_what_is_no_transform_or_cannot_be_hashed_is_refused():
    with pytest.raises(TypeError, match="__call__, inverse and stochastic"):
        mx.Matmul(transform=scalar)
    with pytest.raises(TypeError, match="must be hashable"):
        mx.Matmul(transform=own.Roll([1]))


def signs(x, axis, key):
    """It has one scale for the tensor, and no zero."""
    return jnp.where(x < 0, -1.0, 1.0) * abs(x).mean()


def lifted(x, axis, key):
    """It has tiles and a tensor scale, and moves zeros."""
    return mx.quantize(x + 0.1, mx.Format("e2m1", (16, 16), "e4m3", True), axis)


CAUSAL = {name: everywhere(quantizer) for name, quantizer in QUANTIZERS.items()} | {
    "signs": everywhere(signs, own.Roll()),
    "lifted": everywhere(lifted),
    "device": everywhere(own.packed, hardware="blackwell"),
    "rule": everywhere(mx.Quantizer("mxfp4", own.floor_rule, own.coin)),
}


def attention(q, k, v):
    mask = np.tril(np.ones((len(q), len(k)), bool))
    return jax.nn.softmax(jnp.where(mask, q @ k.T / 6, -jnp.inf)) @ v


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("name", [quick_if(n == "signs", n) for n in CAUSAL])
def test_no_masked_token_changes_another(name):
    quantised = mx.transform(attention, CAUSAL[name], attention=True)
    run = jax.jit(functools.partial(quantised, rounding_key=KEY))
    before = normal(3, 12, 32)
    after = np.concatenate([before[:, :7], 50 * normal(3, 5, 32)], 1)
    first, second = np.asarray(run(*before)), np.asarray(run(*after))
    assert_same_bits(first[:7], second[:7])
    assert (first[7:] != second[7:]).any()
    assert np.corrcoef(first.ravel(), np.ravel(jax.jit(attention)(*before)))[0, 1] > 0.4
