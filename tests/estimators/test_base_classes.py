"""The infrastructure that the estimators share: docstring entries, query getters and cross-validation fits."""

import inspect
import pickle
import warnings

import dask.array as da
import pytest
from numpy.testing import assert_allclose

import fastgd
from fastgd.registry import ESTIMATORS
from tests.samples import LDA, QDA, make_blobs


@pytest.mark.parametrize("name", ESTIMATORS)
def test_docstrings_have_no_unexpanded_placeholder(name):
    cls = getattr(fastgd, name)
    docstrings = [inspect.getdoc(member) or "" for _, member in inspect.getmembers(cls, inspect.isroutine)]
    assert [docstring for docstring in [inspect.getdoc(cls), *docstrings] if "\n$" in docstring] == []


@pytest.mark.parametrize("missing", ["raise", "marginalize"])
@pytest.mark.parametrize("method", ["predict", "predict_proba", "transform", "relative_distance", "p_values"])
def test_dask_graph_survives_standard_pickle(method, missing):
    X, y, queries = make_blobs()
    evaluate = getattr(LDA(missing=missing).fit(X, y), method)
    restored = pickle.loads(pickle.dumps(evaluate(da.from_array(queries, chunks=10))))
    assert_allclose(restored.compute(), evaluate(queries))


def test_rejecting_classifier_warns_only_of_repairs_in_the_full_fit():
    X, y, _ = make_blobs((30, 30), d=12)
    with warnings.catch_warnings(action="error", category=fastgd.RepairWarning):
        model = fastgd.RejectingClassifier(QDA(), 0.1, cv=2).fit(X, y)
    assert model.distance_estimator_.repaired_.all()
    assert not model.estimator_.repaired_.any()

    X, y, _ = make_blobs((16, 16), d=12)
    with pytest.warns(fastgd.RepairWarning, match="16 rows") as records:
        fastgd.RejectingClassifier(QDA(), 0.1, cv=2).fit(X, y)
    assert len(records) == 1
