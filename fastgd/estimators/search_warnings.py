"""The warning of the self-tuning estimators about classes that their held-out scores cannot measure."""

import warnings

from fastgd.arrays import Array
from fastgd.estimators.state import get_caller_stacklevel
from fastgd.models.selection.unscored_classes import UnscoredClasses

_MAX_LISTED_CLASS_COUNT = 5
_SINGLE_ROW = (
    "have only one distinct row, so they cannot be held out. The held-out scores count them as misclassified, in "
    "proportion to their priors"
)
_OMITTED = "lack training rows or test rows in every split, as a class of one group does. The held-out scores omit them"


def warn_about_unscored_classes(classes: Array, unscored: UnscoredClasses) -> None:
    """Issue a UserWarning that names the `unscored` ones among `classes`, for each mask that has any."""
    for mask, explanation in ((unscored.single_row_mask, _SINGLE_ROW), (unscored.omitted_mask, _OMITTED)):
        if labels := classes[mask].tolist():
            listed = ", ".join(map(repr, labels[:_MAX_LISTED_CLASS_COUNT]))
            suffix = ", ..." if len(labels) > _MAX_LISTED_CLASS_COUNT else ""
            message = f"{len(labels)} of {len(classes)} classes ({listed}{suffix}) {explanation}."
            warnings.warn(message, stacklevel=get_caller_stacklevel())
