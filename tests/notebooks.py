from pathlib import Path

import nbclient
import nbformat

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


def run_notebook(name, checks, directory, monkeypatch):
    """Run an example, which is stored without outputs, then some checks. Return its outputs."""
    notebook = nbformat.read(EXAMPLES / name, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    monkeypatch.setenv("IPYTHONDIR", str(directory))
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    nbclient.NotebookClient(notebook, timeout=120).execute(cwd=directory)
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]
