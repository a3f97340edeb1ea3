"""After a shuffle, rows are paired correctly or the call raises."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from dmlstats import opg, stats
from dmlstats._engine.dataset import Dataset
from dmlstats._solvers.linear.direct_least_squares import LeastSquaresProblem
from dmlstats.linear_model import LinearRegression, PoissonRegressor
from dmlstats.metrics import mean_squared_error
from dmlstats.model_selection import cross_val_score, train_test_split
from dmlstats.neighbors import KNeighborsRegressor
from tests.engine.shuffled_frames import FRAME, LOOKUP, SHUFFLES
from tests.input_formats import make_dask_frame

FEATURES = ["a", "b"]
FORMS = {
    "lazy": lambda frame: frame,
    "values": lambda frame: frame.values,
    "persisted": lambda frame: frame.persist(),
    "computed": lambda frame: frame.compute(),
}


def assert_fit_is_exact(X, y):
    assert_allclose(LinearRegression().fit(X, y).coef_, [2, -1], atol=1e-9)


def assert_exact_or_rejected(X, y):
    try:
        assert_fit_is_exact(X, y)
    except ValueError as error:
        if not str(error).startswith("Rows cannot be paired"):
            raise


def expect_unpaired_error():
    return pytest.raises(ValueError, match=r"Rows cannot be paired.*name its columns")


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_lazy_frames_share_one_run_of_their_shuffle(source, shuffle):
    frame = SHUFFLES[shuffle](source)
    assert_fit_is_exact(frame[FEATURES], frame.y)
    assert_fit_is_exact(
        frame[frame.a > 0][FEATURES].repartition(npartitions=2), frame.y[frame.a > 0]
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_random_pair_of_forms_is_paired_correctly_or_rejected(source, seed):
    rng = np.random.default_rng(seed)
    frame = SHUFFLES[rng.choice(["merge", "set_index", "sort_values", "shuffle"])](source)
    # Two computed results of a merge or set_index have equal indexes, and so no trace of it.
    X_form, y_form = rng.permutation([rng.choice(list(FORMS)), rng.choice(["lazy", "values"])])
    assert_exact_or_rejected(FORMS[X_form](frame[FEATURES]), FORMS[y_form](frame.y))


@pytest.mark.parametrize("shuffle", ["merge", "set_index", "sort_values", "shuffle"])
def test_separately_persisted_columns_are_paired_correctly_or_rejected(source, shuffle):
    frame = SHUFFLES[shuffle](source)
    assert_exact_or_rejected(frame[FEATURES].persist(), frame.y.persist())


@pytest.mark.parametrize("shuffle", ["merge", "set_index"])
def test_persisted_features_with_another_run_are_paired_correctly_or_rejected(source, shuffle):
    frame = SHUFFLES[shuffle](source)
    X = frame[FEATURES].persist()
    assert_exact_or_rejected(X.values, frame.y.persist().values)
    assert_exact_or_rejected(X, frame.y.compute())


@pytest.mark.parametrize("shuffle", ["merge", "set_index"])
def test_any_forms_of_one_persisted_frame_are_paired(source, shuffle):
    frame = SHUFFLES[shuffle](source).persist()
    for form in FORMS.values():
        assert_fit_is_exact(frame[FEATURES], form(frame.y))
        assert_fit_is_exact(frame[FEATURES].persist(), form(frame.y))


CALLS = {
    "weights": lambda frame, y: stats.mean(frame[FEATURES], weights=abs(y)),
    "by": lambda frame, y: stats.mean(frame.a, by=y > 0),
    "metric": lambda frame, y: mean_squared_error(y, frame.a),
    "offset": lambda frame, y: (
        PoissonRegressor().fit(frame[["a", "key"]], "key", offset=y / 9).coef_
    ),
    "split": lambda frame, y: np.subtract(
        *(side.compute().to_numpy() for side in train_test_split(frame.y, y, random_state=0)[::2])
    ).max(),
    "search": lambda frame, y: cross_val_score(LinearRegression(), frame[FEATURES], y, cv=2),
    "opg": lambda frame, y: opg.run(opg.lstsq_eig, frame[FEATURES], y)[0],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_role_is_aligned_or_rejected(call):
    frame = SHUFFLES["merge"](dd.from_pandas(FRAME, 6))
    expected = call(single_partition := dd.from_pandas(FRAME, 1), single_partition.y)
    assert_allclose(call(frame, frame.y.repartition(npartitions=2)), expected, 1e-5)
    for y in (frame.y.values, frame.y.compute(), single_partition.y):
        with expect_unpaired_error():
            call(frame, y)


def test_a_shuffle_that_does_not_order_the_rows_is_ignored(source):
    y, shuffled = FRAME.y.to_numpy(), source.shuffle("key")
    assert_fit_is_exact(source[FEATURES] - shuffled.a.mean(), y)
    assert_fit_is_exact(source[FEATURES].values - shuffled.a.values.mean(), y)
    assert_fit_is_exact(source.merge(LOOKUP, how="left")[FEATURES], y)
    model = KNeighborsRegressor(1).fit(shuffled[FEATURES], shuffled.y)
    for queries in (source[FEATURES], source[FEATURES].repartition(npartitions=1)):
        assert mean_squared_error(y, model.predict(queries)) == 0


def test_the_sides_of_a_split_can_be_computed_separately(source):
    frame = SHUFFLES["merge"](source)
    X, _, y, _ = train_test_split(frame[FEATURES], frame.y)
    assert_fit_is_exact(X.values, y.compute())
    assert_fit_is_exact(X.persist(), y.persist())


def test_opg_pairs_only_collections_of_equal_length():
    frame = SHUFFLES["merge"](dd.from_pandas(FRAME, 6))

    def compute_error(X, coefficients, y):
        return opg.mean_squared_error(opg.gemm(X, coefficients), y)

    assert opg.run(compute_error, frame[FEATURES], [2, -1], frame.y) == [pytest.approx(0)]


def test_a_shared_shuffle_reads_only_the_selected_columns():
    read_columns = set()

    def read_partition(index, columns=None):
        read_columns.update(columns or FRAME.columns)
        return FRAME[columns or FRAME.columns][index::3]

    frame = dd.from_map(read_partition, range(3), meta=FRAME[:0]).shuffle("key")
    LinearRegression().fit(frame[["a"]], frame.y)
    assert read_columns == {"a", "key", "y"}


INDEXES = {
    "range": pd.RangeIndex(len(FRAME)),
    "repeated": pd.Index(np.arange(len(FRAME)) // 2),
    "text": pd.Index(np.arange(len(FRAME)).astype(str)),
    "levels": pd.MultiIndex.from_arrays([FRAME.key, FRAME.index]),
}
CONTAINERS = {
    "pandas": lambda frame, lengths: frame,
    "lazy": lambda frame, lengths: make_dask_frame(lengths, frame),
    "persisted": lambda frame, lengths: make_dask_frame(lengths, frame).persist(),
}


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("X_container", CONTAINERS)
@pytest.mark.parametrize("y_container", CONTAINERS)
def test_permuted_indexes_are_rejected(rng, index, X_container, y_container):
    frame = FRAME.set_axis(INDEXES[index])
    X = CONTAINERS[X_container](frame[FEATURES], (100, 0, 500))
    assert_fit_is_exact(X, CONTAINERS[y_container](frame.y, (350, 250)))
    with expect_unpaired_error():
        assert_fit_is_exact(
            X, CONTAINERS[y_container](frame.y.sample(frac=1, random_state=rng), (350, 250))
        )


def test_indexes_that_only_number_each_partition_are_not_compared():
    X = make_dask_frame((100, 500), FRAME[FEATURES]).reset_index(drop=True)
    y = make_dask_frame((500, 100), FRAME.y).reset_index(drop=True)
    assert_fit_is_exact(X.persist(), y.persist())
    assert_fit_is_exact(FRAME[FEATURES][::-1], FRAME.y[::-1].to_numpy())


def test_an_arrow_table_has_no_index_to_compare():
    frame = FRAME.sort_values("a")
    assert_fit_is_exact(pa.table({name: frame[name].to_numpy() for name in FEATURES}), frame.y)


def make_logged_table(values, lengths, reads):
    """Return a lazy frame with partitions of these `lengths`, which logs each read."""
    partitions = np.split(np.arange(len(values)), np.cumsum(lengths)[:-1])

    def read_partition(index):
        reads.append(index)
        return values.iloc[partitions[index]]

    return dd.from_map(read_partition, range(len(lengths)), meta=values[:0])


def test_a_dataset_counts_its_rows_once():
    reads = []
    X = make_logged_table(FRAME[FEATURES], (100, 500), reads)
    data = Dataset.from_arguments(X, make_logged_table(FRAME.y, (500, 100), []))
    for _ in range(2):
        assert_allclose(data.run(LeastSquaresProblem().fit_direct).coef.ravel(), [2, -1])
    assert data.tables.get_partition_lengths() == [100, 500]
    # The first pass finds that the lengths differ, and is repeated.
    assert len(reads) == 3 * X.npartitions


@pytest.mark.parametrize("is_persisted", [False, True])
@pytest.mark.usefixtures("on_cluster")
def test_ranks_get_aligned_partitions_if_unknown_lengths_differ(is_persisted):
    X = make_dask_frame((100, 500), FRAME[FEATURES]).values
    y = make_dask_frame((500, 100), np.exp(FRAME.y / 9)).values
    X, y = (X.persist(), y.persist()) if is_persisted else (X, y)
    model = PoissonRegressor(alpha=0, tol=1e-10).fit(X, y)
    assert_allclose(model.coef_, [2 / 9, -1 / 9], 1e-6)


def test_a_lazy_result_rejects_an_offset_with_other_partition_lengths():
    model = PoissonRegressor().fit(FRAME[FEATURES], FRAME.key, offset=FRAME.a)
    X, offset = make_dask_frame((100, 500), FRAME[FEATURES]), make_dask_frame((500, 100), FRAME.a)
    with pytest.raises(ValueError, match=r"different numbers of rows.*partition"):
        model.predict(X, offset=offset).compute()
