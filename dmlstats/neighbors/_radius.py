"""The searches within a radius, whose results have a different length for each query."""

from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from dmlstats._engine.inputs.table_types import is_dask, is_dask_frame
from dmlstats._engine.operations.query_results import check_stable_order
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._solvers.neighbors.local_index import LocalIndex
from dmlstats._validation import check_flag, check_option, make_argument_error
from dmlstats.neighbors._base import NeighborsModel
from dmlstats.neighbors._distributed_index import DistributedIndex, search_within_radius


class RadiusModel(NeighborsModel):
    @with_resource_parameters
    def radius_neighbors(
        self,
        X: Any = None,
        radius: Any = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """Find the rows whose distance from each query is at most `radius`.

        Parameters
        ----------
        X : array, DataFrame or Dask collection of shape (n_queries, n_features), optional
            The default is the fitted rows, each of which is then not its own neighbor.
        radius : float or array of shape (n_queries,), optional
            The default is the model's. An array needs queries in memory.
        return_distance : bool, default=True
        sort_results : bool, default=False
            Whether a query's neighbors are in order of distance, instead of row index.

        Returns
        -------
        distances : object array of shape (n_queries,)
            A float64 array for each query. Only with `return_distance`.
        indices : object array of shape (n_queries,)
            An int64 array for each query. For lazy queries both results are Dask collections, with
            their partitions and index.
        """
        table = self._search_within_radius(X, radius, sort_results)
        distances, indices = (table[j] if is_dask_frame(table) else table[:, j] for j in (0, 1))
        return (distances, indices) if return_distance else indices

    @with_resource_parameters
    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: Any = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """Return `radius_neighbors` as a sparse matrix of shape (n_queries, n_samples_fit_).

        `mode` and the result are as for `kneighbors_graph`.
        """
        check_option(mode, "mode", ("connectivity", "distance"))
        table, column_count = (
            self._search_within_radius(X, radius, sort_results),
            self.n_samples_fit_,
        )
        convert = partial(_convert_to_graph, mode == "distance", column_count)
        if not is_dask(table):
            return convert(table)
        array = table.to_dask_array() if is_dask_frame(table) else table
        chunks, meta = (array.chunks[0], (column_count,)), csr_matrix((0, 0))
        return array.map_blocks(convert, chunks=chunks, meta=meta)

    def _search_within_radius(self, X: Any, radius: Any, sort_results: bool) -> Any:
        """Return the table of `NeighborPairs.to_table`."""
        self._get_feature_schema()
        check_flag(sort_results, "sort_results")
        radius = check_radius(self.radius if radius is None else radius, "radius")
        assert isinstance(self._index, LocalIndex | DistributedIndex)
        data = None if X is None else self._create_dataset(X)
        if data is not None:
            check_stable_order(data.tables.query)
        return search_within_radius(self._index, radius, sort_results, data)


def check_radius(radius: Any, name: str) -> np.ndarray:
    values = np.asarray(radius)
    if values.ndim > 1 or values.dtype.kind not in "iuf" or not (values >= 0).all():
        raise make_argument_error(radius, name, "a number of at least 0, or one for each query")
    return values.astype(np.float64)


def _convert_to_graph(has_distances: bool, column_count: int, table: np.ndarray) -> csr_matrix:
    starts = np.append(0, np.fromiter(map(len, table[:, 1]), np.int64, len(table)).cumsum())
    indices = np.concatenate([np.empty(0, np.int64), *table[:, 1]])
    values = np.concatenate([[], *table[:, 0]]) if has_distances else np.ones(len(indices))
    return csr_matrix((values, indices, starts), (len(table), column_count))
