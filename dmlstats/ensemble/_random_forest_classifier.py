"""The random forest for class labels."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import MultiOutputMixin
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import Tags

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.classifier import Classifier
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.classification.decision_scores import compute_log
from dmlstats._solvers.classification.multi_output import concat_classes, score_subset_accuracy
from dmlstats._solvers.forests.probabilities import (
    complete_probabilities,
    find_best_classes,
    list_class_ranges,
)
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import split_into_cache_sized_chunks
from dmlstats._validation import is_in_range
from dmlstats.devices.columns import Array
from dmlstats.devices.kernel_api.linalg import ScoreOutput
from dmlstats.ensemble._base import Writer
from dmlstats.ensemble._random_forest_base import RandomForestBase, RandomForestFit

_MAX_CHUNK_OUTPUTS = 2**20


class RandomForestClassifier(MultiOutputMixin, Classifier, RandomForestBase):
    """The mean class probabilities of trees, each grown on a sample of all rows and features.

    Features are divided into at most 255 bins. They may have missing and infinite values. If y has
    several columns, `predict_proba` returns a list, with one result for each.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees.
    criterion : "gini", "entropy" or "log_loss", default="gini"
        The impurity. The last two are the same.
    max_depth : int, optional
        By default a tree grows until its leaves are pure or too small to split.
    min_samples_split, min_samples_leaf : int or float, default=2, 1
        The fewest distinct rows in a node that is split, and in a leaf. A float is a fraction of
        all rows.
    min_weight_fraction_leaf : float, default=0
        The smallest share of a tree's weight in a leaf.
    max_features : "sqrt", "log2", int, float or None, default="sqrt"
        How many features each node draws. A float is a fraction of them, and None is all.
    max_leaf_nodes : int, optional
        A limit on a tree's leaves. The splits of the highest gain are made first.
    min_impurity_decrease : float, default=0
        The smallest decrease in a tree's mean impurity that a split must give.
    bootstrap : bool, default=True
        Whether each tree draws its rows with replacement, in proportion to their weights.
    oob_score : bool or callable, default=False
        Whether to score each row with the trees that did not draw it. A function gets
        `(y_true, y_predicted)`.
    n_jobs : int, optional
        The number of threads in this process. By default all are used.
    random_state : int or RandomState, optional
        One seed gives one forest, for any partitioning and any number of workers and threads.
    verbose : int, default=0
        If positive, show the progress bar.
    warm_start : bool, default=False
        Whether `fit` adds trees to those of the last fit, up to `n_estimators`.
    class_weight : dict, list of dicts, "balanced" or "balanced_subsample", optional
        A factor for the weights of each class. "balanced" gives the classes equal weights in all
        rows, and "balanced_subsample" in each tree's sample.
    ccp_alpha : float, default=0
        The cost of a leaf in cost-complexity pruning.
    max_samples : int or float, optional
        The number of draws for each tree, or its ratio to the total weight. By default it is the
        number of rows.
    monotonic_cst : array or dict of -1, 0 and 1, optional
        The direction in which the second of two classes' probability follows each feature.
    categorical_features : "from_dtype", or array of int, str or bool, optional
        The features that are split into two sets of categories. "from_dtype" selects a frame's
        categorical and text columns.

    Attributes
    ----------
    classes_ : ndarray, or a list with one for each target
    n_classes_ : int, or a list with one for each target
    oob_score_ : float
        With `oob_score`, the out-of-bag accuracy.
    oob_decision_function_ : ndarray of shape (n_samples, n_classes[, n_outputs])
        With `oob_score`, the out-of-bag probabilities, if they fit in memory.
    feature_importances_ : ndarray of shape (n_features,)
    expected_value_ : float or ndarray
        The base value of `shap_values`.
    estimators_ : sequence of scikit-learn's decision trees
    is_categorical_ : ndarray of bool, or None
    n_outputs_, n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all text.

    Examples
    --------
    >>> from dmlstats.ensemble import RandomForestClassifier
    >>> X, y = [[0], [1], [2], [10], [11], [12]] * 5, list("aaabbb") * 5
    >>> RandomForestClassifier(10, random_state=0).fit(X, y).predict([[1], [11]]).tolist()
    ['a', 'b']
    """

    _stored_fields = declare_fields("oob_decision_function_")
    _criteria = "gini", "entropy", "log_loss"
    _tree_class = DecisionTreeClassifier
    classes_: Any

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        oob_score: Any = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        warm_start: bool = False,
        class_weight: Any = None,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: Any = None,
        categorical_features: Any = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.criterion = criterion
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.bootstrap = bootstrap
        self.oob_score = oob_score
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
        self.warm_start = warm_start
        self.class_weight = class_weight
        self.ccp_alpha = ccp_alpha
        self.max_samples = max_samples
        self.monotonic_cst = monotonic_cst
        self.categorical_features = categorical_features

    @property
    def n_classes_(self) -> Any:
        """The number of classes, or a list with that of each target."""
        counts = [*map(len, self._get_classes())]
        return counts if len(counts) > 1 else counts[0]

    @with_resource_parameters
    def predict(self, X: Any) -> Any:
        """Predict each row's most probable class. For Dask input the result is lazy."""
        data = self._create_dataset(X)
        names = self._target_name if self.n_outputs_ > 1 else [self._target_name]
        return compute_output(data, self._build_predict_output(data), lambda: names)

    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each of `classes_`. For Dask input the result is lazy."""
        return self._predict_per_class(X, ScoreOutput.PROBABILITIES)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _check_parameters(self) -> None:
        super()._check_parameters()
        weights = self.class_weight
        if isinstance(weights, str | None):
            is_valid = weights in (None, "balanced", "balanced_subsample")
        else:
            mappings = weights if isinstance(weights, list) else [weights]
            is_valid = all(isinstance(m, dict) and is_in_range([0, *m.values()]) for m in mappings)
        requirement = (
            "None, 'balanced', 'balanced_subsample', or a dict of non-negative weights for each "
            "target"
        )
        self._require_parameter("class_weight", is_valid, requirement)

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[RandomForestFit]:
        return self._build_classifier_algorithm(data)

    def _build_classifier_algorithm(self, data: Dataset) -> AlgorithmFactory[RandomForestFit]:
        target_count = data.reader.keys[0].n_columns
        if isinstance(self.class_weight, dict | list):
            count = len(self.class_weight) if isinstance(self.class_weight, list) else 1
            requirement = f"a list of {target_count} dict(s), one for each column of y"
            self._require_parameter("class_weight", count == target_count, requirement)
        return self._build_forest_algorithm(data, target_count)

    def _set_fitted_attributes(self, data: Dataset, result: RandomForestFit) -> None:
        self._set_forest_attributes(result)
        classes = []
        for labels in result.fit.classes or ():
            self._set_classes(data, pd.Index(labels, tupleize_cols=False))
            classes.append(self.classes_)
        if len(classes) > 1:
            names = data.reader.keys[0].origin.names or range(len(classes))
            self.classes_, self._target_name = classes, list(names)
        if result.out_of_bag and (outputs := self._set_oob_score(result.out_of_bag)) is not None:
            counts = [*map(len, classes)]
            # A target with fewer classes than another has zeros in the remaining columns.
            padded = np.zeros((len(outputs), max(counts), len(counts)))
            for target, indices in enumerate(list_class_ranges(counts)):
                padded[:, : counts[target], target] = outputs[:, indices]
            self.oob_decision_function_ = padded if len(counts) > 1 else padded[..., 0]

    def _get_classes(self) -> list[np.ndarray]:
        return self.classes_ if isinstance(self.classes_, list) else [self.classes_]

    def _decode_rows(
        self, targets: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        classes = self._get_classes()
        labels, best = np.concatenate(classes), find_best_classes(outputs, [*map(len, classes)])
        return labels[targets.astype(np.intp)], labels[best]

    def _build_class_writer(self, convert: Any) -> Writer:
        """Return a function that writes `convert(probabilities)`, for all targets' classes."""
        counts = [*map(len, self._get_classes())]
        return self._build_writer(_write_classes, self._trees, counts, convert)

    def _build_score_writer(self) -> Writer:
        return self._build_class_writer(compute_log)

    def _build_predict_output(self, data: Dataset) -> Output:
        classes = self._get_classes()
        write = self._build_class_writer(
            partial(find_best_classes, class_counts=[*map(len, classes)])
        )
        labels = concat_classes(classes)
        return Output(write, len(classes), np.dtype(np.intp), len(classes) == 1, labels)

    def _build_per_class_output(
        self, data: Dataset, output: ScoreOutput, target: int = 0
    ) -> Output:
        indices = list_class_ranges([*map(len, self._get_classes())])[target]
        convert = partial(_select_classes, indices, output != ScoreOutput.PROBABILITIES)
        count = indices.stop - indices.start
        return Output(self._build_class_writer(convert), count, np.dtype(np.float64))

    @with_resource_parameters
    def _predict_per_class(self, X: Any, output: ScoreOutput) -> Any:
        data = self._create_dataset(X)
        results = [
            compute_output(data, self._build_per_class_output(data, output, target), labels.tolist)
            for target, labels in enumerate(self._get_classes())
        ]
        return results if len(results) > 1 else results[0]

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        if (column_count := data.reader.keys[0].n_columns) != self.n_outputs_:
            raise ValueError(
                f"y has {column_count} column(s), but the model has {self.n_outputs_} target(s)."
            )
        return partial(score_subset_accuracy, self._build_predict_output(data), self._get_classes())


def _write_classes(
    trees: Any, class_counts: list[int], convert: Any, block: Block, out: Array
) -> None:
    start = 0
    for chunk in split_into_cache_sized_chunks(block, trees.output_count, _MAX_CHUNK_OUTPUTS):
        outputs = block.device.allocate((chunk.X.n_rows, trees.output_count), np.float64, "F")
        block.device.sum_leaf_values(chunk.X, trees, outputs)
        probabilities = complete_probabilities(outputs, class_counts)
        out[start : (start := start + len(outputs))] = convert(probabilities)


def _select_classes(indices: slice, is_log: bool, probabilities: Array) -> Array:
    return compute_log(probabilities[:, indices]) if is_log else probabilities[:, indices]
