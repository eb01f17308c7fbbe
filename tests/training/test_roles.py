"""What `transform` takes for weights, for attention, and for neither."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu, softmax

import mxjax as mx
from tests.support import assert_same_bits, normal, quick_if

pytestmark = pytest.mark.usefixtures("standard_promotion")

FP4, WEIGHTS_ONLY = mx.recipes.ocp("mxfp4"), mx.recipes.qat("mxfp4")
X, W, V, U = (normal(32, 32, seed=seed) for seed in range(4))
TOKENS, BIAS = np.arange(32), normal(32)
QKV = {"q": W, "k": V, "v": U}
HELD = {"up": jnp.asarray(W), "down": jnp.asarray(V)}


def rope(x, w):
    angles = (10.0 ** -jnp.arange(32.0))[:, None] @ jnp.arange(32.0)[None, :]
    return (x @ w) * jnp.cos(angles)


def self_attention(p, x):
    return softmax((x @ p["q"]) @ (x @ p["k"]).T) @ (x @ p["v"])


def sinusoids():
    return jnp.cos(jnp.arange(32.0)[:, None] * jnp.arange(32.0))


# For each matmul, its operands: activations, weights or a constant.
PROGRAMS = {
    "nothing decides": (lambda a, b: a @ b, (W, X), "aw"),
    "the flow": (lambda w, v, x: v @ jnp.tanh(w @ x), (W, V, X), "wa wa"),
    "the structure": (lambda p, x: p["w"] @ x + p["b"], ({"w": W, "b": BIAS}, BIAS), "wa"),
    "a batch with targets": (lambda w, b: b["x"] @ w - b["y"], (W, {"x": X, "y": X}), "aw"),
    "a batch with labels": (lambda w, b: (b[0] @ w)[b[1]], (W, (X, TOKENS)), "aw"),
    "two structures": (
        lambda b, p: p[1] @ relu(p[0] @ b["x"]),
        ({"x": X}, [W, V]),
        "wa wa",
    ),
    "one structure": (
        lambda d: d["v"] @ relu(d["w"] @ d["x"]),
        ({"x": X, "w": W, "v": V},),
        "wa wa",
    ),
    "a norm first": (lambda x, p: p["w"] @ (x * p["g"]), (X, {"w": W, "g": BIAS}), "wa"),
    "a tied head": (lambda table, t: table @ table[t].T, (W, TOKENS), "wa"),
    "one token": (
        lambda p, t: p["w"] @ p["e"][t],
        ({"e": V, "w": W}, np.int32(3) + jnp.int32(0)),
        "wa",
    ),
    "a scan": (lambda w, x: lax.scan(lambda h, w: (relu(w @ h), 0), x, w), (W[None], X), "wa"),
    "closed-over weights": (lambda x: HELD["down"] @ relu(HELD["up"] @ x), (X,), "wa wa"),
    "bare closed-over weights": (lambda x: relu(x @ W) @ V, (X,), "aw aw"),
    "closed-over inputs": (lambda p: relu(X @ p[0]) @ p[1], ([W, V],), "aw aw"),
    "noise for inputs": (
        lambda p, key: relu(jax.random.normal(key, (4, 32)) @ p[0]) @ p[1],
        ([W, V], jax.random.key(0)),
        "aw aw",
    ),
    "a pruning mask": (lambda x, w, m: x @ (w * m), (X, W, V > 0), "aw"),
    "low-rank weights": (lambda x, w, a, b: x @ (w + a @ b), (X, W, V, U), "ww aw"),
    "a table": (lambda x, w: (x @ U) @ w, (X, W), "ac aw"),
    "a computed table": (lambda x, w: relu(x @ sinusoids()) @ w, (X, W), "ac aw"),
    "rotated weights": (lambda p, x: x @ (sinusoids() @ p["w"]), ({"w": W}, X), "cw aw"),
    "positions": (rope, (X, W), "cc aw"),
    "a router": (lambda h, r, e: softmax(h @ r) @ e, (X, W, V), "aw aw"),
    "layers stored by rows": (lambda x, w, v: relu(x @ w.T) @ v.T, (X, W, V), "aw aw"),
    "attention": (self_attention, (QKV, X), "aw aw aa aw aa"),
    "bare attention": (lambda q, k, v: softmax(q @ k.T) @ v, (X, W, V), "aa aa"),
    "linear attention": (lambda q, k, v: q @ (k.T @ v), (X, W, V), "aa aa"),
    "a cache": (
        lambda p, x, c: softmax(relu(x @ p["q"]) @ c["k"].T) @ c["v"] @ p["o"],
        ({"q": W, "o": V}, X, {"k": U, "v": X}),
        "aw aa aa aw",
    ),
    "a graph": (lambda p, a, x: a @ (relu(x @ p[0]) @ p[1]), ([W, V], U, X), "aw aw aa"),
    "one layer on a graph": (lambda p, a, x: a @ (x @ p["w"]), ({"w": W}, U, X), "aw aa"),
    "a Gram matrix": (lambda x, w: (x @ x.T, x @ w), (X, W), "aa aw"),
    "chosen experts": (
        lambda e, x: jnp.einsum("td,tdf->tf", x, e[x[:, :2].argmax(-1)]),
        (np.stack([W, V]), X),
        "aw",
    ),
}


def operands(report):
    return " ".join(
        "".join(word[0] for word in pair.split(" x ")) for pair in report.operands.values()
    )


@pytest.mark.parametrize("name", PROGRAMS)
def test_operands_are_known_by_where_they_come_from(name):
    function, args, expected = PROGRAMS[name]
    report = mx.transform(function, FP4).report(*args)
    assert operands(report) == expected
    assert len(report.converted) == sum(pair in ("aw", "wa") for pair in expected.split())
    assert len(report.converted) + len(report.skipped) == len(expected.split())


@pytest.mark.parametrize("weights", [0, "w", [0], -2])
def test_weights_can_be_named(weights):
    y = mx.transform(lambda w, x: w @ x, WEIGHTS_ONLY, weights=weights)(W, X)
    np.testing.assert_allclose(y, mx.fake_quantize(W, "mxfp4") @ X, atol=1e-5)


def test_weights_that_are_no_argument():
    with pytest.raises(ValueError, match=r"weights=2 is no argument.*\['a', 'b'\]"):
        mx.transform(lambda a, b: a @ b, FP4, weights=2)(X, W)


def test_a_report_names_weights_by_their_paths_and_patterns_match_those():
    def model(params, x):
        return self_attention(params["attn"], x) @ params["lm_head"]

    args = {"attn": QKV, "lm_head": W}, jax.ShapeDtypeStruct((8, 32), "float32")
    report = mx.transform(model, FP4, exclude="lm_head").report(*args)
    assert list(report.converted) == ["attn.q", "attn.k", "attn.v"]
    assert report.skipped == {
        "attn.scores": "needs attention=True",
        "attn.mix": "needs attention=True",
        "lm_head": "left out",
    }
    assert "| attn.mix    | activations x activations |" in repr(report)
    assert len(mx.transform(model, {"attn": FP4}, attention=True).report(*args).converted) == 5


@pytest.mark.filterwarnings("ignore:Nothing is quantised")
def test_attention_is_left_by_default():
    q = normal(1, 8, 2, 32)
    quantised = jax.jit(mx.transform(jax.nn.dot_product_attention, WEIGHTS_ONLY))
    assert_same_bits(quantised(q, -q, q * q), jax.jit(jax.nn.dot_product_attention)(q, -q, q * q))


@pytest.mark.parametrize("layout", [quick_if(i == 0, i) for i in range(3)])
def test_ragged_dots(layout):
    x, w, sizes = normal(40, 32), normal(3, 32, 8), np.int32([30, 0, 9])
    recipe = mx.recipes.qat("nvfp4") if layout else mx.Recipe(mx.Matmul(None, "mxfp4"))
    numbers = lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
    function = [
        lax.ragged_dot,
        lambda x, w, sizes: lax.ragged_dot_general(x, w.mT, sizes, numbers),
        lambda *args: jax.vmap(lax.ragged_dot)(*(a[None] for a in args))[0],
    ][layout]

    def results(function):
        return jax.jit(jax.value_and_grad(lambda *a: (function(*a, sizes) ** 2).sum(), (0, 1)))(
            x, w
        )

    expected = results(functools.partial(mx.ragged_dot, recipe=recipe))
    assert_same_bits(results(mx.transform(function, recipe)), expected)


def test_an_expert_that_a_token_chose_has_a_tensor_scale_of_its_own():
    def layer(experts, x, choices):
        return jnp.einsum("td,tdf->tf", x, experts[choices])

    run = jax.jit(mx.transform(layer, mx.recipes.qat("nvfp4")))
    experts = np.stack([W, 1000 * V])
    assert_same_bits(
        run(experts, X[:2], np.int32([0, 1]))[0], run(experts, X[:2], np.int32([0, 0]))[0]
    )


def random_attention(rng):
    """One of many ways to write masked attention, and the arguments besides its inputs."""
    pick = lambda *options: options[rng.integers(len(options))]  # noqa: E731
    causal = np.tri(32, dtype=bool)
    project = pick(
        lambda x, w: x @ w,
        lambda x, w: (w @ x.T).T,
        lambda x, w: jnp.einsum("fd,td->tf", w, x),
        lambda x, w: jax.vmap(lambda row: w @ row)(x),
    )
    score = pick(
        lambda q, k: q @ k.mT,
        lambda q, k: (k @ q.mT).mT,
        lambda q, k: jnp.einsum("hsd,htd->hts", k, q),
        lambda q, k: jax.vmap(jnp.inner)(q, k),
    )
    weigh = pick(
        lambda s: softmax(jnp.where(causal, s, -jnp.inf)),
        lambda s: softmax(s, where=causal),
        lambda s: softmax(jnp.pad(jnp.where(causal, s, -jnp.inf), [(0, 0), (0, 0), (0, 1)]))[
            ..., :-1
        ],
        lambda s: relu(s) ** 2 * causal,
        lambda s: jnp.where(causal, jax.nn.sigmoid(s), 0),
        jnp.tril,
    )
    mix = pick(
        lambda p, v: p @ v,
        lambda p, v: (v.mT @ p.mT).mT,
        lambda p, v: jnp.einsum("hsd,hts->htd", v, p),
    )

    def usual(q, k, v):
        return mix(weigh(score(q, k)), v)

    def linear(q, k, v, masked=pick(0, 1)):  # noqa: B008
        pair = [relu(k), v]
        pair[masked] = jnp.where(TOKENS[:, None] < 20, pair[masked], 0)
        return q @ (pair[0].mT @ pair[1])

    attend = pick(lambda f: f, jax.jit, jax.checkpoint)(pick(usual, usual, usual, linear))

    def layer(x, w):
        q, k, v = (project(x, w[n]).reshape(32, 2, 16).swapaxes(0, 1) for n in "qkv")
        return x + project(attend(q, k, v).swapaxes(0, 1).reshape(32, 32), w["o"]) / 64, None

    def written_out(weights, x):
        for i in range(2):
            x, _ = layer(x, jax.tree.map(lambda w, i=i: w[i], weights))
        return x

    return pick(written_out, lambda weights, x: lax.scan(layer, x, weights)[0])


@pytest.mark.parametrize("seed", [quick_if(seed == 0, seed) for seed in range(0, 50, 10)])
def test_random_programs_have_layers_scores_and_mixes(seed):
    weights = dict.fromkeys("qkvo", normal(2, 32, 32))
    for rng in map(np.random.default_rng, range(seed, seed + 10)):
        report = mx.transform(random_attention(rng), FP4, attention=True).report(weights, X)
        names = sorted({name.split()[0].split(".")[-1] for name in report.converted})
        assert (names, report.skipped) == (["k", "mix", "o", "q", "scores", "v"], {})


@pytest.mark.parametrize("seed", [quick_if(seed == 0, seed) for seed in range(16)])
def test_masked_tokens_change_no_bit_of_the_others(seed):
    rng = np.random.default_rng(seed)
    recipe = [FP4, mx.recipes.mxfp8(), mx.recipes.qat("nvfp4", "nvfp4")][seed % 3]
    function = random_attention(rng)
    run = jax.jit(mx.transform(function, recipe, attention=True))
    weights = {name: rng.standard_normal((2, 32, 32), np.float32) / 6 for name in "qkvo"}
    y = run(weights, X)
    assert not np.allclose(y, jax.jit(function)(weights, X), 1e-3)
    for gain, shift in itertools.product([0, -3, 40], [0, 1]):
        changed = np.where(TOKENS[:, None] < 20, X, X * gain + shift)
        assert_same_bits(run(weights, changed)[:20], y[:20])


def test_deployed_activations_do_not_depend_on_other_tokens():
    run = jax.jit(mx.transform(jnp.matmul, mx.recipes.qat("nvfp4", "nvfp4")))
    assert_same_bits(run(np.where(TOKENS[:, None] < 20, X, 3 * X), W)[:20], run(X, W)[:20])
