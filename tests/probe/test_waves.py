"""gfx950's and gfx1250's jobs, on stand-ins that read their assembly."""

import json
import re
import zipfile

import numpy as np
import pytest

from mxjax import hardware, isa, probe
from mxjax.probe.jobs import Dot
from mxjax.probe.targets import TARGETS
from tests.hardware.reference import UNITS
from tests.probe import devices, wave
from tests.probe.commands import corrected, run, verdicts
from tests.probe.session import CAPTURE, INPUTS, make, record, runner
from tests.support import quick_if

WIDEST = r"e5m2/32/e8m0 e5m2/32/e8m0"
THREE_NANS = {"operand_nan_bits": 0xFFC00A3D, "keeps_c_nan": True}


def narrow_only(line):
    return bool(re.search(r"cbsz:[2-4] blgp:[2-4]", line))


def stand_in(target, model=None, **quirks):
    model = model or hardware.MODELS[target]
    add = devices.on_host(lambda line: model.units[0] if narrow_only(line) else model)
    return devices.waves(getattr(isa, target), add, **quirks)


def mismatches():
    return {x.job: x for x in probe.check(CAPTURE).outcomes if x.wrong}


@pytest.mark.parametrize(
    ("target", "only"),
    [
        quick_if(True, "gfx950", r"32x32.* (e2m1 e3m2|e5m2/32/e8m0 e2m1)"),
        quick_if(True, "gfx1250", r"x64_fp8_bf8"),
        quick_if(False, "gfx950", r"16x16.* (e2m3/32/e8m0 e2m1|e4m3 e3m2)|32x32.*ovfl"),
        quick_if(False, "gfx1250", r"_f4 e2m1/16/e4m3|x128_bf8_bf8|e2m3/32/e8m0 e2m1/32/e5m3"),
    ],
)
def test_a_device_that_shares_no_code_matches(target, only):
    add = wave.in_fractions(lambda line: UNITS["gfx950_f6f4" if narrow_only(line) else target])
    record(target, devices.waves(None, add), only, rows=256)
    report = probe.check(CAPTURE)
    assert report.matches and len(report.outcomes) == len(report.capture.dots) > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(("target", "count"), [("gfx950", 132), ("gfx1250", 139)])
def test_every_matrix_job_is_laid_out_as_its_assembly_says(target, count):
    record(target, stand_in(target), "f8f6f4|wmma", rows=256)
    report = probe.check(CAPTURE)
    assert report.matches and len(report.outcomes) == count


def one_pair_swapped(d):
    d[:, [3, 4], 9] = d[:, [4, 3], 9]
    return d


@pytest.mark.parametrize(
    ("target", "only", "misplace"),
    [
        ("gfx950", f"32x32.* {WIDEST}$", lambda d: d.mT),
        ("gfx1250", f"16x16.* {WIDEST}$", lambda d: d.mT),
        ("gfx1250", f"16x16.* {WIDEST}$", one_pair_swapped),
        (
            "gfx1250",
            "_f4 e2m1/16/e8m0 .*0$",
            lambda d: d.reshape(-1, 2, 16, 16).mT.reshape(d.shape),
        ),
    ],
)
def test_a_misplaced_d_is_a_mismatch(target, only, misplace):
    record(target, stand_in(target, misplace=np.asarray), only, rows=256)
    assert not mismatches()
    CAPTURE.unlink()
    runner.record(INPUTS, CAPTURE, devices.device(target), stand_in(target, misplace=misplace))
    assert "does not match" in run("check", CAPTURE, status=1)


@pytest.mark.parametrize(("target", "selectors"), [("gfx950", 4), ("gfx1250", 2)])
def test_every_selector_has_a_job(target, selectors):
    jobs = [job for job in TARGETS[target].jobs() if isinstance(job, Dot) and job.form.a.scale]
    for name in {job.instruction for job in jobs}:
        a_sels = 1 if "32x16" in name else selectors
        found = {job.sels for job in jobs if job.instruction == name}
        assert found == set(np.ndindex(a_sels, selectors))


@pytest.mark.parametrize(
    ("target", "only", "sels", "wrong"),
    [
        ("gfx950", "32x32.*a_sel:(1 b_sel:2|3 b_sel:0|2 b_sel:3)", {("b", 2): 1}, {(1, 2)}),
        ("gfx1250", "scale_f32_16x16.*a_sel", {("a", 1): 0}, {(1, 0), (1, 1)}),
    ],
)
def test_a_selector_that_reads_other_scales_is_a_mismatch(target, only, sels, wrong):
    record(target, stand_in(target, sels=sels), only, rows=256)
    assert {job.sels for job in mismatches()} == wrong
    with zipfile.ZipFile(INPUTS) as file:
        job = json.loads(file.read("manifest.json"))["jobs"][0]
        _, (*_, scale_a, scale_b), _ = wave.load(job, {"words": file.read("0/words")})
    for scales in (scale_a, scale_b):  # Unselected bytes are random, not zero or copies.
        assert len(np.unique(scales.view(np.uint8))) > 250


