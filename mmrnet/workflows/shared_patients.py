"""Whether the cohorts of two runs have patients in common. An id alone does not show it."""

from enum import StrEnum
from typing import Literal, NamedTuple

import pandas as pd

from mmrnet.errors import RunError
from mmrnet.stats.summary import IMAGE_HASHES
from mmrnet.tables.cohorts.identifiers import id_key
from mmrnet.workflows.stored_cohorts import StoredCohort

Patients = Literal["same", "different"]

# Of the labels of rows with one id. Below it, the ids cannot be those of the same patients.
MIN_AGREEMENT = 0.85


class Grounds(StrEnum):
    """What shows that two cohorts share patients, or that they do not."""

    SAME_IMAGES = "same-images"
    SAME_SITE_AND_ID = "same-site-and-id"
    STATED_SAME = "stated-same"
    OTHER_IMAGES = "other-images"
    OTHER_SITES = "other-sites"
    OTHER_IDS = "other-ids"
    OTHER_LABELS = "other-labels"
    STATED_DIFFERENT = "stated-different"


class Overlap(NamedTuple):
    """`pairs` has the numbers of the `first` and the `second` row of each shared patient."""

    is_shared: bool
    grounds: Grounds
    pairs: pd.DataFrame | None = None


def overlap(first: StoredCohort, second: StoredCohort, stated: Patients | None) -> Overlap:
    """Decide from the files. What the user has `stated` counts where they leave it open.

    Raises
    ------
    RunError
        If neither decides.
    """
    if first.rows is not None and second.rows is not None:
        found = _by_rows(first.rows, second.rows, stated, are_hashed=_are_hashed(first, second))
        doubt = "have the same ids, and nothing shows whether those are the same patients"
    else:
        found = _by_metrics(first, second, stated)
        doubt = "do not record enough to show whether they have patients in common"
    if found:
        return found
    if stated == "different":
        return Overlap(False, Grounds.STATED_DIFFERENT)
    raise RunError(
        f"{first.name} and {second.name} {doubt}. Add '--patients different' to pool them, if no "
        "patient is in both, or '--patients same' to compare them."
    )


def _are_hashed(first: StoredCohort, second: StoredCohort) -> bool:
    """Tell whether the same images would have the same hashes in both."""
    settings = {one.metrics.get("preprocessing") for one in (first, second)}
    return len(settings) == 1 and all([*settings, first.image_hashes, second.image_hashes])


def _by_metrics(
    first: StoredCohort, second: StoredCohort, stated: Patients | None
) -> Overlap | None:
    is_one_run = first.run == second.run
    is_copy = first.metrics == second.metrics and not is_one_run and first.cohort == second.cohort
    if is_copy or first.image_hashes & second.image_hashes:
        return Overlap(True, Grounds.SAME_IMAGES)
    # Two scans of each patient, or their scans and their slides, give classes of the same sizes.
    if is_one_run or first.class_sizes != second.class_sizes:
        if first.sites and second.sites and not first.sites & second.sites:
            return Overlap(False, Grounds.OTHER_SITES)
        if _are_hashed(first, second) and (is_one_run or stated != "same"):
            return Overlap(False, Grounds.OTHER_IMAGES)
    return Overlap(True, Grounds.STATED_SAME) if stated == "same" and not is_one_run else None


def _by_rows(
    first: pd.DataFrame, second: pd.DataFrame, stated: Patients | None, *, are_hashed: bool
) -> Overlap | None:
    def matched(keys: pd.Series, others: pd.Series) -> pd.DataFrame:
        sides = (
            own[own.notna() & (own != "")].rename("key").rename_axis(name).reset_index()
            for name, own in {"first": keys, "second": others}.items()
        )
        return pd.merge(*sides, on="key")[["first", "second"]].drop_duplicates()

    def cells(pairs: pd.DataFrame, name: str) -> list[pd.Series]:
        tables = {"first": first, "second": second}
        return [pairs[side].map(table[name]) for side, table in tables.items()]

    def labels_agree(pairs: pd.DataFrame) -> bool:
        labels, others = cells(pairs, "label")
        return not pairs.empty and (labels == others).mean() >= MIN_AGREEMENT

    images = matched(*(one[IMAGE_HASHES].str.split().explode() for one in (first, second)))
    # Two hospitals may well keep different files under one path, and then the labels differ.
    paths = images if are_hashed else matched(first["path"], second["path"])
    if images.empty and labels_agree(paths):
        images = paths
    ids = matched(*(one["patient_id"].map(id_key) for one in (first, second)))
    site, other_site = cells(ids, "site")
    namesakes = ids[(site == other_site) | (site == "") | (other_site == "")]
    at_one_site = ids[(site == other_site) & (site != "")]

    if not images.empty:
        more = namesakes if stated == "same" else at_one_site
        pairs = pd.concat([images, more]) if labels_agree(more) else images
        pairs = pairs.drop_duplicates("first").drop_duplicates("second")
        return Overlap(True, Grounds.SAME_IMAGES, pairs)
    if namesakes.empty:
        return Overlap(False, Grounds.OTHER_IDS if ids.empty else Grounds.OTHER_SITES)
    if stated == "same":
        pairs = namesakes.drop_duplicates("first", keep=False).drop_duplicates("second", keep=False)
        return Overlap(True, Grounds.STATED_SAME, pairs)
    if labels_agree(at_one_site) and not (are_hashed and stated):
        return Overlap(True, Grounds.SAME_SITE_AND_ID, at_one_site)
    if at_one_site.empty and paths.empty and not labels_agree(namesakes):
        return Overlap(False, Grounds.OTHER_LABELS)
    return None
