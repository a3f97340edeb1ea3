"""The plots of predictions and of importances, against scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import calibration, metrics
from sklearn.inspection import permutation_importance
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from dmlstats import plots
from tests.input_formats import make_dask_array, make_frame


def get_texts(texts):
    return [text.get_text() for text in texts]


@pytest.fixture
def problem(rng):
    probabilities = rng.random(300)
    return rng.random(300) < probabilities, probabilities, rng.integers(1, 4, 300)


def test_curves_show_exact_points_and_areas_however_thin(problem, monkeypatch):
    monkeypatch.setattr("dmlstats.plots._evaluation._MAX_POINTS", 8)
    y, scores, weights = problem
    models = {"_a $x$": make_dask_array((100, 200), scores), "reversed": -scores}
    ax = plots.roc_curve(y, models, sample_weight=weights)
    area = metrics.roc_auc_score(y, scores, sample_weight=weights)
    expected = [f"_a $x$, AUC {area:.3f}", f"reversed, AUC {1 - area:.3f}"]
    assert get_texts(texts := ax.get_legend().get_texts()) == expected
    assert not any(text.get_parse_math() for text in texts)
    false, true, _ = metrics.roc_curve(y, scores, sample_weight=weights, drop_intermediate=False)
    assert set(map(tuple, ax.lines[0].get_xydata())) < set(zip(false, true, strict=True))

    ax = plots.precision_recall_curve(y, scores, sample_weight=weights)
    average = metrics.average_precision_score(y, scores, sample_weight=weights)
    assert get_texts(ax.get_legend().get_texts()) == [f"average precision {average:.3f}"]
    precision, recall, _ = metrics.precision_recall_curve(y, scores, sample_weight=weights)
    assert set(map(tuple, ax.lines[0].get_xydata())) < set(zip(recall, precision, strict=True))
    assert ax.lines[1].get_ydata()[0] == pytest.approx(np.average(y, weights=weights))


def test_the_calibration_plot_has_bins_of_equal_weight(problem):
    y, probabilities, _ = problem
    expected = calibration.calibration_curve(y, probabilities, n_bins=10, strategy="quantile")
    assert_allclose(plots.calibration_curve(y, probabilities).lines[0].get_data()[::-1], expected)


def test_the_confusion_matrix_has_true_labels_in_its_rows(rng):
    true, predicted = rng.choice(["$a$", "b", "c"], (2, 50))
    options = {"labels": ["c", "$a$"], "normalize": "true"}
    ax = plots.confusion_matrix(true, predicted, **options)
    expected = metrics.confusion_matrix(true, predicted, **options)
    assert_array_equal(ax.images[0].get_array(), expected)
    assert get_texts(ax.texts) == [f"{value:.1%}" for value in expected.ravel()]
    assert get_texts(ax.get_yticklabels()) == options["labels"]


def test_importances_of_a_model_and_of_permutations(rng):
    X = make_frame(rng.normal(size=(100, 3)))
    y = X @ [1, 5, 0.1]
    model = make_pipeline(StandardScaler(), DecisionTreeRegressor(random_state=0)).fit(X, y)
    ax = plots.importances(model, top=2)
    assert get_texts(ax.get_yticklabels()) == ["c0", "c1"]
    assert_allclose([bar.get_width() for bar in ax.patches], model[-1].feature_importances_[:2])
    result = permutation_importance(model, X, y, n_repeats=2, random_state=0)
    ax = plots.importances(result, feature_names=X.columns)
    assert get_texts(ax.get_yticklabels())[-1] == "c1"
    expected = result.importances_mean[1] + result.importances_std[1] * np.array([-1, 1])
    assert_allclose(ax.collections[0].get_segments()[-1][:, 0], expected)
    with pytest.raises(ValueError, match="one score"):
        plots.importances({"r2": result})
    with pytest.raises(ValueError, match="1 names for 3 features"):
        plots.importances(result, feature_names=["a"])
