"""The levels of the factors, and the maps that need each row's levels."""

__lazy_modules__ = ["dmlstats.devices.cpu.elementwise.scatter"]

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.linear.label_columns import LabelLookup, raise_unknown_label
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.elementwise.scatter import subtract_rows

_OTHER_DATA_REMEDY = "Pass the X and y of the fit."


@dataclass(frozen=True)
class Levels:
    """The labels of each factor, in descending order of size. `order` has each one's key index.

    An array with an entry for each level has the factors one after the other, from `offsets`.
    """

    labels: tuple[np.ndarray, ...]
    order: tuple[int, ...]

    _stored_fields: ClassVar = {"labels": "labels", "order": "order"}

    def __reduce__(self) -> tuple[type, tuple]:
        return Levels, (self.labels, self.order)  # Without the cached tables.

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.labels))

    @property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.sizes])

    @cached_property
    def _lookups(self) -> list[LabelLookup]:
        return [LabelLookup((labels,)) for labels in self.labels]

    def split(self, array: np.ndarray) -> list[np.ndarray]:
        """Return each factor's part of an array with a row for each level."""
        return np.split(array, self.offsets[1:-1])

    def find_levels(self, block: Block) -> list[np.ndarray]:
        """Return, for each factor, the level of each of the block's labels, or −1."""
        pairs = zip(self._lookups, self.order, strict=True)
        return [lookup.find_positions(block.keys[index].index) for lookup, index in pairs]

    def encode_rows(
        self, block: Block, positions: list[np.ndarray] | None = None
    ) -> list[np.ndarray]:
        """Return each row's level in each factor. For a row of weight 0, that may be any level."""
        all_codes = []
        for index, levels in zip(self.order, positions or self.find_levels(block), strict=True):
            key = block.keys[index]
            if (levels < 0).any():
                is_used = block.device.sum_group_weights(key.codes, len(levels), block.weights) > 0
                if (is_unknown := is_used & (levels < 0)).any():
                    raise_unknown_label(key.name, key.index[is_unknown], block, _OTHER_DATA_REMEDY)
            all_codes.append(np.maximum(levels, 0).take(key.codes))
        return all_codes


def center_columns(moments: Moments, block: Block) -> np.ndarray:
    """Return `[X, y]` minus its mean, as a new float64 array in C order."""
    centered = np.empty((block.X.n_rows, len(moments.mean)))
    if len(centered):
        subtract_mean = Affine(moments.mean, np.ones(len(moments.mean)), -moments.mean_remainder)
        subtract_mean(replace(block, X=block.columns, y=None), centered)
    return centered


@dataclass(frozen=True)
class WithinTransform:
    """Replaces `[X, y]` by its residuals on the factors, and gives singletons a weight of 0.

    `column_effects` has a row for each level, with its effects on the centered columns.
    `is_singleton` is None, or marks the levels whose rows were all removed as singletons.
    """

    levels: Levels
    moments: Moments
    column_effects: np.ndarray
    is_singleton: np.ndarray | None

    _stored_fields: ClassVar = {
        "levels": ("levels", Levels),
        "moments": ("moments", Moments),
        "column_effects": "column_effects",
        "is_singleton": "is_singleton",
    }

    def __call__(self, block: Block) -> Block:
        residuals, all_codes = center_columns(self.moments, block), self.levels.encode_rows(block)
        for effects, codes in zip(self.levels.split(self.column_effects), all_codes, strict=True):
            subtract_rows(effects, codes, residuals)
        X, y = Columns((residuals[:, :-1],)), Columns((residuals[:, -1:],))
        return replace(self.remove_singletons(block, all_codes), X=X, y=y, dtype=residuals.dtype)

    def remove_singletons(self, block: Block, all_codes: list[np.ndarray] | None = None) -> Block:
        if self.is_singleton is None:
            return block
        masks = self.levels.split(self.is_singleton)
        pairs = zip(masks, all_codes or self.levels.encode_rows(block), strict=True)
        return block.multiply_weights(1.0 - np.any([mask[codes] for mask, codes in pairs], axis=0))
