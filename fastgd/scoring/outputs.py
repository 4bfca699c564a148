"""The reductions that turn a row's deviances into its output."""

from enum import IntEnum


class OutputKind(IntEnum):
    """The output for a row's K deviances. A deviance is -2 times a log score, so the predicted class has the lowest.

    All outputs except `LABEL` and `LOG_SUM` multiply the deviances by the query's `factor`.
    """

    LABEL = 0
    PROBABILITIES = 1
    LOG_PROBABILITIES = 2
    LOG_SUM = 3  # log sum exp(-deviance / 2)
    DEVIANCES = 4
    LOWEST = 5
    DIFFERENCE = 6  # the second deviance minus the first
