import pickle
from unittest.mock import Mock

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model, metrics, model_selection, naive_bayes
from sklearn.exceptions import FitFailedWarning

from dmlstats._solvers.cross_validation import batch_scheduler
from dmlstats._solvers.statistics import ranking
from dmlstats._summaries.core.base import ArraySum, SummaryOrError
from dmlstats._summaries.moments.gram import Comoments
from dmlstats.linear_model import LinearRegression, Ridge, RidgeCV
from dmlstats.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    StratifiedKFold,
    _scorers,
    cross_val_score,
)
from dmlstats.naive_bayes import GaussianNB
from dmlstats.preprocessing import StandardScaler
from tests.input_formats import (
    make_dask_array,
    make_dask_frame,
    make_frame,
    make_ragged_lengths,
    to_gpu,
)

ALPHAS = {"alpha": [1e3, 0.1, 30.0]}
SHUFFLED = KFold(3, shuffle=True, random_state=0)


@pytest.fixture
def regression_data(rng):
    X = rng.normal(size=(90, 4))
    return X, X @ [1, 2, 0, -1] + rng.normal(size=90)


def make_classes(rng, class_count, n_rows=150):
    y = rng.integers(class_count, size=n_rows)
    return rng.normal(size=(n_rows, 4)) + y[:, None] / 2, y


def assert_same_results(actual, reference, tolerance=1e-9):
    expected = {name: v for name, v in reference.cv_results_.items() if not name.endswith("_time")}
    assert actual.cv_results_.keys() == reference.cv_results_.keys()
    for name, values in expected.items():
        if "param" in name:
            assert np.ma.array(actual.cv_results_[name]).tolist() == np.ma.array(values).tolist()
        else:
            assert_allclose(actual.cv_results_[name], values, tolerance, 1e-12, err_msg=name)
    assert actual.best_params_ == reference.best_params_


@pytest.fixture(scope="module")
def reference_search():
    X, y = make_classes(np.random.default_rng(0), 9, 90)
    cv = KFold(2, shuffle=True, random_state=0)
    return (X, y), model_selection.GridSearchCV(
        linear_model.Ridge(), {"alpha": [1e3, 1]}, cv=cv
    ).fit(X, y)


def test_every_input_format_gives_scikit_learns_search(input_format, reference_search):
    data, reference = reference_search
    actual = GridSearchCV(Ridge(), reference.param_grid, cv=reference.cv).fit(*input_format(*data))
    assert_same_results(actual, reference)
    assert_allclose(actual.best_estimator_.coef_, reference.best_estimator_.coef_, 1e-9)


def test_folds_hold_across_the_blocks_of_one_partition(rng):
    X, y = make_classes(rng, 3, 200_000)
    cv = StratifiedKFold(2, shuffle=True, random_state=0)
    expected = model_selection.cross_val_score(naive_bayes.GaussianNB(), X, y, cv=cv)
    assert_allclose(cross_val_score(GaussianNB(), X, y, cv=cv), expected, 1e-9)
    actual, reference = RidgeCV([1e3, 1e5], cv=2), linear_model.RidgeCV([1e3, 1e5], cv=2)
    actual = GridSearchCV(actual, {}, cv=cv, refit=True).fit(X, y).best_estimator_
    assert actual.best_score_ == pytest.approx(reference.fit(X, y).best_score_, 1e-9)


@pytest.mark.parametrize("problem", ["regression", "two classes", "three classes"])
def test_every_score_is_scikit_learns(problem, regression_data, rng):
    model = Ridge() if problem == "regression" else GaussianNB()
    scorers = _scorers.parse_scoring(metrics.get_scorer_names(), GaussianNB())
    names = [name for name, scorer in scorers.items() if scorer.has_algorithm(model)]
    names = [name for name in names if not name.endswith(("_samples", "max_error"))]
    assert len(names) >= 10
    X, y = (
        regression_data
        if problem == "regression"
        else make_classes(rng, 2 if problem == "two classes" else 3)
    )
    y = y - y.min() + 9 if problem == "regression" else y  # For logarithms and deviances.
    if problem == "three classes":
        names = [
            name
            for name in names
            if name not in ("f1", "precision", "recall", "jaccard", "roc_auc")
        ]
        y = np.array(list("cab"))[y]
    names = [name for name in names if "ovo" not in name]  # Those take no weights there.
    weights = rng.integers(0, 4, len(y)).astype(float)
    actual, reference = (
        (Ridge(), linear_model.Ridge())
        if problem == "regression"
        else (GaussianNB(var_smoothing=0), naive_bayes.GaussianNB(var_smoothing=0))
    )
    options = {"scoring": names, "refit": names[1], "cv": 2, "return_train_score": True}
    frame = make_dask_frame(make_ragged_lengths(len(y)), make_frame(X).assign(y=y, w=weights))
    actual = GridSearchCV(actual, {}, **options).fit(frame, "y", "w")
    reference = model_selection.GridSearchCV(reference, {}, **options).fit(
        X, y, sample_weight=weights
    )
    assert_same_results(actual, reference)
    assert actual.score(frame, "y") == pytest.approx(reference.score(X, y), 1e-9)


