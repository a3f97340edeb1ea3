"""Splitters as the `cv` of the linear CV estimators."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model, model_selection

from dmlstats._solvers.linear import ridge_cv
from dmlstats.linear_model import LassoCV, RidgeCV
from dmlstats.model_selection import GroupKFold, KFold, StratifiedKFold
from dmlstats.pipeline import make_pipeline
from tests.input_formats import make_dask_frame, make_frame, make_ragged_lengths, to_gpu

ALPHAS, GROUPS = [0.3, 0.01], np.arange(60) ** 2 % 11
SHUFFLED = KFold(3, shuffle=True, random_state=0)


@pytest.fixture
def regression_data(rng):
    X = rng.normal(size=(60, 3))
    return X, (X[:, 0] + rng.normal(size=60)).round().clip(-1, 1)


def compute_reference_errors(cv, X, y, groups=None):
    pairs = list(cv.split(X, y, groups))
    return linear_model.LassoCV(alphas=ALPHAS, cv=pairs, tol=1e-12).fit(X, y).mse_path_


@pytest.mark.parametrize("splitter_class", [KFold, StratifiedKFold, GroupKFold])
def test_a_splitter_gives_its_folds_in_memory_and_on_dask(
    splitter_class, regression_data, monkeypatch
):
    cv, table = (
        splitter_class(3, shuffle=True, random_state=0),
        make_frame(regression_data[0]).assign(y=regression_data[1]),
    )
    groups, name = (GROUPS, "g") if splitter_class is GroupKFold else (None, None)
    table = table.assign(g=groups) if name else table
    for frame in table, make_dask_frame(make_ragged_lengths(60), table):
        model = LassoCV(alphas=ALPHAS, cv=cv, tol=1e-12).fit(frame, "y", groups=name)
        assert_allclose(
            model.mse_path_, compute_reference_errors(cv, *regression_data, groups), 1e-8
        )
    reference = linear_model.RidgeCV(ALPHAS, cv=list(cv.split(*regression_data, groups))).fit(
        *regression_data
    )
    monkeypatch.setattr(ridge_cv, "is_wide", lambda _: True)
    wide = RidgeCV(ALPHAS, cv=cv).fit(frame, "y", groups=name)
    assert wide.best_score_ == pytest.approx(reference.best_score_, 1e-4)


def test_stratified_folds_work_on_a_gpu(cuda, regression_data):
    cv = StratifiedKFold(3, shuffle=True, random_state=0)
    model = LassoCV(alphas=ALPHAS, cv=cv, tol=1e-12).fit(*map(to_gpu, regression_data))
    assert_allclose(model.mse_path_, compute_reference_errors(cv, *regression_data), 1e-8)


def test_a_step_of_a_pipeline_takes_folds_that_need_no_labels(regression_data):
    lazy = make_dask_frame((20, 40), make_frame(regression_data[0]))
    for cv, X in (
        (SHUFFLED, lazy),
        (model_selection.ShuffleSplit(2, random_state=0), regression_data[0]),
    ):
        model = make_pipeline(LassoCV(alphas=ALPHAS, cv=cv, tol=1e-12)).fit(X, regression_data[1])
        assert_allclose(model[-1].mse_path_, compute_reference_errors(cv, *regression_data), 1e-8)
    with pytest.raises(ValueError, match="nested in another fit"):
        make_pipeline(LassoCV(cv=StratifiedKFold())).fit(*regression_data)


def test_groups_and_their_splitter_need_each_other(regression_data):
    with pytest.raises(ValueError, match="GroupKFold needs groups"):
        RidgeCV(cv=GroupKFold()).fit(*regression_data)
    with pytest.raises(ValueError, match="where groups are given"):
        RidgeCV().fit(*regression_data, groups=GROUPS)
