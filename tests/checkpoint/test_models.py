"""Models that are trained, saved, loaded and run."""

import json
from pathlib import Path

import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import mxjax as mx
from mxjax import checkpoint
from mxjax import nnx as mxnn
from tests.nnx.models import Gated
from tests.support import assert_same_bits, normal, quick_if

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = normal(4, 64)


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.first, self.norm = nnx.Linear(64, 32, rngs=rngs), nnx.LayerNorm(32, rngs=rngs)
        self.second = nnx.LinearGeneral(32, (2, 3), use_bias=False, rngs=rngs)

    def __call__(self, x):
        return self.second(self.norm(self.first(x)))


def converted(recipe, seed):
    model = Net(seed)
    mxnn.convert(model, recipe, rngs=nnx.Rngs(0))
    return model


@pytest.mark.parametrize(
    ("recipe", "portable"),
    [
        quick_if(False, mx.recipes.qat("nvfp4", "nvfp4"), True),
        quick_if(True, mx.recipes.qat("mxfp4"), True),
        quick_if(False, mx.recipes.mxfp8(), True),
        quick_if(False, mx.recipes.mxfp4_amd(), True),
        quick_if(False, mx.recipes.quartet(), False),
    ],
)
def test_train_save_load_run(recipe, portable):
    model = converted(recipe, 0)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: (m(X) ** 2).mean())(m)))
    for _ in range(3):
        step(model, optimizer)
    trained = model(X)
    mxnn.freeze(model)
    checkpoint.save("out", mxnn.weights(model))
    loaded = checkpoint.load("out")
    assert ("quantization_config" in loaded.config) == portable
    fresh = nnx.eval_shape(lambda: converted(recipe, 1)) if portable else converted(recipe, 1)
    for _ in range(2):  # The second time, it is frozen.
        mxnn.load_weights(fresh, loaded)
        assert_same_bits((mxnn.weights(fresh), fresh(X)), (mxnn.weights(model), trained))
    if not portable:
        with pytest.raises(ValueError, match=r"first\.weight_hadamard32"):
            mxnn.load_weights(Net(1), loaded)


def as_vllm_decodes(folder, groups):
    """NVFP4 weights from the raw files. A fused group gets its largest global scale, unrescaled."""
    raw = {}
    for file in Path(folder).glob("*.safetensors"):
        data = file.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                first, last = (start + offset for offset in entry["data_offsets"])
                dtype = {"U8": "u1", "F8_E4M3": "u1", "F32": "<f4"}[entry["dtype"]]
                raw[name] = np.frombuffer(data[first:last], dtype).reshape(entry["shape"])
    e2m1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    decoded = {}
    for group in groups:
        divisor = max(float(raw[f"{name}.weight_global_scale"].max()) for name in group)
        for name in group:
            packed, e4m3 = raw[f"{name}.weight_packed"], raw[f"{name}.weight_scale"].astype(int)
            elements = e2m1[np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)]
            exponent, fraction = e4m3 >> 3, (e4m3 & 7) / 8
            scales = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction / 64)
            decoded[name] = elements * np.repeat(scales, 16, 1) / divisor
    return decoded


@pytest.mark.parametrize(
    "recipe",
    [
        quick_if(True, mx.recipes.qat("nvfp4")),
        quick_if(False, mx.recipes.nvfp4()),
        quick_if(False, mx.recipes.quartet2()),
    ],
    ids=["qat", "nvfp4", "quartet2"],
)
def test_vllm_decodes_what_was_trained(recipe):
    model, x = Gated(nnx.Rngs(0)), normal(16, 32)
    mxnn.convert(model, recipe, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: ((m(x) - x) ** 2).mean())(m)))
    initial = model.v_proj.kernel[...]
    for _ in range(3):
        step(model, optimizer)
    assert np.mean(model.v_proj.kernel[...] != initial) > 0.9
    groups = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("down_proj",)]
    # The identity is exact in NVFP4, so a layer maps it to the weights that it trains with.
    identity = np.eye(32, dtype=np.float32)
    trained = {name: getattr(model, name)(identity).T for group in groups for name in group}
    outputs = model(x)
    mxnn.freeze(model)
    assert_same_bits(model(x), outputs)
    checkpoint.save("out", mxnn.weights(model))
    for name, served in as_vllm_decodes("out", groups).items():
        np.testing.assert_allclose(served, trained[name], rtol=2**-21, atol=0)


def test_plain_layers_get_decoded_weights_and_misfits_change_nothing():
    model, plain = converted(mx.recipes.qat("mxfp4"), 0), Net(1)
    mxnn.freeze(model, exclude="second")
    tensors, before = mxnn.weights(model, "net."), plain(X)
    for target, changes, message in [
        (plain, {"net.third.bias": normal(3)}, "1 tensors have no variable"),
        (plain, {"net.second.kernel": normal(3, 2, 32)}, r"\(3, 2, 32\) where the model takes"),
        (converted(mx.recipes.qat("mxfp8"), 1), {}, "mxfp4 .* where the model takes mxfp8"),
    ]:
        with pytest.raises(ValueError, match=message):
            mxnn.load_weights(target, tensors | changes, "net.")
    assert_same_bits(plain(X), before)
    mxnn.load_weights(plain, tensors | {"net.third.bias": normal(3)}, "net.", ignore="third")
    assert_same_bits(plain.first.kernel[...], mx.dequantize(model.first.kernel[...]))


@pytest.mark.exhaustive
def test_a_frozen_model_round_trips_through_orbax(tmp_path):
    saved, fresh = (converted(mx.recipes.qat("nvfp4"), seed) for seed in (0, 1))
    mxnn.freeze(saved), mxnn.freeze(fresh)
    with ocp.StandardCheckpointer() as store:
        store.save(tmp_path / "state", nnx.state(saved))
        store.wait_until_finished()
        nnx.update(fresh, store.restore(tmp_path / "state", nnx.state(fresh)))
    assert_same_bits((mxnn.weights(fresh), fresh(X)), (mxnn.weights(saved), saved(X)))
