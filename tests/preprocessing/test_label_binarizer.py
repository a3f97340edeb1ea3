import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import preprocessing as reference

from dmlstats.preprocessing import LabelBinarizer, label_binarize
from tests.estimator.estimator_registry import to_dense_array
from tests.input_formats import make_dask_frame

INDICATORS = np.array([[0, 1, 1], [0, 0, 0], [1, 0, 0]])
TARGETS = {
    "one class": np.array([4, 4]),
    "binary": np.array(["yes", "no", "yes"]),
    "multiclass": np.array([7, -1, 3, 7], np.int32),
    "multilabel": INDICATORS,
    "sparse": sparse.csr_array(INDICATORS),
}


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize(
    "options", [{}, {"neg_label": -2, "pos_label": 0}, {"pos_label": 3, "sparse_output": True}]
)
def test_indicators_agree_with_scikit_learn(kind, options):
    y = TARGETS[kind]
    model, expected = LabelBinarizer(**options).fit(y), reference.LabelBinarizer(**options).fit(y)
    assert (model.y_type_, model.sparse_input_) == (expected.y_type_, expected.sparse_input_)
    assert_array_equal(model.classes_, expected.classes_, strict=True)
    actual = model.transform(y)
    assert sparse.issparse(actual) == model.sparse_output
    assert_array_equal(to_dense_array(actual), to_dense_array(expected.transform(y)), strict=True)
    restored = model.inverse_transform(actual)
    assert sparse.issparse(restored) == sparse.issparse(y)
    assert_array_equal(to_dense_array(restored), to_dense_array(y))


def test_every_input_format_gives_the_same_indicators(input_format):
    y = np.arange(20) % 3
    _, labels = input_format(np.ones((20, 4)), y)
    assert_array_equal(to_dense_array(LabelBinarizer().fit_transform(labels)), np.eye(3)[y])


def test_partitions_that_lack_classes_get_all_columns():
    y = pd.Series(list("aabbc"), index=[9, 8, 7, 6, 5])
    model = LabelBinarizer()
    result = model.fit_transform(make_dask_frame((2, 0, 3), y))
    pd.testing.assert_frame_equal(result.compute(), pd.get_dummies(y, dtype=int))
    assert model.inverse_transform(result).compute().tolist() == y.tolist()


def test_explicit_classes_keep_their_order_and_unknown_labels_are_negative():
    assert label_binarize([1, 5, 6], classes=[6, 2, 1]).tolist() == [[0, 0, 1], [0] * 3, [1, 0, 0]]
    assert label_binarize(list("abc"), classes=["b", "a"]).tolist() == [[1], [0], [0]]


def test_scores_are_inverted_by_their_maximum_or_a_threshold():
    assert LabelBinarizer().fit(list("abc")).inverse_transform([[0.1, 0.7, 0.2]]).tolist() == ["b"]
    binary = LabelBinarizer().fit(list("ab"))
    assert binary.inverse_transform([0.3, -0.1], threshold=0).tolist() == ["b", "a"]


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, [0.5, 1.0], "continuous"),
        ({}, ["a", None], "missing values"),
        ({}, [[0, 2], [1, 1]], "only 0 and 1, but it has 2"),
        ({}, np.arange(10_001), "over 10,000 classes"),
        ({"neg_label": 1}, [0, 1], "strictly less"),
        ({"neg_label": -1, "sparse_output": True}, [0, 1], "zero neg_label"),
    ],
)
def test_bad_input_is_named(options, y, message):
    with pytest.raises(ValueError, match=message):
        LabelBinarizer(**options).fit(y)
