"""The mixture classifier: a Gaussian model of the components, whose deviances are reduced by class."""

from dataclasses import dataclass, field

import numpy as np

from fastgd.arrays import Array
from fastgd.models.gaussian.model import GaussianModel
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ComponentSegments, ScoreQuery


@dataclass(eq=False)
class MixtureModel(GaussianModel):
    """A Gaussian mixture for each class. `factors` has one entry for each component, sorted by class."""

    class_starts: Array = field(kw_only=True)  # (K + 1,): each class's first component, and then the component count
    component_weights: Array = field(kw_only=True)  # the mixing weight of each component within its class

    @property
    def is_shared(self) -> bool:
        """False, since no component has the pooled covariance of the classes."""
        return False

    @property
    def component_priors(self) -> Array:
        """The prior probability of each component."""
        return self.component_weights * self.priors.repeat(np.diff(self.class_starts))

    @property
    def component_segments(self) -> ComponentSegments:
        """The component index range of each class, from `class_starts`."""
        return ComponentSegments(self.class_starts)

    def build_subspace_query(self, output_kind: OutputKind) -> ScoreQuery:
        """Return the subspace distance query for `output_kind`. A class's distance is its components' minimum."""
        segments = (
            ComponentSegments(self.class_starts, use_logsumexp=False) if output_kind == OutputKind.DEVIANCES else None
        )
        return ScoreQuery(self.distance_function, np.zeros(len(self.component_weights)), output_kind, segments=segments)
