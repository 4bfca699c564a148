"""From a table with categories and missing values to finite features for a Gaussian model.

`encoding` replaces categories with codes. `numeric_features` and `categorical_features` fit the functions of one
column, which `training` assembles into a basis. `folds` splits the rows for cross-fitting.
"""
