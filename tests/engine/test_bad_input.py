import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats import stats
from dmlstats.decomposition import PCA
from dmlstats.linear_model import LinearRegression, Ridge
from dmlstats.preprocessing import StandardScaler
from tests.dask_clusters import get_scheduler_keys, wait_until
from tests.input_formats import make_dask_array, make_dask_frame, make_frame

VALID_FRAME = pd.DataFrame(
    {"a": [1.0, 2, 4, 8], "b": [0.0, 1, 0, 2], "y": [1.0, 0, 2, 5], "w": 1.0}
)
INVALID_FRAMES = {
    "column 'b' has missing values": VALID_FRAME.assign(b=[0, 1, np.nan, 2]),
    "column 'a' has missing values": VALID_FRAME.assign(a=pd.array([0, 1, None, 2], "Int64")),
    "column 'b' contains infinity": VALID_FRAME.assign(b=[0, 1, 2, -np.inf]),
    r"target y \(column 'y'\) has missing": VALID_FRAME.assign(y=[0, 1, np.nan, 2]),
    "column 'b'.* holds text, such as '1,5'": VALID_FRAME.assign(b=["1", "2", "3", "1,5"]).iloc[
        [3] * 4
    ],
    "column 'a'.* holds text, such as 'n/a'": VALID_FRAME.assign(a=[1, 2, "n/a", 4]).iloc[[2] * 4],
    "column 'b'.* holds text, such as 'oak'": VALID_FRAME.assign(b=pd.Categorical(["oak"] * 4)),
    "column 'b'.* holds dates or times, such as 2020-01-02": VALID_FRAME.assign(
        b=pd.Timestamp("2020-01-02")
    ),
    "column 'a'.* holds dates or times": VALID_FRAME.assign(a=pd.Timedelta("1h")),
    "Complex data not supported: column 'a'": VALID_FRAME.assign(a=1j),
    "column 'a' has values too large": VALID_FRAME.assign(a=[1e200, -1e200, 1e200, -1e200]),
    r"Negative values in sample_weight \(column 'w'\)": VALID_FRAME.assign(w=[1, 1, -2, 1]),
    r"sample_weight \(column 'w'\).* has missing": VALID_FRAME.assign(w=[1, 1, np.nan, 1]),
    r"sample_weight \(column 'w'\).* contains infinity": VALID_FRAME.assign(w=np.inf),
    "Every weight is zero": VALID_FRAME.assign(w=0),
    "X has no rows": VALID_FRAME[:0],
    "y names column 'y', but X has only 'a', 'b', 'w'": VALID_FRAME.drop(columns="y"),
    "X has no columns": VALID_FRAME[["y", "w"]],
    "X repeats 'a'": VALID_FRAME.rename(columns={"b": "a"}),
}


@pytest.mark.parametrize("message", INVALID_FRAMES)
@pytest.mark.parametrize("lazy", [False, True])
def test_the_error_names_the_cause_and_the_input_is_unchanged(message, lazy):
    frame = INVALID_FRAMES[message].copy()
    table = make_dask_frame((min(2, len(frame)), max(0, len(frame) - 2)), frame) if lazy else frame
    with pytest.raises(ValueError, match=message):
        LinearRegression().fit(table, "y", "w")
    pd.testing.assert_frame_equal(frame, INVALID_FRAMES[message])


def test_text_is_shown_by_a_value_that_is_not_a_number():
    with pytest.raises(ValueError, match="column 1 of X holds text, such as 'x'"):
        stats.mean([[1, "2"], [3, "x"]])


