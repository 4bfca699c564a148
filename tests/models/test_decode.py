"""`decode` matches cross-validation by scikit-learn and MNE, and its permutation test is exact."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import discriminant_analysis, model_selection
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, ShuffleSplit, StratifiedKFold, cross_val_score

from fastgd import MahalanobisDetector, PerPosition, decode
from fastgd.models.positions import decoding, permuted_lda
from fastgd.models.positions.permutations import PermutationScheme
from fastgd.plot import DecodingDisplay
from tests.samples import LDA, QDA, RDA, make_epochs

SCORINGS = ["accuracy", "balanced_accuracy", "roc_auc"]


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("shrinkage", [None, 0.2, "auto"])
@pytest.mark.parametrize("generalize", [False, True])
def test_scores_match_mne(scoring, shrinkage, generalize):
    mne = pytest.importorskip("mne.decoding")
    X, y, _ = make_epochs(71, 5, 4, 2)
    sklearn_lda = discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage)
    mne_class = mne.GeneralizingEstimator if generalize else mne.SlidingEstimator
    expected = mne.cross_val_multiscore(
        mne_class(sklearn_lda, scoring=scoring, verbose=False), X, y, cv=3, verbose=False
    )
    assert_allclose(decode(LDA(shrinkage=shrinkage), X, y, 3, scoring, generalize=generalize).scores, expected)


@pytest.mark.parametrize("estimator", [LDA(), QDA(), RDA()], ids=repr)
@pytest.mark.parametrize("cv", [KFold(7), GroupKFold(3), ShuffleSplit(3, random_state=0), LeaveOneOut()], ids=repr)
@pytest.mark.parametrize("merges_folds", [False, True])
@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_scores_match_cross_val_score(estimator, cv, merges_folds, monkeypatch):
    monkeypatch.setattr(decoding, "_MIN_MERGED_FOLD_WORK", 0 if merges_folds else np.inf)
    X, y, _ = make_epochs(45, 3, 2, 3)
    y = np.array(["a", "b", "c"])[y]
    groups = np.arange(45) // 5
    expected = [cross_val_score(estimator, X[:, :, p], y, cv=cv, groups=groups) for p in range(2)]
    assert_allclose(decode(PerPosition(estimator), X, y, cv, groups=groups).scores, np.transpose(expected))


def test_multiclass_roc_auc_matches_across_blocks(monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_BUDGET", 1)
    X, y, _ = make_epochs(60, 3, 20, 3)
    expected = [cross_val_score(LDA(), X[:, :, p], y, cv=2, scoring="roc_auc_ovr") for p in range(20)]
    result = decode(LDA(), X.reshape(60, 3, 4, 5), y, 2, "roc_auc")
    assert_allclose(result.scores, np.transpose(expected).reshape(2, 4, 5))
    assert result.p_values is None


def test_integer_cv_uses_stratified_group_k_fold():
    X, y, _ = make_epochs(60, 3, 2, 2)
    groups = np.arange(60) // 10
    splitter = model_selection.StratifiedGroupKFold(3)
    assert_array_equal(
        decode(LDA(), X, y, 3, groups=groups).scores, decode(LDA(), X, y, splitter, groups=groups).scores
    )


@pytest.mark.parametrize(
    "estimator", [LDA(), LDA(shrinkage=0.3, priors="uniform", ddof=1), RDA(1, 0.5, temperature=3)], ids=repr
)
@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(
    ("classes", "mode"), [(2, "default"), (3, "default"), (2, "generalize"), (4, "generalize"), (2, "searchlight")]
)
def test_permutation_updates_match_refits(estimator, scoring, classes, mode, monkeypatch):
    X, y, _ = make_epochs(91, 6, 5, classes)
    X[:, :, 3] = 7
    options = {"generalize": mode == "generalize", "random_state": 0}
    if mode == "searchlight":
        X = X[:, :, 0]
        options["neighborhoods"] = sparse.csr_array(np.tri(6))
    with monkeypatch.context() as context:
        context.setattr(
            decoding._Block,
            "compute_scores",
            lambda block, order, *_: pytest.fail("refitted") if (np.diff(order) < 0).any() else 0,
        )
        updated = decode(estimator, X, y, 3, scoring, 7, **options)
    monkeypatch.setattr(permuted_lda.PermutedLDA, "from_split", lambda *arguments: None)
    assert_allclose(updated.permutation_scores, decode(estimator, X, y, 3, scoring, 7, **options).permutation_scores)


def test_permutation_scores_match_cross_val_score():
    X, y, _ = make_epochs(48, 3, 2, 2)
    groups = np.arange(48) // 8
    splits = list(GroupKFold(3).split(X, y, np.arange(48) // 8))
    result = decode(QDA(), X, y, splits, n_permutations=3, groups=groups, random_state=5)
    permutations = PermutationScheme.from_splits(y, groups, splits, 3, np.random.RandomState(5).randint(2**31 - 1))
    for order, scores in zip(next(permutations.iterate_blocks(3))[1], result.permutation_scores, strict=True):
        assert_array_equal(groups[order], groups)
        assert (y[order] != y).any()
        assert_allclose(scores, [cross_val_score(QDA(), X[order, :, p], y, cv=splits).mean() for p in range(2)])


@pytest.mark.parametrize(
    ("cv", "runs"), [(StratifiedKFold(3), 400), (ShuffleSplit(4, test_size=0.5, random_state=0), 100)]
)
@pytest.mark.slow
def test_corrected_p_values_control_familywise_error(cv, runs):
    rng = np.random.default_rng(0)
    y = np.arange(36) % 2
    min_p_values = []
    for run in range(runs):
        X = rng.normal(size=(36, 3, 8)).cumsum(axis=2)
        min_p_values.append(
            decode(LDA(shrinkage=0.1), X, y, cv, "roc_auc", 9, random_state=run).corrected_p_values.min()
        )
    rate = np.mean(np.array(min_p_values) <= 0.2)
    error = (0.2 * 0.8 / runs) ** 0.5
    assert 0.2 - 3 * error < rate < 0.2 + 2.5 * error


@pytest.fixture(scope="module")
def evoked():
    X = np.random.default_rng(1).normal(size=(80, 4, 12))
    y = np.arange(80) % 2
    X[y == 1, :, 4:8] += 1.5
    return X, y


def test_p_values_detect_effect(evoked):
    result = decode(LDA(), *evoked, n_permutations=99, random_state=0)
    mean = result.scores.mean(axis=0)
    null = result.permutation_scores
    assert_array_equal((result.corrected_p_values <= 0.05).nonzero()[0], range(4, 8))
    assert_allclose(result.p_values, (1 + (null >= mean - 1e-9).sum(axis=0)) / 100)
    assert_allclose(result.corrected_p_values, (1 + (null.max(axis=1)[:, None] >= mean - 1e-9).sum(axis=0)) / 100)
    one_thread = decode(LDA(n_jobs=1), *evoked, n_permutations=40, random_state=0)
    assert_allclose(one_thread.permutation_scores, null[:40])


@pytest.mark.slow
def test_memory_growth_is_limited_to_permutation_scores(measure_peak_bytes):
    X, y, _ = make_epochs(200, 16, 40, 2)
    small_peak, large_peak = (
        measure_peak_bytes(lambda count=count: decode(LDA(n_jobs=1), X, y, n_permutations=count))
        for count in (200, 2000)
    )
    assert large_peak - small_peak < 2 * 1800 * 40 * 8


def test_verbose_shows_progress_bar(evoked, capsys):
    decode(LDA(), *evoked, n_permutations=9, verbose=True)
    assert "120/120" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scoring": "f1"}, "scoring must be one of"),
        ({"n_permutations": -1}, "n_permutations"),
        ({"groups": [1, 2]}, "one group"),
        ({"groups": np.arange(80) // 40}, "2 groups cannot fill 5 folds"),
        ({"groups": np.arange(80) % 10, "n_permutations": 5}, "one class only"),
        ({"groups": np.arange(80) % 2, "cv": 2}, "at least 2 classes"),
        ({"cv": []}, "at least one split"),
        ({"estimator": MahalanobisDetector()}, "needs a classifier"),
        ({"X": np.full((80, 2, 2), np.nan)}, "NaN"),
    ],
)
def test_decode_raises_on_invalid_parameters(evoked, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        decode(**{"estimator": LDA(), "X": evoked[0], "y": evoked[1], **options})


def test_display_plots_scores_and_significance(evoked):
    import matplotlib.pyplot as plt

    time_course = decode(LDA(), *evoked, n_permutations=99, random_state=0)
    display = DecodingDisplay.from_decoding(time_course, np.arange(12) / 10)
    assert_allclose(display.line_.get_ydata(), time_course.scores.mean(axis=0))
    assert_allclose([(span.get_x(), span.get_width()) for span in display.stretches_], [(0.35, 0.4)])
    assert 0.3 < display.band_.get_paths()[0].vertices[:, 1].min() < 0.5
    matrix = decode(LDA(), *evoked, n_permutations=39, generalize=True, random_state=0)
    assert_allclose(DecodingDisplay.from_decoding(matrix).image_.get_array(), matrix.scores.mean(axis=0))
    with pytest.raises(ValueError, match="times must be 12"):
        DecodingDisplay.from_decoding(time_course, [0, 1])
    plt.close("all")
