"""Gradient boosting gives the same bits for any partitions, threads, memory and lost workers."""

import os
from functools import cache, partial
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import KFold

import dmlstats
from dmlstats._engine.core import resources, spillable_arrays
from dmlstats._engine.core.rank_program import RankContext
from dmlstats._engine.executors.partition_cache import PartitionCache
from dmlstats._solvers.trees import training_table
from dmlstats.devices import cpu_device
from dmlstats.ensemble import HistGradientBoostingClassifier as Classifier
from dmlstats.ensemble import HistGradientBoostingRegressor as Regressor
from dmlstats.ensemble import RandomForestRegressor
from dmlstats.linear_model import Ridge
from dmlstats.model_selection import GridSearchCV
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler
from tests.dask_clusters import get_worker_keys, start_local_client, use_client, wait_until
from tests.ensemble.boosting_data import (
    assert_same_model,
    draw_continuous_table,
    draw_discrete_table,
)
from tests.input_formats import compute_to_host, make_dask_array, make_dask_frame, make_frame

RANDOMIZED = {"subsample": 0.8, "max_features": 0.7, "early_stopping": True, "random_state": 0}


@cache
def fit_in_memory():
    X, y = draw_continuous_table(300)
    return X, y, Regressor(max_iter=2, max_leaf_nodes=5, **RANDOMIZED).fit(X, y)


def test_every_input_format_gives_the_same_model(input_format):
    X, y, expected = fit_in_memory()
    model = clone(expected).set_params(categorical_features=None).fit(*input_format(X, y))
    assert_same_model(model, expected)


@pytest.mark.parametrize("is_persisted", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        Classifier(class_weight="balanced", scoring="neg_log_loss"),
        Regressor("quantile", quantile=0.7),
    ],
    ids=["classifier", "regressor"],
)
def test_workers_fit_the_same_model_to_text_and_weights(on_cluster, model, is_persisted, rng):
    X, y = draw_discrete_table()
    frame = make_frame(X).assign(y=np.digitize(y, [0, 2]), w=rng.exponential(size=len(y)))
    frame["c4"] = frame["c4"].astype("str")
    frame = frame.sort_values("y")
    model = clone(model).set_params(max_iter=3, **RANDOMIZED)
    expected = clone(model).fit(frame, "y", "w")
    table = make_dask_frame([250, 0, 1, 349], frame)
    table = table.persist() if is_persisted else table
    assert_same_model(model.fit(table, "y", "w"), expected)
    *_, last_stage = model.staged_predict(table.drop(columns=["y", "w"]))
    assert_array_equal(last_stage.compute(), expected.predict(frame.drop(columns=["y", "w"])))


@pytest.mark.parametrize("columns", [[0], [0, 1, 0, 1]], ids=["idle rank", "equal gains"])
def test_ranks_that_search_separate_columns_choose_the_same_splits(on_cluster, columns):
    X, y = draw_continuous_table(300)
    model = Regressor(max_iter=2)
    tables = dask.persist(*(make_dask_array([100, 200], values) for values in (X[:, columns], y)))
    assert_same_model(clone(model).fit(*tables), model.fit(X[:, columns], y))


def test_workers_divide_explicit_validation_rows(on_cluster):
    X, y = draw_continuous_table(500)
    expected = Regressor(max_iter=3).fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    X, y = da.from_array(X, (70, -1)).persist(), da.from_array(y, 70).persist()
    model = Regressor(max_iter=3).fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    assert_same_model(model, expected)


def test_sampled_edges_and_stripes_do_not_depend_on_threads_or_partitions(two_threads):
    X, y = draw_continuous_table(210_000)
    model = Classifier(max_iter=2, **RANDOMIZED)
    expected = clone(model).fit(X, y > 0)
    dmlstats.set_num_threads(1)
    lengths = 70_001, 3, 139_996
    assert_same_model(model.fit(*(make_dask_array(lengths, a) for a in (X, y > 0))), expected)


@pytest.mark.parametrize("max_leaf_nodes", [None, 40])
def test_the_batches_of_nodes_do_not_change_the_trees(monkeypatch, max_leaf_nodes):
    """With batches of one node, most histograms are evicted before their node is split."""
    X, y = draw_continuous_table(2000)
    model = Regressor(max_iter=2, max_leaf_nodes=max_leaf_nodes, min_samples_leaf=3, **RANDOMIZED)
    expected = clone(model).fit(X, y)
    monkeypatch.setattr(type(cpu_device()), "child_gain_ratio", 0.0)
    assert_same_model(clone(model).fit(X, y), expected)
    monkeypatch.setattr(type(cpu_device()), "histogram_batch_bytes", 1)
    assert_same_model(clone(model).fit(X, y), expected)


