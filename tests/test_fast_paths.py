"""What the upper layers do only for speed or for memory. No result would show that it had gone."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mxjax as mx
from mxjax import analysis, checkpoint, models
from mxjax._src.matmul.operand import Operand
from mxjax._src.measures import operands, tensors, units
from mxjax._src.xla.primitive import wide_types
from mxjax.checkpoint import converting
from mxjax.models import attention, scoring, sharding
from mxjax.ptq import decoders, fitting, moments
from tests.models.folders import LLAMA
from tests.support import normal

pytestmark = pytest.mark.usefixtures("standard_promotion")


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def lowered(function, *args, platform="cpu"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,))


def dot_types(function, *args):
    """The type of the right operand of each matmul that has no batch axes."""
    lines = lowered(function, *args).as_text().splitlines()
    dots = (line for line in lines if "dot_general" in line and "batching_dims" not in line)
    return [re.search(r"tensor<[\dx]*(\w+)>\) ->", line)[1] for line in dots]


def abstract_decoder():
    return nnx.eval_shape(lambda: models.Decoder(LLAMA, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_only_a_cpu_scores_token_by_token_and_nothing_takes_an_argmax(platform):
    heads, tokens = [abstract_decoder().head] * 2, (np.arange(17), [floats(17, 64)] * 2)
    text = lowered(scoring._measure, heads, tokens, platform=platform).as_text()
    assert ("stablehlo.while" in text) == (platform == "cpu") and "@argmax" not in text


def test_a_device_gets_larger_batches(monkeypatch):
    tokens = np.zeros((32, 512), int)
    assert len(decoders.in_batches(tokens)) == 16
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert len(decoders.in_batches(tokens)) == 2


@pytest.mark.parametrize(("window", "share"), [(None, 0.7), (128, 0.4)])
def test_attention_skips_most_of_what_is_masked(window, share):
    x = floats(1, 1024, 1, 256)
    cost = lowered(lambda x: attention.causal_attention(x, x, x, window, None), x).cost_analysis()
    assert cost["flops"] < share * 4 * 1024**2 * 256


def test_plain_experts_do_not_each_multiply_every_row():
    experts = nnx.eval_shape(lambda: models.Experts(8, 32, 32, rngs=nnx.Rngs(0)))
    jaxpr = jax.make_jaxpr(models.Experts.__call__)(experts, floats(64, 32), np.full(8, 8))
    assert "ragged_dot" not in str(jaxpr)


def test_a_compiled_step_copies_no_weight():
    model = nnx.Dict(weights=nnx.Param(jnp.ones(4)), calls=nnx.Variable(jnp.zeros(4)))
    before = model.weights[...].unsafe_buffer_pointer()
    sharding.compiled(lambda model, x: model.calls.set_value(model.weights[...] + x))(model, 1.0)
    assert model.weights[...].unsafe_buffer_pointer() == before and model.calls[...].min() == 2


def test_calibration_multiplies_bfloat16():
    def first_group(layer, x):
        return decoders._working_copy(layer).project(layer.enter(x)._replace(inputs=short), 0)

    short = jnp.zeros((1, 8, 64), jnp.bfloat16)
    assert dot_types(first_group, abstract_decoder().layers[0], floats(1, 8, 64)) == ["bf16"] * 3


def test_a_hessian_is_summed_above_its_diagonal_from_operands_that_are_laid_out():
    total, x = jax.eval_shape(lambda: moments.Moments.zeros(2048)), floats(256, 2048)
    accumulate = moments.accumulate.__wrapped__
    assert lowered(accumulate, total, x).cost_analysis()["flops"] < 0.7 * 2 * 256 * 2048**2
    assert dot_types(accumulate, total, x) == ["bf16"] * 4
    assert "laid_out" in str(jax.make_jaxpr(accumulate)(total, x))


def test_any_number_of_rows_is_summed_in_one_shape(monkeypatch):
    shapes = set()
    monkeypatch.setattr(moments, "accumulate", lambda total, x: shapes.add(x.shape))
    for count in (1, 300):
        moments.accumulate_rows(None, normal(count, 8))
    assert len(shapes) == 1


def test_the_sweeps_target_is_not_computed_anew_in_its_loops():
    square = floats(32, 32)
    traced = fitting._solve.trace(mx.Quantizer("mxfp4"), square, None, square, square, 1, 1, 1)
    assert "mx_materialize" in [eqn.primitive.name for eqn in traced.jaxpr.eqns]


def test_the_monitor_reads_an_operand_in_one_reduction_of_stored_values():
    with wide_types():
        jaxpr = str(jax.make_jaxpr(lambda x: operands._sums(x, Operand(x), 1, None))(floats(8, 32)))
    assert re.findall(r"mx_materialize|\breduce\w*", jaxpr) == ["mx_materialize", "reduce"]


def test_a_small_product_on_a_device_is_not_optimised(monkeypatch):
    monkeypatch.delattr(units, "scaled_matmul")
    x, w = np.float32([[16, -1.625]]), np.float32([[8], [0.3125]])
    assert analysis.hardware_errors(x, w, "mxfp8", ["gfx950"])[0].differing == 1


def test_products_on_the_host_are_too_small_for_threads():
    class Rows(np.ndarray):
        def __matmul__(self, other):
            sizes.append(self.size * other.shape[1])
            return np.asarray(self) @ other

    sizes, x, w = [], normal(16, 512), normal(100, 512)
    np.testing.assert_allclose(tensors.dots(x.view(Rows), w), x @ w.T, atol=1e-3)
    assert max(sizes) <= tensors.SERIAL_PRODUCTS


def test_convert_quantises_all_shapes_as_one_and_reads_them_aligned(tmp_path, monkeypatch):
    shapes, quantize = [], converting._quantize
    monkeypatch.setattr(
        converting, "_quantize", lambda x, *a, **k: shapes.append(x.shape) or quantize(x, *a, **k)
    )
    checkpoint.save(tmp_path / "plain", {f"{n}.weight": normal(n, 32 * n) for n in range(1, 9)})
    checkpoint.convert(tmp_path / "plain", tmp_path / "packed", "mxfp4")
    assert shapes == [(converting.CHUNK,)] * 8
    # JAX takes over such a buffer, and copies any other.
    assert not any(x.ctypes.data % 64 for x in list(checkpoint.load(tmp_path / "plain").values()))


def test_an_eager_transform_lets_go_of_each_array_after_its_last_use():
    def chain(x, w):
        for _ in range(20):
            x = -x
        jax.debug.callback(lambda: alive.append(sum(a.shape == (3, 32) for a in jax.live_arrays())))
        return x @ w

    alive = []
    mx.transform(chain, mx.recipes.qat("mxfp4"))(normal(3, 32), normal(32, 32))
    jax.effects_barrier()
    assert alive[0] < 10
