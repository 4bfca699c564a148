"""The state of a fitted `MahalanobisDetector`, and its construction from rows and batches."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any, Self

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.backends.threads import call_with_jobs
from fastgd.caching import get_lock
from fastgd.estimators.state import FittedState, InferenceMetadata
from fastgd.fitting.moments.class_statistics import ClassStatistics, TrainingData
from fastgd.fitting.moments.nodata import ValueHistory
from fastgd.models.gaussian.robust_statistics import compute_robust_statistics
from fastgd.models.outliers.calibration import Calibration
from fastgd.models.outliers.config import DetectorConfig
from fastgd.models.outliers.constraints import get_group_columns
from fastgd.models.outliers.fitting import Checkpoint, fit_detector, restore_detector
from fastgd.models.outliers.model import DetectorModel
from fastgd.models.outliers.sample import RowSample
from fastgd.models.outliers.sentinels import drop_exceeded_limits, merge_limits
from fastgd.models.outliers.summary import Summary, merge_samples, remove_nodata_rows, sample_rows, summarize_valid_rows
from fastgd.validation.groups import check_groups


@dataclass(eq=False)
class DetectorState(FittedState):
    """The fitted state of a `MahalanobisDetector`. It retains the row `sample` only between `partial_fit` calls."""

    config: DetectorConfig
    sample: RowSample | None = None  # of the rows since `checkpoint`
    checkpoint: Checkpoint | None = None
    cached_detector: DetectorModel | None = None
    nodata_limits: Array | None = None  # (2, d): the innermost sentinels of the rows that were excluded

    @classmethod
    def from_rows(
        cls,
        data: TrainingData,
        X: Data,
        groups: Data,
        config: DetectorConfig,
        robust: bool,
        n_jobs: int | None,
        verbose: bool,
    ) -> Self:
        """Return the state for `data`, the validated form of `X`, which is in memory or on a GPU."""
        support = None
        inlier_mask = None  # `support` for the rows of `data.table`
        if robust:
            # The robust fit would exclude no-data rows too, but they would count toward its breakdown point.
            weights = data.weights
            limits = None
            if config.nodata is not None:
                _, weights, limits = summarize_valid_rows(data, config)
            statistics, _, support = compute_robust_statistics(data._replace(weights=weights), config)
            inlier_mask = support.ravel() if data.table.pixel_mask is None else support[data.table.pixel_mask]
        else:
            statistics, weights, limits = summarize_valid_rows(data, config, verbose=verbose)
        state = cls(statistics._replace_bands(data.bands), config, n_jobs, support=support, nodata_limits=limits)
        _ = state.model  # raises ValueError if the statistics are insufficient

        if groups is not None:
            table = dispatch.to_host_rows(data.table)
            if dispatch.is_on_gpu(X) and X.ndim > 2:
                table = replace(table, leading_shape=tuple(X.shape[:-1]))
            group_labels = check_groups(dispatch.to_host(groups), X, table, weights)
            assert group_labels is not None
            state.sample = RowSample.from_groups(table, weights, group_labels, inlier_mask)
        elif config.is_calibrated:
            state.sample = sample_rows(data.table, weights, config, inlier_mask)
        return state

    @property
    def detector(self) -> DetectorModel:
        """The `DetectorModel` (Gaussian and threshold). Raises ValueError if the statistics have too few rows."""
        if self.cached_detector is None:
            with get_lock(self):
                if self.cached_detector is None:
                    self.cached_detector = call_with_jobs(self.n_jobs, self._build_detector)
        return self.cached_detector

    def drop_sample(self) -> DetectorState:
        """Return a copy for saving or pickling, without `sample` and `checkpoint`. The detector's quantiles remain."""
        if (detector := self._get_detector_or_none()) is None:
            return replace(self, sample=None, checkpoint=None)
        return replace(self, sample=None, checkpoint=None, cached_model=detector.model)

    def to_inference_state(self) -> DetectorState:
        detector = self.detector
        state = DetectorState(None, self.config, self.n_jobs, cached_model=detector.model, cached_detector=detector)
        metadata = InferenceMetadata(self.dtype)
        return replace(state, has_warned=True, inference_metadata=metadata, nodata_limits=self.nodata_limits)

    def replace_calibration(
        self, calibration: Calibration, violation_rates: Array, group_columns: Array
    ) -> DetectorState:
        """Return a copy whose detector uses `calibration` and `violation_rates`, estimated for the same statistics."""
        detector = call_with_jobs(
            self.n_jobs,
            restore_detector,
            self.model,
            self.moments,
            self.config,
            calibration,
            violation_rates,
            group_columns,
        )
        return replace(self, cached_detector=replace(detector, nodata_limits=self.nodata_limits))

    def get_history(self) -> ValueHistory | None:
        """Return the `ValueHistory` of `moments` for the no-data check, or None if `statistics` is None."""
        return None if self.statistics is None else ValueHistory.from_moments(self.moments)

    def add_batch(self, batch: Summary, config: DetectorConfig, n_jobs: int | None) -> DetectorState:
        """Return a new state that includes `batch`, and excludes earlier rows with a newly detected no-data value."""
        previous = self
        if self.statistics is not None and self.statistics.classes.size and batch.statistics.classes.size:
            batch = batch._replace(statistics=_replace_classes(batch.statistics, self.statistics.classes))
        merged = self.add_statistics(batch.statistics, config, n_jobs)
        limits = merge_limits([self.nodata_limits, batch.nodata_limits])
        if not batch.statistics.classes.size:  # every weight is zero
            return self if batch.nodata_limits is None else self._replace_nodata_limits(limits)
        history = ValueHistory.from_moments(merged.moments)
        if config.nodata is not None and history.has_sentinel():
            assert self.statistics is not None
            earlier = Summary(self.statistics, self.sample, limits)
            statistics, sample, limits = remove_nodata_rows(earlier, history, config)
            previous = DetectorState(statistics._replace_bands(self.statistics._bands), config, n_jobs, sample=sample)
            merged = previous.add_statistics(batch.statistics, config, n_jobs)
        sample = merge_samples([previous.sample, batch.sample])
        checkpoint = previous._get_checkpoint()
        state = DetectorState(
            merged.statistics, config, n_jobs, has_warned=self.has_warned, sample=sample, checkpoint=checkpoint
        )
        state.nodata_limits = drop_exceeded_limits(limits, ValueHistory.from_moments(merged.moments))
        return state

    def scale_weights(self, decay: float) -> DetectorState:
        """Return a new state in which every weight is multiplied by `decay`. The caller then adds a batch."""
        if decay == 1 or self.statistics is None or self.support is not None:  # `add_batch` refuses the last two
            return self
        statistics = decay * self.statistics
        if not statistics.counts.any():
            return self._replace_rows(statistics, None, None)
        if (checkpoint := self._get_checkpoint()) is not None:
            moments = checkpoint.moments
            checkpoint = checkpoint.resize_rows(decay * moments.weight_sums[0], moments.sample_counts[0])
        return self._replace_rows(statistics, self.sample and self.sample.scale_weights(decay), checkpoint)

    def remove_batch(self, batch: Summary, config: DetectorConfig, n_jobs: int | None) -> DetectorState:
        """Return a new state without the rows of `batch`.

        Rows that precede `sample` are not stored, so the checkpoint loses their weight but keeps its quantiles.
        """
        statistics = self.get_updatable_statistics(batch.statistics, config, "remove_samples")
        if not batch.statistics.classes.size:  # every weight is zero
            return self
        part = _replace_classes(batch.statistics, statistics.classes) if statistics.classes.size else batch.statistics
        rest = call_with_jobs(n_jobs, statistics.__sub__, part)
        checkpoint = self._get_checkpoint()
        totals = float(rest.counts.sum()), float(rest._moments.sample_counts.sum())
        assert batch.sample is not None
        sample = self.sample and self.sample.remove_rows(batch.sample, *totals, is_partial=checkpoint is not None)
        if checkpoint is None or sample is None:
            checkpoint = checkpoint._replace(moments=rest._moments) if checkpoint and totals[0] else None
        else:
            checkpoint = checkpoint.resize_rows(*sample.count_other_rows(*totals))
        return replace(self._replace_rows(rest, sample, checkpoint), config=config, n_jobs=n_jobs)

    def _replace_rows(
        self, statistics: ClassStatistics, sample: RowSample | None, checkpoint: Checkpoint | None
    ) -> DetectorState:
        state = DetectorState(statistics, self.config, self.n_jobs, sample=sample, checkpoint=checkpoint)
        return replace(state, has_warned=self.has_warned, nodata_limits=self.nodata_limits)

    def _get_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint of the rows that `sample` does not represent."""
        return self.checkpoint if self.sample is not None else self.checkpoint or self._build_checkpoint()

    def _replace_nodata_limits(self, limits: Array | None) -> DetectorState:
        detector = None if self.cached_detector is None else replace(self.cached_detector, nodata_limits=limits)
        return replace(self, cached_detector=detector, nodata_limits=limits)

    def _build_detector(self) -> DetectorModel:
        sample = self.sample if self.config.is_calibrated else None
        detector = fit_detector(
            self.model, self.moments, self.config, sample, self.checkpoint, self.support is not None
        )
        return replace(detector, nodata_limits=self.nodata_limits)

    def _build_checkpoint(self) -> Checkpoint | None:
        if not self.moments.weight_sums.any():
            return None
        if (detector := self._get_detector_or_none()) is None:
            return Checkpoint(self.moments)
        columns = get_group_columns(detector.model)
        return Checkpoint(self.moments, detector.distribution, detector.calibration, detector.violation_rates, columns)

    def _get_detector_or_none(self) -> DetectorModel | None:
        with contextlib.suppress(ValueError):  # a stream may have too few rows so far
            return self.detector
        return None

    def __getstate__(self) -> dict[str, Any]:
        return FittedState.__getstate__(self.drop_sample() if self.sample or self.checkpoint else self)


def _replace_classes(statistics: ClassStatistics, classes: Array) -> ClassStatistics:
    """Return `statistics` with the labels `classes`. `fit_statistics` accepts any label for the single class."""
    return ClassStatistics._from_parts(statistics._moments, classes, statistics._names, statistics._bands)
