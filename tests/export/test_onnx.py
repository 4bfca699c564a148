import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

from fastgd import MahalanobisDetector, PerPosition, RejectingClassifier, StepwiseSelector, load, save, to_onnx
from fastgd.export import outputs
from fastgd.export.outputs import PrecisionWarning
from tests.export.runtime import run_graph
from tests.samples import (
    DISCRIMINANT_CLASSIFIERS,
    INPUT_SCALE_CLASSIFIERS,
    LDA,
    LONG_TAILED_CLASS_SIZES,
    MDA,
    MQDF,
    QDA,
    RDA,
    Fisher,
    append_columns,
    compute_scores,
    make_blobs,
    make_wide_data,
    parametrize_estimators,
)

TOLERANCES = {"float64": 1e-6, "float32": 1e-3}
MIXTURE_PARAMS = {"pooling": 0.2, "shrinkage": 0.1, "target": "diagonal", "temperature": 1}
FACTORIES = {
    **DISCRIMINANT_CLASSIFIERS,
    "student": lambda: RDA(0.3, 0.2, df=4, temperature=2),
    "large df": lambda: RDA(0.3, df=1e7),
    "mixture": lambda: MDA(2, covariance="full", df=5, **MIXTURE_PARAMS),
    "shared mixture": lambda: MDA(3, covariance="shared", df=np.inf, **MIXTURE_PARAMS),
    "detector": lambda: MahalanobisDetector(0.3),
}


def transform_problem(transform):
    X, y, queries = make_blobs()
    return transform(X), y, transform(queries)


def make_distant_class_problem():
    X, y, queries = make_blobs()
    return X + 1e9 * (y == 2)[:, None] + 5e8, y, queries + 5e8


PROBLEMS = {
    "regular": make_blobs(),
    "two classes": make_blobs((30, 40)),
    "wide": make_wide_data(d=60),
    "redundant": transform_problem(lambda X: append_columns(X, 0.1, X[:, 0] - X[:, 1])),
    "mixed units": transform_problem(lambda X: X * [1e-13, 1e-5, 1e3, 1]),
    "offset": transform_problem(lambda X: X + np.array([1e6, 0, 0, 0])),
    "distant class": make_distant_class_problem(),
}


def assert_graph_matches(model, queries, dtype="float64"):
    queries = queries.astype(dtype)
    labels, output_scores = run_graph(to_onnx(model, dtype), queries)
    float64_queries = queries.astype(float)
    assert labels.tolist() == model.predict(float64_queries).tolist()
    assert output_scores.dtype == dtype
    relative_tolerance = 0 if hasattr(model, "predict_proba") else TOLERANCES[dtype]
    assert_allclose(
        output_scores.astype(float),
        compute_scores(model, float64_queries),
        rtol=relative_tolerance,
        atol=TOLERANCES[dtype],
        strict=True,
    )


@parametrize_estimators(FACTORIES)
@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.filterwarnings("ignore::fastgd.export.outputs.PrecisionWarning")
def test_graph_outputs_match_estimator(make, problem):
    X, y, queries = PROBLEMS[problem]
    model = make().fit(X, y)
    for dtype in TOLERANCES:
        assert_graph_matches(model, queries, dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
@parametrize_estimators(
    {
        "cost": lambda X, y: QDA(cost=[[0, 9, 9], [1, 0, 1], [1, 1, 0]]).fit(X, y),
        "rank": lambda X, y: LDA(rank=1).fit(X, y),
        "pinv": lambda X, y: QDA(singular="pinv").fit(X[:10], y[:10]),
        "absent class": lambda X, y: RDA(df=3).partial_fit(X, y + 1, classes=range(4)),
        "absent pairwise class": lambda X, y: Fisher().partial_fit(X, y + 1, classes=range(4)),
        "zero prior mixture": lambda X, y: MDA(2, covariance="full", df=5, priors=[0, 0.5, 0.5], **MIXTURE_PARAMS).fit(
            X, y
        ),
        "known": lambda X, y: QDA.from_parameters(X[:3], np.eye(4) * [[[1]], [[2]], [[3]]]),
    }
)
@pytest.mark.filterwarnings("ignore::fastgd.export.outputs.PrecisionWarning")
def test_graph_reflects_estimator_options(make, dtype):
    X, y, queries = make_blobs(queries=200)
    assert_graph_matches(make(X, y), queries, dtype)


@parametrize_estimators({"qda": QDA, "mqdf": lambda: MQDF(2), "fisher": Fisher, "detector": MahalanobisDetector})
def test_graph_matches_with_many_high_dimensional_classes(make):
    X, y, queries = make_blobs((8,) * 30, d=100, spread=0.1)
    assert_graph_matches(make().fit(X, y), queries)


@parametrize_estimators(
    {"qda": QDA, "mqdf": lambda: MQDF(30, residual_variance=0.5), "pooled": lambda: RDA(0.5, 0.5)}
    | INPUT_SCALE_CLASSIFIERS
)
@pytest.mark.filterwarnings("ignore::fastgd.export.outputs.PrecisionWarning")
def test_graph_size_is_linear_in_wide_data_size(make):
    X, y, queries = make_wide_data(LONG_TAILED_CLASS_SIZES, 500)
    model = make().fit(0.1 * X[::-1] + X, y)
    assert to_onnx(model).ByteSize() < 6 * X.nbytes
    for dtype in TOLERANCES:
        assert_graph_matches(model, (queries + np.roll(queries, 5, axis=0)) / 2, dtype)


def test_graph_uses_standard_operators_and_dynamic_row_count():
    X, y, queries = make_blobs()
    graph = to_onnx(QDA().fit(X, y))
    assert {item.domain for item in (*graph.graph.node, *graph.opset_import)} == {""}
    assert [output.name for output in graph.graph.output] == ["label", "probabilities"]
    assert [node.op_type for node in graph.graph.node].count("MatMul") == 1
    for n in (0, 1, 7):
        assert [output.shape for output in run_graph(graph, queries[:n])] == [(n,), (n, 3)]


@pytest.mark.parametrize(("training_dtype", "expected"), [("f4", "f4"), ("f8", "f8"), ("i2", "f8")])
def test_default_dtype_follows_training_dtype(training_dtype, expected, tmp_path):
    X, y, queries = transform_problem(lambda X: (50 * X).astype(training_dtype))
    save(model := LDA().fit(X, y), tmp_path / "model", statistics=False)
    for estimator in (model, load(tmp_path / "model")):
        assert run_graph(to_onnx(estimator), queries.astype(expected))[1].dtype == expected


def test_export_warns_when_float32_is_insufficient():
    X, y, _ = make_distant_class_problem()
    with pytest.warns(PrecisionWarning, match="computes in float64") as caught:
        to_onnx(QDA().fit(X, y), "float32")
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        graph = to_onnx(QDA().fit(*make_blobs()[:2]), "float32")
    assert "Cast" not in {node.op_type for node in graph.graph.node}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.array([-7, 3, 10**12]), "i8"),
        (np.array([1, 2, 200], "u1"), "u1"),
        (np.array([1, 2, 3], ">i2"), "i2"),
        (np.array([1, 2, 3], "f4"), "f4"),
        (np.array([True, False, True]), "?"),
        (np.array([4, 5, 6], object), "i8"),
        (np.array(["ash", "elm", "é"]), "O"),
    ],
    ids=str,
)
def test_graph_preserves_label_dtype(labels, expected):
    X, y, queries = make_blobs()
    model = LDA().fit(X, labels[y])
    assert_array_equal(run_graph(to_onnx(model), queries)[0], model.predict(queries).astype(expected), strict=True)


