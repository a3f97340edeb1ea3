"""A classifier whose probabilities are calibrated on rows that it was not fitted to."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import sklearn.calibration
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import is_dask
from dmlstats._engine.operations.row_outputs import Output
from dmlstats._estimator.classifier import list_class_names
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.responses import SCORE_METHODS, Response, ResponseTransform, select_method
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.calibration.driver import CALIBRATORS, Calibration
from dmlstats._solvers.classification.labels import get_label_indices
from dmlstats._solvers.cross_validation.folds import Folds
from dmlstats._summaries.core.block import Block
from dmlstats._validation import check_option
from dmlstats.devices.columns import Array
from dmlstats.model_selection._cross_predict import build_out_of_fold_transform, check_test_sets
from dmlstats.model_selection._cross_validate import fit_folds
from dmlstats.model_selection._fit_arguments import FitArguments
from dmlstats.model_selection._meta_classifier import MetaClassifier, count_classes
from dmlstats.model_selection._meta_estimator import ComputedAttribute, as_pass_estimator
from dmlstats.model_selection._scorers import create_scoring_dataset


@dataclass(frozen=True)
class CalibratedClassifier:
    """A fitted `estimator` with its `calibrators`, under scikit-learn's attribute names."""

    estimator: Any
    calibrators: list[Any]
    classes: np.ndarray
    method: str

    def predict_proba(self, X: Any) -> Any:
        """Return the calibrated probability of each of `classes`."""
        data = as_pass_estimator(self.estimator)._create_dataset(X)
        return _build_transform([self], data).compute_rows(data, list_class_names(self.classes))


class CalibratedClassifierCV(MetaClassifier, sklearn.calibration.CalibratedClassifierCV):
    """Maps a classifier's scores to probabilities that match the frequencies of the classes.

    The folds share their passes, and so do the calibrators. Every method is exact at any size.

    Parameters
    ----------
    estimator : classifier or pipeline, optional
        One inside `sklearn.frozen.FrozenEstimator` is not fitted again, so pass rows that it has
        not seen. The default, scikit-learn's `LinearSVC`, needs data in memory.
    method : {"sigmoid", "isotonic", "temperature"}, default="sigmoid"
        A logistic curve or a monotonic one for each class, or one factor for all the logits.
    cv : int, splitter or list of (train, test) indices, optional
        As for `GridSearchCV`. The default is 5 stratified folds.
    n_jobs : int, optional
        As for `GridSearchCV`.
    ensemble : bool or "auto", default="auto"
        If True, each fold's model is calibrated on its test rows, and their probabilities are
        averaged. If False, one model is fitted to all rows, and calibrated with the folds'
        predictions. "auto" is False only for a frozen estimator.

    Attributes
    ----------
    classes_ : ndarray
    calibrated_classifiers_ : list
        Each has an `estimator`, its `calibrators` and `predict_proba`.

    Examples
    --------
    >>> from dmlstats.calibration import CalibratedClassifierCV
    >>> from dmlstats.datasets import load_breast_cancer
    >>> from dmlstats.metrics import log_loss
    >>> from dmlstats.naive_bayes import GaussianNB
    >>> X, y = load_breast_cancer(return_X_y=True, chunks=200)
    >>> models = GaussianNB(), CalibratedClassifierCV(GaussianNB())
    >>> [round(log_loss(y, model.fit(X, y).predict_proba(X)), 1) for model in models]
    [0.5, 0.1]
    """

    _reference_class = sklearn.calibration.CalibratedClassifierCV
    _stored_fields = declare_fields("classes_", "calibrated_classifiers_", members="_members")
    # Each estimator with the name of the method, and the fields of its calibrators.
    _members: list[tuple[Any, str, list[dict[str, Any]]]]

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        **fit_params: Any,
    ) -> Self:
        """Fit the estimator and the calibrators. On failure, this object is unchanged.

        The arguments are those of `GridSearchCV.fit`.
        """
        self._check_parameters()
        arguments = FitArguments.from_keywords(
            X, y, groups, fit_params, sample_weight=sample_weight
        )
        arguments.check_groups(self.cv)
        if arguments.needs_scikit_learn([self.estimator]):
            return self._fit_by_scikit_learn(**arguments.resolve_tables(), **fit_params)
        if self.estimator is None:
            raise TypeError(
                "The default estimator, scikit-learn's LinearSVC, needs data in host memory. Pass "
                "a dmlstats classifier as estimator."
            )
        return self._fit_members(arguments)

    @with_resource_parameters
    def _fit_members(self, arguments: FitArguments) -> Self:
        is_frozen = isinstance(self.estimator, FrozenEstimator)
        is_ensemble = not is_frozen if self.ensemble == "auto" else self.ensemble
        if is_frozen and not is_ensemble:
            classes, models = self.estimator.classes_, [self.estimator]
            model = as_pass_estimator(self.estimator)
            data = create_scoring_dataset(model, arguments.X, arguments.y, **arguments.columns)
            calibration = _create_calibration(self.method, model, classes)
            calibrators = data.run(
                partial(_calibrate_frozen, calibration, model, data.get_schema())
            )
        else:
            classes, counts = count_classes(arguments)
            cv = arguments.resolve_cv(self.cv, self.estimator)
            if counts.min() < cv.n_splits and not isinstance(self.cv, Iterable):
                rarest = classes.tolist()[counts.argmin()]
                raise ValueError(
                    f"cv has {cv.n_splits} folds, but the class {rarest!r} has only "
                    f"{counts.min()} rows. Each fold needs rows of every class."
                )
            if not is_ensemble:
                check_test_sets(cv, "ensemble=False")
            models, refit = fit_folds(self.estimator, cv, arguments, refit=not is_ensemble)
            members = list(map(as_pass_estimator, models))
            with arguments.open_fitted_folds(members, cv) as (data, schema, folds):
                algorithm = _calibrate_folds if is_ensemble else _calibrate_out_of_fold
                calibrators = data.run(
                    partial(algorithm, self.method, classes, members, schema, folds)
                )
            models = models if is_ensemble else [refit]
        fields = [list(map(asdict, each)) for each in calibrators]
        stored = [(model, self.method, each) for model, each in zip(models, fields, strict=True)]
        return self._replace_fit({"classes_": classes, "_members": stored})

    @ComputedAttribute
    def calibrated_classifiers_(self) -> list[CalibratedClassifier]:
        return [
            CalibratedClassifier(
                model, [CALIBRATORS[method](**each) for each in fields], self.classes_, method
            )
            for model, method, fields in self._members
        ]

    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each of `classes_`. For Dask input the result is lazy."""
        return self._predict(X, "predict_proba")

    def predict(self, X: Any) -> Any:
        """Return each row's most probable class. For Dask input the result is lazy."""
        return self._predict(X, "predict")

    @with_resource_parameters
    def _predict(self, X: Any, method: str) -> Any:
        check_is_fitted(self)
        if not hasattr(self, "_members") and not (is_dask(X) or isinstance(X, Dataset)):
            return getattr(self._reference_class, method)(self, X)
        data = self._create_dataset(X)
        transform = _build_transform(self.calibrated_classifiers_, data)
        if method == "predict_proba":
            return transform.compute_rows(data, list_class_names(self.classes_))
        transform = replace(transform, output=self._select_best_class(transform.output))
        return transform.compute_rows(data, [self._get_target_name()])

    def _build_proba_output(self, data: Dataset) -> Output:
        return _build_transform(self.calibrated_classifiers_, data).output

    def _build_predict_output(self, data: Dataset) -> Output:
        return self._select_best_class(self._build_proba_output(data))

    def _select_best_class(self, probabilities: Output) -> Output:
        write = partial(_write_best_class, probabilities)
        return Output(write, 1, np.dtype(np.intp), True, self.classes_)

    def _get_fitted_member(self) -> Any:
        return self.calibrated_classifiers_[0].estimator

    def _check_parameters(self) -> None:
        check_option(self.method, "method", tuple(CALIBRATORS))
        check_option(self.ensemble, "ensemble", ("auto", True, False))
        if self.estimator is not None:
            self._check_estimator()


