"""Held-out validation and model selection.

`splits` decides which rows are held out together, for every estimator. `leave_one_out` (closed form) and
`cross_validation` (refits) give held-out distances, which `validation_scores` calibrates and scores. The
closed form runs in `coordinates`, or on the `pooled_axes` that all candidates of `grid_search` share.
"""
