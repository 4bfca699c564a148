"""Score functions, the queries that backends evaluate on them, and their reference evaluator.

`student` and `regularization` hold the formulas that NumPy code calls and kernels compile.
"""
