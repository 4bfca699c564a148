"""The peer implementations: each model vectorized in NumPy, PyTorch and JAX.

Each peer scores all classes with one matrix product per chunk, and its input is converted before timing.
PyTorch, JAX, faiss and SCALib are included if they are installed.
"""

import importlib.util
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

Output = Literal["labels", "probabilities", "raw"]
Calls = dict[str, Callable[[], np.ndarray]]
_CHUNK_ELEMENT_COUNT = 2**19


class Backend(NamedTuple):
    """The operations in which the array libraries differ, each in its fastest implementation."""

    convert_array: Callable[[np.ndarray], Any]
    apply_affine: Callable[[Any, Any, Any], Any]
    sum_squares: Callable[[Any], Any]
    apply_softmax: Callable[[Any], Any]
    compile_function: Callable[[Any], Any] = lambda function: function
    chunk_factor: int = 1


def _apply_numpy_affine(x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    product = x @ weights
    product += bias
    return product


def _apply_numpy_softmax(scores: np.ndarray) -> np.ndarray:
    scores -= scores.max(axis=1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=1, keepdims=True)
    return scores


def _build_numpy_backend() -> Backend:
    return Backend(np.asarray, _apply_numpy_affine, lambda z: np.einsum("...j,...j->...", z, z), _apply_numpy_softmax)


def _build_torch_backend() -> Backend:
    import torch

    return Backend(
        torch.from_numpy,
        lambda x, weights, bias: torch.addmm(bias, x, weights),
        lambda z: torch.linalg.vector_norm(z, dim=-1).square_(),
        lambda scores: scores.softmax(1),
    )


def _build_jax_backend() -> Backend:
    import jax

    jax.config.update("jax_enable_x64", True)
    return Backend(jax.numpy.asarray, lambda x, w, b: x @ w + b, lambda z: (z * z).sum(-1), jax.nn.softmax, jax.jit, 4)


BACKEND_BUILDERS = {"numpy": _build_numpy_backend, "torch": _build_torch_backend, "jax": _build_jax_backend}


def build_quadratic_calls(
    X: np.ndarray, means: np.ndarray, whiteners: np.ndarray, offsets: np.ndarray, output: Output
) -> Calls:
    """Return calls for the scores `offsets - |whiteners (x - means)|^2 / 2`. "raw" is the squared distances."""
    class_count, rank, d = whiteners.shape

    def compute_scores(backend: Backend, x: Any, weights: Any, bias: Any, offsets: Any) -> Any:
        distances = backend.sum_squares(backend.apply_affine(x, weights, bias).reshape(-1, class_count, rank))
        return distances if output == "raw" else offsets - 0.5 * distances

    bias = -(whiteners @ means[:, :, None]).ravel()
    parameters = (whiteners.reshape(-1, d).T, bias, offsets)
    return _build_calls(X, compute_scores, parameters, _CHUNK_ELEMENT_COUNT // bias.size, output)


def build_linear_calls(X: np.ndarray, weights: np.ndarray, bias: np.ndarray, output: Output) -> Calls:
    """Return calls for the scores `x @ weights + bias`."""
    calls = _build_calls(X, lambda backend, *operands: backend.apply_affine(*operands), (weights, bias), 8192, output)
    if output == "labels":
        calls |= {name: lambda call=call: call()[:, 0] for name, call in build_faiss_calls(X, weights, bias, 1).items()}
    return calls


def build_faiss_calls(X: np.ndarray, weights: np.ndarray, bias: np.ndarray, k: int) -> Calls:
    """Return faiss's exact search for the `k` largest scores `x @ weights + bias`. It supports only float32 `X`."""
    if X.dtype != np.float32 or not importlib.util.find_spec("faiss"):
        return {}
    import faiss

    index = faiss.IndexFlatIP(X.shape[1] + 1)  # the last column holds the bias
    index.add(np.ascontiguousarray(np.vstack([weights, bias]).T, np.float32))
    rows = np.ascontiguousarray(np.column_stack([X, np.ones(len(X), np.float32)]))
    return {"faiss": lambda: index.search(rows, k)[1]}


def build_scalib_calls(X: np.ndarray, y: np.ndarray, queries: np.ndarray, rank: int) -> Calls:
    """Return SCALib's posteriors for `queries` under LDA with `rank` directions, equal priors and `ddof=1`.

    It supports only int16 rows, and labels `y` in 0 to K - 1.
    """
    if queries.dtype != np.int16 or not importlib.util.find_spec("scalib"):
        return {}
    from scalib.modeling import Lda, LdaAcc

    accumulator = LdaAcc(nc=int(y.max()) + 1, pois=[list(range(X.shape[1]))])
    accumulator.fit_u(np.ascontiguousarray(X, np.int16), y.astype(np.uint16)[:, None])
    model = Lda(accumulator, p=rank)
    rows = np.ascontiguousarray(queries)
    return {"SCALib": lambda: model.predict_proba(rows)[0]}


def build_top_k_calls(X: np.ndarray, weights: np.ndarray, bias: np.ndarray, k: int) -> Calls:
    """Return calls for the indices of the `k` largest scores `x @ weights + bias`, in decreasing order."""

    def select_with_numpy() -> np.ndarray:
        negated_scores = X @ -weights
        negated_scores -= bias
        indices = np.argpartition(negated_scores, k, axis=1)[:, :k]
        return np.take_along_axis(indices, np.take_along_axis(negated_scores, indices, 1).argsort(axis=1), 1)

    calls = {"numpy": select_with_numpy, **build_faiss_calls(X, weights, bias, k)}
    if not importlib.util.find_spec("torch"):
        return calls
    import torch

    operands = [torch.from_numpy(np.ascontiguousarray(array)) for array in (bias, X, weights)]
    return calls | {
        "torch": lambda: torch.addmm(*operands).topk(k).indices.numpy(),
        "numpy and torch": lambda: torch.from_numpy(_apply_numpy_affine(X, weights, bias)).topk(k).indices.numpy(),
    }


def build_mqdf_calls(
    X: np.ndarray, means: np.ndarray, axes: np.ndarray, variance: float, offsets: np.ndarray, output: Output
) -> Calls:
    """Return calls for the distance `|x - mean|^2 / variance - |axes (x - mean)|^2`, without the common `|x|^2`."""
    class_count, rank, d = axes.shape

    def compute_scores(backend: Backend, x: Any, weights: Any, bias: Any, scaled_means: Any, constants: Any) -> Any:
        squares = backend.sum_squares(backend.apply_affine(x, weights, bias).reshape(-1, class_count, rank))
        return backend.apply_affine(x, scaled_means, constants) + 0.5 * squares

    bias = -(axes @ means[:, :, None]).ravel()
    constants = offsets - 0.5 * (means**2).sum(axis=1) / variance
    parameters = (axes.reshape(-1, d).T, bias, means.T / variance, constants)
    return _build_calls(X, compute_scores, parameters, _CHUNK_ELEMENT_COUNT // bias.size, output)


def compute_quadratic_terms(covariances: np.ndarray, priors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the whiteners (K, d, d) and offsets (K,) for `build_quadratic_calls`."""
    whiteners = np.linalg.inv(np.linalg.cholesky(covariances))
    return whiteners, np.log(priors) + np.log(whiteners.diagonal(0, 1, 2)).sum(axis=1)


def fit_whiteners(X: np.ndarray, y: np.ndarray, pooled: bool) -> np.ndarray:
    """Return the inverse Cholesky factors for labels `y` in 0 to K - 1, without validation or prediction."""
    sample_counts = np.bincount(y)
    d = X.shape[1]
    order = np.argsort(y.astype(np.int16), kind="stable")  # a radix sort
    covariances = np.zeros((1 if pooled else len(sample_counts), d, d), X.dtype)
    start = 0
    for k, sample_count in enumerate(sample_counts.tolist()):
        rows = X.take(order[start : start + sample_count], axis=0)
        rows -= rows.mean(axis=0)
        covariances[0 if pooled else k] += rows.T @ rows
        start += sample_count
    covariances /= len(X) if pooled else sample_counts[:, None, None]
    return np.linalg.inv(np.linalg.cholesky(covariances))


def _build_calls(
    X: np.ndarray,
    compute_scores: Callable[..., Any],
    parameters: tuple[np.ndarray, ...],
    chunk_size: int,
    output: Output,
) -> Calls:
    """Return, for each installed backend, a call that applies `compute_scores` to `X` in chunks."""

    def build_call(backend: Backend) -> Callable[[], np.ndarray]:
        @backend.compile_function
        def compute_output(*operands: Any) -> Any:
            scores = compute_scores(backend, *operands)
            if output == "raw":
                return scores
            return scores.argmax(1) if output == "labels" else backend.apply_softmax(scores)

        step = max(256, chunk_size) * backend.chunk_factor
        operands = [backend.convert_array(np.ascontiguousarray(array, X.dtype)) for array in parameters]
        chunks = [backend.convert_array(X[start : start + step]) for start in range(0, len(X), step)]
        if len(chunks) == 1:
            return lambda: np.asarray(compute_output(chunks[0], *operands))
        return lambda: np.concatenate([compute_output(chunk, *operands) for chunk in chunks])

    return {name: build_call(builder()) for name, builder in BACKEND_BUILDERS.items() if importlib.util.find_spec(name)}
