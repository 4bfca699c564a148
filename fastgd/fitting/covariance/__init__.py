"""Covariance estimation from class moments.

`estimator` defines the interface, which `regularized` (pooling and shrinkage), `ledoit_wolf`, `spiked` (MQDF) and
`external` (user-supplied) implement. `matrices` is their result type, and `parameters` adds the sample sizes.
"""
