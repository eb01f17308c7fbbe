"""Captures that earlier releases wrote keep opening, and their rows keep their meaning.

mxjax 0.1.0 made these from stand-in devices with its own models, and refused most jobs. The
digests are of the rows as that release read them.
"""

import hashlib
from pathlib import Path

import pytest

from mxjax import hardware, probe
from tests.probe.commands import corrected, run, verdicts

DIGESTS = {
    "gfx950": {
        "v_mfma_scale_f32_32x32x64_f8f6f4 e5m2/32/e8m0 e2m1/32/e8m0": "4cfdc8246f2144c7",
        "v_mfma_f32_32x32x64_f8f6f4 e2m1 e3m2": "3db8295f93ac284c",
    },
    "gfx1250": {"v_wmma_scale16_f32_32x16x128_f4 e2m1/16/e8m0 e2m1/16/e8m0": "c67bd77ec4e336ad"},
    "blackwell": {
        "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16 e2m1/16/e4m3 e2m1/16/e4m3": (
            "fe7ee680388e6fed"
        )
    },
}
OLD_GFX950 = hardware.gfx950.replace(products_per_step=32, products_overflow=True)
OLD_MODELS = {
    "gfx950": OLD_GFX950,
    "gfx1250": hardware.gfx1250.replace(**OLD_GFX950.parameters | {"group_rounding": "down"}),
    "blackwell": hardware.blackwell,
}


def stored(target):
    return Path(__file__).with_name(f"capture-1-{target}.zip")


def digest(rows):
    arrays = rows.a, rows.b, rows.c, rows.scale_a, rows.scale_b, rows.d
    return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()[:16]


@pytest.mark.parametrize(
    ("target", "jobs", "conversions"),
    [("gfx950", 149, 1), ("gfx1250", 230, 1), ("blackwell", 15, 0)],
)
def test_version_1_opens_whole(target, jobs, conversions):
    report = probe.check(stored(target), OLD_MODELS[target])
    found = report.capture
    assert {job.name: digest(rows) for job, rows in found.dots.items()} == DIGESTS[target]
    assert [x.wrong for x in found.conversions] == [0] * conversions
    assert len(found.dots) + conversions + len(found.refused) == jobs and not found.unfinished
    assert report.matches and len(report.outcomes) == len(DIGESTS[target])
    assert ("diagonal only" in str(report)) == (target != "blackwell")


def test_the_commands_read_version_1():
    assert "gfx950 (silicon) does not match" in run("check", stored("gfx950"), status=1)
    text = run("fit", stored("gfx950"), "--instructions", "*scale*", "--output", "model.json")
    assert corrected(text) == {"products_per_step": "32"}
    assert verdicts(text).keys() == OLD_GFX950.parameters.keys() - {"result_format", "fp16_ovfl"}
    model = hardware.load("model.json")
    assert (model.evidence, model.products_per_step) == ("inferred", 32)


def test_a_model_with_other_accumulators_is_refused():
    text = run("check", stored("blackwell"), "--hardware", "gfx1250_f16", status=1)
    assert "has float16 accumulators" in text
