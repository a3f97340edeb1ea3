"""Fits, scores and predictions inside other algorithms: pipelines, searches and `fit_together`.

`data` is the `Dataset.get_schema()` of the rows. Those may hold more than the estimator needs:
other keys, y in another form, and raw columns. Weights reach every fit and score that has not
declined them with scikit-learn's `set_fit_request` or `set_score_request`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from sklearn import get_config
from sklearn.base import clone
from sklearn.utils import get_tags

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.graph.alignment import AlignedTables
from dmlstats._engine.inputs.column_ops import as_numbers, take_columns
from dmlstats._engine.operations.row_outputs import Output
from dmlstats._estimator.base import (
    DERIVED_TABLE,
    AlgorithmFactory,
    Estimator,
    check_sparse_support,
    create_training_dataset,
    fix_row_order,
    replace_features,
    roll_back_on_failure,
)
from dmlstats._estimator.fusion import is_fusable
from dmlstats._summaries.core.block import Block

# A step's output block stays in memory beside those of the next steps, and may be cached.
LIVE_BLOCK_COPIES = 4
Method = Literal["predict", "predict_proba", "decision_function"]
_OUTPUT_BUILDERS = {
    "predict": "_build_predict_output",
    "predict_proba": "_build_proba_output",
    "decision_function": "_build_decision_output",
}


def fit_together(
    estimators: Iterable[Any], X: Any, y: Any = None, sample_weight: Any = None
) -> list[Any]:
    """Fit several estimators in shared passes over X.

    The number of passes is the maximum that any one estimator requires. Each gets the same result
    as from its `fit`. If one fit fails, no estimator is changed. A search, and a pipeline whose
    steps get whole tables, make their own passes.

    Parameters
    ----------
    estimators : list of dmlstats estimators
        They are fitted in place, and returned in a list.
    X, y, sample_weight
        As for `fit`. Transformers ignore y, except that a column that it names is not a feature.

    Examples
    --------
    >>> import dmlstats
    >>> from dmlstats.decomposition import PCA
    >>> from dmlstats.linear_model import Ridge
    >>> X, y = dmlstats.datasets.load_diabetes(return_X_y=True, chunks=100)
    >>> pca, ridge = dmlstats.fit_together([PCA(2), Ridge()], X, y)
    >>> pca.components_.shape, ridge.coef_.shape
    ((2, 10), (10,))
    """
    members = list(estimators)
    if not members:
        raise ValueError("fit_together needs at least one estimator.")
    for member in members:
        if not isinstance(member, Estimator):
            raise TypeError(f"fit_together takes dmlstats estimators, got {member!r}.")
    with roll_back_on_failure(members):
        if fused := [member for member in members if is_fusable(member, X)]:
            _fit_in_shared_passes(fused, X, y, sample_weight)
        for member in members:
            if not any(member is other for other in fused):
                member.fit(X, y, sample_weight)
    return members


def _fit_in_shared_passes(members: list[Estimator], X: Any, y: Any, sample_weight: Any) -> None:
    for member in members:
        member._check_parameters()
    data = create_training_dataset(members, X, y, sample_weight)
    datasets = [adapt_dataset(member, data) for member in members]
    factories = [
        (
            member._build_fit_algorithm(member_data),
            replace(member_data, tables=AlignedTables(), transformed_rows=member_data.rows),
        )
        for member, member_data in zip(members, datasets, strict=True)
    ]
    with fix_row_order(members, data) as data:
        results = data.run(partial(_run_fits, factories))
    for member, member_data, result in zip(members, datasets, results, strict=True):
        member._commit_fit(member_data, result)


type RoutedMethod = Literal["fit", "score"]


@dataclass(frozen=True)
class FitResult:
    """The result of an estimator's algorithm, and the schema of its input."""

    data: Dataset
    result: Any

    def apply_to[E: Estimator](self, estimator: E) -> E:
        """Set the fitted attributes of `estimator`. Warnings are issued here, in the caller."""
        estimator._commit_fit(self.data, self.result)
        return estimator


def run_fit(estimator: Estimator, data: Dataset, rows: LazyRows) -> Algorithm[FitResult]:
    """Run the fit algorithm of `estimator`, without modifying it."""
    fit_data = adapt_dataset(estimator, route_data(estimator, "fit", data.get_schema(rows)))
    result = yield from estimator._build_fit_algorithm(fit_data.get_schema())(
        fit_data.bind_transforms(rows)
    )
    return FitResult(fit_data.get_schema(), result)


def fit_clone[E: Estimator](estimator: E, data: Dataset, rows: LazyRows) -> Algorithm[E]:
    """Return a fitted clone of an estimator whose parameters have been checked."""
    return (yield from run_fit(estimator, data, rows)).apply_to(clone(estimator))


def run_score(fitted: Estimator, data: Dataset, rows: LazyRows) -> Algorithm[float]:
    """Return the algorithm for `fitted.score`."""
    final, final_data = resolve_final_estimator(fitted, data.get_schema(rows))
    return final._build_score_algorithm(final_data)(final_data.bind_transforms(rows))


def build_method_output(
    fitted: Estimator, data: Dataset, method: Method
) -> tuple[Estimator, Dataset, Output]:
    """Return the estimator that computes the results, its input, and the output of `method`."""
    final, final_data = fitted._get_final_estimator(data)
    final_data = adapt_features(final, final_data)
    return final, final_data, getattr(final, _OUTPUT_BUILDERS[method])(final_data)


