"""Steps that are fitted and applied as one estimator."""

from dmlstats.pipeline._feature_union import FeatureUnion, make_union
from dmlstats.pipeline._pipeline import Pipeline, make_pipeline

__all__ = ["FeatureUnion", "Pipeline", "make_pipeline", "make_union"]
