"""The interface and the threshold of `RejectingClassifier`."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neighbors import NearestCentroid
from sklearn.utils import estimator_checks

import fastgd
from fastgd import RejectingClassifier
from fastgd.models.selection.thresholds import estimate_threshold
from tests.samples import LDA, MQDF, QDA, RDA, Fisher, make_blobs

pytestmark = pytest.mark.filterwarnings("ignore:X has too few rows")
CLASS_NAMES = np.array(["ash", "elm", "oak"])


class CentroidClassifier(NearestCentroid):
    def mahalanobis(self, X):
        return np.square(X[:, None] - self.centroids_).sum(axis=2)


def make_data_with_unknown_rows():
    X, y, queries = make_blobs((100, 100, 100), queries=24)
    queries[:6] += 40
    return X, y, 0.5 * queries, np.arange(24) < 6


# scikit-learn's checks need a label for every row, hence the tiny rate.
@estimator_checks.parametrize_with_checks([RejectingClassifier(QDA(reg_param=0.01), 1e-6, cv=3)])
def test_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
@pytest.mark.parametrize("estimator", [QDA(), LDA(), RDA(0.5, 0.3), MQDF(3), CentroidClassifier()], ids=repr)
@pytest.mark.parametrize(("size", "d", "df"), [(80, 4, 2), (45, 30, 5), (30, 120, np.inf)])
def test_rejection_rate_matches_parameter(estimator, size, d, df):
    rejection_rates = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        y = np.arange(3 * size + 900) % 3
        X = rng.standard_t(min(df, 1e9), (len(y), d)) + y[:, None]
        rejection_rates.append(RejectingClassifier(estimator, 0.1).fit(X[900:], y[900:]).predict(X[:900]).mask.mean())
    assert 0.07 < np.mean(rejection_rates) < 0.13


def test_threshold_matches_weibull_quantile():
    distances = np.random.default_rng(0).random(50)
    counts = np.arange(50) % 3 + 1.0
    expected = np.quantile(distances.repeat(counts.astype(int)), 0.877, method="weibull")
    assert_allclose(estimate_threshold(distances, counts, 0.123), expected)


@pytest.mark.parametrize(
    ("classes", "unknown", "kind"),
    [
        (CLASS_NAMES, "none of these", "U"),
        (CLASS_NAMES, -1, "O"),
        (np.arange(3), "none", "O"),
        (np.arange(3, dtype=np.uint8), -1, "i"),
        (np.array([1, 2, 2**63 + 1], np.uint64), -1, "O"),
    ],
)
def test_rejected_rows_are_masked_or_labeled_unknown(classes, unknown, kind):
    X, y, queries, is_unknown = make_data_with_unknown_rows()
    model = RejectingClassifier(QDA()).fit(X, classes[y])
    expected = QDA().fit(X, classes[y]).predict(queries)
    masked = model.predict(queries)
    filled = model.set_params(unknown=unknown).predict(queries)
    assert_array_equal(masked.mask, is_unknown)
    assert_array_equal(masked.compressed(), expected[~is_unknown])
    assert not set(masked.data[is_unknown].tolist()) & set(classes.tolist())
    assert (filled.dtype.kind, filled.tolist()) == (kind, [unknown] * 6 + expected[6:].tolist())


def test_score_counts_rejection_only_for_unknown_label():
    X, y, queries, is_unknown = make_data_with_unknown_rows()
    model = RejectingClassifier(QDA()).fit(X, y)
    y_test = model.estimator_.predict(queries)
    assert model.score(queries, y_test) == 0.75
    assert model.set_params(unknown=-1).score(queries, np.where(is_unknown, -1, y_test)) == 1


def test_predictions_agree_across_containers_and_saved_files(tmp_path):
    X, y, queries, _ = make_data_with_unknown_rows()
    model = RejectingClassifier(QDA()).fit(X, CLASS_NAMES[y])
    names = list("abcd")
    expected = model.predict(queries).reshape(4, 6).tolist()
    image = queries.reshape(4, 6, 4)
    assert model.predict(da.from_array(image, 2)).compute().tolist() == expected
    assert (
        RejectingClassifier(QDA()).fit(X.reshape(15, 20, 4), CLASS_NAMES[y].reshape(15, 20)).predict(image).tolist()
        == expected
    )
    assert model.set_params(unknown="?").predict(np.ma.masked_all((2, 4))).mask.all()

    frame_model = RejectingClassifier(QDA()).fit(pd.DataFrame(X, columns=names), CLASS_NAMES[y])
    fastgd.save(frame_model, tmp_path / "model.npz")
    loaded = fastgd.load(tmp_path / "model.npz")
    assert loaded.predict(pd.DataFrame(queries, columns=names)).reshape(4, 6).tolist() == expected
    assert (loaded.threshold_, loaded.feature_names_in_.tolist()) == (frame_model.threshold_, names)


def test_groups_raise_threshold_for_near_duplicates():
    X, y, _ = make_blobs((20, 20, 20), 10)
    jitter = np.random.default_rng(0).normal(0, 1e-3, (300, 10))  # exact copies would need no groups
    repeated = X.repeat(5, axis=0) + jitter, y.repeat(5)
    ungrouped = RejectingClassifier(QDA(), 0.1).fit(*repeated)
    assert (
        RejectingClassifier(QDA(), 0.1).fit(*repeated, groups=np.arange(300) // 5).threshold_ > 2 * ungrouped.threshold_
    )


def test_singleton_class_is_accepted():
    X, y, _ = make_blobs((50, 50, 1), spread=20)
    assert RejectingClassifier(LDA()).fit(X, y).predict(X[y == 2]).tolist() == [2]


def test_invalid_arguments_raise_or_warn():
    X, y, _ = make_blobs()
    for model, rows, message in (
        (RejectingClassifier(Fisher()), X, "nearest_distance"),
        (RejectingClassifier(QDA(), 0), X, "rate"),
        (RejectingClassifier(QDA(), unknown=2), X, "no class has"),
        (RejectingClassifier(QDA()), da.from_array(X), "in memory"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            model.fit(rows, y)
    with pytest.warns(UserWarning, match="about 0.011 of the"):
        RejectingClassifier(QDA(), 0.001).fit(X, y)
