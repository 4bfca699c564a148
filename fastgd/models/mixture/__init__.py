"""Gaussian mixtures by EM.

- The engine: `parameters` with the M step, the fused E step in `training_rows`, `initialization` by k-means, and the
  iteration in `expectation_maximization`.
- A mixture for each class: `class_mixtures` runs that E step and k-means with the M step of `components`, `search`
  selects the hyperparameters, and `fitting` builds the `model`.
- Covariances that are not dense, and the posteriors of any classifier for `unlabeled` rows, use sparse
  `responsibilities` from the scoring kernels.
"""
