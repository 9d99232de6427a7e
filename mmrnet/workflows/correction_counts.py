"""Count a cohort's corrections for the report, and find those made after a score was known."""

import datetime
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from mmrnet.codes import Caution
from mmrnet.errors import RunError
from mmrnet.report import RunFacts
from mmrnet.storage import digest
from mmrnet.tables import Cohort
from mmrnet.tables.cohorts.corrections import Correction, Review, StudyName, review_of
from mmrnet.workflows.outputs import Tested
from mmrnet.workflows.run_folder import RECORD, cohort_of, read_record, source_record

log = logging.getLogger(__name__)

_Times = Mapping[str, datetime.datetime]


def with_corrections(
    facts: RunFacts, cohort: Cohort, tested: Sequence[Tested], folder: Path
) -> tuple[RunFacts, dict[str, object]]:
    """Add the corrections to a run's facts, and return what `run.json` keeps for later runs.

    That is where the cohort table is, and when each test patient was first scored.
    """
    scored = _first_scored(cohort, folder)
    facts = facts.model_copy(update={"corrections": _counts(cohort, tested, scored)})
    if late := facts.corrections.get("after_scores"):
        warning = (
            f"{late:,} patient(s) were corrected or excluded after their test scores were known. "
            "This can make the accuracy look better than it is."
        )
        log.warning("%s", warning)
        codes = (*facts.warning_codes, Caution.CORRECTED_AFTER_SCORES.value)
        facts = facts.model_copy(
            update={"warnings": (*facts.warnings, warning), "warning_codes": codes}
        )
    now = datetime.datetime.now(datetime.UTC)
    new = {_code(one.patient.key): now for one in tested if one.result.probability is not None}
    by_time = defaultdict(list)
    for patient, time in sorted({**new, **scored}.items()):
        by_time[time.isoformat()].append(patient)
    return facts, {"cohort": source_record(cohort, folder), "first_scored": by_time}


def _code(patient: tuple[str, str]) -> str:
    return digest(patient)[:12]


def _first_scored(cohort: Cohort, folder: Path) -> _Times:
    """Return when each patient was first tested by a run of this table that can be found.

    These are the run that is being replaced, those beside it, and those that a correction names.
    """
    table = cohort.source.path
    named = {one.scores_seen_in for *_, review in cohort.reviews for one in review.history} - {""}
    runs = {folder, *(table.parent / name for name in named)}
    runs.update(file.parent for file in folder.absolute().parent.glob(f"*/{RECORD}"))
    times: dict[str, datetime.datetime] = {}
    for run in runs:
        with suppress(RunError, OSError):
            if cohort_of(run).samefile(table):
                for text, patients in read_record(run / RECORD).get("first_scored", {}).items():
                    time = datetime.datetime.fromisoformat(text)
                    times |= {one: min(time, times.get(one, time)) for one in patients}
    return times


def _counts(cohort: Cohort, tested: Iterable[Tested], scored: _Times) -> dict[str, int]:
    counts = Counter(kind for *_, review in cohort.reviews for kind in _kinds(review))
    untested = {one.key for one in cohort.patients} - {one.patient.key for one in tested}
    late = {
        patient
        for patient, study, review in cohort.reviews
        if patient not in untested and _changed_late(study, review, scored.get(_code(patient)))
    }
    return dict(counts + Counter(after_scores=len(late), unmatched=cohort.unmatched_corrections))


def _kinds(review: Review) -> list[str]:
    if review.exclusion:
        return ["excluded"]
    kinds = {
        "series": review.series,
        "proposal" if review.is_proposal else "point": review.point,
        "outdated": review.is_outdated,
    }
    return [kind for kind, applies in kinds.items() if applies] or ["checked"] * review.is_checked


def _changed_late(study: StudyName, review: Review, scored: datetime.datetime | None) -> bool:
    """Tell whether a study is read otherwise now than before its patient's score was known."""

    def is_blind(one: Correction) -> bool:
        return not one.scores_seen_in and (scored is None or one.time < scored)

    blind = review_of(study, list(takewhile(is_blind, review.history)))
    before, now = ((one.series, one.point, bool(one.exclusion)) for one in (blind, review))
    return before != now
