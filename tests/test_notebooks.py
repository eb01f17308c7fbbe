import re
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
NUMBER = re.compile(r"([-+]?\d+\.\d+(?:e[-+]\d+)?)")


def shown(cell):
    """A cell's text. A picture gives its size and its number of panels."""
    outputs = [output for output in cell.get("outputs", []) if output.get("name") != "stderr"]
    return "".join(output.get("text") or output.data["text/plain"] + "\n" for output in outputs)


def words_and_numbers(text):
    parts = NUMBER.split(text)
    return [part.split() for part in parts[::2]], list(map(float, parts[1::2]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_gives_the_values_that_are_saved_in_it(path, tmp_path):
    saved, fresh = nbformat.read(path, 4), nbformat.read(path, 4)
    nbclient.NotebookClient(fresh, resources={"metadata": {"path": tmp_path}}).execute()
    for old, new in zip(saved.cells, fresh.cells, strict=True):
        # Training amplifies the last bits of float32 sums, which differ between processors.
        if "approximate" in old.metadata.get("tags", []):
            words, numbers = words_and_numbers(shown(old))
            assert words_and_numbers(shown(new)) == (words, pytest.approx(numbers, rel=0.1))
        else:
            assert shown(new) == shown(old)
    outputs = (output for cell in saved.cells for output in cell.get("outputs", []))
    assert any("image/png" in output.get("data", {}) for output in outputs)
