"""Parsing and validation of the arguments of metrics that take scores."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from dmlstats import metrics


def test_a_list_of_labels_is_not_taken_for_the_names_of_score_columns():
    scores = pd.DataFrame(np.eye(3), columns=list("abc"))
    assert metrics.roc_auc_score(list("abc"), scores, multi_class="ovr") == 1


@pytest.mark.parametrize(
    ("metric", "name"), [(metrics.log_loss, "y_proba"), (metrics.roc_auc_score, "y_score")]
)
def test_a_missing_score_is_named(metric, name):
    with pytest.raises(ValueError, match=f"{name}.* has missing values"):
        metric([0, 1, 1], [0.2, np.nan, 0.7])


def test_metrics_do_not_import_scikit_learn():
    script = "import sys, dmlstats.metrics; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    ("y_true", "columns"),
    [([2.0, 10.0], ["2", "10"]), ([2, 10], ["2.0", "10.0"]), ([0, 1], ["False", "True"])],
)
def test_columns_are_matched_with_equal_labels_of_another_type(y_true, columns):
    probabilities = pd.DataFrame([[0.75, 0.25], [0.25, 0.75]], columns=columns)
    assert metrics.log_loss(y_true, probabilities) == pytest.approx(-np.log(0.75))
    with pytest.raises(ValueError, match="must be in the order of the classes"):
        metrics.log_loss(y_true, probabilities[columns[::-1]])
