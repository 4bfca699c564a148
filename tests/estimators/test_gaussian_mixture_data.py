"""`GaussianMixture` on batches, Dask arrays, rasters and frames."""

import threading

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score

from fastgd import GaussianMixture
from fastgd.models.density import config
from fastgd.models.density.sample import WeightedSample
from tests.mixture_reference import COVARIANCE_TYPES
from tests.samples import make_blobs

pytestmark = pytest.mark.filterwarnings("error")
for_each_type = pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
X, Y, QUERIES = make_blobs((200, 150, 250), spread=4)
WEIGHTS = np.arange(600) % 3
INCOMPLETE_X = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
BANDS = ["blue", "green", "red", "nir"]


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(config, "_MAX_SAMPLE_ROW_COUNT", 200)


def fit_in_batches(model, rows, batch_size, weights=None, **options):
    for start in range(0, len(rows), batch_size):
        span = slice(start, start + batch_size)
        model.partial_fit(rows[span], sample_weight=None if weights is None else weights[span], **options)
    return model


def assert_same_density(model, expected, tolerance=1e-6):
    assert_allclose(model.score_samples(QUERIES), expected.score_samples(QUERIES), atol=tolerance)


def test_merged_sample_represents_weighted_rows():
    rng = np.random.default_rng(0)
    rows = np.sort(rng.random((40_000, 1)), axis=0)
    weights = rows[:, 0] ** 4
    weights[0] = weights.sum()
    parts = [WeightedSample.from_rows(rows[part], weights[part], 1000, rng) for part in np.split(np.arange(40_000), 8)]
    sample = WeightedSample.from_samples(parts, 1000)
    assert len(sample.X) == 1000
    assert_allclose(sample.compute_adjusted_weights() @ sample.X, weights @ rows, rtol=0.03)


@for_each_type
def test_stream_of_one_gaussian_is_exact(covariance_type):
    model = GaussianMixture(covariance_type=covariance_type)
    assert_same_density(fit_in_batches(clone(model), X, 70, WEIGHTS), clone(model).fit(X, sample_weight=WEIGHTS))
    decayed_weights = np.repeat([0.25, 0.5, 1], 200)
    assert_same_density(fit_in_batches(clone(model), X, 200, decay=0.5), clone(model).fit(X, None, decayed_weights))
    assert_same_density(fit_in_batches(clone(model), X, 200, decay=0), model.fit(X[400:]))


