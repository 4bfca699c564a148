"""Fitted models, which turn factorized covariances into the queries that backends evaluate.

`config` holds the hyperparameters, and `classifier` the base class. Each subpackage is one family of models.
"""
