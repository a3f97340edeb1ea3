"""Statistics of tables of any size, most from one read.

All take arrays, pandas objects and Dask collections, and compute eagerly. Results are float64, or
times for times: NumPy values for arrays, and labeled pandas values for frames.
"""

from dmlstats.stats._bootstrap import bootstrap
from dmlstats.stats._counts import crosstab, value_counts
from dmlstats.stats._describe import describe
from dmlstats.stats._hypothesis_tests import (
    chi2_contingency,
    f_oneway,
    ttest_1samp,
    ttest_ind,
    ttest_rel,
)
from dmlstats.stats._kolmogorov_smirnov import ks_1samp, ks_2samp
from dmlstats.stats._moments import corr, cov, kurtosis, mean, skew, std, var
from dmlstats.stats._quantiles import histogram, median, quantile
from dmlstats.stats._rank_tests import kruskal, mannwhitneyu

__all__ = [
    "bootstrap",
    "chi2_contingency",
    "corr",
    "cov",
    "crosstab",
    "describe",
    "f_oneway",
    "histogram",
    "kruskal",
    "ks_1samp",
    "ks_2samp",
    "kurtosis",
    "mannwhitneyu",
    "mean",
    "median",
    "quantile",
    "skew",
    "std",
    "ttest_1samp",
    "ttest_ind",
    "ttest_rel",
    "value_counts",
    "var",
]
