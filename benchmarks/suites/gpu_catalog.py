"""The rows of the GPU benchmark, by section, in the order in which they run."""

from benchmarks.suites import (
    gpu_distances,
    gpu_functions,
    gpu_likelihood,
    gpu_linear,
    gpu_mixture,
    gpu_transformers,
)
from benchmarks.suites.gpu_inputs import (
    DEFAULT,
    FEW_COLUMNS,
    HOST,
    MANY_COLUMNS,
    SMALL,
    UNTUNED,
    Layout,
)
from benchmarks.suites.gpu_job import GpuJob

_HOST_INDICES = "It returns row indices as NumPy arrays, and does no work on the GPU."
EXEMPT_CALLS = {
    "datasets": "They take no data.",
    "feature_extraction": "Their results are sparse, so the CPU does the work.",
    "model_selection.KFold.split": _HOST_INDICES,
    "model_selection.StratifiedKFold.split": _HOST_INDICES,
    "model_selection.GroupKFold.split": _HOST_INDICES,
    "model_selection.ShuffleSplit.split": _HOST_INDICES,
    "model_selection.StratifiedShuffleSplit.split": _HOST_INDICES,
    "model_selection.TimeSeriesSplit.split": _HOST_INDICES,
    "preprocessing.PolynomialFeatures.fit": "It reads only the number of columns.",
    "ensemble.HistGradientBoosting": "The gpu-trees suite times boosting.",
    "ensemble.RandomForest": "The gpu-trees suite times random forests.",
}
# Calls that take GPU data but have no row, by the starts of their names. docs/gpu.md lists them.
UNTIMED_CALLS = (
    "cluster.DBSCAN",
    "metrics.adjusted_rand_score", "metrics.rand_score", "metrics.silhouette_",
    "metrics.calinski_harabasz_score", "metrics.davies_bouldin_score",
    "calibration.", "formula.", "inspection.", "compose.TransformedTargetRegressor",
    "ensemble.IsolationForest", "linear_model.FixedEffectsRegression",
    "linear_model.GroupedRegression", "linear_model.enet_path", "pipeline.FeatureUnion",
    "metrics.average_precision_score", "metrics.balanced_accuracy_score",
    "metrics.brier_score_loss", "metrics.explained_variance_score", "metrics.f1_score",
    "metrics.jaccard_score", "metrics.matthews_corrcoef", "metrics.max_error",
    "metrics.mean_absolute_percentage_error", "metrics.mean_gamma_deviance",
    "metrics.mean_pinball_loss", "metrics.mean_poisson_deviance", "metrics.mean_squared_log_error",
    "metrics.mean_tweedie_deviance", "metrics.precision_recall_curve",
    "metrics.precision_score", "metrics.recall_score",
    "metrics.roc_curve", "metrics.root_mean_squared_log_error",
    "model_selection.RandomizedSearchCV", "model_selection.TunedThresholdClassifierCV",
    "model_selection.cross_val_predict", "model_selection.cross_validate",
    "neighbors.kneighbors_graph", "neighbors.radius_neighbors_graph", "stats.bootstrap",
    "stats.kruskal", "stats.ks_", "stats.mannwhitneyu", "stats.ttest_rel",
    "feature_selection.", "preprocessing.KBinsDiscretizer", "preprocessing.LabelBinarizer",
    "preprocessing.QuantileTransformer", "preprocessing.SplineTransformer",
    "preprocessing.TargetEncoder", "preprocessing.label_binarize",
)  # fmt: skip

_MODULES = gpu_functions, gpu_transformers, gpu_linear, gpu_likelihood, gpu_distances, gpu_mixture
JOBS_BY_NAME = {job.name: job for module in _MODULES for job in module.JOBS}


def _select_jobs(names: list[str], *layouts: Layout) -> list[GpuJob]:
    jobs = [JOBS_BY_NAME[name] for name in names]
    return [job.with_layout(layout) for layout in layouts for job in jobs] or jobs


_GRAM = ["stats.cov", "decomposition.PCA.fit", "linear_model.LinearRegression.fit"]
_PREDICT = "linear_model.LinearRegression.predict"
_GLM_PASS = "linear_model.LogisticRegression.fit (slowest pass)"
_KMEANS_ITERATION = "cluster.KMeans.fit with 16 centers (one iteration)"
_MAIN_CALLS = [
    "stats.mean",
    "stats.var",
    "stats.skew",
    "preprocessing.MinMaxScaler.fit",
    "stats.histogram with a range",
    "stats.histogram",
    "stats.mean by 10 groups",
    "stats.mean by 1,000 groups",
    "naive_bayes.GaussianNB.fit",
    "naive_bayes.GaussianNB.predict_proba",
    "preprocessing.StandardScaler.transform",
    "decomposition.PCA.transform",
    _PREDICT,
    "linear_model.LogisticRegression.predict",
    "stats.median",
    _GLM_PASS,
    "linear_model.PoissonRegressor.fit (slowest pass)",
    _KMEANS_ITERATION,
    "cluster.KMeans.fit with 256 centers (one iteration)",
    *_GRAM,
]
_METRICS = ["r2_score", "mean_squared_error", "accuracy_score", "confusion_matrix", "log_loss"]

_MAIN = [
    *_select_jobs(_MAIN_CALLS),
    *_select_jobs(_GRAM, FEW_COLUMNS, MANY_COLUMNS),
    *_select_jobs([f"metrics.{name}" for name in _METRICS]),
    *_select_jobs(["neighbors.NearestNeighbors.kneighbors"]),
    *_select_jobs(["linear_model.LinearRegression.fit", "stats.var"], HOST),
    *_select_jobs(["stats.mean", "stats.var", "stats.cov", _PREDICT], SMALL),
]
_OTHER_INPUTS = [
    *_select_jobs([name for name in JOBS_BY_NAME if name.endswith("with weights")]),
    *_select_jobs(
        ["stats.var", "stats.cov", "stats.median", _PREDICT, _GLM_PASS, _KMEANS_ITERATION], *UNTUNED
    ),
]
_LAYOUTS = list(dict.fromkeys([DEFAULT, *(job.layout for job in JOBS_BY_NAME.values())]))
_REMAINING = [job for job in JOBS_BY_NAME.values() if job not in _MAIN + _OTHER_INPUTS]

SECTIONS = {
    "Main calls": _MAIN,
    "Other inputs": _OTHER_INPUTS,
    # Sorted by layout, so that each table is generated once.
    "All other calls": sorted(_REMAINING, key=lambda job: _LAYOUTS.index(job.layout)),
}
JOBS = {job.title: job for jobs in SECTIONS.values() for job in jobs}
