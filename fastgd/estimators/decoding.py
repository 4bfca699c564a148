"""Cross-validation and permutation tests at every position of an array."""

import math
import warnings
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold, check_cv
from sklearn.utils import check_random_state

from fastgd.arrays import Array, Data
from fastgd.backends.dispatch import to_host
from fastgd.backends.label_encoding import encode_labels
from fastgd.backends.progress import track_progress
from fastgd.backends.threads import call_with_jobs
from fastgd.estimators.band_alignment import read_position_input
from fastgd.estimators.positions import PerPosition, get_position_config, warn_if_repaired
from fastgd.estimators.state import get_caller_stacklevel
from fastgd.models.outliers.config import DetectorConfig
from fastgd.models.positions.decoding import DecodingTask
from fastgd.models.positions.duplicates import find_copy_ids
from fastgd.models.positions.metrics import METRICS
from fastgd.models.positions.permutations import PermutationScheme, Split, compute_permutation_p_values
from fastgd.models.positions.position_models import PositionModels
from fastgd.models.positions.scoring_plan import ScoringPlan
from fastgd.validation.groups import encode_groups
from fastgd.validation.positions import PositionArray, build_position_groups


@dataclass(frozen=True, eq=False)
class Decoding:
    """The result of `decode`.

    In the shapes, ``...`` stands for the position axes. With ``generalize=True`` they appear twice: first the training
    position, and then the test position.

    Attributes
    ----------
    scores : ndarray of shape (n_folds, ...), or (1, ...) if `pooled`
        The test score of each fold.
    permutation_scores : ndarray of shape (n_permutations, ...)
        The mean score over the folds for each permutation of the labels.
    p_values : ndarray of shape (...) or None
        The permutation p-value of the mean score. None without permutations.
    corrected_p_values : ndarray of shape (...) or None
        The p-values against each permutation's maximum score over all positions. None without permutations.
    chance : float
        The score of the best prediction that ignores X, on the same folds. For accuracy on stratified folds it is the
        frequency of the largest class. For balanced accuracy it is 1 / K, over the classes that were scored.
    scoring : str
        The name of the metric.
    generalized : bool
        Whether each position's model was tested at every position.
    pooled : bool
        Whether the predictions of all the folds were scored together, because test folds lacked classes.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import LinearDiscriminantAnalysis, decode
    >>> X = np.random.default_rng(0).normal(size=(60, 3, 4))
    >>> result = decode(LinearDiscriminantAnalysis(), X, np.arange(60) % 2, generalize=True)
    >>> result.scores.shape
    (5, 4, 4)
    >>> result.chance
    0.5
    """

    scores: Array
    permutation_scores: Array
    p_values: Array | None
    corrected_p_values: Array | None
    chance: float
    scoring: str
    generalized: bool
    pooled: bool = False


def decode(
    estimator: Any,
    X: Data,
    y: Data,
    cv: Any = 5,
    scoring: str = "accuracy",
    n_permutations: int = 0,
    generalize: bool = False,
    *,
    groups: Data = None,
    neighborhoods: Data = None,
    random_state: Any = None,
    verbose: bool = False,
) -> Decoding:
    """Cross-validate one classifier at each position of X, with an optional permutation test.

    Parameters
    ----------
    estimator : estimator
        A `PerPosition`, or a classifier that it supports. Only its constructor arguments are used.
    X : array-like of shape (n, d, ...)
        The rows, with the positions on the trailing axes. With `neighborhoods`, the shape is (n, n_voxels).
    y : array-like of shape (n,)
        Class labels.
    cv : int, splitter or iterable of splits, default=5
        An integer gives stratified folds that keep each group together, or without `groups` the duplicates of a row.
    scoring : {"accuracy", "balanced_accuracy", "roc_auc"}, default="accuracy"
        With more than two classes, ROC AUC is the one-versus-rest mean. If a test fold lacks a class (balanced
        accuracy) or has only one (ROC AUC), the folds are pooled, and their default priors are the class frequencies
        of all the rows. These two metrics omit, with a warning, a class that no split both trains on and tests, and a
        split whose training rows lack a class.
    n_permutations : int, default=0
        The number of label permutations. Labels are permuted within groups, and also within folds if those are large
        enough. The test is exact in both cases.
    generalize : bool, default=False
        Test each position's model at every position.
    groups : array-like of shape (n,), default=None
        The group label of each row, for the splits and the permutations.
    neighborhoods : sparse matrix of shape (n_positions, n_voxels), default=None
        Each position uses the columns of X in which its row is nonzero.
    random_state : int, RandomState or None, default=None
        The source of randomness for the permutations.
    verbose : bool, default=False
        Show a progress bar.

    Returns
    -------
    result : Decoding
        The scores, their chance level and the p-values.

    Examples
    --------
    The two classes differ only at the last of five time points.

    >>> import numpy as np
    >>> from fastgd import LinearDiscriminantAnalysis, decode
    >>> X = np.random.default_rng(0).normal(size=(100, 3, 5))
    >>> y = np.arange(100) % 2
    >>> X[y == 1, :, 4] += 3
    >>> result = decode(LinearDiscriminantAnalysis(), X, y, n_permutations=99, random_state=0)
    >>> np.flatnonzero(result.corrected_p_values <= 0.01)
    array([4])
    """
    if isinstance(estimator, PerPosition):
        neighborhoods = estimator.neighborhoods if neighborhoods is None else neighborhoods
        estimator = estimator.estimator
    config = get_position_config(estimator)
    position_array = PositionArray.from_input(read_position_input(X)[0])
    if isinstance(config, DetectorConfig):
        raise TypeError(f"decode needs a classifier as estimator. Got {estimator!r}.")
    _check_options(scoring, n_permutations, generalize, neighborhoods)

    classes, codes = encode_labels(to_host(y), len(position_array.X))
    if groups is None and isinstance(cv, Integral) and (copy_ids := find_copy_ids(position_array, codes)) is not None:
        cv, _ = _build_splits(cv, codes, copy_ids)
    splits, group_codes = _build_splits(cv, codes, to_host(groups))
    metric = METRICS[scoring]
    plan = metric.build_plan(codes, splits)
    _warn_of_omitted_splits(plan, splits, codes, classes, scoring)
    used_mask = plan.get_used_mask(len(codes))
    if plan.pooled and config.priors is None:
        # A training fold's class frequencies would be lowest for exactly the classes on which it is tested.
        class_counts = np.bincount(codes[used_mask], minlength=len(classes))
        config = replace(config, priors=class_counts / class_counts.sum())

    seed = check_random_state(random_state).randint(2**31 - 1)
    strata = np.where(used_mask, group_codes, group_codes.max() + 1 + codes)  # unused rows stay out of the folds
    permutations = PermutationScheme.from_splits(codes, strata, plan.splits, n_permutations, seed)
    shape, position_groups = build_position_groups(position_array.X.shape[1:], neighborhoods)
    task = DecodingTask(
        position_array, codes, classes, config, plan.splits, metric, permutations, bool(generalize), plan.pooled
    )
    has_warned = False

    def check_repairs(models: PositionModels) -> None:
        nonlocal has_warned
        has_warned = has_warned or warn_if_repaired(models, estimator.n_jobs)

    with track_progress(
        bool(verbose or estimator.verbose), math.prod(shape) * (n_permutations + 1), "models"
    ) as advance:
        scores, null_scores = call_with_jobs(
            estimator.n_jobs, task.compute_scores, position_groups, advance, check_repairs
        )
    output_shape = shape + shape if generalize else shape
    scores = scores.reshape(len(scores), *output_shape)
    null_scores = null_scores.reshape(len(null_scores), *output_shape)
    uncorrected, corrected = (
        compute_permutation_p_values(scores.mean(axis=0), null_scores) if n_permutations else (None, None)
    )
    return Decoding(scores, null_scores, uncorrected, corrected, plan.chance, scoring, bool(generalize), plan.pooled)


