"""`mxjax layout` for the conversions that take their scales from other lanes."""

import pytest
from typer.testing import CliRunner

from mxjax.cli import app


def layout(arguments):
    return CliRunner().invoke(app, ["layout", *arguments.split()])


def rows(arguments):
    lines = [line for line in layout(arguments).stdout.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def test_every_selector():
    narrow, wide = rows("cvt_scale_pk16_f32_fp6"), rows("V_CVT_SCALE_PK8_BF16_FP8")
    assert (len(narrow), narrow[5]) == (16, ["5", "16-31", "0", "2"])
    assert (len(wide), wide[4]) == (12, ["4", "0-15", "1", "1"])


def test_every_lane():
    found = rows("cvt_scale_pk8_f32_fp8 --scale-sel 11")
    assert found == [[str(i), str(16 + i % 16), str(2 + i // 16)] for i in range(32)]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("cvt_scale_pk8_f32_fp8 --scale-sel 12", "scale_sel"),
        ("cvt_scale_pk8_f32_fp8 --a-sel 1", "only option is --scale-sel"),
        ("wmma_scale_f32_32x16x128_f4 --scale-sel 0", "Use --a-sel"),
    ],
)
def test_options_that_cannot_apply(arguments, hint):
    result = layout(arguments)
    assert (result.exit_code, result.stdout) == (1, "") and hint in result.stderr