@pytest.mark.parametrize("step", [1e-9, 3], ids=["distinct", "tied"])
@pytest.mark.parametrize(("class_count", "name"), [(2, "roc_auc"), (3, "roc_auc_ovr_weighted")])
def test_roc_auc_stays_exact_when_it_takes_many_passes(class_count, name, step, rng, monkeypatch):
    X, y = make_classes(rng, class_count, 600)
    X, weights = (X[:, :2] / step).round(), rng.integers(0, 4, 600).astype(float)
    options = {"param_grid": {}, "scoring": name, "cv": 2, "error_score": "raise"}
    reference = model_selection.GridSearchCV(naive_bayes.GaussianNB(var_smoothing=0), **options)
    reference.fit(X, y, sample_weight=weights)
    monkeypatch.setattr(ranking, "MAX_GATHERED_VALUES", 50 * class_count)
    monkeypatch.setattr(ranking, "_SAMPLE_SIZE", 100)
    actual = GridSearchCV(GaussianNB(var_smoothing=0), **options).fit(X, y, weights)
    assert_same_results(actual, reference)
    lazy = make_dask_frame((0, 90, 110), make_frame(X).assign(y=y))
    assert actual.score(lazy, "y") == pytest.approx(reference.score(X[:200], y[:200]), 1e-12)


def test_a_classifier_on_a_gpu_gets_the_scores_of_the_cpu(cuda, rng):
    X, y = make_classes(rng, 2, 40)
    options = {"scoring": ["f1", "neg_log_loss", "roc_auc"], "refit": "f1", "error_score": "raise"}
    search = GridSearchCV(
        GaussianNB(), {}, cv=StratifiedKFold(2, shuffle=True, random_state=0), **options
    )
    expected = pickle.loads(pickle.dumps(search.fit(X, y)))
    assert_same_results(search.fit(to_gpu(X), to_gpu(y)), expected)


def test_a_class_of_the_test_rows_alone_is_not_in_the_fit(rng):
    X, y = make_classes(rng, 2, 40)
    y[:3] = 2
    options = {"cv": KFold(2), "scoring": "f1_macro", "error_score": "raise"}
    expected = model_selection.cross_val_score(naive_bayes.GaussianNB(), X, y, **options)
    assert_allclose(cross_val_score(GaussianNB(), X, y, **options), expected)


def test_named_groups_stay_together_and_are_no_feature(regression_data):
    X, y = regression_data
    table = make_frame(X).assign(y=y, site=np.arange(90) ** 2 % 11)
    reference = model_selection.GridSearchCV(
        linear_model.Ridge(), ALPHAS, cv=model_selection.GroupKFold(3)
    )
    reference.fit(X, y, groups=table["site"])
    for frame, cv in (
        (table, GroupKFold(3)),
        (make_dask_frame(make_ragged_lengths(90), table), reference.cv),
    ):
        actual = GridSearchCV(Ridge(), ALPHAS, cv=cv).fit(frame, "y", groups="site")
        assert_same_results(actual, reference)
        assert list(actual.feature_names_in_) == ["c0", "c1", "c2", "c3"]


