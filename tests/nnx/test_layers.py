import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import mxjax as mx
from mxjax import nnx as mxnn
from tests.nnx.models import FP4, NOISY, call, output_and_gradients, unoptimised
from tests.support import MATMUL, RECIPES, assert_same_bits, normal, quick_if

pytestmark = pytest.mark.usefixtures("standard_promotion")

# Each layer's name, arguments and options, and the shape of its input.
LAYERS = [
    ("Linear", (40, 8), {}, (3, 40)),
    ("LinearGeneral", ((3, 20), (2, 4)), {"axis": (1, 2), "batch_axis": {0: 2}}, (2, 3, 20, 5)),
    ("Einsum", ("...hd,hfd->f...", (3, 8, 20), (8,)), {}, (5, 3, 20)),
    ("Conv", (6, 4, (3, 2)), {"strides": 2, "feature_group_count": 2}, (2, 7, 6, 6)),
    ("MultiHeadAttention", (2, 32), {"decode": False}, (2, 5, 32)),
]
each_layer = pytest.mark.parametrize(
    ("name", "args", "options", "shape"), LAYERS, ids=[layer[0] for layer in LAYERS]
)


@each_layer
def test_parameters_are_flaxs_and_checkpoints_load_both_ways(name, args, options, shape, tmp_path):
    ours, theirs = nnx.Rngs(0), nnx.Rngs(0)
    for recipe in (NOISY, FP4):
        layers = [
            getattr(mxnn, name)(*args, **options, recipe=recipe, rngs=ours),
            getattr(nnx, name)(*args, **options, rngs=theirs),
        ]
        assert_same_bits(*(nnx.state(layer, nnx.Param) for layer in layers))
    with ocp.StandardCheckpointer() as checkpointer:
        for i, (source, target) in enumerate([layers, layers[::-1]]):
            state = jax.tree.map(lambda x: x + 1, nnx.state(source))
            checkpointer.save(tmp_path / str(i), state)
            checkpointer.wait_until_finished()
            nnx.update(target, checkpointer.restore(tmp_path / str(i), nnx.state(target)))
            assert_same_bits(nnx.state(target), state)


@pytest.mark.parametrize("name", [layer[0] for layer in LAYERS])
def test_a_layer_shows_flaxs_positional_arguments(name):
    def positional(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in found if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(mxnn, name)) == positional(getattr(nnx, name).__init__)[1:]
    assert "recipe" in inspect.signature(getattr(mxnn, name)).parameters


@each_layer
def test_an_empty_recipe_is_flaxs_layer(name, args, options, shape):
    ours = getattr(mxnn, name)(*args, **options, recipe=mx.Recipe(), rngs=nnx.Rngs(0))
    theirs = getattr(nnx, name)(*args, **options, rngs=nnx.Rngs(0))
    assert_same_bits(*(output_and_gradients(layer, normal(*shape)) for layer in (ours, theirs)))


@each_layer
@pytest.mark.exhaustive
def test_a_fine_recipe_is_close_to_flaxs_layer_but_not_equal(name, args, options, shape):
    ours = getattr(mxnn, name)(*args, **options, recipe=mx.recipes.ocp("mxint8"), rngs=nnx.Rngs(0))
    theirs = getattr(nnx, name)(*args, **options, rngs=nnx.Rngs(0))
    found, expected = (
        np.concatenate(
            [np.ravel(t) for t in jax.tree.leaves(output_and_gradients(m, normal(*shape)))]
        )
        for m in (ours, theirs)
    )
    assert 1e-3 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.03


@pytest.mark.parametrize(
    ("recipe", "layer"),
    [
        quick_if((name, i) in [("quartet", 1), ("nvfp4", 2), ("qat", 3), ("qat", 4)], name, layer)
        for name in ("qat", "quartet", "nvfp4")
        for i, layer in enumerate(LAYERS)
    ],
)
def test_frozen_layers_keep_their_bits(recipe, layer):
    name, args, options, shape = layer
    layer = getattr(mxnn, name)(*args, **options, recipe=RECIPES[recipe](), rngs=nnx.Rngs(0))
    expected = call(layer, normal(*shape))
    assert mxnn.freeze(layer)
    assert_same_bits(call(layer, normal(*shape)), expected)


