"""What the classifier and the regressor of random forests share."""

__lazy_modules__ = ["dmlstats.devices.cpu.forests.draws"]

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import is_sparse
from dmlstats._engine.operations.row_outputs import SparseOutput, TransformChain, compute_output
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.forests.forest import Forest
from dmlstats._solvers.forests.out_of_bag import OutOfBag, evaluate_out_of_bag
from dmlstats._solvers.forests.parameters import ForestParameters, count_max_features
from dmlstats._solvers.forests.random_forest import ForestFit, fit_random_forest
from dmlstats._solvers.forests.size_checks import check_tree_count
from dmlstats._summaries.core.block import Block
from dmlstats._validation import check_nonnegative, check_options, is_integer
from dmlstats._warnings import warn
from dmlstats.devices.cpu.forests.draws import draw_bootstrap_counts
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.tree_ensemble import LEAF, TreeEnsemble
from dmlstats.ensemble._categorical_features import CategoricalTreeModel
from dmlstats.ensemble._constraints import parse_monotonic_signs
from dmlstats.ensemble._forest_base import NO_NEW_TREES, ForestModel, LazySequence
from dmlstats.ensemble._tree_export import export_tree

_TREE_PARAMETERS = (
    "criterion", "max_depth", "min_samples_split", "min_samples_leaf", "min_weight_fraction_leaf",
    "max_features", "max_leaf_nodes", "min_impurity_decrease", "ccp_alpha", "monotonic_cst",
    "categorical_features",
)  # fmt: skip
_MIN_DRAW_COUNT = 10
# Binning densifies a sample of up to this many sparse rows, in a few copies.
_DENSE_SAMPLE_ROWS, _DENSE_SAMPLE_ELEMENT_BYTES = 20_000, 32


@dataclass(frozen=True)
class RandomForestFit:
    """`forest` and `seeds` include the trees that a warm start kept."""

    fit: ForestFit
    forest: Forest
    seeds: np.ndarray
    out_of_bag: OutOfBag | None