@pytest.mark.parametrize("unknown", [None, -1])
def test_graph_rejects_same_rows_as_estimator(unknown):
    X, y, queries = make_blobs()
    model = RejectingClassifier(QDA(), 0.1, unknown, cv=3).fit(X, y)
    queries = 1.5 * queries
    labels, probabilities, *mask = run_graph(to_onnx(model), queries)
    actual = np.ma.MaskedArray(labels, *mask).tolist()
    assert actual == model.predict(queries).tolist()
    assert 0 < actual.count(unknown) < len(actual)
    assert_allclose(probabilities, model.predict_proba(queries), atol=1e-6)


def test_detector_graph_labels_nan_row_as_outlier():
    labels, output_scores = run_graph(
        to_onnx(MahalanobisDetector().fit(make_blobs()[0])), np.array([[0, np.nan, 0, 0]])
    )
    assert (labels.tolist(), np.isnan(output_scores).tolist()) == ([-1], [True])


def test_error_names_unsupported_model_or_option(monkeypatch):
    class Custom(QDA):
        pass

    X, y, _ = make_blobs()
    for model, error, message in [
        (GaussianNB().fit(X, y), TypeError, "GaussianNB cannot"),
        (PerPosition(LDA()), NotFittedError, "not fitted"),
        (make_pipeline(PerPosition(LDA())).fit(X, y), TypeError, "PerPosition .* not as a step"),
        (Custom().fit(X, y), TypeError, "Custom cannot"),
        (StepwiseSelector().fit(X, y), TypeError, "StepwiseSelector cannot"),
        (QDA(missing="marginalize").fit(X, y), ValueError, 'missing="marginalize" cannot'),
        (QDA().fit(X, y.astype("m8[s]")), TypeError, "timedelta64 cannot"),
        (RejectingClassifier(LDA(), 0.1, "none", cv=2).fit(X, y), TypeError, "and str cannot"),
        (QDA(), NotFittedError, "not fitted"),
    ]:
        with pytest.raises(error, match=message):
            to_onnx(model)
    with pytest.raises(ValueError, match="Got float16"):
        to_onnx(QDA().fit(X, y), "float16")
    monkeypatch.setattr(outputs, "_MAX_CONSTANT_BYTES", 100)
    with pytest.raises(ValueError, match="limited to 2 GB"):
        to_onnx(QDA().fit(X, y))


@pytest.mark.slow
def test_import_error_names_onnx_extra(run_python):
    program = """
        import sys
        sys.modules["onnx"] = None
        from fastgd import *
        try:
            to_onnx(None)
        except ImportError as error:
            print(error)
    """
    assert "`onnx` extra" in run_python(program)


@pytest.mark.slow
def test_only_pipelines_require_skl2onnx(run_python, tmp_path):
    (tmp_path / "skl2onnx.py").write_text("raise ImportError('written for another scikit-learn')")
    program = """
        from sklearn.pipeline import make_pipeline
        from fastgd import *
        model = LinearDiscriminantAnalysis().fit([[0], [1], [4], [6]], [0, 0, 1, 1])
        print(to_onnx(model).graph.output[0].name)
        try:
            to_onnx(make_pipeline(model))
        except ImportError as error:
            print(error, error.__cause__)
    """
    label, error_message = run_python(program, PYTHONPATH=str(tmp_path)).splitlines()
    assert label == "label"
    assert error_message.endswith("`onnx` extra. written for another scikit-learn")
