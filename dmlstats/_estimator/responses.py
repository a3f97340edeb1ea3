"""A fitted estimator's predictions, probabilities or decision scores, as a function of a block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.block_reader import needs_whole_table
from dmlstats._engine.operations.row_outputs import Output, Transforms, compute_output
from dmlstats._estimator.base import replace_features
from dmlstats._estimator.classifier import Classifier
from dmlstats._estimator.nested import Method, build_method_output
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats.devices.columns import Array
from dmlstats.devices.kernel_api.linalg import ScoreOutput

# The methods that give a classifier's scores, in the order of preference.
SCORE_METHODS = "predict_proba", "decision_function"


@dataclass(frozen=True)
class Response:
    """`output` includes the `transforms`, such as a pipeline's steps, that precede the model."""

    output: Output
    transforms: Transforms

    @classmethod
    def from_estimator(cls, fitted: Any, data: Dataset, method: Any) -> "Response":
        """Return the response to the blocks of `data`. `method` may be "predict_log_proba" too."""
        is_log = method == "predict_log_proba"
        final, final_data, output = build_method_output(
            fitted, data.get_schema(), "predict_proba" if is_log else method
        )
        if is_log and type(final).predict_log_proba is Classifier.predict_log_proba:
            output = final._build_per_class_output(final_data, ScoreOutput.LOG_PROBABILITIES)
        elif is_log:
            output = replace(output, write=_LogWriter(output.write))
        transforms = final_data.rows.transforms
        return cls(output.prepend_transforms(transforms), transforms)

    def as_transform(self) -> "ResponseTransform":
        return ResponseTransform([self], self.output)


@dataclass(frozen=True)
class _LogWriter:
    write: Callable[[Block, Array], None]

    @ignore_fp_errors
    def __call__(self, block: Block, out: Array) -> None:
        self.write(block, out)
        out[...] = np.log(out)


@dataclass(frozen=True)
class BlockLayout:
    """An identity transform with the attributes of the transforms inside `responses`.

    The engine sizes blocks by those attributes, and cannot see into an `Output`.
    """

    responses: Sequence[Response]

    @property
    def elements_per_row(self) -> int:
        sizes = (getattr(transform, "elements_per_row", 0) for transform in self._list_transforms())
        return max([self.responses[0].output.n_columns, *sizes])

    @property
    def needs_whole_table(self) -> bool:
        return needs_whole_table(self._list_transforms())

    def _list_transforms(self) -> list[Any]:
        return [transform for response in self.responses for transform in response.transforms]

    def adapt_blocks(self, data: Dataset) -> Dataset:
        """Return `data` with blocks that suit the responses, for a call of `compute_output`."""
        if data.source_reader is not None:
            return replace(data, source_reader=data.source_reader.adapt_to_transforms([self]))
        return replace(data, reader=data.reader.adapt_to_transforms([self]))

    def __call__(self, block: Block) -> Block:
        return block


@dataclass(frozen=True)
class ResponseTransform(BlockLayout):
    """Replaces a block's features by `output`, which evaluates `responses`."""

    output: Output

    def map_rows(self, rows: LazyRows) -> LazyRows:
        output = self.output
        return rows.map(self, n_features=output.n_columns, dtype=output.dtype, sparse=False)

    def compute_rows(self, data: Dataset, names: Sequence[Any]) -> Any:
        """Return `output` for every row. `names` are the columns of a frame."""
        return compute_output(self.adapt_blocks(data), self.output, lambda: names)

    def __call__(self, block: Block) -> Block:
        return replace_features(self.output, block)


def select_method(estimator: Any, methods: Sequence[str]) -> Method:
    """Return the first of `methods` that the estimator has."""
    for method in methods:
        if hasattr(estimator, method):
            return method  # type: ignore[return-value]
    raise AttributeError(
        f"{type(estimator).__name__} has none of the following attributes: {', '.join(methods)}."
    )


def get_positive_index(classes: np.ndarray, pos_label: Any) -> int:
    """Return the index of `pos_label` among two classes. None stands for the second."""
    if pos_label is not None and pos_label not in classes.tolist():
        raise ValueError(
            f"pos_label={pos_label!r} is not a valid label. It should be one of {classes.tolist()}."
        )
    return 1 if pos_label is None else classes.tolist().index(pos_label)


def has_multiple_outputs(fitted: Any) -> bool:
    """Return whether a classifier was fitted to several label columns."""
    classes = getattr(fitted, "classes_", None)
    return isinstance(classes, list) and all(isinstance(item, np.ndarray) for item in classes)
