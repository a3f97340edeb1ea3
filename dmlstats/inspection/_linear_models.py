"""A linear model as a function of one feature and of the sum of its other terms.

Scoring a permutation then reads two columns instead of all the features.
"""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor

from dmlstats._engine.core.algorithm import LazyRows
from dmlstats._engine.inputs.column_ops import take_columns
from dmlstats._solvers.direct.affine import Affine
from dmlstats._summaries.core.block import Block
from dmlstats.devices.columns import Columns


def is_reducible(model: Any, rows: LazyRows) -> bool:
    """Return whether a model's features enter only one affine map, with far fewer outputs."""
    is_linear = hasattr(model, "_build_affine_map") and not model._accepts_raw_columns
    if not is_linear or rows.sparse or not (is_classifier(model) or is_regressor(model)):
        return False
    return 2 * len(model._build_affine_map().bias) < rows.n_features


def reduce_to_each_feature(model: Any, rows: LazyRows) -> list[tuple[Any, LazyRows]]:
    """Return, for each feature, an equivalent model and rows whose last column is that feature."""
    affine, results = model._build_affine_map(), []
    rows, score_count = rows.map(partial(_append_scores, affine)), len(affine.bias)
    identity, zeros = np.eye(score_count), np.zeros(score_count)
    for index, (center, slopes) in enumerate(zip(affine.center, affine.matrix, strict=True)):
        subtract_term, add_term = (
            Affine(np.append(zeros, center), np.vstack([identity, sign * slopes]), zeros)
            for sign in (-1, 1)
        )
        reduced = copy.copy(model)
        reduced._build_affine_map = partial(replace, add_term)
        transform = partial(_separate_feature, subtract_term, index)
        results.append((reduced, rows.map(transform, n_features=score_count + 1)))
    return results


def _append_scores(affine: Affine, block: Block) -> Block:
    return replace(block, X=block.X.hstack(Columns((affine.evaluate(block),))))


def _separate_feature(subtract_term: Affine, index: int, block: Block) -> Block:
    feature = take_columns(block.X, [index])
    rest = subtract_term.evaluate(replace(block, X=Columns(block.X.panels[-1:]).hstack(feature)))
    return replace(block, X=Columns((rest,)).hstack(feature))
