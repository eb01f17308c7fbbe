import matplotlib.pyplot as plt
import pytest

from mxjax import plot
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