@pytest.mark.parametrize(
    "cv",
    [
        model_selection.KFold(3, shuffle=True, random_state=0),
        model_selection.TimeSeriesSplit(3),
        [([0, 0, 1, 2, 3, 4, 5, 9], range(50, 90))],
    ],
    ids=["shuffled", "time series", "listed"],
)
def test_other_folds_are_followed_exactly_in_memory(cv, regression_data):
    # scikit-learn does not accept a range as indices.
    splits = [
        tuple(map(np.asarray, split))
        for split in model_selection.check_cv(cv).split(*regression_data)
    ]
    expected = model_selection.GridSearchCV(linear_model.Ridge(), ALPHAS, cv=splits).fit(
        *regression_data
    )
    assert_same_results(GridSearchCV(Ridge(), ALPHAS, cv=cv).fit(*regression_data), expected)


def test_sparse_rows_and_several_targets(regression_data):
    X, y = (
        sparse.csr_array(regression_data[0].clip(0)),
        np.column_stack([regression_data[1], regression_data[0][:, 0]]),
    )
    expected = model_selection.cross_val_score(linear_model.Ridge(), X.toarray(), y, cv=SHUFFLED)
    assert_allclose(cross_val_score(Ridge(), X, y, cv=SHUFFLED), expected, 1e-9)


def test_nested_folds_count_the_training_rows_alone(regression_data):
    alphas = np.geomspace(0.01, 100, 30)
    expected = model_selection.cross_val_score(RidgeCV(alphas, cv=3), *regression_data, cv=SHUFFLED)
    for X in regression_data[0], make_dask_array(make_ragged_lengths(90), regression_data[0]):
        assert_allclose(
            cross_val_score(RidgeCV(alphas, cv=3), X, regression_data[1], cv=SHUFFLED), expected
        )


def test_strata_in_other_partitions_are_paired_first(rng):
    X, y = make_classes(rng, 3, 60)
    y[10:20] = 0  # The middle partitions are equally long, but do not hold the same rows.
    lazy = make_dask_frame((10, 30, 20), make_frame(X)), make_dask_frame((20, 30, 10), pd.Series(y))
    with dask.config.set({"dmlstats.cache": False}):
        actual = cross_val_score(GaussianNB(), *lazy, cv=2)
    assert_allclose(actual, model_selection.cross_val_score(naive_bayes.GaussianNB(), X, y, cv=2))


def test_the_methods_of_subclasses_are_used(regression_data):
    class Clipped(Ridge):
        def predict(self, X):
            return super().predict(X).clip(0)

    class Swapped(KFold):
        def split(self, X, y=None, groups=None):
            return (pair[::-1] for pair in super().split(X))

    for model, cv in (Clipped(), 3), (Ridge(), Swapped(3)):
        expected = model_selection.cross_val_score(model, *regression_data, cv=cv, scoring="r2")
        assert_allclose(cross_val_score(model, *regression_data, cv=cv, scoring="r2"), expected)
        with pytest.raises((TypeError, ValueError), match="one process"):
            cross_val_score(
                model, make_dask_array((40, 50), regression_data[0]), regression_data[1], cv=cv
            )


def test_a_search_can_be_cross_validated(regression_data):
    reference = model_selection.GridSearchCV(linear_model.Ridge(), ALPHAS, cv=2)
    options = {"cv": 2, "scoring": "neg_mean_absolute_error", "error_score": "raise"}
    frame = make_dask_frame((40, 50), make_frame(regression_data[0]).assign(y=regression_data[1]))
    actual = cross_val_score(GridSearchCV(Ridge(), ALPHAS, cv=2), frame, "y", **options)
    assert_allclose(
        actual, model_selection.cross_val_score(reference, *regression_data, **options), 1e-9
    )


def test_a_callable_gets_each_model_and_its_test_rows(regression_data):
    def score_max_error(model, X, y):
        return -abs(model.predict(X) - y).max().compute()

    scorer = metrics.make_scorer(metrics.max_error, greater_is_better=False)
    expected = model_selection.cross_val_score(
        linear_model.Ridge(), *regression_data, scoring=scorer, cv=2
    )
    lazy = (make_dask_array((40, 50), array) for array in regression_data)
    assert_allclose(cross_val_score(Ridge(), *lazy, scoring=score_max_error, cv=2), expected)
    assert_allclose(cross_val_score(Ridge(), *regression_data, scoring=scorer, cv=2), expected)
    scorer, weighted = metrics.get_scorer("r2"), {"sample_weight": 2, "cv": 2}
    actual = cross_val_score(
        Ridge(),
        *regression_data,
        scoring=lambda m, X, y, sample_weight: scorer(m, X, y),
        **weighted,
    )
    assert_allclose(actual, cross_val_score(Ridge(), *regression_data, **weighted))


