"""`report`: the tables of a discriminant analysis, as formatted text and as data."""

from collections.abc import Iterable, Iterator

import numpy as np
from sklearn.base import clone

from fastgd.arrays import Data
from fastgd.backends.blas import limit_blas_threads
from fastgd.backends.dispatch import to_host, to_table
from fastgd.backends.threads import call_with_jobs
from fastgd.estimators.classifier import Discriminant
from fastgd.estimators.pixels import read_labeled_pixels
from fastgd.estimators.state import FittedState
from fastgd.fitting.moments.class_statistics import ClassStatistics
from fastgd.models.gaussian.estimation import check_sample_counts
from fastgd.models.gaussian.model import GaussianModel
from fastgd.reports.confusion import GroundTruth, build_leave_one_out_table, build_prediction_table
from fastgd.reports.discriminant_functions import build_canonical_tables, build_classification_table
from fastgd.reports.formatting import format_html, format_text
from fastgd.reports.notes import describe_ddof, describe_features, describe_model
from fastgd.reports.sample_summary import SampleSummary, build_box_test, build_group_tables, build_mean_tests
from fastgd.reports.table import Columns, ReportItem, Table


class Report:
    """The result of `report`. It prints as aligned text, and is displayed as HTML in a notebook.

    Parameters
    ----------
    heading : str
        The first line of the formatted report.
    items : iterable of Table or str
        The tables and the notes, in order.

    Attributes
    ----------
    tables : dict of str to dict of str to ndarray
        The columns of each table, by table name. `pandas.DataFrame` accepts each value.
    notes : list of str
        The features that the fit dropped, the covariances that it repaired, and why any table is omitted.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import LinearDiscriminantAnalysis, report
    >>> result = report(LinearDiscriminantAnalysis(ddof=1), *load_iris(return_X_y=True))
    >>> result.tables["groups"]["size"]
    array([50, 50, 50])
    >>> result.notes
    []
    """

    def __init__(self, heading: str, items: Iterable[ReportItem]) -> None:
        items = list(items)
        self._heading = heading
        self._tables = [item for item in items if isinstance(item, Table)]
        self.tables: dict[str, Columns] = {table.name: table.columns for table in self._tables}
        self.notes = [item for item in items if isinstance(item, str)]

    def __repr__(self) -> str:
        return format_text(self._heading, self._tables, self.notes)

    def to_html(self) -> str:
        """Format the report as HTML.

        Returns
        -------
        html : str
            An HTML fragment in which all feature names and class labels are escaped.
        """
        return format_html(self._heading, self._tables, self.notes)

    _repr_html_ = to_html


