"""Held-out distances by refitting one model for each fold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch
from fastgd.caching import weak_memoize
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.fitting.moments.scatter import DenseScatter
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import build_gaussian_model
from fastgd.models.selection.splits import Fold
from fastgd.models.selection.validation_scores import DevianceTerms
from fastgd.scoring.outputs import OutputKind

_MAX_CACHED_FOLD_COUNT = 20


class CrossValidation:
    """Training data and its folds, with each fold's moments cached between candidates.

    `unit_counts`, of shape (K,), has the number of units in each class, of which leave-one-out removes one.
    """

    def __init__(self, data: TrainingData, folds: Sequence[Fold], unit_counts: Array) -> None:
        self.data = data
        self.folds = folds
        self.unit_counts = unit_counts
        self.X = data.table.read(0, len(data.table))
        self.test_indices = np.concatenate([fold.test_indices for fold in folds])
        self.test_weights = np.concatenate([fold.test_weights for fold in folds])
        self._cached_moments: dict[int, Moments] = {}

    def get_training_moments(self, fold_index: int) -> Moments:
        """Return the moments of the training rows of the fold at `fold_index`."""
        if (moments := self._cached_moments.get(fold_index)) is None:
            moments = self._compute_training_moments(fold_index, diagonal=False)
            # A low-rank scatter is cheap to recompute.
            if len(self.folds) <= _MAX_CACHED_FOLD_COUNT and isinstance(moments.scatter, DenseScatter):
                self._cached_moments[fold_index] = moments
        return moments

    @weak_memoize
    def get_training_diagonals(self, fold_index: int) -> Moments:
        """Return the result of `get_training_moments` with only the diagonals of the scatter matrices."""
        return self._compute_training_moments(fold_index, diagonal=True)

    def refit_folds(self, config: ModelConfig) -> DevianceTerms:
        """Fit `config` to each fold's training rows, and return the concatenated `DevianceTerms` of the test rows."""
        config = replace(config, cost=None)
        return DevianceTerms.from_parts([self._refit_fold(index, config) for index in range(len(self.folds))])

    def _compute_training_moments(self, fold_index: int, diagonal: bool) -> Moments:
        data = self.data
        fold = self.folds[fold_index]
        weights = np.bincount(fold.train_indices, fold.train_weights, len(data.codes))
        return Moments.from_table(data.table, data.codes, weights, len(data.classes), pooled=False, diagonal=diagonal)

    def _refit_fold(self, fold_index: int, config: ModelConfig) -> DevianceTerms:
        model = build_gaussian_model(self.get_training_moments(fold_index), self.data.classes, config)
        distances = dispatch.compute_float64_outputs(
            model.build_subspace_query(OutputKind.DEVIANCES), self.X[self.folds[fold_index].test_indices]
        )
        offsets = np.broadcast_to(model.prior_deviances + model.log_determinants, distances.shape)
        return DevianceTerms(distances, offsets, np.full(len(distances), model.factors.subspace_dimension))
