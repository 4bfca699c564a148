"""`PerPosition` on the GPU backend matches the CPU backend."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastgd import PerPosition, load, save
from fastgd.backends import batched
from tests.backends.device import pytestmark as pytestmark
from tests.backends.device import to_tensor, torch
from tests.models.position_cases import CASES, get_position_methods
from tests.samples import LDA, QDA, make_epochs


def assert_matches_cpu(model, X, queries, tolerance=1e-9):
    for method in set(get_position_methods(model)) - {"p_values"}:
        actual = getattr(model, method)(X)
        expected = getattr(model, method)(queries)
        if expected.dtype.kind != "U":
            assert actual.device == X.device
            actual = actual.cpu().numpy()
        if method == "predict":
            assert_array_equal(actual, expected, strict=True)
        else:
            assert_allclose(actual, expected, tolerance, tolerance, err_msg=method, strict=True)


def record_products(monkeypatch):
    """Return a list that receives the left operand and the result of array batched matrix product."""
    products = []
    multiply = torch.Tensor.__matmul__

    def record_product(left, right):
        result = multiply(left, right)
        if left.ndim == 3:
            products.append((left, result))
        return result

    monkeypatch.setattr(torch.Tensor, "__matmul__", record_product)
    return products


@pytest.mark.parametrize("name", CASES)
def test_all_methods_match_cpu(name, monkeypatch):
    model, queries = CASES[name]()
    assert_matches_cpu(model, to_tensor(queries), queries, 1e-3 if queries.dtype == "f4" else 1e-7)
    monkeypatch.setattr(batched, "score_batch", None)
    assert len(model.decision_function(to_tensor(queries))) == len(queries)


def test_top_k_and_score_match_cpu_after_loading(tmp_path):
    X, y, queries = make_epochs(90, 4, 5, 4)
    save(model := PerPosition(QDA()).fit(to_tensor(X), to_tensor(10 * y)), tmp_path / "model", statistics=False)
    assert_array_equal(
        load(tmp_path / "model").predict_top_k(to_tensor(queries), 2).cpu(), model.predict_top_k(queries, 2)
    )
    assert_array_equal(model.score(to_tensor(X), to_tensor(10 * y), to_tensor(y + 1)), model.score(X, 10 * y, y + 1))


def test_2d_input_matches_cpu():
    X, y, queries = make_epochs(90, 4, 1, 3)
    assert_matches_cpu(PerPosition(QDA()).fit(X[:, :, 0], y), to_tensor(queries[:, :, 0]), queries[:, :, 0])


@pytest.mark.parametrize("name", ["qda", "linear searchlight", "shrunk detector"])
def test_products_stay_within_chunk_budget(name, monkeypatch):
    from fastgd.backends.gpu import positions

    model, queries = CASES[name]()
    products = record_products(monkeypatch)
    monkeypatch.setattr(positions, "ChunkBudget", SimpleNamespace(DEVICE_MEMORY=250))
    assert_matches_cpu(model, to_tensor(queries[:5]), queries[:5], 1e-7)
    assert 0 < max(max(rows.numel(), result.numel()) for rows, result in products) <= 250


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.int64])
def test_other_dtypes_and_orders_match_cpu(dtype):
    X, y, queries = make_epochs(90, 4, 6, 3)
    model = PerPosition(QDA()).fit(X + 50, y)
    rows = to_tensor(queries.transpose(2, 0, 1) + 50, dtype).permute(1, 2, 0)
    assert_matches_cpu(model, rows, rows.double().cpu().numpy(), 2e-3)


def test_float32_is_used_only_if_accurate(monkeypatch):
    products = record_products(monkeypatch)
    for name in ("float32 far from zero", "float32"):
        model, queries = CASES[name]()
        model.predict(to_tensor(queries))
    original_precision = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        model.predict(to_tensor(queries))
    finally:
        torch.backends.cuda.matmul.fp32_precision = original_precision
    assert [result.dtype for _, result in products] == [torch.float64, torch.float32, torch.float64]


def test_invalid_input_raises():
    X, y, queries = make_epochs(60, 4, 9, 2)
    X[:, 2, 8] = 1  # so its weights are zero
    model = PerPosition(QDA()).fit(X, y)
    for value, message in ((np.nan, "NaN"), (-np.inf, "infinity")):
        invalid = queries.copy()
        invalid[7, 2, 8] = value
        for dtype in (torch.float32, torch.float64):
            with pytest.raises(ValueError, match=rf"{message}, in column 2 at position \(8,\)"):
                model.predict(to_tensor(invalid, dtype))
    for rows, error, message in [
        (to_tensor(queries * 1e30, torch.float32), ValueError, "overflow"),
        (to_tensor(queries[:, :, 1:]), ValueError, r"rows of shape \(4, 8\)"),
        (to_tensor(queries[:0]), ValueError, "0 sample"),
        (to_tensor(queries[0, 0]), ValueError, "got 1D"),
        (to_tensor(queries + 1j), ValueError, "Complex"),
        (to_tensor(queries).to_sparse(), TypeError, "sparse"),
    ]:
        with pytest.raises(error, match=message):
            model.predict_proba(rows)
    detector, queries = CASES["detector"]()
    with pytest.raises(TypeError, match="CPU only"):
        detector.p_values(to_tensor(queries))


def test_float64_scores_may_exceed_float32_range():
    X, y, queries = make_epochs(90, 4, 3, 3)
    queries[0, 1] = 3.4e38
    assert_matches_cpu(PerPosition(QDA()).fit(X, y), to_tensor(queries), queries)


def test_voxel_outside_neighborhoods_is_not_read():
    X, y, queries = (array[:, :, 0] if array.ndim > 1 else array for array in make_epochs(60, 4, 1, 2))
    queries[:, 3] = np.nan
    assert_matches_cpu(PerPosition(LDA(), sparse.csr_array(np.tri(3, 4))).fit(X, y), to_tensor(queries), queries)


def test_device_weights_are_shared_and_freed_with_model():
    from fastgd.backends.gpu.positions import _get_device_score_function
    from fastgd.models.positions.output_specs import DISTANCES, LABELS
    from fastgd.models.positions.queries import get_position_query

    model, queries = CASES["detector"]()
    device = model.predict(to_tensor(queries)).device
    first, second = (
        weakref.ref(
            _get_device_score_function(
                get_position_query(model._stored_state, spec).groups[0].deviances.score_function, device, torch.float64
            ).factors
        )
        for spec in (LABELS, DISTANCES)
    )
    assert first() is second() is not None
    del model
    gc.collect()
    assert first() is None
