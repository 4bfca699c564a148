"""The CPU backend, and PyTorch, agree with the reference evaluator on every kind of score function."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastgd.backends.cpu.scheduler import run_query
from fastgd.scoring.evaluation import compute_scores, evaluate_reference
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery, StudentTransform
from fastgd.scoring.score_function import ScoreFunction, ScoreKind
from fastgd.validation.rows import to_rows
from tests.samples import (
    LDA,
    LONG_TAILED_CLASS_SIZES,
    MQDF,
    QDA,
    RDA,
    Fisher,
    append_columns,
    make_blobs,
    make_wide_data,
)

QUERIES = ("labels", "decision", "probabilities", "log_probabilities", "distances", "nearest", "log_density", "margins")
CASES = {
    "triangles": (QDA(cost=1 - np.eye(3)), make_blobs(), ScoreKind.WHITENED),
    "linear": (LDA(), make_blobs(), ScoreKind.LINEAR),
    "votes": (Fisher(), make_blobs(), ScoreKind.VOTES),
    "diagonal": (RDA(0, 1, "diagonal"), make_blobs(), ScoreKind.DIAGONAL),
    "spikes": (MQDF(3), make_wide_data(d=41), ScoreKind.DIAGONAL),
    "on axes": (QDA(), make_wide_data((3,) * 9, 60), ScoreKind.DIAGONAL),
    "nested": (RDA(0.5, 0.3), make_wide_data(d=61), ScoreKind.NESTED),
    "blocks": (QDA(), make_wide_data(LONG_TAILED_CLASS_SIZES, 130), ScoreKind.DIAGONAL),
    "nested blocks": (RDA(0.5, 0.3, df=3), make_wide_data(LONG_TAILED_CLASS_SIZES, 170), ScoreKind.NESTED),
    "shared vectors": (RDA(1, 0.3, df=3), make_wide_data(d=61), ScoreKind.NESTED),
    "scaled": (RDA(0.5, 0.3, "diagonal", df=3), make_wide_data(d=101), ScoreKind.SCALED),
    "student": (RDA(0.5, 0.3, df=3, temperature=4), make_wide_data(d=61), ScoreKind.NESTED),
    "shared student": (RDA(1, df=5, temperature=0.5), make_blobs(), ScoreKind.DIAGONAL),
}


@pytest.mark.parametrize(("estimator", "problem", "kind"), CASES.values(), ids=CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-9), ("f4", 1e-3)])
def test_cpu_backend_matches_reference_evaluator(estimator, problem, kind, dtype, tolerance):
    X, y, rows = problem
    model = estimator.fit(append_columns(X, 1.0), y)._model
    rows = append_columns(rows, 1.5).astype(dtype)
    assert model.deviances.score_function.kind is kind
    rankings = [
        getattr(model, name)(2)
        for name in ("get_top_labels_query", "get_top_log_probabilities_query")
        if hasattr(model, name)
    ]
    for query in [getattr(model, name) for name in QUERIES if hasattr(model, name)] + rankings:
        actual = run_query(query, to_rows(rows), 1)
        expected = evaluate_reference(query, rows)
        if query.labels is None:
            assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
        else:
            assert_array_equal(actual, expected)


@pytest.mark.parametrize(("estimator", "problem", "kind"), CASES.values(), ids=CASES)
@pytest.mark.slow
def test_scores_on_torch_match_numpy(estimator, problem, kind):
    torch = pytest.importorskip("torch")
    X, y, rows = problem
    score_function = estimator.fit(append_columns(X, 1.0), y)._model.deviances.score_function
    rows = append_columns(rows, 1.5)
    actual = compute_scores(
        score_function.map_arrays(lambda array: torch.tensor(array.copy())), torch.tensor(rows), torch
    )
    assert_allclose(actual.numpy(), compute_scores(score_function, rows), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("factor_count", [0, 1, 3], ids=["linear", "shared factor", "class factors"])
@pytest.mark.parametrize(
    "output_kind", [OutputKind.DEVIANCES, OutputKind.PROBABILITIES, OutputKind.LOWEST, OutputKind.LABEL]
)
def test_batch_matches_separate_models(factor_count, output_kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5, 7, 4))
    centers = rng.normal(size=(5, 4))
    means = rng.normal(size=(5, 3, 4))
    offsets = rng.normal(size=(5, 1, 3))
    if factor_count:
        factors = np.tril(rng.normal(size=(5, factor_count, 4, 4)))
        biases = (factors @ (centers[:, None] - means)[..., None])[..., 0]
        batch = ScoreFunction.from_batch(centers, factors[:, :, np.tri(4, dtype=bool)], biases)
        separate = [
            ScoreFunction.from_means(ScoreKind.WHITENED, means[p], np.ones(4), np.arange(4), factors=factors[p])
            for p in range(5)
        ]
    else:
        batch = ScoreFunction.from_batch(centers, means)
        separate = [ScoreFunction(ScoreKind.LINEAR, centers[p], np.arange(4), np.ones(4), means[p]) for p in range(5)]
    student = StudentTransform(4.0, 8.0, 1.0) if factor_count else None
    query = ScoreQuery(batch, np.abs(offsets), output_kind, labels=np.arange(3), student_transform=student)
    expected = [
        evaluate_reference(replace(query, score_function=separate[p], offsets=query.offsets[p, 0]), X[p])
        for p in range(5)
    ]
    assert_allclose(evaluate_reference(query, X), expected, rtol=1e-10)
