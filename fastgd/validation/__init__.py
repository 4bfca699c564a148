"""Validation of users' data and parameters, and chunked access to it. scikit-learn is imported lazily."""
