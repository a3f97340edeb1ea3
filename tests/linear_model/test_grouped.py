import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.regression.linear_model import WLS

from dmlstats.linear_model import FixedEffectsRegression, GroupedRegression, LinearRegression
from tests.input_formats import compute_to_host, make_dask_frame, make_ragged_lengths
from tests.linear_model.problems import make_counting_input
from tests.linear_model.test_inference import add_constant, assert_same_table


@pytest.fixture
def frame(rng):
    u, v, noise = rng.normal(size=(3, 900))
    shop, year = rng.choice(["c", "a", "b"], 900, p=[0.8, 0.1, 0.1]), rng.integers(2020, 2022, 900)
    return pd.DataFrame(
        {"shop": shop, "u": u, "year": year, "v": v, "y": u * (year - 2019) + noise}
    )


@pytest.mark.parametrize("cls", [GroupedRegression, FixedEffectsRegression])
def test_labels_may_be_a_column_of_every_input_format(cls, input_format, rng):
    X, y = np.column_stack([rng.normal(size=(60, 3)), np.arange(60) % 3]), rng.normal(size=60)
    dummies = np.eye(3)[np.arange(60) % 3]
    slopes = (
        [X[:, :3] * dummies[:, [k]] for k in range(3)] if cls is GroupedRegression else [X[:, :3]]
    )
    table, target = input_format(X, y)
    predictions = compute_to_host(cls([3]).fit(table, target).predict(table))
    assert_allclose(predictions, WLS(y, np.hstack([dummies, *slopes])).fit().fittedvalues)


@pytest.mark.parametrize("weight_type", ["frequency", "precision"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_each_group_is_fitted_separately(fit_intercept, weight_type, frame, rng):
    frame = frame.assign(w=rng.integers(0, 3, len(frame)))
    model = GroupedRegression(
        ["shop", "year"], fit_intercept=fit_intercept, weight_type=weight_type
    )
    table = model.fit(make_dask_frame(make_ragged_lengths(len(frame)), frame), "y", "w").summary()
    assert table.index.names == ["shop", "year", "term"]
    is_frequency = weight_type == "frequency"
    rows = frame.loc[frame.index.repeat(frame["w"] if is_frequency else frame["w"] > 0)]
    for index, (label, group) in enumerate(rows.groupby(["shop", "year"])):
        design = add_constant(group[["u", "v"]])[:, not fit_intercept :]
        expected = WLS(group["y"].to_numpy(), design, 1 if is_frequency else group["w"]).fit()
        assert model.groups_[index] == label
        assert_same_table(table.xs(label), expected)
        assert model.r_squared_[index] == pytest.approx(expected.rsquared)
        assert model.compute_inference(label).f_test(["u", "v"]).pvalue == pytest.approx(
            expected.f_pvalue
        )
        assert_allclose(model.predict(group), expected.fittedvalues)


def test_degenerate_groups_and_offsets_do_not_affect_the_others(frame):
    frame = frame.drop(columns="year")
    frame.loc[frame["shop"] == "a", "v"] = 3.0
    frame.loc[frame["shop"] == "b", "u"] += 1e9
    frame.loc[:1, "shop"] = "pair"
    model = GroupedRegression("shop").fit(make_dask_frame((1, 400, 499), frame), "y")
    for label, group in frame.groupby("shop"):
        expected = LinearRegression().fit(group.drop(columns="shop"), "y").summary()
        assert_allclose(model.summary().loc[label], expected, 1e-8, 1e-12)


def test_all_groups_take_one_read():
    X, y, count_reads = make_counting_input("frame")
    GroupedRegression("label").fit(X.assign(label=y > 0), y).summary()
    assert count_reads() == 1


def test_an_unknown_group_is_nan_the_mean_or_an_error(frame):
    model, rows = (
        GroupedRegression(["shop", "year"]).fit(frame, "y"),
        frame[:2].assign(year=[2020, 1]),
    )
    assert np.isnan(model.predict(rows)).tolist() == [False, True]
    with pytest.raises(ValueError, match=r"by has the label \('.', 1\)"):
        model.score(rows, "y")
    assert model.set_params(handle_unknown="ignore").predict(rows)[1] == pytest.approx(
        frame["y"].mean()
    )
