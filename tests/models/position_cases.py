"""Fitted `PerPosition` models of every layout, each with query rows."""

import numpy as np
from scipy import sparse

from fastgd import MahalanobisDetector as Detector
from fastgd import PerPosition
from tests.samples import LDA, QDA, RDA, make_epochs


def add_degenerate_columns(X, y):
    """Make position 2 constant, and put a constant, a redundant and a separating column at positions 4, 5 and 6."""
    X[:, :, 2] = 1
    X[:, 3, 4] = 0
    X[:, 4, 5] = X[:, 2, 5] + X[:, 0, 5]
    X[:, 2, 6] = y


def _fit_degenerate(estimator, n=90, labels=(0, 1, 2), class_offset=0.0):
    """Return a model of 3 x 7 positions with degenerate columns, and query rows."""
    X, y, queries = make_epochs(n, 5, 21, len(labels))
    add_degenerate_columns(X, y)
    queries[:, :, 2] = 1
    queries[:, 3, 4] = 0
    queries[:, 2, 6] = np.arange(len(queries)) % len(labels)
    X[y == 2] += class_offset
    return PerPosition(estimator).fit(X.reshape(n, 5, 3, 7), np.array(labels)[y]), queries.reshape(-1, 5, 3, 7)


def _fit_searchlight(estimator):
    X, y, queries = make_epochs(90, 20, 1, 2)
    neighborhoods = sparse.csr_array(np.tri(20)[[8, 0, 19, 2, 9, 1, 17, 4], ::-1])
    return PerPosition(estimator, neighborhoods).fit(X[:, :, 0], y), queries[:, :, 0]


def _fit_stream(estimator):
    X, y, queries = make_epochs(90, 4, 9, 3)
    return PerPosition(estimator).partial_fit(X, y + (y > 0), classes=range(4)), queries


def _fit_float32(estimator, offset=0):
    X, y, queries = make_epochs(90, 4, 19, 3)
    return PerPosition(estimator).fit((X + offset).astype("f4"), y), (queries + offset).astype("f4")


CASES = {
    "lda": lambda: _fit_degenerate(LDA(shrinkage=0.1), labels=(3, 5, 7, 8, 9)),
    "two classes": lambda: _fit_degenerate(LDA(), labels=(False, True)),
    "far classes": lambda: _fit_degenerate(LDA(), class_offset=1e5),
    "qda": lambda: _fit_degenerate(QDA(), labels=("ant", "bee", "cat")),
    "repaired": lambda: _fit_degenerate(QDA(), n=21),
    "automatic": lambda: _fit_degenerate(QDA(shrinkage="auto")),
    "tails": lambda: _fit_degenerate(RDA(0.5, 0.1, df=4, temperature=2)),
    "shared tails": lambda: _fit_degenerate(RDA(1, 0, df=4)),
    "prices": lambda: _fit_degenerate(LDA(shrinkage=0.1, cost=[[0, 1, 1], [9, 0, 9], [1, 2, 0]])),
    "prior of zero": lambda: _fit_degenerate(QDA(priors=[0, 0.4, 0.6])),
    "class without rows": lambda: _fit_stream(QDA()),
    "linear class without rows": lambda: _fit_stream(LDA()),
    "detector": lambda: _fit_degenerate(Detector(0.3)),
    "shrunk detector": lambda: _fit_degenerate(Detector(0.3, reg_param=0.01)),
    "linear searchlight": lambda: _fit_searchlight(LDA()),
    "quadratic searchlight": lambda: _fit_searchlight(QDA()),
    "detecting searchlight": lambda: _fit_searchlight(Detector(0.3, shrinkage=0.1)),
    "float32": lambda: _fit_float32(QDA()),
    "float32 far from zero": lambda: _fit_float32(LDA(), 1e5),
    "float32 detector": lambda: _fit_float32(Detector(0.3)),
}
_METHODS = "predict decision_function predict_proba predict_log_proba mahalanobis score_samples p_values"


def get_position_methods(model):
    return [name for name in _METHODS.split() if hasattr(model, name)]
