"""Fast paths are selected where they are faster, and give the same labels as the general path."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.fast_paths import CASES
from benchmarks.suites.problems import convert_to_layout
from fastgd.backends.cpu.fast_paths import FAST_PATHS, select_ranker, select_scorer
from fastgd.backends.cpu.float32_screening import get_float32_margin
from fastgd.backends.cpu.integer_screening import QuantizedRanker, QuantizedScorer
from fastgd.backends.cpu.pruning import PrunedScorer
from fastgd.backends.cpu.quantization import supports_integer_screen
from fastgd.backends.cpu.scorer import Scorer, get_general_scorer
from fastgd.backends.precision import select_working_dtype
from fastgd.kernels.compiler.processor import TILE
from fastgd.validation.dtypes import FLOAT32, FLOAT64
from fastgd.validation.rows import to_rows
from tests.samples import LDA, MQDF, QDA, RDA, append_columns, make_blobs

allow_repair = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")


def predict_with_scorer(scorer_class, model, X, is_screened):
    query = model._model.labels
    labels = np.empty(len(X), np.int64)
    margin = get_float32_margin(query) if is_screened else None
    assert (margin is not None) == is_screened
    scorer_class(query, X.dtype, FLOAT32 if is_screened else select_working_dtype(query, X.dtype), margin)(X, labels)
    return labels


def select_label_scorer(model, X):
    """Return the scorer that the second call of `model.predict(X)` uses."""
    model.predict(X)
    return select_scorer(model._model.labels, to_rows(X))


def bisect_boundaries(model, X):
    """Return pairs of rows that straddle a decision boundary, at distances down to float64's resolution."""
    low = X[:-1]
    high = X[1:]
    rows = []
    for step in range(56):
        middle = (low + high) / 2
        is_same_class = model.decision_function(middle).argmax(axis=1) == model.decision_function(low).argmax(axis=1)
        low = np.where(is_same_class[:, None], middle, low)
        high = np.where(is_same_class[:, None], high, middle)
        if step % 5 == 0:
            rows += [low, high]
    return np.concatenate(rows)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(("d", "class_count", "spread"), [(24, 3, 2.0), (41, 30, 1.0), (66, 7, 0.1), (130, 4, 0.5)])
def test_pruned_labels_match_general_path(d, class_count, spread, dtype):
    X, y, queries = make_blobs((3 * d,) * class_count, d, queries=1003, spread=spread)
    model = QDA().fit(append_columns(X, 1.0), y)
    queries = append_columns(queries, 1.0).astype(dtype)
    expected = model.decision_function(queries).argmax(axis=1)
    assert_array_equal(predict_with_scorer(PrunedScorer, model, queries, is_screened=False), expected)
    column_major = np.asfortranarray(queries[:5])
    assert_array_equal(predict_with_scorer(PrunedScorer, model, column_major, is_screened=False), expected[:5])


@pytest.mark.parametrize("is_screened", [False, True])
def test_pruning_preserves_ties_and_zero_priors(is_screened):
    X, y, queries = make_blobs((120,) * 3, 40, queries=500)
    fitted = QDA(store_covariance=True).fit(X, y)
    indices = [2, 1, 0, 1, 2, 0]
    model = QDA.from_parameters(fitted.means_[indices], np.array(fitted.covariance_)[indices], [0] + [0.2] * 5)
    labels = predict_with_scorer(PrunedScorer, model, queries, is_screened)
    assert_array_equal(labels, model.decision_function(queries).argmax(axis=1))
    assert set(labels) == {1, 2, 4}


@pytest.mark.parametrize("offset", [0.0, 300.0])
@pytest.mark.parametrize(
    ("make_model", "scorer_class"),
    [(QDA, Scorer), (QDA, PrunedScorer), (LDA, Scorer), (MQDF, Scorer), (lambda: RDA(0, 1, "diagonal"), Scorer)],
)
def test_screened_labels_match_general_path_on_decision_boundaries(make_model, scorer_class, offset):
    X, y, queries = make_blobs((150,) * 20, 40, queries=150, spread=0.7)
    model = make_model().fit(X + offset, y)
    rows = np.concatenate([bisect_boundaries(model, queries + offset), 1e4 * queries, queries + offset])
    expected = model.decision_function(rows).argmax(axis=1)
    assert_array_equal(predict_with_scorer(scorer_class, model, rows, is_screened=True), expected)

    unscreened = np.empty_like(expected)
    get_general_scorer(model._model.labels, FLOAT64, FLOAT32)(rows, unscreened)
    assert (unscreened != expected).any(), "float32 without screening should mislabel some of these rows"


