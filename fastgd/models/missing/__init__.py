"""Missing values: `expected_moments` fits by regularized EM, and `marginal` evaluates incomplete rows."""
