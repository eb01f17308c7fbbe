"""`thaw`, and models under a user's extensions and the open formats."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import mxjax as mx
from mxjax import analysis, linen
from mxjax import nnx as mxnn
from tests.nnx.models import Block, Gated, call, output_and_gradients, stacked
from tests.support import MATMUL, assert_same_bits, normal, quick_if
from tests.training import extensions as own
from tests.training.extensions import QUANTIZERS, everywhere

pytestmark = pytest.mark.usefixtures("standard_promotion")

X, MASK = normal(4, 40), np.float32([0, 1, 2])[np.arange(72) % 3].reshape(3, 2, 3, 4)


def weights_only(quantizer="mxfp4", transform=None):
    return mx.Recipe(mx.Matmul(None, quantizer, transform=transform))


def linear(recipe, seed=0, **options):
    return mxnn.Linear(40, 24, recipe=recipe, rngs=nnx.Rngs(seed), **options)


LAYERS = {
    "linear": lambda r: nnx.Linear(40, 8, param_dtype=jnp.bfloat16, rngs=r),
    "general": lambda r: nnx.LinearGeneral((3, 20), (2, 4), axis=(1, 2), batch_axis={0: 2}, rngs=r),
    "einsum": lambda r: nnx.Einsum("ehd,hfed->ef", (3, 8, 2, 20), rngs=r),
    "conv": lambda r: nnx.Conv(6, 4, (3, 2), feature_group_count=2, mask=jnp.array(MASK), rngs=r),
    "attention": lambda r: nnx.MultiHeadAttention(2, 32, decode=False, rngs=r),
}


def on_the_grid(model):
    """Gives a model weights that MXFP4 holds exactly, however they are blocked."""
    for _, layer in nnx.iter_modules(model):
        if hasattr(layer, "kernel"):
            values = np.random.default_rng(0).choice([-1, -0.5, 0.5, 1, 2], layer.kernel.shape)
            if getattr(layer, "mask", None) is not None:
                values = np.where(layer.mask == 0, 0, values)
            layer.kernel.set_value(jnp.asarray(values, layer.kernel.dtype))
    return model


@pytest.mark.parametrize(
    ("name", "count"),
    [
        quick_if((name, n) == ("conv", 0), name, n)
        for name in LAYERS
        for n in (0, 2)
        if (name, n) != ("general", 2)
    ],
)
def test_thawing_gives_the_model_back(name, count):
    model = on_the_grid(stacked(LAYERS[name], count) if count else LAYERS[name](nnx.Rngs(0)))
    mxnn.convert(model, weights_only(transform=own.Roll(pad=5)))
    graph, state = nnx.split(nnx.clone(model))
    assert mxnn.freeze(model) == mxnn.thaw(model)
    assert nnx.graphdef(model) == graph
    assert_same_bits(nnx.state(model), state)


def test_a_loaded_model_thaws_to_its_decoded_weights_and_trains():
    recipe, hadamard = weights_only(transform=mx.Hadamard(32)), mx.Hadamard(32)
    mxnn.freeze(saved := linear(recipe))
    layer = nnx.eval_shape(lambda: linear(recipe, 1))
    mxnn.load_weights(layer, mxnn.weights(saved))
    with pytest.raises(ValueError, match=r"Call mxjax\.nnx\.thaw first"):
        mxnn.revert(layer)
    mxnn.thaw(layer)
    assert_same_bits(layer.kernel[...], hadamard.inverse(mx.dequantize(saved.kernel[...]), 0)[:40])
    mxnn.convert(layer, weights_only(own.floats))
    y, (_, gradient, _) = output_and_gradients(layer, X)
    np.testing.assert_allclose(gradient, 2 * X.T @ y, atol=1e-5)
    mxnn.revert(layer)
    assert layer.dot_general is jax.lax.dot_general


def test_thaw_changes_what_it_is_asked_to_or_nothing():
    @dataclasses.dataclass(frozen=True)
    class Lossy(own.Roll):
        def inverse(self, x, axis, key=None):
            return x[:1]

    model = nnx.Sequential(linear(weights_only()), linear(weights_only(transform=Lossy())))
    with pytest.raises(ValueError, match="nothing to thaw"):
        mxnn.thaw(model)
    mxnn.freeze(model)
    with pytest.raises(ValueError, match=r"inverse of the transform .*Lossy.* must return shape"):
        mxnn.thaw(model)
    with pytest.raises(ValueError, match="head"):
        mxnn.thaw(model, exclude="head")
    assert mxnn.thaw(model, exclude="layers.1") == ["layers.0"]
    assert [type(layer.kernel) for layer in model.layers] == [nnx.Param, mxnn.Packed]


class Doubled(nnx.Param):
    def get_value(self, **options):
        return 2 * super().get_value(**options)


@pytest.mark.filterwarnings("ignore:Variable hooks are deprecated")
def test_a_thawed_kernel_has_its_type_and_hooks_but_is_not_read_through_one_twice():
    layer = linear(weights_only())
    hooks = {"on_get_value": lambda _, w: 2 * w, "on_set_value": lambda _, w: abs(w)}
    layer.kernel = nnx.LoRAParam(jnp.full((40, 24), 0.5), role="adapter", **hooks)
    mxnn.freeze(layer), mxnn.thaw(layer)
    assert (type(layer.kernel), layer.kernel.role) == (nnx.LoRAParam, "adapter")
    np.testing.assert_array_equal(layer.kernel[...], 1)
    layer.kernel.set_value(-layer.kernel[...])
    np.testing.assert_array_equal(layer.kernel[...], 1)
    layer.kernel = Doubled(layer.kernel[...])
    mxnn.freeze(layer), mxnn.thaw(layer)
    np.testing.assert_array_equal(layer.kernel[...], 2)


@pytest.mark.exhaustive
def test_a_mask_that_was_never_known_is_reported():
    def build():
        mxnn.convert(layer := LAYERS["conv"](nnx.Rngs(0)), weights_only())
        return layer

    mxnn.freeze(saved := build())
    mxnn.load_weights(layer := nnx.eval_shape(build), mxnn.weights(saved))
    with pytest.warns(UserWarning, match="Set the layer's mask again"):
        mxnn.thaw(layer)
    np.testing.assert_array_equal(layer.kernel[...][MASK == 0], 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [("x", None, None), (None, None, "x")])
def test_a_thawed_kernel_has_its_sharding(spec, kind):
    recipe = weights_only(mx.Format("e4m3", (16, 4), "float32"), own.Roll())
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))):
        layer = mxnn.LinearGeneral(32, (4, 4), recipe=recipe, rngs=nnx.Rngs(0))
        layer.kernel = before = nnx.Param(layer.kernel[...], out_sharding=spec, role="heads")
        mxnn.freeze(layer), mxnn.thaw(layer)
        assert layer.kernel.get_metadata() == before.get_metadata()
        assert layer.kernel[...].sharding.is_equivalent_to(before[...].sharding, 3)
        np.testing.assert_allclose(layer.kernel[...], before[...], rtol=1 / 16, atol=1e-5)


@pytest.mark.exhaustive
def test_weights_that_were_sharded_while_frozen_stay_so():
    layer = mxnn.LinearGeneral(32, (2, 4), recipe=weights_only(), rngs=nnx.Rngs(0))
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    mxnn.freeze(layer)
    layer.kernel.set_value(jax.device_put(layer.kernel[...], NamedSharding(mesh, P(None, "x"))))
    mxnn.thaw(layer)
    assert layer.kernel[...].sharding.spec == P(None, None, "x")


def tiled(x, axis, key):
    return mx.quantize(x, mx.Format("e2m1", (16, 8), "e4m3", True), axis)


FREEZABLE = {name: weights_only(quantizer) for name, quantizer in QUANTIZERS.items()} | {
    "stages": weights_only(mx.Quantizer("mxfp4", own.floor_rule, own.truncate, own.inside)),
    "whole": weights_only(tiled, own.Roll(pad=8)),
}


@pytest.mark.parametrize("name", [quick_if(n == "whole", n) for n in FREEZABLE])
def test_outputs_keep_their_bits_when_frozen_and_loaded(name):
    layer, fresh = linear(FREEZABLE[name]), linear(FREEZABLE[name], 1)
    before = call(layer, X)
    mxnn.freeze(layer)
    mxnn.load_weights(fresh, tensors := mxnn.weights(layer))
    assert_same_bits([call(layer, X), call(fresh, X)], [before, before])
    [stored] = [x for x in tensors.values() if isinstance(x, mx.MXArray)]
    assert_same_bits(mx.dequantize(stored), mx.dequantize(layer.kernel[...]).T)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (weights_only(own.floats), "floats gives floats, which cannot be packed"),
        (weights_only(own.noisy_packed), "differently at each call"),
        (weights_only(mx.Quantizer("mxfp4", rounding=own.coin)), "differently at each call"),
        (weights_only(transform=own.Wrapped(mx.Hadamard(8, "random"))), "differently at each"),
    ],
)
def test_what_cannot_be_frozen_still_loads_floats(recipe, message):
    with pytest.raises(ValueError, match=message):
        mxnn.freeze(layer := linear(recipe))
    mxnn.load_weights(layer, tensors := mxnn.weights(linear(mx.Recipe(), 1)))
    assert_same_bits(mxnn.weights(layer), tensors)


def test_a_users_basis_travels_with_the_weights():
    mxnn.freeze(saved := linear(weights_only(transform=own.Roll())))
    tensors = mxnn.weights(saved)
    assert set(tensors) == {"bias", "weight_basis0fc1052d077600c3"}
    for other in (None, own.Roll(4), own.Roll(gain=-1), own.Roll(gain=1.01), mx.Hadamard(8)):
        with pytest.raises(ValueError, match="the recipe that they were frozen under"):
            mxnn.load_weights(linear(weights_only(transform=other)), tensors)
    # What it does counts, and not its name or its last bits. This gain tips the digest's rounding.
    mxnn.load_weights(near := linear(weights_only(transform=own.Roll(43, gain=0.9997)), 1), tensors)
    assert set(mxnn.weights(near)) != set(tensors)
    assert_same_bits(near.kernel[...], saved.kernel[...])


def test_a_subclass_of_hadamard_is_another_basis():
    class Negated(mx.Hadamard):
        def __call__(self, x, axis=-1, *, key=None):
            return -super().__call__(x, axis, key=key)

    plain, negated = (linear(weights_only(transform=cls(8))) for cls in (mx.Hadamard, Negated))
    mxnn.freeze(plain)
    with pytest.raises(ValueError, match="the recipe that they were frozen under"):
        mxnn.load_weights(negated, mxnn.weights(plain))


def test_the_report_names_a_users_functions():
    forward = mx.Matmul(own.packed, mx.Quantizer("nf4", own.floor_rule), transform=own.Roll())
    report = mxnn.convert(nnx.Sequential(linear(mx.Recipe())), mx.Recipe(forward))
    assert "packed x nf4 (floor_rule), Roll(shift=3, pad=0, gain=1.0)" in repr(report)


@pytest.mark.exhaustive
def test_fused_layers_share_a_scale_under_a_users_rule_before_and_after_thawing():
    def rule(blocks, format):
        return abs(blocks).max(-1) / 6

    def scales():
        return {float(m.kernel[...].tensor_scale) for m in (model.q_proj, model.k_proj)}

    model, quantizer = Gated(nnx.Rngs(0)), mx.Quantizer("nvfp4", rule)
    mxnn.convert(model, {"[qk]_proj": weights_only(quantizer)})
    expected = float(mx.quantize(model.k_proj.kernel[...], quantizer, 0).tensor_scale)
    mxnn.freeze(model)
    assert scales() == {expected}
    mxnn.thaw(model)
    model.k_proj.kernel[...] *= 2
    mxnn.freeze(model)
    assert list(scales()) == [pytest.approx(2 * expected)]
    mxnn.thaw(model)
    mxnn.convert(model, {"[qk]_proj": weights_only(QUANTIZERS["static"])})
    mxnn.freeze(model)
    assert scales() == {QUANTIZERS["static"].tensor_scale}


@pytest.mark.exhaustive
def test_layer_errors_measure_weights_under_their_shared_scale():
    mxnn.convert(model := Gated(nnx.Rngs(0)), {"[kv]_proj": weights_only("nvfp4")})
    rows = {(r.layer, r.tensor): r for r in analysis.layer_errors(model, normal(4, 32))}
    w = np.asarray(model.v_proj.kernel[...], float)
    mxnn.freeze(model)
    noise = mx.dequantize(model.v_proj.kernel[...]) - w
    expected = 10 * np.log10(np.square(w).sum() / np.square(noise).sum())
    assert rows["v_proj", "weights"].sqnr_db == pytest.approx(expected, abs=1e-4)


@pytest.mark.exhaustive
def test_analysis_takes_a_whole_quantiser():
    def loss(y):
        return (y * y).sum()

    ours, theirs = (
        linear(mx.Recipe(mx.Matmul(*forward), mx.Matmul(backward)))
        for *forward, backward in [
            (own.floats, own.packed, own.noisy_packed),
            ("mxfp4", "mxfp4", own.NOISY),
        ]
    )
    found, expected = (analysis.layer_errors(m, X, loss=loss) for m in (ours, theirs))
    assert list(found) == [dataclasses.replace(row, clipped=None) for row in expected]
    for function in (analysis.gradient_errors, analysis.sensitivity):
        assert function(ours, X, loss=loss) == function(theirs, X, loss=loss)
    floats, packed, named = analysis.format_errors(X, [own.floats, own.packed, "mxfp4"])
    assert packed == dataclasses.replace(named, quantizer="packed", clipped=None)
    assert floats == dataclasses.replace(packed, quantizer="floats", bits_per_value=None)
    assert len({analysis.quantization_error(X, q).matmul_error for q in (own.floats, "mxfp4")}) == 1


@pytest.mark.exhaustive
def test_clipping_is_counted_at_each_end_and_not_for_a_rounded_float32_scale():
    lopsided = mx.Format(mx.Element.codebook([-1, 0, 0.5]), 40, "float32")
    wide, short = analysis.format_errors(X, [mx.Format("e4m3", 4, "float32"), lopsided])
    assert wide.clipped == 0
    assert short.clipped == np.mean(abs(X).max(1, keepdims=True) / 2 < X) > 0


@pytest.mark.exhaustive
def test_linen_takes_a_users_extensions():
    recipe = weights_only(own.packed, own.Roll())
    layer = linen.Dense(24, use_bias=False, recipe=recipe)
    w = normal(40, 24)
    expected = mx.dot_general(X, w, MATMUL, recipe=weights_only("mxfp4", own.Roll()))
    assert_same_bits(layer.apply({"params": {"kernel": w}}, X), expected)


@pytest.mark.exhaustive
def test_a_converted_block_stays_causal_and_freezes():
    model, x = Block(nnx.Rngs(0)), normal(1, 8, 32)
    mxnn.convert(model, everywhere(tiled, own.Roll()), attention=True, exclude="mlp")
    before = call(model, x)
    changed = call(model, np.concatenate([x[:, :5], 30 * x[:, 5:]], 1))
    assert_same_bits(changed[:, :5], before[:, :5])
    mxnn.freeze(model)
    assert_same_bits(call(model, x), before)
