"""The false-alarm rate of the calibrated threshold, on data that is not Gaussian."""

import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from benchmarks import datasets
from fastgd import MahalanobisDetector as Detector
from fastgd import PerPosition
from fastgd.models.outliers.interpolation import search_rows

DISTRIBUTIONS = {
    "student": lambda rng, shape: rng.standard_t(3, shape),
    "lognormal": lambda rng, shape: rng.lognormal(size=shape),
    "uniform": lambda rng, shape: rng.random(shape),
    "poisson": lambda rng, shape: rng.poisson(1.5, shape).astype(float),
}


def draw_rows(row_count, row_shape=(5,), seed=0, name="student"):
    return DISTRIBUTIONS[name](np.random.default_rng(seed), (row_count, *row_shape))


def compute_alarm_rate(model, X):
    return np.mean(model.predict(X) == -1)


def save_and_load(model, directory, statistics=True):
    fastgd.save(model, directory / "model.npz", statistics)
    return fastgd.load(directory / "model.npz")


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("contamination", [0.002, 0.01, 0.1, 0.5])
@pytest.mark.parametrize("options", [{}, {"shrinkage": 0.3}, {"robust": True}], ids=str)
def test_alarm_rate_matches_contamination(name, contamination, options):
    model = Detector(contamination, **options).fit(draw_rows(20_000, name=name))
    queries = draw_rows(50_000, seed=1, name=name)
    assert compute_alarm_rate(model, queries) == pytest.approx(contamination, rel=0.4)
    assert_array_equal(model.predict(queries) == -1, model.p_values(queries) < contamination)
    assert_allclose(model.decision_function(queries), model.score_samples(queries) - model.offset_, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["letter", "optdigits", "sat", "indian_pines", "clinc150"])
def test_alarm_rate_is_bounded_on_real_data(name, data_directory):
    X = np.random.default_rng(0).permutation(datasets.load_dataset(data_directory, name).X)
    assert 0.002 <= compute_alarm_rate(Detector().fit(X[:2000]), X[2000:5000]) <= 0.025
    assert 0.002 <= compute_alarm_rate(Detector(robust=True).fit(X[:2000]), X[2000:5000]) <= 0.15


def test_p_values_are_uniform():
    X = draw_rows(5000)
    model = Detector().fit(X)
    for p_values in (model.p_values(draw_rows(20_000, seed=1)), model.p_values(X, training=True)):
        for level in (0.005, 0.05, 0.3, 0.9):
            assert np.mean(p_values < level) == pytest.approx(level, rel=0.3)


@pytest.mark.parametrize("row_count", [300, 12_000])
def test_threshold_ignores_row_order_and_batching(row_count):
    X = draw_rows(row_count)
    stream = Detector()
    for batch in np.split(X[np.argsort(X[:, 0])], [*range(1, 280), row_count // 2 + 140]):
        stream.partial_fit(batch)
    expected = Detector().fit(X).offset_
    for model in (stream, Detector().fit(X[::-1]), Detector().fit(da.from_array(X, (row_count // 7, 2)))):
        assert model.offset_ == pytest.approx(expected)


def test_stream_memory_is_bounded():
    model = Detector()
    for seed in range(30):
        model.partial_fit(draw_rows(2000, seed=seed))
        assert sum(len(part.X) for part in model._stored_state.sample.parts) <= 10_000


@pytest.mark.parametrize("row_shape", [(5,), (5, 3)])
def test_stream_continues_after_loading(row_shape, tmp_path):
    model = Detector() if len(row_shape) == 1 else PerPosition(Detector())
    for batch in np.split(draw_rows(4000, row_shape), [*range(1, 15), *range(100, 4000, 300), 3999]):
        model = save_and_load(model.partial_fit(batch), tmp_path)
    assert 0.005 < compute_alarm_rate(model, draw_rows(20_000, row_shape, seed=1)) < 0.02


def test_files_and_pickles_hold_no_training_row(tmp_path):
    X = draw_rows(500)
    model = Detector().partial_fit(X)
    assert X[7, 2].tobytes() not in pickle.dumps(model)
    fastgd.save(model, tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as arrays:
        assert not any(X[7, 2].tobytes() in array.tobytes() for array in arrays.values())


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize("shape", [(500, 5), (30, 100)])
def test_loading_keeps_calibration(shape, statistics, tmp_path):
    X = draw_rows(shape[0], shape[1:])
    model = Detector().fit(X)
    loaded = save_and_load(model, tmp_path, statistics)
    assert (loaded.offset_, loaded.threshold) == (model.offset_, "auto")
    assert_array_equal(loaded.p_values(X, training=True), model.p_values(X, training=True))


@pytest.mark.parametrize("shape", [(300, 40), (80, 100)])
def test_copies_behave_like_weights(shape):
    X = draw_rows(shape[0], shape[1:])
    counts = np.arange(len(X)) % 4 + 2
    model = Detector(0.1).fit(X.repeat(counts, axis=0))
    assert model.offset_ == pytest.approx(Detector(0.1).fit(X, sample_weight=counts).offset_)
    assert 0.03 < compute_alarm_rate(model, draw_rows(3000, shape[1:], seed=1)) < 0.2


@pytest.mark.parametrize("total_weight", [1e-6, 1, 1234.5])
def test_threshold_ignores_scale_of_fractional_weights(total_weight):
    X = draw_rows(500)
    model = Detector().fit(X, sample_weight=np.full(500, total_weight / 500))
    assert model.offset_ == pytest.approx(Detector().fit(X).offset_)


def test_groups_calibrate_for_new_groups():
    rng = np.random.default_rng(0)
    groups = np.arange(150).repeat(10)
    X = rng.normal(size=(150, 30))[groups] + rng.normal(0, 0.05, (1500, 30))
    queries = rng.normal(size=(5000, 30))
    assert compute_alarm_rate(Detector(0.05).fit(X), queries) > 0.2
    assert 0.01 < compute_alarm_rate(Detector(0.05).fit(X, groups=groups), queries) < 0.1
    with pytest.raises(ValueError, match="only one group"):
        Detector().fit(X, groups=0 * groups)
    with pytest.raises(ValueError, match="Dask"):
        Detector().fit(da.from_array(X), groups=groups)


@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
@pytest.mark.parametrize("shape", [(2000, 4, 6), (100, 80, 20)])
def test_per_position_alarm_rate_matches_contamination(shape):
    model = PerPosition(Detector(0.05)).fit(draw_rows(shape[0], shape[1:]))
    assert 0.025 < compute_alarm_rate(model, draw_rows(1000, shape[1:], seed=1)) < 0.07
    assert model[3].offset_ == pytest.approx(model.offset_[3])


@pytest.mark.parametrize("knot_count", [1, 2, 7, 16])
def test_search_rows_matches_searchsorted(knot_count):
    rng = np.random.default_rng(0)
    knots = np.sort(rng.integers(9, size=(5, knot_count)))
    values = rng.integers(-1, 10, size=(5, 30))
    assert_array_equal(search_rows(knots, values), list(map(np.searchsorted, knots, values, strict=True)))
