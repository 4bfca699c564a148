"""`SemiSupervisedDiscriminantAnalysis` and `estimate_priors`."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastgd
from benchmarks.semi_supervised import measure_gains, measure_prior_shift
from tests.samples import LDA, QDA, RDACV, Fisher, make_blobs

SemiSupervised = fastgd.SemiSupervisedDiscriminantAnalysis


def make_partial_labels(label_count=4, spread=2.5):
    """Return rows, labels with -1 for all but `label_count` rows of each class, the true labels and query rows."""
    X, y, queries = make_blobs((60, 60, 60), spread=spread)
    ranks = np.cumsum(y[:, None] == np.arange(3), axis=0)[np.arange(len(y)), y]
    return X, np.where(ranks <= label_count, y, -1), y, queries


def compute_reference_posteriors(X, responsibilities, queries):
    """Return the posteriors of the default model for the (n, K) `responsibilities`, with uniform priors."""
    weight_sums = responsibilities.sum(axis=0)
    covariances = np.array([np.cov(X.T, aweights=weights, ddof=0) for weights in responsibilities.T])
    pooled = np.average(covariances, axis=0, weights=weight_sums)
    ranges = np.ptp(X, axis=0)
    shrinkage = 12 / (12 + 168)
    log_densities = []
    for weights, covariance in zip(responsibilities.T, 0.8 * covariances + 0.2 * pooled, strict=True):
        scale = (1 - shrinkage) * covariance + shrinkage * np.mean(np.diag(covariance) / ranges**2) * np.diag(ranges**2)
        log_densities.append(stats.multivariate_t(np.average(X, 0, weights), scale, df=4).logpdf(queries))
    return special.softmax(np.transpose(log_densities), axis=1)


def test_iteration_matches_reference():
    X, labels, _, queries = make_partial_labels(spread=1)
    previous = SemiSupervised(max_iter=1, cautious=False).fit(X, labels)
    responsibilities = previous.predict_proba(X)
    responsibilities[responsibilities < 1e-3] = 0
    responsibilities /= responsibilities.sum(axis=1, keepdims=True)
    responsibilities[labels >= 0] = np.eye(3)[labels[labels >= 0]] * 0.5 * 168 / 12
    model = SemiSupervised(max_iter=2, cautious=False).fit(X, labels)
    assert_allclose(model.predict_proba(queries), compute_reference_posteriors(X, responsibilities, queries), atol=1e-9)


@pytest.mark.parametrize("label_count", [1, 4])
def test_transduction_keeps_labels_and_predicts_other_rows(label_count):
    X, labels, y, _ = make_partial_labels(label_count)
    model = SemiSupervised().fit(X, labels)
    assert model.n_iter_ == 3
    assert_array_equal(model.classes_, [0, 1, 2])
    assert_array_equal(model.transduction_, np.where(labels >= 0, labels, model.predict(X)))
    assert (model.transduction_ == y).mean() > 0.9


def test_fully_labeled_rows_give_the_search():
    X, y, queries = make_blobs()
    model = SemiSupervised().fit(X, y)
    assert model.n_iter_ == 0
    assert_allclose(model.predict_proba(queries), RDACV().fit(X, y).predict_proba(queries))


def test_misleading_clusters_are_rejected():
    rng = np.random.default_rng(0)
    y = np.arange(800) % 2
    X = np.column_stack([rng.choice([-5, 5], 800), 0.1 * rng.normal(size=800) + y * 0.3]) @ [[1, 1], [-0.1, 0.1]]
    labels = np.where(np.arange(800) < 60, y, -1)
    cautious, unchecked = (SemiSupervised(cautious=flag).fit(X, labels) for flag in (True, False))
    assert cautious.n_iter_ == 0
    assert cautious.score(X, y) > unchecked.score(X, y) + 0.1


@pytest.mark.parametrize("convert", [list, np.array, pd.Series, lambda y: np.array(y, object), pd.Categorical])
def test_string_labels_match_integer_labels(convert):
    X, labels, _, queries = make_partial_labels()
    model = SemiSupervised().fit(X, convert([-1 if label < 0 else "abc"[label] for label in labels]))
    assert model.classes_.tolist() == ["a", "b", "c"]
    assert_allclose(model.predict_proba(queries), SemiSupervised().fit(X, labels).predict_proba(queries))


def test_weights_equal_duplicates_in_any_order():
    X, labels, _, queries = make_partial_labels()
    rng = np.random.default_rng(0)
    weights = rng.integers(labels >= 0, 4)
    rows = rng.permutation(np.repeat(np.arange(len(X)), weights))
    weighted = SemiSupervised().fit(X, labels, weights)
    assert weighted.n_iter_ > 0
    assert_allclose(weighted.predict_proba(queries), SemiSupervised().fit(X[rows], labels[rows]).predict_proba(queries))


def test_frames_and_rasters_match_arrays():
    X, labels, _, _ = make_partial_labels()
    expected = SemiSupervised().fit(X, labels).predict_proba(X)
    frame = pd.DataFrame(X, columns=list("abcd"))
    assert_allclose(SemiSupervised().fit(frame, labels).predict_proba(frame), expected)
    raster = xr.DataArray(X.reshape(12, 15, 4), dims=("y", "x", "band")).transpose("band", ...)
    model = SemiSupervised().fit(raster, xr.DataArray(labels.reshape(12, 15), dims=("y", "x")))
    assert_allclose(model.predict_proba(raster).transpose(..., "class").values.reshape(-1, 3), expected)


@pytest.mark.parametrize("label_count", [1, 4, 60])
def test_options_survive_save_and_load(label_count, tmp_path):
    X, labels, _, queries = make_partial_labels(label_count)
    cost = [[0, 0, 0], [0, 0, 1], [0, 1, 0]]
    model = SemiSupervised(priors={0: 0.2, 1: 0.3, 2: 0.5}, cost=cost).fit(X, labels, groups=np.arange(180) % 9)
    assert_allclose(model.priors_, [0.2, 0.3, 0.5])
    assert (model.predict(queries) == 0).all()
    for statistics in (True, False):
        fastgd.save(model, tmp_path / "model", statistics=statistics)
        loaded = fastgd.load(tmp_path / "model")
        assert_array_equal(loaded.predict_proba(queries), model.predict_proba(queries))
        assert_array_equal(loaded.predict(queries), model.predict(queries))
        assert loaded.n_iter_ == model.n_iter_
        assert np.array_equal(getattr(loaded, "transduction_", None), model.transduction_) == statistics


@pytest.mark.parametrize("cautious", [True, False])
@pytest.mark.parametrize("row_count", [2, 40])
def test_unlabeled_copies_of_single_labeled_rows_are_classified(cautious, row_count):
    X = np.array([[0.0, 1], [1, 3], [5, 0]])
    y = np.arange(3 + row_count) % 3
    model = SemiSupervised(cautious=cautious).fit(X[y], np.where(np.arange(len(y)) < 3, y, -1))
    assert_array_equal(model.transduction_, y)


def test_relative_distance_matches_reference_before_and_after_saving(tmp_path):
    X, labels, _, queries = make_partial_labels()
    model = SemiSupervised(shrinkage=0).fit(X, labels)
    assert model.n_iter_ > 0
    statistics = model.statistics_
    within = statistics.scatter.sum(axis=0) / statistics.counts.sum()
    total = within + np.cov(statistics.means.T, aweights=statistics.counts, ddof=0)
    residuals = queries - np.average(statistics.means, 0, statistics.counts)
    expected = model.nearest_distance(queries) - np.vecdot(residuals @ np.linalg.inv(total), residuals)
    fastgd.save(model, tmp_path / "model")
    for estimator in (model, fastgd.load(tmp_path / "model")):
        assert_allclose(estimator.relative_distance(queries), expected, atol=1e-9)


def test_rejecting_classifier_raises_on_unlabeled_rows():
    X, labels, _, _ = make_partial_labels()
    with pytest.raises(ValueError, match="drop any unlabeled rows"):
        fastgd.RejectingClassifier(SemiSupervised()).fit(X, labels)


def test_too_few_labeled_classes_raise():
    X, y, _ = make_blobs()
    with pytest.raises(ValueError, match="-1 marks an unlabeled row"):
        SemiSupervised().fit(X, np.where(y == 0, 1, -1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "min_gain"), [("optdigits", 0.04), ("sat", 0), ("letter", -0.02), ("vowel", -0.05), ("strawberry", -0.05)]
)
def test_gain_over_search_on_real_data(load_dataset, name, min_gain):
    X, y, _, _ = load_dataset(name)
    assert np.mean([measure_gains(X, y, 4, seed, ["fastgd"])[1] for seed in range(5)]) > min_gain


def test_estimated_priors_maximize_the_likelihood():
    X, y, _ = make_blobs((300, 200, 100))
    model = QDA().fit(X, y)
    queries = X[(y > 0) | (np.arange(600) % 5 == 0)]
    likelihoods = model.predict_proba(queries) / model.priors_
    optimum = optimize.minimize(lambda logits: -np.log(likelihoods @ special.softmax(logits)).sum(), np.zeros(3))
    assert_allclose(fastgd.estimate_priors(model, queries), special.softmax(optimum.x), atol=1e-5)


def test_estimated_priors_do_not_depend_on_the_container():
    X, y, _ = make_blobs((60, 60, 60))
    model = LDA().fit(X, y)
    weights = np.arange(180) % 3 * (y + 1)
    expected = fastgd.estimate_priors(model, X.repeat(weights, axis=0))
    raster = xr.DataArray(X.reshape(12, 15, 4), dims=("y", "x", "band")).transpose("band", ...)
    masked = np.ma.masked_where(np.tile(weights[:, None] == 0, 4), X)
    for rows, row_weights in [
        (masked, np.maximum(weights, 1)),
        (da.from_array(X, (50, 4)), weights),
        (raster, xr.DataArray(weights.reshape(12, 15), dims=("y", "x")).T),
    ]:
        assert_allclose(fastgd.estimate_priors(model, rows, row_weights), expected, atol=1e-7)
    pipeline = make_pipeline(StandardScaler(), LDA()).fit(X, y)
    assert_allclose(fastgd.estimate_priors(pipeline, X, weights), expected, atol=1e-7)


def test_class_with_zero_prior_is_not_counted():
    X, y, _ = make_blobs()
    proportions = fastgd.estimate_priors(LDA(priors=[0.5, 0, 0.5]).fit(X, y), X)
    assert proportions[1] == 0
    assert_allclose(proportions.sum(), 1)


def test_estimate_priors_raises_on_invalid_input():
    X, y, _ = make_blobs()
    with pytest.raises(TypeError, match="predict_proba"):
        fastgd.estimate_priors(Fisher().fit(X, y), X)
    with pytest.raises(ValueError, match="no rows to count"):
        fastgd.estimate_priors(LDA().fit(X, y), X, np.zeros(len(X)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sat", "letter", "vowel"])
def test_estimated_priors_improve_accuracy_under_shift(data_directory, name):
    original, estimated, _ = measure_prior_shift(data_directory, name, 0)
    assert estimated > original