def test_the_recipe_runs_in_both_passes():
    x, layer = normal(5, 40), mxnn.Linear(40, 8, recipe=FP4, rngs=nnx.Rngs(0))
    y, pull = jax.vjp(lambda w: mx.dot_general(x, w, MATMUL, recipe=FP4), layer.kernel[...])
    np.testing.assert_array_equal(layer(x), y)
    gradients = nnx.grad(lambda layer: layer(x).sum())(layer)
    assert_same_bits(gradients["kernel"][...], pull(np.ones_like(y))[0])
    assert gradients["bias"][...].tolist() == [5] * 8


@pytest.mark.parametrize(
    "options",
    [
        quick_if(True, {"kernel_size": (3, 2), "strides": (2, 1), "kernel_dilation": (1, 2)}),
        quick_if(True, {"kernel_size": (2, 2), "input_dilation": 2, "padding": ((2, -1), (0, 1))}),
        quick_if(False, {"kernel_size": 3, "padding": "CAUSAL", "feature_group_count": 4}),
        quick_if(False, {"kernel_size": (3, 3), "padding": "CIRCULAR"}),
        quick_if(False, {"kernel_size": (2, 3, 2), "padding": "VALID", "strides": 2}),
        quick_if(False, {"kernel_size": 9, "padding": "VALID"}),
    ],
)
def test_convolutions_are_exact_on_values_that_the_format_holds(options):
    def build(cls, **more):
        signs = lambda key, shape, dtype: jnp.sign(jax.random.normal(key, shape, dtype))  # noqa: E731
        return cls(4, 8, **options, kernel_init=signs, rngs=nnx.Rngs(0), **more)

    @unoptimised
    def products(layer, x):
        return layer(x), jax.tree.leaves(
            nnx.grad(lambda m, x: m(x).sum(), argnums=(0, 1))(layer, x)
        )

    x = np.sign(normal(2, 6, 5, 4))
    found, expected = products(build(mxnn.Conv, recipe=FP4), x), products(build(nnx.Conv), x)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.exhaustive
def test_a_convolution_is_blocked_along_its_windows_and_keeps_an_infinity_to_them():
    layer, x = mxnn.Conv(20, 4, 3, padding="VALID", recipe=FP4, rngs=nnx.Rngs(0)), normal(9, 20)
    x[0, 0] = np.inf
    patches = np.stack([x[i : i + 3].ravel() for i in range(7)])
    expected = mx.dot_general(patches, layer.kernel[...].reshape(60, 4), MATMUL, recipe=FP4)
    np.testing.assert_array_equal(call(layer, x), expected)
    assert np.isfinite(expected[1:]).all()


def test_bfloat16_layers_freeze_from_their_rounded_weights():
    layer = mxnn.Linear(256, 64, dtype=jnp.bfloat16, recipe=FP4, rngs=nnx.Rngs(0))
    expected = layer(normal(4, 256))
    mxnn.freeze(layer)
    assert expected.dtype == jnp.bfloat16
    assert_same_bits(layer(normal(4, 256)), expected)


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_attention_keeps_dropout_sown_weights_and_grouped_heads():
    options = {"num_kv_heads": 2, "dropout_rate": 0.5, "deterministic": False, "decode": False}
    fine, x = mx.recipes.ocp("mxint8"), normal(2, 6, 32)
    ours = mxnn.MultiHeadAttention(4, 32, **options, recipe=fine, attention=True, rngs=nnx.Rngs(0))
    theirs = nnx.MultiHeadAttention(4, 32, **options, rngs=nnx.Rngs(0))
    run = nnx.jit(lambda layer: layer(x, sow_weights=True))
    np.testing.assert_allclose(run(ours), run(theirs), atol=0.1)
    [found], [expected] = (layer.attention_weights.get_value() for layer in (ours, theirs))
    assert 0 < np.abs(found - expected).max() < 0.03


def test_a_hook_with_a_fixed_key_is_refused():
    hook = functools.partial(mx.dot_general, recipe=NOISY, key=jax.random.key(0))
    with pytest.raises(TypeError, match="Leave dot_general out"):
        mxnn.Linear(4, 4, dot_general=hook, recipe=NOISY, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="has its own dot_general"):
        mxnn.convert(nnx.Linear(4, 4, dot_general=hook, rngs=nnx.Rngs(0)), FP4)
