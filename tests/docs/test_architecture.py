"""The example of docs/architecture.md works, and the code that the page names exists."""

import pickle
import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dmlstats import fit_together
from dmlstats.model_selection import cross_val_score
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler
from tests.input_formats import make_dask_frame, make_frame

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "architecture.md").read_text("utf-8")


@pytest.fixture
def regressor_class(monkeypatch):
    module = ModuleType("architecture_example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(re.search(r"^```python\n(.*?)^```", PAGE, re.M | re.S)[1], vars(module))
    return module.MeanRegressor


@pytest.fixture
def frame(rng):
    return make_frame(rng.normal(size=(20, 2))).assign(y=rng.normal(size=20))


def test_a_regressor_predicts_lazily_scores_and_pickles(regressor_class, frame):
    table = make_dask_frame((5, 15), frame)
    model = pickle.loads(pickle.dumps(regressor_class().fit(table, "y")))
    predictions = model.predict(table).compute()
    assert predictions.name == "y"
    assert_allclose(predictions, frame["y"].mean())
    assert model.score(table, "y") == pytest.approx(0, abs=1e-12)


def test_a_regressor_can_be_nested_in_other_fits(regressor_class, frame):
    pipeline = make_pipeline(StandardScaler(), regressor_class())
    fit_together([pipeline, StandardScaler()], frame, "y")
    assert_allclose(pipeline.predict(frame), frame["y"].mean())
    first, second = np.split(frame["y"].to_numpy(), 2)
    scores = cross_val_score(pipeline, frame, "y", cv=2)
    assert_allclose(scores[0], -((first.mean() - second.mean()) ** 2) / first.var())


def test_the_named_files_exist():
    files = [
        path.as_posix() for name in ("dmlstats", "tests") for path in (ROOT / name).rglob("*.py")
    ]
    paths = re.findall(r"`([\w/]+\.py)`", PAGE)
    assert paths
    assert [path for path in paths if not any(file.endswith(f"/{path}") for file in files)] == []


def test_each_step_of_a_fit_is_defined_in_its_file():
    steps = re.findall(r"`([\w/]+\.py)`: `(?:\w+\.)?(\w+)`", PAGE)
    assert steps
    for path, function_name in steps:
        assert f"def {function_name}" in (ROOT / "dmlstats" / path).read_text("utf-8")
