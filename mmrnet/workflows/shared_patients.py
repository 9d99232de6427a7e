"""Whether the cohorts of two runs have patients in common. An id alone does not show it."""

from enum import StrEnum
from typing import Literal, NamedTuple

import pandas as pd

from mmrnet.errors import RunError
from mmrnet.stats.checksums import are_alike
from mmrnet.stats.summary import IMAGE_HASHES
from mmrnet.tables.cohorts.identifiers import id_key
from mmrnet.tables.messages import listed
from mmrnet.workflows.stored_cohorts import StoredCohort

Patients = Literal["same", "different"]

# Of the labels of rows with one id. Below it, the ids cannot be those of the same patients.
MIN_AGREEMENT = 0.85


class Grounds(StrEnum):
    """What shows that two cohorts share patients, or that they do not."""

    SAME_IMAGES = "same-images"
    SAME_SITE_AND_ID = "same-site-and-id"
    STATED_SAME = "stated-same"
    OTHER_SITES = "other-sites"
    OTHER_IDS = "other-ids"
    OTHER_LABELS = "other-labels"
    STATED_DIFFERENT = "stated-different"
    NO_SIGN = "no-sign"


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
        If the files suggest shared patients without showing them, and nothing is stated.
    """
    if first.rows is not None and second.rows is not None:
        found = _by_rows(first.rows, second.rows, stated, are_hashed=_are_hashed(first, second))
        doubt = "have the same ids, and nothing shows whether those are the same patients"
    else:
        doubt = _doubt(first, second)
        found = _by_metrics(first, second, stated, is_doubtful=bool(doubt))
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
    return len(settings) == 1 and all([*settings, first.images_checksum, second.images_checksum])


def _doubt(first: StoredCohort, second: StoredCohort) -> str:
    """Say what in two `metrics.json` suggests shared patients, if anything does."""
    are_two_runs = first.run != second.run
    # Two seeds draw overlapping test cohorts from one table, which only the whole runs show.
    if first.patients.may_be(second.patients) or (
        are_two_runs and first.patients_of_run.may_be(second.patients_of_run)
    ):
        return "started from equally many patients, who may be the same ones"
    if are_two_runs and (sites := first.sites & second.sites):
        return f"both have patients from the site {listed(sorted(sites))}, who may be the same ones"
    return ""


def _by_metrics(
    first: StoredCohort, second: StoredCohort, stated: Patients | None, *, is_doubtful: bool
) -> Overlap | None:
    if are_alike(first.images_checksum, second.images_checksum):
        return Overlap(True, Grounds.SAME_IMAGES)
    if first.sites and second.sites and not first.sites & second.sites:
        return Overlap(False, Grounds.OTHER_SITES)
    if stated == "same" and (is_doubtful or first.run != second.run):
        return Overlap(True, Grounds.STATED_SAME)
    return None if is_doubtful or stated == "different" else Overlap(False, Grounds.NO_SIGN)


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
