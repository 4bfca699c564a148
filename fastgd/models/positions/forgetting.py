"""Removal of rows and classes from the models of all positions, and decay of their weights."""

from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.batched.subtraction import subtract_group_moments
from fastgd.fitting.moments.rounding import MIN_SCALED_WEIGHT
from fastgd.models.positions.detectors import PositionCheckpoint, PositionDetectors
from fastgd.models.positions.position_models import PositionModels
from fastgd.validation.class_subsets import look_up_classes


def take_classes(models: PositionModels, class_indices: Array) -> PositionModels:
    """Return `models` with only the classes at the ascending `class_indices`."""
    group_moments = [moments.take_classes(class_indices) for moments in models.group_moments]
    return replace(models, classes=models.classes[class_indices], group_moments=group_moments)


def scale_weights(models: PositionModels, decay: float) -> PositionModels | None:
    """Return `models` with every weight multiplied by `decay`, or None if no weight remains."""
    if decay == 1:
        return models
    if (is_empty := decay * models.weight_sums < MIN_SCALED_WEIGHT).all():
        return None
    scaled = replace(models, group_moments=[moments.scale_weights(decay) for moments in models.group_moments])
    if not isinstance(models, PositionDetectors):
        return _drop_emptied_classes(scaled, is_empty & (models.weight_sums > 0))
    assert isinstance(scaled, PositionDetectors)
    scaled.sample = models.sample and models.sample.scale_weights(decay)
    if (checkpoint := models.get_checkpoint()) is not None:
        first = checkpoint.group_moments[0]
        scaled.checkpoint = _resize_checkpoint(checkpoint, decay * first.weight_sums[0], first.sample_counts[0])
    return scaled


def remove_batch(models: PositionModels, batch: PositionModels) -> PositionModels:
    """Return `models` without the rows of `batch`, and with its `config`."""
    if not batch.weight_sums.any():
        return models
    PositionModels.check_batches([models, batch])
    class_indices = look_up_classes(models.classes, batch.classes)
    group_moments = [
        subtract_group_moments(total, part.reindex_classes(class_indices, len(models.classes)))
        for total, part in zip(models.group_moments, batch.group_moments, strict=True)
    ]
    rest = replace(models, config=batch.config, group_moments=group_moments)
    if not isinstance(models, PositionDetectors):
        return _drop_emptied_classes(rest, (rest.weight_sums == 0) & (models.weight_sums > 0))
    assert isinstance(rest, PositionDetectors) and isinstance(batch, PositionDetectors) and batch.sample is not None
    checkpoint = models.get_checkpoint()
    totals = float(rest.weight_sums[0]), float(group_moments[0].sample_counts[0])
    rest.sample = models.sample and models.sample.remove_rows(batch.sample, *totals, is_partial=checkpoint is not None)
    if checkpoint is None or rest.sample is None:
        rest.checkpoint = checkpoint._replace(group_moments=group_moments) if checkpoint and totals[0] else None
    else:
        rest.checkpoint = _resize_checkpoint(checkpoint, *rest.sample.count_other_rows(*totals))
    return rest


def _resize_checkpoint(checkpoint: PositionCheckpoint, weight: float, count: float) -> PositionCheckpoint | None:
    """Return `checkpoint` with the total `weight` and sample `count`, or None if `weight` is negligible."""
    if weight < MIN_SCALED_WEIGHT:
        return None
    factor = weight / checkpoint.group_moments[0].weight_sums[0]
    parts = [replace(part.scale_weights(factor), sample_counts=np.array([count])) for part in checkpoint.group_moments]
    return checkpoint._replace(group_moments=parts)


def _drop_emptied_classes(models: PositionModels, is_emptied: Array) -> PositionModels:
    """Return `models` without the classes of `is_emptied`. If those are all, they remain as declared classes."""
    return take_classes(models, np.flatnonzero(~is_emptied)) if is_emptied.any() and not is_emptied.all() else models
