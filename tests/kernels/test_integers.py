"""The integer product, integer screening and the uint8 moments kernel, against floating-point results."""

import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

from fastgd.backends.cpu import accumulation
from fastgd.backends.cpu.integer_screening import QuantizedRanker, QuantizedScorer
from fastgd.backends.cpu.quantization import supports_integer_screen
from fastgd.backends.cpu.scorer import get_general_scorer
from fastgd.backends.cpu.top_k import Ranker
from fastgd.backends.precision import select_working_dtype
from fastgd.kernels.compiler.processor import TILE
from fastgd.kernels.simd.integer_products import (
    INTEGER_BLOCK_COLUMNS,
    INTEGER_BLOCK_ROWS,
    INTEGERS_PER_WORD,
    LEFT_OFFSET,
    QUANTIZED_DTYPE,
    compute_narrow_magnitudes,
    multiply_narrow_words,
    multiply_words,
    pack_words,
)
from fastgd.scoring.evaluation import evaluate_reference
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery, TopKQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind
from tests.samples import LDA, MQDF, append_columns, make_blobs

pytestmark = pytest.mark.slow  # compiles the screening and uint8 kernels
PRODUCTS = [product for product in (TILE.narrow_product, TILE.integer_product) if product]


def test_integer_product_is_exact_for_extreme_values():
    @njit
    def multiply_second_panel(left, right, step_count, sums):
        multiply_words(
            left, (0, step_count, 1), right, INTEGER_BLOCK_COLUMNS * step_count, step_count, sums, (0, 0), (0, 0)
        )

    rng = np.random.default_rng(0)
    step_count = 9
    left = rng.choice([-128, -1, 0, 5, 127], (INTEGER_BLOCK_ROWS, step_count * INTEGERS_PER_WORD))
    right = rng.choice([-128, -1, 0, 5, 127], (2 * INTEGER_BLOCK_COLUMNS, step_count * INTEGERS_PER_WORD))
    sums = np.empty((INTEGER_BLOCK_ROWS, INTEGER_BLOCK_COLUMNS), np.int32)
    multiply_second_panel(
        (left + LEFT_OFFSET).astype(QUANTIZED_DTYPE).view(np.int32).ravel(), pack_words(right), step_count, sums
    )
    assert_array_equal(sums, (left + LEFT_OFFSET) @ right[INTEGER_BLOCK_COLUMNS:].T)


@pytest.mark.skipif(TILE.narrow_product is None, reason="this processor has no narrow product")
def test_narrow_product_is_exact_up_to_its_limit():
    @njit
    def multiply_panel(left, right, step_count, sums):
        multiply_narrow_words(left, 0, right, 0, step_count, sums, (0, 0), (0, 0))

    rng = np.random.default_rng(0)
    product = TILE.narrow_product
    max_byte = 2 * product.left_offset
    max_magnitude = np.iinfo(np.int16).max // max_byte
    step_count = 3 * product.narrow_step_count
    left = rng.choice([0, 1, max_byte], (INTEGER_BLOCK_ROWS, 4 * step_count))
    left[0] = max_byte
    right = rng.normal(size=(INTEGER_BLOCK_COLUMNS, 4 * step_count))
    right[:2] = [[1], [-1]]
    right = np.trunc(right * max_magnitude / compute_narrow_magnitudes(right, product)[:, None]).astype(int)
    sums = np.empty((INTEGER_BLOCK_ROWS, INTEGER_BLOCK_COLUMNS), np.int32)
    multiply_panel(left.astype(np.uint8).view(np.int32).ravel(), pack_words(right, product), step_count, sums)
    assert_array_equal(sums, left @ right.T)


def check_screening(model, rows, k):
    """Compare each product's screen with the full scores. Return the precise one's fraction of proven `rows`."""
    return [check_product(model, rows, k, product) for product in PRODUCTS][-1]


def check_product(model, rows, k, product):
    """Compare screening with the full scores, and return the fraction of `rows` that needs no recomputation."""
    query = model._model.get_top_labels_query(k)
    assert supports_integer_screen(query.scores, np.dtype(float))
    ranker = QuantizedRanker(query, rows.dtype, product)
    actual, expected = np.empty((2, len(rows), k), np.int64)
    ranker(rows, actual)
    Ranker(query, rows.dtype)(rows, expected)
    assert_array_equal(actual, expected)
    if k == 1:
        label_query = model._model.labels
        actual, expected = np.empty((2, len(rows)), np.int64)
        QuantizedScorer(label_query, rows.dtype, select_working_dtype(label_query, rows.dtype), product)(rows, actual)
        get_general_scorer(label_query, rows.dtype)(rows, expected)
        assert_array_equal(actual, expected)
    return 1 - ranker.run_kernel(rows, np.empty((len(rows), k), np.int64), np.empty(len(rows), np.int64)) / len(rows)


