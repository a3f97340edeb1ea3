"""Each row's response from the model of the fold that did not train on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sklearn.model_selection

from dmlstats._dask_internals import will_shuffle_through_disk
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.graph.row_order import keep_counted_partitions
from dmlstats._engine.operations.row_outputs import Output
from dmlstats._estimator.classifier import list_class_names
from dmlstats._estimator.resource_parameters import apply_resource_parameters
from dmlstats._estimator.responses import Response, ResponseTransform, select_method
from dmlstats._solvers.classification.labels import get_label_indices, merge_labels
from dmlstats._solvers.cross_validation.folds import Folds, RowSet
from dmlstats._solvers.cross_validation.split_strategies import FoldStrategy
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import take_rows
from dmlstats._validation import check_option
from dmlstats._warnings import warn
from dmlstats.devices.columns import Array
from dmlstats.model_selection._cross_validate import build_reference_arguments, fit_folds
from dmlstats.model_selection._fit_arguments import FitArguments, ResolvedCv
from dmlstats.model_selection._meta_estimator import as_pass_estimator

_METHODS = "predict", "predict_proba", "predict_log_proba", "decision_function"


def cross_val_predict(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: int | str | None = "2*n_jobs",
    method: str = "predict",
    sample_weight: Any = None,
    offset: Any = None,
) -> Any:
    """Return each row's prediction from a model that was fitted to the other folds.

    The folds are fitted at once, in shared passes. For Dask input the predictions are lazy, with
    the partitions and the index of X.

    Parameters
    ----------
    estimator, X, y, groups, n_jobs, verbose, params, pre_dispatch, sample_weight, offset
        As for `cross_validate`.
    cv : int, splitter or list of (train, test) indices, optional
        As for `cross_validate`. Each row must be in exactly one test set.
    method : {"predict", "predict_proba", "predict_log_proba", "decision_function"}
        A column for each class, in sorted order, has 0 or the lowest float for the rows whose
        training set lacked that class.

    Examples
    --------
    >>> from dmlstats.datasets import load_diabetes
    >>> from dmlstats.linear_model import LinearRegression
    >>> from dmlstats.metrics import r2_score
    >>> from dmlstats.model_selection import cross_val_predict
    >>> X, y = load_diabetes(return_X_y=True, chunks=100)
    >>> round(r2_score(y, cross_val_predict(LinearRegression(), X, y)), 2)
    0.5
    """
    check_option(method, "method", _METHODS)
    arguments = FitArguments.from_params(
        X, y, groups, params, sample_weight=sample_weight, offset=offset
    )
    arguments.check_groups(cv)
    if arguments.needs_scikit_learn([estimator]):
        return sklearn.model_selection.cross_val_predict(
            estimator, **build_reference_arguments(arguments), cv=cv, n_jobs=n_jobs,
            verbose=verbose, pre_dispatch=pre_dispatch, method=method,
        )  # fmt: skip
    select_method(estimator, [method])
    if (column_count := arguments.count_label_columns(estimator)) > 1:
        raise ValueError(
            f"On Dask or GPU input, cross_val_predict takes one label column, but y has "
            f"{column_count}. Call it for each column."
        )
    if will_shuffle_through_disk(arguments.X):
        raise ValueError(
            "X comes from a merge, set_index or shuffle through disk, which gives its rows in "
            "another order in each read, so cross_val_predict could predict a row with a model "
            "that was fitted to it. Persist X, pass shuffle_method='tasks' to that operation, or "
            "start a distributed Client."
        )
    with apply_resource_parameters(n_jobs, verbose, "cross_val_predict"):
        check_test_sets(cv := arguments.resolve_cv(cv, estimator), "cross_val_predict")
        models = list(map(as_pass_estimator, fit_folds(estimator, cv, arguments)[0]))
        with arguments.open_fitted_folds(models, cv) as (data, schema, folds):
            transform, classes = build_out_of_fold_transform(models, schema, folds, method)
            tables = data.tables.replace_tables(map(keep_counted_partitions, data.tables))
            data = replace(data, tables=tables)
            return transform.compute_rows(data, _get_column_names(data, transform.output, classes))


def check_test_sets(cv: ResolvedCv, caller: str) -> None:
    """Raise unless each row is in exactly one test set."""
    if not (
        cv.list_splits()[0].train.is_complement
        if isinstance(cv, FoldStrategy)
        else cv.is_row_partition(cv.test_sets)
    ):
        raise ValueError(
            f"{caller} only works for partitions: each row must be in exactly one test set of cv. "
            "Use KFold, StratifiedKFold or GroupKFold."
        )


def _get_column_names(data: Dataset, output: Output, classes: np.ndarray | None) -> list[Any]:
    if classes is not None and not output.flat:
        return list_class_names(classes)
    target = data.reader.y if classes is None else data.reader.keys[0]
    default_names = [None] if output.flat else range(output.n_columns)
    return list((target and target.origin.names) or default_names)


def build_out_of_fold_transform(
    models: Sequence[Any], schema: Dataset, folds: Folds, method: str
) -> tuple[ResponseTransform, np.ndarray | None]:
    """Return the transform of blocks with fold keys, and the classes of all models, if any."""
    responses = [Response.from_estimator(model, schema, method) for model in models]
    output, classes, indices = responses[0].output, None, list[Any]([None] * len(models))
    if hasattr(models[0], "classes_"):
        classes = models[0].classes_
        if any(not np.array_equal(model.classes_, classes) for model in models):
            classes = merge_labels(*(model.classes_ for model in models))[0].to_numpy()
            indices = [get_label_indices(classes, model.classes_) for model in models]
            output = _widen_output(output, method, classes, responses)
    lowest = 0 if method in ("predict", "predict_proba") else np.finfo(output.dtype).min
    write = _OutOfFoldWriter(folds.test_sets, responses, indices, lowest)
    return ResponseTransform(responses, replace(output, write=write)), classes


def _widen_output(
    output: Output, method: str, classes: np.ndarray, responses: list[Response]
) -> Output:
    """Return the output for all `classes`, of which some training sets lack some."""
    if method == "predict":
        return replace(output, labels=classes)
    problem = f"A training set lacks some of the {len(classes)} classes"
    if any(response.output.flat for response in responses):
        raise ValueError(
            f"{problem}, and the decision_function of its two has no column for each. Use "
            "stratified folds."
        )
    warn(f"{problem}, which its model never predicts. Use stratified folds.", RuntimeWarning)
    return replace(output, n_columns=len(classes))


@dataclass(frozen=True)
class _OutOfFoldWriter:
    """`class_indices` has the index of each of a model's classes, or None if it has them all."""

    test_sets: Sequence[RowSet]
    responses: Sequence[Response]
    class_indices: Sequence[Any]
    lowest: float

    def __call__(self, block: Block, out: Array) -> None:
        device = block.device
        for test_set, response, indices in zip(
            self.test_sets, self.responses, self.class_indices, strict=True
        ):
            rows = test_set.select_rows(block)
            rows = rows if isinstance(rows, slice) else device.to_device(rows)
            values = response.output.compute_block(take_rows(block, rows))
            if indices is not None and response.output.labels is not None:
                values = device.to_device(indices)[values]
            elif indices is not None:
                widened = np.full((len(values), out.shape[1]), self.lowest, out.dtype)
                widened[:, indices] = device.to_host(values)
                values = device.to_device(widened)
            out[rows] = values
