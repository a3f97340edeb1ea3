"""Documents in pipelines, searches and `fit_together`."""

import importlib
import pickle
import re
from pathlib import Path

import dask
import dask.bag as db
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn.calibration
import sklearn.model_selection
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.feature_extraction import text as reference
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import LinearSVC

import dmlstats
from dmlstats.calibration import CalibratedClassifierCV
from dmlstats.compose import TransformedTargetRegressor, make_column_transformer
from dmlstats.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfVectorizer
from dmlstats.linear_model import Ridge
from dmlstats.model_selection import GridSearchCV, KFold, cross_val_predict, cross_validate
from dmlstats.naive_bayes import MultinomialNB
from dmlstats.pipeline import make_pipeline
from tests.estimator.estimator_registry import to_dense_array
from tests.feature_extraction.corpus import DOCUMENTS, TABLE, UNSEEN
from tests.input_formats import make_dask_frame, make_ragged_lengths

Y = TABLE["label"].to_numpy()


def create_model(library, layout):
    def load(name):
        return importlib.import_module(f"{library}.{name}")

    text, pipeline = load("feature_extraction.text"), load("pipeline")
    hashing = text.HashingVectorizer(n_features=2**15, alternate_sign=False)
    steps = {
        "single": [text.TfidfVectorizer(min_df=2)],
        "chain": [hashing, text.TfidfTransformer()],
        "union": [pipeline.make_union(text.CountVectorizer(analyzer="char"), hashing)],
        "columns": [
            load("compose").ColumnTransformer(
                [
                    ("text", text.TfidfVectorizer(min_df=2), "review"),
                    ("size", load("preprocessing").MaxAbsScaler(), ["length"]),
                ]
            )
        ],
        "wide columns": [
            load("compose").make_column_transformer((hashing, "review"), remainder="passthrough")
        ],
    }[layout]
    return pipeline.make_pipeline(*steps, load("naive_bayes").MultinomialNB())


def to_dask(table):
    return make_dask_frame(make_ragged_lengths(len(table)), table)


@pytest.mark.parametrize("layout", ["single", "chain", "union"])
def test_a_pipeline_takes_documents(layout):
    expected = create_model("sklearn", layout).fit(DOCUMENTS, Y)
    for X, y in [
        (iter(DOCUMENTS), Y),
        (pl.Series("text", DOCUMENTS), Y),
        (db.from_sequence(DOCUMENTS, npartitions=2), Y),
        (to_dask(TABLE["review"]), to_dask(TABLE["label"])),
        (to_dask(TABLE[["review", "label"]]), "label"),
    ]:
        model = create_model("dmlstats", layout).fit(X, y)
        for unseen in iter(UNSEEN), to_dask(pd.Series(UNSEEN, name="other")):
            actual = to_dense_array(model.predict_proba(unseen))
            assert_allclose(actual, expected.predict_proba(UNSEEN))
    assert model.score(TABLE, "label") == pytest.approx(expected.score(DOCUMENTS, Y))
    assert_allclose(
        clone(model[:-1]).fit_transform(iter(DOCUMENTS)).sum(axis=1),
        expected[:-1].transform(DOCUMENTS).sum(axis=1),
    )


@pytest.mark.parametrize("layout", ["columns", "wide columns"])
def test_a_column_transformer_selects_the_documents(layout, on_cluster):
    expected = create_model("sklearn", layout).fit(features := TABLE.drop(columns="label"), Y)
    nullable = TABLE.astype({"length": "Float64"})
    for X in nullable, pl.from_pandas(TABLE).lazy(), to_dask(TABLE), to_dask(TABLE).persist():
        model = create_model("dmlstats", layout).fit(X, "label")
        assert model[0].sparse_output_
        assert model[0].output_indices_ == expected[0].output_indices_
        assert_allclose(model[-1].feature_log_prob_, expected[-1].feature_log_prob_)
    assert_allclose(to_dense_array(model.predict_proba(X)), expected.predict_proba(features))
    if layout == "columns":
        assert_array_equal(model[0].get_feature_names_out(), expected[0].get_feature_names_out())


def test_the_density_of_the_counts_selects_the_output_format():
    columns = make_column_transformer((CountVectorizer(max_features=2), "review"))
    expected = reference.CountVectorizer(max_features=2).fit_transform(DOCUMENTS).toarray()
    assert np.count_nonzero(expected) > 0.3 * expected.size
    assert_array_equal(columns.fit_transform(TABLE), expected, strict=True)


def test_wide_output_stores_no_names_but_has_them():
    columns = make_column_transformer((HashingVectorizer(n_features=2**15), "review")).fit(TABLE)
    assert len(pickle.dumps(columns)) < 5000
    assert columns.get_feature_names_out()[-1] == "hashingvectorizer__x32767"


def test_steps_add_their_passes_and_equal_vectorizers_share_one(recorded_passes):
    create_model("dmlstats", "columns").fit(TABLE, "label")
    create_model("dmlstats", "wide columns").fit(TABLE, "label")
    assert list(map(len, recorded_passes)) == [2, 1, 1]
    recorded_passes.clear()
    counts, weights = dmlstats.fit_together(
        [CountVectorizer(), TfidfVectorizer(min_df=9)], DOCUMENTS
    )
    assert list(map(len, recorded_passes)) == [1]
    assert counts.vocabulary_ == reference.CountVectorizer().fit(DOCUMENTS).vocabulary_
    assert weights.vocabulary_ == reference.CountVectorizer(min_df=9).fit(DOCUMENTS).vocabulary_


