"""The bundled data sets, with scikit-learn's values and fields."""

from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import Bunch

from dmlstats._validation import check_integer

type LoaderResult = Bunch | tuple[Any, Any]

_DATA_DIRECTORY = files("dmlstats._datasets")


@cache
def _read_csv(name: str) -> tuple[list[str], np.ndarray]:
    """Return a file's column names and its values, which are cached and must not be modified."""
    header, *lines = (_DATA_DIRECTORY / f"{name}.csv").read_text(encoding="utf-8").splitlines()
    return header.split(","), np.loadtxt(lines, delimiter=",")


def _load_arrays(name: str, target_dtype: type) -> tuple[np.ndarray, np.ndarray]:
    table = _read_csv(name)[1]
    return table[:, :-1].copy(), table[:, -1].astype(target_dtype)


def _format_result(
    name: str,
    data: Any,
    target: Any,
    return_X_y: bool,
    as_frame: bool,
    chunks: int | None,
    **fields: Any,
) -> LoaderResult:
    """Return the arrays in the form that `return_X_y`, `as_frame` and `chunks` select."""
    (*features, label), frame = _read_csv(name)[0], None
    if chunks is not None:
        chunks = check_integer(chunks, "chunks")
    if as_frame:
        frame = pd.DataFrame(data, columns=features).assign(**{label: target})
        if chunks:
            import dask.dataframe as dd

            frame = dd.from_pandas(frame, chunksize=chunks)
        data, target = frame[features], frame[label]
    elif chunks:
        import dask.array as da

        data, target = da.from_array(data, (chunks, -1)), da.from_array(target, chunks)
    if return_X_y:
        return data, target
    text = (_DATA_DIRECTORY / f"{name}.md").read_text(encoding="utf-8")
    return Bunch(
        data=data, target=target, frame=frame, feature_names=features, DESCR=text, **fields
    )


def load_boston(
    *, return_X_y: bool = False, as_frame: bool = False, chunks: int | None = None
) -> LoaderResult:
    """Load the Boston house prices: 506 rows and 13 features, for regression.

    Parameters
    ----------
    return_X_y : bool
        Return only ``(data, target)``.
    as_frame : bool
        Return a DataFrame and a Series instead of arrays.
    chunks : int, optional
        Return Dask collections with this many rows in a partition.

    Returns
    -------
    sklearn.utils.Bunch or tuple
        `data`, `target`, `feature_names`, `frame` (both, with `as_frame`) and `DESCR`.

    Warnings
    --------
    Column `B` encodes a racist assumption: that the share of Black residents drives house prices.
    scikit-learn dropped the data set for that reason. Use it to reproduce published results or to
    study this problem, and other data for anything else.

    Examples
    --------
    >>> from dmlstats.datasets import load_boston
    >>> load_boston().data.shape
    (506, 13)
    """
    return _format_result(
        "boston", *_load_arrays("boston", np.float64), return_X_y, as_frame, chunks
    )


def load_breast_cancer(
    *, return_X_y: bool = False, as_frame: bool = False, chunks: int | None = None
) -> LoaderResult:
    """Load the Wisconsin breast cancer data: 569 rows and 30 features, in two classes.

    Parameters
    ----------
    return_X_y, as_frame, chunks
        As for `load_boston`.

    Returns
    -------
    sklearn.utils.Bunch or tuple
        `data`, `target`, `feature_names`, `frame` (both, with `as_frame`) and `DESCR`,
        and `target_names`.

    Examples
    --------
    >>> from dmlstats.datasets import load_breast_cancer
    >>> cancer = load_breast_cancer()
    >>> cancer.data.shape, cancer.target_names.tolist()
    ((569, 30), ['malignant', 'benign'])
    """
    X, y = _load_arrays("breast_cancer", np.int64)
    names = np.array(["malignant", "benign"])
    return _format_result("breast_cancer", X, y, return_X_y, as_frame, chunks, target_names=names)


def load_diabetes(
    *,
    return_X_y: bool = False,
    as_frame: bool = False,
    chunks: int | None = None,
    scaled: bool = True,
) -> LoaderResult:
    """Load the diabetes data: 442 rows and 10 features, for regression.

    Parameters
    ----------
    return_X_y, as_frame, chunks
        As for `load_boston`.
    scaled : bool
        Center each feature and scale it to a sum of squares of 1. Otherwise keep its units.

    Returns
    -------
    sklearn.utils.Bunch or tuple
        `data`, `target`, `feature_names`, `frame` (both, with `as_frame`) and `DESCR`.

    Examples
    --------
    >>> from dmlstats.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, chunks=200)
    >>> X.chunks
    ((200, 200, 42), (10,))
    """
    X, y = _load_arrays("diabetes", np.float64)
    if scaled:
        X = (X - X.mean(axis=0)) / X.std(axis=0) / np.sqrt(len(X))
    return _format_result("diabetes", X, y, return_X_y, as_frame, chunks)


def load_digits(
    *,
    n_class: int = 10,
    return_X_y: bool = False,
    as_frame: bool = False,
    chunks: int | None = None,
) -> LoaderResult:
    """Load the handwritten digits: 1,797 images of 8 × 8 pixels, in ten classes.

    Parameters
    ----------
    n_class : int
        Keep only the digits below this one.
    return_X_y, as_frame, chunks
        As for `load_boston`.

    Returns
    -------
    sklearn.utils.Bunch or tuple
        `data`, `target`, `feature_names`, `frame` (both, with `as_frame`) and `DESCR`,
        `target_names`, and `images`, always a NumPy array of shape (rows, 8, 8).

    Examples
    --------
    >>> from dmlstats.datasets import load_digits
    >>> load_digits(n_class=2).images.shape
    (360, 8, 8)
    """
    n_class = check_integer(n_class, "n_class", max_value=10)
    X, y = _load_arrays("digits", np.int64)
    X, y = X[y < n_class], y[y < n_class]
    fields = {"target_names": np.arange(n_class), "images": X.reshape(-1, 8, 8).copy()}
    return _format_result("digits", X, y, return_X_y, as_frame, chunks, **fields)
