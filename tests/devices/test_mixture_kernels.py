"""The scores and sums of Gaussian components on each device, against NumPy and SciPy."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from dmlstats.devices.kernel_api.mixture import Components
from tests.devices.test_kernel_contracts import (
    F32,
    F64,
    Case,
    draw_values,
    upload_column_major,
    upload_row_major,
)


def draw_components(values, count, scatter_type):
    rng, p = np.random.default_rng(count), values.shape[1]
    if scatter_type == "diag":
        factors = rng.uniform(0.1, 0.4, (count, p))
    else:
        shape = count if scatter_type == "full" else 1, p, p
        factors = np.triu(rng.normal(0, 0.05, shape)) + 0.2 * np.eye(p)
    return Components(values[:count] + rng.random((count, p)), factors, rng.normal(size=count))


def check_components(device, case, components, scatter_type):
    differences = case.values - components.means[:, None]
    factors = components.factors
    whitened = differences * factors[:, None] if factors.ndim == 2 else differences @ factors
    scores = components.bias[:, None] - (whitened**2).sum(axis=2) / 2
    actual_scores = device.compute_component_scores(case.columns, components)
    assert_allclose(device.to_host(actual_scores), scores, rtol=1e-9, atol=1e-9)

    r = case.w * (scores == scores.max(axis=0) if components.is_hard else softmax(scores, axis=0))
    d = case.values - (origins := components.means + 0.1)[:, None]
    subscripts = {"full": "kr,kri,krj->kij", "tied": "kr,kri,krj->ij", "diag": "kr,kri,kri->ki"}
    log_likelihood, sums = device.sum_components(
        case.columns, components, case.weights, origins, scatter_type
    )
    scatter = np.einsum(subscripts[scatter_type], r, d, d)
    expected = r.sum(axis=1), np.einsum("kr,kri->ki", r, d), scatter
    for actual, expected_sums in zip(sums, expected, strict=True):
        assert_allclose(np.squeeze(actual), expected_sums.squeeze(), rtol=1e-9, atol=1e-8)
    if not components.is_hard:
        assert_allclose(log_likelihood, case.w @ logsumexp(scores, axis=0), rtol=1e-9)


@pytest.mark.parametrize("scatter_type", ["full", "tied", "diag"])
def test_scores_and_sums_match_their_definitions(device, scatter_type):
    for shape, count, dtype, layout, weighted in [
        ((3, 1), 1, F64, upload_row_major, False),
        ((45, 19), 3, F32, upload_column_major, True),
        ((531, 4), 2, F64, upload_row_major, True),
    ]:
        case = Case(device, draw_values(shape, dtype) + dtype.type(1e4), layout, weighted)
        components = draw_components(case.values, count, scatter_type)
        check_components(device, case, components, scatter_type)


def test_hard_assignments_add_up_over_chunks(device, monkeypatch):
    monkeypatch.setattr(device, "score_chunk_size", 1)
    case = Case(device, draw_values((150, 5)), weighted=True)
    components = replace(draw_components(case.values, 3, "diag"), is_hard=True)
    check_components(device, case, components, "full")


def test_a_shared_factor_resolves_distant_tight_clusters(device):
    values = draw_values((60, 6)) + np.arange(60)[:, None] % 3 * 1e13
    components = draw_components(values, 3, "tied")
    check_components(device, Case(device, values), components, "tied")


def check_ragged_shapes(device):
    """`ragged_sweep.py` runs this under the address sanitizer."""
    test_scores_and_sums_match_their_definitions(device, "full")