def map_predictions(
    fitted: Estimator, data: Dataset, rows: LazyRows, method: Method = "predict"
) -> LazyRows:
    """Return `rows` with their features replaced by the output of `method`."""
    _, final_data, output = build_method_output(fitted, data.get_schema(rows), method)
    shape = {"n_features": output.n_columns, "dtype": output.dtype, "sparse": False}
    return final_data.bind_transforms(rows).map(partial(replace_features, output), **shape)


def resolve_final_estimator(fitted: Estimator, data: Dataset) -> tuple[Estimator, Dataset]:
    """Return the estimator that computes the results, such as a last step, and its input."""
    final, data = fitted._get_final_estimator(data)
    return final, adapt_dataset(final, data)


def adapt_features(estimator: Estimator, data: Dataset) -> Dataset:
    """Convert raw columns to numbers and densify sparse ones, unless `estimator` accepts them."""
    reader = data.reader
    if reader.X.is_raw and not estimator._accepts_raw_columns:
        reader = replace(reader, X=replace(reader.X, dtypes=None))
        data = data.with_transform(as_numbers, reader, data.rows.sparse)
    if data.rows.sparse and not get_tags(estimator).input_tags.sparse:
        if reader.X.table != DERIVED_TABLE:
            check_sparse_support(estimator, data)
        return data.with_transform(
            _Densify(LIVE_BLOCK_COPIES * reader.X.n_columns), reader, sparse=False
        )
    return data


def adapt_dataset(estimator: Estimator, data: Dataset) -> Dataset:
    """Return `data` with only the targets, offset and keys that `estimator.fit` would read."""
    data, target_types = adapt_features(estimator, data), estimator._target_types
    source = data.reader
    if "any" in target_types:
        target_types = target_types | {"numbers" if source.y else "labels"}
    reader = replace(
        source,
        y=source.y if "numbers" in target_types else None,
        offset=source.offset if estimator._accepts_offset else None,
        keys=source.keys[: "labels" in target_types],
    )
    if (reader.n_targets, len(reader.keys)) == (source.n_targets, len(source.keys)):
        return data
    start = 0 if reader.y or not source.y else source.y.n_columns
    key_count = sum(role.n_columns for role in reader.keys)
    transform = partial(_select_targets, range(start, start + reader.n_targets), key_count)
    return data.with_transform(transform, reader, data.rows.sparse)


def _select_targets(target_indices: range, key_count: int, block: Block) -> Block:
    y = take_columns(block.y, target_indices) if block.y and target_indices else None
    return replace(block, y=y, keys=block.keys[:key_count])


@dataclass(frozen=True)
class _Densify:
    """Densifies a block's features. `elements_per_row` limits the reader's rows per block."""

    elements_per_row: int

    def __call__(self, block: Block) -> Block:
        return replace(block, X=block.X.to_dense())


def _run_fits(
    factories: list[tuple[AlgorithmFactory[Any], Dataset]], rows: LazyRows
) -> Algorithm[list[Any]]:
    return run_in_shared_passes(factory(data.bind_transforms(rows)) for factory, data in factories)


def check_routing_enabled(estimator: Any, method: str, params: dict[str, Any]) -> None:
    """Raise for `params` that only scikit-learn's metadata routing could deliver."""
    if params and not get_config()["enable_metadata_routing"]:
        raise ValueError(
            f"Passing extra keyword arguments to {type(estimator).__name__}.{method} is only "
            f"supported if enable_metadata_routing=True, got {list(params)}."
        )


def get_requests(consumer: Any, method: RoutedMethod) -> dict[str, bool | str]:
    """Return the requests that were set on an estimator or a scorer, by parameter."""
    # `get_metadata_routing` would inspect every method's signature, for each fold and candidate.
    method_requests = getattr(getattr(consumer, "_metadata_request", None), method, None)
    requests = getattr(method_requests, "requests", {})
    return {name: request for name, request in requests.items() if request is not None}


def requests_weights(consumer: Any, method: RoutedMethod, has_offset: bool = False) -> bool:
    """Return whether a method gets the weights. Raise for a request that cannot be honored."""
    requests = get_requests(consumer, method)
    for name, request in requests.items():
        call = f"{type(consumer).__name__}.set_{method}_request({name}={request!r})"
        if isinstance(request, str) and request != name and request.isidentifier():
            raise ValueError(
                f"{call} sets an alias, which dmlstats does not route. Request {name}=True or "
                f"{name}=False, and pass the values as {name}=."
            )
        if name == "offset" and request is False and has_offset:
            raise ValueError(
                f"{call} declines the offset that was passed, but a model's fit and score must "
                "use the same offset. Request offset=True, or pass no offset."
            )
    return requests.get("sample_weight") is not False


def route_data(estimator: Any, method: RoutedMethod, data: Dataset) -> Dataset:
    """Return the data without its weights, if the estimator's method declines them."""
    is_weighted = requests_weights(estimator, method, data.reader.offset is not None)
    return data if is_weighted else drop_weights(data)


def drop_weights(data: Dataset) -> Dataset:
    if (reader := data.reader).weights is None:
        return data
    return data.with_transform(
        partial(replace, weights=None), replace(reader, weights=None), data.rows.sparse
    )


def route_arguments(
    consumer: Any, method: RoutedMethod, arguments: dict[str, Any]
) -> dict[str, Any]:
    """Return keyword arguments without `sample_weight`, if the consumer's method declines it."""
    if requests_weights(consumer, method, "offset" in arguments):
        return arguments
    return {name: value for name, value in arguments.items() if name != "sample_weight"}
