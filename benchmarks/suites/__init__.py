"""The asv suites. They use fastgd's public names only, so that they run against any commit.

asv stores results by module, class, method and parameter names and values, so renaming any of them loses its history.
"""
