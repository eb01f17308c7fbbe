import numpy as np
import pytest

import mxjax as mx
from mxjax import analysis
from tests.support import normal


def test_errors_pool_by_adding():
    w = normal(8, 64)
    pooled = analysis.quantization_error(w[:4], "mxfp4") + analysis.quantization_error(
        w[4:], "mxfp4"
    )
    assert vars(pooled) == pytest.approx(vars(analysis.quantization_error(w, "mxfp4")))


def test_a_tensor_scale_clips_nothing():
    assert not any(
        analysis.quantization_error(normal(8, 8, seed=s), "fp8_e4m3").clipped for s in range(8)
    )


def test_hardware_errors_of_one_known_output():
    # gfx950 gives 127.5, and the exact sum is 2^-7 less: 1024 units in the last place.
    x, w = np.float32([[16, -1.625]]), np.float32([[8.25], [0.3125]])
    [error] = analysis.hardware_errors(x, w, "mxfp8", [mx.hardware.gfx950])
    relative = 2**-7 / 127.4921875
    expected = ["gfx950", "inferred", "mxfp8_e4m3", 1, 1024, 1024, relative, -relative, 2**-7 / 4]
    assert list(vars(error).values()) == pytest.approx(expected)