@pytest.fixture
def spill_directory(monkeypatch, tmp_path):
    """Leave no spare memory, so that each part is a shard on disk."""
    for module in resources, training_table:
        monkeypatch.setattr(module, "get_spare_memory", lambda *_: 0)
    monkeypatch.setattr(resources, "_MIN_BUDGET_BYTES", 0)
    monkeypatch.setattr(training_table, "_MAX_UNCHECKED_BYTES", 0)
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        yield tmp_path


def list_open_files(directory):
    links = Path(f"/proc/{os.getpid()}/fd").glob("*")
    return [link for link in links if str(directory) in os.path.realpath(link)]


def test_a_spilled_table_gives_the_same_model(request, monkeypatch):
    X, y = draw_continuous_table(900)
    model = Regressor("absolute_error", max_iter=2, max_leaf_nodes=None, min_samples_leaf=4)
    expected = model.set_params(scoring="r2", **RANDOMIZED).fit(X, y)
    directory, spilled = request.getfixturevalue("spill_directory"), []
    write = spillable_arrays.SpillableArrays._write_to_file
    monkeypatch.setattr(
        spillable_arrays.SpillableArrays,
        "_write_to_file",
        lambda self, arrays: spilled.append(len(arrays["targets"])) or write(self, arrays),
    )
    tables = [make_dask_array([300, 599, 1], values) for values in (X, y)]
    assert_same_model(clone(model).fit(*tables), expected)
    assert spilled == [300, 599, 1]
    assert [*directory.iterdir(), *list_open_files(directory)] == []


def interrupt_fit(model, X, y):
    raise KeyboardInterrupt


def test_an_interrupted_fit_leaves_no_spill_file(spill_directory):
    tables = [make_dask_array([100, 100], values) for values in draw_continuous_table(200)]
    with pytest.raises(KeyboardInterrupt) as caught:
        Regressor(early_stopping=True, scoring=interrupt_fit).fit(*tables)
    assert caught.traceback  # Its frames are still alive.
    assert [*spill_directory.iterdir(), *list_open_files(spill_directory)] == []


def fail_to_score(model, X, y):
    raise ArithmeticError("no score")


def test_a_failed_fit_leaves_no_data_on_the_workers(on_cluster):
    keys = get_worker_keys(on_cluster)
    tables = [make_dask_array([100, 100], values) for values in draw_continuous_table(200)]
    with pytest.raises(ArithmeticError, match="no score"):
        Regressor(early_stopping=True, scoring=fail_to_score).fit(*tables)
    wait_until(lambda: get_worker_keys(on_cluster) <= keys)


def read_partition(frame, directory, index):
    with (directory / f"reads-{index}").open("a") as file:
        file.write(".")
    return frame.iloc[index::4]


def make_counted_table(frame, directory):
    return dd.from_map(partial(read_partition, frame, directory), range(4), meta=frame[:0])


def test_lazy_input_is_read_three_times_however_many_trees(on_cluster, tmp_path):
    X, y = draw_continuous_table(400)
    with dask.config.set({"dmlstats.cache": False}):
        Regressor(max_iter=5).fit(make_counted_table(make_frame(X).assign(y=y), tmp_path), "y")
    assert [path.read_text() for path in tmp_path.glob("reads-*")] == ["..."] * 4


@pytest.mark.parametrize("is_on_cluster", [False, True])
def test_a_cache_that_overflows_adds_no_read(request, monkeypatch, tmp_path, is_on_cluster):
    if is_on_cluster:
        request.getfixturevalue("on_cluster")
    monkeypatch.setattr(PartitionCache, "_get_spare_bytes", lambda *_: 8000)
    X, y = draw_continuous_table(402)
    frame = make_frame(X).assign(y=y)
    table = make_counted_table(frame, tmp_path).map_partitions(pd.DataFrame.copy, meta=frame[:0])
    model = Regressor(max_iter=2, **RANDOMIZED).fit(table, "y")
    assert [path.read_text() for path in tmp_path.glob("reads-*")] == ["..."] * 4
    assert_same_model(model, clone(model).fit(table.compute(), "y"))


@pytest.mark.parametrize("model", [Regressor(max_iter=3), RandomForestRegressor(2)])
def test_object_columns_are_categorical_if_they_hold_text(model, tmp_path):
    X, y = draw_discrete_table()
    frame = make_frame(X[:, :3]).assign(y=y)
    frame["c0"] = frame["c0"].astype("str").where(frame.index % 4 > 0)  # None in one partition.
    model = clone(model).set_params(categorical_features="from_dtype", random_state=0)
    objects = frame.astype({"c0": object, "c1": object})
    with dask.config.set({"dataframe.convert-string": False}):
        table = make_counted_table(objects, tmp_path)
        model.fit(table, "y")
    assert [path.read_text() for path in tmp_path.glob("reads-*")] == ["..."] * 4
    assert model.is_categorical_.tolist() == [True, False, False]
    ordered = frame.sort_index(key=lambda index: index % 4, kind="stable")
    expected = clone(model).fit(ordered, "y").predict(frame.drop(columns="y"))
    assert_array_equal(model.predict(objects.drop(columns="y")), expected)


