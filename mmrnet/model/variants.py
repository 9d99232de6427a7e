"""A decision for each situation that a model meets: how the tumour is given, and which views exist.

A model that reads the whole image and always has all its views has one decision and no variants.
"""

from collections.abc import Collection, Sequence
from itertools import chain, product

from pydantic import BaseModel

from mmrnet.model.cases import MARKS, Mark
from mmrnet.model.decision import Decision


class Variant(BaseModel, frozen=True, extra="forbid"):
    """The decision that was fitted on held-out `patients` who had this mark and these views.

    `quantiles` sum up their probabilities in steps of 5%, to show drift.
    """

    mark: Mark | None
    views: tuple[str, ...]
    patients: int
    decision: Decision
    quantiles: tuple[float, ...] = ()


def view_sets(views: Sequence[str], optional: Sequence[Collection[str]]) -> list[tuple[str, ...]]:
    """Return the views that are left as each group of optional ones is there or not, all first.

    Examples
    --------
    >>> view_sets(["axial", "clinical"], [["clinical"]])
    [('axial', 'clinical'), ('axial',)]
    """
    absences = (set(chain(*groups)) for groups in product(*(((), one) for one in optional)))
    return [tuple(view for view in views if view not in absent) for absent in absences]


def choose_variant(
    variants: Sequence[Variant], mark: Mark | None, views: Collection[str]
) -> Variant | None:
    """Return the variant that uses the most of these views, for this mark or a less exact one."""
    marks = MARKS[MARKS.index(mark) :] if mark else (None,)
    usable = [one for one in variants if one.mark in marks and {*one.views} <= {*views}]
    return max(usable, key=lambda one: (len(one.views), -marks.index(one.mark)), default=None)
