import re
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "term", "expected"), [("inference", "age", 2), ("fixed-effects", "tenure", 0.1)]
)
def test_the_examples_run_and_find_their_coefficient(page, term, expected):
    namespace, text = {}, (DIRECTORY / f"{page}.md").read_text("utf-8")
    for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S):
        exec(block, namespace)
    low, high = namespace["model"].conf_int(alpha=0.001).loc[term]
    assert low < expected < high
