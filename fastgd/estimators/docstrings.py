"""The numpydoc entries that several estimators share, and the decorator that inserts them into docstrings."""

from string import Template

_PARAMETERS = {
    "solver": """\
solver : {"svd", "eigen", "lsqr"}, default="svd"
    Accepted for compatibility with scikit-learn. Every value selects the same algorithm.""",
    "shrinkage": """\
shrinkage : float in [0, 1] or "auto", default=None
    Shrink the covariance S toward ``trace(S) / d`` times the identity. "auto" uses the Ledoit-Wolf intensity.""",
    "reg_param": """\
reg_param : float in [0, 1], default=0
    Replace the covariance S by ``(1 - reg_param) * S + reg_param * I``, after any shrinkage.""",
    "tol": """\
tol : float, default=None
    The threshold on standardized singular values that determines the rank. None uses the rounding error of X.""",
    "covariance_estimator": """\
covariance_estimator : estimator, default=None
    A clone is fitted to each class, and its `covariance_` and `location_` are used. It excludes `shrinkage`.""",
    "priors": """\
priors : array-like of shape (K,), dict or "uniform", default=None
    Class prior probabilities, in the order of `classes_`. A dict or a Series is matched by label. Zero is allowed.
    None uses the class frequencies.""",
    "ddof": """\
ddof : float, default=0
    A class covariance divides by ``n_k - ddof``, and the pooled one by ``n - K * ddof``. scikit-learn uses 0 and
    R uses 1.""",
    "singular": """\
singular : {"floor", "pinv", "raise"}, default="floor"
    "floor" repairs (regularizes) a covariance that is singular or estimated from too few rows. "pinv" uses the
    pseudo-inverse of a singular covariance, and "raise" raises an error. Neither alters a full-rank covariance.""",
    "cost": """\
cost : array-like of shape (K, K) or dict of dicts, default=None
    ``cost[i][j]`` is the cost of predicting class j for a row of class i. `predict` then minimizes the expected
    cost. A dict or a data frame is matched by label.""",
    "robust": """\
robust : bool, default=False
    Fit each class to the inliers of the reweighted minimum covariance determinant estimator. See `support_`.""",
    "missing": """\
missing : {"raise", "marginalize"}, default="raise"
    "marginalize" scores a row that contains NaN from its observed features, and fits to such rows by EM.""",
    "nodata": """\
nodata : "auto" or None, default="auto"
    "auto" raises ValueError if the training rows contain a no-data value such as -9999. None disables the check.""",
    "n_jobs": """\
n_jobs : int or None, default=-1
    The number of threads. -1 uses all cores, limited by ``OMP_NUM_THREADS`` and ``NUMBA_NUM_THREADS``. Results do
    not depend on it.""",
    "verbose": """\
verbose : bool, default=False
    Show progress bars. This needs the ``progress`` extra.""",
    "tuning_fit_parameters": """\
X : array-like of shape (n, d) or (..., d)
    Training rows, in memory. The few rows that contain a gross outlier, if any, get zero weight.
y : array-like of shape (n,) or (...)
    Class labels.
sample_weight : array-like with the shape of y, default=None
    Frequency weights, used in fitting and in scoring. Duplicating a row is equivalent to increasing its weight.
groups : array-like with the shape of y, default=None
    Rows with the same group label are held out together. Pass it for dependent rows, such as those of one speaker,
    or the augmented versions of one image.""",
    "detector_fit_parameters": """\
X : array-like of shape (..., d)
    Training rows. Masked rows are skipped.
y : None
    Ignored.
sample_weight : array-like of shape (...), default=None
    Frequency weights.
groups : array-like of shape (...), default=None
    Rows of one group are held out together, so the threshold holds for rows of a new group.""",
}
_FEATURE_ATTRIBUTES = """\
n_features_in_ : int
    The number of features, d.
feature_names_in_ : ndarray of shape (d,)
    The feature names. Defined only if the columns or bands of X have string labels."""
_CLASSIFIER_ATTRIBUTES = f"""\
classes_ : ndarray of shape (K,)
    The sorted class labels.
statistics_ : ClassStatistics
    The sufficient statistics of the training rows.
{_FEATURE_ATTRIBUTES}"""
_ATTRIBUTES = {
    "feature_attributes": _FEATURE_ATTRIBUTES,
    "classifier_attributes": _CLASSIFIER_ATTRIBUTES,
    "gaussian_attributes": f"""\
means_ : ndarray of shape (K, d)
    The class means.
priors_ : ndarray of shape (K,)
    The class prior probabilities.
ranks_ : ndarray of shape (K,)
    The rank of each covariance before any repair. A class whose rank is below `n_directions_` was singular.
repaired_ : ndarray of bool of shape (K,)
    Whether each covariance was regularized because it was singular or estimated from too few rows.
n_directions_ : int
    The number of features that are neither constant nor redundant.
{_CLASSIFIER_ATTRIBUTES}""",
    "support_": """\
support_ : ndarray of bool of shape (n,)
    The inlier mask of the training rows. Defined only if ``robust=True``.""",
}


def insert_shared_docs[Documented](documented: Documented) -> Documented:
    """Replace each `$name` in the docstring of the class or function `documented` with the shared entry `name`."""
    if documented.__doc__ is not None:  # `python -OO` removes docstrings
        documented.__doc__ = Template(documented.__doc__).substitute(_PARAMETERS, **_ATTRIBUTES)
    return documented
