import os
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]


@pytest.fixture
def notebook():
    return nbformat.read(ROOT / "docs" / "tutorial.ipynb", as_version=4)


def test_the_tutorial_is_valid_and_stored_without_outputs(notebook):
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.slow
def test_the_tutorial_runs_from_top_to_bottom_and_learns_to_translate(
    notebook, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    # The kernel is whichever `python` comes first.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    score = 'print(max(row.get("bleu", 0) for row in read_metrics(run)))'
    notebook.cells.append(nbformat.v4.new_code_cell(score))

    NotebookClient(notebook, timeout=1800, resources={"metadata": {"path": tmp_path}}).execute()

    *outputs, bleu = (output for cell in notebook.cells for output in cell.get("outputs", []))
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert kinds.count("application/vnd.plotly.v1+json") == 8
    assert float(bleu.text) > 80
