"""Measures of predictions, on arrays, pandas objects and Dask collections of any size."""

from dmlstats.metrics._average_precision import average_precision_score
from dmlstats.metrics._brier_score import brier_score_loss
from dmlstats.metrics._classification import (
    accuracy_score,
    balanced_accuracy_score,
    confusion_matrix,
    matthews_corrcoef,
)
from dmlstats.metrics._curves import auc, precision_recall_curve, roc_curve
from dmlstats.metrics._dispersion import calinski_harabasz_score, davies_bouldin_score
from dmlstats.metrics._label_scores import (
    f1_score,
    fbeta_score,
    jaccard_score,
    precision_recall_fscore_support,
    precision_score,
    recall_score,
)
from dmlstats.metrics._log_loss import log_loss
from dmlstats.metrics._losses import (
    mean_absolute_percentage_error,
    mean_gamma_deviance,
    mean_pinball_loss,
    mean_poisson_deviance,
    mean_squared_log_error,
    mean_tweedie_deviance,
    root_mean_squared_log_error,
)
from dmlstats.metrics._rand_index import adjusted_rand_score, rand_score
from dmlstats.metrics._regression import (
    explained_variance_score,
    max_error,
    mean_absolute_error,
    mean_squared_error,
    r2_score,
    root_mean_squared_error,
)
from dmlstats.metrics._report import classification_report
from dmlstats.metrics._roc_auc import roc_auc_score
from dmlstats.metrics._silhouette import silhouette_samples, silhouette_score

__all__ = [
    "accuracy_score",
    "adjusted_rand_score",
    "auc",
    "average_precision_score",
    "balanced_accuracy_score",
    "brier_score_loss",
    "calinski_harabasz_score",
    "classification_report",
    "confusion_matrix",
    "davies_bouldin_score",
    "explained_variance_score",
    "f1_score",
    "fbeta_score",
    "jaccard_score",
    "log_loss",
    "matthews_corrcoef",
    "max_error",
    "mean_absolute_error",
    "mean_absolute_percentage_error",
    "mean_gamma_deviance",
    "mean_pinball_loss",
    "mean_poisson_deviance",
    "mean_squared_error",
    "mean_squared_log_error",
    "mean_tweedie_deviance",
    "precision_recall_curve",
    "precision_recall_fscore_support",
    "precision_score",
    "r2_score",
    "rand_score",
    "recall_score",
    "roc_auc_score",
    "roc_curve",
    "root_mean_squared_error",
    "root_mean_squared_log_error",
    "silhouette_samples",
    "silhouette_score",
]
