"""The fast paths for the nearest class's distance agree with computing all the distances."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.suites.problems import convert_to_layout
from fastgd.backends.cpu.cost_model import Stage
from fastgd.backends.cpu.fast_paths import select_fast_path
from fastgd.backends.cpu.pruning import PrunedDevianceScorer
from fastgd.scoring.evaluation import evaluate_reference
from fastgd.scoring.queries import SumQuery
from tests.samples import LDA, QDA, append_columns, make_blobs

allow_repair = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")


def uses_nearest_class_path(query):
    return select_fast_path(Stage.QUERY, query.score_queries[0]) is not None


@allow_repair
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-10), ("f4", 2e-5)])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e4), (1e-15, 0), (1e15, 1e17)])
@pytest.mark.parametrize(("class_count", "d", "class_size"), [(30, 33, 9), (70, 64, 5), (25, 300, 3)])
def test_lda_distances_match_reference_for_many_classes(class_count, d, class_size, scale, offset, dtype, tolerance):
    X, y, queries = make_blobs((class_size,) * class_count, d, queries=700, spread=0.5)
    priors = np.arange(class_count) / np.arange(class_count).sum()  # distances do not depend on them
    model = LDA(priors=priors).fit(append_columns(X * scale + offset, 1.0), y)
    rows = append_columns(np.r_[queries, 1e3 * queries[:9]] * scale + offset, 1.0).astype(dtype)
    assert uses_nearest_class_path(model._model.nearest) or d > class_size * class_count
    for _ in range(2):
        actual = model.nearest_distance(rows)
        assert actual.dtype == dtype
        assert_allclose(actual, evaluate_reference(model._model.nearest, rows), rtol=tolerance)
    assert_array_equal(model.nearest_distance(rows[:3]), actual[:3])
    expected = evaluate_reference(
        replace(model._stored_state.relative_model, precision_difference=None).scores, rows[:700]
    )  # from two full distances
    assert_allclose(model.relative_distance(rows[:700]), expected, atol=2 * tolerance * actual[:700].max())


@pytest.mark.parametrize(("dtype", "layout"), [("uint8", "C"), ("float64", "F"), ("float64", "pandas columns")])
def test_nearest_distance_supports_other_dtypes_and_layouts(dtype, layout):
    X, y, queries = make_blobs((9,) * 30, 40, queries=300)
    model = LDA().fit(convert_to_layout(X, dtype, layout), y)
    rows = convert_to_layout(queries, dtype, layout)
    assert uses_nearest_class_path(model._model.nearest)
    assert_allclose(model.nearest_distance(rows), model.mahalanobis(rows).min(axis=1), rtol=1e-10)


def test_nearest_distance_ignores_empty_class():
    X, y, queries = make_blobs((9,) * 30, 40)
    model = LDA().partial_fit(X, y + 1, classes=range(31))
    rows = np.r_[queries, model._model.means[:1] + 0.1]
    assert uses_nearest_class_path(model._model.nearest)
    assert_allclose(model.nearest_distance(rows), model.mahalanobis(rows).min(axis=1), rtol=1e-10)


@pytest.mark.parametrize("spread", [1, 100], ids=["float32 kernel", "float64 kernel"])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN.*column 7"), (1e30, "overflow float32")])
def test_nearest_distance_raises_on_nan_and_overflow(spread, value, message):
    X, y, queries = make_blobs((9,) * 30, 40, spread=spread)
    model = LDA().fit(X, y)
    rows = queries.astype("f4")
    rows[3, 7] = value
    assert uses_nearest_class_path(model._model.nearest)
    with pytest.raises(ValueError, match=message):
        model.nearest_distance(rows)


@pytest.mark.parametrize("method", ["nearest_distance", "score_samples"])
def test_distances_are_pruned_with_constant_column(method, monkeypatch):
    X, y, queries = make_blobs((300,) * 10, 64, queries=600, spread=3)
    model = QDA().fit(append_columns(X, 1.0), y)
    rows = append_columns(queries, 1.5)
    query = model._model.nearest if method == "nearest_distance" else model._model.log_density
    pruned_row_counts = []
    run_kernel = PrunedDevianceScorer.run_kernel

    def record_row_count(scorer, X, *arguments):
        pruned_row_counts.append(len(X))
        return run_kernel(scorer, X, *arguments)

    monkeypatch.setattr(PrunedDevianceScorer, "run_kernel", record_row_count)
    for _ in range(2):
        assert_allclose(getattr(model, method)(rows), evaluate_reference(query, rows), rtol=1e-10)
    assert isinstance(query, SumQuery)
    assert sum(pruned_row_counts) == 600


@allow_repair
@pytest.mark.parametrize(("dtype", "layout"), [("uint8", "C"), ("float32", "F"), ("float64", "pandas columns")])
@pytest.mark.parametrize(("class_count", "d", "class_size"), [(2, 5, 30), (70, 50, 9), (60, 130, 9), (55, 200, 2)])
def test_relative_distance_uses_one_low_rank_factor(class_count, d, class_size, dtype, layout):
    X, y, queries = make_blobs((class_size,) * class_count, d, queries=300, spread=0.3)
    rows = convert_to_layout(queries, dtype, layout)
    model = LDA(shrinkage=0.5 if class_size == 2 else None)
    model.partial_fit(convert_to_layout(X, dtype, layout), y + 1, classes=range(class_count + 1))
    relative = model._stored_state.relative_model
    linear_term, quadratic_term = relative.scores.score_queries
    assert uses_nearest_class_path(linear_term) == (class_count > 2)
    assert quadratic_term.score_function.factors.shape[1] <= min(class_count, d)
    expected = evaluate_reference(replace(relative, precision_difference=None).scores, np.asarray(rows, float))
    tolerance = (1e-5 if dtype == "float32" else 1e-11) * model.nearest_distance(rows).max()
    for _ in range(2):
        assert_allclose(model.relative_distance(rows), expected, atol=tolerance)


@pytest.mark.parametrize("spread", [1, 4, 6, 15, 100])
def test_float32_relative_distance_matches_float64(spread):
    X, y, _ = make_blobs((1000,) * 3, 20, spread=spread)
    model = LDA().fit(X, y)
    rows = X.astype("f4")
    assert_allclose(model.relative_distance(rows), model.relative_distance(rows.astype("f8")), atol=5e-4)
