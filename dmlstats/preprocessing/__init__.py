"""Transformers that prepare columns for a model."""

from dmlstats.preprocessing._discretizer import KBinsDiscretizer
from dmlstats.preprocessing._encoders import LabelEncoder, OneHotEncoder, OrdinalEncoder
from dmlstats.preprocessing._label_binarizer import LabelBinarizer, label_binarize
from dmlstats.preprocessing._polynomial_features import PolynomialFeatures
from dmlstats.preprocessing._quantile_transformer import QuantileTransformer
from dmlstats.preprocessing._scalers import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from dmlstats.preprocessing._spline_transformer import SplineTransformer
from dmlstats.preprocessing._target_encoder import TargetEncoder

__all__ = [
    "KBinsDiscretizer",
    "LabelBinarizer",
    "LabelEncoder",
    "MaxAbsScaler",
    "MinMaxScaler",
    "OneHotEncoder",
    "OrdinalEncoder",
    "PolynomialFeatures",
    "QuantileTransformer",
    "RobustScaler",
    "SplineTransformer",
    "StandardScaler",
    "TargetEncoder",
    "label_binarize",
]
