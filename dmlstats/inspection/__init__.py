"""How a fitted model's score and predictions depend on each feature."""

from dmlstats.inspection._partial_dependence import partial_dependence
from dmlstats.inspection._permutation_importance import permutation_importance

__all__ = ["partial_dependence", "permutation_importance"]
