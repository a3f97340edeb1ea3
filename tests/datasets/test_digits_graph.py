import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dmlstats.datasets import load_digits_graph
from tests.neighbors.reference import find_exact_neighbors


@pytest.mark.parametrize("k", [1, 5])
def test_the_digits_graph_joins_each_image_to_its_neighbors(k):
    digits = load_digits_graph(k)
    squared_distances, rows = find_exact_neighbors(digits.data, digits.data, k, "sqeuclidean")
    assert_array_equal(digits.indices, rows)
    assert_array_equal(digits.indices[:, 0], np.arange(1797))
    assert_array_equal(digits.squared_distances, squared_distances)
    directed = np.zeros((1797, 1797))
    np.put_along_axis(directed, rows, squared_distances, 1)
    expected = np.maximum(directed, directed.T)
    assert digits.graph.format == "coo"
    assert_array_equal((digits.graph.row, digits.graph.col), expected.nonzero())
    assert_array_equal(digits.graph.data, expected[expected > 0])


def test_the_initial_embedding_is_seeded():
    first, repeated, other = (load_digits_graph(1, random_state=s).embedding for s in (0, 0, 1))
    assert first.shape == (1797, 2)
    assert first.std() == pytest.approx(1e-4, rel=0.1)
    assert_array_equal(first, repeated)
    assert (first != other).all()


@pytest.mark.parametrize("k", [0, 1798])
def test_an_impossible_number_of_neighbors_is_rejected(k):
    with pytest.raises(ValueError, match="n_neighbors"):
        load_digits_graph(k)
