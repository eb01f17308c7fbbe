"""`weights`, `load_weights`, and what a kernel keeps when it is packed."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import mxjax as mx
from mxjax import checkpoint
from mxjax import nnx as mxnn
from tests.nnx.models import Released
from tests.support import assert_same_bits, normal, quick_if

pytestmark = pytest.mark.usefixtures("standard_promotion")

QAT, X = mx.recipes.qat("mxfp4"), normal(4, 32)


class Gained(nnx.Linear):
    def __init__(self, rngs):
        super().__init__(32, 8, use_bias=False, rngs=rngs)
        self.scale = nnx.Param(jax.random.normal(rngs(), (8,)))


class Awkward(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)

        def param(*shape):
            return nnx.Param(jax.random.normal(rngs(), shape))

        self.gained, self.named = Gained(rngs), Gained(rngs)
        self.named.weight = param(32, 8)
        self.embed = nnx.Embed(8, 32, rngs=rngs)
        self.embed.scale, self.tied, self.twice = param(32), self.embed.embedding, self.gained
        self.list, self.dict = nnx.List([param(2), param(2)]), nnx.data({"a": [param(3)]})
        self.count, self.key = nnx.Variable(seed), nnx.Variable(jax.random.key(seed))
        self.cache = nnx.Cache({"k": jnp.full(2, seed), "v": (jnp.full(3, seed + 0.5),)})
        self.stats, self.empty = nnx.BatchStat(jnp.full(2, seed, jnp.bfloat16)), nnx.Variable(None)
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))


def values(model):
    leaves = jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngState)))
    return [jax.random.key_data(x) if "key" in str(getattr(x, "dtype", "")) else x for x in leaves]


def test_every_variable_is_carried_once(tmp_path):
    saved, fresh = Awkward(1), Awkward(2)
    tensors = mxnn.weights(saved)
    assert set(tensors) == {
        *("gained.weight", "gained.scale", "named.weight", "named.kernel", "named.scale"),
        *("embed.weight", "embed.scale", "list.0", "list.1", "dict.a.0"),
        *("count", "key", "cache.k", "cache.v.0", "stats"),
    }
    checkpoint.save(tmp_path / "out", tensors)
    mxnn.load_weights(fresh, checkpoint.load(tmp_path / "out"))
    assert_same_bits(values(fresh), values(saved))
    assert fresh.tied is fresh.embed.embedding and type(fresh.count.get_value()) is int


def test_a_shared_variable_loads_from_any_of_its_names_if_they_agree():
    saved, fresh = Awkward(1), Awkward(2)
    tensors = mxnn.weights(saved)
    tensors["tied"] = tensors.pop("embed.weight")
    mxnn.load_weights(fresh, tensors)
    mxnn.load_weights(fresh, tensors | {"embed.weight": tensors["tied"]})
    other = tensors | {"embed.weight": normal(8, 32)}
    with pytest.raises(ValueError, match="are one variable in the model"):
        mxnn.load_weights(fresh, other)
    mxnn.load_weights(fresh, other, ignore="embed")
    assert_same_bits(values(fresh), values(saved))


def test_names_that_cannot_be_told_apart_are_refused():
    model = nnx.Module()
    model.held = nnx.data({"a.b": nnx.Param(X), "a": {"b": nnx.Param(X)}})
    with pytest.raises(ValueError, match=r"both be named 'held\.a\.b'"):
        mxnn.weights(model)


def test_a_tied_kernel_that_was_frozen_loads_beside_its_embedding():
    def build(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Embed(32, 32, rngs=rngs), nnx.Linear(32, 32, rngs=rngs))
        model.layers[1].kernel = model.layers[0].embedding
        mxnn.convert(model, QAT)
        return model

    mxnn.freeze(saved := build(0))
    tensors, fresh = mxnn.weights(saved), build(1)
    with pytest.raises(ValueError, match=r"'layers\.0\.weight' has no tensor"):
        mxnn.load_weights(fresh, {k: x for k, x in tensors.items() if k != "layers.0.weight"})
    mxnn.load_weights(fresh, tensors)
    assert_same_bits(mxnn.weights(fresh), tensors)


def test_a_released_checkpoint_loads_whole():
    tensors, model = checkpoint.load(Path(__file__).parent / "released"), Released(nnx.Rngs(1))
    with pytest.warns(UserWarning, match="'signed.weight_hadamard32' does not state the signs"):
        mxnn.load_weights(model, tensors)
    found = {name.partition("_hadamard")[0]: x for name, x in mxnn.weights(model).items()}
    found["head.weight"] = found.pop("head.scale")
    assert_same_bits(found, {name.partition("_hadamard")[0]: x for name, x in tensors.items()})


BASES = {
    "none": None,
    "H32": mx.Hadamard(32),
    "H16": mx.Hadamard(16),
    "signed": mx.Hadamard(32, (1, -1) * 16),
    "other signs": mx.Hadamard(32, (-1, 1) * 16),
}


def in_basis(transform, seed=1):
    recipe = mx.Recipe(mx.Matmul(None, "mxfp4", transform=transform))
    return mxnn.Linear(32, 32, recipe=recipe, rngs=nnx.Rngs(seed))


@pytest.mark.parametrize("name", BASES)
def test_packed_weights_load_in_their_own_basis_only(name):
    saved = in_basis(BASES[name], 0)
    floats = mxnn.weights(saved)
    mxnn.freeze(saved)
    packed = mxnn.weights(saved)
    for other, transform in BASES.items():
        mxnn.load_weights(layer := in_basis(transform), floats)
        if other != name:
            with pytest.raises(ValueError, match="the recipe that they were frozen under"):
                mxnn.load_weights(layer, packed)
        else:
            mxnn.load_weights(layer, packed)
        assert_same_bits(mxnn.weights(layer), packed if other == name else floats)


def test_no_other_way_changes_a_basis():
    mxnn.freeze(plain := in_basis(None)), mxnn.freeze(rotated := in_basis(BASES["H32"]))
    quartet = mxnn.Linear(32, 32, recipe=mx.recipes.quartet(), rngs=nnx.Rngs(0))
    decoded = jax.tree.map(
        lambda x: mx.dequantize(x) if isinstance(x, mx.MXArray) else x,
        mxnn.weights(rotated),
        is_leaf=lambda x: isinstance(x, mx.MXArray),
    )
    for layer, tensors, message in [
        (quartet, mxnn.weights(plain), "were packed with no transform"),
        (rotated, mxnn.weights(plain), "were packed with no transform"),
        (nnx.Linear(32, 32, rngs=nnx.Rngs(0)), mxnn.weights(rotated), "has no transform"),
        (quartet, decoded, "are in a Hadamard basis"),
    ]:
        with pytest.raises(ValueError, match=message):
            mxnn.load_weights(layer, tensors)
    mxnn.load_weights(layer := in_basis(mx.Hadamard(32, [1] * 32)), mxnn.weights(rotated))
    assert_same_bits(mxnn.weights(layer), mxnn.weights(rotated))


# A layer's class and arguments, the spec of its kernel, and that of its packed matrices.
SHARDED = {
    "out": (mxnn.Linear, (32, 8), (None, "x"), (None, "x")),
    "in": (mxnn.Linear, (64, 8), ("x", None), ("x", None)),
    "split blocks": (mxnn.Linear, (32, 8), ("x", None), (None, None)),
    "heads": (mxnn.LinearGeneral, (32, (4, 2)), (None, "x", None), (None, "x")),
    "einsum": (mxnn.Einsum, ("ti,oi->to", (8, 32)), ("x", None), (None, "x")),
    "conv": (mxnn.Conv, (32, 8, 1), (None, None, "x"), (None, None, "x")),
}


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        quick_if(kind == AxisType.Auto and case in ("split blocks", "heads"), case, kind)
        for case in SHARDED
        for kind in (AxisType.Auto, AxisType.Explicit)
    ],
)
def test_packed_weights_keep_their_metadata_and_sharding(case, kind):
    cls, args, spec, expected = SHARDED[case]

    def build():
        layer = cls(*args, recipe=mx.recipes.qat("nvfp4"), rngs=nnx.Rngs(0))
        layer.kernel = nnx.Param(layer.kernel[...], out_sharding=spec, role="projection")
        return layer

    def frozen():
        mxnn.freeze(layer := build())
        return layer

    with jax.set_mesh(mesh := jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))):
        floats, layer = build(), frozen()
        tensors = jax.device_get(mxnn.weights(layer))
        loaded = [build(), nnx.eval_shape(build), frozen(), nnx.eval_shape(frozen)]
        for other in loaded:
            mxnn.load_weights(other, tensors)
        for other in (layer, *loaded):
            assert (other.kernel.role, other.kernel.out_sharding) == ("projection", expected)
            state = nnx.state(other, mxnn.Packed)
            wanted = nnx.get_named_sharding(state, mesh)
            assert [s.spec for s in jax.tree.leaves(wanted)][2:] == [P()]
            for part, sharding in zip(*map(jax.tree.leaves, (state, wanted)), strict=True):
                assert part.sharding.is_equivalent_to(sharding, part.ndim)
            assert_same_bits(mxnn.weights(other), tensors)
        mxnn.load_weights(empty := nnx.eval_shape(build), jax.device_get(mxnn.weights(floats)))
        assert empty.kernel[...].sharding.is_equivalent_to(floats.kernel[...].sharding, len(spec))
        x = normal(4, 64 if case == "in" else 32)
        np.testing.assert_allclose(nnx.jit(cls.__call__)(layer, x), floats(x), atol=1e-5)