def test_a_third_party_estimator_works_in_memory_only(regression_data):
    table, model = make_frame(regression_data[0]).assign(y=regression_data[1]), linear_model.Ridge()
    search = GridSearchCV(model, ALPHAS, scoring="explained_variance", cv=2)
    reference = model_selection.GridSearchCV(model, ALPHAS, scoring="explained_variance", cv=2).fit(
        *regression_data
    )
    assert_same_results(search.fit(table, "y"), reference)
    with pytest.raises(TypeError, match="not a dmlstats estimator"):
        search.fit(make_dask_frame((40, 50), table), "y")


@pytest.mark.parametrize(("cache", "n_reads"), [(False, 3), ("auto", 2)])
def test_folds_candidates_and_the_refit_share_their_reads(cache, n_reads, regression_data):
    table, reads = make_frame(regression_data[0]).assign(y=regression_data[1]), []
    frame = dd.from_map(
        lambda i: reads.append(i) or table[30 * i : 30 * i + 30], range(3), meta=table[:0]
    )
    with dask.config.set({"dmlstats.cache": cache}):
        GridSearchCV(Ridge(), {"alpha": np.arange(10.0)}, cv=SHUFFLED).fit(frame, "y")
    assert sorted(reads) == sorted([0, 1, 2] * n_reads)


def test_each_row_enters_one_gram_matrix(regression_data, monkeypatch):
    row_counts, original = [], Comoments.from_block.__func__

    def record_row_count(cls, block, precise):
        row_counts.append(block.X.n_rows)
        return original(cls, block, precise)

    monkeypatch.setattr(Comoments, "from_block", classmethod(record_row_count))
    GridSearchCV(Ridge(), ALPHAS).fit(*regression_data)
    assert row_counts == [18] * 5


def test_a_full_pass_makes_the_other_candidates_wait(regression_data, monkeypatch, recorded_passes):
    expected = GridSearchCV(Ridge(), ALPHAS).fit(*regression_data)
    assert [len(requests) for requests in recorded_passes] == [5, 15]
    recorded_passes.clear()
    monkeypatch.setattr(batch_scheduler, "MAX_PASS_BYTES", 2**18)
    assert_same_results(GridSearchCV(Ridge(), ALPHAS).fit(*regression_data), expected)
    assert max(map(len, recorded_passes)) <= 5


@pytest.mark.parametrize("location", ["memory", "cluster"])
def test_a_failing_candidate_does_not_affect_the_others(location, rng, request):
    X, y = make_classes(rng, 2)
    grid = {"priors": [[0.1, 0.2, 0.7], "wrong", None]}
    expected = cross_val_score(GaussianNB(), X, y).mean()
    if location == "cluster":
        request.getfixturevalue("on_cluster")
        X, y = (make_dask_array((70, 80), array).persist() for array in (X, y))
    with pytest.warns(FitFailedWarning, match="(?s)10 fits failed out of a total of 15.*priors"):
        search = GridSearchCV(GaussianNB(), grid).fit(X, y)
    assert_allclose(search.cv_results_["mean_test_score"], [np.nan, np.nan, expected])
    assert list(search.cv_results_["rank_test_score"]) == [2, 2, 1]
    with pytest.raises(ValueError, match="priors"):
        search.set_params(error_score="raise").fit(X, y)
    assert search.best_params_ == {"priors": None}


def test_a_fold_that_fails_inside_a_pass_on_one_rank_does_not_affect_the_others(rng, on_cluster):
    X, y = make_classes(rng, 2, 60)
    y[0] = 2
    arrays = (make_dask_array((20, 40), array).persist() for array in (X, y))
    with pytest.warns(FitFailedWarning, match=r"y_true has \[2\]"):
        scores = cross_val_score(
            GaussianNB(), *arrays, cv=KFold(3), scoring="neg_log_loss", error_score=7
        )
    assert list(scores == 7) == [True, False, False]


def test_a_fold_with_no_weight_has_no_score(regression_data):
    with pytest.warns(FitFailedWarning, match="Every weight is zero"):
        scores = cross_val_score(Ridge(), *regression_data, cv=3, sample_weight=np.arange(90) >= 30)
    assert list(np.isnan(scores)) == [True, False, False]


