"""Holdout units, and their effect on the grid search and the mixture."""

import math

import numpy as np
import pandas as pd
import pytest
import sklearn
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_wine, make_moons
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, KFold, cross_validate
from sklearn.pipeline import make_pipeline

from fastgd.models.selection.extreme_values import find_extreme_rows
from fastgd.models.selection.hashing import hash_rows
from fastgd.models.selection.splits import find_holdout_units
from fastgd.validation.rows import to_rows
from tests.samples import LDA, MDA, RDACV, make_blobs

ESTIMATORS = {
    "leave-one-out": lambda **options: RDACV(**options),
    "folds": lambda **options: RDACV(cv=3, **options),
    "mixture": lambda **options: MDA(**options),
}
parametrize_tuned_estimators = pytest.mark.parametrize("make_estimator", ESTIMATORS.values(), ids=ESTIMATORS)


def make_binary_table(row_count, feature_count, flip_rate):
    """Return columns that are noisy copies of one latent bit, which agrees with the label in 80% of the rows."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=row_count)
    latent = y ^ (rng.random(row_count) < 0.2)
    return (latent[:, None] ^ (rng.random((row_count, feature_count)) < flip_rate)).astype(float), y


def test_hash_depends_only_on_values():
    X = np.array([[0.0, 1, 2], [1, 0, 2], [np.nan, 1, 2], [0, -1, -2]])
    expected = hash_rows(to_rows(X))
    assert len(set(expected)) == 4
    other_signs = np.where(X == 0, -0.0, np.where(np.isnan(X), -np.nan, X))
    for variant in (np.asfortranarray(X), X.astype("f4"), pd.DataFrame(X), other_signs):
        assert_array_equal(hash_rows(to_rows(variant)), expected)
    assert_array_equal(hash_rows(to_rows(X[[3, 0]].astype("i1"))), expected[[3, 0]])


def test_hash_matches_integer_reference():
    """Saved detectors hold hashes, so the formula must not change."""

    def mix_bits(word):
        word = (word ^ word >> 32) * 0x9E3779B97F4A7C15 % 2**64
        return word ^ word >> 32

    X = np.array([[0.0, 1, 2], [-1.5, 1e300, 7]])
    multipliers = (np.random.default_rng(0).integers(2**64, size=3, dtype=np.uint64) | np.uint64(1)).tolist()
    sums = [math.sumprod(map(mix_bits, words), multipliers) for words in X.view(np.uint64).tolist()]
    assert hash_rows(to_rows(X)).tolist() == [mix_bits(total % 2**64) for total in sums]


@pytest.mark.parametrize(("continuous_count", "binary_count"), [(1, 0), (1, 3), (5, 0), (0, 40)])
def test_bootstrap_copies_form_one_unit(continuous_count, binary_count):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(500, continuous_count)), rng.integers(2, size=(500, binary_count))]
    sample = rng.integers(500, size=1000)
    units = find_holdout_units(X[sample])
    assert units.unit_count == len(set(sample))
    for fold in units.make_stratified_folds(4):
        assert not set(sample[fold.train_indices]) & set(sample[fold.test_indices])
        assert fold.train_weights.sum() + fold.test_weights.sum() == 1000


@pytest.mark.parametrize(("feature_count", "flip_rate"), [(1, 0), (3, 0.3), (30, 0.01), (30, 0)])
def test_equal_discrete_rows_are_independent(feature_count, flip_rate):
    X, y = make_binary_table(1000, feature_count, flip_rate)
    unit_count = find_holdout_units(X, y).unit_count
    assert unit_count > 900
    assert find_holdout_units(X, y, np.full(1000, 1e9)).unit_count < 20_000
    if flip_rate:
        assert find_holdout_units(X.repeat(2, axis=0), y.repeat(2)).unit_count == unit_count


def test_folds_do_not_split_groups_or_test_untrained_classes():
    X, y, _ = make_blobs((40, 40, 10))
    groups = np.where(y == 2, 0, np.arange(90) % 6)
    folds = find_holdout_units(X, y, groups=groups).make_stratified_folds(3)
    assert all(not set(groups[fold.train_indices]) & set(groups[fold.test_indices]) for fold in folds)
    assert sorted(np.concatenate([fold.test_indices for fold in folds])) == np.flatnonzero(y < 2).tolist()


@pytest.mark.slow
@parametrize_tuned_estimators
@pytest.mark.parametrize("resampling", ["doubled", "oversampled", "bootstrap"])
def test_copies_behave_like_weights(load_dataset, make_estimator, resampling):
    X, y, X_test, y_test = load_dataset("sat")
    rng = np.random.default_rng(0)
    subset = rng.permutation(len(y))[:200]
    X = X[subset]
    y = y[subset]
    counts = {
        "doubled": np.full(200, 2),
        "oversampled": 1 + (y == y[0]) * rng.poisson(5, 200),
        "bootstrap": rng.poisson(1, 200),
    }[resampling]
    copied = make_estimator().fit(X.repeat(counts, axis=0), y.repeat(counts))
    weighted = make_estimator().fit(X, y, sample_weight=counts)
    assert copied.best_params_ == weighted.best_params_
    assert getattr(copied, "best_score_", 0) == pytest.approx(getattr(weighted, "best_score_", 0))
    assert copied.score(X_test, y_test) > 0.79


@parametrize_tuned_estimators
def test_fit_is_invariant_to_row_order_column_order_and_dtype(make_estimator):
    X, y = load_wine(return_X_y=True)
    X = np.round(100 * X)
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(y))
    columns = rng.permutation(13)
    expected = make_estimator().fit(X, y).predict_proba(X)
    actual = make_estimator().fit(pd.DataFrame(X[rows][:, columns].astype("i4")), y[rows])
    assert_allclose(actual.predict_proba(X[:, columns]), expected, atol=1e-5)


@parametrize_tuned_estimators
def test_fit_is_invariant_to_constant_columns(make_estimator):
    X, y, queries = make_blobs((20, 25, 15))
    expected = make_estimator().fit(X, y).predict_proba(queries)
    actual = make_estimator().fit(np.insert(X, [0, 2], [0, 7], axis=1), y)
    assert_allclose(actual.predict_proba(np.insert(queries, [0, 2], [0, 7], axis=1)), expected, atol=1e-5)


@pytest.mark.parametrize(("feature_count", "flip_rate", "copies"), [(2, 0.2, 1), (2, 0.2, 2), (12, 0.01, 1)])
def test_mixture_matches_lda_on_discrete_features(feature_count, flip_rate, copies):
    X, y = make_binary_table(2000, feature_count, flip_rate)
    model = MDA().fit(X[:1000].repeat(copies, axis=0), y[:1000].repeat(copies))
    baseline = LDA().fit(X[:1000], y[:1000])
    losses = [log_loss(y[1000:], fitted.predict_proba(X[1000:])) for fitted in (model, baseline)]
    assert losses[0] < losses[1] + 0.02


@parametrize_tuned_estimators
def test_fit_classifies_features_constant_within_classes(make_estimator):
    y = np.arange(120) % 12
    assert make_estimator().fit(np.c_[y, y**2], y).score(np.c_[y, y**2], y) == 1


@pytest.mark.slow
@pytest.mark.parametrize("estimator_class", [RDACV, MDA])
def test_groups_calibrate_dependent_rows(load_dataset, estimator_class):
    X, y, X_test, y_test = load_dataset("vowel")
    model = estimator_class().fit(X, y, groups=np.arange(528) // 66)
    assert model.score(X_test, y_test) > 0.6
    assert log_loss(y_test, model.predict_proba(X_test)) < 1.1


@pytest.mark.parametrize("estimator_class", [RDACV, MDA])
def test_class_in_one_group_is_not_scored(estimator_class):
    X, y, _ = make_blobs((40, 40, 40), spread=10)
    results = estimator_class().fit(X, y, groups=np.where(y == 2, 0, np.arange(120) % 6)).cv_results_
    assert results.get("accuracy", results.get("mean_test_score")).max() == pytest.approx(1)
    with pytest.raises(ValueError, match="held out and scored"):
        estimator_class().fit(X, y, groups=y)


def test_groups_accept_any_label_type_and_image_shape():
    X, y, _ = make_blobs((40, 40, 40), spread=0.7)
    groups = np.arange(120) % 7
    expected = RDACV(scoring="neg_log_loss").fit(X[10:], y[10:], groups=groups[10:]).best_score_
    masked = np.ma.masked_array(y, np.arange(120) < 10)
    image = X.reshape(12, 10, -1)
    raster = xr.DataArray(image, dims=("y", "x", "band"))
    for arguments in [
        (X[10:], y[10:], [("site", 9 - group) for group in groups[10:]]),
        (X[10:], y[10:], pd.Series(groups[10:]).astype(str).astype("category")),
        (X, masked, np.where(masked.mask, np.nan, groups / 2)),
        (image, masked.reshape(12, 10), groups.reshape(12, 10)),
        (raster, masked.reshape(12, 10), xr.DataArray(groups.reshape(12, 10).T, dims=("x", "y"))),
    ]:
        model = RDACV(scoring="neg_log_loss").fit(*arguments[:2], groups=arguments[2])
        assert model.best_score_ == pytest.approx(expected)


@pytest.mark.parametrize("estimator_class", [RDACV, MDA])
def test_invalid_groups_raise(estimator_class):
    X, y, _ = make_blobs((10, 10))
    with pytest.raises(ValueError, match=r"groups has shape \(19,\)"):
        estimator_class().fit(X, y, groups=np.arange(19))
    for missing in (np.nan, None, pd.NA):
        with pytest.raises(ValueError, match="groups is NaN"):
            estimator_class().fit(X, y, groups=[missing, *"ab" * 9, "c"])


@pytest.mark.parametrize("estimator", [RDACV(), RDACV(cv=GroupKFold(3)), MDA(1)], ids=repr)
def test_metadata_routing_passes_groups(estimator):
    X, y, queries = make_blobs((40, 40), spread=0.5)
    groups = np.arange(80) % 6
    expected = sklearn.clone(estimator).fit(X, y, groups=groups).predict_proba(queries)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(sklearn.clone(estimator)).fit(X, y, groups=groups)
    assert_array_equal(pipeline.predict_proba(queries), expected)


def test_metadata_routing_withholds_groups_from_splitter_without_groups():
    X, y, _ = make_blobs((40, 40))
    estimator = RDACV(cv=KFold(3, shuffle=True, random_state=0))
    groups = np.arange(80) % 4
    expected = cross_validate(estimator, X, y, cv=GroupKFold(2), groups=groups)
    with sklearn.config_context(enable_metadata_routing=True):
        assert not estimator.get_metadata_routing().consumes("fit", ["groups"])
        actual = cross_validate(estimator, X, y, cv=GroupKFold(2), params={"groups": groups})
    assert_array_equal(actual["test_score"], expected["test_score"])


@parametrize_tuned_estimators
@pytest.mark.parametrize(("columns", "value"), [(0, 1e6), (1, -1e12), (slice(None), 1e12), (slice(None), 30)])
def test_gross_outlier_row_is_excluded(make_estimator, columns, value):
    X, y = make_moons(200, noise=0.15, random_state=0)
    X = np.c_[X, X[:, 0] * X[:, 1]]
    expected = make_estimator().fit(X[1:], y[1:]).predict_proba(X)
    corrupt = X.copy()
    corrupt[0, columns] = value
    assert_allclose(make_estimator(nodata=None).fit(corrupt, y).predict_proba(X), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["heavy tails", "sparse column", "scaled indicator", "remote class"])
def test_valid_extreme_values_are_not_excluded(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 5))
    y = np.arange(1000) % 2
    if kind == "heavy tails":
        X = np.exp(2 * X)
    elif kind == "sparse column":
        X[:, 0] = 20 * (np.arange(1000) == 0)
    elif kind == "scaled indicator":
        X[:, 0] = 1e6 * (np.arange(1000) < 20)
    else:
        X[:5] += 1e6
        y[:5] = 2
    assert not find_extreme_rows(X, y, np.ones(1000), find_holdout_units(X, y)).any()
