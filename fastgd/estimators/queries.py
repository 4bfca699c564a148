"""Functions that select a query of a model. Dask pickles them by name, and calls them on each worker."""

import numpy as np

from fastgd.caching import weak_memoize
from fastgd.models.classifier import Classifier
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.novelty import RelativeDistance, build_p_value_query
from fastgd.models.gaussian.pairwise import PairwiseModel
from fastgd.models.missing.marginal import MarginalModel, RelativeMarginal
from fastgd.models.missing.scaled_distances import ScaledDistance
from fastgd.models.outliers.model import DetectorModel
from fastgd.scoring.queries import Query, ScoreQuery


def get_labels(model: Classifier | MarginalModel | DetectorModel) -> Query:
    return model.labels


@weak_memoize
def get_label_indices(model: Classifier) -> Query:
    """Return the query for each row's index in `model.labels.labels`. `model.labels` must be a `ScoreQuery`."""
    query = model.labels
    assert isinstance(query, ScoreQuery) and query.labels is not None
    return query.replace_fields(labels=np.arange(len(query.labels)))


def get_decision(model: Classifier | MarginalModel | DetectorModel) -> Query:
    return model.decision


def get_top_labels(model: Classifier | MarginalModel, k: int) -> Query:
    return model.get_top_labels_query(k)


def get_top_log_probabilities(model: GaussianModel | MarginalModel, k: int) -> Query:
    return model.get_top_log_probabilities_query(k)


def get_probabilities(model: GaussianModel | MarginalModel) -> Query:
    return model.probabilities


def get_log_probabilities(model: GaussianModel | MarginalModel) -> Query:
    return model.log_probabilities


def get_distances(model: GaussianModel | MarginalModel | DetectorModel) -> Query:
    return model.distances


def get_penalized_distances(model: DetectorModel) -> Query:
    return model.penalized_distances


def get_nearest_distance(model: GaussianModel | MarginalModel) -> Query:
    return model.nearest


def get_log_density(model: GaussianModel | MarginalModel) -> Query:
    return model.log_density


def get_scores(model: RelativeDistance | RelativeMarginal | DetectorModel) -> Query:
    return model.scores


def get_p_values(model: GaussianModel | MarginalModel) -> Query:
    return model.p_values if isinstance(model, MarginalModel) else build_p_value_query(model)


def get_projection(model: GaussianModel | MarginalModel, component_count: int) -> Query:
    if isinstance(model, MarginalModel):
        return model.get_transform_query(component_count)
    return model.projection.get_transform_query(component_count)


def get_margins(model: PairwiseModel) -> Query:
    return model.margins


def get_training_labels(model: DetectorModel) -> Query:
    return model.training_labels


def get_coordinates(model: DetectorModel) -> Query:
    return model.coordinates


def get_scaled_distance(model: ScaledDistance, allows_nan: bool) -> Query:
    return model.incomplete_query if allows_nan else model.complete_query


# These need only the class scores, without distances or densities.
POSTERIOR_QUERIES = frozenset(
    [get_labels, get_decision, get_top_labels, get_top_log_probabilities, get_probabilities, get_log_probabilities]
)
