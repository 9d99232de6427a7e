"""What a ledger keeps of each model, so that its results can be judged once the model has gone."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel

from mmrnet.tables import Classes

if TYPE_CHECKING:
    from mmrnet.inference.predictor import Predictor


class Baseline(BaseModel, frozen=True):
    """A model's classes and its development cohort, as its `Manifest` gives them.

    `held_out` is the number of patients behind `held_out_quantiles`. `fingerprints` and `uids` are
    hashes of the images and the study UIDs that the model was made from. `by_views` has the
    quantiles and the number for each variant that needs no mark, by `views_key`.
    """

    classes: Classes
    acquisition: dict[str, dict[str, int]] = {}
    held_out_quantiles: tuple[float, ...] = ()
    held_out: int = 0
    fingerprints: frozenset[str] = frozenset()
    uids: frozenset[str] = frozenset()
    by_views: dict[str, tuple[tuple[float, ...], int]] = {}

    @classmethod
    def of(cls, model: "Predictor") -> Self:
        manifest, split = model.manifest, model.recipe.split
        share = 1 if split.folds > 1 else split.held_out_fraction
        return cls(
            **manifest.model_dump(include=set(cls.model_fields)),
            held_out=round(share * manifest.patients),
            uids=frozenset(uid for one in manifest.signatures for uid in one.uids),
            by_views={
                views_key(one.views): (one.quantiles, one.patients)
                for one in manifest.variants
                if one.mark in (None, "locator")
            },
        )


def views_key(views: Iterable[str]) -> str:
    """Name a set of views."""
    return " ".join(sorted(views))
