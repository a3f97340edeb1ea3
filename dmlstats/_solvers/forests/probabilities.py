"""Class probabilities from a forest's outputs. `class_counts` has each target's class count."""

from itertools import accumulate, pairwise

import numpy as np

from dmlstats.devices.columns import Array


def list_class_ranges(class_counts: list[int]) -> list[slice]:
    """Return each target's range among the classes of all targets."""
    return [slice(*bounds) for bounds in pairwise(accumulate(class_counts, initial=0))]


def complete_probabilities(outputs: Array, class_counts: list[int]) -> Array:
    """Return a column for each class. A forest of two classes has only the second's output."""
    return np.concatenate([1 - outputs, outputs], axis=1) if class_counts == [2] else outputs


def find_best_classes(probabilities: Array, class_counts: list[int]) -> Array:
    """Return the index of each target's most probable class, or of the first of several."""
    ranges = list_class_ranges(class_counts)
    return np.stack([probabilities[:, r].argmax(axis=1) + r.start for r in ranges], axis=1)
