"""The GPU backend, tested through the estimators."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from fastgd.scoring.score_function import ScoreKind
from tests.backends.device import DEVICE, requires_gpu, to_tensor, torch
from tests.backends.device import pytestmark as pytestmark
from tests.samples import (
    INPUT_SCALE_CLASSIFIERS,
    LDA,
    LONG_TAILED_CLASS_SIZES,
    MDA,
    MQDF,
    QDA,
    RDA,
    RDACV,
    STREAMING_CLASSIFIERS,
    append_columns,
    get_prediction_methods,
    make_blobs,
    make_wide_data,
    parametrize_estimators,
)


def assert_outputs_match(model, X, expected_model, rows, tolerance):
    for method in get_prediction_methods(model):
        actual = getattr(model, method)(X)
        expected = getattr(expected_model, method)(rows)
        assert isinstance(actual, torch.Tensor)
        assert actual.device == X.device
        assert actual.cpu().numpy().dtype == expected.dtype
        assert_allclose(actual.cpu().numpy(), expected, rtol=tolerance, atol=tolerance, err_msg=method)


@parametrize_estimators(
    {**STREAMING_CLASSIFIERS, "mqdf": lambda: MQDF(3), "cost": lambda: QDA(cost=[[0, 1, 1], [5, 0, 1], [1, 9, 0]])}
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 5e-4)])
@pytest.mark.slow
def test_all_methods_match_cpu(make, dtype, tolerance):
    X, y, queries = make_blobs((60, 50, 70), 7, queries=70)
    X, queries = (append_columns(rows, rows[:, 0], 2.0).astype(dtype) for rows in (X, queries))
    weights = np.arange(180) % 3
    model = make().fit(to_tensor(X), to_tensor(y), to_tensor(weights))
    assert_outputs_match(model, to_tensor(queries), make().fit(X, y, weights), queries, tolerance)


@parametrize_estimators({**STREAMING_CLASSIFIERS, "mqdf": lambda: MQDF(20), "shrunk lda": lambda: LDA("eigen", 0.2)})
@pytest.mark.slow
def test_all_methods_match_cpu_on_multiple_tiles(make):
    X, y, queries = make_blobs((160, 150, 170), 70, queries=9)
    model = make().fit(X, y)
    assert_outputs_match(model, to_tensor(queries), model, queries, 1e-9)


@pytest.mark.parametrize("d", [1, 16, 17, 49, 100, 193])
@pytest.mark.slow
def test_mahalanobis_supports_any_width_and_strides(d):
    X, y, queries = make_blobs((3 * d + 5,) * 2, d, queries=67)
    model = QDA().fit(X, y)
    for rows in (to_tensor(queries.T).T, to_tensor(queries.repeat(2, 0).repeat(3, 1))[::2, ::3]):
        assert_allclose(model.mahalanobis(rows).cpu(), model.mahalanobis(queries), rtol=1e-10)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.uint8, torch.uint16, torch.int64]
)
@pytest.mark.slow
def test_narrow_dtypes_are_widened(dtype):
    X, y, _ = make_blobs()
    rows = to_tensor(12 * X if dtype.is_floating_point else np.round(60 + 12 * X), dtype)
    values = rows.double().cpu().numpy()
    actual = QDA().fit(rows, y).predict_proba(rows)
    assert actual.dtype == torch.float64
    assert_allclose(actual.cpu(), QDA().fit(values, y).predict_proba(values), atol=1e-4)


@pytest.mark.parametrize("make", [QDA, LDA])
@pytest.mark.slow
def test_ill_conditioned_fits_match_cpu(make):
    X, y, queries = make_blobs()
    X[y == 2] += 1e9
    repeated = tuple(array.repeat(5, axis=0) for array in make_wide_data(d=50))
    for rows, labels, points in ((X, y, queries), make_wide_data(d=50), repeated, make_wide_data((3, 4), d=4200)):
        model = make().fit(to_tensor(rows), labels)
        assert_allclose(
            model.predict_proba(to_tensor(points)).cpu(), make().fit(rows, labels).predict_proba(points), atol=1e-5
        )


@pytest.mark.slow
def test_predict_preserves_labels_and_leading_shape(monkeypatch):
    from fastgd.backends.gpu import scoring

    X, y, queries = make_blobs(queries=24)
    cube = to_tensor(queries.reshape(2, 12, 4)).requires_grad_()
    codes = QDA().fit(X, y).predict(queries).reshape(2, 12)
    monkeypatch.setattr(scoring, "_CHUNK_ELEMENT_COUNT", 40)
    for names, array_type in (
        (np.array(["a", "b", "c"]), np.ndarray),
        (np.array([3, 9, 60_000], np.uint16), torch.Tensor),
    ):
        labels = QDA().fit(to_tensor(X), names[y]).predict(cube)
        assert isinstance(labels, array_type)
        assert_array_equal(labels.tolist(), names[codes])


def test_mahalanobis_function_accepts_tensors():
    X, y, queries = make_blobs()
    model = QDA(store_covariance=True).fit(X, y)
    actual = fastgd.mahalanobis(to_tensor(queries), to_tensor(model.means_), to_tensor(np.array(model.covariance_)))
    assert_allclose(actual.cpu(), model.mahalanobis(queries))


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("column", [1, 4], ids=["used", "dropped"])
def test_non_finite_input_raises(value, name, column):
    X, y, _ = make_blobs()
    X = append_columns(X, 0.0)
    model = QDA().fit(X, y)
    X[5, column] = value
    with pytest.raises(ValueError, match=name):
        model.predict(to_tensor(X, torch.float32))
    with pytest.raises(ValueError, match=name):
        QDA().fit(to_tensor(X), y)


@pytest.mark.slow
def test_extreme_rows_match_cpu_and_host_only_options_raise():
    X, y, _ = make_blobs()
    model = QDA().fit(X, y)
    extreme_rows = np.array([[-3.4e38, 0, 0, 0], [1, 0, 0, 0]], np.float32)
    assert model.predict(to_tensor(extreme_rows)).tolist() == model.predict(extreme_rows).tolist()
    with pytest.raises(ValueError, match="overflow"):
        model.predict(to_tensor(extreme_rows.astype(np.float64) * 1e200))
    with pytest.raises(ValueError, match='shrinkage="auto"'):
        LDA(shrinkage="auto").fit(to_tensor(X), y)
    with pytest.raises(TypeError, match="rows in memory"):
        RDACV().fit(to_tensor(X), y)


@pytest.mark.slow
def test_offsets_beyond_int32_do_not_overflow():
    """Check rows 2**29 bytes apart. The pages between them are never written, so they use no physical memory."""
    X, y, _ = make_blobs()
    X = np.round(60 + 12 * X).astype(np.uint8)
    rows = torch.empty(2**31 + 2**29 + 4, dtype=torch.uint8, device=DEVICE).as_strided((6, 4), (2**29, 1))
    rows.copy_(to_tensor(X[:6]))
    model = QDA().fit(X, y)
    assert_allclose(model.mahalanobis(rows).cpu(), model.mahalanobis(X[:6]))


@pytest.mark.parametrize("options", [{}, {"df": 4, "temperature": 3}], ids=["gaussian", "student"])
@pytest.mark.parametrize("pooling", [0.5, 1])
@pytest.mark.slow
def test_wide_rda_matches_cpu(pooling, options):
    X, y, queries = make_wide_data(d=61)
    model = RDA(pooling, 0.3, **options).fit(X, y)
    assert_outputs_match(model, to_tensor(queries), model, queries, 1e-9)


@parametrize_estimators(
    {**INPUT_SCALE_CLASSIFIERS, "qda": QDA, "pinv": lambda: QDA(singular="pinv"), "pooling": lambda: RDA(0.5, 0.3)}
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
@pytest.mark.slow
def test_wide_imbalanced_classes_match_cpu(make, dtype, tolerance):
    X, y, queries = make_wide_data(LONG_TAILED_CLASS_SIZES, d=400)
    model = make().fit(X, y)
    rows = queries[::5].astype(dtype)
    score_function = model._model.factors.score_function
    assert score_function.block_counts is not None or score_function.kind is ScoreKind.SCALED
    assert_allclose(
        model.mahalanobis(to_tensor(rows)).cpu(), model.mahalanobis(rows), rtol=tolerance, atol=tolerance**2
    )


@pytest.mark.parametrize("options", [{"covariance": "full", "df": 5}, {"covariance": "shared", "df": np.inf}], ids=str)
@pytest.mark.slow
def test_mixture_matches_cpu(options):
    X, y, queries = make_blobs((60, 5, 70), 7, queries=70)
    model = MDA(4, **options).fit(X, y)
    assert_outputs_match(model, to_tensor(queries), model, queries, 1e-9)


@pytest.mark.slow
def test_all_array_arguments_accept_tensors():
    X, y, queries = make_blobs()
    priors = np.array([0.2, 0.3, 0.5])
    cost = 1.0 - np.eye(3)
    groups = np.arange(90) % 6
    model = QDA(priors=to_tensor(priors), cost=to_tensor(cost)).partial_fit(
        to_tensor(X), to_tensor(y), to_tensor(np.arange(3))
    )
    assert_array_equal(model.predict(queries), QDA(priors=priors, cost=cost).fit(X, y).predict(queries))
    parametric_model = QDA.from_parameters(
        to_tensor(model.means_), to_tensor(np.eye(4)), to_tensor(priors), to_tensor(np.array([7, 5, 6]))
    )
    assert parametric_model.with_priors(to_tensor(priors)).classes_.tolist() == [5, 6, 7]
    assert RDACV().fit(X, y, groups=to_tensor(groups)).best_score_ == RDACV().fit(X, y, groups=groups).best_score_


@pytest.mark.slow
def test_distant_classes_match_cpu_and_nodata_raises():
    X, y, queries = make_wide_data(d=50)
    X[y == 2] += 1e7
    model = QDA().fit(X, y)
    assert_allclose(model.nearest_distance(to_tensor(queries)).cpu(), model.nearest_distance(queries))
    X, y, _ = make_blobs()
    X[40, 1] = -9999
    with pytest.raises(ValueError, match=r"-9999 in column 1.*no-data value"):
        QDA().fit(to_tensor(X), y)


@requires_gpu
@pytest.mark.slow
def test_float32_is_accurate_under_tf32_autocast_and_side_streams(monkeypatch):
    X, y, queries = make_blobs((900,) * 10, 200, queries=50_000)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    for model in (QDA().fit(X, y), LDA().fit(X, y)):
        with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
            actual = model.mahalanobis(to_tensor(queries, torch.float32)).cpu()
        assert_allclose(actual, model.mahalanobis(queries), rtol=1e-5)


@requires_gpu
@pytest.mark.slow
def test_cupy_arrays_match_cpu():
    cupy = pytest.importorskip("cupy")
    X, y, queries = make_blobs()
    with cupy.cuda.Stream(non_blocking=True):
        actual = QDA().fit(cupy.asarray(X), cupy.asarray(y)).predict_proba(cupy.asarray(queries)[::-1])
        assert isinstance(actual, cupy.ndarray)
        assert_allclose(actual.get(), QDA().fit(X, y).predict_proba(queries[::-1]), atol=1e-10)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_top_k_matches_cpu(dtype):
    X, y, queries = make_blobs((30,) * 4, queries=24)
    fitted = QDA(store_covariance=True).fit(X, y)
    class_indices = [0, 1, 2, 1, 3]  # with a tie
    model = QDA.from_parameters(fitted.means_[class_indices], np.array(fitted.covariance_)[class_indices])
    cube = queries.reshape(4, 6, 4).astype(dtype)
    actual, expected = (model.predict_top_k(rows, 3, return_log_proba=True) for rows in (to_tensor(cube), cube))
    assert_array_equal(actual[0].cpu().numpy(), expected[0], strict=True)
    assert_allclose(actual[1].cpu().numpy(), expected[1], atol=1e-4, strict=True)
