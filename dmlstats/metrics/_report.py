"""The table of each label's precision, recall and F-score."""

from dataclasses import replace
from typing import Any

import numpy as np

from dmlstats._validation import check_flag, check_integer
from dmlstats._warnings import warn
from dmlstats.metrics._agreement import Agreement, create_label_input, evaluate_agreement
from dmlstats.metrics._label_scores import SCORE_NAMES, ScoreOptions

_HEADERS = "precision", "recall", "f1-score", "support"
_CELL_WIDTH = 9

# The name of a line, and its value under each header.
type _Line = tuple[str, list[float]]


def classification_report(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    target_names: Any = None,
    sample_weight: Any = None,
    digits: int = 2,
    output_dict: bool = False,
    zero_division: str | float = "warn",
) -> Any:
    """Return each label's precision, recall, F1 score and support, and their averages, in one read.

    Parameters
    ----------
    y_true, y_pred, labels, sample_weight, zero_division
        As for `precision_recall_fscore_support`.
    target_names : list of str, optional
        The name to show for each label.
    digits : int, default=2
        The number of decimals in the text.
    output_dict : bool, default=False
        Whether to return a dict with an entry for each line, instead of text.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> report = metrics.classification_report(list("abba"), list("abaa"), output_dict=True)
    >>> report["b"]["recall"], report["accuracy"]
    (0.5, 0.75)
    """
    check_integer(digits, "digits", min_value=0)
    check_flag(output_dict, "output_dict")
    options = ScoreOptions.from_arguments(None, labels, 1, zero_division)

    def finish(agreement: Agreement) -> Any:
        label_lines, average_lines = _compute_lines(agreement, options, target_names)
        if not output_dict:
            return _format_lines(label_lines, average_lines, digits, sample_weight is not None)
        report: dict[str, Any] = {
            name: dict(zip(_HEADERS, values, strict=True))
            for name, values in label_lines + average_lines
        }
        name, values = average_lines[0]
        return report | ({name: values[0]} if name == "accuracy" else {})

    source = create_label_input(y_true, y_pred, sample_weight)
    return evaluate_agreement(source, finish, options.labels)


def _compute_lines(
    agreement: Agreement, options: ScoreOptions, target_names: Any
) -> tuple[list[_Line], list[_Line]]:
    selected = agreement.select_labels(options.labels)
    names = list(map(str, selected.labels) if target_names is None else target_names)
    if len(names) != len(selected.labels):
        message = f"There are {len(selected.labels)} labels, but target_names has {len(names)}."
        if options.labels is None:
            raise ValueError(f"{message} Pass the labels that it names as labels.")
        warn(message)
    support = selected.totals[:, 0]
    table = np.column_stack([*(options.compute_score(agreement, s) for s in SCORE_NAMES), support])
    is_multilabel = agreement.row_counts is not None
    has_all_labels = not is_multilabel and set(agreement.labels) <= set(selected.labels)
    average_lines = []
    for average in ["micro", "macro", "weighted", *["samples"] * is_multilabel]:
        averaged = replace(options, average=average)
        scores = [averaged.compute_score(agreement, s, average == "samples") for s in SCORE_NAMES]
        name = "accuracy" if average == "micro" and has_all_labels else f"{average} avg"
        average_lines.append((name, [*scores, float(support.sum())]))
    return list(zip(names, table.tolist(), strict=False)), average_lines


def _format_lines(
    label_lines: list[_Line], average_lines: list[_Line], digits: int, is_weighted: bool
) -> str:
    width = max(digits, *(len(str(name)) for name, _ in label_lines + average_lines))

    def join_cells(name: str, cells: Any) -> str:
        return f"{name!s:>{width}}  {' '.join(cell.rjust(_CELL_WIDTH) for cell in cells)}\n"

    def format_line(name: str, values: list[float], blank_count: int = 0) -> str:
        scores = [f"{score:.{digits}f}" for score in values[blank_count:3]]
        support = values[3] if is_weighted else int(values[3])
        return join_cells(name, [*[""] * blank_count, *scores, str(support)])

    sections = (
        join_cells("", _HEADERS),
        "".join(format_line(*line) for line in label_lines),
        "".join(format_line(*line, 2 * (line[0] == "accuracy")) for line in average_lines),
    )
    return "\n".join(sections)