@pytest.fixture(scope="module")
def many_class_data():
    return make_blobs((6,) * 70, 53, queries=203, spread=0.5)


@pytest.mark.parametrize("k", [1, 5])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e4), (1e-15, 0), (1e15, 1e17), (np.logspace(-9, 9, 53), 0)])
def test_screening_is_exact_for_any_scale_and_offset(many_class_data, scale, offset, dtype, k):
    X, y, queries = many_class_data
    model = LDA().fit(append_columns(X * scale + offset, 3.0), 7 * y - 9)
    assert check_screening(model, append_columns(queries * scale + offset, 4.0).astype(dtype), k) > 0.9


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 100), (1e-15, 0), (1e15, 1e17)])
def test_screening_is_exact_for_spiked_covariances(scale, offset, dtype, k):
    X, y, queries = make_blobs((20,) * 45, 53, queries=203, spread=0.5)
    X[:, :4] *= 8
    model = MQDF(5).fit(X * scale + offset, y)
    assert check_screening(model, (np.r_[queries, X[:99]] * scale + offset).astype(dtype), k) > 0.6


@pytest.mark.parametrize("class_count", [2, 3, 4, 15, 16, 17, 32, 33])
def test_screening_is_exact_for_spiked_class_counts_at_panel_boundaries(class_count):
    X, y, queries = make_blobs((20,) * class_count, 53, queries=203, spread=0.5)
    assert check_screening(MQDF(7).fit(X, y), np.r_[queries, X].astype("f4"), 1) > 0.6


@pytest.mark.parametrize("make_model", [LDA, lambda: MQDF(3)], ids=["linear", "spiked"])
@pytest.mark.parametrize("k", [1, 5])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_screening_is_exact_on_decision_boundaries_and_extreme_rows(many_class_data, dtype, k, make_model):
    X, y, queries = many_class_data
    model = make_model().fit(X, y)
    low = queries[:-1]
    high = queries[1:]
    batches = []
    for _ in range(56):  # bisection toward a change in the ranking
        middle = (low + high) / 2
        is_equal = (model.predict_top_k(middle, k) == model.predict_top_k(low, k)).all(axis=1, keepdims=True)
        low = np.where(is_equal, middle, low)
        high = np.where(is_equal, high, middle)
        batches += [low, high]
    batches += [1e6 * queries, 1e14 * queries, 1e-30 * queries, queries + 300 * np.eye(203, 53), X.mean(axis=0)[None]]
    assert 0.1 < check_screening(model, np.concatenate(batches).astype(dtype), k) < 0.9


@pytest.mark.parametrize("rounded_operand", ["rows", "weights"])
def test_screening_is_exact_for_correlated_rounding_errors(rounded_operand):
    """All columns have the same scale across the classes, so all elements but one are quantized to zero."""
    rng = np.random.default_rng(0)
    signs = rng.choice([-1.0, 1.0], (64, 64))
    near_diagonal = 20 * np.eye(64) + 20 * 0.49 / 127 * signs
    means, rows = (signs, near_diagonal) if rounded_operand == "rows" else (near_diagonal, signs)
    model = LDA.from_parameters(np.r_[means, -means], np.eye(64))
    for k in (1, 2):
        check_screening(model, np.r_[rows, -rows] * rng.uniform(0.99, 1, (128, 64)), k)


@pytest.mark.parametrize("rounded_operand", ["rows", "weights"])
def test_screening_is_exact_for_correlated_rounding_errors_in_spikes(rounded_operand):
    rng = np.random.default_rng(0)
    signs = rng.choice([-1.0, 1.0], (64, 64)) / 8
    near_diagonal = np.eye(64) + 8 * 0.49 / 127 * signs
    axes, rows = (signs, 20 * near_diagonal) if rounded_operand == "rows" else (near_diagonal, 20 * signs)
    score_function = ScoreFunction.from_means(
        ScoreKind.DIAGONAL,
        np.zeros((64, 64)),
        np.ones(64),
        np.arange(64),
        diagonal=np.ones((64, 64)),
        factors=0.95 * axes[:, None],
    )
    query = TopKQuery(ScoreQuery(score_function, rng.uniform(0, 2, 64), OutputKind.DEVIANCES, -0.5), 1, np.arange(64))
    actual = np.empty((64, 1), np.int64)
    for product in PRODUCTS:
        QuantizedRanker(query, rows.dtype, product)(rows, actual)
        assert_array_equal(actual, evaluate_reference(query, rows))