class RandomForestBase(ForestModel, CategoricalTreeModel):
    _stored_fields = declare_fields(
        "n_outputs_", "oob_score_", row_count="_row_count", draw_count="_draw_count"
    )
    _criteria: ClassVar[tuple[str, ...]]
    _tree_class: ClassVar[type]
    # The bytes that a rank may use for gathered rows, or None for a share of its spare memory.
    _memory_budget: int | None = None
    criterion: str
    max_features: Any
    bootstrap: bool
    max_samples: Any
    oob_score: Any
    monotonic_cst: Any

    @property
    def estimator(self) -> Any:
        """A scikit-learn tree of this forest's kind, with its default parameters."""
        return self._tree_class()

    @property
    def estimator_(self) -> Any:
        """An unfitted scikit-learn tree with the parameters of this forest's trees."""
        check_is_fitted(self)
        parameters = {name: getattr(self, name) for name in _TREE_PARAMETERS}
        return self.estimator.set_params(**parameters)

    @property
    def estimators_samples_(self) -> Sequence[np.ndarray]:
        """The row numbers of each tree's sample. It is absent after a weighted bootstrap."""
        check_is_fitted(self)
        if self._draw_count is None:
            raise AttributeError("estimators_samples_ depends on weights, which are not stored.")
        draw = partial(_draw_sample, self._seeds, self._row_count, self._draw_count)
        return LazySequence(draw, len(self))

    @property
    def feature_importances_(self) -> np.ndarray:
        """The mean over the trees of each feature's share of the decrease in impurity."""
        check_is_fitted(self)
        trees = (self._trees.slice_trees(index, index + 1) for index in range(len(self)))
        gains = (tree.sum_gains(self.n_features_in_) for tree in trees)
        shares: Any = sum(tree_gains / (tree_gains.sum() or 1) for tree_gains in gains)
        return shares / (shares.sum() or 1)

    @with_resource_parameters
    def decision_path(self, X: Any) -> tuple[Any, np.ndarray]:
        """Return a sparse indicator of the nodes that each row passes, and each tree's first node.

        For Dask input the indicator is a lazy array.
        """
        data, trees = self._create_dataset(X), self._trees
        make = TransformChain(self._get_feature_transforms(), partial(_mark_paths, trees))
        output = SparseOutput(make, trees.node_count, np.dtype(np.float32), sp.csr_array)
        return compute_output(data, output, list), trees.tree_starts.copy()

    def _run_fit(self, build_algorithm: Any, X: Any, y: Any, *arguments: Any) -> Self:
        self._check_parameters()
        if is_sparse(y):
            raise ValueError(
                "A sparse multilabel-indicator for y is not supported. Pass y.toarray()."
            )
        is_warm = self.warm_start and hasattr(self, "_trees") and self.is_categorical_ is None
        needs_score = self.oob_score and not hasattr(self, "oob_score_")
        if is_warm and len(self) == self.n_estimators and not needs_score:
            warn(NO_NEW_TREES)
            return self
        return super()._run_fit(build_algorithm, X, y, *arguments)

    def _create_dataset(self, X: Any, offset: Any = None) -> Dataset:
        data = super()._create_dataset(X, offset)
        _check_dense_categories(data, len(self._encoder.features) > 0)
        return data

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_options(self, criterion=self._criteria)
        for name, minimum in ("max_depth", 1), ("max_leaf_nodes", 2):
            is_valid = getattr(self, name) is None or is_integer(getattr(self, name), minimum)
            self._require_parameter(name, is_valid, f"None or an integer of at least {minimum}")
        self._require_count_or_fraction("min_samples_split", 2, 1)
        self._require_count_or_fraction("min_samples_leaf", 1, 1)
        self._require_count_or_fraction("max_features", 1, 1, ("sqrt", "log2", None))
        self._require_count_or_fraction("max_samples", 1, np.inf, (None,))
        check_nonnegative(self, "min_impurity_decrease", "ccp_alpha")
        check_nonnegative(self, "min_weight_fraction_leaf", max_value=0.5)
        is_valid = isinstance(self.oob_score, bool | np.bool_) or callable(self.oob_score)
        self._require_parameter("oob_score", is_valid, "True, False or a function")
        if self.oob_score and not self.bootstrap:
            raise ValueError("Out of bag estimation only available if bootstrap=True.")
        if self.max_samples is not None and not self.bootstrap:
            raise ValueError(
                f"max_samples={self.max_samples} cannot be set if bootstrap=False. Set "
                "bootstrap=True, or max_samples=None."
            )

    def _build_forest_algorithm(
        self, data: Dataset, target_count: int
    ) -> AlgorithmFactory[RandomForestFit]:
        categorical_features = self._find_categorical_features(data)
        self._check_combinations(data, len(categorical_features) > 0, target_count)
        signs = parse_monotonic_signs(self, data.reader.X, categorical_features)
        check_tree_count(self.n_estimators, self)
        previous, seeds = self._plan_trees(data)
        if previous and (len(categorical_features) or len(self._encoder.features)):
            raise ValueError(
                "warm_start is not supported with categorical features, whose codes could change. "
                "Set warm_start=False."
            )
        if previous and target_count != self.n_outputs_:
            raise ValueError(
                f"With warm_start=True, y must have the {self.n_outputs_} column(s) of the earlier "
                f"fit, but it has {target_count}."
            )
        values = {field.name: getattr(self, field.name, None) for field in fields(ForestParameters)}
        values |= {"monotonic_signs": signs, "categorical_features": categorical_features}
        is_numeric = (signs != 0) | bool(previous) | (self.criterion == "absolute_error")
        values |= {"object_features": self._find_object_features(data, is_numeric)}
        values |= {"seeds": seeds[len(self) if previous else 0 :]}
        parameters = ForestParameters(**values | {"memory_budget": self._memory_budget})  # type: ignore[arg-type]
        classes = self._get_classes() if previous else None
        is_classifier = self._target_type == "labels"
        # The function itself need not be picklable.
        oob_mode = "rows" if callable(self.oob_score) else "score" if self.oob_score else None
        return partial(_fit, parameters, is_classifier, oob_mode, previous, classes, seeds)

    def _check_combinations(self, data: Dataset, has_categories: bool, target_count: int) -> None:
        if self.monotonic_cst is not None and target_count > 1:
            raise ValueError(
                "Monotonicity constraints are not supported with multiple outputs, and y has "
                f"{target_count} columns. Set monotonic_cst=None."
            )
        if self.criterion == "absolute_error" and has_categories:
            raise ValueError(
                "Categorical features are not supported with criterion='absolute_error'. Use "
                "criterion='squared_error'."
            )
        _check_dense_categories(data, has_categories)
        if not data.rows.sparse:
            return
        sample_size = min(data.rows.n_rows or _DENSE_SAMPLE_ROWS, _DENSE_SAMPLE_ROWS)
        check_memory_limit(
            _DENSE_SAMPLE_ELEMENT_BYTES * sample_size * data.rows.n_features,
            f"Binning {data.rows.n_features:,} sparse features, which makes them dense,",
            "Select or project the features first.",
        )

    def _get_classes(self) -> list[np.ndarray] | None:
        """Return each target's classes, or None for a regressor."""
        return None

    def _get_class_counts(self) -> list[int] | None:
        return None if (classes := self._get_classes()) is None else [*map(len, classes)]

    def _set_forest_attributes(self, result: RandomForestFit) -> None:
        fit, sampler = result.fit, result.fit.sampler
        self._set_forest(result.forest, result.seeds)
        self._encoder, self._row_count = fit.binning.encoder, fit.row_count
        self.n_outputs_ = len(fit.classes or result.forest.trees.baseline)
        is_fraction = not isinstance(self.max_samples, Integral | None)
        if is_fraction and (sampler.draw_count or 0) < min(_MIN_DRAW_COUNT, fit.row_count // 2):
            warn(
                f"max_samples={self.max_samples} times the total weight gives each tree only "
                f"{sampler.draw_count} draw(s). Rescale the weights, or pass an integer."
            )
        is_weighted = sampler.draw_count and sampler.total != fit.row_count
        self._draw_count = None if is_weighted else sampler.draw_count or 0

    def _set_oob_score(self, out_of_bag: OutOfBag) -> np.ndarray | None:
        """Set `oob_score_`, and return the rows' outputs if they fit in memory."""
        if uncovered_count := self._row_count - out_of_bag.covered_count:
            warn(
                f"Some inputs do not have OOB scores: every tree sampled {uncovered_count:,} of "
                "the rows, which oob_score_ leaves out. Raise n_estimators."
            )
        self.oob_score_ = out_of_bag.score
        if out_of_bag.rows is None:
            return None
        outputs, targets, is_covered = out_of_bag.rows.concatenate()
        if callable(self.oob_score):
            true, predicted = self._decode_rows(targets[is_covered], outputs[is_covered])
            if self.n_outputs_ == 1:
                true, predicted = true[:, 0], predicted[:, 0]
            self.oob_score_ = self.oob_score(true, predicted)
        return outputs

    def _decode_rows(
        self, targets: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the true and the predicted targets as a user's score function takes them."""
        return targets, outputs

    def _export_tree(self, estimator: Any, index: int) -> None:
        category_counts = np.full(self.n_features_in_, -1, np.intp)
        category_counts[self._encoder.features] = [*map(len, self._encoder.categories)]
        class_counts = self._get_class_counts()
        estimator.tree_ = export_tree(
            self._get_forest().get_tree(index), category_counts, class_counts
        )
        estimator.n_features_in_, estimator.n_outputs_ = self.n_features_in_, self.n_outputs_
        estimator.max_features_ = count_max_features(self.max_features, self.n_features_in_)
        estimator.is_categorical_ = self.is_categorical_
        if class_counts:  # As in scikit-learn's forests, the trees predict the classes' indices.
            classes = [np.arange(count, dtype=np.float64) for count in class_counts]
            estimator.classes_ = classes if len(classes) > 1 else classes[0]
            estimator.n_classes_ = np.array(class_counts) if len(classes) > 1 else class_counts[0]


def _check_dense_categories(data: Dataset, has_categories: bool) -> None:
    if has_categories and data.rows.sparse:
        raise NotImplementedError(
            "Categorical features not supported with sparse inputs. Pass X.toarray()."
        )


def _fit(
    parameters: ForestParameters,
    is_classifier: bool,
    oob_mode: str | None,
    previous: Forest | None,
    previous_classes: list[np.ndarray] | None,
    seeds: np.ndarray,
    rows: LazyRows,
) -> Algorithm[RandomForestFit]:
    fit = yield from fit_random_forest(parameters, is_classifier, previous_classes, rows)
    parts = [part for part in (previous, fit.forest) if part]
    forest, fit = (
        Forest.concatenate(parts) if len(parts) > 1 else parts[0],
        replace(fit, forest=None),
    )
    del parts
    out_of_bag = None
    if oob_mode:
        needs_rows = oob_mode == "rows"
        out_of_bag = yield from evaluate_out_of_bag(fit, forest.trees, seeds, needs_rows, rows)
    return RandomForestFit(fit, forest, seeds, out_of_bag)


def _draw_sample(seeds: np.ndarray, row_count: int, draw_count: int, index: int) -> np.ndarray:
    """Return a tree's row numbers. A `draw_count` of 0 stands for all rows."""
    rows, seed = (
        np.arange(row_count, dtype=np.int32 if row_count < 2**31 else int),
        int(seeds[index]),
    )
    if not draw_count:
        return rows
    counts = draw_bootstrap_counts(seed, draw_count, row_count, 0, row_count, np.empty(0))
    return rows.repeat(counts.astype(np.intp))


def _find_parents(trees: TreeEnsemble) -> np.ndarray:
    """Return each node's parent in the whole ensemble, and -1 for a root."""
    splits, parents = np.flatnonzero(trees.features != LEAF), np.full(trees.node_count, -1)
    roots = trees.tree_starts[trees.tree_starts.searchsorted(splits, "right") - 1]
    left_children = roots + trees.left_children[splits]
    parents[left_children] = parents[left_children + 1] = splits
    return parents


def _mark_paths(trees: TreeEnsemble, block: Block) -> SparsePanel:
    leaves = np.empty((block.X.n_rows, trees.tree_count), np.int64)
    block.device.find_leaves(block.X, trees, leaves)
    nodes, parents = (leaves + trees.tree_starts[:-1]).ravel(), trees.get_cached(_find_parents)
    levels = [np.stack([np.arange(len(leaves)).repeat(trees.tree_count), nodes])]
    while levels[-1].size:
        level = np.stack([levels[-1][0], parents[levels[-1][1]]])
        levels.append(level[:, level[1] >= 0])
    rows, nodes = np.hstack(levels)
    shape = len(leaves), trees.node_count
    return SparsePanel.from_scipy(
        sp.csr_array((np.ones(len(rows), np.float32), (rows, nodes)), shape)
    )
