import json
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = ["review_a_study.ipynb", "how_many_repeats.ipynb"]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_draws_and_leaves_the_shipped_study_alone(name, tmp_path):
    data = Path(shutil.copytree(FOLDER / "data", tmp_path / "data"))
    notebook = nbformat.read(FOLDER / name, as_version=4)

    nbclient.execute(notebook, cwd=tmp_path, timeout=300)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert [file.name for file in data.iterdir()] == ["demo.db"]
    assert (data / "demo.db").read_bytes() == (FOLDER / "data" / "demo.db").read_bytes()


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_is_kept_without_outputs_and_uses_only_the_public_api(name):
    cells = [cell for cell in json.loads((FOLDER / name).read_text())["cells"] if cell["cell_type"] == "code"]
    code = "".join(line for cell in cells for line in cell["source"])

    assert not any(cell["outputs"] for cell in cells)
    assert "from autotune" not in code
    assert "import autotune." not in code


def test_the_shipped_study_names_no_machine_and_no_private_folder():
    stored = (FOLDER / "data" / "demo.db").read_bytes()

    assert [word for word in (b"hostname", b"/root/", b"/home/", b"/Users/", b"/tmp/") if word in stored] == []
