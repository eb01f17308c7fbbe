"""Dot products recorded on GPUs, and others computed by MMA-Sim.

They are other people's data, so they live outside the repository: see `docs/development.md`.
"""

import numpy as np
import pytest

import mxjax as mx
from tests.support import VECTORS, assert_same_bits, needs_vectors, quick_if

ROOT = VECTORS / "accumulation"
FILES = sorted(ROOT.glob("**/*.npz"))
DEVICES = {
    "ada": "ada",
    "h100": "hopper",
    "hopper": "hopper",
    "mi300x": "gfx942",
    "cdna3": "gfx942",
    "blackwell_mxf4": "blackwell",
    "blackwell": "blackwell_f8f6f4",
}

pytestmark = needs_vectors


def operand(rows, side, axis):
    """Each row as a 1 x K or a K x 1 matrix."""
    codes, element = rows[side], str(rows[f"{side}_format"])
    format, scales = mx.Format(element, None) if "scale_a" not in rows else None, None
    if format is None:
        scales = rows[f"scale_{side}"]
        block, scale = codes.shape[1] // scales.shape[1], str(rows["scale_format"]).lstrip("u")
        format, scales = mx.Format(element, block, scale), np.expand_dims(scales, -3 - axis)
    return mx.MXArray.from_codes(np.expand_dims(codes, -3 - axis), scales, format, axis)


@pytest.mark.parametrize(
    "path",
    [quick_if(path.parent == ROOT and "e5m2" not in path.name, path) for path in FILES],
    ids=lambda path: path.stem,
)
def test_every_row(path):
    rows = np.load(path)
    a, b = operand(rows, "a", -1), operand(rows, "b", -2)
    c, d = (rows[name].view(np.float32)[:, None, None] for name in "cd")
    if path.name.startswith("b200"):  # The legacy instruction: shorter steps, and c added after.
        legacy = mx.hardware.blackwell.replace(products_per_step=16)
        found = np.asarray(mx.scaled_matmul(a, b, hardware=legacy)) + c
    else:
        device = next(device for start, device in DEVICES.items() if path.name.startswith(start))
        found = mx.scaled_matmul(a, b, c, hardware=device)
    assert_same_bits(found, d)


def test_no_row_is_missing():
    counts = {"recorded": 0, "b200": 0, "generated": 0}
    for path in FILES:
        kind = "b200" if path.name.startswith("b200") else "recorded"
        counts[kind if path.parent == ROOT else "generated"] += len(np.load(path)["d"])
    assert counts == {"recorded": 20_084, "b200": 10_000, "generated": 55_000}