@pytest.mark.parametrize("product", PRODUCTS, ids=lambda product: f"{product.element_bits} bits")
def test_screening_proves_rankings_for_weights_and_rows_of_one_sign(product):
    """These give the largest partial sums, which would overflow 16 bits without the limit on the weights."""
    rng = np.random.default_rng(0)
    means = np.r_[np.ones((1, 96)), rng.choice([-1.0, 1.0], (39, 96))]
    means = np.r_[means, -means]
    model = LDA.from_parameters(means, np.eye(96))
    assert check_product(model, means.astype("f4"), 1, product) == 1


@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
@pytest.mark.parametrize("name", ["indian_pines", "strawberry"])
def test_screening_is_exact_on_real_float32_spectra_that_need_float64(load_dataset, name):
    X, y, queries, _ = load_dataset(name)
    model = MQDF().fit(X, y)
    rows = queries[:: len(queries) // 300].astype("f4")
    assert select_working_dtype(model._model.labels, rows.dtype) == np.float64
    # VNNI's 8-bit integers resolve fewer of these rows than 16-bit ones.
    assert check_screening(model, rows, 1) > (0.8 if TILE.integer_product.element_bits == 16 else 0.1)
    low = rows[:-1]
    high = rows[1:]
    for _ in range(24):  # bisection toward a decision boundary
        middle = (low + high) / 2
        is_equal = (model.predict(middle) == model.predict(low))[:, None]
        low = np.where(is_equal, middle, low)
        high = np.where(is_equal, high, middle)
        check_screening(model, middle, 1)


@pytest.mark.parametrize("k", [1, 3])
def test_screening_preserves_ties_and_zero_priors(k):
    rng = np.random.default_rng(0)
    means = rng.normal(size=(80, 48))
    priors = (np.arange(90) % 3 > 0) / 60
    model = LDA.from_parameters(means[np.arange(90) % 80], np.eye(48), priors)
    assert 0.3 < check_screening(model, (means + rng.normal(size=means.shape)).astype("f4"), k) < 1


@pytest.mark.parametrize("column", [3, 53], ids=["used", "dropped"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_screening_raises_on_non_finite_input(many_class_data, column, value):
    X, y, queries = many_class_data
    model = LDA().fit(append_columns(X, 0.0), y)._model
    rows = append_columns(queries, 0.0)
    rows[77, column] = value
    with pytest.raises(ValueError, match=f"column {column}"):
        QuantizedRanker(model.get_top_labels_query(2), rows.dtype)(rows, np.empty((203, 2), np.int64))
    with pytest.raises(ValueError, match=f"column {column}"):
        QuantizedScorer(model.labels, rows.dtype, rows.dtype)(rows, np.empty(203, np.int64))


def check_byte_moments(X, codes, matrix_count):
    """Compare the moments of uint8 `X` with those of its float64 copy, and return the former."""
    actual = accumulation.allocate_sums(codes.max() + 1, X.shape[1], matrix_count)
    expected = accumulation.allocate_sums(codes.max() + 1, X.shape[1], matrix_count)
    for indices in np.array_split(np.arange(len(X)), 2):  # the second batch updates nonzero moments
        accumulation.accumulate_rows(actual, X[indices], codes[indices], None, n_jobs=2)
    accumulation.accumulate_rows(expected, X.astype(float), codes, None, n_jobs=2)
    assert_array_equal(actual.weight_sums, expected.weight_sums)
    assert_array_equal(actual.magnitudes, expected.magnitudes)
    assert_allclose(
        actual.reference_points + actual.mean_offsets, expected.reference_points + expected.mean_offsets, atol=1e-12
    )
    assert_allclose(actual.scatter, expected.scatter, atol=1e-14 * expected.scatter.max(initial=0), rtol=1e-12)
    assert_array_equal(actual.scatter, actual.scatter.mT)
    return actual


@pytest.mark.parametrize("matrix_count", [0, 1, 3])
def test_byte_moments_match_float64_for_small_feature_counts(matrix_count):
    for d in range(1, 71):
        rng = np.random.default_rng(d)
        X = rng.integers(rng.integers(2, 257, d), size=(300 + d, d), dtype=np.uint8)
        check_byte_moments(X, rng.integers(3, size=len(X), dtype=np.int32), matrix_count)


@pytest.mark.parametrize("matrix_count", [1, 3])
@pytest.mark.parametrize(("n", "d"), [(200_001, 5), (9000, 261)])
def test_byte_moments_match_float64_for_low_variance(n, d, matrix_count):
    rng = np.random.default_rng(0)
    X = 255 - (rng.random((n, d)) < 0.01).astype(np.uint8)
    codes = rng.integers(3, size=n, dtype=np.int32)
    X[:, 2] = 251 + codes
    assert not check_byte_moments(X, codes, matrix_count).scatter[:, 2].any()
