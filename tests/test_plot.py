from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from experiments import figures
from mxjax import plot
from mxjax._src.measures import units
from mxjax.isa import gfx950


@pytest.mark.parametrize(
    ("operand", "entry", "label"),
    [("a", (5, 70), "L5 v4-7"), ("b", (70, 5), "L37 v0-3"), ("scale_a", (5, 2), "L37 byte 1")],
)
def test_the_patch_over_an_entry_names_its_lane(operand, entry, label):
    layouts = gfx950.mfma_scale_f32_16x16x128_f8f6f4.layouts("e4m3", "e2m1", a_sel=1)
    ax = plot.layout(getattr(layouts, operand))
    over = [patch.get_bbox().contains(*entry[::-1]) for patch in ax.patches]
    assert [text.get_text() for text, hit in zip(ax.texts, over, strict=True) if hit] == [label]
    plt.close(ax.figure)


def test_a_table_has_a_point_for_each_figure_and_marks_inferred_models():
    rows = [
        units.HardwareError(name, evidence, "mxfp8", share, 0, 0, 0, 0, 0)
        for name, evidence, share in (("a", "inferred", 0.5), ("b $", "silicon", 0.25))
    ]
    figure = plot.table(rows, "differing")
    [ax] = figure.axes
    points = [(*line.get_xydata()[0], line.get_fillstyle()) for line in ax.lines]
    assert points == [(0.5, 0, "none"), (0.25, 1, "full")] and ax.get_xlabel() == "differ"
    assert ax.get_yticklabels()[1].get_text() == "b $, silicon, mxfp8"
    with pytest.raises(ValueError, match="Choose from: differing"):
        plot.table(rows, "device")
    plt.close(figure)


def test_bits_are_drawn_at_their_places():
    figure = plot.bits([units.Stage("a device", 0, "total", -5.25, -6)])
    boxes = [
        [round(p.vertices[:4, 0].mean()) for p in c.get_paths()] for c in figure.axes[0].collections
    ]
    assert [sorted(places) for places in boxes] == [[2], [-2, 0], [1]]
    plt.close(figure)


@pytest.mark.exhaustive
def test_the_experiments_figures(tmp_path):
    figures.main(results := Path(figures.__file__).parent / "results", tmp_path)
    saved = {path.stem for path in results.iterdir()}
    assert {path.stem for path in tmp_path.iterdir()} == saved - {"seeds"}
    plt.close("all")
