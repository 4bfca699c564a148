"""Saved `GaussianMixture` models. The files in format3_density are never written again."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastgd import GaussianMixture, load, save
from tests.mixture_reference import COVARIANCE_TYPES
from tests.samples import make_blobs

FROZEN_DIRECTORY = Path(__file__).parent / "format3_density"
METHODS = ("predict", "predict_proba", "score_samples", "mahalanobis")
X, _, QUERIES = make_blobs(spread=2, queries=5)
for_each_type = pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)


@for_each_type
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_loaded_model_predicts_and_continues_identically(covariance_type, dtype, tmp_path):
    frame = pd.DataFrame(X.astype(dtype), columns=list("abcd"))
    frame.iloc[0, 0] = np.nan
    model = GaussianMixture(3, covariance_type=covariance_type, missing="marginalize", random_state=0).fit(frame)
    for statistics in (False, True):
        save(model, tmp_path / "model.npz", statistics)
        loaded = load(tmp_path / "model.npz")
        for method in METHODS:
            assert_array_equal(getattr(loaded, method)(frame), getattr(model, method)(frame), strict=True)
        for name in ("covariances_", "precisions_cholesky_", "lower_bounds_", "n_iter_", "converged_"):
            assert_array_equal(getattr(loaded, name), getattr(model, name), strict=True)
    assert_allclose(loaded.partial_fit(frame[:30]).means_, model.partial_fit(frame[:30]).means_)


def test_partial_fit_needs_saved_statistics(tmp_path):
    model = GaussianMixture(2).fit(X)
    save(model, tmp_path / "model.npz", statistics=False)
    with pytest.raises(ValueError, match="needs the training statistics"):
        load(tmp_path / "model.npz").partial_fit(X)
    assert model.partial_fit(X).n_iter_ > 0


def test_assigned_parameters_are_saved(tmp_path):
    model = GaussianMixture(2).fit(X)
    model.means_[0] += 1
    save(model, tmp_path / "model.npz")
    assert_array_equal(load(tmp_path / "model.npz").means_, model.means_)


@for_each_type
@pytest.mark.parametrize("suffix", ["", "_bare"])
def test_frozen_file_reproduces_recorded_outputs(covariance_type, suffix):
    loaded = load(FROZEN_DIRECTORY / f"{covariance_type}{suffix}.npz")
    recorded_outputs = json.loads((FROZEN_DIRECTORY / "outputs.json").read_text())[covariance_type]
    for method in METHODS:
        assert_allclose(getattr(loaded, method)(QUERIES), recorded_outputs[method], rtol=1e-9, atol=1e-9)
    if not suffix:
        assert_allclose(loaded.partial_fit(X + 0.01).weights_ @ loaded.means_, X.mean(axis=0) + 0.005)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_inconsistent_array_is_rejected(covariance_type, tmp_path):
    arrays = dict(np.load(FROZEN_DIRECTORY / f"{covariance_type}.npz"))
    changes = [(key, values[:-1]) for key, values in arrays.items() if values.ndim and key != "density/lower_bounds"]
    changes += [(key, -arrays[key]) for key in ("density/weights", "density/covariances", "density/whiteners")]
    for key, values in changes:
        np.savez(tmp_path / "model.npz", **arrays | {key: values})
        with pytest.raises(ValueError, match="inconsistent"):
            load(tmp_path / "model.npz")
