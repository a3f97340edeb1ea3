"""Standard errors and intervals for the prediction of each row."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.inference.covariance import Covariance
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import split_into_cache_sized_chunks
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors

_MAX_CHUNK_ELEMENTS = 2**18


@dataclass(frozen=True)
class IntervalWriter:
    """Writes the columns `names` for a block on the host, whose y is any offset.

    `predict` gives the linear predictor. `invert_link` returns the means for its values, and their
    derivatives. With a `residual_variance`, there is also an interval for a new observation, whose
    precision is the row's weight. `quantile` is the margin in standard errors.
    """

    predict: Affine
    covariance: Covariance
    invert_link: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    residual_variance: float | None = None
    quantile: float = np.nan

    @property
    def names(self) -> list[str]:
        names = ["mean", "std_err", "ci_low", "ci_high"]
        return names if self.residual_variance is None else [*names, "pi_low", "pi_high"]

    @ignore_fp_errors
    def __call__(self, block: Block, out: np.ndarray) -> None:
        scores = self.predict.evaluate(block)[:, 0]
        if block.y is not None:
            scores += block.y.panels[-1][:, -1]
        chunks = split_into_cache_sized_chunks(block, block.X.n_columns + 1, _MAX_CHUNK_ELEMENTS)
        errors = np.concatenate([self._compute_errors(chunk) for chunk in chunks])
        columns = [scores, errors, scores - self.quantile * errors, scores + self.quantile * errors]
        if self.invert_link is not None:
            means, slopes = self.invert_link(scores)
            columns = [means, slopes * errors, *(self.invert_link(c)[0] for c in columns[2:])]
        if self.residual_variance is not None:
            noise = self.residual_variance / (1 if block.weights is None else block.weights)
            margins = self.quantile * np.sqrt(errors**2 + noise)
            columns += [scores - margins, scores + margins]
        for index, column in enumerate(columns):
            out[:, index] = column

    def _compute_errors(self, chunk: Block) -> np.ndarray:
        # This is `covariance.combine([1, X − center])`, with products that suit sparse rows too.
        covariance = self.covariance
        center, root, null_space = covariance.center, covariance.root, covariance.null_space
        whitened = Affine(center, root[1:], root[0]).evaluate(chunk)
        if null_space.size:
            dense = replace(chunk, X=chunk.X.to_dense())
            centered = Affine(center, np.ones(len(center)), 0 * center).evaluate(dense)
            contrasts = np.column_stack([np.ones(len(centered)), centered])
            covariance = replace(covariance, root=root[:, :0]).combine(contrasts)
        else:
            nothing = whitened[:, :0]
            covariance = replace(covariance, null_space=nothing, null_tolerance=nothing)
        return replace(covariance, root=whitened).compute_standard_errors()
