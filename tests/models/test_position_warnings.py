"""Per-position models emit one `RepairWarning` where a separate fit would emit any."""

import pickle
import warnings

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

from fastgd import MahalanobisDetector, PerPosition, RepairWarning, decode, load, save
from fastgd.models.positions import decoding
from tests.samples import LDA, QDA, RDA, make_epochs


def record_warning_files(call, *arguments, **options):
    """Return the file name of warning `RepairWarning` that the call emits."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments, **options)
    return [warning.filename for warning in caught if warning.category is RepairWarning]


@pytest.mark.parametrize("estimator", [LDA(), QDA(), RDA(0.5, 0), LDA(shrinkage=0.1), MahalanobisDetector()], ids=repr)
@pytest.mark.parametrize("redundant", [False, True])
@pytest.mark.slow
def test_fit_warns_if_any_separate_fit_warns(estimator, redundant):
    for n in range(5, 50):
        X, y, _ = make_epochs(n, 8, 3, 2)
        X[:, 2, 0] = y * np.arange(n)
        y[:2] = 0
        if redundant:
            X[:, 5:] = X[:, :3] + X[:, 1:4]
        expected = any(record_warning_files(clone(estimator).fit, X[:, :, p], y) for p in range(3))
        assert record_warning_files(PerPosition(estimator).fit, X, y) == [__file__] * expected, n


def test_small_neighborhood_warns_beside_singular_one():
    X, y, _ = make_epochs(24, 40, 1, 2)
    model = PerPosition(QDA(), sparse.csr_array(np.tri(40)[[39, 7, 1]]))
    assert record_warning_files(model.fit, X[:, :, 0], y) == [__file__]
    assert record_warning_files(decode, model, X[:, :, 0], y) == [__file__]


@pytest.mark.parametrize(("n", "count"), [(10, 0), (30, 1), (200, 0)])
def test_decode_warns_once_for_all_folds_blocks_and_permutations(n, count, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_BUDGET", 1)
    assert record_warning_files(decode, QDA(), *make_epochs(n, 8, 40, 2)[:2], n_permutations=3) == [__file__] * count


@pytest.mark.parametrize(("n", "count"), [(10, 0), (30, 1), (200, 0)])
@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
def test_decode_builds_unbatched_model_only_to_warn(n, count, monkeypatch):
    from fastgd.estimators import positions

    calls = []
    fit_at = positions._build_position_state
    monkeypatch.setattr(positions, "_build_position_state", lambda *arguments: calls.append(1) or fit_at(*arguments))
    decode(QDA(), *make_epochs(n, 8, 40, 2)[:2])
    assert len(calls) == count


def test_decode_warns_for_fold_with_missing_class():
    X, y, _ = make_epochs(30, 8, 4, 3)
    assert record_warning_files(decode, QDA(), X, y, [(np.flatnonzero(y != 1), np.arange(30))]) == [__file__]


@pytest.mark.parametrize("access", [PerPosition.predict, lambda model, _: model.repaired_, lambda model, _: model[0]])
def test_partial_fit_warns_once_on_first_use(access):
    X, y, _ = make_epochs(22, 8, 4, 2)
    model = PerPosition(QDA())
    for batch, count in ((np.s_[:8], 0), (np.s_[8:20], 1), (np.s_[20:], 0)):  # singular, repaired, repaired again
        assert record_warning_files(model.partial_fit, X[batch], y[batch]) == []
        model = pickle.loads(pickle.dumps(model))
        assert record_warning_files(access, model, X) == [__file__] * count
        assert record_warning_files(access, model, X) == []
    assert record_warning_files(model.fit, X, y) == [__file__]
    assert record_warning_files(model.partial_fit(X[:2], y[:2]).predict, X) == []


@pytest.mark.parametrize("statistics", [True, False])
def test_save_warns_after_partial_fit_and_load_does_not(statistics, tmp_path):
    X, y, _ = make_epochs(24, 8, 4, 2)
    model = PerPosition(QDA()).partial_fit(X, y)
    assert record_warning_files(save, model, tmp_path / "model", statistics) == [__file__]
    assert record_warning_files(model.predict, X) == record_warning_files(load(tmp_path / "model").predict, X) == []
