"""The outputs that can be requested from the model at every position."""

from dataclasses import dataclass
from typing import Literal

from fastgd.models.classifier import BayesClassifier
from fastgd.scoring.queries import Query


@dataclass(frozen=True)
class OutputSpec:
    """An output, identified by the name of the corresponding query of an unbatched model."""

    name: Literal[
        "labels", "top_labels", "decision", "probabilities", "log_probabilities", "distances", "scores", "p_values"
    ]
    count: int = 1  # the number of top labels

    def get_query(self, classifier: BayesClassifier) -> Query:
        """Return the query of `classifier` that computes this output."""
        match self.name:
            case "labels":
                return classifier.labels
            case "top_labels":
                return classifier.get_top_labels_query(self.count)
            case "decision":
                return classifier.decision
            case "probabilities":
                return classifier.probabilities
        assert self.name == "log_probabilities"
        return classifier.log_probabilities


LABELS = OutputSpec("labels")
DECISION = OutputSpec("decision")
PROBABILITIES = OutputSpec("probabilities")
LOG_PROBABILITIES = OutputSpec("log_probabilities")
DISTANCES = OutputSpec("distances")
SCORES = OutputSpec("scores")
P_VALUES = OutputSpec("p_values")
