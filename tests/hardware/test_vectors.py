"""Dot products recorded on GPUs, and others computed by MMA-Sim and by AMD's calibrated models.

They are other people's data, so they live outside the repository: see `docs/architecture.md`.
"""

import collections

import numpy as np
import pytest

import mxjax as mx
from tests.hardware import cases
from tests.hardware.cases import scaled, unscaled, width
from tests.support import VECTORS, assert_same_bits, needs_vectors, quick_if

FILES = [
    path
    for folder in ("accumulation", "amd", "blackwell", "wide")
    for path in sorted((VECTORS / folder).glob("**/*.npz"))
    if not any(word in path.name for word in ("_cvt_", "_waves_"))
]
DEVICES = {
    "v100": "volta",
    "a100": "ampere",
    "ada": "ada",
    "h100": "hopper",
    "hopper": "hopper",
    "mi300x": "gfx942",
    "cdna3": "gfx942",
    "mi350x": "gfx950",
    "gfx950": "gfx950",
    "gfx1250": "gfx1250_f16",
    "rtx5070ti": "blackwell",
    "b200": "blackwell",
    "blackwell_mxf4": "blackwell",
    "blackwell": "blackwell_f8f6f4",
}
QUICK = ("_e4m3.", "e4m3_e4m3_k32", "acc16_16x16x64", "mxf4nvf4.", "gfx950_e2m1_e5m2_scale")
QUICK += ("a100_tf32_rebuilt",)
WIDE = {"fp16": "float16", "bf16": "bfloat16", "tf32": "tf32"}
BATCH = 1000

pytestmark = needs_vectors


def is_recorded(path):
    return path.parent.name != "generated"


def operand(rows, side, axis):
    """Each row as a 1 x K or a K x 1 matrix. FP6 and FP4 without scales get scales of 1."""
    codes, element = rows[side], str(rows[f"{side}_format"])
    if "scale_a" in rows:
        scales, scale = rows[f"scale_{side}"], str(rows["scale_format"]).lstrip("u")
        spec = scaled(element, codes.shape[1] // scales.shape[1], scale)
    elif element in WIDE or width(element) == 8:
        spec, scales = unscaled(WIDE.get(element, element)), None
    else:
        spec, scales = scaled(element), np.full_like(codes[:, ::32], 127)
    # Zeros add nothing, and under one depth many files share their compiled code.
    depth = 32 if element in WIDE else max(codes.shape[1], 128)
    codes = np.expand_dims(np.pad(codes, [(0, 0), (0, depth - codes.shape[1])]), -3 - axis)
    if scales is not None:
        padding = [(0, 0), (0, depth // spec[1] - scales.shape[1])]
        scales = np.expand_dims(np.pad(scales, padding), -3 - axis)
    return cases.operand(codes, scales, spec, axis)


def floats(bits):
    return bits.view(f"f{bits.itemsize}")[:, None, None]


def batches(path):
    """A file's arrays in runs of one length. The last run starts again from the first row."""
    arrays = dict(np.load(path))
    for start in range(0, count := len(arrays["d"]), BATCH):
        index = np.arange(start, start + BATCH) % count
        yield {key: x[index] if x.ndim else x for key, x in arrays.items()}


@pytest.mark.parametrize(
    "path",
    [
        quick_if(any(x in p.name for x in QUICK) and (is_recorded(p) or "ties" in p.name), p)
        for p in FILES
    ],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_every_row(path):
    device = next(device for start, device in DEVICES.items() if path.name.startswith(start))
    model = mx.hardware.MODELS[device + "_f16" * ("fp16_acc16" in path.name)]
    if "mmasync" in path.name:  # The legacy instruction: shorter steps, and c added after.
        model = mx.hardware.Kernel(model.replace(products_per_step=16), promote_every=32)
    for rows in batches(path):
        a, b, c = operand(rows, "a", -1), operand(rows, "b", -2), floats(rows["c"])
        for key in {"d", "d_ovfl"} & set(rows):
            saturating = key == "d_ovfl" or "fp16_ovfl" in rows
            hardware = model.replace(fp16_ovfl=True) if saturating else model
            found = mx.scaled_matmul(a, b, c, hardware=hardware)
            assert_same_bits(found, floats(rows[key]).astype(np.float32))


@pytest.mark.parametrize(
    "path",
    [
        quick_if("e2m1_e5m2" in path.name, path)
        for path in FILES
        if path.name.endswith("scale_16x16x128.npz") and "gfx950_e2m1" in path.name
        or "gfx950_e3m2_e3m2_scale" in path.name and "ties" not in path.name
    ],
    ids=lambda path: path.stem,
)  # fmt: skip
def test_amds_results_are_the_exact_sum_where_they_are_certain(path):
    [rows] = batches(path)
    arguments = operand(rows, "a", -1), operand(rows, "b", -2), floats(rows["c"])
    sure = np.asarray(mx.hardware.certain(*arguments, hardware="gfx950"))
    exact = np.asarray(mx.scaled_matmul(*arguments, hardware="ideal"))
    assert 0 < sure.sum() < sure.size
    for key in ("d", "d_ovfl"):
        assert_same_bits(floats(rows[key])[sure], exact[sure])


def test_no_row_is_missing():
    counts = collections.Counter()
    for path in FILES:
        source = path.name.split("_")[0] if is_recorded(path) else "generated"
        counts["wide" if path.parent.name == "wide" else source] += len(np.load(path)["d"])
    assert counts == {
        "ada": 10_000,
        "h100": 10_000,
        "b200": 10_000,
        "mi300x": 84,
        "mi350x": 12 + 3 + 5 + 3,
        "gfx1250": 309,
        "rtx5070ti": 39_936,
        "generated": 55_000 + 24_650 + 1_600 + 4_000,
        "wide": 130_120,
    }
