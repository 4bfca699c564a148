"""The fitted ensemble: a log-linear pool of its members' posteriors."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.interpolation import expand_basis
from fastgd.backends.radial import project_radial
from fastgd.backends.tiles import map_tiles, score_tile
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.models.classifier import BayesClassifier, compute_prior_deviances
from fastgd.models.tables.encoding import TableEncoder
from fastgd.scoring.basis import Basis
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.radial import RadialProjection
from fastgd.scoring.score_function import ScoreFunction
from fastgd.validation.dtypes import FLOAT32, FLOAT64, get_result_dtype
from fastgd.validation.rows import Rows

MIN_LOG_PROBABILITY = -15.0  # so that one overconfident member cannot overrule the others
_MAX_TILE_ROW_COUNT = 1024
_MAX_FLOAT32_COEFFICIENT = 50  # larger radial coefficients cancel, and the error then exceeds about 1e-4


@dataclass(frozen=True, eq=False)
class Member:
    """A fitted Gaussian or mixture `estimator` of the outputs of `basis`, or of their `radial` projection."""

    name: str
    basis: Basis
    radial: RadialProjection | None
    estimator: Any

    def compute_log_probabilities(self, expanded: Array) -> Array:
        """Return the (m, K) log posteriors, at least `MIN_LOG_PROBABILITY`, for the `expanded` rows of `basis`."""
        features = expanded if self.radial is None else project_radial(self.radial, expanded, self._radial_dtype)
        log_probabilities = score_tile(self.estimator._model.log_probabilities, features)
        return np.maximum(log_probabilities, MIN_LOG_PROBABILITY, out=log_probabilities)

    @cached_property
    def _radial_dtype(self) -> np.dtype:
        assert self.radial is not None
        return FLOAT32 if np.abs(self.radial.coefficients).max() <= _MAX_FLOAT32_COEFFICIENT else FLOAT64


@dataclass(eq=False)
class Ensemble(BayesClassifier):
    """A class's log score is `weights` @ (the members' log posteriors) / `temperature` + `offsets` + log(`priors`).

    The queries take the rows from `pool_table`, and not those of the table.
    """

    encoder: TableEncoder
    members: tuple[Member, ...]
    weights: Array  # (M,), which sum to 1
    temperature: float
    offsets: Array  # (K,)
    class_frequencies: Array  # (K,)

    @cached_property
    def deviances(self) -> ScoreQuery:
        offsets = compute_prior_deviances(self.priors) - 2 * self.offsets
        return ScoreQuery(ScoreFunction.build_identity(len(self.classes)), offsets, OutputKind.DEVIANCES)

    def pool_table(self, X: Data, n_jobs: int | None) -> Rows:
        """Return the (n, K) pooled deviances of the host table `X`, without offsets. They are computed when read."""
        encoded = self.encoder.encode(X)
        dtype = get_result_dtype(encoded.dtype)
        class_count = len(self.classes)
        width = max((member.basis.output_count for member in self.members), default=0)
        elements_per_row = max(width, class_count, ChunkBudget.L2_CACHE // _MAX_TILE_ROW_COUNT)

        def read_rows(start: int, stop: int) -> Array:
            deviances = np.empty((stop - start, class_count), dtype)

            def pool_span(span: slice) -> None:
                deviances[span] = self._pool_tile(encoded.read(start + span.start, start + span.stop))

            map_tiles(pool_span, iterate_chunks(stop - start, elements_per_row, ChunkBudget.L2_CACHE), n_jobs)
            return deviances

        shape = len(encoded), class_count
        return replace(
            encoded,
            read=read_rows,
            shape=shape,
            dtype=dtype,
            copied_element_count=class_count,
            columns=None,
            names=None,
        )

    def _pool_tile(self, tile: Array) -> Array:
        deviances = np.zeros((len(tile), len(self.classes)))
        expansions = {basis: expand_basis(basis, tile) for basis in {member.basis for member in self.members}}
        for member, weight in zip(self.members, self.weights.tolist(), strict=True):
            deviances -= 2 * weight / self.temperature * member.compute_log_probabilities(expansions[member.basis])
        return deviances
