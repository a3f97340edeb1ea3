"""Fits whose stored fields differ from those of a default fit on a small table."""

import numpy as np
import pandas as pd
import scipy.sparse

from dmlstats.decomposition import PCA
from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
from dmlstats.linear_model import (
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    TweedieRegressor,
)
from dmlstats.naive_bayes import GaussianNB

ROWS = np.arange(30)
TABLE = pd.DataFrame({"a": ROWS % 7, "b": ROWS**2 % 11, "c": ROWS / 8, "y": ROWS % 3})
# Has enough columns to select the iterative solvers, which store no QR factor.
WIDE = scipy.sparse.csr_array((1.0 + ROWS, (ROWS, ROWS**2 % 23)), shape=(30, 1100))


def fit_variants():
    """Return each fitted model and an input for it, by name."""
    weighted = LinearRegression(weight_type="precision")
    discriminant = LinearDiscriminantAnalysis(store_covariance=True)
    return {
        "iterative_ridge": (Ridge().fit(WIDE, TABLE["y"]), WIDE),
        "iterative_pca": (PCA(2).fit(WIDE), WIDE),
        "named_offset": (PoissonRegressor(alpha=0).fit(TABLE, "y", offset="c"), TABLE),
        "dispersion": (TweedieRegressor(alpha=0, power=1.5).fit(TABLE, "y"), TABLE),
        "unpenalized_classes": (LogisticRegression(C=np.inf).fit(TABLE, "y"), TABLE),
        "precision_weights": (weighted.fit(TABLE, "y", 1.0 + ROWS), TABLE),
        "covariance": (discriminant.fit(TABLE, "y"), TABLE),
        "declared_classes": (GaussianNB().partial_fit(TABLE, "y", [0, 1, 2, 3]), TABLE),
    }


def compute_variant_results(model, X):
    methods = [name for name in ("transform", "predict") if hasattr(model, name)]
    results = [np.asarray(getattr(model, name)(X)) for name in methods]
    if hasattr(model, "summary"):
        results.append(model.summary().to_numpy())
    return results + [getattr(model, name, 0) for name in ("aic_", "dispersion_", "covariance_")]
