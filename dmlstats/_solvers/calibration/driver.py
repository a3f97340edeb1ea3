"""The calibrators of one classifier: their fit to its responses, and their probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._solvers.calibration.isotonic import IsotonicCalibrator, fit_isotonic
from dmlstats._solvers.calibration.scaling import (
    SigmoidCalibrator,
    TemperatureCalibrator,
    fit_sigmoid,
    fit_temperature,
)
from dmlstats._solvers.classification.labels import check_block_labels, get_label_indices
from dmlstats._summaries.core.block import Block
from dmlstats.devices.columns import Columns

CALIBRATORS = {
    "sigmoid": SigmoidCalibrator,
    "isotonic": IsotonicCalibrator,
    "temperature": TemperatureCalibrator,
}


@dataclass(frozen=True)
class Calibration:
    """How the responses of a model with `model_classes`, some or all of `classes`, are calibrated.

    They are probabilities, or else decision scores. Of two classes, the second has a calibrator.
    Of more, each has one against the rest. One temperature serves all classes.
    """

    method: str
    are_probabilities: bool
    model_classes: np.ndarray
    classes: np.ndarray

    def fit_calibrators(self, rows: LazyRows) -> Algorithm[list[Any]]:
        """Fit to rows whose features are the responses, and whose key is the true class."""
        rows = rows.map(self._prepare_block, n_targets=1, dtype=np.dtype(np.float64))
        if self.method == "temperature":
            return [(yield from fit_temperature(rows.cache()))]
        indices = [1] if len(self.classes) == 2 else range(len(self.model_classes))
        problems = [rows.map(partial(_select_class, index), n_features=1) for index in indices]
        if self.method == "isotonic":
            return (yield from run_in_shared_passes(map(fit_isotonic, problems)))
        return (yield from run_in_shared_passes(fit_sigmoid(each.cache()) for each in problems))

    def compute_probabilities(self, calibrators: Sequence[Any], response: np.ndarray) -> np.ndarray:
        """Return a column for each of `classes`. Those that the model lacks get 0."""
        scores, class_count = self._convert_response(response), len(self.classes)
        if self.method == "temperature":
            logits = np.hstack([-scores / 2, scores / 2]) if class_count == 2 else scores
            calibrated = calibrators[0].predict(logits)
        else:
            pairs = zip(calibrators, scores.T, strict=True)
            calibrated = np.array([calibrator.predict(column) for calibrator, column in pairs]).T
            if class_count == 2:
                return np.hstack([1 - calibrated, calibrated])
        result = np.zeros((len(scores), class_count))
        result[:, get_label_indices(self.classes, self.model_classes)] = calibrated
        result[~result.any(axis=1)] = 1
        return result / result.sum(axis=1, keepdims=True)

    def _convert_response(self, response: np.ndarray) -> np.ndarray:
        """Return the calibrators' input: a column for each class, or one for two classes."""
        is_binary, epsilon = len(self.classes) == 2, np.finfo(response.dtype).eps
        scores = (response[:, -1:] if is_binary else response).astype(np.float64, copy=False)
        if not self.are_probabilities:
            if scores.shape[1] == 1 and not is_binary:
                return np.hstack([-scores, scores])
            # A temperature applies to the logits (−score, score).
            return 2 * scores if is_binary and self.method == "temperature" else scores
        if self.method == "isotonic":
            return scores
        scores = scores.clip(epsilon, 1 - epsilon)
        if is_binary or self.method == "sigmoid":
            scores /= 1 - scores
        return np.log(scores, out=scores)

    def _prepare_block(self, block: Block) -> Block:
        """Return the calibrators' input on the host, with indices into `model_classes` as y."""
        block = move_to_host(check_block_labels(block))
        key = block.keys[0]
        indices = get_label_indices(self.model_classes, key.values)
        if self.method == "temperature" and (indices < 0).any():
            raise ValueError(
                f"The test rows have the classes {key.values[indices < 0].tolist()!r:.80}, which "
                "their training rows lack. Use stratified folds."
            )
        X = Columns((self._convert_response(block.X.panels[0]),))
        y = Columns((indices.astype(np.int16).take(key.codes).reshape(-1, 1),))
        return replace(block, X=X, y=y, keys=(), dtype=np.dtype(np.float64))


def _select_class(index: int, block: Block) -> Block:
    """Return the scores of one class, with whether each row has that class as y."""
    scores = block.X.panels[0]
    X = Columns((scores if scores.shape[1] == 1 else scores[:, index : index + 1].copy(),))
    return replace(block, X=X, y=Columns((block.targets.panels[0] == index,)))
