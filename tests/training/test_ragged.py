"""Each group of `ragged_dot` against a dense layer on that group alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import mxjax as mx
from mxjax._src.matmul import grouped as lowering
from mxjax._src.matmul.grouped import Groups
from mxjax._src.matmul.operand import Operand
from mxjax._src.xla.primitive import wide_types
from tests.support import MATMUL, RECIPES, assert_same_bits, normal, quick_if
from tests.training import extensions

# Groups that end within a block, are empty, span several tiles, and leave rows over.
SIZES = np.array([37, 0, 150, 37], np.int32)
ROWS, K, N = 230, 48, 40
KEY = jax.random.key(3)


def inputs():
    """Neighbouring groups differ so much that any shared scale would show."""
    gains = np.float32([1, 1, 2**9, 2**-7, 2**12])
    rows = np.repeat(gains, [*SIZES, ROWS - SIZES.sum()])[:, None]
    return normal(ROWS, K) * rows, normal(4, K, N) * gains[:4, None, None], normal(ROWS, N) / rows


def products(function, x, w, dy):
    y, vjp = jax.vjp(function, x, w)
    return y, *vjp(dy)


@functools.partial(jax.jit, static_argnums=0)
def grouped(recipe, x, w, dy, sizes, key=KEY):
    return products(lambda x, w: mx.ragged_dot(x, w, sizes, recipe=recipe, key=key), x, w, dy)


def one_by_one(recipe, x, w, dy):
    dense = functools.partial(mx.dot_general, dimension_numbers=MATMUL, recipe=recipe, key=KEY)
    layer = jax.jit(functools.partial(products, dense))
    y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w)
    for group, (end, size) in enumerate(zip(np.cumsum(SIZES), SIZES, strict=True)):
        if size:
            rows = slice(end - size, end)
            y[rows], dx[rows], dw[group] = layer(x[rows], w[group], dy[rows])
    return y, dx, dw


def assert_close_in_each_group(actual, expected):
    """The backend sums in an order of its own. Each group has its own magnitude."""
    for a, e in zip(actual, expected, strict=True):
        cuts = np.cumsum(SIZES) if a.ndim == 2 else len(SIZES)
        for part, wanted in zip(np.split(np.asarray(a), cuts), np.split(e, cuts), strict=True):
            np.testing.assert_allclose(part, wanted, atol=2e-6 * abs(wanted).max(initial=0), rtol=0)


def deterministic(recipe):
    """The same blocks, runs and tensor scales, without the noise that each call draws anew."""

    def side(q):
        return q and mx.Quantizer(q.format, None if q.stochastic else q.scale_rule)

    def part(m):
        transform = m.transform and mx.Hadamard(m.transform.size, (1, -1) * (m.transform.size // 2))
        return mx.Matmul(side(m.lhs), side(m.rhs), m.hardware, transform)

    parts = (recipe.forward, recipe.dgrad, recipe.wgrad)
    return mx.Recipe(*map(part, parts), recipe.backward_from)


CASES = {name: deterministic(make()) for name, make in RECIPES.items() if "draft" not in name} | {
    "per token": mx.recipes.qat("nvfp4", "nvfp4"),
    "per row": extensions.everywhere(mx.Quantizer("nvfp4", per_row=True)),
    "whole quantiser": extensions.everywhere(lambda x, axis, _: mx.quantize(x, "nvfp4", axis)),
    "own transform": extensions.everywhere("mxfp4", extensions.Wrapped(mx.Hadamard(32))),
    **{
        name: extensions.everywhere(extensions.QUANTIZERS[name])
        for name in ("no zero", "static", "oblong tiles")
    },
}


@pytest.mark.parametrize("name", [quick_if(name == "mxfp8", name) for name in CASES])
def test_each_group_is_a_dense_layer(name):
    recipe, tensors = CASES[name], inputs()
    assert_close_in_each_group(grouped(recipe, *tensors, SIZES), one_by_one(recipe, *tensors))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "hardware"), [("mxfp8", "gfx950"), ("nvfp4", "blackwell"), ("mxfp4_amd", "ideal")]
)
def test_each_group_has_the_bits_of_a_dense_layer_on_a_device(name, hardware):
    recipe, tensors = deterministic(RECIPES[name](hardware=hardware)), inputs()
    assert_same_bits(grouped(recipe, *tensors, SIZES), one_by_one(recipe, *tensors))


@pytest.mark.exhaustive
def test_noise_is_unbiased_and_differs_between_equal_groups():
    noisy = mx.Quantizer("mxfp4", "rceil", "stochastic")
    x, w, dy = (np.concatenate([t, t]) for t in (normal(32, K), normal(1, K, N), normal(32, N)))
    sizes = np.int32([32, 32])
    run = functools.partial(grouped, extensions.everywhere(noisy), x, w, dy, sizes)
    draws = [run(key) for key in jax.random.split(KEY, 100)]
    exact = products(lambda x, w: lax.ragged_dot(x, w, sizes), x, w, dy)
    for samples, wanted in zip(zip(*draws, strict=True), exact, strict=True):
        assert not np.array_equal(*np.split(samples[0], 2))
        error = np.linalg.norm(np.mean(samples, 0) - wanted)
        assert error < 0.12 * np.linalg.norm(samples[0] - wanted)


def test_any_sizes_give_what_jax_gives_without_quantising():
    rng, (x, w, dy) = np.random.default_rng(0), (normal(40, 8), normal(5, 8, 4), normal(40, 4))
    jax_gives = jax.jit(lambda s: products(lambda x, w: lax.ragged_dot(x, w, s), x, w, dy))
    for _ in range(50):
        sizes = np.int32(rng.multinomial(rng.integers(41), rng.dirichlet([0.3] * 5)))
        for a, e in zip(grouped(mx.Recipe(), x, w, dy, sizes), jax_gives(sizes), strict=True):
            np.testing.assert_allclose(a, e, atol=1e-5)


def test_packed_experts_give_the_same_bits_and_keep_their_own_tensor_scales():
    (x, w, _), recipe = inputs(), mx.recipes.qat("nvfp4", "mxfp8")
    run = jax.jit(lambda w: mx.ragged_dot(x, w, SIZES, recipe=recipe))
    assert_same_bits(run(jax.vmap(lambda w: mx.quantize(w, "nvfp4", -2))(w)), run(w))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_experts_sharded_over_four_devices(kind):
    recipe, (x, w, dy) = CASES["nvfp4"], inputs()
    types = (getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto")),)
    mesh = jax.make_mesh((4,), ("experts",), axis_types=types, devices=jax.devices("cpu"))

    def layer(x, w):
        return mx.ragged_dot(x, w, SIZES, recipe=recipe)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("experts")), out_specs=P())
    def own_expert(x, w):
        first = lax.axis_index("experts")
        return lax.psum(mx.ragged_dot(x, w, SIZES, group_offset=first, recipe=recipe), "experts")

    with jax.set_mesh(mesh):
        apart = jax.device_put(w, NamedSharding(mesh, P("experts")))
        run = jax.jit(functools.partial(products, own_expert if kind == "Manual" else layer))
        results = run(x, apart, dy)
    assert_close_in_each_group(results, one_by_one(recipe, x, w, dy))


@pytest.mark.exhaustive
def test_under_vmap_each_example_has_its_own_sizes():
    (x, w, dy), sizes = inputs(), np.stack([SIZES, SIZES[::-1]])
    run = functools.partial(grouped, CASES["mxfp8"], x, w, dy)
    assert_same_bits(jax.vmap(run)(sizes), jax.tree.map(lambda *y: np.stack(y), *map(run, sizes)))


@pytest.mark.exhaustive
def test_memory_does_not_grow_with_groups_times_tokens():
    def temporary(groups):
        shapes = [(4096, 64), (groups, 64, 64), (4096, 64)]
        given = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        sizes = jax.ShapeDtypeStruct((groups,), jnp.int32)
        compiled = grouped.lower(CASES["mxfp8"], *given, sizes).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary(64) < 2 * temporary(2)


@pytest.mark.parametrize("sizes", [quick_if(True, [0, 2, 0, 1] * 2), quick_if(False, [9, 0, 3])])
def test_few_tokens_times_packed_experts(sizes):
    sizes = np.pad(np.int32(sizes), (0, 16 - len(sizes)))
    x, w = normal(sizes.sum() + 1, 256), normal(16, 256, 256)
    w = jax.jit(jax.vmap(lambda w: mx.quantize(w, "nvfp4", -2)))(w)
    found = mx.ragged_dot(x, w, sizes, recipe=mx.Recipe())
    each = np.einsum("mk,mkn->mn", x[:-1], np.repeat(mx.dequantize(w), sizes, 0), dtype=float)
    np.testing.assert_allclose(found, np.pad(each, [(0, 1), (0, 0)]), atol=5e-5)


@pytest.mark.parametrize("kind", ["bfloat16", quick_if(False, "packed")])
def test_few_tokens_copy_no_more_than_their_own_experts(kind):
    x, sizes = jax.ShapeDtypeStruct((4, 1024), jnp.bfloat16), np.zeros(16, np.int32)
    w, limit = jax.ShapeDtypeStruct((16, 1024, 1024), jnp.bfloat16), 8 << 20
    if kind == "packed":  # Then not even one is stored decoded.
        w, limit = jax.eval_shape(lambda w: mx.quantize(w, "mxfp4", -2), w), 1 << 20
    run = jax.jit(functools.partial(mx.ragged_dot, recipe=mx.Recipe()))
    assert run.lower(x, w, sizes).compile().memory_analysis().temp_size_in_bytes < limit


@pytest.mark.exhaustive
def test_finding_the_groups_tensor_scales_stores_no_magnitudes():
    def scale(w):
        groups = Groups(SIZES, SIZES, ROWS, 8)
        operand = Operand(w, quantizer=mx.Quantizer("nvfp4"), axis=-2)
        return groups.scaled(operand, rows=False).tensor_scale

    w = normal(4, 256, 256)
    assert jax.jit(scale).lower(w).compile().memory_analysis().temp_size_in_bytes < w.nbytes / 4


def multiplied(monkeypatch, rows, axis):
    """The innermost product's operands, for 16 groups. It sums this `axis` of the rows."""
    seen, accumulated = [], lowering.accumulated
    monkeypatch.setattr(lowering, "accumulated", lambda *a: seen.append(a[:2]) or accumulated(*a))

    def product(x, w, sizes):
        a, b = (
            Operand(t, quantizer=mx.Quantizer("mxfp8"), axis=i) for t, i in [(x, axis), (w, -2)]
        )
        return lowering._grouped(a, b, Groups(sizes, sizes, rows, 32), None, 1, cpu=True)

    other = normal(16, 64, 8) if axis == -1 else normal(rows, 8)
    with wide_types():
        jax.eval_shape(product, normal(rows, 64), other, np.zeros(16, np.int32))
    return seen[0]