@pytest.mark.parametrize("convert", [list, pd.Series, lambda values: to_dask(pd.Series(values))])
def test_a_folds_vocabulary_comes_from_its_training_rows(convert):
    # Equal up to a null character, where a comparison of C strings would end.
    documents = [f"\0 only{index} {document}" for index, document in enumerate(DOCUMENTS)]
    model, cv = make_pipeline(TfidfVectorizer(), MultinomialNB()), KFold(3, shuffle=True)
    cv.random_state, X = 0, convert(documents)
    results = cross_validate(model, X, Y, cv=cv, return_estimator=True, return_indices=True)
    for fitted, train in zip(results["estimator"], results["indices"]["train"], strict=True):
        expected = reference.TfidfVectorizer().fit([documents[i] for i in to_dense_array(train)])
        assert fitted[0].vocabulary_ == expected.vocabulary_
        assert_allclose(fitted[0].idf_, expected.idf_)


@pytest.mark.parametrize("layout", ["single", "columns"])
def test_a_search_has_scikit_learns_scores(layout, on_cluster):
    prefix = "tfidfvectorizer" if layout == "single" else "columntransformer__text"
    grid = {f"{prefix}__min_df": [1, 4], f"{prefix}__ngram_range": [(1, 1), (1, 2)]}
    X = TABLE["review"] if layout == "single" else TABLE[["review", "length"]]
    options = {"cv": 2, "scoring": "neg_log_loss"}
    expected = sklearn.model_selection.GridSearchCV(
        create_model("sklearn", layout), grid, **options
    )
    expected.fit(X, Y)
    for table in X, to_dask(X).persist():
        search = GridSearchCV(create_model("dmlstats", layout), grid, **options).fit(table, Y)
        assert_allclose(*(s.cv_results_["mean_test_score"] for s in (search, expected)))
        assert search.score(table, Y) == pytest.approx(expected.score(X, Y))


def test_meta_estimators_take_documents():
    model, expected = create_model("dmlstats", "single"), create_model("sklearn", "single")
    cv = sklearn.model_selection.KFold(3, shuffle=True, random_state=0)
    assert_array_equal(
        cross_val_predict(model, DOCUMENTS, Y, cv=cv),
        sklearn.model_selection.cross_val_predict(expected, DOCUMENTS, Y, cv=cv),
    )
    assert_allclose(
        CalibratedClassifierCV(model, cv=2).fit(DOCUMENTS, Y).predict_proba(UNSEEN),
        sklearn.calibration.CalibratedClassifierCV(expected, cv=2)
        .fit(DOCUMENTS, Y)
        .predict_proba(UNSEEN),
        atol=1e-4,
    )
    regressor = make_pipeline(CountVectorizer(), Ridge())
    wrapped = TransformedTargetRegressor(regressor, func=np.log1p, inverse_func=np.expm1)
    assert_allclose(
        wrapped.fit(DOCUMENTS, Y).predict(UNSEEN),
        np.expm1(regressor.fit(DOCUMENTS, np.log1p(Y)).predict(UNSEEN)),
    )


def test_steps_of_other_libraries_precede_and_follow_a_vectorizer():
    expected = create_model("sklearn", "single").fit([d[::-1] for d in DOCUMENTS], Y)
    expected = expected.predict_proba([document[::-1] for document in DOCUMENTS])
    for function, X in [
        (lambda documents: [document[::-1] for document in documents], DOCUMENTS),
        (lambda series: series.str[::-1], to_dask(TABLE["review"])),
    ]:
        steps = FunctionTransformer(function), TfidfVectorizer(min_df=2), MultinomialNB()
        assert_allclose(to_dense_array(make_pipeline(*steps).fit(X, Y).predict_proba(X)), expected)
    frozen = FrozenEstimator(TfidfVectorizer().fit(UNSEEN))
    matrix = reference.TfidfVectorizer().fit(UNSEEN).transform(DOCUMENTS)
    for last in LinearSVC(random_state=0), MultinomialNB():
        for first in frozen, TfidfVectorizer(vocabulary=frozen.vocabulary_):
            model = make_pipeline(first, clone(last)).fit(DOCUMENTS, Y)
            features = matrix if first is frozen else first.transform(DOCUMENTS)
            assert_array_equal(model.predict(DOCUMENTS), last.fit(features, Y).predict(features))


@pytest.mark.parametrize("layout", ["columns", "wide columns"])
def test_documents_stay_on_the_host_when_blocks_are_on_a_gpu(cuda, layout):
    table, options = TABLE.assign(w=1.0 + Y), {"cv": 2, "scoring": "neg_log_loss"}
    model = create_model("dmlstats", layout)
    expected = cross_validate(model, table, "label", sample_weight="w", **options)
    with dask.config.set({"dmlstats.device": "cuda"}):
        actual = cross_validate(model, table, "label", sample_weight="w", **options)
    assert_allclose(actual["test_score"], expected["test_score"])


def test_the_manuals_example_predicts_its_reviews():
    page, namespace = (Path(__file__).parents[2] / "docs" / "text.md").read_text("utf-8"), {}
    exec(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)[0], namespace)
    table = namespace["table"]
    assert_array_equal(namespace["model"].predict(table), table["liked"])
    assert_array_equal(namespace["hashed"].predict(table["review"]), table["liked"])