def _create_calibration(method: str, model: Any, classes: np.ndarray) -> Calibration:
    return Calibration(method, hasattr(model, "predict_proba"), model.classes_, classes)


def _build_response(model: Any, data: Dataset) -> Response:
    return Response.from_estimator(model, data, select_method(model, SCORE_METHODS))


def _calibrate_model(
    calibration: Calibration, model: Any, schema: Dataset, rows: LazyRows
) -> Algorithm[list[Any]]:
    return calibration.fit_calibrators(_build_response(model, schema).as_transform().map_rows(rows))


def _calibrate_frozen(
    calibration: Calibration, model: Any, schema: Dataset, rows: LazyRows
) -> Algorithm[list[list[Any]]]:
    rows = rows.map(partial(_check_known_labels, calibration.classes))
    return [(yield from _calibrate_model(calibration, model, schema, rows))]


def _check_known_labels(classes: np.ndarray, block: Block) -> Block:
    labels = block.keys[0].values
    if len(unknown := labels[get_label_indices(classes, labels) < 0]):
        raise ValueError(
            f"y has the labels {unknown.tolist()!r:.80}, but the frozen estimator has only "
            f"{classes.tolist()!r:.80}."
        )
    return block


def _calibrate_folds(
    method: str,
    classes: np.ndarray,
    models: list[Any],
    schema: Dataset,
    folds: Folds,
    rows: LazyRows,
) -> Algorithm[list[list[Any]]]:
    algorithms = [
        partial(_calibrate_model, _create_calibration(method, model, classes), model, schema)
        for model in models
    ]
    return folds.run_on_test_sets(algorithms, rows)


def _calibrate_out_of_fold(
    method: str,
    classes: np.ndarray,
    models: list[Any],
    schema: Dataset,
    folds: Folds,
    rows: LazyRows,
) -> Algorithm[list[list[Any]]]:
    response_method = select_method(models[0], SCORE_METHODS)
    transform, _ = build_out_of_fold_transform(models, schema, folds, response_method)
    calibration = replace(_create_calibration(method, models[0], classes), model_classes=classes)
    return [(yield from calibration.fit_calibrators(transform.map_rows(rows)))]


def _build_transform(members: Sequence[Any], data: Dataset) -> ResponseTransform:
    """Return the mean probabilities of calibrated classifiers: ours, or scikit-learn's."""
    models = [as_pass_estimator(member.estimator) for member in members]
    responses = [_build_response(model, data) for model in models]
    steps = [
        (response.output, _create_calibration(each.method, model, each.classes), each.calibrators)
        for each, model, response in zip(members, models, responses, strict=True)
    ]
    output = Output(partial(_write_mean, steps), len(members[0].classes), np.dtype(np.float64))
    return ResponseTransform(responses, output)


def _write_mean(steps: list[tuple[Output, Calibration, Any]], block: Block, out: Array) -> None:
    device = block.device
    total = sum(
        calibration.compute_probabilities(calibrators, device.to_host(output.compute_block(block)))
        for output, calibration, calibrators in steps
    )
    out[...] = device.to_device(total / len(steps))


def _write_best_class(probabilities: Output, block: Block, out: Array) -> None:
    out[:, 0] = probabilities.compute_block(block).argmax(axis=1)
