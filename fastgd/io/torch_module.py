"""The module that `to_torch` returns. It runs the reference evaluator on tensors."""

import contextlib
import hashlib
import math
from types import ModuleType
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from fastgd.chunking import ChunkBudget, compute_chunk_size
from fastgd.io.torch_templates import TemplateBuilder, instantiate_template
from fastgd.scoring.evaluation import compute_mean_distances, evaluate_reference
from fastgd.scoring.queries import Query
from fastgd.scoring.score_function import ScoreFunction

type Tensor = Any

_TRACED_CHUNK_COUNT = 16  # a traced graph cannot depend on the row count, and grows with each chunk


class GaussianModule(torch.nn.Module):
    """The scores of a fitted estimator, as differentiable functions of rows of shape (..., d).

    The methods compute in the dtype of the buffers, and return the dtype of a float32 or float64 input.
    """

    def __init__(self, queries: dict[str, Query], method: str, estimator_name: str, feature_count: int) -> None:
        super().__init__()
        self.estimator_name = estimator_name
        self.n_features_in_ = feature_count
        self.method = method
        builder = TemplateBuilder(self)
        self._templates = {name: builder.build_template(query, name) for name, query in queries.items()}
        self._check_method(method)
        # The formulas are not in `state_dict`, so the buffers of a model with other formulas must not be loaded.
        digest = hashlib.sha256(repr(self._templates).encode()).digest()
        self.register_buffer("structure_digest", torch.tensor(list(digest), dtype=torch.uint8))
        self.register_load_state_dict_pre_hook(_check_structure)
        self.register_buffer("working_dtype_probe", torch.zeros((), dtype=torch.float64), persistent=False)

    def forward(self, X: Tensor) -> Tensor:
        """Return the output of the method that `method` names."""
        return self._evaluate_method(self.method, X)

    def predict_log_proba(self, X: Tensor) -> Tensor:
        """Return the log posterior probabilities, (..., K)."""
        return self._evaluate_method("predict_log_proba", X)

    def predict_proba(self, X: Tensor) -> Tensor:
        """Return the posterior probabilities, (..., K)."""
        return self._evaluate_method("predict_proba", X)

    def decision_function(self, X: Tensor) -> Tensor:
        """Return the decision scores, (..., K), or (...) for two classes or a detector."""
        return self._evaluate_method("decision_function", X)

    def mahalanobis(self, X: Tensor) -> Tensor:
        """Return the squared Mahalanobis distances, (..., K), or (...) for a detector."""
        return self._evaluate_method("mahalanobis", X)

    def nearest_distance(self, X: Tensor) -> Tensor:
        """Return the squared distance to the nearest class, (...)."""
        return self._evaluate_method("nearest_distance", X)

    def relative_distance(self, X: Tensor) -> Tensor:
        """Return the relative Mahalanobis distance, (...)."""
        return self._evaluate_method("relative_distance", X)

    def score_samples(self, X: Tensor) -> Tensor:
        """Return the log density, or for a detector the negated squared distance, (...)."""
        return self._evaluate_method("score_samples", X)

    def transform(self, X: Tensor) -> Tensor:
        """Return the discriminant coordinates, (..., components)."""
        return self._evaluate_method("transform", X)

    def extra_repr(self) -> str:
        return f"{self.estimator_name}, method={self.method!r}, n_features_in_={self.n_features_in_}"

    def _evaluate_method(self, method: str, X: Tensor) -> Tensor:
        self._check_method(method)
        dtype = self.working_dtype_probe.dtype
        if dtype not in (torch.float32, torch.float64):
            raise TypeError(f"The buffers of this module must be float32 or float64. Got {dtype}.")
        if not isinstance(X, torch.Tensor) or X.is_complex():
            raise TypeError(f"X must be a real tensor. Got {getattr(X, 'dtype', None)} in a {type(X).__name__}.")
        if X.ndim == 0 or X.shape[-1] != self.n_features_in_:
            raise ValueError(f"X must have shape (..., {self.n_features_in_}). Got {tuple(X.shape)}.")
        query = instantiate_template(self._templates[method], self)
        rows = X.reshape(-1, self.n_features_in_).to(dtype)
        with _disable_autocast(X.device.type):
            outputs = evaluate_reference(query, rows, torch, _compute_distances_in_chunks)
        output_dtype = X.dtype if X.dtype in (torch.float32, torch.float64) else dtype
        return outputs.reshape((*X.shape[:-1], *outputs.shape[1:])).to(output_dtype)

    def _check_method(self, method: str) -> None:
        if method not in self._templates:
            raise ValueError(
                f"The module of this {self.estimator_name} has the methods {list(self._templates)}. Got {method!r}."
            )


def _compute_distances_in_chunks(
    score_function: ScoreFunction, centered: Tensor, projected: Tensor, xp: ModuleType
) -> Tensor:
    """Apply `compute_mean_distances` to chunks of the means. The backward pass recomputes each chunk's residuals."""
    mean_count = score_function.output_count
    if torch.compiler.is_compiling():
        chunk_size = math.ceil(mean_count / _TRACED_CHUNK_COUNT)
    else:
        budget = ChunkBudget.L3_CACHE if centered.is_cpu else ChunkBudget.DEVICE_MEMORY // 4
        chunk_size = compute_chunk_size(max(centered.numel(), projected.numel()), budget)
    if chunk_size >= mean_count:
        return compute_mean_distances(score_function, centered, projected, xp)

    def compute_chunk(start: int) -> Tensor:
        return compute_mean_distances(
            score_function.select_means(slice(start, start + chunk_size)), centered, projected, xp
        )

    starts = range(0, mean_count, chunk_size)
    if not _can_checkpoint(centered):
        return torch.cat([compute_chunk(start) for start in starts], 1)
    return torch.cat(
        [checkpoint(compute_chunk, start, use_reentrant=False, preserve_rng_state=False) for start in starts], 1
    )


def _can_checkpoint(rows: Tensor) -> bool:
    """Return whether `rows` needs a gradient, outside `torch.export` and `torch.func`, which reject checkpoints."""
    if not rows.requires_grad or torch.compiler.is_exporting():
        return False
    return bool(torch.compiler.is_compiling() or torch.func.debug_unwrap(rows) is rows)


def _disable_autocast(device_type: str) -> Any:
    """Return a context without autocast, whose half-precision products would change the distances."""
    is_enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_enabled else contextlib.nullcontext()


def _check_structure(module: GaussianModule, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    digest = state.get(f"{prefix}structure_digest")
    if digest is not None and digest.tolist() != module.structure_digest.tolist():
        raise ValueError(
            f"This state_dict is from a model with other formulas than this {module.estimator_name}, such as other "
            "component counts or dropped columns. Convert the model that it came from, or save the whole module."
        )
