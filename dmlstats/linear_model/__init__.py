"""Linear models."""

from dmlstats.linear_model._elastic_net import ElasticNet, Lasso
from dmlstats.linear_model._elastic_net_cv import ElasticNetCV, LassoCV
from dmlstats.linear_model._fixed_effects import FixedEffectsRegression
from dmlstats.linear_model._grouped import GroupedRegression
from dmlstats.linear_model._inference import Inference
from dmlstats.linear_model._least_squares import LinearRegression
from dmlstats.linear_model._logistic import LogisticRegression
from dmlstats.linear_model._paths import enet_path, lasso_path
from dmlstats.linear_model._ridge import Ridge, RidgeCV
from dmlstats.linear_model._tweedie import GammaRegressor, PoissonRegressor, TweedieRegressor

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "FixedEffectsRegression",
    "GammaRegressor",
    "GroupedRegression",
    "Inference",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LogisticRegression",
    "PoissonRegressor",
    "Ridge",
    "RidgeCV",
    "TweedieRegressor",
    "enet_path",
    "lasso_path",
]
