"""Class statistics.

`scatter` has the representations of scatter matrices, `accumulation` computes and merges the moments of encoded
classes, `subtraction` removes rows from them, and `rounding` estimates the error that this leaves. `class_statistics`
adds labels and feature names, and `nodata` checks rows that have no moments.
"""
