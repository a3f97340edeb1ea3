import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

NOTEBOOK = Path(__file__).parents[2] / "docs" / "examples" / "gpu_cluster.ipynb"

CHECKS = """
assert np.abs(model.coef_ - true_coef).max() < 0.02
assert np.allclose(from_gpu.coef_, model.coef_, atol=1e-4)
assert totals == [ROWS] * len(totals)
"""


def test_the_notebook_is_stored_without_outputs_and_runs(tmp_path, monkeypatch):
    if find_spec("nbclient"):
        from tests.notebooks import run_notebook

        assert run_notebook(NOTEBOOK.name, CHECKS, tmp_path, monkeypatch)
        return
    # An offline GPU machine may lack Jupyter, so run the code cells as one script.
    cells = json.loads(NOTEBOOK.read_text())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    subprocess.run([sys.executable, "-c", "\n".join([*sources, CHECKS])], check=True)