def score_and_exit_once(log_path, model, X, y):
    """Log each iteration, and end the process of rank 0 in the fifth."""
    with log_path.open("a") as file:
        file.write(".")
    if len(log_path.read_text()) == 5:
        psutil.Process().kill()
    return model.score(X, y)


def test_a_killed_worker_costs_only_the_current_iteration(tmp_path):
    X, y = draw_continuous_table(400)
    model = Classifier(max_iter=6, validation_fraction=None, scoring=None, **RANDOMIZED)
    expected = clone(model).fit(X, y := np.digitize(y, [-1, 1]))
    model.set_params(scoring=partial(score_and_exit_once, tmp_path / "log"))
    with start_local_client(2) as client, use_client(client):
        model.fit(*(make_dask_array([100] * 4, values) for values in (X, y)))
    assert_same_model(model, expected)
    assert len((tmp_path / "log").read_text()) == len(expected.train_score_) + 1


@pytest.fixture
def binned_row_counts(monkeypatch):
    counts, assign_bins = [], cpu_device().assign_bins
    monkeypatch.setattr(
        type(cpu_device()),
        "assign_bins",
        staticmethod(lambda X, edges: counts.append(X.n_rows) or assign_bins(X, edges)),
    )
    return counts


def test_candidates_share_each_fold_s_binning_of_its_training_rows(binned_row_counts):
    X, y = draw_continuous_table(300)
    grid = {"learning_rate": [0.1, 0.5], "max_depth": [2, 3]}
    search = GridSearchCV(Regressor(max_iter=2), grid, cv=3, refit=False).fit(X, y)
    assert binned_row_counts == [200] * 3
    model, (train, test) = Regressor(max_iter=2, max_depth=2), next(KFold(3).split(X))
    expected = model.fit(X[train], y[train]).score(X[test], y[test])
    assert_allclose(search.cv_results_["split0_test_score"][0], expected)


@pytest.mark.parametrize("is_persisted", [False, True])
def test_a_search_of_pipelines_on_workers_isolates_a_failed_candidate(on_cluster, is_persisted):
    X, y = draw_continuous_table(300)
    pipeline = make_pipeline(StandardScaler(), Regressor(max_iter=2, **RANDOMIZED))
    grid = {"histgradientboostingregressor__validation_fraction": [0.2, 1000]}
    tables = [make_dask_array([100, 50, 150], values) for values in (X, y)]
    tables = dask.persist(*tables) if is_persisted else tables
    with pytest.warns(Warning, match="takes 1000 of 150|non-finite"):
        searches = [GridSearchCV(pipeline, grid, cv=2).fit(*data) for data in ((X, y), tables)]
    expected, actual = (search.cv_results_["mean_test_score"] for search in searches)
    assert_allclose(actual, expected)
    assert np.isnan(actual).tolist() == [False, True]


def test_fit_together_shares_the_binning_and_gives_the_same_models(binned_row_counts):
    X, y = draw_continuous_table(300)
    models = [Regressor(max_iter=2), Regressor("absolute_error", max_iter=3), Ridge()]
    dmlstats.fit_together(models, *(make_dask_array([100, 200], values) for values in (X, y)))
    assert sorted(binned_row_counts) == [100, 200]
    for model in models[:2]:
        assert_same_model(model, clone(model).fit(X, y))
    assert_allclose(models[2].coef_, Ridge().fit(X, y).coef_)


def test_a_filter_may_leave_a_partition_empty():
    frame = pd.DataFrame({"x": np.arange(120.0), "label": np.repeat([0, 0, 1], 40)})
    table = make_dask_frame([40, 40, 40], frame)
    table = table[(table["x"] < 40) | (table["x"] >= 80)]
    predictions = Classifier(max_iter=10).fit(table, "label").predict(table[["x"]])
    assert_array_equal(compute_to_host(predictions), np.repeat([0, 1], 40))


def test_the_progress_has_the_training_loss_of_each_iteration(monkeypatch):
    X, y = draw_continuous_table(200)
    reports, report = [], RankContext.report_progress

    def record_progress(context, *arguments):
        report(context, *arguments)
        reports.append((context.progress.loss, context.progress.done, context.progress.total))

    monkeypatch.setattr(RankContext, "report_progress", record_progress)
    stages = [y.mean(), *Regressor(max_iter=3).fit(X, y).staged_predict(X)]
    assert_allclose(reports, [(np.mean((y - stages[i]) ** 2) / 2, i, 3) for i in range(3)])
