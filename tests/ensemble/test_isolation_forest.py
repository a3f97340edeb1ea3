import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.ensemble
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from dmlstats.ensemble import IsolationForest

X = np.random.default_rng(0).standard_t(4, (500, 3)).astype(np.float32).astype(np.float64)


def test_scores_are_scikit_learns_up_to_sampling_noise():
    parameters = {"n_estimators": 300, "max_samples": 64, "random_state": 0}
    expected = sklearn.ensemble.IsolationForest(**parameters).fit(X).score_samples(X)
    differences = IsolationForest(**parameters).fit(X).score_samples(X) - expected
    assert abs(differences.mean()) < 0.005
    assert differences.std() < 0.01


def test_scores_follow_from_the_path_lengths_in_the_single_trees():
    def estimate_depth(count):
        large = 2 * (np.log(np.maximum(count - 1, 1)) + np.euler_gamma) - 2 + 2 / count
        return np.where(count > 2, large, count - 1)

    model, lengths = IsolationForest(n_estimators=4, max_samples=40, max_features=2).fit(X), []
    members = model.estimators_, model.estimators_features_, model.estimators_samples_
    for tree, features, rows in zip(*members, strict=True):
        leaves = tree.apply(X[:, features])
        counts = np.bincount(leaves[rows], minlength=tree.tree_.node_count)
        assert (len(set(rows)), tree.get_depth()) == (40, 6)
        lengths.append(
            tree.tree_.compute_node_depths()[leaves] - 1 + estimate_depth(counts[leaves])
        )
    assert_allclose(model.score_samples(X), -(2 ** -(np.mean(lengths, 0) / estimate_depth(40))))


def test_contamination_is_the_fraction_of_outliers():
    model = IsolationForest(n_estimators=10, contamination=0.1, random_state=0)
    assert (model.fit_predict(X) == -1).sum() == 50
    assert_allclose(model.offset_, np.quantile(model.score_samples(X), 0.1))
    assert_array_equal(model.decision_function(X), model.score_samples(X) - model.offset_)


@pytest.mark.parametrize("bootstrap", [False, True])
def test_rows_are_drawn_in_proportion_to_their_weights(bootstrap):
    weights = np.tile([0, 1, 1, 3, 5], 100)
    model = IsolationForest(max_samples=30, bootstrap=bootstrap, random_state=0).fit(
        X, None, weights
    )
    samples = np.array(model.estimators_samples_)
    assert_allclose(np.bincount(samples.ravel() % 5) / samples.size, weights[:5] / 10, atol=0.03)
    assert (samples % 5).all()
    assert any(len(set(rows)) < 30 for rows in samples) == bootstrap


def test_rare_missing_and_infinite_values_are_isolated_first():
    table = np.vstack([np.ones((60, 1)), [[np.nan], [np.inf], [-np.inf]]])
    assert_array_equal(IsolationForest(random_state=0).fit_predict(table), [1] * 60 + [-1] * 3)


def test_sparse_rows_and_a_warm_start_give_the_same_forest():
    table, model = X * (X > 0), IsolationForest(n_estimators=5, random_state=0, warm_start=True)
    expected = clone(model).fit(table).score_samples(table)
    model.set_params(n_estimators=2).fit(sp.csr_array(table))
    model.set_params(n_estimators=5).fit(sp.csr_array(table))
    assert_array_equal(model.score_samples(sp.csr_array(table)), expected)
    assert len(model.estimators_samples_) == 5
