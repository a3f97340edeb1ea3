"""A user's first session on two workers: `python -m benchmarks.first_notebook DIRECTORY`."""

import sys
from pathlib import Path


def run_notebook(directory: Path) -> None:
    """Analyze Parquet files with features, a numeric `target` and a binary `label`."""
    # Not at the top: each worker imports this module again, which a notebook's workers do not.
    import dask.dataframe as dd

    from benchmarks.cluster import start_two_workers
    from dmlstats import stats
    from dmlstats.cluster import KMeans
    from dmlstats.decomposition import PCA
    from dmlstats.linear_model import LinearRegression, LogisticRegression
    from dmlstats.metrics import roc_auc_score
    from dmlstats.pipeline import make_pipeline
    from dmlstats.preprocessing import StandardScaler

    with start_two_workers():
        table = dd.read_parquet(directory).persist()
        X = table.drop(columns=["target", "label"]).persist()
        target, label = table["target"].persist(), table["label"].persist()
        stats.describe(X)
        model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, label)
        auc = roc_auc_score(label, model.decision_function(X))
        LinearRegression().fit(X, target)
        PCA(8).fit(X)
        KMeans(12, max_iter=20, random_state=0).fit(X)
    if not auc > 0.6:
        raise SystemExit(f"The AUC is {auc}, though the features predict the label.")


if __name__ == "__main__":
    run_notebook(Path(sys.argv[1]))
