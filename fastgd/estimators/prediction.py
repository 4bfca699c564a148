"""Evaluation of a fitted estimator's queries on each supported input type."""

from collections.abc import Callable

from fastgd.arrays import Data
from fastgd.backends import dispatch
from fastgd.backends.cpu import missing_values, scheduler
from fastgd.estimators.columns import align_raster, read_table
from fastgd.estimators.estimator import Estimator
from fastgd.scoring.missing_values import MissingValueQuery
from fastgd.scoring.queries import Query
from fastgd.validation import rasters
from fastgd.validation.feature_names import name_error_columns
from fastgd.validation.frames import convert_small_frame
from fastgd.validation.rows import is_kernel_ready


def evaluate_query[Model](
    estimator: Estimator,
    get_query: Callable[[Model], Query],
    model: Model,
    X: Data,
    output_dimension: str = "class",
    preprocess: Callable[[Data], Data] | None = None,
) -> Data:
    """Return the output of `get_query(model)` for each row of `X`, in the container type of `X`.

    `output_dimension` names the extra dimension of a raster's output, if the query gives several values per pixel.
    `preprocess` is applied to the validated table.
    """
    names = estimator.__dict__.get("feature_names_in_")
    n_jobs = estimator.n_jobs
    if preprocess is None:
        matrix = None
        if _is_kernel_ready(estimator, X, names is not None):
            matrix = X
        elif names is not None and estimator._bands.packing is None:
            matrix = convert_small_frame(X, names)
        if matrix is not None:
            query = get_query(model)
            backend = missing_values if type(query) is MissingValueQuery else scheduler
            if names is None:
                return backend.run_array_query(query, matrix, n_jobs, estimator._shows_progress)
            with name_error_columns(names):
                return backend.run_array_query(query, matrix, n_jobs, estimator._shows_progress)

    raster = align_raster(estimator, X) if rasters.is_raster(X) else None
    table = read_table(estimator, X) if raster is None else raster.read_pixels(estimator._allows_nan)
    if preprocess is not None:
        table = preprocess(table)
    outputs = dispatch.run_query(get_query, model, table, n_jobs, estimator._shows_progress)
    if raster is None:
        return outputs
    coordinates = getattr(estimator, "classes_", None) if output_dimension == "class" else None
    return raster.wrap_outputs(outputs, output_dimension, coordinates)


def _is_kernel_ready(estimator: Estimator, X: Data, has_feature_names: bool) -> bool:
    """Return whether `X` is a matrix that kernels accept without conversion or a check of its feature names."""
    if not (is_kernel_ready(X) and X.shape[1] == estimator.n_features_in_):
        return False
    bands = estimator._bands
    if bands.is_raster:
        has_frame_names = bands.labels is None and has_feature_names
        return not has_frame_names and bands.packing is None
    return not has_feature_names