def _check_options(scoring: str, n_permutations: int, generalize: bool, neighborhoods: Data) -> None:
    if scoring not in tuple(METRICS):
        raise ValueError(f"scoring must be one of {list(METRICS)}. Got {scoring!r}.")
    if not isinstance(n_permutations, Integral) or n_permutations < 0:
        raise ValueError(f"n_permutations must be a nonnegative integer. Got {n_permutations!r}.")
    if generalize and neighborhoods is not None:
        raise ValueError("generalize=True needs the same features at every position, so neighborhoods must be None.")


def _warn_of_omitted_splits(plan: ScoringPlan, splits: list[Split], codes: Array, classes: Array, scoring: str) -> None:
    """Warn if `plan` omits any of `splits`, or any class that occurs in their test rows."""
    tested_codes = np.concatenate([codes[test] for _, test in splits])
    scored_codes = np.concatenate([codes[test] for _, test in plan.splits])
    omitted_classes = classes[np.setdiff1d(tested_codes, scored_codes)].tolist()
    if omitted_classes or len(plan.splits) < len(splits):
        omitted = f", and leaves out the classes {omitted_classes}" if omitted_classes else ""
        warnings.warn(
            f"Some training folds lack a class of y, so scoring={scoring!r} uses {len(plan.splits)} of {len(splits)} "
            f"splits{omitted}. The chance level is {plan.chance:.3g}.",
            stacklevel=get_caller_stacklevel(),
        )


def _build_splits(cv: Any, codes: Array, groups: Data) -> tuple[list[Split], Array]:
    """Return the splits that `cv` defines, and the integer code of each row's group, of shape (n,)."""
    group_codes = np.zeros(len(codes), np.intp)
    if groups is not None:
        if np.shape(groups) != codes.shape:
            raise ValueError(f"groups has shape {np.shape(groups)}, but X needs {codes.shape}: one group per row.")
        group_codes = np.unique(encode_groups(np.asarray(groups)), return_inverse=True)[1]
        if isinstance(cv, Integral):
            if group_codes.max() + 1 < int(cv):
                raise ValueError(
                    f"{group_codes.max() + 1} groups cannot fill {cv} folds. Lower cv, or to split within the groups, "
                    "pass a splitter such as StratifiedKFold."
                )
            cv = StratifiedGroupKFold(cv)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The groups parameter is ignored")  # the permutations use it
        pairs = check_cv(cv, codes, classifier=True).split(codes[:, None], codes, groups)
        row_indices = np.arange(len(codes))
        splits = [(row_indices[train], row_indices[test]) for train, test in pairs]
    if isinstance(cv, StratifiedGroupKFold):  # it can leave a fold without any group
        splits = [(train, test) for train, test in splits if len(test)]
    if not splits or not all(len(train) and len(test) for train, test in splits):
        raise ValueError("cv must yield at least one split, and each must have non-empty training and test indices.")
    return splits, group_codes