@pytest.mark.parametrize(("rows", "run"), [(8, 1), (256, 32), (4096, 144), (32768, 256)])
def test_larger_groups_take_longer_runs_that_are_quantised_beforehand(monkeypatch, rows, run):
    a, b = multiplied(monkeypatch, rows, -1)
    assert a.shape == (run, 64) and a.quantizer is b.quantizer is None


def test_a_sum_over_large_groups_takes_several_tiles_at_once(monkeypatch):
    assert multiplied(monkeypatch, 4096, -2)[0].shape == (128, 64)


def test_empty_operands():
    run = functools.partial(mx.ragged_dot, recipe=CASES["mxfp8"])
    assert run(normal(0, K), normal(2, K, N), [0, 0]).shape == (0, N)
    assert not run(normal(3, 0), normal(2, 0, N), [1, 2]).any()


@pytest.mark.parametrize(
    ("w", "sizes", "error", "message"),
    [
        ((2, 8, 4), [2, 2], ValueError, "add up to more than the 3 rows"),
        ((2, 8, 4), [-1, 2], ValueError, "must not be negative"),
        ((2, 8, 4), [1, 1, 1], ValueError, "rhs has 2 groups, but group_sizes has 3"),
        ((2, 8, 4), [1.0, 2.0], TypeError, "must be integers"),
        ((8, 4), [3], ValueError, r"takes shapes \[M, K\]"),
    ],
)
def test_bad_arguments(w, sizes, error, message):
    with pytest.raises(error, match=message):
        mx.ragged_dot(normal(3, 8), normal(*w), sizes, recipe=CASES["mxfp8"])
