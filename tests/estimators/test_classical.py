"""The distance classifier, Fisher's discriminant and projection, and models from known parameters."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

from tests import reference
from tests.samples import LDA, QDA, Distance, Fisher, make_blobs, make_wide_data


def test_qdf_and_ldf_match_their_formulas():
    X, y, queries = make_blobs()
    priors, means, class_covariances, pooled = reference.compute_class_moments(X, y, ddof=1)
    squared_distances = reference.compute_distances(queries, means, class_covariances)
    qdf = 2 * (QDA(priors="uniform", ddof=1).fit(X, y).decision_function(queries) + np.log(3))
    assert_allclose(qdf, -squared_distances - np.linalg.slogdet(class_covariances)[1])
    assert_allclose(2 * Distance(ddof=1).fit(X, y).decision_function(queries), -squared_distances + 2 * np.log(priors))
    nearest = Distance("pooled", priors="uniform").fit(X, y).predict(queries)
    assert_array_equal(nearest, reference.compute_distances(queries, means, pooled).argmin(axis=1))
    assert_allclose(Distance().fit(X, y).score_samples(queries), QDA().fit(X, y).score_samples(queries))


@pytest.mark.parametrize("d", [3, 40])
@pytest.mark.parametrize("sizes", [(70, 50), (60, 50, 70, 90, 55)])
def test_fisher_fits_each_pair_and_votes(sizes, d):
    X, y, queries = make_blobs(sizes, d, queries=2000, spread=0.5 / d**0.5)
    model = Fisher().fit(X, y)
    votes = np.zeros((2000, len(sizes)))
    margins = []
    for a, b in itertools.combinations(range(len(sizes)), 2):
        pair = np.isin(y, (a, b))
        _, means, _, pooled = reference.compute_class_moments(X[pair], y[pair])
        w = np.linalg.solve(pooled * pair.sum(), means[1] - means[0])
        assert_allclose(model.coef_[len(margins)], w)
        margins.append(margin := (queries - means.mean(axis=0)) @ w)
        votes[:, b] += (margin > 0) + 1e-3 * margin / (1 + abs(margin))
        votes[:, a] += (margin <= 0) - 1e-3 * margin / (1 + abs(margin))
    assert_allclose(model.transform(queries), np.transpose(margins), atol=1e-12)
    assert_allclose(queries @ model.coef_.T + model.intercept_, np.transpose(margins), atol=1e-12)
    assert_array_equal(model.predict(queries), votes.argmax(axis=1))
    if len(sizes) == 2:
        assert_allclose(model.decision_function(queries), margins[0], atol=1e-12)
    else:
        assert (np.diff(np.sort(votes.round())[:, -2:]) == 0).any(), "some rows should tie"
        assert_array_equal(model.decision_function(queries).round(), votes.round())


def test_projection_solves_generalized_eigenproblem():
    X, y, queries = make_blobs((30, 24, 36, 50), 5)
    model = LDA().fit(X, y)
    priors, means, _, pooled = reference.compute_class_moments(X, y)
    within = pooled * len(X)
    between = np.cov(means.T, aweights=priors, bias=True) * len(X)
    assert_allclose(model.within_scatter_, within)
    assert_allclose(model.between_scatter_, between)
    assert_allclose(model.eigenvalues_, scipy.linalg.eigvalsh(between, within)[:1:-1])
    assert_allclose(between @ model.scalings_, within @ model.scalings_ * model.eigenvalues_)
    assert_allclose(model.scalings_.T @ pooled @ model.scalings_, np.eye(3), atol=1e-12)
    assert_allclose(model.wilks_lambda_, np.linalg.det(within) / np.linalg.det(within + between))
    first = model.transform(X)[:, 0]
    assert_allclose(model.canonical_correlations_[0], np.corrcoef(first, model.transform(means)[y, 0])[0, 1])
    assert_allclose(LDA(n_components=2).fit(X, y).transform(queries), model.transform(queries)[:, :2])


def test_axis_signs_are_invariant_to_row_order_and_column_scales():
    X, y, queries = make_blobs()
    model = LDA().fit(X, y)
    column_scales = np.array([-1e-6, 1, -1, 1e5])
    assert (model.transform(model.means_[:1]) < 0).all()
    for seed in range(10):
        order = np.random.default_rng(seed).permutation(len(y))
        assert_allclose(
            LDA().fit(X[order] * column_scales, y[order]).transform(queries * column_scales), model.transform(queries)
        )


def build_symmetric_classes(means):
    """Return X and y with six axis-aligned rows around each of `means`, (K, 3)."""
    offsets = np.concatenate([np.eye(3), -np.eye(3)]) * [1, 2, 0.7]
    return np.concatenate([offsets + mean for mean in means]), np.repeat(np.arange(len(means)), 6)


@pytest.mark.parametrize(
    ("X", "y", "options", "ratios"),
    [
        (*build_symmetric_classes(np.outer([0, 1, 3], [0.1, 0.7, 0.3]) + 1e3), {}, [1, 0]),
        (*build_symmetric_classes(np.full((3, 3), 0.1)), {}, [0, 0]),
        (np.repeat(make_blobs((9,) * 4, 1)[0], 3, axis=1), make_blobs((9,) * 4, 1)[1], {}, [1, 0, 0]),
        (*make_blobs((4, 4, 4), 8, spread=0.2)[:2], {"shrinkage": "auto"}, None),
        (*make_wide_data(d=50)[:2], {"shrinkage": 0.5}, None),
        (*make_wide_data(d=50)[:2], {"singular": "pinv"}, None),
    ],
    ids=["collinear means", "identical means", "one real column", "few rows", "wide, shrunk", "wide, pinv"],
)
def test_transform_width_matches_feature_names_and_variance_ratios(X, y, options, ratios):
    model = LDA(store_covariance=True, **options).fit(X, y)
    scores = model.transform(X)
    actual = model.explained_variance_ratio_
    assert scores.shape[1] == len(model.get_feature_names_out()) == len(actual) == len(model.classes_) - 1
    assert_allclose(actual, ratios or actual.clip(0) / actual.sum(), equal_nan=False)
    assert_allclose(
        model.scalings_.T @ model.covariance_ @ model.scalings_,
        np.diag(np.arange(len(actual)) < model.n_directions_),
        atol=1e-9,
    )
    assert_allclose(LDA(**options).fit(X[::-1], y[::-1]).transform(X), scores, atol=1e-8)
    assert_allclose(scores, (X - model.xbar_) @ model.scalings_, atol=1e-9, equal_nan=False)


@pytest.mark.parametrize("make", [QDA, LDA])
def test_from_parameters_sorts_the_classes_with_their_parameters(make):
    X, y, queries = make_blobs()
    priors, means, class_covariances, pooled = reference.compute_class_moments(X, y)
    order = [2, 0, 1]
    names = np.array(["ash", "elm", "oak"])
    model = make.from_parameters(
        means[order], class_covariances[order] if make is QDA else pooled, priors[order], names[order]
    )
    fitted = make().fit(X, names[y])
    assert_array_equal(model.predict(queries), fitted.predict(queries))
    assert_allclose(model.score_samples(queries), fitted.score_samples(queries))
    assert_allclose(model.means_, means)
    if make is LDA:
        assert_allclose(model.transform(queries), fitted.transform(queries))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.eye(2), [np.eye(2)] * 2), "one shared"),
        ((np.eye(2)[:1], np.eye(2)), "two classes"),
        ((np.eye(2), np.eye(2), None, ["a", "a"]), "distinct"),
        ((np.eye(2), np.eye(2), [1.0]), "priors"),
    ],
)
def test_from_parameters_raises_on_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        LDA.from_parameters(*arguments)


@pytest.mark.parametrize("singular", ["floor", "pinv"])
def test_fisher_matches_binary_fits_with_singular_pairs(singular):
    X, y, _ = make_blobs((40, 30, 3, 2, 50, 45), 5)
    X[y >= 4, 2] = 7
    model = Fisher(singular=singular).fit(X, y)
    assert set(model.ranks_) == {3, 4, 5}
    for index, pair in enumerate(itertools.combinations(range(6), 2)):
        pair_model = Fisher(singular=singular).fit(X[np.isin(y, pair)], y[np.isin(y, pair)])
        assert_allclose(model.coef_[index], pair_model.coef_[0], atol=1e-12)
        assert_allclose(model.intercept_[index], pair_model.intercept_[0], atol=1e-12)
        assert model.ranks_[index] == pair_model.ranks_[0]
