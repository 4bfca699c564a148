"""Test statistics and p-values of the classical tests.

Throughout, p is the number of non-redundant features, q = K - 1 the hypothesis degrees of freedom, and
`error_dof` = n - K the error degrees of freedom.
"""

import numpy as np
from scipy.special import chdtrc, fdtrc

from fastgd.arrays import Array
from fastgd.reports.table import Columns, build_columns


def compute_f_test(ratios: Array, df1: Array | float, df2: Array | float) -> Columns:
    """Return the F statistics and p-values for `ratios` of the hypothesis to the error sum of squares."""
    statistic = ratios * df2 / df1
    return build_columns(F=statistic, df1=df1, df2=df2, p_value=fdtrc(df1, df2, statistic))


def compute_manova_tests(eigenvalues: Array, p: int, q: int, error_dof: int) -> Columns:
    """Return Wilks', Pillai's, Hotelling-Lawley's and Roy's MANOVA tests for the discriminant `eigenvalues`.

    The F approximations are those of R's `summary.manova` (Rao's for Wilks' lambda).
    """
    s = min(p, q)
    r = max(p, q)
    log_wilks = -np.log1p(eigenvalues).sum()
    pillai = (eigenvalues / (1 + eigenvalues)).sum()
    trace = eigenvalues.sum()
    largest_root = eigenvalues.max()
    rao_exponent = np.sqrt((p * p * q * q - 4) / (p * p + q * q - 5)) if p * p + q * q > 5 else 1.0
    rao_dof = rao_exponent * (error_dof - (p - q + 1) / 2) - p * q / 2 + 1
    tests = {
        "Wilks' lambda": (np.exp(log_wilks), np.expm1(-log_wilks / rao_exponent), p * q, rao_dof),
        "Pillai's trace": (pillai, pillai / (1 / (1 + eigenvalues[:s])).sum(), p * q, s * (error_dof - p + s)),
        "Hotelling-Lawley trace": (trace, trace / s, p * q, s * (error_dof - p - 1) + 2),
        "Roy's largest root": (largest_root, largest_root, r, error_dof - r + q),
    }
    values, ratios, df1, df2 = map(np.array, zip(*tests.values(), strict=True))
    return build_columns(test=list(tests), value=values) | compute_f_test(ratios, df1, np.where(df2 > 0, df2, np.nan))


def compute_bartlett_tests(eigenvalues: Array, p: int, q: int, error_dof: int) -> Columns:
    """Return, for each of `eigenvalues`, Bartlett's test that it and all later ones are zero in the population."""
    log_wilks = -np.log1p(eigenvalues)[::-1].cumsum()[::-1]
    indices = np.arange(len(eigenvalues))
    chi_square = -(error_dof - (p - q + 1) / 2) * log_wilks
    df = (p - indices) * (q - indices)
    return build_columns(wilks_lambda=np.exp(log_wilks), chi_square=chi_square, df=df, p_value=chdtrc(df, chi_square))


def compute_box_test(log_determinants: Array, pooled_log_determinant: float, class_dofs: Array, p: int) -> Columns:
    """Return Box's M test of equal covariances, with its chi-square and F approximations.

    `log_determinants` and `class_dofs` (n_k - 1) have shape (K,).
    """
    q = len(class_dofs) - 1
    m = max(float(class_dofs @ (pooled_log_determinant - log_determinants)), 0.0)
    c1 = ((1 / class_dofs).sum() - 1 / class_dofs.sum()) * (2 * p * p + 3 * p - 1) / (6 * (p + 1) * q)
    c2 = ((class_dofs**-2.0).sum() - class_dofs.sum() ** -2.0) * (p - 1) * (p + 2) / (6 * q)
    chi_square = (1 - c1) * m
    df1 = q * p * (p + 1) // 2
    df2 = (df1 + 2) / max(abs(c2 - c1**2), 1e-12)
    if c2 > c1**2:
        ratio = m * (1 - c1 - df1 / df2) / df2
    else:
        upper_bound = df2 / (1 - c1 + 2 / df2)
        ratio = m / (upper_bound - m) if m < upper_bound else np.inf
    f_test = compute_f_test(np.array(ratio), df1, df2)
    columns = build_columns(test="Box's M", M=m, chi_square=chi_square, df=df1, p_value=chdtrc(df1, chi_square))
    return columns | {"F": f_test["F"], "df2": f_test["df2"], "F_p_value": f_test["p_value"]}
