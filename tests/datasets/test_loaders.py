import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn.datasets
from numpy.testing import assert_array_equal

from dmlstats import datasets

LOADERS = ["load_boston", "load_breast_cancer", "load_diabetes", "load_digits"]
SHARED_WITH_SKLEARN = [
    ("load_breast_cancer", {}),
    ("load_diabetes", {}),
    ("load_diabetes", {"scaled": False}),
    ("load_digits", {}),
    ("load_digits", {"n_class": 3}),
]


@pytest.mark.parametrize(("name", "options"), SHARED_WITH_SKLEARN)
def test_arrays_are_exactly_scikit_learns(name, options):
    actual, expected = (
        getattr(datasets, name)(**options),
        getattr(sklearn.datasets, name)(**options),
    )
    for field in {"data", "target", "images"} & expected.keys():
        assert_array_equal(actual[field], expected[field], strict=True)
    assert actual.feature_names == list(expected.feature_names)
    assert actual.frame is None


@pytest.mark.parametrize(("name", "options"), SHARED_WITH_SKLEARN)
def test_frames_are_exactly_scikit_learns(name, options):
    actual = getattr(datasets, name)(as_frame=True, **options)
    expected = getattr(sklearn.datasets, name)(as_frame=True, **options)
    pd.testing.assert_frame_equal(actual.frame, expected.frame, check_exact=True)
    pd.testing.assert_frame_equal(actual.data, expected.data, check_exact=True)
    pd.testing.assert_series_equal(actual.target, expected.target, check_exact=True)


def test_boston_has_the_published_values_and_its_warning():
    boston = datasets.load_boston(as_frame=True)
    assert boston.data.shape == (506, 13)
    assert boston.frame.loc[0, ["CRIM", "LSTAT", "MEDV"]].tolist() == [0.00632, 4.98, 24]
    assert boston.target.mean() == pytest.approx(22.532806)
    assert "racist" in boston.DESCR


@pytest.mark.parametrize("as_frame", [False, True])
@pytest.mark.parametrize("name", LOADERS)
def test_chunks_give_dask_collections_of_the_same_rows(name, as_frame):
    load = getattr(datasets, name)
    expected = load(return_X_y=True, as_frame=as_frame)
    for lazy, eager in zip(
        load(return_X_y=True, as_frame=as_frame, chunks=200), expected, strict=True
    ):
        assert len(lazy.partitions[0].compute()) == 200
        assert type(lazy.compute()) is type(eager)
        assert_array_equal(lazy.compute(), eager, strict=True)


@pytest.mark.parametrize("name", LOADERS)
def test_writing_to_a_result_does_not_change_the_next(name):
    load = getattr(datasets, name)
    for array in load(return_X_y=True):
        array[:] = 0
    assert all(np.any(array) for array in load(return_X_y=True))


@pytest.mark.parametrize(
    "options", [{"chunks": 0}, {"chunks": 1.5}, {"n_class": 0}, {"n_class": 11}], ids=str
)
def test_a_bad_parameter_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        datasets.load_digits(**options)


def test_loading_arrays_imports_no_dask_collection():
    script = "import sys, dmlstats.datasets as d; d.load_diabetes(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"dask.array", "dask.dataframe"}.isdisjoint(modules)
