"""Covariance factorization, as docs/numerics.md specifies.

`pipeline` runs `standardization`, `subspace` selection (with `rank` and `constraints`), `repair` and `inversion`.
`whitening` defines the result, and `layouts` its storage. `constants` has every tolerance.
"""
