import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import mxjax as mx
from mxjax import analysis
from mxjax import nnx as mxnn
from tests.nnx.models import FP4, Scanned, output_and_gradients, stacked, unoptimised
from tests.support import assert_same_bits, normal, quick_if

pytestmark = pytest.mark.usefixtures("standard_promotion")


def figures(x):
    """Of MXFP4 along the last axis, in NumPy."""
    blocks = np.asarray(x, float).reshape(-1, 32)
    scales = 2 ** (np.floor(np.log2(abs(blocks).max(-1, keepdims=True))) - 2)
    scaled = abs(blocks) / scales
    grid = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    rounded = grid[abs(scaled[..., None] - grid).argmin(-1)]
    noise = (((rounded - scaled) * scales) ** 2).sum()
    return (
        10 * np.log10((blocks**2).sum() / noise),
        (scaled > 6).mean(),
        np.mean((rounded == 0) & (blocks != 0)),
    )


@pytest.mark.parametrize("way", ["convert", quick_if(False, "transform")])
def test_all_six_operands_of_each_scanned_layer(way):
    model = stacked(lambda rngs: nnx.Linear(32, 32, use_bias=False, rngs=rngs), 2)
    w, x, dy = model.kernel[...], normal(64, 32) ** 3, normal(64, 32, seed=1) * np.float32(1e-25)
    monitor = analysis.Monitor()
    if way == "convert":
        mxnn.convert(model, FP4)
        layers = nnx.scan(nnx.remat(lambda x, layer: layer(x)), out_axes=nnx.Carry)
        with monitor.watching(model):
            nnx.jit(nnx.grad(lambda model: jnp.vdot(layers(x, model), dy)))(model)
    else:

        def layers(w, x):
            return lax.scan(jax.checkpoint(lambda x, w: (x @ w, None)), x, w)[0]

        def gradient(monitor):
            quantised = mx.transform(layers, FP4, weights="w", monitor=monitor)
            return jax.jit(jax.grad(lambda w: jnp.vdot(quantised(w, x), dy)))(w)

        assert_same_bits(gradient(monitor), gradient(None))
    inputs = x, mx.einsum("td,df->tf", x, w[0], recipe=FP4)
    gradients = mx.einsum("tf,df->td", dy, w[1], recipe=FP4), dy
    expected = [
        tensor
        for x, w, dy in zip(inputs, w, gradients, strict=True)
        for tensor in (x, w.T, dy, w, x.T, dy.T)
    ]
    table = monitor.table()
    assert [row.layer.lstrip("w") for row in table] == ["[0]"] * 6 + ["[1]"] * 6
    assert [f"{row.matmul} {row.operand}" for row in table[:6]] == [
        *("forward inputs", "forward weights", "dgrad gradient"),
        *("dgrad weights", "wgrad inputs", "wgrad gradient"),
    ]
    for row, tensor in zip(table, expected, strict=True):
        assert row.sqnr_db == pytest.approx(figures(tensor)[0], abs=1e-3)
        assert (row.clipped, row.flushed) == pytest.approx(figures(tensor)[1:], abs=2e-3)


@pytest.mark.exhaustive
def test_it_changes_no_result_and_sees_experts_and_attention():
    def build():
        noisy = mx.Recipe(
            FP4.forward, *[mx.Matmul(mx.Quantizer("mxfp4", rounding="stochastic"), "mxfp4")] * 2
        )
        mxnn.convert(model := Scanned(), noisy, include="experts", attention=True, rngs=nnx.Rngs(0))
        return model

    model, x, monitor = build(), normal(2, 16, 32), analysis.Monitor()
    before = nnx.graphdef(model)
    with monitor.watching(model):
        assert_same_bits(output_and_gradients(model, x), output_and_gradients(build(), x))
    assert nnx.graphdef(model) == before
    names = [
        "attn.qkv",
        "attn.scores",
        "attn.mix",
        "attn.out",
        "router",
        "experts.up",
        "experts.down",
    ]
    assert sorted(row.layer for row in monitor.table()) == sorted(
        f"blocks.{name}[{i}]" for name in names for i in range(3) for _ in range(6)
    )


def test_a_step_that_was_not_seen_is_an_error():
    model = mxnn.Linear(32, 4, recipe=FP4, rngs=nnx.Rngs(0))
    graph, state = nnx.split(model)
    with analysis.Monitor().watching(model) as monitor:
        nnx.merge(graph, state)(normal(2, 32))
    with pytest.raises(ValueError, match="Nothing was measured"):
        monitor.table()


@pytest.mark.exhaustive
def test_a_sample_of_a_large_operand_is_near_the_whole():
    model, x = mxnn.Linear(256, 512, recipe=mx.recipes.nvfp4(), rngs=nnx.Rngs(0)), normal(2000, 256)
    x[1, 0] = 3000  # It is in no sample, but sets the tensor scale of all.
    step, tables = unoptimised(nnx.grad(lambda model, x, dy: jnp.vdot(model(x), dy))), []
    for monitor in (analysis.Monitor(), analysis.Monitor(sample=None)):
        with monitor.watching(model):
            step(model, x, normal(2000, 512))
        tables.append(monitor.table())
    for part, whole in zip(*tables, strict=True):
        assert part != whole
        assert (part.clipped, part.flushed) == pytest.approx(
            (whole.clipped, whole.flushed), abs=0.01
        )
        assert part.operand == "inputs" or part.sqnr_db == pytest.approx(whole.sqnr_db, abs=0.15)
