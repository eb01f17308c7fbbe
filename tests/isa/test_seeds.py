"""Tensors rounded with the chips' bits, and the seeds of real kernels."""

import jax
import numpy as np
import pytest

import mxjax as mx
from mxjax.isa import seeds
from tests.isa import reference
from tests.isa.reference import ELEMENTS, FLOATS
from tests.support import MATMUL, assert_same_bits, normal, quick_if

PER_INSTRUCTION = {"gfx950": {"8": 1, "6": 32, "4": 2}, "gfx1250": {"8": 8, "6": 16, "4": 8}}


def on(chip, format="mxfp4", **options):
    return mx.Quantizer(format, rounding="stochastic", hardware=chip, **options)


@pytest.mark.parametrize("chip", PER_INSTRUCTION)
@pytest.mark.parametrize(
    ("name", "source"),
    [quick_if(i % 3 == j, n, s) for i, n in enumerate(ELEMENTS) for j, s in enumerate(FLOATS)],
)
def test_tensors_round_as_the_instructions_do_with_saturation(chip, name, source):
    count, axis = PER_INSTRUCTION[chip][name[-1]], -1 - (source == "f16")
    x = (normal(9, 75) * 2.0 ** np.random.default_rng(0).integers(-12, 1, 75)).astype(
        FLOATS[source]
    )
    words = np.random.default_rng(1).integers(0, 2**32, (9, -(-75 // count)), dtype=np.uint32)
    quantizer = on(chip, mx.Format(ELEMENTS[name]))
    moved, moved_words = np.moveaxis(x, -1, axis), np.moveaxis(words, -1, axis)
    q = mx.quantize(moved, quantizer, axis, seeds=moved_words)
    scales = np.moveaxis(q.scales, axis, -1).tolist()
    expected = np.zeros(x.shape, np.uint8)
    for i, k in np.ndindex(x.shape):
        reading = "words" if chip == "gfx950" else "halves"
        r = reference.random_words(int(words[i, k // count]), count, reading)[k % count]
        arguments = float(x[i, k]), source, ELEMENTS[name], scales[i][k // 32], r
        expected[i, k] = reference.narrow(*arguments, ovfl=True)
    assert_same_bits(np.moveaxis(q.codes, axis, -1), expected)
    fake = mx.fake_quantize(moved, quantizer, axis, seeds=moved_words)
    assert_same_bits(fake, mx.dequantize(q, x.dtype))


@pytest.mark.parametrize(("chip", "both_up"), [("gfx950", 0.125), ("gfx1250", 0.0625)])
def test_a_key_gives_fair_seeds_and_the_chips_correlation(chip, both_up):
    # 4.5 rounds up when the top two bits are set. gfx950's neighbours share one of those two.
    x = np.full((512, 512), 4.5, np.float32)
    up = np.asarray(mx.fake_quantize(x, on(chip), key=jax.random.key(0))) == 6
    assert up.mean() == pytest.approx(0.25, abs=0.006)
    assert (up[:, ::2] & up[:, 1::2]).mean() == pytest.approx(both_up, abs=0.005)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_e4m3"])
def test_small_seeds_truncate(format):
    x, count = normal(4, 64), 1 if format == "fp8_e4m3" else 2
    threads = np.arange(256 // count, dtype=np.uint32).reshape(4, -1)
    expected = mx.fake_quantize(x, mx.Quantizer(format, rounding="truncate"))
    assert_same_bits(mx.fake_quantize(x, on("gfx950", format), seeds=threads), expected)


def test_a_recipe_rounds_with_the_chips_bits():
    recipe, x = mx.Recipe(dgrad=mx.Matmul(on("gfx950"), "mxfp4", "gfx950")), np.eye(256, dtype="f4")
    dot = jax.vjp(
        lambda x: mx.dot_general(
            x, np.eye(256, dtype="f4"), MATMUL, recipe=recipe, key=jax.random.key(0)
        ),
        x,
    )
    up = np.asarray(dot[1](np.full_like(x, 4.5))[0]) == 6
    assert (up[:, ::2] & up[:, 1::2]).mean() == pytest.approx(0.125, abs=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: on("hopper"), "gfx950, gfx1250"),
        (lambda: on("gfx950", "mxint8"), "e4m3, e5m2"),
        (lambda: on("gfx950", mx.Format("e2m3", 16)), "32 e2m3 elements"),
        (lambda: mx.Quantizer("mxfp4", hardware="gfx950"), "rounding='stochastic'"),
        (lambda: mx.quantize(normal(8), "mxfp4", seeds=np.zeros(8, "u4")), "uses no seeds"),
        (lambda: mx.quantize(normal(8), on(None), seeds=np.zeros(4, "u4")), "each element"),
        (lambda: mx.quantize(normal(8), on("gfx950"), seeds=np.zeros(8, "u4")), r"shape \(4,\)"),
        (lambda: mx.quantize(normal(8), on("gfx950")), "needs a key"),
        (lambda: mx.quantize(normal(8), on("gfx950"), key=0, seeds=0), "only one"),
        (lambda: seeds.aiter((4, 12), 0), "multiple of 8"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_philox_gives_random123s_known_answers():
    keys = [[0, 0], [0xA4093822, 0x299F31D0]]
    counters = [[0] * 4, [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]]
    assert seeds.philox(keys, counters).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]


def test_aiter_counts_runs_of_eight():
    found = seeds.aiter((3, 16), seed=5 << 32 | 7, offset=2**32 - 2)
    assert found.shape == (3, 8)
    assert_same_bits(found[2, 4:], seeds.philox([7, 5], [3, 1, 0, 0]))


def test_hashes():
    def wang(x):
        x = (x ^ 61 ^ x >> 16) * 9 % 2**32
        x = (x ^ x >> 4) * 0x27D4EB2D % 2**32
        return x ^ x >> 15

    def composable(x, thread):
        d = f"{x % 2**16 ^ x >> 16:016b}"
        return (int(d[-5:] + d[:-5], 2) * 0x7000149 ^ 0x13371337 ^ thread * 229791 ^ 42) % 2**32

    x, threads = normal(50), np.arange(50) * 4001
    bits = x.view(np.uint32).tolist()
    assert seeds.hipblaslt(x).tolist() == [reference.prng(b) for b in bits]
    assert seeds.primus_turbo(threads, 9).tolist() == [wang(t ^ 9) for t in threads.tolist()]
    expected = list(map(composable, bits, threads.tolist(), strict=True))
    assert seeds.composable_kernel(x, threads, 42).tolist() == expected
