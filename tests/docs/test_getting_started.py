import re
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib import pyplot

PAGE = Path(__file__).parents[2] / "docs" / "getting-started.md"


def test_the_page_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    namespace = {}
    for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S):
        exec(block, namespace)
    pyplot.close("all")
    assert namespace["model"].score(namespace["test"], "target") > 0.25
    assert len(pd.read_parquet("predictions")) == len(namespace["test"]) > 0
    assert (tmp_path / "density.png").stat().st_size > 0