def test_gfx1250_waits_for_the_alu_before_it_stores():
    make("gfx1250", "x64_fp8_bf8|pk8_fp4_f32", rows=256)
    with zipfile.ZipFile(INPUTS) as file:
        jobs = json.loads(file.read("manifest.json"))["jobs"]
    last_lines = [job["arguments"]["ASSEMBLY"].splitlines()[-1] for job in jobs]
    assert last_lines == ["s_wait_alu depctr_va_vdst(0)"] * 3


def test_a_strict_card_keeps_the_jobs_that_it_can_run():
    def execute(job, buffers):
        if "wmma" in job["name"]:
            raise runner.Refused("not supported")
        return stand_in("gfx1250")(job, buffers)

    make("gfx1250", "x64_fp8_bf8|pk8_f32_fp4 scale_sel:5", rows=256)
    assert len(runner.record(INPUTS, CAPTURE, devices.device("gfx1250-strict"), execute)) == 1
    text = run("check", CAPTURE)
    assert "1 of 1 conversions match" in text and "has no dot products" in text
    assert "no dot products to fit" in run("fit", CAPTURE, status=1)


def test_unexplained_nan_patterns_do_not_hide_the_adder():
    plain = stand_in("gfx1250", hardware.gfx1250.replace(products_per_step=32))

    def execute(job, buffers):
        d = np.frombuffer(plain(job, buffers), np.uint32)
        payloads = np.arange(len(d), dtype=np.uint32)
        return np.where(np.isnan(d.view(np.float32)), d | payloads, d).tobytes()

    record("gfx1250", execute, "x64_bf8_bf8", rows=1024)
    text = run("fit", CAPTURE, status=1)
    assert corrected(text) == {"products_per_step": "32"}
    assert verdicts(text)["nan_bits"][1] == "unexplained"
    assert "gfx1250_probed (inferred) gives every number, but not the pattern of every NaN" in text
    assert hardware.load("capture.json").products_per_step == 32


@pytest.mark.exhaustive
def test_gfx950_from_its_assembly():
    only = r"e5m2/32/e8m0 e5m2/32/e8m0$|e3m2/32/e8m0 e2m1|32x32.* (e2m3 e4m3|e2m1 e3m2)|cvt"
    record("gfx950", stand_in("gfx950"), only)
    text = run("fit", CAPTURE)
    assert "68 of 68 conversions match" in text and not corrected(text)
    main = verdicts(text.partition("Unit 2")[0])
    unsettled = {name for name, (_, word, _) in main.items() if word != "confirmed"}
    assert unsettled == {"min_exponent", "signed_scales", "late_sum_bits"}
    assert main["late_sum_bits"][2] == "32 to 44"  # normalized_bits hides any more.
    model = hardware.load("capture.json")
    for ours, theirs in zip(model.units, (hardware.gfx950.paths[0], hardware.gfx950), strict=True):
        assert (ours.evidence, ours.parameters) == ("silicon", theirs.parameters)


@pytest.mark.exhaustive
def test_gfx1250_settles_its_step_and_its_nans_whatever_its_selectors_and_modes_do():
    truth = hardware.gfx1250.replace(products_per_step=128, **THREE_NANS)
    execute = stand_in("gfx1250", truth, sels={("b", 1): 0}, ignores_ovfl=True)
    record("gfx1250", execute, f"{WIDEST}|e4m3 e2m1|pk8_bf8_f32 fp16")
    text = run("fit", CAPTURE, status=1)
    assert corrected(text) == {
        "products_per_step": "128",
        "operand_nan_bits": "FFC00A3D",
        "keeps_c_nan": "True",
    }
    assert "fp16_ovfl': FP16_OVFL has no effect" in text and "fp16_ovfl=False: 0 wrong" in text
    assert "matches with selectors of 0 and FP16_OVFL clear, but not otherwise" in text
    model = hardware.load("capture.json")
    assert (model.evidence, model.parameters, len(model.inputs)) == ("silicon", truth.parameters, 4)


def test_another_order_of_k_is_named():
    record("gfx1250", stand_in("gfx1250", run=16), "x64_fp8_bf8", rows=256)
    for command in ("check", "fit"):
        assert "k is numbered otherwise" in run(command, CAPTURE, status=1)


@pytest.mark.exhaustive
def test_gfx1250_settles_its_seeds_and_selectors():
    execute = stand_in("gfx1250", seed_reading="words", selectors={9: 10, 10: 9})
    matrices = r"_f4 [^:]*\d$|e2m3/16/e8m0 e2m1/16/e5m3|e4m3 e3m2"
    record(
        "gfx1250",
        execute,
        matrices + r"|pk8_fp4_f32|sr_pk16_bf6_f16|f32_fp8 .*:(3|9|10)",
        rows=2048,
    )
    report = probe.check(CAPTURE)
    assert report.matches and len(report.outcomes) == 11
    assert {x.name: x.rival for x in report.capture.conversions if x.wrong} == {
        "v_cvt_scalef32_sr_pk8_fp4_f32": "seed_reading='words': 0 wrong",
        "v_cvt_scalef32_sr_pk16_bf6_f16": "seed_reading='words': 0 wrong",
        "v_cvt_scale_pk8_f32_fp8 scale_sel:9": "scale_sel=10: 0 wrong",
        "v_cvt_scale_pk8_f32_fp8 scale_sel:10": "scale_sel=9: 0 wrong",
    }
    assert "2 of 6 conversions match" in str(report)
