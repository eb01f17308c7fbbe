"""The verdict on a real Triton kernel, under Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import mxjax as mx
from mxjax import testing
from tests.support import normal

pytestmark = pytest.mark.exhaustive

CAUSES = {
    "none": None,
    "nibbles": "swapped nibbles in b",
    "strides": "transposed elements in a",
    "store": "a transposed result",
    "b as plain": "shuffled scales in b",
    "a as blocked": "unshuffled scales in a",
    "next block": "scales off by one in a",
    "bias": "scales off by one in a",
    "lane": "scales from the wrong lane in a",
    "byte": "scales from the wrong byte in b",
    "tail": "a dropped tail of K",
    "flush": "flushed subnormals in b",
    "no alpha": "a missing tensor scale in b",
    "divide": "an inverted tensor scale in b",
    "mask": "unknown",
}
M, K, N = 128, 320, 192
WEIGHTS = mx.Quantizer("mxfp4", prescale=3 / 4)  # It has a tensor scale.


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For certain operands and for Gaussian ones: those, and the result under each mistake."""
    torch = pytest.importorskip("torch", reason="needs the optional extra: pip install '.[probe]'")
    pytest.importorskip("triton", reason="needs the optional extra: pip install '.[probe]'")
    operands = [
        testing.certain_operands(M, K, N, "mxfp8", WEIGHTS.stored_format, seed=1),
        (mx.quantize(normal(M, K), "mxfp8"), mx.quantize(normal(K, N), WEIGHTS, 0)),
    ]
    cases = [
        (*a.to_packed(torch=True)[:2], *b.mT.to_packed("torchao", torch=True), dtype)
        for (a, b), dtype in zip(operands, (torch.float32, torch.float16), strict=True)
    ]
    folder, script = tmp_path_factory.mktemp("triton"), Path(__file__).with_name("triton_kernel.py")
    as_bytes = [[x.view(torch.uint8) for x in case[:4]] + list(case[4:]) for case in cases]
    torch.save(as_bytes, folder / "in")
    command = [sys.executable, script, folder / "in", folder / "out", *CAUSES]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    return list(zip(operands, torch.load(folder / "out", weights_only=True), strict=True))


@pytest.mark.parametrize("hardware", [None, "gfx950"])
@pytest.mark.parametrize("mistake", CAUSES)
def test_each_planted_mistake_is_named(runs, mistake, hardware):
    for (a, b), results in runs:
        verdict = testing.explain(results[mistake], a, b, hardware=hardware)
        assert verdict.cause == CAUSES[mistake], verdict.report
        if mistake == "mask":
            assert "All of them are zero" in verdict.report
            assert "Rows: all. Columns: 24-31 of every 32." in verdict.report


def test_certain_operands_give_the_exact_bits(runs):
    (a, b), results = runs[0]
    assert (results["none"].numpy() == mx.scaled_matmul(a, b, hardware="ideal")).all()
