"""The launcher of `kernels/mixture.cu`, and a mixture's pass on the moment and Gram kernels."""

import cupy
import numpy as np

from dmlstats.devices.arrays import pack_arrays, unpack_arrays
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cuda import projection
from dmlstats.devices.cuda.affine import write_scaled_distances
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.launch import launch
from dmlstats.devices.deferred import defer_results, deliver_result
from dmlstats.devices.kernel_api.mixture import (
    Components,
    MixtureKernels,
    ResponsibilitySums,
    ScatterType,
    convert_to_responsibilities,
)

_PANEL_WIDTH = 16


def compute_component_scores(columns: Columns, components: Components) -> Array:
    means, bias = components.means, components.bias
    out = cupy.empty((len(means), columns.n_rows), np.float64)
    if components.is_diagonal:
        with defer_results():  # The kernel's flag for NaN is not needed, nor a wait for it.
            write_scaled_distances(columns, means, -0.5 * components.factors**2, out.T, bias)
        return out
    table = Table.from_columns(columns, multiple=_PANEL_WIDTH)
    panels = components.pack_factors(4 * table.quad_count, _PANEL_WIDTH)
    by_quad = panels.reshape(-1, 4, _PANEL_WIDTH).mT
    launch(
        "score_components", (projection.count_blocks(table),), table.argument,
        *(cupy.asarray(array, np.float64, "C") for array in (means, by_quad, bias)),
        np.int32(len(means)), out, threads=projection.BLOCK_THREADS,
    )  # fmt: skip
    return out


def sum_components(
    device: MixtureKernels,
    columns: Columns,
    components: Components,
    weights: Array | None,
    origins: np.ndarray,
    scatter_type: ScatterType,
) -> tuple[Array, ResponsibilitySums]:
    total = 0.0
    with defer_results():  # Otherwise each component's sums would wait for the GPU.
        for rows, chunk in device.split_into_chunks(columns, len(origins)):
            scores = compute_component_scores(chunk, components)
            log_likelihoods = convert_to_responsibilities(scores, components.is_hard)
            if weights is not None:
                scores *= weights[rows]
                log_likelihoods *= weights[rows]
            sums = device.sum_responsibilities(chunk, scores, origins, scatter_type)
            arrays = log_likelihoods.sum(), *sums
            total = total + pack_arrays(arrays)
    log_likelihood, *fields = unpack_arrays(deliver_result(total), [a.shape for a in arrays])
    return log_likelihood, ResponsibilitySums(*fields)