def test_results_or_errors_merge_as_their_summaries_do_until_one_fails():
    valid, failed = SummaryOrError(ArraySum(np.ones(2))), SummaryOrError(ValueError("bad"))
    assert_array_equal(valid.merge_pair(valid).merge_pair(valid).outcome.values, [3, 3])
    assert (
        valid.merge_pair(failed).merge_pair(valid)
        == valid.merge_pair(valid.merge_pair(failed))
        == failed
    )


def test_methods_delegate_to_the_best_estimator_after_pickling(regression_data):
    table = make_frame(regression_data[0]).assign(y=regression_data[1])
    search = GridSearchCV(LinearRegression(), {"positive": [True, False]}).fit(table, "y")
    search, direct = pickle.loads(pickle.dumps(search)), LinearRegression().fit(table, "y")
    assert_allclose(
        search.predict(make_dask_frame((40, 50), table)).compute(), direct.predict(table)
    )
    assert search.score(table, "y") == pytest.approx(direct.score(table, "y"))
    pd.testing.assert_frame_equal(search.summary(), direct.summary())
    assert not hasattr(search, "predict_proba")
    search.set_params(refit=False).fit(table, "y")
    assert search.best_params_ == {"positive": False}
    assert not hasattr(search, "predict")
    assert not hasattr(search, "best_estimator_")


def test_a_callable_may_select_the_best(regression_data):
    search = GridSearchCV(Ridge(), ALPHAS, refit=lambda table: table["mean_test_score"].argmin())
    assert_allclose(
        search.fit(*regression_data).best_estimator_.coef_, Ridge(1e3).fit(*regression_data).coef_
    )


def test_rows_from_a_disk_shuffle_stay_in_their_folds(regression_data):
    table = make_frame(regression_data[0]).assign(y=regression_data[1], key=np.arange(90) % 4)
    frames = [
        dd.from_pandas(table, 9).shuffle("key", npartitions=2, shuffle_method=m)
        for m in ("disk", "tasks")
    ]
    with dask.config.set({"dmlstats.cache": False}):
        actual = cross_val_score(Ridge(), frames[0], "y")
    assert_allclose(actual, cross_val_score(Ridge(), frames[1].compute(), "y"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scoring": "best"}, "'best' is not a valid scoring value"),
        ({"scoring": "accuracy"}, "is for classifiers"),
        ({"scoring": ["r2", "neg_mean_squared_error"]}, "With several metrics, refit must be"),
        ({"cv": 1}, "at least 2"),
        ({"cv": "five"}, "cv must be None"),
        ({"cv": model_selection.LeaveOneOut()}, "would list every row"),
        ({"cv": GroupKFold()}, "needs groups"),
        ({"error_score": "warn"}, "error_score must be"),
        ({"param_grid": {"alfa": [1]}}, "Invalid parameter 'alfa'"),
        ({"param_grid": {"alpha": [-1]}}, "'alpha' parameter"),
        ({"estimator": StandardScaler(), "param_grid": {}}, "no score method"),
    ],
)
def test_bad_parameters_are_rejected_before_any_read(options, message, regression_data):
    search = GridSearchCV(Ridge(), ALPHAS).set_params(**options)
    with (
        dask.config.set(scheduler=Mock(side_effect=AssertionError)),
        pytest.raises((ValueError, TypeError), match=message),
    ):
        search.fit(make_dask_frame((40, 50), make_frame(regression_data[0])), "c0")


def test_data_that_no_candidate_can_use_raises_the_original_error(regression_data):
    regression_data[0][5, 2] = np.nan
    with pytest.raises(ValueError, match="column 2 of X has missing values"):
        GridSearchCV(Ridge(), ALPHAS).fit(*regression_data)


@pytest.mark.parametrize("cv", [None, 3])
def test_groups_without_a_splitter_are_an_error(regression_data, cv):
    groups = np.arange(90) % 9
    with pytest.raises(ValueError, match=r"Pass cv=GroupKFold"):
        cross_val_score(Ridge(), *regression_data, cv=cv, groups=groups)
    with pytest.raises(ValueError, match=r"Pass cv=GroupKFold"):
        GridSearchCV(Ridge(), ALPHAS, cv=cv).fit(*regression_data, groups=groups)
