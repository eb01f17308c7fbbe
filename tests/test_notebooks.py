from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))


def kinds_of_output(notebook):
    """For each cell, whether it prints, and whether it shows text or a picture."""
    return [
        {
            output.get("name") or max(output.data, key=lambda kind: "image" in kind)
            for output in outputs
        }
        for outputs in (cell.get("outputs", []) for cell in notebook.cells)
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_what_is_saved_in_it(path, tmp_path):
    notebook = nbformat.read(path, 4)
    saved = [kinds - {"stderr"} for kinds in kinds_of_output(notebook)]
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert [kinds - {"stderr"} for kinds in kinds_of_output(notebook)] == saved
    assert sum("image/png" in kinds for kinds in saved) > 0
