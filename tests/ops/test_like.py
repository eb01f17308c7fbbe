"""`Quantizer.like` against each library."""

import hashlib
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import mxjax as mx
from tests.ops import libraries
from tests.support import MATMUL, MX, assert_same_bits, normal, quick_if

like = mx.Quantizer.like
BF16 = ml_dtypes.bfloat16
OWN = {
    "nvfp4 alone": mx.Format("e2m1", 16, "e4m3"),
    "nvfp4 tiles": mx.Format("e2m1", (16, 16), "e4m3", tensor_scale=True),
    "fp8": mx.Format("e4m3", 128, "float32"),
    "fp8 tiles": mx.Format("e4m3", (128, 128), "float32"),
    "fp8 e8m0": mx.Format("e4m3", 128),
    "fp4": mx.Format("e2m1", 32, "float32"),
}
FORMATS = {
    "torchao": ["nvfp4", "nvfp4 alone", *MX[:5]],
    "transformer-engine": ["nvfp4", "nvfp4 tiles"],
    "vllm": ["nvfp4"],
    "compressed-tensors": ["nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8"],
    "modelopt": ["nvfp4", "mxfp4", "mxfp8"],
    "aiter": ["mxfp4"],
    "triton": ["mxfp4", *MX[:2]],
    "deepgemm": ["fp8", "fp8 tiles", "fp8 e8m0", "fp4", "mxfp4"],
    "microxcaling": MX,
    "qwix": ["mxfp4", "mxfp8", "nvfp4"],
}
CASES = [f"{library}, {format}" for library, formats in FORMATS.items() for format in formats]
CASES += [f"torchao, {f}, {rule}" for f in ("mxfp4", "mxfp8") for rule in ("ceil", "even", "rceil")]
QUICK = ["transformer-engine, nvfp4", "modelopt, mxfp4"]

# Of each library's own output for `patterns`, so that a machine without it can check too.
DIGESTS = json.loads(Path(__file__).with_name("libraries.json").read_text())


def both(case):
    """Our quantiser, and the library's."""
    library, format, *rule = case.split(", ")
    # The releases that install round FP4's ties away; later sources round them to even.
    old = library in ("aiter", "triton") and format == "mxfp4"
    options = {"rounding": "nearest_away"} if old else {}
    quantizer = like(library, OWN.get(format, format), *rule, **options)
    function = getattr(libraries, library.replace("-", "_"))
    return quantizer, lambda x: function(x, quantizer.format, *rule)


def patterns(seed, low, high, dtype=BF16):
    """Blocks whose largest exponent field is from `low` to `high`, with ties and both zeros."""
    word = np.random.PCG64(seed).random_raw((4, 256, 256)).astype(np.uint32).astype(np.int64)
    top = (low + word[0, :, ::32] % (high - low + 1)).repeat(32, 1)
    field = np.maximum(top - word[1] % (1 + word[0, :, :1] % 24), 0)
    bits = np.where(word[2] % 16 == 0, 0, field << 23 | word[3] % 2**23) | word[3] >> 31 << 31
    bits[0, :128] &= 1 << 31
    kept = bits & -(1 << 16)
    if dtype == np.float32:  # Half of the rows lie within a few steps of bfloat16's values.
        kept = np.where(word[1, :, :1] % 2, bits, kept | (word[2] >> 8) % 4 * (field > 0))
    return kept.astype(np.uint32).view(np.float32).astype(dtype)


def digest(q):
    return hashlib.sha256(
        np.asarray(q.data).tobytes() + np.asarray(q.scales).tobytes()
    ).hexdigest()[:16]


@pytest.mark.parametrize("case", [quick_if(case in QUICK, case) for case in CASES])
def test_recorded_outputs(case):
    assert digest(mx.quantize(patterns(0, 112, 130), both(case)[0])) == DIGESTS[case]


@pytest.mark.exhaustive
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("case", CASES)
def test_the_library_itself(case):
    quantizer, theirs = both(case)
    assert digest(theirs(patterns(0, 112, 130))) == DIGESTS[case]
    ranges = [(120, 130), (126, 127), (0, 254), (0, 30), (240, 254)]
    for dtype in (BF16, np.float32):
        inputs = [patterns(seed, *ends, dtype) for seed, ends in enumerate(ranges)]
        for x in [*inputs, *(normal(256, 256, seed=seed).astype(dtype) for seed in range(4))]:
            found, expected = mx.quantize(x, quantizer), theirs(x)
            if expected.tensor_scale is not None:
                assert_same_bits(found.tensor_scale, expected.tensor_scale)
            sound = np.isfinite(found.scale_values)
            assert sound.mean() > 0.9
            assert_same_bits(np.asarray(found.scales)[sound], np.asarray(expected.scales)[sound])
            sound = sound.repeat(256 // sound.shape[0], 0).repeat(256 // sound.shape[1], 1)
            assert_same_bits(np.asarray(found.codes)[sound], np.asarray(expected.codes)[sound])


@pytest.mark.exhaustive
def test_a_given_global_scale_keeps_its_last_bit():
    lost = [e for e in np.float32(2688) / np.arange(3, 6, 1 / 32, "f4") if 1 / (1 / e) != e]
    x = patterns(0, 126, 128)
    for e in lost[:3]:
        found = mx.quantize(x, like("vllm", "nvfp4", global_scale=e))
        assert_same_bits(found, libraries.vllm(x, found.format, e))


@pytest.mark.exhaustive
def test_a_librarys_faults_are_kept():
    zeros = np.zeros((256, 256), BF16)
    assert np.isnan(mx.quantize(zeros, like("torchao", "nvfp4")).scale_values).all()
    tiny, infinite = np.float32([[2**-120] * 32, [np.inf] + [1] * 31])
    q = mx.quantize(np.stack([tiny, infinite]), like("torchao", "mxfp8"))
    assert q.scales.tolist() == [[0], [247]]
    assert mx.dequantize(q)[:, :2].tolist() == [[2**-121, 2**-121], [np.inf, 0]]


@pytest.mark.exhaustive
def test_it_is_a_quantiser_like_any_other():
    quantizer, x = like("transformer-engine", "nvfp4"), normal(2, 32, 64).astype(BF16)
    each = [mx.quantize(one, quantizer) for one in x]
    mapped = jax.jit(jax.vmap(lambda x: mx.quantize(x, quantizer)))(x)
    assert_same_bits(mapped, jax.tree.map(lambda *leaves: jnp.stack(leaves), *each))
    assert_same_bits(mx.fake_quantize(x[0].T, quantizer, 0).T, mx.dequantize(each[0], BF16))
    recipe = mx.Recipe(mx.Matmul(quantizer, quantizer), hardware="ideal")
    found = mx.dot_general(x[0], x[1].T, MATMUL, preferred_element_type="f4", recipe=recipe)
    assert_same_bits(found, mx.scaled_matmul(each[0], each[1].mT, hardware="ideal"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: like("torch", "mxfp4"), "Choose from: torchao, transformer-engine"),
        (lambda: like("aiter", "mxfp8"), "It knows: e2m1 under e8m0"),
        (lambda: like("triton", "mxfp4", "even"), "Choose from: rceil, floor"),
        (lambda: like("aiter", "mxfp4", "even"), "has one rule"),
        (lambda: like("torchao", "nvfp4", global_scale=2), "pass only tensor_scale"),
        (lambda: like("vllm", "nvfp4", global_scale=0), "positive"),
        (lambda: like("vllm", "nvfp4", headroom=0.5), "no headroom"),
        (lambda: mx.quantize(np.ones(32, "f2"), like("qwix", "mxfp4")), "Convert float16"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