@for_each_type
@pytest.mark.usefixtures("small_samples")
@pytest.mark.parametrize(("is_sorted", "batch_size"), [(False, 2), (False, 100), (True, 20)])
@pytest.mark.slow
def test_stream_reaches_likelihood_of_fit(covariance_type, is_sorted, batch_size):
    rows = X[Y.argsort()] if is_sorted else X
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0)
    assert fit_in_batches(clone(model), rows, batch_size).score(X) > model.fit(X).score(X) - 0.15


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vowel", "sat", "letter"])
def test_sorted_stream_reaches_likelihood_of_fit_on_real_data(load_dataset, name):
    rows, labels, _, _ = load_dataset(name)
    rows = (rows + np.random.default_rng(0).random(rows.shape) * (name != "vowel"))[labels.argsort()]
    model = GaussianMixture(6, random_state=0)
    worst_score = min(clone(model).set_params(random_state=seed).fit(rows).score(rows) for seed in range(3))
    assert fit_in_batches(model, rows, len(rows) // 10).score(rows) > worst_score - 0.1


def test_stream_selects_count_with_weights_and_missing_values():
    order = Y.argsort()
    model = GaussianMixture("auto", covariance_type="diag", missing="marginalize", random_state=0)
    fit_in_batches(model, INCOMPLETE_X[order], 200, WEIGHTS)
    assert adjusted_rand_score(Y, model.predict(X)) > 0.95


def test_stream_keeps_component_indices():
    model = GaussianMixture(3, random_state=np.random.RandomState(0)).partial_fit(X[:60])
    labels = model.predict(X)
    for batch in np.split(X[60:], 9):
        assert (model.partial_fit(batch).predict(X) == labels).mean() > 0.9


def test_partial_fit_continues_fit():
    model = GaussianMixture(3, random_state=0)
    assert_allclose(clone(model).fit(X[:300]).partial_fit(X[300:]).score(X), model.fit(X).score(X), atol=2e-3)


@for_each_type
def test_partial_fit_after_fit_moves_a_component_to_a_new_cluster(covariance_type):
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(X[Y < 2])
    assert adjusted_rand_score(Y, fit_in_batches(model, X[Y == 2], 50).predict(X)) > 0.9


@pytest.mark.parametrize(
    ("batch", "message"), [(X[:, :3], "3 features"), (INCOMPLETE_X, "NaN"), (np.full((1, 4), -9999), "no-data")]
)
def test_invalid_batch_changes_nothing(batch, message):
    model = GaussianMixture(3, random_state=0).partial_fit(X[:300])
    with pytest.raises(ValueError, match=message):
        model.partial_fit(batch)
    model.partial_fit(np.ma.masked_all((5, 4))).partial_fit(X[300:])
    assert_array_equal(model.means_, fit_in_batches(clone(model), X, 300).means_)


def test_concurrent_batches_are_all_added():
    model = GaussianMixture()
    threads = [threading.Thread(target=fit_in_batches, args=(model, part, 10)) for part in np.split(X, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same_density(model, GaussianMixture().fit(X))


@for_each_type
@pytest.mark.parametrize("rows", [X, INCOMPLETE_X], ids=["complete", "incomplete"])
def test_dask_fit_matches_host_fit(covariance_type, rows):
    model = GaussianMixture(3, covariance_type=covariance_type, missing="marginalize", random_state=0).fit(X[:50])
    model.set_params(warm_start=True)
    expected = clone(model).fit(X[:50]).fit(rows, sample_weight=WEIGHTS)
    lazy_rows = da.from_array(rows, ((250, 0, 1, 349), 3))
    assert_same_density(model.fit(lazy_rows, sample_weight=da.from_array(WEIGHTS, 100)), expected)
    assert_allclose(model.bic(lazy_rows, WEIGHTS), expected.bic(rows, WEIGHTS))


@pytest.mark.usefixtures("small_samples")
@pytest.mark.parametrize("component_count", [3, "auto"])
def test_dask_fit_takes_one_pass_for_each_iteration(component_count):
    read_sizes = []

    def read_block(block):
        read_sizes.append(len(block))
        return block

    lazy_rows = da.from_array(X[Y.argsort()], (150, -1)).map_blocks(read_block, meta=X[:0])
    model = GaussianMixture(component_count, random_state=0).fit(lazy_rows)
    outputs = model.predict_proba(lazy_rows)
    assert sum(read_sizes) == len(X) * (1 + model.n_iter_)
    assert_allclose(outputs.compute(), model.predict_proba(X[Y.argsort()]))
    assert adjusted_rand_score(Y, model.predict(X)) > 0.95


@pytest.mark.slow
def test_dask_fit_needs_memory_for_a_few_blocks(measure_peak_bytes):
    import dask

    rows = da.random.default_rng(0).normal(size=(2_000_000, 4), chunks=(40_000, -1))
    with dask.config.set(scheduler="synchronous"):
        assert measure_peak_bytes(lambda: GaussianMixture(2, tol=1, random_state=0).fit(rows)) < rows.nbytes / 4


def test_dask_array_with_unknown_chunk_sizes():
    lazy_rows = da.from_array(X, 200)
    filtered = lazy_rows[lazy_rows[:, 0] > 0]
    assert_same_density(GaussianMixture().fit(filtered), GaussianMixture().fit(X[X[:, 0] > 0]))
    assert_same_density(GaussianMixture().partial_fit(filtered), GaussianMixture().fit(X[X[:, 0] > 0]))


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("missing", ["raise", "marginalize"])
def test_raster_with_nodata_matches_its_pixels(is_lazy, missing):
    values = np.nan_to_num(INCOMPLETE_X, nan=-9999).T.reshape(4, 20, 30)
    raster = xr.DataArray(values, {"band": BANDS}, ("band", "y", "x"), attrs={"_FillValue": -9999})
    raster = raster.chunk(y=10) if is_lazy else raster
    weights = xr.DataArray(WEIGHTS.reshape(20, 30), dims=("y", "x")).T
    is_valid = ~np.isnan(INCOMPLETE_X).any(axis=1) | (missing == "marginalize")
    model = GaussianMixture(
        3,
        missing=missing,
        means_init=[X[k == Y].mean(axis=0) for k in range(3)],
        tol=1e-7,
        max_iter=500,
        random_state=0,
    )
    expected = clone(model).fit(INCOMPLETE_X[is_valid], sample_weight=WEIGHTS[is_valid])
    assert_same_density(model.fit(raster, sample_weight=weights), expected, 1e-2)

    reordered = raster.sortby("band")
    probabilities = model.predict_proba(reordered)
    assert set(probabilities.dims) == {"y", "x", "component"}
    flat_probabilities = probabilities.transpose("y", "x", ...).values.reshape(600, 3)
    assert_allclose(flat_probabilities[is_valid], model.predict_proba(INCOMPLETE_X[is_valid]), atol=1e-9)
    assert np.isnan(flat_probabilities[~is_valid]).all()
    expected_bic = expected.bic(INCOMPLETE_X[is_valid], WEIGHTS[is_valid])
    assert_allclose(model.bic(reordered, weights), expected_bic, rtol=1e-6)
    assert_same_density(model.partial_fit(reordered, sample_weight=weights), expected, 1e-2)


@pytest.mark.parametrize("shape", [(600,), (20, 30)])
def test_masked_rows_are_skipped(shape):
    image = np.ma.masked_invalid(INCOMPLETE_X).reshape(*shape, 4)
    is_valid = ~np.isnan(INCOMPLETE_X).any(axis=1)
    expected = GaussianMixture(3, random_state=0).fit(X[is_valid], sample_weight=WEIGHTS[is_valid])
    model = clone(expected)
    assert_array_equal(model.fit_predict(image, None, WEIGHTS.reshape(shape)).mask.ravel(), ~is_valid)
    assert_same_density(model, expected)
    assert_allclose(model.score(image), expected.score(X[is_valid]))


def test_continued_fit_checks_column_names():
    frame = pd.DataFrame(X, columns=BANDS)
    model = GaussianMixture(3, warm_start=True).fit(frame)
    for method in (model.fit, model.partial_fit, model.score):
        with pytest.raises(ValueError, match="same order"):
            method(frame[BANDS[::-1]])
    assert model.partial_fit(frame).feature_names_in_.tolist() == BANDS


@pytest.mark.usefixtures("small_samples")
def test_array_near_memory_limit_is_read_in_place(monkeypatch):
    expected = GaussianMixture(3, tol=1e-6, random_state=0).fit(X)
    monkeypatch.setattr("fastgd.models.density.rows.get_memory_limit", lambda: X.nbytes)
    assert_same_density(clone(expected).fit(X), expected, 0.01)
