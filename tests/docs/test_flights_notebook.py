import pytest

from tests.notebooks import run_notebook

pytestmark = pytest.mark.slow

CHECKS = """
assert 0.83 < search.best_score_ < 0.85 and 12 < error < 14
assert abs(linear_model.summary().loc["dep_delay", "coef"] - 1.02) < 0.01
assert areas.min() > 0.85 and 15 < delay[0] < 35
"""


def test_the_notebook_runs_and_shows_its_plots(tmp_path, monkeypatch):
    outputs = run_notebook("flights.ipynb", CHECKS, tmp_path, monkeypatch)
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 3


WEATHER_CHECKS = """
import dask
import pyfixest

dask.config.set(scheduler="threads")  # The notebook has closed its client.
assert 0.73 < auc < 0.76 and brier_score < 0.16
assert abs(probability.mean().compute() - test["is_late"].mean().compute()) < 0.01
expected = pyfixest.feols(regression.formula, flights.compute(), vcov={"CRV1": "time_hour"})
assert abs(effects["coef"] / expected.coef() - 1).max() < 1e-5
assert abs(effects["std_err"] / expected.se() - 1).max() < 1e-5
"""


def test_the_weather_notebook_is_calibrated_and_matches_pyfixest(tmp_path, monkeypatch):
    outputs = run_notebook("weather.ipynb", WEATHER_CHECKS, tmp_path, monkeypatch)
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 2
