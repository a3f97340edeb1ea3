"""Exact subtraction of an origin from large integers, whose differences float64 would round."""

from dataclasses import replace

import numpy as np

from dmlstats._summaries.core.block import Block
from dmlstats.devices.large_integers import (
    MAX_INTEGER,
    MIN_LARGE_INTEGER,
    subtract_from_columns,
)

# Rounding a 64-bit integer to float64 changes it by at most 1e-9 of this.
_MAX_AFFECTED_RANGE = 2.0**40


def find_integer_origin(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return `low` for the columns whose range `high − low` rounding may have changed, else 0."""
    magnitude = np.abs(low)
    is_large = (magnitude >= MIN_LARGE_INTEGER) & (magnitude <= MAX_INTEGER)
    origin = np.where(is_large, low, 0.0)
    return np.where(np.where(is_large, high, 0.0) - origin < _MAX_AFFECTED_RANGE, origin, 0.0)


def subtract_target_origin(origin: np.ndarray, block: Block) -> Block:
    """Return the block with `origin` subtracted exactly from its targets."""
    if not origin.any():
        return block
    return replace(block, y=subtract_from_columns(block.targets, origin != 0, origin))


def subtract_origin(origin: np.ndarray, block: Block) -> Block:
    """Return the block with `origin` subtracted exactly from its features."""
    if not origin.any():
        return block
    columns = subtract_from_columns(block.X, origin != 0, origin)
    return replace(block, X=columns, dtype=np.dtype(np.float64))
