"""Seeded test data, and the estimator factories over which the shared tests are parametrized."""

import numpy as np
import pytest

import fastgd

QDA = fastgd.QuadraticDiscriminantAnalysis
LDA = fastgd.LinearDiscriminantAnalysis
RDA = fastgd.RegularizedDiscriminantAnalysis
RDACV = fastgd.RegularizedDiscriminantAnalysisCV
MQDF = fastgd.ModifiedQuadraticDiscriminant
MDA = fastgd.MixtureDiscriminantAnalysis
Fisher = fastgd.FisherDiscriminant
Distance = fastgd.MahalanobisClassifier

# Classifiers with one Gaussian a class: those that are invariant to column scales, those with `partial_fit`, and all.
SCALE_INVARIANT_CLASSIFIERS = {
    "qda": QDA,
    "lda": LDA,
    "distance": Distance,
    "fisher": Fisher,
    "pooled": lambda: RDA(0.4),
}
STREAMING_CLASSIFIERS = SCALE_INVARIANT_CLASSIFIERS | {
    "rda": lambda: RDA(0.3, 0.2),
    "diagonal": lambda: RDA(0.0, 1.0, "diagonal"),
}
DISCRIMINANT_CLASSIFIERS = STREAMING_CLASSIFIERS | {
    "mqdf": lambda: MQDF(2),
    "cv": lambda: RDACV((0.0, 1.0), (0.0, 0.5), cv=2),
}
PROBABILISTIC_CLASSIFIERS = {name: make for name, make in DISCRIMINANT_CLASSIFIERS.items() if name != "fisher"}

# Every registered estimator. Each one fits X of shape (n, d) with labels y, and works with `scores` and `methods_of`.
ALL_ESTIMATORS = DISCRIMINANT_CLASSIFIERS | {
    "mixture": lambda: MDA(2),
    "gmm": lambda: fastgd.GaussianMixture(2, random_state=0),
    "semi": fastgd.SemiSupervisedDiscriminantAnalysis,
    "detector": fastgd.MahalanobisDetector,
    "rejecting": lambda: fastgd.RejectingClassifier(QDA(), 0.1, cv=3),
    "positions": lambda: fastgd.PerPosition(QDA()),
    "stepwise": fastgd.StepwiseSelector,
}

INPUT_SCALE_CLASSIFIERS = {  # on wide data, their score functions have a per-class input scale
    "blend": lambda: RDA(0.5, 0.3, "diagonal"),
    "student blend": lambda: RDA(0.1, 0.01, "diagonal", df=5),
    "pinv blend": lambda: RDA(0.5, 0.3, "diagonal", singular="pinv"),
}
LONG_TAILED_CLASS_SIZES = (2, 1, 3) * 12 + (50,)  # class sizes whose factors are split into row blocks on wide data
PREDICTION_METHODS = (
    "predict",
    "predict_proba",
    "predict_log_proba",
    "decision_function",
    "mahalanobis",
    "score_samples",
)


def parametrize_estimators(factories):
    """Return a decorator that parametrizes a test's argument `make` over a dict of estimator factories."""
    return pytest.mark.parametrize("make", factories.values(), ids=factories)


def omit_factories(factories, *names):
    """Return a copy of the dict `factories` without the keys `names`, which must exist."""
    assert set(names) <= set(factories)
    return {name: make for name, make in factories.items() if name not in names}


def get_prediction_methods(model):
    """Return the names of the methods of `model` that map X to one output for each row."""
    return [
        name
        for name in (*PREDICTION_METHODS, "transform", "nearest_distance", "relative_distance")
        if hasattr(model, name)
    ]


def compute_scores(model, X):
    """Return the first of `predict_proba(X)`, `decision_function(X)` and `transform(X)` that `model` has."""
    method = next(name for name in ("predict_proba", "decision_function", "transform") if hasattr(model, name))
    return getattr(model, method)(X)


def make_blobs(sizes=(30, 24, 36), d=4, queries=25, spread=1.0, seed=0):
    """Return shuffled rows (n, d), labels (n,) and query rows (`queries`, d) from overlapping correlated Gaussians."""
    rng = np.random.default_rng(seed)
    means = spread * rng.standard_normal((len(sizes), d))
    mixing_matrices = np.eye(d) + rng.standard_normal((len(sizes), d, d)) / (4 * np.sqrt(d))

    def draw_rows(labels):
        rows = rng.standard_normal((len(labels), d))
        for k in np.unique(labels):
            rows[labels == k] = rows[labels == k] @ mixing_matrices[k] + means[k]
        return rows

    y = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return draw_rows(y), y, draw_rows(np.arange(queries) % len(sizes))


def make_wide_data(sizes=(6, 9, 5), d=2000, seed=0):
    """Return rows (n, d), labels (n,) and query rows (n, d) from spherical Gaussians, with n < d by default."""
    rng = np.random.default_rng(seed)
    y = np.repeat(np.arange(len(sizes)), sizes)
    means = rng.standard_normal((len(sizes), d))
    return means[y] + rng.standard_normal((len(y), d)), y, means[y] + rng.standard_normal((len(y), d))


def append_columns(X, *columns):
    """Return X with `columns` appended. Each is a scalar or has shape (n,)."""
    return np.column_stack([X, *(np.broadcast_to(column, len(X)) for column in columns)])


def make_epochs(n, d, positions, classes):
    """Return X (n, d, positions) with correlated columns of unequal scales, labels (n,) and 13 query rows."""
    rng = np.random.default_rng(0)
    y = np.arange(n + 13) % classes
    X = rng.normal(size=(n + 13, d, positions)) + 0.5 * rng.normal(size=(classes, d, positions))[y]
    X *= rng.uniform(0.5, 3, (d, 1))
    X[:, 1] += 3 * X[:, 0]
    return X[:n] + 5, y[:n], X[n:] + 5