@pytest.mark.parametrize("column", [3, 40], ids=["used", "dropped"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("is_screened", [False, True])
def test_pruning_raises_on_non_finite_input(column, value, is_screened):
    X, y, queries = make_blobs((120,) * 4, 40, queries=300)
    queries = append_columns(queries, 0.0)
    queries[77, column] = value
    with pytest.raises(ValueError, match=f"column {column}"):
        predict_with_scorer(PrunedScorer, QDA().fit(append_columns(X, 0.0), y), queries, is_screened)


@pytest.mark.parametrize(("spread", "expected"), [(2.0, PrunedScorer), (0.02, Scorer)])
def test_pruning_is_selected_only_for_separated_classes(spread, expected):
    X, y, queries = make_blobs((400,) * 5, 48, queries=1000, spread=spread)
    assert type(select_label_scorer(QDA().fit(X, y), queries)) is expected


@allow_repair
@pytest.mark.parametrize("name", ["optdigits", "sat", "indian_pines"])
def test_pruned_labels_match_general_path_on_real_data(load_dataset, name):
    X, y, queries, _ = load_dataset(name)
    model = QDA().fit(X, y)
    assert type(select_label_scorer(model, queries)) is PrunedScorer
    assert_array_equal(model.predict(queries), model.classes_[model.decision_function(queries).argmax(axis=1)])


def test_first_short_call_of_each_model_uses_general_path():
    X, y, queries = make_blobs((400,) * 5, 48, queries=1000, spread=2)
    for _ in range(2):
        query = QDA().fit(X, y)._model.labels
        assert [type(select_scorer(query, to_rows(queries))) for _ in range(2)] == [Scorer, PrunedScorer]


@pytest.mark.skipif(
    TILE.integer_product.speedup < 4 and not TILE.narrow_product,
    reason="floating point may be faster without 8-bit dot products",
)
@pytest.mark.parametrize("layout", ["C", "F", "pandas columns"])
def test_integer_screen_is_selected_for_many_classes(layout):
    X, y, queries = make_blobs((3,) * 300, 130, queries=2100)
    model = LDA().fit(X, y.astype(str))
    rows = convert_to_layout(queries, "float32", layout)
    if layout not in ("C", "F"):
        rows.columns = range(130)
    order = np.argsort(-model.decision_function(rows), axis=1, kind="stable")
    assert type(select_label_scorer(model, rows)) is QuantizedScorer
    assert_array_equal(model.predict(rows), model.classes_[order[:, 0]])
    model.predict_top_k(rows, 3)
    assert type(select_ranker(model._model.get_top_labels_query(3), to_rows(rows))) is QuantizedRanker
    assert_array_equal(model.predict_top_k(rows, 3), model.classes_[order[:, :3]])


def test_integer_screen_is_not_selected_if_one_column_dominates_quantization_step():
    X, y, queries = make_blobs((3,) * 300, 130, queries=600)
    model = LDA().fit(append_columns(X, np.arange(900) // 450 + 2e-4 * X[:, 0] ** 2), y + 300 * (np.arange(900) // 450))
    assert supports_integer_screen(model._model.labels, X.dtype)
    assert type(select_label_scorer(model, append_columns(queries, 0.0))) is not QuantizedScorer


def test_labels_and_top_k_match_scores_on_real_embeddings(load_dataset):
    X, y, queries, _ = load_dataset("clinc150")
    model = LDA(solver="lsqr", shrinkage=0.1).fit(X, y)
    rows = queries.astype("f4")
    order = np.argsort(-model.decision_function(rows), axis=1, kind="stable")
    for _ in range(2):
        assert_array_equal(model.predict(rows), model.classes_[order[:, 0]])
        assert_array_equal(model.predict_top_k(rows, 5), model.classes_[order[:, :5]])


@pytest.mark.parametrize(("make_model", "class_count"), [(QDA, 8), (LDA, 3), (LDA, 60)])
def test_outputs_are_unchanged_with_all_fast_paths_disabled(make_model, class_count, monkeypatch):
    X, y, queries = make_blobs((200,) * class_count, 64, queries=600)

    def compute_outputs():
        model = make_model().fit(X, y)
        methods = model.predict, model.nearest_distance, lambda rows: model.predict_top_k(rows, 2)
        return [method(rows) for method in methods for rows in (queries[:1], queries, queries)]

    outputs = compute_outputs()
    for path in FAST_PATHS.values():
        monkeypatch.setattr(path, "supports", lambda *job: False)
    for actual, expected in zip(outputs, compute_outputs(), strict=True):
        assert_allclose(actual, expected, rtol=1e-10)


def test_every_fast_path_has_benchmark_cases():
    assert CASES.keys() == FAST_PATHS.keys()
