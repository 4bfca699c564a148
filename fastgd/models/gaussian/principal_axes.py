"""Eigendecompositions of the covariances that a model scores with, after shrinkage and repair."""

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.fitting.factorization.layouts import extract_class_distance
from fastgd.fitting.factorization.whitening import Factorization, whiten_vectors
from fastgd.fitting.moments.scatter import check_covariance_memory


def compute_principal_axes(factors: Factorization, class_count: int) -> tuple[list[Array], list[Array]]:
    """Return each class's covariance eigenvalues, in descending order, and (d, rank) eigenvectors from `factors`.

    Dropped directions are included, with the variance that the distances use. The null space of a pseudo-inverse is
    excluded.
    """
    d = len(factors.scales)
    covariance_count = len(factors.ranks)
    check_covariance_memory(covariance_count, d)

    def decompose_covariance(index: int) -> tuple[Array, Array]:
        whiteners = [
            whiten_vectors(term, np.eye(d))
            for term in (extract_class_distance(factors.score_function, index), *factors.complement_terms)
        ]
        vectors, singular_values, _ = np.linalg.svd(np.hstack(whiteners), full_matrices=False)
        rank = d if factors.complement_terms else factors.dimensions[index]
        return singular_values[:rank][::-1] ** -2.0, vectors[:, :rank][:, ::-1]

    spectra = linear_algebra.map_matrices(decompose_covariance, range(covariance_count), d) * (
        class_count // covariance_count
    )
    return [values for values, _ in spectra], [vectors for _, vectors in spectra]
