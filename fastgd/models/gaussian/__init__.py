"""Gaussian classifiers.

`estimation` and `known_parameters` build a `model`, and `pairwise` builds Fisher's one-vs-one classifier. `robust`
selects inliers. `linear_updates` and `class_updates` derive a model from an earlier one after a small change.
The other modules each derive one output from a model.
"""
