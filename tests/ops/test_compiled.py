"""The fast paths of a CPU, seen in the compiled program."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxjax as mx
from mxjax._src.quantize.rules import least_squares
from mxjax._src.quantize.scaling import choose_scales
from mxjax._src.xla.primitive import wide_types
from tests.support import normal, quick_if

X = jax.ShapeDtypeStruct((4, 128), np.float32)
pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU's compiler")


def compiled(function, *args):
    return jax.jit(function).lower(*args).compile().as_text()


@pytest.mark.parametrize("format", ["nvfp4", quick_if(False, "nf4")])
def test_moderate_scales_have_a_branch_without_float64(format):
    text = compiled(lambda x: mx.fake_quantize(x, format), X)
    loops = [x for x in text.split("\n\n") if re.search(r"f32\[4,\d+,(16|64)\]\S* multiply", x)]
    assert " conditional(" in text
    assert sorted("f64[" in loop for loop in loops) == [False, True]


def test_only_a_tensor_scale_makes_decoding_branch():
    for format, branches in [("nvfp4", True), ("mxfp4", False)]:
        q = jax.eval_shape(lambda x, format=format: mx.quantize(x, format), X)
        assert ("stablehlo.case" in jax.jit(mx.dequantize).lower(q).as_text()) == branches


def test_divisions_join_the_loops_that_use_them():
    text = compiled(lambda x: mx.quantize(x, "nvfp4").codes, X)
    assert not re.search(r"ROOT \S+ = \S+ divide\(", text)


def test_estimates_leave_search_few_exact_comparisons():
    @jax.jit
    def rivals(x):
        site, scales = choose_scales(x, None, None, None, mx.Quantizer("nvfp4"), -1)
        steps = jnp.int32([0, -2, -1, 1, 2, 3]).reshape(-1, 1, 1, 1)
        return least_squares._may_win(site, jnp.minimum(scales.block + steps, 126)).sum(0) - 1

    with wide_types():
        found = np.asarray(rivals(normal(64, 128) * (np.arange(128) >= 16)))
    assert found.min() == 0 and found.sum() <= 2
