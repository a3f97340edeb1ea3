"""What the two gradient boosting estimators share: their parameters, fit and staged results."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.metrics import check_scoring, get_scorer_names
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import write_columns
from dmlstats._engine.inputs.column_roles import FeatureSchema
from dmlstats._engine.inputs.table_types import is_dask
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._estimator.base import create_training_dataset
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.trees.boosting import BoostedModel, BoostingPlan
from dmlstats._solvers.trees.early_stopping import EarlyStopping, collect_validation_blocks
from dmlstats._solvers.trees.grower import FeatureRules, TreeSettings
from dmlstats._summaries.core.block import Block
from dmlstats._validation import (
    check_flags,
    check_nonnegative,
    check_positive_integers,
    check_seed,
    is_in_range,
    is_integer,
)
from dmlstats.devices.columns import Array
from dmlstats.devices.kernel_api.trees import MISSING_BIN, Loss
from dmlstats.devices.tree_ensemble import TreeEnsemble
from dmlstats.ensemble._base import Writer
from dmlstats.ensemble._categorical_features import CategoricalTreeModel
from dmlstats.ensemble._constraints import parse_interaction_groups, parse_monotonic_signs

LOG_LINK_LOSSES = Loss.POISSON, Loss.GAMMA


class BoostingBase(CategoricalTreeModel):
    """A subclass provides the loss, and converts raw scores to its results."""

    _stored_fields = declare_fields(
        "do_early_stopping_",
        "train_score_",
        "validation_score_",
        loss_name="_loss_name",
        seed="_seed",
    )
    # Whether X holds raw scores instead of features. See `_create_score_model`.
    _takes_scores = False
    loss: Any
    learning_rate: float
    max_iter: int
    max_leaf_nodes: int | None
    max_depth: int | None
    min_samples_leaf: int
    l2_regularization: float
    max_features: float
    max_bins: int
    subsample: float
    warm_start: bool
    early_stopping: Any
    scoring: Any
    validation_fraction: float | None
    n_iter_no_change: int
    tol: float
    random_state: Any

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Fit the model. If that fails, the model is unchanged.

        Parameters
        ----------
        X : array, DataFrame or Dask collection of shape (n_samples, n_features)
        y : array, Series, Dask collection or column name
            The target, paired with X by position. A column that it names is not a feature.
        sample_weight : array, Series, Dask collection, column name or number, optional
            Each row's weight in the loss. A row with weight 0 is ignored.
        X_val, y_val, sample_weight_val : optional
            The rows for early stopping, in the same forms, instead of `validation_fraction`. They
            are copied to every worker, so they must fit in the memory of one.
        """
        build = partial(self._build_validated_fit, X_val, y_val, sample_weight_val)
        return self._run_fit(build, X, y, sample_weight)

    def get_metadata_routing(self) -> Any:
        """Return the routing, in which `fit` requests the validation rows automatically."""
        routing = super().get_metadata_routing()
        routing.fit.add_auto_request("X_val", "y_val", "sample_weight_val")
        return routing

    @property
    def n_trees_per_iteration_(self) -> int:
        """The number of classes if there are more than two, and otherwise 1."""
        check_is_fitted(self)
        return self._trees.output_count

    @property
    def n_iter_(self) -> int:
        """The number of iterations, which early stopping may have left below `max_iter`."""
        check_is_fitted(self)
        return self._trees.tree_count // self._trees.output_count

    @abstractmethod
    def _get_loss(self) -> tuple[Loss, float]:
        """Return the loss and its quantile, or raise if their parameters are invalid."""

    @abstractmethod
    def _set_score_attributes(self, classes: pd.Index | None) -> None:
        """Set the fitted attributes that the subclass needs to convert raw scores."""

    @abstractmethod
    def _check_target_shape(self, data: Dataset) -> None:
        """Raise unless y is a single column."""

    def _check_parameters(self) -> None:
        self._get_loss()
        check_positive_integers(self, "max_iter", "min_samples_leaf", "n_iter_no_change")
        check_nonnegative(self, "l2_regularization", "tol")
        check_flags(self, "warm_start")
        check_seed(self)
        require = self._require_parameter
        rate, size, scoring = self.learning_rate, self.validation_fraction, self.scoring
        require("learning_rate", is_in_range(rate, max_ndim=0) and rate > 0, "a positive number")
        for name, minimum in ("max_leaf_nodes", 2), ("max_depth", 1):
            is_valid = getattr(self, name) is None or is_integer(getattr(self, name), minimum)
            require(name, is_valid, f"None or an integer of at least {minimum}")
        for name in "max_features", "subsample":
            value = getattr(self, name)
            is_float = isinstance(value, Real) and not isinstance(value, Integral)
            is_valid = (is_float or name == "subsample") and is_in_range(
                value, max_value=1, max_ndim=0
            )
            require(name, is_valid and value > 0, "a float in (0, 1]")
        is_valid = is_integer(self.max_bins, 2) and self.max_bins <= MISSING_BIN
        require("max_bins", is_valid, f"an integer in [2, {MISSING_BIN}]")
        is_valid = (
            size is None or is_integer(size) or (is_in_range(size, max_ndim=0) and 0 < size < 1)
        )
        require("validation_fraction", is_valid, "None, a row count or a fraction in (0, 1)")
        is_flag = isinstance(self.early_stopping, bool | np.bool_)
        is_auto = isinstance(self.early_stopping, str) and self.early_stopping == "auto"
        require("early_stopping", is_flag or is_auto, "'auto', True or False")
        is_named = isinstance(scoring, str) and (scoring == "loss" or scoring in get_scorer_names())
        is_valid = is_named or scoring is None or callable(scoring)
        require("scoring", is_valid, "'loss', None, the name of a scorer or a callable")

    def _build_validated_fit(self, X: Any, y: Any, weights: Any, data: Dataset) -> BoostingPlan:
        """Return the fit algorithm, with the validation rows X, if there are any."""
        if X is None and y is None and weights is None:
            return self._build_plan(data)
        if X is None or y is None:
            missing, provided = ("X_val", "y_val") if X is None else ("y_val", "X_val")
            provided = "sample_weight_val" if X is y else provided
            raise ValueError(f"{provided} is provided, but {missing} was not provided.")
        if not self.early_stopping:
            raise ValueError(
                "X_val and y_val are passed to fit while at the same time early_stopping is False, "
                "so they would be unused. Set early_stopping to 'auto' or True."
            )
        plan, features = self._build_plan(data), data.reader.X
        names = features.origin.names and list(features.origin.names)
        schema = FeatureSchema(type(self).__name__, features.n_columns, names or None)
        validation_data = create_training_dataset([self], X, y, weights, schema)
        self._check_target_shape(validation_data)
        return replace(plan, validation_blocks=validation_data.run(collect_validation_blocks))

    def _build_plan(self, data: Dataset) -> BoostingPlan:
        self._check_target_shape(data)
        features, previous = data.reader.X, self._get_previous_model(data)
        categorical_features = self._find_categorical_features(data)
        feature_rules = FeatureRules(
            parse_monotonic_signs(self, features, categorical_features),
            *parse_interaction_groups(self, features.n_columns),
            float(self.max_features),
        )
        tree = TreeSettings(
            self.max_leaf_nodes and int(self.max_leaf_nodes),
            self.max_depth and int(self.max_depth),
            int(self.min_samples_leaf),
            float(self.l2_regularization),
            feature_rules,
        )
        size, (loss, quantile) = self.validation_fraction, self._get_loss()
        seed = (
            previous.seed
            if previous
            else int(check_random_state(self.random_state).randint(2**32, dtype=np.int64))
        )
        return BoostingPlan(
            loss=loss,
            quantile=quantile,
            learning_rate=float(self.learning_rate),
            iteration_count=int(self.max_iter),
            subsample=float(self.subsample),
            max_bins=int(self.max_bins),
            categorical_features=categorical_features,
            object_features=self._find_object_features(data, feature_rules.monotonic_signs != 0),
            tree=tree,
            class_weight=getattr(self, "class_weight", None),
            stops_early=None if isinstance(self.early_stopping, str) else bool(self.early_stopping),
            create_stopping=partial(
                _create_stopping, type(self), self.scoring, int(self.n_iter_no_change), self.tol
            ),
            validation_size=size and (int(size) if is_integer(size) else float(size)),
            validation_blocks=(),
            seed=seed,
            previous=previous,
        )

    def _get_previous_model(self, data: Dataset) -> BoostedModel | None:
        """Return the model that a warm start extends."""
        if not (self.warm_start and hasattr(self, "_trees")):
            return None
        if self.max_iter < self.n_iter_:
            raise ValueError(
                f"max_iter={self.max_iter} must be larger than or equal to n_iter_={self.n_iter_} "
                "when warm_start==True."
            )
        features, loss = data.reader.X, Loss[self._loss_name]
        names = features.origin.names and list(features.origin.names)
        if features.n_columns != self.n_features_in_ or (
            names and self._column_names and names != self._column_names
        ):
            raise ValueError(
                f"With warm_start=True, X must have the features of the previous fit, "
                f"{self._column_names or self.n_features_in_!r:.200}, but it has "
                f"{names or features.n_columns!r:.200}."
            )
        if (loss in LOG_LINK_LOSSES) != (self._get_loss()[0] in LOG_LINK_LOSSES):
            raise ValueError(
                f"With warm_start=True, loss={self.loss!r} cannot extend a model of "
                f"loss={loss.name.lower()!r}, whose scores have another scale."
            )
        classes = pd.Index(self.classes_) if hasattr(self, "classes_") else None
        return BoostedModel(
            self._trees, self._encoder, classes, loss, self._seed, self.do_early_stopping_,
            self.train_score_.tolist(), self.validation_score_.tolist(),
        )  # fmt: skip

    def _set_fitted_attributes(self, data: Dataset, result: BoostedModel) -> None:
        self._trees, self._encoder = result.trees, result.encoder
        self._loss_name, self._seed = result.loss.name, result.seed
        self.do_early_stopping_ = result.stops_early
        self.train_score_ = np.array(result.training_scores)
        self.validation_score_ = np.array(result.validation_scores)

    def _build_raw_writer(self, trees: TreeEnsemble | None = None) -> Writer:
        return _copy_features if self._takes_scores else super()._build_raw_writer(trees)

    @classmethod
    def _create_score_model(cls, classes: pd.Index | None, loss: Loss) -> Self:
        """Return a model whose methods take raw scores as X, and only convert them."""
        model = cls()
        model._takes_scores, model._loss_name, model._column_names = True, loss.name, None
        model.n_features_in_ = len(classes) if classes is not None and len(classes) > 2 else 1
        model._set_score_attributes(classes)
        return model

    def _iterate_stages(self, method_name: str, X: Any) -> Iterator[Any]:
        """Yield the result of a method after each iteration."""
        data, step, trees = self._create_dataset(X), self.n_trees_per_iteration_, self._trees
        model = object.__new__(type(self))
        model.__dict__.update(vars(self))
        stops = range(step, trees.tree_count + 1, step)
        # Each lazy result must be computable by itself.
        if data.tables.query is not None or is_dask(data.tables[0]):
            for stop in stops:
                model._trees = trees.slice_trees(0, stop)
                yield getattr(model, method_name)(data)
            return
        model.__dict__.pop("feature_names_in_", None)
        model._takes_scores, model._column_names, model.n_features_in_ = True, None, step
        scores: Any = 0
        for stop in stops:
            stage = trees.slice_trees(stop - step, stop)
            stage = replace(stage, baseline=np.zeros(step)) if stop > step else stage
            output = Output(self._build_raw_writer(stage), step, np.dtype(np.float64))
            scores = scores + compute_output(data, output, partial(list, range(step)))
            yield getattr(model, method_name)(scores)


def _copy_features(block: Block, out: Array) -> None:
    write_columns(block.X, out)


def _create_stopping(
    model_type: type[BoostingBase],
    scoring: Any,
    iteration_count: int,
    tolerance: float,
    classes: pd.Index | None,
    loss: Loss,
) -> EarlyStopping:
    if isinstance(scoring, str) and scoring == "loss":
        return EarlyStopping(iteration_count, tolerance, None)
    model = model_type._create_score_model(classes, loss)
    return EarlyStopping(
        iteration_count, tolerance, partial(_call_scorer, check_scoring(model, scoring), model)
    )


def _call_scorer(
    scorer: Callable[..., float],
    model: Any,
    scores: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray | None,
) -> float:
    y = model.classes_[targets.astype(np.intp)] if hasattr(model, "classes_") else targets
    return scorer(model, scores, y, **({} if weights is None else {"sample_weight": weights}))
