"""`GaussianMixture` against scikit-learn and the slow reference, on degenerate data, and with a selected count."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.utils import estimator_checks

from fastgd import GaussianMixture
from tests import mixture_reference as reference
from tests.samples import append_columns, make_blobs

for_each_type = pytest.mark.parametrize("covariance_type", reference.COVARIANCE_TYPES)
ignore_convergence = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, Y, QUERIES = make_blobs((60, 50, 70), spread=1.5)
SEPARATED_X, SEPARATED_Y, _ = make_blobs((100, 80, 120), spread=8)
ARRAY_ATTRIBUTES = ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_")


def get_initial_arguments(rows, component_count, covariance_type):
    """Return constructor arguments that fix all initial parameters."""
    arguments = {"n_components": component_count, "covariance_type": covariance_type}
    start = GaussianMixture(max_iter=0, random_state=0, **arguments).fit(rows)
    precisions = start.precisions_
    if covariance_type in ("full", "tied"):
        precisions = (precisions + precisions.mT) / 2
    return arguments | {"weights_init": start.weights_, "means_init": start.means_, "precisions_init": precisions}


def remove_values(rows, fraction):
    return np.where(np.random.default_rng(0).random(rows.shape) < fraction, np.nan, rows)


@for_each_type
@pytest.mark.parametrize("component_count", [1, 3])
def test_attributes_and_methods_match_scikit_learn(covariance_type, component_count):
    arguments = get_initial_arguments(X, component_count, covariance_type)
    model = GaussianMixture(**arguments).fit(X)
    expected = mixture.GaussianMixture(**arguments).fit(X)
    for name in (*ARRAY_ATTRIBUTES, "n_iter_", "converged_", "lower_bound_", "lower_bounds_"):
        assert_allclose(getattr(model, name), getattr(expected, name), atol=1e-7, strict=True, err_msg=name)
    for name in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        assert_allclose(getattr(model, name)(QUERIES), getattr(expected, name)(QUERIES), atol=1e-6, err_msg=name)
    assert_array_equal(GaussianMixture(**arguments).fit_predict(X), expected.predict(X))


def test_defaults_match_scikit_learn():
    assert mixture.GaussianMixture().get_params().items() <= GaussianMixture().get_params().items()


@pytest.mark.slow
@ignore_convergence
@for_each_type
@pytest.mark.parametrize("name", ["vowel", "optdigits", "sat", "letter"])
def test_log_likelihood_matches_scikit_learn_on_real_data(load_dataset, name, covariance_type):
    rows = load_dataset(name).X[:1500]
    arguments = get_initial_arguments(rows, 5, covariance_type) | {"max_iter": 10}
    expected = mixture.GaussianMixture(**arguments).fit(rows).score(rows)
    for dtype in (np.float64, np.float32):
        assert abs(GaussianMixture(**arguments).fit(rows.astype(dtype)).score(rows) - expected) < 1e-4


@ignore_convergence
@for_each_type
@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_weighted_em_matches_reference(covariance_type, missing_fraction):
    rows = remove_values(X[:40], missing_fraction)
    rows = rows[~np.isnan(rows).all(axis=1)]
    row_weights = np.arange(len(rows)) % 4 / 2
    arguments = get_initial_arguments(X, 2, covariance_type)
    model = GaussianMixture(**arguments, max_iter=2, tol=0, missing="marginalize").fit(rows, sample_weight=row_weights)
    precisions = reference.expand_covariances(arguments["precisions_init"], covariance_type, 2, 4)
    parameters = arguments["weights_init"], arguments["means_init"], np.linalg.inv(precisions)
    for lower_bound in model.lower_bounds_:
        log_likelihood, *parameters = reference.run_em_step(rows, row_weights, *parameters, covariance_type, 1e-6)
        assert_allclose(lower_bound, log_likelihood)
    weights, means, matrices = parameters
    assert_allclose(model.means_, means, atol=1e-7)
    assert_allclose(reference.expand_covariances(model.covariances_, covariance_type, 2, 4), matrices, atol=1e-7)

    queries = np.vstack([remove_values(QUERIES, missing_fraction), np.full(4, np.nan)])
    scores = reference.compute_log_scores(queries, weights, means, matrices)
    assert_allclose(model.score_samples(queries), logsumexp(scores, axis=1), atol=1e-6)
    assert_allclose(model.predict_proba(queries), softmax(scores, axis=1), atol=1e-6)
    assert_allclose(np.exp(model.predict_log_proba(queries)), softmax(scores, axis=1), atol=1e-6)
    assert_array_equal(model.predict(queries), scores.argmax(axis=1))
    residuals = QUERIES[:, None] - means
    distances = np.einsum("nki,kij,nkj->nk", residuals, np.linalg.inv(matrices), residuals)
    assert_allclose(model.mahalanobis(QUERIES), distances, rtol=1e-6)


@for_each_type
def test_weights_are_frequencies(covariance_type):
    weights = np.arange(len(X)) % 4
    repeated = X.repeat(weights, axis=0)
    arguments = get_initial_arguments(X, 3, covariance_type)
    expected = GaussianMixture(**arguments).fit(repeated)
    for scale in (1e-30, 1e30, 1):
        model = GaussianMixture(**arguments).fit(np.where(weights[:, None], X, np.nan), sample_weight=scale * weights)
        assert_allclose(model.covariances_, expected.covariances_, atol=1e-7)
    for name in ("score", "bic", "aic"):
        assert_allclose(getattr(model, name)(X, sample_weight=weights), getattr(expected, name)(repeated))


@for_each_type
@pytest.mark.parametrize("seed", range(3))
def test_missing_values_form_no_cluster_of_their_own(covariance_type, seed):
    model = GaussianMixture(3, covariance_type=covariance_type, missing="marginalize", random_state=seed)
    assert adjusted_rand_score(SEPARATED_Y, model.fit(remove_values(SEPARATED_X, 0.5)).predict(SEPARATED_X)) == 1


DEGENERATE_INPUTS = {
    "duplicated rows": SEPARATED_X.repeat(5, axis=0),
    "constant columns": append_columns(SEPARATED_X, 0, 1e9 + 0.1),
    "collinear columns of large variance": 1e9 * append_columns(SEPARATED_X, SEPARATED_X.sum(axis=1)),
    "float32 with an offset": (SEPARATED_X + 1e6).astype(np.float32),
    "float64 with an offset": SEPARATED_X + 1e12,
    "point masses": np.array([[0.0, 0.1], [3, 0.1], [0.3, 7]])[SEPARATED_Y],
    "more columns than rows": np.tile(SEPARATED_X[:12], 5),
}


@for_each_type
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reg_covar", [1e-6, 0])
@pytest.mark.parametrize("name", DEGENERATE_INPUTS)
def test_clusters_are_recovered_from_degenerate_input(covariance_type, reg_covar, name):
    rows = DEGENERATE_INPUTS[name]
    labels = SEPARATED_Y.repeat(5) if name == "duplicated rows" else SEPARATED_Y[: len(rows)]
    model = GaussianMixture(3, covariance_type=covariance_type, reg_covar=reg_covar, random_state=0).fit(rows)
    assert adjusted_rand_score(labels, model.predict(rows)) == 1
    assert np.isfinite(model.score_samples(rows)).all()
    assert np.isfinite(model.sample(10)[0]).all()


@for_each_type
@pytest.mark.parametrize("init_params", ["kmeans", "k-means++", "random", "random_from_data"])
def test_more_components_than_distinct_rows(covariance_type, init_params):
    rows = DEGENERATE_INPUTS["point masses"]
    model = GaussianMixture(5, covariance_type=covariance_type, init_params=init_params, random_state=0).fit(rows)
    assert_allclose(model.weights_ @ model.means_, rows.mean(axis=0))
    assert_allclose(model.predict_proba(np.vstack([rows, 100 * QUERIES[:, :2]])).sum(axis=1), 1)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_constant_training_column_does_not_affect_posteriors(covariance_type, dtype):
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(append_columns(X, 0))
    expected = model.predict_proba(append_columns(QUERIES, 0))
    distant_rows = append_columns(QUERIES, 1e7).astype(dtype)
    assert_allclose(model.predict_proba(distant_rows), expected, atol=1e-4)
    assert_array_equal(model.predict(distant_rows), expected.argmax(axis=1))
    assert_allclose(model.score_samples(distant_rows), -0.5e20, rtol=1e-5)
    with pytest.raises(ValueError, match="NaN"):
        model.predict(append_columns(QUERIES, np.nan))


@for_each_type
def test_tie_between_collapsed_components_is_no_error(covariance_type):
    model = GaussianMixture(5, covariance_type=covariance_type, random_state=0).fit(DEGENERATE_INPUTS["point masses"])
    distant_rows = np.array([[-1e6, -1e6], [1e20, 3e20]])
    probabilities = model.predict_proba(distant_rows)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_allclose(np.exp(model.predict_log_proba(distant_rows)), probabilities, atol=1e-9)
    assert model.predict(distant_rows)[0] == model.predict([[0, 0.1]])[0]


@for_each_type
def test_float32_with_offset_matches_float64(covariance_type):
    rows = (make_blobs((4000, 3000, 3000), spread=1.5)[0] + 1e5).astype(np.float32)
    arguments = get_initial_arguments(rows.astype(float), 3, covariance_type)
    model = GaussianMixture(**arguments).fit(rows)
    expected = GaussianMixture(**arguments).fit(rows.astype(float))
    assert model.covariances_.dtype == model.score_samples(rows).dtype == np.float32
    assert_allclose(model.covariances_, expected.covariances_, atol=1e-4)
    assert abs(model.score(rows) - expected.score(rows.astype(float))) < 1e-4


def test_default_reg_covar_warns_if_it_dominates_a_column():
    with pytest.warns(UserWarning, match="Column 2 .* below reg_covar"):
        GaussianMixture().fit(X * [1, 1, 1e-4, 1])
    assert_allclose(GaussianMixture(reg_covar=0).fit(X * 1e-4).covariances_[0], np.cov(1e-4 * X.T, ddof=0))


@for_each_type
def test_auto_finds_the_component_count(covariance_type):
    rng = np.random.default_rng(0)
    centers = 10.0 * np.array(np.divmod(np.arange(7), 3)).T
    rows = rng.normal(size=(420, 2)) + centers.repeat(60, axis=0)
    model = GaussianMixture("auto", covariance_type=covariance_type, random_state=0)
    assert model.fit(rows).n_components_ == 7
    assert model.fit(rows.repeat(10, axis=0)).n_components_ == 7
    assert model.fit(rows, sample_weight=np.full(420, 1 / 420)).n_components_ == 7
    assert model.fit(1e3 * rng.normal(size=(40, 6))).n_components_ == 1  # small components would collapse


def test_auto_handles_outliers_point_masses_and_missing_values():
    model = GaussianMixture("auto", missing="marginalize", random_state=0)
    for extra_rows in (np.full((1, 4), 400.0), np.zeros((300, 4))):
        model.fit(np.vstack([SEPARATED_X, extra_rows]))
        assert adjusted_rand_score(SEPARATED_Y, model.predict(SEPARATED_X)) == 1
    assert model.fit(remove_values(SEPARATED_X, 0.1)).n_components_ == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sat", "letter"])
def test_auto_improves_bic_and_ignores_copies_on_real_data(load_dataset, name):
    rows = np.unique(load_dataset(name).X[:1000], axis=0)
    model = GaussianMixture("auto", random_state=0).fit(rows)
    assert model.bic(rows) < GaussianMixture().fit(rows).bic(rows)
    assert GaussianMixture("auto", random_state=0).fit(rows.repeat(3, axis=0)).n_components_ == model.n_components_


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vowel", "sat", "letter"])
def test_marginalization_beats_mean_imputation_on_real_data(load_dataset, name):
    rows = load_dataset(name).X[:1000]
    incomplete = remove_values(rows, 0.2)
    imputed = np.where(np.isnan(incomplete), np.nanmean(incomplete, axis=0), incomplete)
    model = GaussianMixture(3, missing="marginalize", random_state=0).fit(incomplete)
    assert np.diff(model.lower_bounds_).min() > -1e-6
    assert model.score(rows) > GaussianMixture(3, random_state=0).fit(imputed).score(rows)


@for_each_type
def test_samples_follow_the_components(covariance_type):
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(X)
    rows, labels = model.sample(30_000)
    assert (np.diff(labels) >= 0).all()
    assert_allclose(np.bincount(labels) / len(labels), model.weights_, atol=0.02)
    for k, matrix in enumerate(reference.expand_covariances(model.covariances_, covariance_type, 3, 4)):
        assert_allclose(rows[labels == k].mean(axis=0), model.means_[k], atol=0.06)
        assert_allclose(np.cov(rows[labels == k].T), matrix, atol=0.12)


@for_each_type
@pytest.mark.parametrize("name", ["covariances_", "precisions_", "precisions_cholesky_"])
def test_assigned_parameters_define_a_model(covariance_type, name):
    fitted = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(X)
    model = GaussianMixture(3, covariance_type=covariance_type)
    model.weights_ = fitted.weights_
    model.means_ = fitted.means_
    with pytest.raises(NotFittedError):
        model.predict(X)
    setattr(model, name, getattr(fitted, name))
    assert_allclose(model.score_samples(X), fitted.score_samples(X))
    assert_allclose(model.covariances_, fitted.covariances_, atol=1e-12)


def test_modified_parameters_affect_predictions_until_the_next_fit():
    model = GaussianMixture(3, random_state=0).fit(X)
    probabilities = model.predict_proba(X)
    for name in ARRAY_ATTRIBUTES:
        setattr(model, name, getattr(model, name)[::-1])
    assert_allclose(model.predict_proba(X), probabilities[:, ::-1], atol=1e-12)
    model.means_ += 5
    assert_allclose(pickle.loads(pickle.dumps(model)).predict_proba(X + 5), probabilities[:, ::-1], atol=1e-12)
    model.weights_ = [0.5, 0.5]
    with pytest.raises(ValueError, match="weights_, means_ and covariances_ are invalid"):
        model.predict(X)
    assert_array_equal(model.fit(X).predict_proba(X), probabilities)


def test_component_can_be_removed_by_assignment():
    model = GaussianMixture(3, random_state=0).fit(X)
    expected = softmax(model.predict_log_proba(X)[:, :2], axis=1)
    for name in ARRAY_ATTRIBUTES:
        setattr(model, name, getattr(model, name)[:2])
    del model.precisions_
    assert_allclose(model.predict_proba(X), expected, atol=1e-9)


def test_warm_start_continues_em():
    expected = GaussianMixture(3, max_iter=4, tol=0, random_state=0)
    model = GaussianMixture(3, max_iter=2, tol=0, random_state=0, warm_start=True)
    with pytest.warns(ConvergenceWarning) as records:
        assert_allclose(model.fit(X).fit(X).means_, expected.fit(X).means_)
    assert records[0].filename == __file__
    with pytest.raises(ValueError, match="warm_start=True continues a fit with n_components=3"):
        model.set_params(n_components=4).fit(X)


def test_verbose_prints_lines_or_shows_progress_bars(capsys):
    GaussianMixture(3, n_init=2, verbose=2, verbose_interval=1).fit_predict(X)
    output, errors = capsys.readouterr()
    assert "Initialization 1\n  Iteration 1: " in output
    assert not errors
    GaussianMixture("auto", verbose=True).fit(X)
    assert "steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "rows", "message"),
    [
        ({"n_components": 5}, X[:4], "n_components = 5, n_samples = 4"),
        ({"n_components": "auto", "means_init": X[:2]}, X, "excludes weights_init"),
        ({"n_components": 2, "means_init": X[:3]}, X, "'means' should have the shape"),
        ({"missing": "marginalize"}, append_columns(X, np.nan), "Column 4 of X contains only NaN"),
        ({"missing": "marginalize"}, np.vstack([X, [np.nan, np.inf, 0, 0]]), "infinity, in column 1"),
        ({"missing": "marginalize"}, np.vstack([X, [np.nan, -9999, 0, 0]]), "-9999 in column 1"),
        ({}, remove_values(X, 0.1), 'set missing="marginalize"'),
    ],
)
def test_invalid_input_raises(arguments, rows, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture(**arguments).fit(rows)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@estimator_checks.parametrize_with_checks(
    [GaussianMixture(), GaussianMixture("auto", covariance_type="diag", missing="marginalize")]
)
def test_estimator_passes_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_scikit_learn_test_suite_passes(run_python):
    program = """
        import pytest, fastgd, sklearn.mixture
        sklearn.mixture.GaussianMixture = fastgd.GaussianMixture

        class Report:
            def pytest_runtest_logreport(self, report):
                if report.when == "call" or report.failed:
                    print("\\nRESULT", report.outcome, report.head_line.split("[")[0])

        modules = ["sklearn.mixture.tests.test_gaussian_mixture", "sklearn.mixture.tests.test_mixture"]
        options = ["-qs", "--tb=line", "-p", "no:cacheprovider", "-k", "not array_api", "--pyargs"]
        pytest.main([*options, *modules], [Report()])
    """
    results = [line.split()[1:] for line in run_python(program).splitlines() if line.startswith("RESULT")]
    assert sum(outcome == "passed" for outcome, _ in results) >= 50
    assert {name for outcome, name in results if outcome == "failed"} <= {
        "test_regularisation",  # expects an error for a collapsed component
        "test_gaussian_mixture_precisions_init",  # calls private methods
        "test_gaussian_mixture_all_init_does_not_estimate_gaussian_parameters",  # counts calls of a private function
        "test_gaussian_mixture_precisions_init_diag",  # expects the cluster order of scikit-learn's KMeans
    }
