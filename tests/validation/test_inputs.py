"""Every container and dtype gives the result of a float64 array, and invalid input raises a descriptive error."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

import fastgd
from fastgd.registry import ESTIMATORS
from tests.samples import (
    ALL_ESTIMATORS,
    DISCRIMINANT_CLASSIFIERS,
    LDA,
    MQDF,
    QDA,
    RDA,
    RDACV,
    Distance,
    Fisher,
    append_columns,
    compute_scores,
    get_prediction_methods,
    make_blobs,
    omit_factories,
    parametrize_estimators,
)

TABLE_ESTIMATORS = omit_factories(ALL_ESTIMATORS, "positions")  # PerPosition interprets extra axes as positions
# For the expensive tests: one factory for each implementation of `fit`.
DISTINCT_ESTIMATORS = omit_factories(ALL_ESTIMATORS, "distance", "fisher", "pooled", "rda", "diagonal")


def test_every_registered_estimator_has_a_factory():
    # The automatic model accepts the text and NaN that these tests expect errors for. test_auto.py covers its inputs.
    names = {type(make()).__name__ for make in ALL_ESTIMATORS.values()}
    assert names | {"AutoDiscriminantAnalysis"} == set(ESTIMATORS)


def make_read_only(X):
    X.flags.writeable = False
    return X


def copy_unaligned(X):
    return np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)


def make_column_names(X):
    return [f"x{j}" for j in range(X.shape[1])]


def convert_to_pandas(X):
    return pd.DataFrame(X, columns=make_column_names(X))


def convert_to_polars(X):
    return pl.DataFrame(X, schema=make_column_names(X))


CONVERTERS = {
    "fortran": lambda X: make_read_only(np.asfortranarray(X)),
    "strided": lambda X: X.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda X: make_read_only(np.asfortranarray(X.astype(">i2"))),
    "big-endian float": lambda X: X.astype(">f8"),
    "unaligned": copy_unaligned,
    "int64": lambda X: X.astype(np.int64),
    "long double": lambda X: X.astype(np.longdouble),
    "objects": lambda X: X.astype(object),
    "lists": lambda X: X.tolist(),
    "empty mask": np.ma.masked_invalid,
    "pandas": convert_to_pandas,
    "pandas, mixed": lambda X: convert_to_pandas(X).astype({"x0": "int16", "x1": "Int64", "x2": "category"}),
    "pandas, multiblock": lambda X: pd.DataFrame(dict(zip(make_column_names(X), X.T.copy(), strict=True)), copy=False),
    "polars": convert_to_polars,
    "polars, mixed": lambda X: convert_to_polars(X).cast({"x0": pl.Int16}),
}


@parametrize_estimators(DISTINCT_ESTIMATORS | {"auto": lambda: LDA(shrinkage="auto"), "mqdf": lambda: MQDF(5)})
@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_outputs_do_not_depend_on_container(make, convert):
    X, y, queries = make_blobs((70, 60, 80), 20, queries=61, spread=0.3)
    X = np.round(100 * X)
    queries = np.round(100 * queries)
    converted_X = convert(X.copy())
    converted_queries = convert(queries.copy())
    reference = make().fit(X, y)
    model = make().fit(converted_X, y)
    for method in get_prediction_methods(model):
        actual = getattr(model, method)(converted_queries).astype(float)  # StepwiseSelector keeps the input dtype
        assert_allclose(actual, getattr(reference, method)(queries), rtol=1e-11, atol=1e-11)
    assert_array_equal(np.asarray(converted_X, float), X)
    assert_array_equal(np.asarray(converted_queries, float), queries)


@pytest.mark.slow
@pytest.mark.parametrize("container", ["big-endian", "unaligned", "pandas, mixed", "pandas, multiblock", "polars"])
def test_large_input_is_converted_in_chunks(container, measure_peak_bytes):
    X, y, _ = make_blobs((200_000, 200_000), 50)
    X = np.round(100 * X)
    converted = CONVERTERS[container](X)
    assert measure_peak_bytes(lambda: LDA(n_jobs=2).fit(converted, y).predict(converted)) < X.nbytes / 3
    assert_allclose(LDA().fit(converted, y).transform(converted), LDA().fit(X, y).transform(X), atol=1e-9)


@pytest.mark.slow
def test_large_uint8_memory_map_is_not_copied(tmp_path, measure_peak_bytes):
    pixels = np.memmap(tmp_path / "pixels", np.uint8, "w+", shape=(2_000_000, 200))
    pixels.reshape(100, -1, 200)[:] = np.random.default_rng(0).integers(0, 250, (20_000, 200), np.uint8)
    y = pixels[:, 0] // 125
    assert measure_peak_bytes(lambda: QDA(n_jobs=2).fit(pixels, y).predict(pixels)) < 100e6


def test_mixed_frame_uses_machine_epsilon_of_each_column():
    X, y, _ = make_blobs()
    X_float32 = (X[:, :3] + 100).astype(np.float32)
    frame = pd.DataFrame(append_columns(X_float32, X_float32.sum(axis=1)), columns=list("abcd")).assign(e=X[:, 3] + 1e9)
    assert QDA().fit(frame, y).ranks_.tolist() == [4, 4, 4]
    assert QDA().fit(frame[list("abc")], y).predict_proba(frame[list("abc")]).dtype == np.float32


IMAGE_LAYOUTS = {
    "contiguous": lambda cube: cube,
    "cropped": lambda cube: cube[:, 1:4],
    "band sequential": lambda cube: cube.transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "batched": lambda cube: cube[None],
}


@parametrize_estimators(TABLE_ESTIMATORS)
@pytest.mark.parametrize("change_layout", IMAGE_LAYOUTS.values(), ids=IMAGE_LAYOUTS)
def test_outputs_have_leading_shape_of_image(make, change_layout):
    X, y, queries = make_blobs(queries=30)
    model = make().fit(X, y)
    cube = change_layout(queries.reshape(6, 5, 4))
    for method in get_prediction_methods(model):
        flat = getattr(model, method)(cube.reshape(-1, 4))
        assert_array_equal(getattr(model, method)(cube), flat.reshape(*cube.shape[:-1], *flat.shape[1:]), strict=True)


# The selector returns its input's columns with their own mask.
@parametrize_estimators(omit_factories(TABLE_ESTIMATORS, "stepwise"))
def test_outputs_are_masked_for_masked_pixels(make):
    X, y, queries = make_blobs(queries=30)
    model = make().fit(X, np.array(["ash", "elm", "oak"])[y])
    cube = queries.reshape(6, 5, 4).copy()
    cube[2, 3, 1] = np.nan
    cube[4] = -np.inf
    mask = ~np.isfinite(cube).all(axis=2)
    for method in get_prediction_methods(model):
        actual = getattr(model, method)(np.ma.masked_invalid(cube))
        expected = getattr(model, method)(queries.reshape(6, 5, 4))
        assert actual.mask[mask].all()
        assert actual[~mask].tolist() == expected[~mask].tolist()
    assert model.predict(np.ma.masked_all((3, 4))).mask.all()


@pytest.mark.parametrize("class_sizes", [(30, 24), (30, 24, 36)])
def test_score_of_image_ignores_masked_pixels(class_sizes):
    X, y, _ = make_blobs(class_sizes, spread=0.5)
    model = QDA().fit(X, y)
    is_correct = model.predict(X) == y
    cube = X.reshape(6, -1, 4)
    label_image = y.reshape(6, -1)
    assert model.score(cube, label_image) == is_correct.mean()

    weights = 1.0 + np.arange(len(y)) % 4
    is_valid = (X[:, 0] < 1) & (y > 0)
    masked_cube = np.ma.masked_where((cube >= 1) & [True, False, False, False], cube)
    actual = model.score(masked_cube, np.ma.masked_equal(label_image, 0), weights.reshape(6, -1))
    assert_allclose(actual, np.average(is_correct[is_valid], weights=weights[is_valid]))
    with pytest.raises(ValueError, match="one label"):
        model.score(cube, label_image.T)
    for labels in (y[:, None], pl.Series(y), pd.Series(y, dtype="category"), pd.Series(y, dtype="Int64")):
        assert model.score(np.ma.masked_array(X, False), labels) == is_correct.mean()


def test_error_names_string_column():
    X, y, _ = make_blobs()
    with pytest.raises(ValueError, match=r"Encode or convert the columns \['site'\]"):
        QDA().fit(convert_to_pandas(X).assign(site="north"), y)


@pytest.mark.parametrize("make", [QDA, LDA])
@pytest.mark.parametrize("container", ["pandas, multiblock", "polars", "polars, mixed"])
@pytest.mark.parametrize("dtype", ["f8", "f4", "i2"])
def test_large_columnar_frame_matches_array(make, container, dtype):
    X, y, _ = make_blobs((1700, 1800, 1501), 50, spread=0.6)
    X = np.round(100 * X).astype(dtype)
    frame = CONVERTERS[container](X)
    model = make().fit(frame, y)
    reference = make().fit(X, y)
    tolerance = 1e-3 if dtype == "f4" else 1e-9
    for method in get_prediction_methods(model):
        assert_allclose(getattr(model, method)(frame), getattr(reference, method)(X), rtol=tolerance, atol=tolerance)
    X = X.astype("f8")
    X[4321, 17] = np.nan
    for method in (model.predict, lambda frame: make().fit(frame, y)):
        with pytest.raises(ValueError, match="NaN, in column 'x17'"):
            method(CONVERTERS[container](X))


LABEL_SETS = {
    "sparse integers": np.array([-7, 3, 10**12]),
    "int8 limits": np.array([-128, 5, 127], np.int8),
    "uint64 limits": np.array([2**64 - 3, 2**64 - 2, 2**64 - 1], np.uint64),
    "objects": np.array([1, 20, 300], object),
    "integral floats": np.array([0.0, 1.0, 5.0], np.float32),
    "eight-byte strings": np.array(["a", "bb", "c"]),
    "object strings": np.array(["ash", "elm", "oak"], object),
    "variable-length strings": np.array(["ash", "elm", "oak"], "T"),
    "characters": np.array(["A", "z", "é"]),
    "bytes": np.array([b"a", b"b", b"c"]),
    "dates": np.array(["2001", "2002", "2003"], "datetime64[D]"),
    "booleans": np.array([False, True, True]),
}


@parametrize_estimators(
    {name: ALL_ESTIMATORS[name] for name in ("qda", "fisher", "cv", "mixture", "rejecting", "positions")}
)
@pytest.mark.parametrize("labels", LABEL_SETS.values(), ids=LABEL_SETS)
def test_predict_preserves_label_dtype(make, labels):
    X, y, _ = make_blobs((30, 24, 36), spread=20)
    X[y == 2] -= X[y == 2].mean(axis=0) - X[y == 1].mean(axis=0) - 15
    predictions = make().fit(X, labels[y]).predict(X)
    is_accepted = ~np.ma.getmaskarray(predictions)  # RejectingClassifier masks about a tenth of the rows
    assert is_accepted.mean() > 0.8
    assert_array_equal(np.ma.getdata(predictions)[is_accepted], labels[y][is_accepted], strict=True)


def test_fit_accepts_labels_in_series():
    X, y, _ = make_blobs(spread=20)
    strings = np.array(["oak", "elm", "ash"])[y].tolist()
    categorical = pd.Series(pd.Categorical(strings, ["oak", "yew", "elm", "ash"]))
    for labels in (categorical, pd.Series(strings), pl.Series(strings), strings):
        model = QDA().fit(X, labels)
        assert model.classes_.tolist() == ["ash", "elm", "oak"]
        assert model.predict(X).tolist() == strings
    assert QDA().fit(X, pd.Series(y, dtype="Int64")).predict(X).tolist() == y.tolist()


def replace_element(values, value):
    """Return a copy of `values` with `value` at flat index 5."""
    values = np.array(values, float if isinstance(value, float) and np.ndim(values) == 2 else object)
    values.flat[5] = value
    return values


X, Y, _ = make_blobs()
STRING_LABELS = np.array(["ash", "elm", "oak"])[Y]
INVALID_FEATURES = {
    "NaN": (replace_element(X, np.nan), "NaN, in column 1"),
    "infinity": (replace_element(X, -np.inf), "infinity"),
    "null": (pl.DataFrame(replace_element(X, np.nan)).fill_nan(None), "NaN"),
    "NA": (pd.DataFrame(replace_element(X, np.nan)).convert_dtypes(), "NaN"),
    "all masked": (np.ma.masked_all(X.shape), "masked"),
    "sparse": (scipy.sparse.csr_array(X), "sparse.*toarray"),
    "complex": (X + 1j, "Complex"),
    "strings": (X.astype(str), "must hold numbers"),
    "string column": (pd.DataFrame(X).assign(x=STRING_LABELS).rename(columns=str), "string|numbers"),
    "date column": (pd.DataFrame({"a": X[:, 0], "b": pd.to_datetime(Y)}), "must hold numbers"),
    "1D": (X[:, 0], "Reshape"),
}
INVALID_LABELS = {
    "too few": (Y[:-1], "inconsistent numbers"),
    "NaN among strings": (replace_element(STRING_LABELS, np.nan).tolist(), "missing label"),
    "None": (replace_element(STRING_LABELS, None), "missing label"),
    "NA": (pd.Series(replace_element(STRING_LABELS, None), dtype="string"), "missing label"),
    "all masked": (np.ma.masked_less(Y, 3), "masked"),
    "mixed types": (replace_element(STRING_LABELS, 3).tolist(), "mixes"),
    "continuous": (Y + 0.5, "continuous"),
    "one class": (0 * Y, "1 class"),
}
INVALID_IMAGES = {
    "one label for each image": (X.reshape(90, 2, 2), Y, "reshape"),
    "bands first": (X.T.reshape(4, 9, 10), Y.reshape(9, 10), "bands first.*moveaxis"),
}


def assert_fit_fails_atomically(make, rows, labels, message):
    """Assert that `fit(rows, labels)` raises, and changes neither a fitted nor an unfitted estimator."""
    unfitted = make()
    initial_attributes = dict(vars(unfitted))
    fitted = make().fit(X[:, :3], Y)
    expected = compute_scores(fitted, X[:, :3])
    for model in (unfitted, fitted):
        with pytest.raises((ValueError, TypeError), match=message):
            model.fit(rows, labels)
    assert vars(unfitted) == initial_attributes
    assert_array_equal(compute_scores(fitted, X[:, :3]), expected)
    with pytest.raises(NotFittedError):
        getattr(unfitted, get_prediction_methods(fitted)[0])(X)


@parametrize_estimators(ALL_ESTIMATORS)
@pytest.mark.parametrize(("rows", "message"), INVALID_FEATURES.values(), ids=INVALID_FEATURES)
def test_fit_fails_atomically_on_invalid_features(make, rows, message):
    assert_fit_fails_atomically(make, rows, Y, message)


@parametrize_estimators(omit_factories(ALL_ESTIMATORS, "detector", "gmm"))  # they ignore y
@pytest.mark.parametrize(("labels", "message"), INVALID_LABELS.values(), ids=INVALID_LABELS)
def test_fit_fails_atomically_on_invalid_labels(make, labels, message):
    assert_fit_fails_atomically(make, X, labels, message)


@parametrize_estimators(omit_factories(TABLE_ESTIMATORS, "detector", "gmm"))
@pytest.mark.parametrize(("image", "labels", "message"), INVALID_IMAGES.values(), ids=INVALID_IMAGES)
def test_fit_fails_atomically_on_mismatched_image_shape(make, image, labels, message):
    assert_fit_fails_atomically(make, image, labels, message)


# The shrinkage of "rda" gives a nearest-mean classifier.
@parametrize_estimators(omit_factories(ALL_ESTIMATORS, "detector", "gmm", "rda"))
def test_fit_fails_atomically_on_unique_labels(make):
    message = "any position" if isinstance(make(), fastgd.PerPosition) else "more than the number of classes"
    assert_fit_fails_atomically(make, X, np.arange(90), message)


@parametrize_estimators(DISCRIMINANT_CLASSIFIERS)
def test_nan_error_suggests_only_supported_remedies(make):
    with pytest.raises(ValueError, match="masked_invalid") as error:
        make().fit(replace_element(X, np.nan), Y)
    assert ("marginalize" in str(error.value)) == ("missing" in make().get_params())


# Its `transform` raises scikit-learn's error, without the column.
@parametrize_estimators(omit_factories(ALL_ESTIMATORS, "stepwise"))
@pytest.mark.parametrize("d", [4, 40])
@pytest.mark.parametrize("order", ["C", "F"])
def test_non_finite_query_raises_in_any_column(make, d, order):
    rows, y, queries = make_blobs((150,) * 3, d, queries=131)
    model = make().fit(append_columns(rows, 0.0), y)
    for row, column, value, dtype in (
        (0, 0, np.nan, "f8"),
        (130, d, np.inf, "f8"),
        (70, d, np.nan, "f4"),
        (129, 2, -np.inf, "f4"),
    ):
        invalid_queries = np.array(append_columns(queries, 0.0), dtype, order=order)
        invalid_queries[row, column] = value
        for method in get_prediction_methods(model):
            with pytest.raises(ValueError, match=f"(NaN|infinity), in column {column}"):
                getattr(model, method)(invalid_queries)


@parametrize_estimators(ALL_ESTIMATORS)
def test_query_with_different_columns_raises(make):
    frame = pl.DataFrame(X, schema=list("abcd"))
    with pytest.raises(ValueError, match="same order"):
        compute_scores(make().fit(frame, Y), frame.select(list("dcba")))
    with pytest.raises(ValueError, match=r"X has 1 features, but .* is expecting 4"):
        compute_scores(make().fit(X, Y), X[:, :1])


def test_mahalanobis_raises_on_feature_count_mismatch():
    with pytest.raises(ValueError, match=r"X has 2 features, but .*means.* 4"):
        fastgd.mahalanobis(X[:, :2], X[:3], np.eye(4))


INVALID_PRIORS = ([-0.1, 0.6, 0.5], [np.nan, 0.5, 0.5], [0, 0, 0], [0.5, 0.5], "equal", ["a", "b", "c"])


@pytest.mark.parametrize(
    "estimator",
    [
        *(QDA(priors=priors) for priors in INVALID_PRIORS),
        *(QDA(cost=cost) for cost in (np.eye(2), np.full((3, 3), np.nan), [[1], [1, 2]])),
        QDA(singular="drop"),
        QDA(ddof=-1),
        QDA(ddof=40),
        QDA(n_jobs=0),
        QDA(reg_param=2),
        QDA(solver="qr"),
        QDA(tol=-1),
        LDA(shrinkage="lw"),
        LDA(n_components=3),
        Distance(covariance="full"),
        Fisher(singular=None),
        RDA(pooling=1.1),
        RDA(shrinkage=np.nan),
        RDA(target="ridge"),
        MQDF(n_components=0),
        MQDF(residual_variance=0),
        RDACV(poolings=[2]),
        RDACV(shrinkages=[]),
        RDACV(targets=["ridge"]),
        RDACV(cv=1),
        RDACV(cv=[]),
        RDACV(scoring="f1"),
    ],
    ids=repr,
)
def test_error_names_invalid_parameter(estimator):
    parameter_name = repr(estimator).split("(")[1].split("=")[0]
    with pytest.raises(ValueError, match=parameter_name):
        estimator.fit(X, Y)


@parametrize_estimators(DISTINCT_ESTIMATORS)
@pytest.mark.parametrize("weights", [-np.ones(90), np.full(90, np.nan), np.ones(3), np.zeros(90), np.ones(90) + 1j])
def test_fit_raises_on_invalid_weights(make, weights):
    with pytest.raises(ValueError, match="weight"):
        make().fit(X, Y, sample_weight=weights)


def test_fit_checks_memory_limit_before_allocating(measure_peak_bytes):
    rows = np.broadcast_to(np.uint8(0), (400_000, 400_000))
    labels = np.arange(400_000) % 10

    def assert_fit_raises():
        with pytest.raises(ValueError, match=r"400000 x 400000 take 1,280\.0 GB"):
            QDA().fit(rows, labels)

    assert measure_peak_bytes(assert_fit_raises) < 5e6