def report(
    estimator: Discriminant, X: Data, y: Data, sample_weight: Data = None, *, max_refits: int | None = 500
) -> Report:
    """Compute the tables of a discriminant analysis: groups, tests, functions, coefficients and confusion tables.

    A test whose null distribution does not hold is omitted, and a note gives the reason.

    Parameters
    ----------
    estimator : estimator
        A fastgd classifier. If it is not fitted, a clone is fitted to `X` and `y`.
    X : array-like of shape (n_samples, n_features)
        The training data. For other data, only the confusion table describes `X`, and the other tables describe the
        training set. Of an xarray raster, the pixels that have data and a label are used.
    y : array-like of shape (n_samples,)
        The class labels.
    sample_weight : array-like of shape (n_samples,), default=None
        The sample weights. The tests need integer weights.
    max_refits : int or None, default=500
        The leave-one-out table is omitted if it needs more refits than this; see `leave_one_out`.

    Returns
    -------
    report : Report
        An object that prints as aligned text. Its `tables` maps each table name to a dict of columns, which
        `pandas.DataFrame` accepts. Its `notes` is a list of str, and its `to_html()` returns an HTML fragment.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import LinearDiscriminantAnalysis, report
    >>> X, y = load_iris(return_X_y=True)
    >>> tables = report(LinearDiscriminantAnalysis(ddof=1).fit(X, y), X, y).tables
    >>> tables["functions"]["canonical_correlation"].round(3)
    array([0.985, 0.471])
    >>> tables["confusion_leave_one_out"]["recall"]
    array([1.  , 0.96, 0.98])
    """
    if not isinstance(estimator, Discriminant):
        raise TypeError(
            f"estimator must be a discriminant classifier of fastgd, not {type(estimator).__name__}. "
            "For a Pipeline, pass its last step, and X as transformed by the earlier steps."
        )
    if not estimator.__sklearn_is_fitted__():
        estimator = clone(estimator).fit(X, y, sample_weight)
    X, y, sample_weight = read_labeled_pixels(estimator, X, y, sample_weight)
    to_table(X)  # raises for an image or masked rows, which `predict` would accept
    state = estimator._fitted_state
    predicted_labels = np.asarray(to_host(estimator.predict(X)))
    state.check_has_statistics("report")
    truth = GroundTruth.from_labels(estimator.classes_, y, sample_weight, len(predicted_labels))
    statistics, is_training = _select_statistics(state, X, y, sample_weight)
    sample = SampleSummary.from_statistics(statistics, state.config)
    items: list[ReportItem] = call_with_jobs(
        estimator.n_jobs, limit_blas_threads(list), _build_analysis_items(state, sample)
    )
    items.append(build_prediction_table(predicted_labels, truth, is_training))
    if is_training:
        items.extend(build_leave_one_out_table(estimator, X, truth, max_refits))
    elif state.statistics is not None and state.statistics.diagonal:
        items.append("The model stores only variances, so the tests describe X and y, which are not its training data.")
    elif state.statistics is None:
        items.append(
            "The model was built by from_parameters, so the tests describe X and y, and leave-one-out does not apply."
        )
    else:
        items.append(
            "X, y and sample_weight are not the model's training data, so the leave-one-out table is omitted. "
            "All tables except the confusion table describe the training set."
        )
    heading = (
        f"{type(estimator).__name__}: {sample.moments.sample_counts.sum():.0f} samples, "
        f"{len(sample.feature_labels)} features, {len(sample.classes)} classes"
    )
    return Report(heading, items)


def _build_analysis_items(state: FittedState, sample: SampleSummary) -> Iterator[ReportItem]:
    """Yield the notes on `state.model`, and every table that needs only the class statistics in `sample`."""
    model = state.model
    priors = None
    linear_model = None
    if isinstance(model, GaussianModel):
        priors = model.priors[np.isin(model.classes, sample.classes)]
        if model.is_shared and state.statistics is not None:
            linear_model = model
    is_unregularized = state.config.method.is_unregularized and not (
        linear_model and linear_model.factors.repaired.any()
    )
    yield from describe_features(sample)
    yield from describe_model(model, sample)
    yield from build_group_tables(sample, priors)
    yield from build_mean_tests(sample)
    yield from build_canonical_tables(sample, linear_model, is_unregularized)
    if linear_model:
        yield build_classification_table(sample, linear_model)
        yield from describe_ddof(sample)
    if sample.has_frequency_weights:
        yield build_box_test(sample)


def _select_statistics(state: FittedState, X: Data, y: Data, sample_weight: Data) -> tuple[ClassStatistics, bool]:
    """Return the statistics to describe, and whether `X`, `y` and `sample_weight` are the training data.

    The statistics of the training data are recomputed, because the model may store only the pooled scatter.
    """
    stored = state.statistics
    given = ClassStatistics(X, y, sample_weight, n_jobs=state.n_jobs)
    if stored is None:
        check_sample_counts(given._moments)
        return given, False
    stored_moments = stored._moments.drop_empty_classes()
    given_moments = given._moments
    tolerances = stored_moments.magnitudes * (
        1e-12 + np.maximum(stored_moments.input_epsilon, given_moments.input_epsilon)
    )
    is_training = (
        np.array_equal(stored._classes[stored.counts > 0], given._classes)
        and np.allclose(stored_moments.weight_sums, given_moments.weight_sums, rtol=1e-9, atol=0)
        and (np.abs(stored_moments.means - given_moments.means) <= tolerances).all()
    )
    if stored.diagonal and not is_training:
        check_sample_counts(given_moments)
    return (given, bool(is_training)) if is_training or stored.diagonal else (stored, False)
