"""RDA, its cross-validated search, and MQDF."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, ShuffleSplit, StratifiedKFold

from fastgd import ClassStatistics, leave_one_out
from tests import reference
from tests.samples import MQDF, RDA, RDACV, append_columns, make_blobs, make_wide_data


@pytest.mark.parametrize("pooling", [0, 0.35, 1])
@pytest.mark.parametrize("shrinkage", [0, 0.2, 1])
@pytest.mark.parametrize("target", ["identity", "diagonal"])
def test_regularized_posteriors_match_reference(pooling, shrinkage, target):
    X, y, queries = make_blobs()
    X = X * [1, 2, 0.5, 3]
    queries = queries * [1, 2, 0.5, 3]
    expected = reference.compute_posteriors(X, y, queries, pooling, shrinkage, target, ddof=1)
    assert_allclose(RDA(pooling, shrinkage, target, ddof=1).fit(X, y).predict_proba(queries), expected, atol=1e-12)


def test_diagonal_model_cost_is_linear_in_features():
    X, y, _ = make_blobs((300,) * 3, 100)
    assert RDA(0, 1, "diagonal").fit(X, y)._model.labels.score_function.multiply_add_count <= 2 * 3 * 100


def make_ill_conditioned_data():
    X, y, _ = make_blobs((40, 8, 30))
    return append_columns(X * [1e-4, 1, 1e4, 1], 0.5, X[:, 1], X[:, 3] ** 2 * (y > 0)), y


SEARCHES = {
    "regular": (*make_blobs()[:2], StratifiedKFold(3)),
    "ill-conditioned": (*make_ill_conditioned_data(), StratifiedKFold(4)),
    "wide": (
        make_wide_data(d=30)[0] + 2 * make_wide_data(d=30, seed=1)[0][::-1],
        make_wide_data()[1],
        StratifiedKFold(3),
    ),
    "overlapping splits": (*make_blobs()[:2], ShuffleSplit(3, train_size=0.6, test_size=0.2, random_state=0)),
    "groups": (*make_blobs()[:2], GroupKFold(3)),
    "leave-one-out": (*make_blobs((5, 6, 4), 2)[:2], LeaveOneOut()),
}


@pytest.mark.parametrize(("X", "y", "cv"), SEARCHES.values(), ids=SEARCHES)
def test_split_scores_match_refits(X, y, cv):
    splits = list(cv.split(X, y, np.arange(len(y)) % 7 if isinstance(cv, GroupKFold) else None))
    weights = 1 + np.arange(len(y)) % 2
    grid = ((0, 0.3, 1), (0, 1e-3, 0.4, 1))
    searches = [RDACV(*grid, cv=splits, scoring=name).fit(X, y, weights) for name in ("accuracy", "neg_log_loss")]
    for fold, (train, test) in enumerate(splits[:4]):
        for index, arguments in enumerate(searches[0].cv_results_["params"]):
            model = RDA(**arguments).fit(X[train], y[train], weights[train])
            loss = log_loss(y[test], model.predict_proba(X[test]), sample_weight=weights[test], labels=[0, 1, 2])
            actual = [search.cv_results_[f"split{fold}_test_score"][index] for search in searches]
            assert_allclose(
                actual,
                [model.score(X[test], y[test], weights[test]), -loss],
                atol=1e-5,
                rtol=2e-3,
                err_msg=str(arguments),
            )


def test_search_refits_best_candidate(capsys):
    X, y, queries = make_blobs()
    search = RDACV(verbose=True).fit(X, y)
    assert f"{len(search.cv_results_['params'])} candidates" in capsys.readouterr().err
    assert search.best_score_ == pytest.approx(search.cv_results_["mean_test_score"].max())
    assert search.cv_results_["params"][search.best_index_] == search.best_params_
    assert_allclose(search.predict_proba(queries), RDA(**search.best_params_).fit(X, y).predict_proba(queries))


def test_default_cv_does_not_split_groups():
    """Near-duplicates of a row in other folds would let QDA memorize random labels."""
    X, y, _ = make_blobs((14, 14), 9, spread=0)
    X = np.tile(X, (5, 1))
    y = np.tile(y, 5)
    groups = np.tile(np.arange(28), 5)
    X += 1e-3 * np.random.default_rng(0).standard_normal(X.shape)
    assert RDACV().fit(X, y).best_score_ > 0.95
    assert RDACV().fit(X, y, groups=groups).best_score_ < 0.8


def test_search_handles_mixed_feature_scales():
    X, y, queries = make_blobs((15, 15, 15), 12, queries=300)
    scales = np.logspace(-6, 6, 12)
    search = RDACV().fit(X * scales, y)
    assert search.target_ == "diagonal" or search.shrinkage_ == 0
    assert search.score(queries * scales, np.arange(300) % 3) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("name", "min_accuracy"), [("optdigits", 0.98), ("letter", 0.87), ("khan_srbct", 0.95)])
def test_search_reaches_accuracy_on_real_data(load_dataset, name, min_accuracy):
    X, y, queries, y_test = load_dataset(name)
    assert RDACV().fit(X, y).score(queries, y_test) >= min_accuracy


@pytest.mark.parametrize(
    "problem",
    [make_blobs((60, 50, 70), 12), make_blobs((60, 8, 3), 12), make_wide_data(d=40)],
    ids=["regular", "few rows", "wide"],
)
def test_mqdf_is_qda_with_spiked_covariances(problem):
    X, y, queries = problem
    priors, means, class_covariances, _ = reference.compute_class_moments(X, y)
    model = MQDF(4, residual_variance=0.7).fit(X, y)
    values, vectors = np.linalg.eigh(class_covariances)
    values[:, :-4] = 0
    covariances = vectors * np.maximum(values, 0.7)[:, None] @ vectors.mT
    assert_allclose(
        model.predict_proba(queries),
        reference.compute_softmax(reference.compute_log_joint(queries, priors, means, covariances)),
        atol=1e-10,
    )
    assert_allclose(model.mahalanobis(queries), reference.compute_distances(queries, means, covariances))
    assert_allclose(
        MQDF(4).fit_statistics(ClassStatistics(X, y)).mahalanobis(queries), MQDF(4).fit(X, y).mahalanobis(queries)
    )
    assert model.residual_variance_ == pytest.approx(0.7)


def test_full_rank_mqdf_equals_qda():
    X, y, queries = make_blobs()
    assert_allclose(MQDF().fit(X, y).predict_proba(queries), reference.compute_posteriors(X, y, queries), atol=1e-12)


def test_mqdf_memory_scales_with_component_count(measure_peak_bytes):
    rng = np.random.default_rng(0)
    y = np.arange(6000) % 500
    X = rng.standard_normal((6000, 256)) + rng.standard_normal((500, 256))[y]
    assert (
        measure_peak_bytes(lambda: assert_array_equal(MQDF(5).fit(X, y).predict(X[:500]), y[:500]))
        < 500 * 256 * 256 * 8 / 6
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "min_accuracy"), [("mnist", 0.955), ("optdigits", 0.975)])
def test_mqdf_reaches_accuracy_on_real_data(load_dataset, name, min_accuracy):
    X, y, queries, y_test = load_dataset(name)
    assert MQDF().fit(X, y).score(queries, y_test) >= min_accuracy


def test_search_accepts_single_class_training_fold():
    X, y, _ = make_wide_data((5, 5), 50)
    search = RDACV(cv=[(np.arange(4), np.arange(4, 10))]).fit(X, y)
    assert search.best_score_ == 1  # only row 4 is of a class that was trained on
    with pytest.raises(ValueError, match="No row can be held out and scored"):
        RDACV(cv=KFold(2)).fit(X, y)


@pytest.mark.slow
def test_mqdf_reads_large_classes_in_chunks(measure_peak_bytes):
    X, y, queries = make_blobs((100_000,) * 2 + (20,) * 110, 100)
    pixels = np.uint8(128 + 12 * X)
    assert measure_peak_bytes(lambda: MQDF(n_jobs=1).fit(pixels, y)) < pixels.nbytes
    expected = MQDF().fit_statistics(ClassStatistics(pixels, y)).mahalanobis(queries)
    assert_allclose(MQDF().fit(pixels, y).mahalanobis(queries), expected)


@pytest.mark.parametrize("pooling", [0, 0.35, 1])
@pytest.mark.parametrize("df", [0.5, 6, 1e9])
def test_student_t_and_temperature_match_reference(pooling, df):
    X, y, queries = make_blobs(queries=400)
    model = RDA(pooling, 0.1, df=df, temperature=3).fit(X, y)
    queries = queries * np.geomspace(0.1, 1e4, 400)[:, None] ** (df < 9)
    joint = reference.compute_log_joint(
        queries, model.priors_, model.means_, model.covariance_, df if df < 9 else np.inf
    )
    assert_allclose(model.score_samples(queries), np.logaddexp.reduce(joint, axis=1), rtol=1e-6)
    assert_allclose(model.predict_proba(queries), reference.compute_softmax(joint / 3), atol=1e-6)
    assert_allclose(model.predict_proba(queries.astype("f4")), reference.compute_softmax(joint / 3), atol=1e-3)
    assert_allclose(np.diff(model.decision_function(queries)), np.diff(joint) / 3, atol=1e-5)
    assert_array_equal(model.predict(queries), joint.argmax(axis=1))


@pytest.mark.parametrize("problem", [make_blobs(), make_wide_data(d=50)], ids=["regular", "wide"])
def test_default_cv_scores_match_leave_one_out(problem):
    X, y, _ = problem
    X = X + 3 * np.random.default_rng(1).standard_normal(X.shape)
    results = RDACV((0, 0.3, 1), (0.1, 0.7), ["identity"], scoring="neg_log_loss").fit(X, y).cv_results_
    for arguments, score in zip(results["params"], results["mean_test_score"], strict=True):
        assert_allclose(score, -log_loss(y, leave_one_out(RDA(**arguments), X, y, max_refits=0)), rtol=1e-5)


@pytest.mark.slow
def test_coarse_to_fine_search_approaches_exhaustive_optimum():
    X, y, _ = make_blobs((40,) * 5, 25, spread=0.4)
    search = RDACV(scoring="neg_log_loss").fit(X, y)
    line_searches = [
        RDACV([pooling], targets=[target], scoring="neg_log_loss").fit(X, y)
        for pooling in search.poolings
        for target in search.targets
    ]
    assert len(search.cv_results_["params"]) < 50
    assert search.best_score_ > max(line.best_score_ for line in line_searches) - 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "accuracy", "loss"),
    [("letter", 0.87, 0.42), ("optdigits", 0.979, 0.07), ("sat", 0.84, 0.41), ("indian_pines", 0.78, 0.72)],
)
def test_search_is_calibrated_on_real_data(load_dataset, name, accuracy, loss):
    X, y, queries, y_test = load_dataset(name)
    model = RDACV().fit(X, y)
    assert model.score(queries, y_test) >= accuracy
    assert log_loss(y_test, model.predict_proba(queries)) <= loss


@pytest.mark.parametrize("problem", [make_blobs((60, 50, 70), 12), make_wide_data(d=800)], ids=["regular", "wide"])
def test_mqdf_partial_fit_matches_fit(problem):
    X, y, queries = problem
    model = MQDF(3)
    for rows in np.array_split(np.arange(len(y)), 7):
        model.partial_fit(X[rows], y[rows])
    assert_allclose(model.mahalanobis(queries), MQDF(3).fit(X, y).mahalanobis(queries))