@pytest.mark.parametrize("persist", [False, True])
def test_an_error_on_a_cluster_names_the_partition_and_leaves_nothing(persist, on_cluster):
    valid, invalid = (
        make_dask_frame((2, 2), f)
        for f in (VALID_FRAME, INVALID_FRAMES["column 'b' has missing values"])
    )
    valid, invalid = (valid.persist(), invalid.persist()) if persist else (valid, invalid)
    expected = Ridge().fit(valid, "y").coef_
    with pytest.raises(ValueError, match=r"column 'b' has missing values, NaN \(partition 1\)"):
        Ridge().fit(invalid, "y")
    assert_array_equal(Ridge().fit(valid, "y").coef_, expected)
    wait_until(lambda: not any("dmlstats" in str(key) for key in get_scheduler_keys(on_cluster)))


def test_invalid_values_in_a_lazy_result_raise_when_it_is_computed():
    lazy = (
        Ridge()
        .fit(VALID_FRAME, "y")
        .predict(make_dask_frame((2, 2), INVALID_FRAMES["column 'b' has missing values"]))
    )
    with pytest.raises(ValueError, match=r"column 'b' has missing values, NaN \(partition 1\)"):
        lazy.compute()


def test_scoring_names_a_missing_target():
    with pytest.raises(ValueError, match="target y has missing values"):
        Ridge().fit(VALID_FRAME, "y").score(VALID_FRAME, [1, 2, np.nan, 4])


@pytest.mark.parametrize(
    "X",
    [
        np.ones((6, 2)),
        make_dask_array((3, 3), np.ones((6, 2))),
        make_dask_frame((3, 3), make_frame(np.ones((6, 2)))),
    ],
)
@pytest.mark.parametrize(
    "y",
    [
        np.ones(5),
        make_dask_array((3, 2), np.ones(5)),
        make_dask_frame((3, 2), pd.Series(np.ones(5))),
    ],
)
def test_the_error_for_unequal_lengths_gives_both(X, y):
    with pytest.raises(ValueError, match="X has 6 rows, but y has 5"):
        Ridge().fit(X, y)


@pytest.mark.parametrize(
    "function", [stats.cov, PCA().fit, lambda X: Ridge().partial_fit(X, X[:, 0])]
)
def test_too_many_columns_are_rejected_before_any_read(function):
    unreadable = da.empty((10**7, 10**6), chunks=(10**6, -1)).map_blocks(
        lambda _: 1 / 0, dtype=float, meta=np.empty((0, 0))
    )
    for X in (unreadable, np.broadcast_to(1.0, (10**7, 10**6))):
        with pytest.raises(
            ValueError, match=r"Too many columns: .* 1,000,00\d numbers needs .* TiB"
        ):
            function(X)


def test_a_partition_of_the_wrong_column_count_is_rejected():
    X = da.ones((4, 3), chunks=(2, 3)).map_blocks(lambda block: block[:, :2], dtype=float)
    with pytest.raises(ValueError, match="X should have 3 columns, but has 2"):
        StandardScaler().fit(np.eye(3)).transform(X).compute()


def test_partitions_whose_columns_differ_in_order_are_read_by_name():
    partitions = [VALID_FRAME[:2], VALID_FRAME[2:][["w", "y", "b", "a"]]]
    frame = dd.from_map(
        lambda i: partitions[i], range(2), meta=VALID_FRAME[:0], enforce_metadata=False
    )
    assert_allclose(stats.mean(frame), VALID_FRAME.mean())


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([[1, 2], [3]], "rows of equal length"),
        (np.ones((2, 2, 2)), "dim 3"),
        ("a.csv", "single value 'a.csv'"),
        (None, "single value"),
    ],
)
def test_input_that_is_not_a_table_is_rejected(X, message):
    with pytest.raises(ValueError, match=message):
        stats.mean(X)


def test_half_precision_labels_are_keys_like_any_others():
    frame = pd.DataFrame({"x": [1.0, 2, 5], "key": np.array([0.5, 2, 0.5], np.float16)})
    assert stats.mean(frame, by="key")["x"].to_dict() == {0.5: 3, 2: 2}
    assert stats.value_counts(frame["key"].to_numpy()).to_dict() == {0.5: 2, 2: 1}
