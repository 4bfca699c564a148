"""Estimation of Gaussian parameters: rows to `moments`, moments to a `covariance`, and its `factorization`."""
